"""The pooled keys, and the bias that weighs them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import TILE, Strided, strided
from vsa_backend.kernels.attention.reverse import WORD
from vsa_backend.kernels.attention.schedule import SparseSchedule
from vsa_backend.problem import SparseProblem


class Pooled(NamedTuple):
    """One key and value for each video tile, which stand in for it wherever it is dropped."""

    k: Strided
    v: Strided
    bias: Tensor  # rows in units of q.k, padded to whole steps with -inf
    kept: Tensor  # a row of bits for each query tile, set for the tiles that it keeps


def pooled_keys(schedule: SparseSchedule, problem: SparseProblem) -> Pooled | None:
    """The bias is one row, of the tiles' log sizes.

    Corrections have a row for each query tile. Its kept tiles are hidden there, in place, so no bits are read.
    """
    if problem.k_mean is None or problem.v_mean is None:
        return None
    k, v = strided(problem.k_mean), strided(problem.v_mean)
    if problem.corrections:
        bias = problem.corrections.bias.scatter_(3, problem.selection.indices, -math.inf)
        return Pooled(k, v, bias, schedule.kept)
    _, tiles, _, dim = problem.k_mean.shape
    sizes = problem.k_mean.new_zeros(tiles + -tiles % TILE.value, dtype=torch.float32)
    sizes[:tiles] = schedule.queries.sizes[0, :tiles]
    return Pooled(k, v, sizes.log_().mul_(dim**0.5), schedule.kept)


@triton.jit
def bias_row(head: tl.tensor, tile: tl.tensor, video_tiles: tl.tensor) -> tl.tensor:
    """The offset of a video tile's row in the corrections' bias."""
    return (head * video_tiles + tile) * tl.cdiv(video_tiles, TILE) * TILE


@triton.jit
def pooled_bias(pooled: Pooled, words: tl.tensor, row: tl.tensor, start: tl.tensor) -> tl.tensor:
    """For 64 tiles from `start`: a dropped one weighs as much as its tokens, and one that is kept nothing.

    With corrections, `row` is from `bias_row`. Otherwise `words` points to a row of `pooled.kept`, or is a column of
    such pointers.
    """
    slot = tl.arange(0, TILE)
    if row is None:
        word = tl.where(slot < WORD, tl.load(words + start // WORD), tl.load(words + start // WORD + 1))
        bias = tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), tl.load(pooled.bias + start + slot))
    else:
        bias = tl.load(pooled.bias + row + start + slot)
    return bias

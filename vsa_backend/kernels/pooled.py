"""The pooled keys, and the bias that weighs or hides each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import WORD
from vsa_backend.kernels.schedule import SparseSchedule
from vsa_backend.kernels.tensors import TILE, Strided, strided
from vsa_backend.problem import Corrections


class Pooled(NamedTuple):
    """One key and value for each video tile, which stand in for it wherever it is dropped."""

    k: Strided
    v: Strided
    bias: Tensor  # the corrections' bias, or else the tile's log size in units of q.k, padded to whole steps with -inf
    kept: Tensor  # a row of bits for each query tile, set for the tiles that it keeps


def pooled_keys(
    schedule: SparseSchedule, k_mean: Tensor, v_mean: Tensor, corrections: Corrections | None
) -> Pooled:
    if corrections:
        return Pooled(strided(k_mean), strided(v_mean), corrections.bias, schedule.kept)
    _, tiles, _, dim = k_mean.shape
    sizes = k_mean.new_zeros(tiles + -tiles % TILE.value, dtype=torch.float32)
    sizes[:tiles] = schedule.queries.sizes[0, :tiles]
    return Pooled(strided(k_mean), strided(v_mean), sizes.log_().mul_(dim**0.5), schedule.kept)


@triton.jit
def bias_row(head: tl.tensor, tile: tl.tensor, video_tiles: tl.tensor) -> tl.tuple:
    """The offset and length of a query tile's row in the corrections' bias. A text tile has none."""
    return (head * video_tiles + tile) * video_tiles, tl.where(tile < video_tiles, video_tiles, 0)


@triton.jit
def pooled_bias(
    pooled: Pooled, words: tl.tensor, row: tl.tuple, start: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """For 64 tiles from `start`: a dropped one weighs as much as its tokens, and one that is kept nothing.

    `words` points to a row of `pooled.kept`, or is a column of such pointers. `row` is from `bias_row`, if there
    are corrections.
    """
    slot = tl.arange(0, TILE)
    word = tl.where(slot < WORD, tl.load(words + start // WORD), tl.load(words + start // WORD + 1))
    if row is None:
        bias = tl.load(pooled.bias + start + slot)
    else:
        bias = (
            tl.load(pooled.bias + row[0] + start + slot, mask=start + slot < row[1], other=-float("inf"))
            * DIM**0.5
        )
    return tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), bias)

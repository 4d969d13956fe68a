"""The pooled keys of `pooled` mode, and the bias that weighs or hides each."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import WORD
from vsa_backend.kernels.schedule import SparseSchedule
from vsa_backend.kernels.tensors import TILE, Strided, strided


class Pooled(NamedTuple):
    """One key and value for each video tile, which stand in for it wherever it is dropped."""

    k: Strided
    v: Strided
    bias: Tensor  # the log of the tile's size in units of q.k, padded to whole steps with -inf
    kept: Tensor  # a row of bits for each query tile, set for the tiles that it keeps


def pooled_keys(schedule: SparseSchedule, k_mean: Tensor, v_mean: Tensor) -> Pooled:
    _, tiles, _, dim = k_mean.shape
    sizes = k_mean.new_zeros(tiles + -tiles % TILE.value, dtype=torch.float32)
    sizes[:tiles] = schedule.queries.sizes[0, :tiles]
    return Pooled(strided(k_mean), strided(v_mean), sizes.log_().mul_(dim**0.5), schedule.kept)


@triton.jit
def pooled_bias(pooled: Pooled, words: tl.tensor, start: tl.tensor) -> tl.tensor:
    """For 64 tiles from `start`: a dropped one weighs as much as its tokens, and one that is kept nothing.

    `words` points to a row of `pooled.kept`, or is a column of such pointers.
    """
    slot = tl.arange(0, TILE)
    word = tl.where(slot < WORD, tl.load(words + start // WORD), tl.load(words + start // WORD + 1))
    return tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), tl.load(pooled.bias + start + slot))

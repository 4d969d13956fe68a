"""The pooled keys, and the bias that weighs them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import TILE, Extent, Strided, strided
from vsa_backend.kernels.attention.reverse import WORD, kept_words
from vsa_backend.kernels.attention.schedule import Schedule
from vsa_backend.problem import SparseProblem


class Pooled(NamedTuple):
    """One key and value for each video tile, which stand in for it wherever it is dropped."""

    k: Strided
    v: Strided
    bias: Tensor  # that of the corrections, or else one row of the tiles' log sizes, padded likewise


def pooled_keys(schedule: Schedule, problem: SparseProblem) -> Pooled | None:
    if problem.k_mean is None or problem.v_mean is None or schedule.key_table is None:
        return None
    bias, tiles = problem.bias, problem.keys.video_tiles
    if bias is None:
        sizes = problem.k_mean.new_zeros(tiles + -tiles % TILE.value, dtype=torch.float32)
        sizes[:tiles] = schedule.key_table.sizes[0, :tiles]
        bias = sizes.log_()
    return Pooled(strided(problem.k_mean), strided(problem.v_mean), bias)


@triton.jit
def bias_row(head: tl.tensor, tile: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor) -> tl.tensor:
    """The offset of a video tile's row in the corrections' bias."""
    return (head * query_tiles + tile) * tl.cdiv(key_tiles, TILE) * TILE


@triton.jit
def pooled_row(
    pooled: Pooled,
    kept: tl.tensor,
    head: tl.tensor,
    tile: tl.tensor,
    members: tl.tensor,
    queries: Extent,
    keys: Extent,
) -> tl.tensor:
    """A pointer to a query tile's row of bias or, if there are `kept` bits, to those of each of its `members`."""
    if kept is None:
        row = pooled.bias + bias_row(head, tile, queries.video_tiles, keys.video_tiles)
    else:
        row = kept_words(kept, head * queries.tiles + tile + members, keys.tiles)
    return row


@triton.jit
def pooled_bias(
    pooled: Pooled, kept: tl.tensor, row: tl.tensor, start: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """For 64 tiles from `start`, in units of q.k. A tile that is kept gets -inf."""
    slot = tl.arange(0, TILE)
    if kept is None:
        bias = tl.load(row + start + slot) * DIM**0.5
    else:
        word = tl.where(slot < WORD, tl.load(row + start // WORD), tl.load(row + start // WORD + 1))
        log_sizes = tl.load(pooled.bias + start + slot) * DIM**0.5
        bias = tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), log_sizes)
    return bias

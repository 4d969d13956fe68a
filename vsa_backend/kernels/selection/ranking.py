"""Ranking pairs of tiles, giving each row its length, and keeping its best. Nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend import ranking
from vsa_backend.kernels.attention.loop import LOG2_E
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.topk import BLOCK, write_top_k
from vsa_backend.ranking import Ranks, Spreads
from vsa_backend.selection import Selection

TEMPER, LEAST_WEIGHT = tl.constexpr(ranking.TEMPER), tl.constexpr(ranking.LEAST_WEIGHT)
BINS, BINS_AN_OCTAVE, TOP = map(tl.constexpr, (ranking.BINS, ranking.BINS_AN_OCTAVE, ranking.TOP))
ROWS = tl.constexpr(1024)


@triton.jit
def _saturating(x: tl.tensor) -> tl.tensor:
    return x * x / ((1 + x) * (1 + x))


@triton.jit
def _read_pairs(
    scores: tl.tensor, spreads: Spreads, head: tl.tensor, at: tl.tensor, tiles: tl.tensor
) -> tl.tuple:
    """Some scores of a row, and their key tiles' weights."""
    values = tl.load(spreads.v + head * tiles + at, mask=at < tiles, other=0.0)
    keys = tl.load(spreads.k + head * tiles + at, mask=at < tiles, other=0.0)
    return tl.load(scores + at, mask=at < tiles, other=-float("inf")), values * _saturating(keys)


@triton.jit(do_not_specialize=["tiles"])
def _rank(scores: tl.tensor, spreads: Spreads, ranks: Ranks, tiles: tl.tensor) -> None:
    """One row."""
    head = tl.program_id(1)
    row = head.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)
    scores += row * tiles
    spread = tl.load(spreads.q + row)
    scale = LOG2_E * tl.rsqrt(1 + spread * spread / TEMPER)
    row_max, row_sum, total_weight = -1e30, 0.0, 0.0
    for start in range(0, tiles, BLOCK):
        score, weights = _read_pairs(scores, spreads, head, start + tl.arange(0, BLOCK), tiles)
        new_max = tl.maximum(row_max, tl.max(score) * scale)
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(score * scale - new_max))
        row_max, total_weight = new_max, total_weight + tl.sum(weights)

    lse, per_mean = row_max + tl.log2(row_sum), 1 / (total_weight / tiles + 1e-30)
    top, histogram = TOP - tl.log2(_saturating(spread) * tiles), tl.zeros([BINS], tl.int32)
    for start in range(0, tiles, BLOCK):
        at = start + tl.arange(0, BLOCK)
        score, weights = _read_pairs(scores, spreads, head, at, tiles)
        pairs = score * scale - lse + tl.log2(weights * per_mean + LEAST_WEIGHT)
        tl.store(ranks.pairs + row * tiles + at, pairs, mask=at < tiles)
        bins = (top - pairs) * BINS_AN_OCTAVE
        bins = tl.where(bins < BINS - 1, tl.maximum(bins, 0.0), BINS - 1.0)  # NaN and padding go to the last
        histogram += tl.histogram(bins.to(tl.int32), BINS)
    tl.store(ranks.histogram + row * BINS + tl.arange(0, BINS), tl.minimum(tl.cumsum(histogram), tiles))


def rank_pairs(scores: Tensor, spreads: Spreads) -> Ranks:
    batch, heads, query_tiles, key_tiles = scores.shape
    histogram = scores.new_empty((batch, heads, query_tiles, BINS.value), dtype=torch.int32)
    ranks = Ranks(torch.empty_like(scores), histogram)
    launch(_rank, (query_tiles, batch * heads), scores.device, scores, spreads, ranks, key_tiles)
    return ranks


@triton.jit
def _lengths_at(rows: tl.tuple, first: tl.tensor, bins: tl.tensor) -> tl.tensor:
    """Of some rows of a head, if they keep the pairs of the best `bins` bins. Rows past the last have 0."""
    histogram, count, shortest, longest = rows
    row = first + tl.arange(0, ROWS)
    lengths = tl.load(histogram + row * BINS + bins - 1, mask=(row < count) & (bins > 0), other=0)
    return tl.where(row < count, tl.minimum(tl.maximum(lengths, shortest), longest), 0)


@triton.jit
def _total_at(rows: tl.tuple, bins: tl.tensor) -> tl.tensor:
    total = tl.full([], 0, tl.int64)
    for first in range(0, rows[1], ROWS):
        total += tl.sum(_lengths_at(rows, first, bins))
    return total


@triton.jit(do_not_specialize=["query_tiles", "key_tiles"])
def _row_lengths(
    histogram: tl.tensor, top_k: tl.tensor, lengths: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor
) -> None:
    """One head, and one choice of `top_k`."""
    head = tl.program_id(1).to(tl.int64)
    choice = head * tl.num_programs(0) + tl.program_id(0)
    mean = tl.load(top_k + choice)
    histogram += head * query_tiles * BINS
    rows = histogram, query_tiles, (mean + 1) // 2, tl.minimum(mean + (mean + 1) // 2, key_tiles)
    wanted = mean.to(tl.int64) * query_tiles
    bins = tl.full([], 0, tl.int32)
    step = tl.full([], BINS // 2, tl.int32)
    while step > 0:
        bins += tl.where(_total_at(rows, bins + step) < wanted, step, 0)
        step //= 2

    total = _total_at(rows, bins)
    left = wanted - total
    room = tl.maximum(_total_at(rows, bins + 1) - total, 1)
    before = tl.full([], 0, tl.int64)
    for first in range(0, query_tiles, ROWS):
        fewer, row = _lengths_at(rows, first, bins), first + tl.arange(0, ROWS)
        own_room = _lengths_at(rows, first, bins + 1) - fewer
        so_far = before + tl.cumsum(own_room)
        shared = so_far * left // room - (so_far - own_room) * left // room
        tl.store(lengths + choice * query_tiles + row, fewer + shared, mask=row < query_tiles)
        before += tl.sum(own_room)


def row_lengths(ranks: Ranks, top_k: Tensor) -> Tensor:
    (batch, heads, choices), (query_tiles, key_tiles) = top_k.shape, ranks.pairs.shape[2:]
    lengths = top_k.new_empty((batch, heads, choices, query_tiles))
    launch(
        _row_lengths, (choices, batch * heads), top_k.device,
        ranks.histogram, top_k.contiguous(), lengths, query_tiles, key_tiles,
    )  # fmt: skip
    return lengths


@triton.jit(do_not_specialize=["tiles", "width"])
def _keep_best(
    pairs: tl.tensor,
    lengths: tl.tensor,
    indices: tl.tensor,
    bias: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    bias_stride: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row)
    write_top_k(pairs + row * tiles, tiles, length, indices + row * width, bias + row * bias_stride)
    for start in range(length, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(indices + row * width + at, -1, mask=at < width)


def keep_best(pairs: Tensor, lengths: Tensor, width: int, hide_in: Tensor) -> Selection:
    indices, tiles = lengths.new_empty((*lengths.shape, width)), pairs.shape[3]
    launch(
        _keep_best, (lengths.numel(),), pairs.device,
        pairs, lengths, indices, hide_in, tiles, width, hide_in.shape[3],
    )  # fmt: skip
    return Selection(indices, lengths, tiles)

"""The error that a few queries would have under each of several selections.

One pass over the keys gives each sample's exact weight and value on every tile. Any selection is then a sum of those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend import ranking
from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    from_channel,
    gather,
    head_start,
    sample_place,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.attention.corrections import FirstOrder, first_order_term
from vsa_backend.kernels.attention.loop import LOG2_E, hiding_bias
from vsa_backend.kernels.attention.pooled import bias_row
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import TileTable, tile_table, tile_tokens
from vsa_backend.problem import SparseProblem
from vsa_backend.tiles import ceil_div

GROUPS, CHANNELS, SAMPLES = map(
    tl.constexpr, (ranking.SAMPLE_GROUPS, ranking.SAMPLE_CHANNELS, ranking.SAMPLES)
)
KEY_TILES = tl.constexpr(16)  # that one program attends to
BLOCK = tl.constexpr(64)
BISECTIONS = tl.constexpr(20)


class ByTile(NamedTuple):
    """What each sample gets from each key tile. Logits are base 2."""

    lse: Tensor  # fp32 [batch, heads, samples, tiles], as is the next
    mean_logit: Tensor  # on the tile's mean key
    value: Tensor  # [batch, heads, samples, tiles, CHANNELS]: attention over this tile alone
    term: Strided  # [batch, samples, heads, dim]: the first-order term


@triton.jit(do_not_specialize=["query_tokens", "video_start", "video_tokens", "tiles", "video_tiles"])
def _attend_by_tile(
    q: Strided,
    k: Strided,
    v: Strided,
    k_mean: Strided,
    order: tl.tensor,
    table: TileTable,
    first_order: FirstOrder,
    out: ByTile,
    query_tokens: tl.tensor,
    video_start: tl.tensor,
    video_tokens: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, group, first = (
        Place(tl.program_id(2), tl.program_id(1)),
        tl.program_id(0) % GROUPS,
        tl.program_id(0) // GROUPS * KEY_TILES,
    )
    samples, columns = group + GROUPS * tl.arange(0, TILE), first + tl.arange(0, KEY_TILES)
    positions = video_start + sample_place(samples, video_tokens, SAMPLES)
    queries = gather(q, place, through_order(order, place, positions, query_tokens), DIM)
    if first == 0:
        scatter(out.term, place, samples, first_order_term(queries, first_order, place)[0])
    rows = (head_start(place, tl.num_programs(1), SAMPLES) + samples[:, None]) * tiles
    scale, lse = LOG2_E * DIM**-0.5, tl.zeros([TILE, KEY_TILES], tl.float32)
    upcoming = tile_tokens(table, place.batch, first)  # as in `sweep`
    for tile in range(first, tl.minimum(first + KEY_TILES, tiles)):
        tokens, upcoming = upcoming, tile_tokens(table, place.batch, tl.minimum(tile + 1, tiles - 1))
        padding = tl.broadcast_to(hiding_bias(tokens[None, :] >= 0), TILE, TILE)
        products = tl.dot(queries, gather(k, place, tokens, DIM).T, padding)
        row_max = tl.maximum(tl.max(products, 1, keep_dims=True) * scale, -1e30)  # text may be masked whole
        weights = tl.exp2(products * scale - row_max)
        row_sum = tl.maximum(tl.sum(weights, 1, keep_dims=True), 1.0)
        lse = tl.where(columns[None, :] == tile, row_max + tl.log2(row_sum), lse)
        values = gather(from_channel(v, group * CHANNELS % DIM), place, tokens, CHANNELS)
        value = tl.dot(weights.to(values.dtype), values) * (1 / row_sum)
        tl.store(out.value + (rows + tile) * CHANNELS + tl.arange(0, CHANNELS), value)
    mean_logits = tl.dot(queries, gather(k_mean, place, tl.minimum(columns, video_tiles - 1), DIM).T) * scale
    tl.store(out.lse + rows + columns, lse, mask=columns[None, :] < tiles)
    tl.store(out.mean_logit + rows + columns, mean_logits, mask=columns[None, :] < tiles)


@triton.jit
def _thresholds(pairs: tl.tensor, tiles: tl.tensor, lengths: tl.tensor) -> tl.tensor:
    """For each of `lengths`, a rank that so many of the row's pairs exceed, or fewer where they nearly tie."""
    lowest, highest = float("inf"), -float("inf")
    for start in range(0, tiles, BLOCK):
        ranks = tl.load(pairs + tl.minimum(start + tl.arange(0, BLOCK), tiles - 1))
        lowest, highest = tl.minimum(lowest, tl.min(ranks)), tl.maximum(highest, tl.max(ranks))
    thresholds, step = tl.zeros(lengths.shape, tl.float32) + highest, highest - lowest
    for _ in range(BISECTIONS):
        step *= 0.5
        above = tl.zeros([lengths.shape[0], BLOCK], tl.int32)
        for start in range(0, tiles, BLOCK):
            at = start + tl.arange(0, BLOCK)[None, :]
            above += (tl.load(pairs + at, mask=at < tiles, other=-float("inf")) > thresholds - step).to(
                tl.int32
            )
        thresholds = tl.where(tl.sum(above, 1, keep_dims=True) <= lengths, thresholds - step, thresholds)
    return thresholds


@triton.jit(do_not_specialize=["video_tokens", "tiles", "video_tiles"])
def _sum_by_choice(
    by_tile: ByTile,
    v_mean: Strided,
    bias: tl.tensor,
    pairs: tl.tensor,
    lengths: tl.tensor,
    squares: tl.tensor,
    video_tokens: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """One sample, with a row for each choice."""
    sample, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    head, query_tiles = head_start(place, tl.num_programs(1), 1), tl.cdiv(video_tokens, TILE)
    tile, channel = sample_place(sample, video_tokens, SAMPLES) // TILE, sample % GROUPS * CHANNELS % DIM
    pairs += (head * query_tiles + tile) * video_tiles
    bias += bias_row(head, tile, query_tiles, video_tiles)
    choices, row = tl.arange(0, CHOICES)[:, None], (head * SAMPLES + sample) * tiles
    length = tl.load(lengths + (head * CHOICES + choices) * query_tiles + tile)
    thresholds = _thresholds(pairs, video_tiles, length)
    top = -float("inf")
    for start in range(0, tiles, BLOCK):
        top = tl.maximum(
            top, tl.max(tl.load(by_tile.lse + row + tl.minimum(start + tl.arange(0, BLOCK), tiles - 1)))
        )

    total = tl.zeros([CHOICES, CHANNELS], tl.float32)
    kept_weight, dropped_weight = tl.zeros([CHOICES, 1], tl.float32), tl.zeros([CHOICES, 1], tl.float32)
    for start in range(0, tiles, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_video, video = at < video_tiles, tl.minimum(at, video_tiles - 1)
        dropped = is_video[None, :] & (tl.load(pairs + video)[None, :] <= thresholds) & (length < video_tiles)
        exact = tl.exp2(tl.load(by_tile.lse + row + at, mask=at < tiles, other=-float("inf")) - top)
        logit = tl.load(bias + video) * LOG2_E + tl.load(by_tile.mean_logit + row + video)
        exact = tl.where(dropped, 0.0, exact[None, :])
        pooled = tl.where(dropped, tl.exp2(tl.minimum(logit - top, 40 * LOG2_E))[None, :], 0.0)
        values = (
            by_tile.value + (row + tl.minimum(at, tiles - 1)[:, None]) * CHANNELS + tl.arange(0, CHANNELS)
        )
        total = tl.dot(exact, tl.load(values).to(tl.float32), total)
        total = tl.dot(
            pooled, gather(from_channel(v_mean, channel), place, video, CHANNELS).to(tl.float32), total
        )
        kept_weight += tl.sum(exact, 1, keep_dims=True)
        dropped_weight += tl.sum(pooled, 1, keep_dims=True)
    term = gather(from_channel(by_tile.term, channel), place, tl.full([1], sample, tl.int32), CHANNELS)
    out = (total + dropped_weight * term) / (kept_weight + dropped_weight)
    out -= tl.where(choices > 0, tl.sum(tl.where(choices == 0, out, 0.0), 0, keep_dims=True), 0.0)
    tl.store(squares + (head * CHOICES + choices) * SAMPLES + sample, tl.sum(out * out, 1, keep_dims=True))


def sample_errors(problem: SparseProblem, pairs: Tensor, lengths: Tensor) -> Tensor:
    assert problem.k_mean is not None and problem.v_mean is not None
    q, queries, keys = problem.q, problem.queries, problem.keys
    (batch, _, heads, dim), choices = q.shape, lengths.shape[2]
    shape = batch, heads, SAMPLES.value, keys.tiles
    by_tile = ByTile(
        lse=pairs.new_empty(shape),
        mean_logit=pairs.new_empty(shape),
        value=q.new_empty((*shape, CHANNELS.value)),
        term=strided(q.new_empty((batch, SAMPLES.value, heads, dim))),
    )
    sizes = {
        "video_tokens": queries.video_tokens,
        "tiles": keys.tiles,
        "video_tiles": keys.video_tiles,
        "DIM": dim,
    }
    launch(
        _attend_by_tile, (GROUPS.value * ceil_div(keys.tiles, KEY_TILES.value), heads, batch), q.device, **sizes,
        q=strided(q), k=strided(problem.k), v=strided(problem.v), k_mean=strided(problem.k_mean), order=problem.order,
        table=tile_table(keys, q.device, problem.text_mask), first_order=FirstOrder.of(problem), out=by_tile,
        query_tokens=queries.tokens, video_start=queries.video.start,
    )  # fmt: skip
    squares = pairs.new_empty((batch, heads, choices, SAMPLES.value), dtype=torch.float32)
    launch(
        _sum_by_choice, (SAMPLES.value, heads, batch), q.device, **sizes, by_tile=by_tile,
        v_mean=strided(problem.v_mean), bias=problem.bias, pairs=pairs, lengths=lengths, squares=squares,
        CHOICES=choices,
    )  # fmt: skip
    return squares.sum(3)

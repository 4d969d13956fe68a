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
    channels_at,
    from_channel,
    gather,
    head_start,
    run_of_tokens,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.attention.corrections import FirstOrder, first_order_term
from vsa_backend.kernels.attention.loop import LOG2_E, hiding_bias
from vsa_backend.kernels.attention.pooled import bias_row
from vsa_backend.kernels.launch import launch
from vsa_backend.problem import SparseProblem
from vsa_backend.tiles import ceil_div

GROUPS, CHANNELS, SAMPLES = map(
    tl.constexpr, (ranking.SAMPLE_GROUPS, ranking.SAMPLE_CHANNELS, ranking.SAMPLES)
)
KEY_TILES = tl.constexpr(16)  # that one program attends to
BLOCK = tl.constexpr(64)  # ranks that are compared at a time
SUMMED = tl.constexpr(32)  # key tiles that are summed at a time
OCTAVES = tl.constexpr(64)  # a threshold is sought this far below a row's best rank
BISECTIONS = tl.constexpr(12)


class ByTile(NamedTuple):
    """What each sample gets from each key tile. Logits are base 2."""

    lse: Tensor  # fp32 [batch, heads, samples, tiles], as is the next
    mean_logit: Tensor  # on the tile's mean key
    value: Tensor  # [batch, heads, samples, tiles, CHANNELS]: attention over this tile alone
    term: Strided  # [batch, samples, heads, dim]: the first-order term


@triton.jit
def _own_channels(x: Strided, group: tl.tensor, DIM: tl.constexpr) -> Strided:
    return from_channel(x, group % (DIM // CHANNELS) * CHANNELS)


@triton.jit(do_not_specialize=["query_tokens", "video_start", "video_keys", "text_tokens", "text_start"])
def _attend_by_tile(
    q: Strided,
    k: Strided,
    v: Strided,
    k_mean: Strided,
    order: tl.tensor,
    places: tl.tensor,
    text_mask: tl.tensor,
    first_order: FirstOrder,
    out: ByTile,
    query_tokens: tl.tensor,
    video_start: tl.tensor,
    video_keys: tl.tensor,
    text_tokens: tl.tensor,
    text_start: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One group of samples, on a few key tiles."""
    place, group = Place(tl.program_id(2), tl.program_id(1)), tl.program_id(0) % GROUPS
    first, video_tiles = tl.program_id(0) // GROUPS * KEY_TILES, tl.cdiv(video_keys, TILE)
    tiles, columns = video_tiles + tl.cdiv(text_tokens, TILE), first + tl.arange(0, KEY_TILES)
    samples = group * TILE + tl.arange(0, TILE)
    rows = head_start(place, tl.num_programs(1), SAMPLES) + samples
    queries = gather(
        q, place, through_order(order, place, video_start + tl.load(places + rows), query_tokens), DIM
    )
    if first == 0:
        scatter(out.term, place, samples, first_order_term(queries, first_order, place)[0])
    rows, scale, lse = rows[:, None] * tiles, LOG2_E * DIM**-0.5, tl.zeros([TILE, KEY_TILES], tl.float32)
    # Whole and padded tiles share this loop. Given a second one, unpipelined, ptxas 12.8 misaddresses its values.
    for tile in range(first, tl.minimum(first + KEY_TILES, tiles)):
        start = tl.where(tile < video_tiles, video_start, text_start - video_tiles * TILE) + tile * TILE
        tokens = run_of_tokens(
            start, tl.where(tile < video_tiles, video_start + video_keys, text_start + text_tokens)
        )
        if text_mask is not None:
            at = text_mask + place.batch * text_tokens + tokens - text_start
            tokens = tl.where(
                tl.load(at, mask=(tokens >= 0) & (tile >= video_tiles), other=1) != 0, tokens, -1
            )
        padding = tl.broadcast_to(hiding_bias(tokens[None, :] >= 0), TILE, TILE)
        tokens = tl.where(tokens >= 0, tokens, video_start)[:, None]  # loads are quicker with no mask
        products = tl.dot(queries, tl.load(channels_at(k, place, tokens, DIM)).T, padding)
        row_max = tl.maximum(tl.max(products, 1, keep_dims=True) * scale, -1e30)  # text may be masked whole
        weights = tl.exp2(products * scale - row_max)
        row_sum = tl.maximum(tl.sum(weights, 1, keep_dims=True), 1e-30)
        lse = tl.where(columns[None, :] == tile, row_max + tl.log2(row_sum), lse)
        values = tl.load(channels_at(_own_channels(v, group, DIM), place, tokens, CHANNELS))
        value = tl.dot(weights.to(values.dtype), values) * (1 / row_sum)
        tl.store(out.value + (rows + tile) * CHANNELS + tl.arange(0, CHANNELS), value)
    mean_logits = tl.dot(queries, gather(k_mean, place, tl.minimum(columns, video_tiles - 1), DIM).T) * scale
    tl.store(out.lse + rows + columns, lse, mask=columns[None, :] < tiles)
    tl.store(out.mean_logit + rows + columns, mean_logits, mask=columns[None, :] < tiles)


@triton.jit(do_not_specialize=["query_tiles", "video_tiles"])
def _find_thresholds(
    pairs: tl.tensor,
    lengths: tl.tensor,
    places: tl.tensor,
    thresholds: tl.tensor,
    query_tiles: tl.tensor,
    video_tiles: tl.tensor,
    CHOICES: tl.constexpr,
) -> None:
    """For one sample and each choice, a rank that its row's kept pairs exceed. Near ties count as dropped."""
    head = head_start(Place(tl.program_id(2), tl.program_id(1)), tl.num_programs(1), 1)
    sample, choices = head * SAMPLES + tl.program_id(0), tl.arange(0, CHOICES)[:, None]
    tile = tl.load(places + sample) // TILE
    pairs += (head * query_tiles + tile) * video_tiles
    length = tl.load(lengths + (head * CHOICES + choices) * query_tiles + tile)
    lowest, highest = float("inf"), -float("inf")
    for start in range(0, video_tiles, BLOCK):
        ranks = tl.load(pairs + tl.minimum(start + tl.arange(0, BLOCK), video_tiles - 1))
        lowest, highest = tl.minimum(lowest, tl.min(ranks)), tl.maximum(highest, tl.max(ranks))
    found, step = tl.zeros([CHOICES, 1], tl.float32) + highest, tl.minimum(highest - lowest, OCTAVES)
    for _ in range(BISECTIONS):
        step *= 0.5
        above = tl.zeros([CHOICES, BLOCK], tl.float32)
        for start in range(0, video_tiles, BLOCK):
            at = start + tl.arange(0, BLOCK)[None, :]
            above += (tl.load(pairs + at, mask=at < video_tiles, other=-float("inf")) > found - step).to(
                tl.float32
            )
        found = tl.where(tl.sum(above, 1, keep_dims=True) <= length, found - step, found)
    tl.store(thresholds + sample * CHOICES + choices, tl.where(length < video_tiles, found, -float("inf")))


@triton.jit(do_not_specialize=["query_tiles", "video_tiles", "tiles"])
def _sum_by_choice(
    by_tile: ByTile,
    tops: tl.tensor,
    v_mean: Strided,
    bias: tl.tensor,
    pairs: tl.tensor,
    places: tl.tensor,
    thresholds: tl.tensor,
    squares: tl.tensor,
    query_tiles: tl.tensor,
    video_tiles: tl.tensor,
    tiles: tl.tensor,
    DIM: tl.constexpr,
    CHOICES: tl.constexpr,
) -> None:
    """One sample, with a row for each choice. It sums what the pooled keys change in the softmax's two sums."""
    place, group = Place(tl.program_id(2), tl.program_id(1)), tl.program_id(0) // TILE
    head = head_start(place, tl.num_programs(1), 1)
    sample = head * SAMPLES + tl.program_id(0)
    choices = tl.arange(0, CHOICES)[:, None]
    columns = tl.arange(0, CHANNELS)
    tile, top = tl.load(places + sample) // TILE, tl.load(tops + sample)
    pairs += (head * query_tiles + tile) * video_tiles
    bias += bias_row(head, tile, query_tiles, video_tiles)
    threshold = tl.load(thresholds + sample * CHOICES + choices)
    term = gather(
        _own_channels(by_tile.term, group, DIM), place, tl.full([1], tl.program_id(0), tl.int32), CHANNELS
    )

    totals, weights = tl.zeros([SUMMED, CHANNELS], tl.float32), tl.zeros([SUMMED, 1], tl.float32)
    total_change = tl.zeros([CHOICES, CHANNELS], tl.float32)
    weight_change = tl.zeros([CHOICES, CHANNELS], tl.float32)
    for start in range(0, tiles, SUMMED):
        at = start + tl.arange(0, SUMMED)
        own, video = sample * tiles + tl.minimum(at, tiles - 1)[:, None], tl.minimum(at, video_tiles - 1)
        exact = tl.where(at[:, None] < tiles, tl.exp2(tl.load(by_tile.lse + own) - top), 0.0)
        logit = tl.load(bias + video[:, None]) * LOG2_E + tl.load(by_tile.mean_logit + own)
        pooled = tl.exp2(tl.minimum(logit - top, 40 * LOG2_E))
        total = exact * tl.load(by_tile.value + own * CHANNELS + columns)
        stand_in = pooled * (
            gather(_own_channels(v_mean, group, DIM), place, video, CHANNELS).to(tl.float32) + term
        )
        dropped = ((at[None, :] < video_tiles) & (tl.load(pairs + video[None, :]) <= threshold)).to(
            tl.float32
        )
        total_change = tl.dot(dropped, stand_in - total, total_change)
        weight_change = tl.dot(dropped, tl.broadcast_to(pooled - exact, SUMMED, CHANNELS), weight_change)
        totals, weights = totals + total, weights + exact
    weight = tl.sum(weights)
    out = tl.sum(totals, 0, keep_dims=True) / weight
    errors = tl.where(choices > 0, (total_change - weight_change * out) / (weight + weight_change), out)
    tl.store(
        squares + (head * CHOICES + choices) * SAMPLES + tl.program_id(0),
        tl.sum(errors * errors, 1, keep_dims=True),
    )


def sample_errors(problem: SparseProblem, pairs: Tensor, lengths: Tensor, places: Tensor) -> Tensor:
    assert problem.k_mean is not None and problem.v_mean is not None
    q, queries, keys, places = problem.q, problem.queries, problem.keys, places.int()
    (batch, _, heads, dim), choices = q.shape, lengths.shape[2]
    shape = batch, heads, SAMPLES.value, keys.tiles
    by_tile = ByTile(
        lse=pairs.new_empty(shape),
        mean_logit=pairs.new_empty(shape),
        value=q.new_empty((*shape, CHANNELS.value)),
        term=strided(q.new_empty((batch, SAMPLES.value, heads, dim))),
    )
    launch(
        _attend_by_tile, (GROUPS.value * ceil_div(keys.tiles, KEY_TILES.value), heads, batch), q.device,
        q=strided(q), k=strided(problem.k), v=strided(problem.v), k_mean=strided(problem.k_mean), order=problem.order,
        places=places, text_mask=None if problem.text_mask is None else problem.text_mask.contiguous(),
        first_order=FirstOrder.of(problem), out=by_tile, query_tokens=queries.tokens, video_start=keys.video.start,
        video_keys=keys.video_tokens, text_tokens=keys.text_tokens, text_start=keys.text.start, DIM=dim,
    )  # fmt: skip
    each_sample = (SAMPLES.value, heads, batch)
    squares = pairs.new_empty((batch, heads, choices, SAMPLES.value))
    shared = {"pairs": pairs, "places": places, "thresholds": torch.empty_like(squares), "CHOICES": choices}
    shared |= {"query_tiles": queries.video_tiles, "video_tiles": keys.video_tiles}
    launch(_find_thresholds, each_sample, q.device, **shared, lengths=lengths)
    launch(
        _sum_by_choice, each_sample, q.device, **shared, by_tile=by_tile, tops=by_tile.lse.amax(3),
        v_mean=strided(problem.v_mean), bias=problem.bias, squares=squares, tiles=keys.tiles, DIM=dim,
    )  # fmt: skip
    return squares

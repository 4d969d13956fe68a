"""The bias and the slope that correct the pooled keys of `grouped` mode, and their gradients.

All tensors are in the grouped order. ops/corrections.py has the formulas.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    channels_at,
    gather,
    head_start,
    run_of_tokens,
    scatter,
    square_at,
    strided,
)
from vsa_backend.kernels.attention.loop import LOG2_E, hiding_bias
from vsa_backend.kernels.attention.pooled import bias_row
from vsa_backend.kernels.launch import launch
from vsa_backend.problem import Corrections
from vsa_backend.tiles import TILE_TOKENS, Tiling, ceil_div

QUERY_TILES, KEY_TILES = tl.constexpr(128), tl.constexpr(16)  # that one program scores
SHARES = tl.constexpr(32)  # programs that a head's sum over its tokens is split among


@triton.jit
def _pairs_at(place: Place, query_tiles: tl.tensor, key_tiles: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """Offsets in [batch, heads, query tiles, key tiles]."""
    return (head_start(place, tl.num_programs(1), tiles) + query_tiles) * tiles + key_tiles


@triton.jit(do_not_specialize=["length"])
def _score_and_bias(
    q_mean: Strided,
    k_mean: Strided,
    k: Strided,
    scores: tl.tensor,
    bias: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, tiles = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(length, TILE)
    row_blocks, scale = tl.cdiv(tiles, QUERY_TILES), DIM**-0.5
    rows = tl.program_id(0) % row_blocks * QUERY_TILES + tl.arange(0, QUERY_TILES)
    first = tl.program_id(0) // row_blocks * KEY_TILES
    columns = first + tl.arange(0, KEY_TILES)
    queries = gather(q_mean, place, tl.minimum(rows, tiles - 1), DIM)
    lse = tl.zeros([QUERY_TILES, KEY_TILES], tl.float32)
    for tile in range(first, tl.minimum(first + KEY_TILES, tiles)):
        tokens = run_of_tokens(tile * TILE, length)
        padding = tl.broadcast_to(hiding_bias(tokens[None, :] >= 0), QUERY_TILES, TILE)
        products = tl.dot(queries, gather(k, place, tokens, DIM).T, padding)
        row_max = tl.max(products, 1, keep_dims=True) * (scale * LOG2_E)
        row_sum = tl.sum(tl.exp2(products * (scale * LOG2_E) - row_max), 1, keep_dims=True)
        lse = tl.where(columns[None, :] == tile, (row_max + tl.log2(row_sum)) * (1 / LOG2_E), lse)
    mean_logits = tl.dot(queries, gather(k_mean, place, tl.minimum(columns, tiles - 1), DIM).T) * scale
    inside = rows[:, None] < tiles
    tl.store(scores + _pairs_at(place, rows[:, None], columns, tiles), lse, mask=inside & (columns < tiles))
    at = bias_row(head_start(place, tl.num_programs(1), 1), rows[:, None], tiles) + columns
    tl.store(bias + at, tl.where(columns < tiles, (lse - mean_logits) * DIM**0.5, -float("inf")), mask=inside)


def score_and_bias(q_mean: Tensor, k_mean: Tensor, k: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """The bias is in units of q.k, and is a view of rows that are padded with -inf to a multiple of 64."""
    batch, tiles, heads, dim = q_mean.shape
    padded = tiles + -tiles % TILE_TOKENS
    scores, bias = (
        k.new_empty((batch, heads, tiles, width), dtype=torch.float32) for width in (tiles, padded)
    )
    programs = ceil_div(tiles, QUERY_TILES.value) * padded // KEY_TILES.value
    launch(
        _score_and_bias, (programs, heads, batch), k.device,
        strided(q_mean), strided(k_mean), strided(k[:, tiling.video]), scores, bias, tiling.video_tokens, dim,
    )  # fmt: skip
    return scores, bias[..., :tiles]


@triton.jit
def read_slope(slopes: tl.tensor, place: Place, DIM: tl.constexpr) -> tl.tensor:
    """A head's [DIM, DIM] slope, or its gradient."""
    return tl.load(square_at(slopes, head_start(place, tl.num_programs(1), 1), DIM))


@triton.jit(do_not_specialize=["length"])
def _sum_outer_products(
    x: Strided,
    y: Strided,
    x_mean: Strided,
    weights: tl.tensor,
    shares: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One share of x^T y over the tokens, where x is less its tile's mean, or else times each token's weight."""
    place = Place(tl.program_id(2), tl.program_id(1))
    total = tl.zeros([DIM, DIM], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(length, TILE), SHARES):
        tokens = run_of_tokens(tile * TILE, length)
        rows = gather(x, place, tokens, DIM)
        if x_mean is not None:
            rows -= tl.load(channels_at(x_mean, place, tl.full([], 0, tl.int32) + tile, DIM))
        else:
            at = head_start(place, tl.num_programs(1), length) + tokens
            rows = (rows * tl.load(weights + at, mask=tokens >= 0, other=0.0)[:, None]).to(rows.dtype)
        total = tl.dot(rows.T, gather(y, place, tokens, DIM), total)
    tl.store(square_at(shares, head_start(place, tl.num_programs(1), SHARES) + tl.program_id(0), DIM), total)


def sum_outer_products(
    x: Tensor, y: Tensor, x_mean: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """fp32 [batch, heads, dim, dim]."""
    batch, length, heads, dim = x.shape
    shares = x.new_empty((batch, heads, SHARES.value, dim, dim), dtype=torch.float32)
    launch(
        _sum_outer_products, (SHARES.value, heads, batch), x.device,
        strided(x), strided(y), None if x_mean is None else strided(x_mean), weights, shares, length, dim,
    )  # fmt: skip
    return shares.sum(2)


def slope(k: Tensor, v: Tensor, k_mean: Tensor, tiling: Tiling) -> Tensor:
    total = sum_outer_products(k[:, tiling.video], v[:, tiling.video], k_mean)
    return total.mul_(k.shape[-1] ** -0.5 / tiling.video_tokens).to(k.dtype)


@triton.jit(do_not_specialize=["length"])
def _first_order_grads(
    q: Strided,
    grad: Strided,
    corrections: Corrections,
    grad_q: Strided,
    grad_dropped_weight: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, tokens = Place(tl.program_id(2), tl.program_id(1)), run_of_tokens(tl.program_id(0) * TILE, length)
    at = head_start(place, tl.num_programs(1), length) + tokens
    through_slope = tl.dot(gather(grad, place, tokens, DIM), read_slope(corrections.slope, place, DIM).T)
    tl.store(
        grad_dropped_weight + at, tl.sum(through_slope * gather(q, place, tokens, DIM), 1), mask=tokens >= 0
    )
    scatter(
        grad_q,
        place,
        tokens,
        through_slope * tl.load(corrections.dropped_weight + at, mask=tokens >= 0)[:, None],
    )


def first_order_grads(q: Strided, grad: Strided, corrections: Corrections, grad_q: Strided) -> Tensor:
    """The gradients of the output's term dropped_weight * (q @ slope).

    Fills `grad_q`, and returns the gradient of `dropped_weight`.
    Inside the query-major kernel, the slope's shared memory would leave room for one program in place of two.
    """
    batch, length, heads, dim = q.base.shape
    grad_dropped_weight = torch.empty_like(corrections.dropped_weight)
    launch(
        _first_order_grads, (ceil_div(length, TILE_TOKENS), heads, batch), grad_dropped_weight.device,
        q, grad, corrections, grad_q, grad_dropped_weight, length, dim,
    )  # fmt: skip
    return grad_dropped_weight


@triton.jit
def _tile_size(tile: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(length - tile * TILE, TILE).to(tl.float32)


@triton.jit
def _logit_grads(
    products: tl.tensor,
    pairs: tl.tuple,
    place: Place,
    rows: tl.tensor,
    tile: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """What the bias passes on to the logits of the mean queries `rows` on one tile's keys. Padding keys get garbage."""
    scores, grad_bias = pairs
    at = _pairs_at(place, rows, tile, tl.cdiv(length, TILE))
    lse, grad = (
        tl.load(scores + at, mask=rows >= 0, other=0.0),
        tl.load(grad_bias + at, mask=rows >= 0, other=0.0),
    )
    # No weight exceeds one, and holding a padding key to that keeps it finite.
    softmax = tl.exp2(tl.minimum(products * (DIM**-0.5 * LOG2_E) - lse * LOG2_E, 0.0))
    return (softmax - 1 / _tile_size(tile, length)) * grad


@triton.jit(do_not_specialize=["length"])
def _mean_query_grads(
    q_mean: Strided, k: Strided, pairs: tl.tuple, grad_q_mean: Strided, length: tl.tensor, DIM: tl.constexpr
) -> None:
    place, tiles = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(length, TILE)
    rows = run_of_tokens(tl.program_id(0) * TILE, tiles)
    queries, total = gather(q_mean, place, rows, DIM), tl.zeros([TILE, DIM], tl.float32)
    for tile in range(tiles):
        keys = gather(k, place, run_of_tokens(tile * TILE, length), DIM)
        grad_logits = _logit_grads(tl.dot(queries, keys.T), pairs, place, rows[:, None], tile, length, DIM)
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)
    scatter(grad_q_mean, place, rows, total * DIM**-0.5)


@triton.jit
def _centred(rows: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (rows - tl.sum(rows.to(tl.float32), 0, keep_dims=True) / size).to(rows.dtype)


@triton.jit(do_not_specialize=["length"])
def _add_key_grads(
    q_mean: Strided,
    k: Strided,
    v: Strided,
    pairs: tl.tuple,
    grad_covariance: tl.tensor,
    grad_k: Strided,
    grad_v: Strided,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    tokens, size = run_of_tokens(tile * TILE, length), _tile_size(tile, length)
    keys, total = gather(k, place, tokens, DIM), tl.zeros([TILE, DIM], tl.float32)
    for first in range(0, tl.num_programs(0), TILE):
        rows = run_of_tokens(first, tl.num_programs(0))
        queries = gather(q_mean, place, rows, DIM)
        grad_logits = _logit_grads(tl.dot(keys, queries.T), pairs, place, rows[None, :], tile, length, DIM)
        total = tl.dot(grad_logits.to(keys.dtype), queries, total)
    grad = read_slope(grad_covariance, place, DIM)
    total = tl.dot(_centred(gather(v, place, tokens, DIM), size), grad.T, total)
    scatter(grad_k, place, tokens, gather(grad_k, place, tokens, DIM) + total * DIM**-0.5)
    total = tl.dot(_centred(keys, size), grad)
    scatter(grad_v, place, tokens, gather(grad_v, place, tokens, DIM) + total * DIM**-0.5)


def backward(
    grad_bias: Tensor,
    grad_slope: Tensor,
    scores: Tensor,
    q_mean: Tensor,
    k: Tensor,
    v: Tensor,
    grad_k: Tensor,
    grad_v: Tensor,
    tiling: Tiling,
) -> Tensor:
    batch, tiles, heads, dim = q_mean.shape
    keys, values, *grads = (strided(x[:, tiling.video]) for x in (k, v, grad_k, grad_v))
    grad_q_mean, length = q_mean.new_empty(q_mean.shape), tiling.video_tokens
    launch(
        _mean_query_grads, (ceil_div(tiles, TILE_TOKENS), heads, batch), k.device,
        strided(q_mean), keys, (scores, grad_bias), strided(grad_q_mean), length, dim,
    )  # fmt: skip
    launch(
        _add_key_grads, (tiles, heads, batch), k.device,
        strided(q_mean), keys, values, (scores, grad_bias),
        (grad_slope / length).to(k.dtype), *grads, length, dim,
    )  # fmt: skip
    return grad_q_mean

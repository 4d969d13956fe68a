"""The bias and the first-order term that correct the pooled keys of `grouped` mode, and their gradients.

All tensors are in the grouped order. torch_backend/corrections.py has the formulas.
"""

from typing import NamedTuple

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
from vsa_backend.problem import Gradients, SparseProblem
from vsa_backend.tiles import TILE_TOKENS, Tiling, ceil_div

QUERY_TILES, KEY_TILES = tl.constexpr(128), tl.constexpr(16)  # that one program scores
MOST_SHARES = 32  # programs that a head's sum over its tokens is split among


@triton.jit
def _pairs_at(
    place: Place, rows: tl.tensor, columns: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor
) -> tl.tensor:
    """Offsets in [batch, heads, query tiles, key tiles]."""
    return (head_start(place, tl.num_programs(1), query_tiles) + rows) * key_tiles + columns


@triton.jit
def _note_sums(
    sums: tl.tuple, is_own: tl.tensor, queries: tl.tensor, keys: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Puts the softmax's maximum and sum over one tile of keys in that tile's own column of `sums`."""
    products, scale = tl.dot(queries, keys.T, bias), LOG2_E * keys.shape[1] ** -0.5
    row_max = tl.max(products, 1, keep_dims=True) * scale
    row_sum = tl.sum(tl.exp2(products * scale - row_max), 1, keep_dims=True)
    return tl.where(is_own, row_max, sums[0]), tl.where(is_own, row_sum, sums[1])


@triton.jit(do_not_specialize=["query_tiles", "length"])
def _score_and_bias(
    q_mean: Strided,
    k_mean: Strided,
    k: Strided,
    scores: tl.tensor,
    bias: tl.tensor,
    query_tiles: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, tiles = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(length, TILE)
    row_blocks, scale = tl.cdiv(query_tiles, QUERY_TILES), DIM**-0.5
    rows = tl.program_id(0) % row_blocks * QUERY_TILES + tl.arange(0, QUERY_TILES)
    first = tl.program_id(0) // row_blocks * KEY_TILES
    columns = first + tl.arange(0, KEY_TILES)
    queries = gather(q_mean, place, tl.minimum(rows, query_tiles - 1), DIM)
    sums = tl.zeros([QUERY_TILES, KEY_TILES], tl.float32), tl.full([QUERY_TILES, KEY_TILES], 1, tl.float32)
    wholes = length // TILE
    for tile in range(first, tl.minimum(first + KEY_TILES, wholes)):
        keys = tl.load(channels_at(k, place, tl.arange(0, TILE)[:, None] + tile * TILE, DIM))
        sums = _note_sums(sums, columns[None, :] == tile, queries, keys, None)
    if wholes < tiles and wholes // KEY_TILES == first // KEY_TILES:  # only the last tile needs a mask
        tokens = run_of_tokens(wholes * TILE, length)
        padding = tl.broadcast_to(hiding_bias(tokens[None, :] >= 0), QUERY_TILES, TILE)
        sums = _note_sums(sums, columns[None, :] == wholes, queries, gather(k, place, tokens, DIM), padding)
    lse = (sums[0] + tl.log2(sums[1])) * (1 / LOG2_E)
    mean_logits = tl.dot(queries, gather(k_mean, place, tl.minimum(columns, tiles - 1), DIM).T) * scale
    inside = rows[:, None] < query_tiles
    tl.store(
        scores + _pairs_at(place, rows[:, None], columns, query_tiles, tiles),
        lse,
        mask=inside & (columns < tiles),
    )
    at = bias_row(head_start(place, tl.num_programs(1), 1), rows[:, None], query_tiles, tiles) + columns
    tl.store(bias + at, tl.where(columns < tiles, lse - mean_logits, -float("inf")), mask=inside)


def score_and_bias(q_mean: Tensor, k_mean: Tensor, k: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    (batch, query_tiles, heads, dim), tiles = q_mean.shape, tiling.video_tiles
    padded = tiles + -tiles % TILE_TOKENS
    scores, bias = (
        k.new_empty((batch, heads, query_tiles, width), dtype=torch.float32) for width in (tiles, padded)
    )
    programs = ceil_div(query_tiles, QUERY_TILES.value) * padded // KEY_TILES.value
    launch(
        _score_and_bias, (programs, heads, batch), k.device,
        strided(q_mean), strided(k_mean), strided(tiling.video_of(k)), scores, bias,
        query_tiles, tiling.video_tokens, dim,
    )  # fmt: skip
    return scores, bias


@triton.jit
def read_covariance(covariances: tl.tensor, place: Place, DIM: tl.constexpr) -> tl.tensor:
    """A head's [DIM, DIM] covariance, or its gradient."""
    return tl.load(square_at(covariances, head_start(place, tl.num_programs(1), 1), DIM))


class FirstOrder(NamedTuple):
    covariance: Tensor
    limit: Tensor

    @staticmethod
    def of(problem: SparseProblem) -> "FirstOrder | None":
        if problem.covariance is None or problem.term_limit is None:
            return None
        return FirstOrder(problem.covariance, problem.term_limit)


@triton.jit
def first_order_term(q: tl.tensor, first_order: FirstOrder, place: Place) -> tl.tuple:
    """The term for a tile of queries, and the factor that has held it to the limit."""
    term = tl.dot(q, read_covariance(first_order.covariance, place, q.shape[1]))
    limit = tl.load(first_order.limit + head_start(place, tl.num_programs(1), 1))
    factor = tl.minimum(limit * tl.rsqrt(tl.sum(term * term, 1, keep_dims=True) + 1e-30), 1.0)
    return term * factor, factor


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
    for tile in range(tl.program_id(0), tl.cdiv(length, TILE), tl.num_programs(0)):
        tokens = run_of_tokens(tile * TILE, length)
        rows = gather(x, place, tokens, DIM)
        if x_mean is not None:
            rows -= tl.load(channels_at(x_mean, place, tl.full([], 0, tl.int32) + tile, DIM))
        else:
            at = head_start(place, tl.num_programs(1), length) + tokens
            rows = (rows * tl.load(weights + at, mask=tokens >= 0, other=0.0)[:, None]).to(rows.dtype)
        total = tl.dot(rows.T, gather(y, place, tokens, DIM), total)
    tl.store(
        square_at(shares, head_start(place, tl.num_programs(1), tl.num_programs(0)) + tl.program_id(0), DIM),
        total,
    )


def sum_outer_products(
    x: Tensor, y: Tensor, x_mean: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    """fp32 [batch, heads, dim, dim]."""
    batch, length, heads, dim = x.shape
    count = min(ceil_div(length, TILE_TOKENS), MOST_SHARES)
    shares = x.new_empty((batch, heads, count, dim, dim), dtype=torch.float32)
    launch(
        _sum_outer_products, (count, heads, batch), x.device,
        strided(x), strided(y), None if x_mean is None else strided(x_mean), weights, shares, length, dim,
    )  # fmt: skip
    return shares.sum(2)


def covariance(k: Tensor, v: Tensor, k_mean: Tensor, tiling: Tiling) -> Tensor:
    total = sum_outer_products(tiling.video_of(k), tiling.video_of(v), k_mean)
    return total.mul_(k.shape[-1] ** -0.5 / tiling.video_tokens).to(k.dtype)


@triton.jit(do_not_specialize=["length"])
def _first_order_grads(
    q: Strided,
    grad: Strided,
    first_order: FirstOrder,
    term_weight: tl.tensor,
    grad_q: Strided,
    grad_dropped_weight: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, tokens = Place(tl.program_id(2), tl.program_id(1)), run_of_tokens(tl.program_id(0) * TILE, length)
    at = head_start(place, tl.num_programs(1), length) + tokens
    grads = gather(grad, place, tokens, DIM)
    term = first_order_term(gather(q, place, tokens, DIM), first_order, place)[0]
    tl.store(grad_dropped_weight + at, tl.sum(grads * term, 1), mask=tokens >= 0)
    through_term = tl.dot(grads, read_covariance(first_order.covariance, place, DIM).T)
    scatter(grad_q, place, tokens, through_term * tl.load(term_weight + at, mask=tokens >= 0)[:, None])


def first_order_grads(
    q: Strided, grad: Strided, first_order: FirstOrder, term_weight: Tensor, grad_q: Strided
) -> Tensor:
    """Fill `grad_q` with what the first-order term passes on, and return the gradient of the weight on pooled keys.

    Inside the query-major kernel, the covariance's shared memory would leave room for one program in place of two.
    """
    batch, length, heads, dim = q.base.shape
    grad_dropped_weight = torch.empty_like(term_weight)
    launch(
        _first_order_grads, (ceil_div(length, TILE_TOKENS), heads, batch), term_weight.device,
        q, grad, first_order, term_weight, grad_q, grad_dropped_weight, length, dim,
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
    query_tiles: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """What the bias passes on to the logits of the mean queries `rows` on one tile's keys. Padding keys get garbage."""
    scores, grad_bias = pairs
    at = _pairs_at(place, rows, tile, query_tiles, tl.cdiv(length, TILE))
    lse = tl.load(scores + at, mask=rows >= 0, other=0.0)
    grad = tl.load(grad_bias + at, mask=rows >= 0, other=0.0)
    # No weight exceeds one, and holding a padding key to that keeps it finite.
    softmax = tl.exp2(tl.minimum(products * (DIM**-0.5 * LOG2_E) - lse * LOG2_E, 0.0))
    return (softmax - 1 / _tile_size(tile, length)) * grad


@triton.jit(do_not_specialize=["query_tiles", "length"])
def _mean_query_grads(
    q_mean: Strided,
    k: Strided,
    pairs: tl.tuple,
    grad_q_mean: Strided,
    query_tiles: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    place, tiles = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(length, TILE)
    rows = run_of_tokens(tl.program_id(0) * TILE, query_tiles)
    queries, total = gather(q_mean, place, rows, DIM), tl.zeros([TILE, DIM], tl.float32)
    for tile in range(tiles):
        keys = gather(k, place, run_of_tokens(tile * TILE, length), DIM)
        grad_logits = _logit_grads(
            tl.dot(queries, keys.T), pairs, place, rows[:, None], tile, query_tiles, length, DIM
        )
        total = tl.dot(grad_logits.to(keys.dtype), keys, total)
    scatter(grad_q_mean, place, rows, total * DIM**-0.5)


@triton.jit
def _centred(rows: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (rows - tl.sum(rows.to(tl.float32), 0, keep_dims=True) / size).to(rows.dtype)


@triton.jit(do_not_specialize=["query_tiles", "length"])
def _add_key_grads(
    q_mean: Strided,
    k: Strided,
    v: Strided,
    pairs: tl.tuple,
    grad_covariance: tl.tensor,
    grad_k: Strided,
    grad_v: Strided,
    query_tiles: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    tokens, size = run_of_tokens(tile * TILE, length), _tile_size(tile, length)
    keys, total = gather(k, place, tokens, DIM), tl.zeros([TILE, DIM], tl.float32)
    for first in range(0, query_tiles, TILE):
        rows = run_of_tokens(first, query_tiles)
        queries = gather(q_mean, place, rows, DIM)
        grad_logits = _logit_grads(
            tl.dot(keys, queries.T), pairs, place, rows[None, :], tile, query_tiles, length, DIM
        )
        total = tl.dot(grad_logits.to(keys.dtype), queries, total)
    grad = read_covariance(grad_covariance, place, DIM)
    total = tl.dot(_centred(gather(v, place, tokens, DIM), size), grad.T, total)
    scatter(grad_k, place, tokens, gather(grad_k, place, tokens, DIM) + total * DIM**-0.5)
    total = tl.dot(_centred(keys, size), grad)
    scatter(grad_v, place, tokens, gather(grad_v, place, tokens, DIM) + total * DIM**-0.5)


def add_correction_grads(grads: Gradients, problem: SparseProblem, q_mean: Tensor, scores: Tensor) -> Tensor:
    assert grads.covariance is not None
    (batch, query_tiles, heads, dim), keys = q_mean.shape, problem.keys
    k, v, grad_k, grad_v = (strided(keys.video_of(x)) for x in (problem.k, problem.v, grads.k, grads.v))
    grad_q_mean = q_mean.new_empty(q_mean.shape)
    shared = {"q_mean": strided(q_mean), "k": k, "pairs": (scores, grads.bias), "query_tiles": query_tiles}
    shared |= {"length": keys.video_tokens, "DIM": dim}
    launch(
        _mean_query_grads, (ceil_div(query_tiles, TILE_TOKENS), heads, batch), q_mean.device,
        **shared, grad_q_mean=strided(grad_q_mean),
    )  # fmt: skip
    launch(
        _add_key_grads, (keys.video_tiles, heads, batch), q_mean.device, **shared, v=v, grad_k=grad_k, grad_v=grad_v,
        grad_covariance=(grads.covariance / keys.video_tokens).to(q_mean.dtype),
    )  # fmt: skip
    return grad_q_mean

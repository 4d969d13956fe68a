"""One kernel on the tile means: the scores that choose the tiles and, for a gate, the coarse term."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    gather,
    head_start,
    run_of_tokens,
    scatter,
    strided,
)
from vsa_backend.kernels.attention.loop import Pair, sweep_dense
from vsa_backend.kernels.attention.softmax import online_start, online_step
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import axes, video_tile_size
from vsa_backend.tiles import TILE_TOKENS, Shape, Tiling, ceil_div

SLICE = tl.constexpr(32)  # channels of one product in fp32; more would not fit the registers


class CoarseTerm(NamedTuple):
    """Attention between the means, rounded to the dtype of `out`, as `attention.dense` would give it."""

    v_mean: Strided
    out: Strided
    lse: Tensor


def empty_term(v_mean: Tensor, dtype: torch.dtype) -> CoarseTerm:
    batch, tiles, heads, _ = v_mean.shape
    out = v_mean.new_empty(v_mean.shape, dtype=dtype)
    return CoarseTerm(strided(v_mean), strided(out), v_mean.new_empty(batch, heads, tiles))


@triton.jit
def _from_channel(x: Strided, channel: tl.tensor) -> Strided:
    return Strided(x.base + channel, x.batch_stride, x.token_stride, x.head_stride)


@triton.jit
def _products(
    q_mean: Strided, k_mean: Strided, place: Place, own: tl.tensor, block: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """With fp32's accuracy, which takes the matrix units three passes."""
    products = tl.zeros([TILE, TILE], tl.float32)
    for channel in range(0, DIM, SLICE):
        q = gather(_from_channel(q_mean, channel), place, own, SLICE)
        k = gather(_from_channel(k_mean, channel), place, block, SLICE)
        products = tl.dot(q, k.T, products, input_precision="tf32x3")
    return products


@triton.jit
def _rounded_step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, tiles: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    return online_step(state, q, k.to(q.dtype), v.to(q.dtype), tiles, bias)


@triton.jit
def _write_term(
    q_mean: Strided,
    k_mean: Strided,
    term: tl.tuple,
    place: Place,
    own: tl.tensor,
    tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    q = gather(q_mean, place, own, DIM).to(term.out.base.dtype.element_ty)
    pair = Pair(k_mean, term.v_mean, None, None, None, None, None)
    row_max, row_sum, acc = sweep_dense(_rounded_step, online_start(DIM), q, pair, place, 0, tiles, DIM, 0)
    scatter(term.out, place, own, acc * (1 / row_sum))
    lse = term.lse + head_start(place, tl.num_programs(1), tiles) + own[:, None]
    tl.store(lse, row_max + tl.log2(row_sum), mask=own[:, None] >= 0)


@triton.jit(do_not_specialize=["first", "rows", "tiles", "frames", "height", "width"])
def _score(
    q_mean: Strided,
    k_mean: Strided,
    scores: tl.tensor,
    term: CoarseTerm,
    first: tl.tensor,
    rows: tl.tensor,
    tiles: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    BY_SIZE: tl.constexpr,
) -> None:
    """A program has 64 query tiles, and scores them against 64 key tiles. Before those come any for the term."""
    place, row_blocks = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(rows, TILE)
    own = run_of_tokens(first + tl.program_id(0) % row_blocks * TILE, first + rows)
    start = (tl.program_id(0) // row_blocks - (0 if term is None else 1)) * TILE
    if start >= 0:
        block = run_of_tokens(start, tiles)
        score = _products(q_mean, k_mean, place, own, block, DIM) * DIM**-0.5
        if BY_SIZE:
            score += tl.log(video_tile_size(block, frames, height, width).to(tl.float32))[None, :]
        scores += (head_start(place, tl.num_programs(1), rows) - first) * tiles + start
        at = own[:, None].to(tl.int64) * tiles + tl.arange(0, TILE)
        tl.store(scores + at, score, mask=(own[:, None] >= 0) & (block >= 0))
    elif term is not None:
        _write_term(q_mean, k_mean, term, place, own, tiles, DIM)


def tile_scores(
    q_mean: Tensor, k_mean: Tensor, grid: Shape, by_size: bool, rows: range, term: CoarseTerm | None = None
) -> Tensor:
    """fp32 [batch, heads, rows, tiles]. Also writes the same query tiles' rows of `term`."""
    batch, tiles, heads, dim = q_mean.shape
    scores = q_mean.new_empty(batch, heads, len(rows), tiles)
    programs = ceil_div(len(rows), TILE_TOKENS) * (ceil_div(tiles, TILE_TOKENS) + (term is not None))
    launch(
        _score, (programs, heads, batch), q_mean.device,
        strided(q_mean), strided(k_mean), scores, term, rows.start, len(rows), tiles,
        *axes(Tiling(grid)), dim, by_size,
    )  # fmt: skip
    return scores

"""The loops that every attention kernel runs. A kernel is a step function and what comes before and after.

A step is `state = STEP(state, own, first, second, tokens, bias)`: `own` is what the program holds throughout,
`first` and `second` are 64 rows of the pair of tensors being swept, and `bias` is added to the products q.k
(None in the hot loop).
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import WORD, kept_bits
from vsa_backend.kernels.plan import Plan, packed_tokens, read_span
from vsa_backend.kernels.schedule import SparseSchedule
from vsa_backend.kernels.table import run_of_tokens
from vsa_backend.kernels.tensors import EDGE, TILE, Place, Strided, gather, read_whole, strided

LOG2_E = tl.constexpr(math.log2(math.e))


class Pair(NamedTuple):
    """Two tensors that are read at the same tokens: k and v, or q and the output's gradient."""

    first: Strided
    second: Strided
    first_boxes: tl.tensor_descriptor
    second_boxes: tl.tensor_descriptor
    frame_pitch: tl.tensor
    row_pitch: tl.tensor


class Pooled(NamedTuple):
    """One key and value for each video tile, which stand in for it wherever it is dropped."""

    k: Strided
    v: Strided
    log_sizes: Tensor
    kept: Tensor  # see `kept_bits`


class Keys(NamedTuple):
    """All that one program's queries attend to. With no plan that is every token, as ORDER allows."""

    pair: Pair
    plan: Plan
    pooled: Pooled
    pooled_boxes: tl.tuple
    place: Place
    tile: tl.tensor
    row: tl.tensor
    video_tiles: tl.tensor
    length: tl.tensor
    ORDER: tl.constexpr


def pooled_keys(schedule: SparseSchedule, k_mean: Tensor, v_mean: Tensor) -> Pooled:
    kept = kept_bits(schedule.lists, schedule.tiling.tiles)
    return Pooled(strided(k_mean), strided(v_mean), schedule.queries.sizes.log(), kept)


@triton.jit
def in_registers(rows: tl.tensor) -> tl.tensor:
    """`rows`, as the result of a product. Triton keeps that in registers, and a loaded operand in shared memory."""
    slot = tl.arange(0, TILE)
    return tl.dot((slot[:, None] == slot[None, :]).to(rows.dtype), rows).to(rows.dtype)


@triton.jit
def logits(rows: tl.tensor, columns: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """The fp32 products plus `bias`, and the factor that makes base-2 logits of them.

    Scaling q or k instead would round it a second time.
    """
    start = None if bias is None else tl.broadcast_to(bias, TILE, TILE)
    return tl.dot(rows, columns.T, start), LOG2_E * rows.shape[1] ** -0.5


@triton.jit
def _gathered_step(
    STEP: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    pair: Pair,
    place: Place,
    tokens: tl.tensor,
    visible: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """A step over any 64 tokens. Padding reads as zeros."""
    first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
    bias = None if visible is None else tl.where(visible, 0.0, -float("inf"))
    return STEP(state, own, first, second, tokens, bias)


@triton.jit
def sweep_dense(
    STEP: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    pair: Pair,
    place: Place,
    tile: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tuple:
    """Take all `length` tokens. ORDER -1 hides those after each of the tile's own, and 1 those before."""
    own_tokens = tile * TILE + tl.arange(0, TILE)
    for first in range(tile * TILE if ORDER > 0 else 0, (tile + 1) * TILE if ORDER < 0 else length, TILE):
        tokens = run_of_tokens(first, length)
        visible = tokens[None, :] >= 0
        if ORDER != 0:
            visible &= (tokens[None, :] - own_tokens[:, None]) * ORDER >= 0
        state = _gathered_step(STEP, state, own, pair, place, tokens, visible, DIM)
    return state


@triton.jit
def sweep(
    STEP: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    pair: Pair,
    place: Place,
    plan: Plan,
    program: tl.tensor,
    DIM: tl.constexpr,
    HIDE_PADDING: tl.constexpr = True,
) -> tl.tuple:
    """Take the steps that the plan has for `program`."""
    slot = tl.arange(0, TILE)
    box = slot // (EDGE * EDGE) * pair.frame_pitch + slot // EDGE % EDGE * pair.row_pitch + slot % EDGE
    origins, wholes = read_span(plan, program, 0)
    quarters = read_span(plan, program, 1)
    # Reading where they lie a step ahead leaves all of the pipeline's stages to the tiles themselves.
    upcoming = tl.load(origins, mask=wholes > 0, other=0)
    for step in range(1, wholes + 1):
        origin = upcoming
        upcoming = tl.load(origins + step, mask=step < wholes, other=0)
        first = read_whole(pair.first, pair.first_boxes, place, origin, origin + box, DIM)
        second = read_whole(pair.second, pair.second_boxes, place, origin, origin + box, DIM)
        state = STEP(state, own, first, second, origin + box, None)

    table = plan.table.tokens + place.batch * plan.table.sample_stride
    upcoming_tokens = packed_tokens(table, quarters, 0)
    for step in range(1, tl.cdiv(quarters[1], 4) + 1):
        tokens = upcoming_tokens
        upcoming_tokens = packed_tokens(table, quarters, step)
        visible = tokens[None, :] >= 0 if HIDE_PADDING else None
        state = _gathered_step(STEP, state, own, pair, place, tokens, visible, DIM)
    return state


@triton.jit
def pooled_bias(
    pooled: Pooled,
    row: tl.tensor,
    start: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """For 64 tiles from `start`: a dropped one weighs as much as its tokens, and one that `row` keeps nothing."""
    words = pooled.kept + (row.to(tl.int64) * tl.cdiv(tiles, TILE) + start // TILE) * 2
    slot = tl.arange(0, TILE)
    word = tl.where(slot < WORD, tl.load(words), tl.load(words + 1))
    log_sizes = tl.load(pooled.log_sizes + start + slot, mask=start + slot < video_tiles, other=-float("inf"))
    return tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), log_sizes * DIM**0.5)


@triton.jit
def sweep_pooled(
    STEP: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    pooled: Pooled,
    pooled_boxes: tl.tuple,
    place: Place,
    row: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Take a query tile's steps over the pooled keys."""
    for start in range(0, video_tiles, TILE):
        tiles = tl.minimum(start + tl.arange(0, TILE), video_tiles - 1)
        k = read_whole(pooled.k, pooled_boxes[0], place, start, tiles, DIM)
        v = read_whole(pooled.v, pooled_boxes[1], place, start, tiles, DIM)
        bias = pooled_bias(pooled, row, start, tl.num_programs(0), video_tiles, DIM)
        state = STEP(state, own, k, v, tiles, bias[None, :])
    return state


@triton.jit
def sweep_keys(STEP: tl.constexpr, state: tl.tuple, own: tl.tuple, keys: Keys, DIM: tl.constexpr) -> tl.tuple:
    if keys.plan is None:
        state = sweep_dense(STEP, state, own, keys.pair, keys.place, keys.tile, keys.length, DIM, keys.ORDER)
    else:
        state = sweep(STEP, state, own, keys.pair, keys.place, keys.plan, keys.row, DIM)
    if keys.pooled is not None:
        state = sweep_pooled(
            STEP, state, own, keys.pooled, keys.pooled_boxes, keys.place, keys.row, keys.video_tiles, DIM
        )
    return state


@triton.jit
def query_program() -> tl.tuple:
    """Place, tile and row of a program on a (tiles, heads, batch) grid. Last tiles first: they take longest."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    return place, tile, (place.batch * tl.num_programs(1) + place.head) * tl.num_programs(0) + tile


@triton.jit
def head_start(place: Place, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The offset of a head in a dense [batch, heads, tokens] tensor."""
    return (place.batch * heads + place.head).to(tl.int64) * tokens

"""The loops that every attention kernel runs. A kernel is a step function and what comes before and after.

A step is `state = STEP(state, own, first, second, tokens, bias)`: `own` is what the program holds throughout,
`first` and `second` are 64 rows of the pair of tensors being swept, and `bias` is added to the products q.k
(in the hot loop, None or one number for each row).
"""

from typing import NamedTuple

import triton
import triton.language as tl

from vsa_backend.kernels.lists import kept_words
from vsa_backend.kernels.plan import (
    MEMBER_BITS,
    Plan,
    is_filled,
    is_kept,
    packed_entries,
    packed_tokens,
    read_span,
)
from vsa_backend.kernels.pooled import Pooled, bias_row, pooled_bias
from vsa_backend.kernels.products import hiding_bias
from vsa_backend.kernels.queries import Bundle
from vsa_backend.kernels.table import run_of_tokens
from vsa_backend.kernels.tensors import EDGE, TILE, Place, Strided, gather, head_start, read_whole
from vsa_backend.problem import Corrections


class Pair(NamedTuple):
    """Two tensors that are read at the same tokens: k and v, or q and the output's gradient."""

    first: Strided
    second: Strided
    first_boxes: tl.tensor_descriptor
    second_boxes: tl.tensor_descriptor
    frame_pitch: tl.tensor
    row_pitch: tl.tensor


class Keys(NamedTuple):
    """All that a query-major kernel attends to. With no plan that is all `length` tokens."""

    pair: Pair
    plan: Plan
    pooled: Pooled
    pooled_boxes: tl.tuple
    corrections: Corrections | None
    video_tiles: tl.tensor
    length: tl.tensor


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
    for start in range(tile * TILE if ORDER > 0 else 0, (tile + 1) * TILE if ORDER < 0 else length, TILE):
        tokens = run_of_tokens(start, length)
        visible = tokens[None, :] >= 0
        if ORDER != 0:
            visible &= (tokens[None, :] - own_tokens[:, None]) * ORDER >= 0
        first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
        state = STEP(state, own, first, second, tokens, hiding_bias(visible))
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
    members: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Take the steps that the plan has for `program`. With no `members` nothing is hidden: padding reads as zeros."""
    slot = tl.arange(0, TILE)
    box = slot // (EDGE * EDGE) * pair.frame_pitch + slot // EDGE % EDGE * pair.row_pitch + slot % EDGE
    entries, wholes = read_span(plan, program, 0)
    quarters = read_span(plan, program, 1)
    # Reading where they lie a step ahead leaves all of the pipeline's stages to the tiles themselves.
    upcoming = tl.load(entries, mask=wholes > 0, other=0)
    for step in range(1, wholes + 1):
        entry, origin = upcoming, upcoming >> MEMBER_BITS
        upcoming = tl.load(entries + step, mask=step < wholes, other=0)
        first = read_whole(pair.first, pair.first_boxes, place, origin, origin + box, DIM)
        second = read_whole(pair.second, pair.second_boxes, place, origin, origin + box, DIM)
        bias = None if members is None else hiding_bias(is_kept(entry, members))
        state = STEP(state, own, first, second, origin + box, bias)

    table = plan.table.tokens + place.batch * plan.table.sample_stride
    upcoming_slots = packed_entries(quarters, 0)
    upcoming_tokens = packed_tokens(table, upcoming_slots)
    for step in range(1, tl.cdiv(quarters[1], 4) + 1):
        slots, tokens = upcoming_slots, upcoming_tokens
        upcoming_slots = packed_entries(quarters, step)
        upcoming_tokens = packed_tokens(table, upcoming_slots)
        first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
        bias = (
            None if members is None else hiding_bias(is_filled(tl.where(is_kept(slots, members), slots, 0)))
        )
        state = STEP(state, own, first, second, tokens, bias)
    return state


@triton.jit
def sweep_tokens(
    STEP: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    keys: Keys,
    bundle: Bundle,
    DIM: tl.constexpr,
    ORDER: tl.constexpr,
) -> tl.tuple:
    """Take a bundle's steps over real keys."""
    if keys.plan is None:
        state = sweep_dense(STEP, state, own, keys.pair, bundle.place, bundle.tile, keys.length, DIM, ORDER)
    else:
        state = sweep(STEP, state, own, keys.pair, bundle.place, keys.plan, bundle.row, bundle.members, DIM)
    return state


@triton.jit
def sweep_pooled(
    STEP: tl.constexpr, state: tl.tuple, own: tl.tuple, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tuple:
    """Take a bundle's steps over the pooled keys, if there are any."""
    if keys.pooled is not None:
        words = kept_words(keys.pooled.kept, bundle.row + bundle.members[:, None], tl.num_programs(0))
        head = head_start(bundle.place, tl.num_programs(1), 1)
        row = None if keys.corrections is None else bias_row(head, bundle.tile, keys.video_tiles)
        for start in range(0, keys.video_tiles, TILE):
            tiles = tl.minimum(start + tl.arange(0, TILE), keys.video_tiles - 1)
            k = read_whole(keys.pooled.k, keys.pooled_boxes[0], bundle.place, start, tiles, DIM)
            v = read_whole(keys.pooled.v, keys.pooled_boxes[1], bundle.place, start, tiles, DIM)
            state = STEP(state, own, k, v, tiles, pooled_bias(keys.pooled, words, row, start, DIM))
    return state

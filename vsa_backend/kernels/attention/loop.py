"""The loops that every attention kernel runs. A kernel is a step function and what comes before and after.

A step is `state = STEP(state, own, first, second, tokens, bias)`: `own` is what the program holds throughout,
`first` and `second` are 64 rows of the pair of tensors being swept, and `bias` is added to the products q.k
(in the hot loop, None or one number for each row).
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from vsa_backend.kernels.addressing import (
    EDGE,
    QUARTER,
    TILE,
    Extent,
    Place,
    Strided,
    by_slot,
    gather,
    head_start,
    read_whole,
    run_of_tokens,
)
from vsa_backend.kernels.attention.pooled import Pooled, pooled_bias, pooled_row
from vsa_backend.kernels.attention.schedule import (
    MEMBER_BITS,
    Plan,
    is_filled,
    is_kept,
    packed_entries,
    packed_quarters,
    packed_tokens,
    read_span,
)
from vsa_backend.kernels.tiling.quantise import Quantised, read_quantised_quarters, read_quantised_tile
from vsa_backend.kernels.tiling.table import TileTable


class Pair(NamedTuple):
    """Two tensors that are read at the same tokens: k and v, or q and the output's gradient."""

    first: Strided
    second: Strided
    first_desc: tl.tensor_descriptor
    second_desc: tl.tensor_descriptor
    frame_pitch: tl.tensor
    row_pitch: tl.tensor
    quantised: Quantised | None  # is read in their place, and the descriptors are then its own
    first_tile: tl.tensor | None  # the head's, in that copy


@triton.jit
def read_tile(pair: Pair, place: Place, origin: tl.tensor, tokens: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    if pair.quantised is None:
        first = read_whole(pair.first, pair.first_desc, place, origin, tokens, DIM)
        second = read_whole(pair.second, pair.second_desc, place, origin, tokens, DIM)
    else:
        first, second = read_quantised_tile(
            pair.quantised, pair.first_desc, pair.second_desc, pair.first_tile, origin, DIM
        )
    return first, second


@triton.jit
def read_quarters(
    pair: Pair, place: Place, entries: tl.tensor, tokens: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    if pair.quantised is None:
        first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
    else:
        first, second = read_quantised_quarters(
            pair.quantised, pair.first_tile, packed_quarters(entries), DIM
        )
    return first, second


LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def in_registers(rows: tl.tensor) -> tl.tensor:
    """`rows`, as the result of a product. Triton keeps that in registers, and a loaded operand in shared memory."""
    slot = tl.arange(0, TILE)
    return tl.dot((slot[:, None] == slot[None, :]).to(rows.dtype), rows).to(rows.dtype)


@triton.jit
def hiding_bias(visible: tl.tensor) -> tl.tensor:
    """The bias that leaves weight only where `visible` is true."""
    return tl.where(visible, 0.0, -float("inf"))


@triton.jit
def logits(rows: tl.tensor, columns: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """(products, scale, shift), of which the base-2 logits with `bias` are products * scale + shift.

    Scaling q or k instead would round it a second time. A bias for whole rows is the shift, which costs less.
    """
    scale: tl.constexpr = LOG2_E * rows.shape[1] ** -0.5
    if bias is None:
        start, shift = None, 0.0
    elif bias.shape[1] == 1:
        start, shift = None, bias * scale
    else:
        start, shift = tl.broadcast_to(bias, TILE, TILE), 0.0
    return tl.dot(rows, columns.T, start), scale, shift


class Bundle(NamedTuple):
    """A tile of queries or, if tiles are small, up to four side by side, which then load their keys together."""

    place: Place
    extent: Extent  # of all the queries
    tile: tl.tensor  # the first
    row: tl.tensor  # of that tile in [batch, heads, tiles]
    size: tl.tensor  # in tiles; 0 leaves the program idle
    members: tl.tensor  # [64]: which of the tiles each slot belongs to
    tokens: tl.tensor  # [64], and -1 for padding


@triton.jit
def _tokens_at(table: TileTable, tile: tl.tensor, members: tl.tensor, quarters_each: tl.tensor) -> tl.tensor:
    return table.tokens + (tile + members) * TILE + (tl.arange(0, TILE) - members * quarters_each * QUARTER)


@triton.jit
def find_bundle(table: TileTable, length: tl.tensor, video_tiles: tl.tensor) -> Bundle:
    """For a program of a (query tiles, heads, batch) grid. With no table, a tile is a run of 64 tokens."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # last tiles first: they take longest
    row = (place.batch * tl.num_programs(1) + place.head) * tl.num_programs(0) + tile
    slot = tl.arange(0, TILE)
    if table is None:
        size, members = tl.full([], 1, tl.int32), tl.zeros_like(slot)
        tokens = run_of_tokens(tile * TILE, length)
    else:
        size = tl.load(table.bundles + tile)
        quarters_each = 4 // tl.maximum(size, 1)
        members = tl.minimum(slot // QUARTER // quarters_each, size - 1)  # -1 in an idle program
        tokens = tl.load(_tokens_at(table, tile, members, quarters_each), mask=members >= 0, other=-1)
    return Bundle(place, Extent(length, tl.num_programs(0), video_tiles), tile, row, size, members, tokens)


@triton.jit
def tokens_again(bundle: Bundle, table: TileTable) -> tl.tensor:
    """`bundle.tokens`, for use after the loops, which have no registers to spare for them."""
    if table is None:
        tokens = bundle.tokens
    else:
        tokens = tl.load(_tokens_at(table, bundle.tile, bundle.members, 4 // bundle.size))
    return tokens


class Keys(NamedTuple):
    """All that a query-major kernel attends to. With no plan that is every token."""

    pair: Pair
    plan: Plan | None
    pooled: Pooled | None
    pooled_desc: tl.tuple
    kept: tl.tensor
    extent: Extent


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
    CAUSAL: tl.constexpr,
) -> tl.tuple:
    """Take all `length` tokens. CAUSAL -1 hides those after each of the tile's own, and 1 those before."""
    own_tokens = tile * TILE + tl.arange(0, TILE)
    for start in range(tile * TILE if CAUSAL > 0 else 0, (tile + 1) * TILE if CAUSAL < 0 else length, TILE):
        tokens = run_of_tokens(start, length)
        visible = tokens[None, :] >= 0
        if CAUSAL != 0:
            visible &= (tokens[None, :] - own_tokens[:, None]) * CAUSAL >= 0
        first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
        state = STEP(state, own, first, second, tokens, hiding_bias(visible))
    return state


@triton.jit
def _two_entries(entries: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tuple:
    """A last entry with no partner is taken twice, the second time hidden from every member."""
    first = tl.load(entries + at, mask=at < count, other=0)
    second = tl.load(entries + tl.minimum(at + 1, count - 1), mask=at < count, other=0)
    return first, tl.where(at + 1 < count, second, second | (2**MEMBER_BITS - 1))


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
    DOUBLE_STEP: tl.constexpr = None,
) -> tl.tuple:
    """Take the steps that the plan has for `program`. With no `members` nothing is hidden: padding reads as zeros.

    A DOUBLE_STEP takes whole tiles two at a time. Its arguments are `state`, `own`, and two each of rows and biases.
    """
    slot = tl.arange(0, TILE)
    cube = slot // (EDGE * EDGE) * pair.frame_pitch + slot // EDGE % EDGE * pair.row_pitch + slot % EDGE
    entries, wholes = read_span(plan, program, 0)
    quarters = read_span(plan, program, 1)
    # Reading where they lie a step ahead leaves all of the pipeline's stages to the tiles themselves.
    if DOUBLE_STEP is None:
        upcoming = tl.load(entries, mask=wholes > 0, other=0)
        for step in range(1, wholes + 1):
            entry, origin = upcoming, upcoming >> MEMBER_BITS
            upcoming = tl.load(entries + step, mask=step < wholes, other=0)
            first, second = read_tile(pair, place, origin, origin + cube, DIM)
            bias = None if members is None else hiding_bias(is_kept(entry, members))
            state = STEP(state, own, first, second, origin + cube, bias)
    else:
        upcoming = _two_entries(entries, 0, wholes)
        for step in range(2, wholes + 2, 2):
            a, b = upcoming
            upcoming = _two_entries(entries, step, wholes)
            rows_a = read_tile(pair, place, a >> MEMBER_BITS, (a >> MEMBER_BITS) + cube, DIM)
            rows_b = read_tile(pair, place, b >> MEMBER_BITS, (b >> MEMBER_BITS) + cube, DIM)
            biases = hiding_bias(is_kept(a, members)), hiding_bias(is_kept(b, members))
            state = DOUBLE_STEP(state, own, (rows_a, rows_b), biases)

    table = plan.table.tokens + place.batch * plan.table.sample_stride
    upcoming_entries = packed_entries(quarters, 0)
    upcoming_tokens = packed_tokens(table, upcoming_entries)
    for step in range(1, tl.cdiv(quarters[1], 4) + 1):
        packed, tokens, slots = upcoming_entries, upcoming_tokens, by_slot(upcoming_entries)
        upcoming_entries = packed_entries(quarters, step)
        upcoming_tokens = packed_tokens(table, upcoming_entries)
        first, second = read_quarters(pair, place, packed, tokens, DIM)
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
    CAUSAL: tl.constexpr,
    DOUBLE_STEP: tl.constexpr = None,
) -> tl.tuple:
    """Take a bundle's steps over real keys."""
    if keys.plan is None:
        state = sweep_dense(
            STEP, state, own, keys.pair, bundle.place, bundle.tile, keys.extent.tokens, DIM, CAUSAL
        )
    else:
        state = sweep(
            STEP, state, own, keys.pair, bundle.place, keys.plan, bundle.row, bundle.members, DIM, DOUBLE_STEP
        )
    return state


@triton.jit
def sweep_pooled(
    STEP: tl.constexpr, state: tl.tuple, own: tl.tuple, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tuple:
    """Take a bundle's steps over the pooled keys, if there are any. Text drops no tile, so it has none."""
    if keys.pooled is not None:
        pooled, place, extent = keys.pooled, bundle.place, keys.extent
        head = head_start(place, tl.num_programs(1), 1)
        row = pooled_row(pooled, keys.kept, head, bundle.tile, bundle.members[:, None], bundle.extent, extent)
        for start in range(0, extent.video_tiles if bundle.tile < bundle.extent.video_tiles else 0, TILE):
            tiles = tl.minimum(start + tl.arange(0, TILE), extent.video_tiles - 1)
            if keys.pair.quantised is None:
                k = read_whole(pooled.k, keys.pooled_desc[0], place, start, tiles, DIM)
                v = read_whole(pooled.v, keys.pooled_desc[1], place, start, tiles, DIM)
            else:
                k, v = read_tile(keys.pair, place, extent.tiles + start // TILE, tiles, DIM)
            bias = pooled_bias(pooled, keys.kept, row, start, DIM)
            state = STEP(state, own, k, v, tiles, bias[None, :] if keys.kept is None else bias)
    return state

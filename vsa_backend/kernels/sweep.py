"""The loops that every attention kernel runs. A kernel is a step function and what comes before and after.

A step is `state = STEP(state, own, first, second, tokens, bias)`: `own` is what the program holds throughout,
`first` and `second` are 64 rows of the pair of tensors being swept, and `bias` is added to the products q.k
(in the hot loop, None or one number for each row).
"""

import math
from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import WORD, kept_words
from vsa_backend.kernels.plan import (
    MEMBER_BITS,
    Plan,
    is_filled,
    is_kept,
    packed_entries,
    packed_tokens,
    read_span,
)
from vsa_backend.kernels.queries import Bundle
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
    bias: Tensor  # the log of the tile's size in units of q.k, padded to whole steps with -inf
    kept: Tensor  # see `kept_bits`


class Keys(NamedTuple):
    """All that a query-major kernel attends to. With no plan that is every token, as ORDER allows."""

    pair: Pair
    plan: Plan
    pooled: Pooled
    pooled_boxes: tl.tuple
    video_tiles: tl.tensor
    length: tl.tensor
    ORDER: tl.constexpr


def pooled_keys(schedule: SparseSchedule, k_mean: Tensor, v_mean: Tensor) -> Pooled:
    _, tiles, _, dim = k_mean.shape
    bias = F.pad(schedule.queries.sizes[0, :tiles], (0, -tiles % TILE.value)).log().mul_(dim**0.5)
    return Pooled(strided(k_mean), strided(v_mean), bias, schedule.kept)


@triton.jit
def in_registers(rows: tl.tensor) -> tl.tensor:
    """`rows`, as the result of a product. Triton keeps that in registers, and a loaded operand in shared memory."""
    slot = tl.arange(0, TILE)
    return tl.dot((slot[:, None] == slot[None, :]).to(rows.dtype), rows).to(rows.dtype)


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


@triton.jit
def _bias(visible: tl.tensor) -> tl.tensor:
    return tl.where(visible, 0.0, -float("inf"))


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
        state = STEP(state, own, first, second, tokens, _bias(visible))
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
        bias = None if members is None else _bias(is_kept(entry, members))
        state = STEP(state, own, first, second, origin + box, bias)

    table = plan.table.tokens + place.batch * plan.table.sample_stride
    upcoming_slots = packed_entries(quarters, 0)
    upcoming_tokens = packed_tokens(table, upcoming_slots)
    for step in range(1, tl.cdiv(quarters[1], 4) + 1):
        slots, tokens = upcoming_slots, upcoming_tokens
        upcoming_slots = packed_entries(quarters, step)
        upcoming_tokens = packed_tokens(table, upcoming_slots)
        first, second = gather(pair.first, place, tokens, DIM), gather(pair.second, place, tokens, DIM)
        bias = None if members is None else _bias(is_filled(tl.where(is_kept(slots, members), slots, 0)))
        state = STEP(state, own, first, second, tokens, bias)
    return state


@triton.jit
def pooled_bias(pooled: Pooled, words: tl.tensor, start: tl.tensor) -> tl.tensor:
    """For 64 tiles from `start`: a dropped one weighs as much as its tokens, and one that is kept nothing.

    `words` points to a row of `pooled.kept`, or is a column of such pointers.
    """
    slot = tl.arange(0, TILE)
    word = tl.where(slot < WORD, tl.load(words + start // WORD), tl.load(words + start // WORD + 1))
    return tl.where(word & (1 << (slot % WORD)) != 0, -float("inf"), tl.load(pooled.bias + start + slot))


@triton.jit
def _sweep_pooled(
    STEP: tl.constexpr, state: tl.tuple, own: tl.tuple, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tuple:
    words = kept_words(keys.pooled.kept, bundle.row + bundle.members[:, None], tl.num_programs(0))
    for start in range(0, keys.video_tiles, TILE):
        tiles = tl.minimum(start + tl.arange(0, TILE), keys.video_tiles - 1)
        k = read_whole(keys.pooled.k, keys.pooled_boxes[0], bundle.place, start, tiles, DIM)
        v = read_whole(keys.pooled.v, keys.pooled_boxes[1], bundle.place, start, tiles, DIM)
        state = STEP(state, own, k, v, tiles, pooled_bias(keys.pooled, words, start))
    return state


@triton.jit
def sweep_keys(
    STEP: tl.constexpr, state: tl.tuple, own: tl.tuple, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tuple:
    """Take all of a bundle's steps."""
    if keys.plan is None:
        state = sweep_dense(
            STEP, state, own, keys.pair, bundle.place, bundle.tile, keys.length, DIM, keys.ORDER
        )
    else:
        state = sweep(STEP, state, own, keys.pair, bundle.place, keys.plan, bundle.row, bundle.members, DIM)
    if keys.pooled is not None:
        state = _sweep_pooled(STEP, state, own, keys, bundle, DIM)
    return state


@triton.jit
def head_start(place: Place, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The offset of a head in a dense [batch, heads, tokens] tensor."""
    return (place.batch * heads + place.head).to(tl.int64) * tokens

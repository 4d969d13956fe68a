"""Copying k and v tile by tile into INT8 and FP8, and reading that copy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend import precision
from vsa_backend.kernels.addressing import (
    QUARTER,
    TILE,
    Place,
    Strided,
    by_slot,
    gather,
    head_start,
    run_of_tokens,
    square_at,
    strided,
)
from vsa_backend.kernels.launch import has_fp8, has_tma, launch
from vsa_backend.kernels.tiling.table import TileTable, tile_tokens
from vsa_backend.tiles import TILE_TOKENS, Tiling, ceil_div

INT8_MAX, FP8_MAX = tl.constexpr(precision.INT8_MAX), tl.constexpr(precision.FP8_MAX)
SMALLEST_RANGE, MEAN_SAMPLES = tl.constexpr(precision.SMALLEST_RANGE), tl.constexpr(precision.MEAN_SAMPLES)
# A channel of v is first given this many times the range of its sample. That leaves FP8 ten octaves below the sample's.
ROOM = tl.constexpr(32)
ROUNDER = tl.constexpr(1.5 * 2**23)  # added in fp32, it leaves the nearest integer in the low bits


class Quantised(NamedTuple):
    """All are dense. After a head's tiles of tokens there is room for its pooled keys, 64 to a tile."""

    k: Tensor  # int8 [batch, heads, tiles, 64, dim]: less its centre and rotated, with channels in `operand_order`
    v: Tensor  # fp8 or 16 bits [batch, heads, tiles, dim, 64]: less its centre, with slots in `operand_order`
    k_scale: Tensor  # [batch, heads, tiles]
    k_centre: Tensor  # [batch, heads, dim], as are the next two. A centre is the mean of sampled tokens
    v_centre: Tensor
    v_range: Tensor  # the distance from the centre that is stored as the largest FP8 number
    rotation: Tensor  # [dim, dim]: a Hadamard matrix of 1 and -1


@triton.jit
def rotated(rows: tl.tensor, copy: Quantised) -> tl.tensor:
    """`rows` times the rotation, in fp32."""
    return tl.dot(rows, tl.load(square_at(copy.rotation, 0, rows.shape[1])))


@triton.jit
def as_int8(x: tl.tensor, largest: tl.tensor) -> tl.tuple:
    """The nearest integers in `operand_order`, and their scale."""
    scale = tl.maximum(largest, SMALLEST_RANGE) / INT8_MAX
    return operand_order((x * (1 / scale) + ROUNDER).to(tl.int32, bitcast=True), tl.int8), scale


@triton.jit
def operand_order(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` as an operand of `dtype`, for a product that sums over its columns.

    A thread holds columns 0, 1, 8 and 9 of a product's result, and four adjacent columns of an 8-bit operand. So
    each 16 columns are reordered, in both operands alike, and nothing moves between threads.
    """
    if dtype.primitive_bitwidth == 8:
        x = x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    return x.to(dtype)


@triton.jit
def _head_pointers(x: tl.tensor, place: Place, DIM: tl.constexpr) -> tl.tensor:
    return x + head_start(place, tl.num_programs(1), DIM) + tl.arange(0, DIM)[None, :]


@triton.jit
def head_channels(x: tl.tensor, place: Place, DIM: tl.constexpr) -> tl.tensor:
    """[1, DIM] of a [batch, heads, dim] tensor."""
    return tl.load(_head_pointers(x, place, DIM))


@triton.jit
def first_tile(place: Place, key_tiles: tl.tensor) -> tl.tensor:
    """The number of a head's first tile in the copy. The functions below take it as `head`."""
    return head_start(place, tl.num_programs(1), key_tiles + tl.cdiv(key_tiles, TILE))


@triton.jit
def _slot_pointers(copy: Quantised, head: tl.tensor, slots: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """To k [64, DIM] and v [DIM, 64]. Slot s is slot s % 64 of tile s // 64."""
    start, channel = head * (TILE * DIM), tl.arange(0, DIM)
    columns = tl.max_contiguous(tl.multiple_of(slots // TILE * (TILE * DIM) + slots % TILE, 16), 16)
    k = copy.k + start + slots[:, None] * DIM + channel[None, :]
    return k, copy.v + start + channel[:, None] * TILE + columns[None, :]


@triton.jit
def read_quantised_quarters(
    copy: Quantised, head: tl.tensor, quarters: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """(k, its scales as a row), and v, both [64, DIM]. Quarter q lies in tile q // 4."""
    k, v = _slot_pointers(copy, head, by_slot(quarters) * QUARTER + tl.arange(0, TILE) % QUARTER, DIM)
    scales = tl.load(copy.k_scale + head + (quarters >> 2))
    return (tl.load(k), by_slot(scales)[None, :]), tl.load(v).T


@triton.jit
def read_quantised_tile(
    copy: Quantised,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    head: tl.tensor,
    tile: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """As `read_quantised_quarters`, with one scale."""
    index = head + tile
    if k_desc is None:
        k_at, v_at = _slot_pointers(copy, head, tile * TILE + tl.arange(0, TILE), DIM)
        k, v = tl.load(k_at), tl.load(v_at)
    else:
        k, v = k_desc.load([index.to(tl.int32) * TILE, 0]), v_desc.load([index.to(tl.int32) * DIM, 0])
    return (k, tl.load(copy.k_scale + index)), v.T


@triton.jit(do_not_specialize=["video_start", "video_tokens"])
def _begin_copy(
    k: Strided,
    v: Strided,
    copy: Quantised,
    outgrown: tl.tensor,
    video_start: tl.tensor,
    video_tokens: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Takes a head's centres, and guesses v's ranges. The first program also writes the rotation."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tokens = video_start + tl.arange(0, MEAN_SAMPLES).to(tl.int64) * video_tokens // MEAN_SAMPLES
    for which in tl.static_range(2):
        rows = gather((k, v)[which], place, tokens, DIM).to(tl.float32)
        centre = tl.sum(rows, 0, keep_dims=True) / MEAN_SAMPLES
        tl.store(_head_pointers((copy.k_centre, copy.v_centre)[which], place, DIM), centre)
    guess = tl.max(tl.abs(rows - centre), 0, keep_dims=True) * ROOM
    tl.store(_head_pointers(copy.v_range, place, DIM), tl.maximum(guess, SMALLEST_RANGE))
    tl.store(outgrown + head_start(place, tl.num_programs(1), 1), 0)
    if place.batch + place.head == 0:
        bits = tl.arange(0, DIM)[:, None] & tl.arange(0, DIM)[None, :]  # their parity is the sign
        for halving in tl.static_range(3):
            bits ^= bits >> (4 >> halving)
        tl.store(square_at(copy.rotation, 0, DIM), 1.0 - 2 * (bits & 1))


class Source(NamedTuple):
    """k or v, with its pooled rows if there are any."""

    tokens: Strided
    pooled: Strided | None
    table: TileTable


@triton.jit
def _centred_tile(
    x: Source, centres: tl.tensor, tiles: tl.tensor, video_tiles: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """This program's tile of the copy, less the centre and in its dtype. Padding is zero."""
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    if x.pooled is None or tile < tiles:
        tokens = tile_tokens(x.table, place.batch, tile)
        rows = gather(x.tokens, place, tokens, DIM)
    else:
        tokens = run_of_tokens((tile - tiles) * TILE, video_tiles)
        rows = gather(x.pooled, place, tokens, DIM)
    return tl.where(tokens[:, None] >= 0, rows - head_channels(centres, place, DIM), 0.0)


@triton.jit
def _own_pointers(copy: Quantised, tiles: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """To this program's tile of k and of v, and to its scale."""
    tile, head = tl.program_id(0), first_tile(Place(tl.program_id(2), tl.program_id(1)), tiles)
    k, v = _slot_pointers(copy, head, tile * TILE + tl.arange(0, TILE), DIM)
    return k, v, copy.k_scale + head + tile


@triton.jit(do_not_specialize=["tiles", "video_tiles"])
def _quantise_values(
    v: Source,
    copy: Quantised,
    outgrown: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Given `outgrown`, a value beyond its channel's range widens that range, and marks the head there."""
    place, pointers = Place(tl.program_id(2), tl.program_id(1)), _own_pointers(copy, tiles, DIM)[1]
    values = _centred_tile(v, copy.v_centre, tiles, video_tiles, DIM)
    ranges = head_channels(copy.v_range, place, DIM)
    if outgrown is not None and tl.max(tl.abs(values) - ranges) > 0:
        needed = tl.max(tl.abs(values), 0, keep_dims=True)
        tl.atomic_max(_head_pointers(copy.v_range, place, DIM), needed, sem="relaxed")
        tl.store(outgrown + head_start(place, tl.num_programs(1), 1), 1)
    tl.store(pointers, operand_order((values * (FP8_MAX / ranges)).T, pointers.dtype.element_ty))


@triton.jit(do_not_specialize=["tiles", "video_tiles"])
def _quantise_keys(
    k: Source,
    v: Source,
    copy: Quantised,
    outgrown: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Also writes v again in the heads that have outgrown their ranges. The others need only one pass over it."""
    place, pointers = Place(tl.program_id(2), tl.program_id(1)), _own_pointers(copy, tiles, DIM)
    is_outgrown = tl.load(outgrown + head_start(place, tl.num_programs(1), 1)) != 0
    keys = rotated(_centred_tile(k, copy.k_centre, tiles, video_tiles, DIM), copy)
    integers, scale = as_int8(keys, tl.max(tl.abs(keys)))
    tl.store(pointers[0], integers)
    tl.store(pointers[2], scale)
    if is_outgrown:
        _quantise_values(v, copy, None, tiles, video_tiles, DIM)


def quantise(k: Tensor, v: Tensor, pooled: Sequence[Strided], table: TileTable, tiling: Tiling) -> Quantised:
    """`pooled` is empty, or holds the pooled keys and values."""
    batch, _, heads, dim = k.shape
    tiles = batch, heads, tiling.tiles + ceil_div(tiling.tiles, TILE_TOKENS)
    copy = Quantised(
        k.new_empty((*tiles, TILE_TOKENS, dim), dtype=torch.int8),
        v.new_empty((*tiles, dim, TILE_TOKENS), dtype=torch.float8_e4m3fn if has_fp8(v.device) else v.dtype),
        k.new_empty(tiles, dtype=torch.float32),
        k.new_empty((batch, heads, dim)),
        v.new_empty((batch, heads, dim), dtype=torch.float32),
        v.new_empty((batch, heads, dim), dtype=torch.float32),
        k.new_empty((dim, dim)),
    )
    (pooled_k, pooled_v), outgrown = pooled or (None, None), k.new_empty((batch, heads), dtype=torch.int32)
    keys, values = Source(strided(k), pooled_k, table), Source(strided(v), pooled_v, table)
    launch(
        _begin_copy, (1, heads, batch), k.device,
        keys.tokens, values.tokens, copy, outgrown, tiling.video.start, tiling.video_tokens, dim,
    )  # fmt: skip
    programs = tiling.tiles + (ceil_div(tiling.video_tiles, TILE_TOKENS) if pooled else 0), heads, batch
    shared = values, copy, outgrown, tiling.tiles, tiling.video_tiles, dim
    launch(_quantise_values, programs, k.device, *shared)
    launch(_quantise_keys, programs, k.device, keys, *shared)
    return copy


def tile_descriptor(x: Tensor) -> TensorDescriptor | None:
    """For `Quantised.k` or `v`. None on GPUs that use pointers."""
    return TensorDescriptor.from_tensor(x.flatten(0, 3), list(x.shape[3:])) if has_tma(x.device) else None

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
    channels: Tensor  # fp32 [batch, heads, 4, dim], with the rows below
    rotation: Tensor  # [dim, dim]: a Hadamard matrix of 1 and -1


# A centre is the mean of sampled tokens. The range is the distance from it that is stored as the largest FP8 number.
# The last row has only a flag, set if a range had to be widened. They share a tensor to save allocations.
K_CENTRE, V_CENTRE, V_RANGE, OUTGROWN = map(tl.constexpr, range(4))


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
def _row_start(copy: Quantised, ROW: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """A pointer to this head's ROW of `copy.channels`, in a grid of (tiles, heads, batch)."""
    return (
        copy.channels
        + (head_start(Place(tl.program_id(2), tl.program_id(1)), tl.num_programs(1), 4) + ROW) * DIM
    )


@triton.jit
def _row_pointers(copy: Quantised, ROW: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return _row_start(copy, ROW, DIM) + tl.arange(0, DIM)[None, :]


@triton.jit
def head_channels(copy: Quantised, ROW: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(_row_pointers(copy, ROW, DIM))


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
    video_start: tl.tensor,
    video_tokens: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Takes a head's centres, and guesses v's ranges. The first program also writes the rotation."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tokens = video_start + tl.arange(0, MEAN_SAMPLES).to(tl.int64) * video_tokens // MEAN_SAMPLES
    keys = gather(k, place, tokens, DIM)
    k_centre = tl.sum(keys.to(tl.float32), 0, keep_dims=True) / MEAN_SAMPLES
    tl.store(_row_pointers(copy, K_CENTRE, DIM), k_centre.to(keys.dtype))  # it is subtracted in that dtype
    values = gather(v, place, tokens, DIM).to(tl.float32)
    v_centre = tl.sum(values, 0, keep_dims=True) / MEAN_SAMPLES
    tl.store(_row_pointers(copy, V_CENTRE, DIM), v_centre)
    guess = tl.max(tl.abs(values - v_centre), 0, keep_dims=True) * ROOM
    tl.store(_row_pointers(copy, V_RANGE, DIM), tl.maximum(guess, SMALLEST_RANGE))
    tl.store(_row_start(copy, OUTGROWN, DIM), 0.0)
    if place.batch + place.head == 0:
        bits = tl.arange(0, DIM)[:, None] & tl.arange(0, DIM)[None, :]  # their parity is the sign
        for halving in tl.static_range(3):
            bits ^= bits >> (4 >> halving)
        tl.store(square_at(copy.rotation, 0, DIM), 1.0 - 2 * (bits & 1))


@triton.jit
def _read_source(
    x: Strided, pooled: Strided, table: TileTable, tiles: tl.tensor, video_tiles: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """This program's 64 rows, and a mask that is false for padding. Programs from `tiles` on read `pooled`."""
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    if pooled is None or tile < tiles:
        tokens = tile_tokens(table, place.batch, tile)
        rows = gather(x, place, tokens, DIM)
    else:
        tokens = run_of_tokens((tile - tiles) * TILE, video_tiles)
        rows = gather(pooled, place, tokens, DIM)
    return rows, tokens[:, None] >= 0


@triton.jit
def _own_pointers(copy: Quantised, tiles: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Where this program writes in the copy: its tile of k, its tile of v, and k's scale."""
    tile, head = tl.program_id(0), first_tile(Place(tl.program_id(2), tl.program_id(1)), tiles)
    k, v = _slot_pointers(copy, head, tile * TILE + tl.arange(0, TILE), DIM)
    return k, v, copy.k_scale + head + tile


@triton.jit(do_not_specialize=["tiles", "video_tiles"])
def _quantise_values(
    v: Strided,
    pooled_v: Strided,
    table: TileTable,
    copy: Quantised,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
    WIDENS: tl.constexpr,
) -> None:
    """If it WIDENS, a value beyond its channel's range widens that range, and flags the head."""
    values, is_filled = _read_source(v, pooled_v, table, tiles, video_tiles, DIM)
    values = tl.where(is_filled, values - head_channels(copy, V_CENTRE, DIM), 0.0)
    ranges, pointers = head_channels(copy, V_RANGE, DIM), _own_pointers(copy, tiles, DIM)[1]
    if WIDENS and tl.max(tl.abs(values) - ranges) > 0:
        needed = tl.max(tl.abs(values), 0, keep_dims=True)
        tl.atomic_max(_row_pointers(copy, V_RANGE, DIM), needed, sem="relaxed")
        tl.store(_row_start(copy, OUTGROWN, DIM), 1.0)
    tl.store(pointers, operand_order((values * (FP8_MAX / ranges)).T, pointers.dtype.element_ty))


@triton.jit(do_not_specialize=["tiles", "video_tiles"])
def _quantise_keys(
    k: Strided,
    pooled_k: Strided,
    v: Strided,
    pooled_v: Strided,
    table: TileTable,
    copy: Quantised,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Also writes v again in the heads that have outgrown their ranges. The others need only one pass over it."""
    is_outgrown, pointers = tl.load(_row_start(copy, OUTGROWN, DIM)) != 0, _own_pointers(copy, tiles, DIM)
    keys, is_filled = _read_source(k, pooled_k, table, tiles, video_tiles, DIM)
    keys = rotated(tl.where(is_filled, keys - head_channels(copy, K_CENTRE, DIM).to(keys.dtype), 0.0), copy)
    integers, scale = as_int8(keys, tl.max(tl.abs(keys)))
    tl.store(pointers[0], integers)
    tl.store(pointers[2], scale)
    if is_outgrown:
        _quantise_values(v, pooled_v, table, copy, tiles, video_tiles, DIM, WIDENS=False)


def quantise(
    k: Strided, v: Strided, pooled: Sequence[Strided], table: TileTable, tiling: Tiling
) -> Quantised:
    """`pooled` is empty, or holds the pooled keys and values."""
    (batch, _, heads, dim), device, empty = k.base.shape, k.base.device, k.base.new_empty
    tiles = batch, heads, tiling.tiles + ceil_div(tiling.tiles, TILE_TOKENS)
    copy = Quantised(
        empty((*tiles, TILE_TOKENS, dim), dtype=torch.int8),
        empty((*tiles, dim, TILE_TOKENS), dtype=torch.float8_e4m3fn if has_fp8(device) else None),
        empty(tiles, dtype=torch.float32),
        empty((batch, heads, 4, dim), dtype=torch.float32),
        empty((dim, dim)),
    )
    launch(_begin_copy, (1, heads, batch), device, k, v, copy, tiling.video.start, tiling.video_tokens, dim)
    pooled_k, pooled_v = pooled or (None, None)
    programs = tiling.tiles + (ceil_div(tiling.video_tiles, TILE_TOKENS) if pooled else 0), heads, batch
    shared = v, pooled_v, table, copy, tiling.tiles, tiling.video_tiles, dim
    launch(_quantise_values, programs, device, *shared, True)
    launch(_quantise_keys, programs, device, k, pooled_k, *shared)
    return copy


def tile_descriptor(x: Tensor) -> TensorDescriptor | None:
    """For `Quantised.k` or `v`. None on GPUs that use pointers."""
    rows, columns = x.shape[3:]
    shape = [x.numel() // columns, columns]
    return TensorDescriptor(x, shape, [columns, 1], [rows, columns]) if has_tma(x.device) else None

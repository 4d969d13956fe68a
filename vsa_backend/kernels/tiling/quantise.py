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

INT8_MAX, V_SCALED_MAX = tl.constexpr(precision.INT8_MAX), tl.constexpr(precision.V_SCALED_MAX)
SMALLEST_RANGE, MEAN_SAMPLES = tl.constexpr(precision.SMALLEST_RANGE), tl.constexpr(precision.MEAN_SAMPLES)
ROUNDER = tl.constexpr(1.5 * 2**23)  # added in fp32, it leaves the nearest integer in the low bits


class Quantised(NamedTuple):
    """All are dense. After a head's tiles of tokens there is room for its pooled keys, 64 to a tile."""

    k: Tensor  # int8 [batch, heads, tiles, 64, dim]: less its centre and rotated, with channels in `operand_order`
    v: Tensor  # fp8 or 16 bits [batch, heads, tiles, dim, 64]: less its centre, with slots in `operand_order`
    k_scale: Tensor  # [batch, heads, tiles]
    k_centre: Tensor  # [batch, heads, dim], as are the next two. A centre is the mean of sampled tokens
    v_centre: Tensor
    v_scale: Tensor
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
    video_start: tl.tensor,
    video_tokens: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Takes a head's centres, and starts v's scales at their minimum. The first program also writes the rotation."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tokens = video_start + tl.arange(0, MEAN_SAMPLES).to(tl.int64) * video_tokens // MEAN_SAMPLES
    for which in tl.static_range(2):
        total = tl.sum(gather((k, v)[which], place, tokens, DIM).to(tl.float32), 0, keep_dims=True)
        tl.store(_head_pointers((copy.k_centre, copy.v_centre)[which], place, DIM), total / MEAN_SAMPLES)
    tl.store(_head_pointers(copy.v_scale, place, DIM), SMALLEST_RANGE / V_SCALED_MAX)
    if place.batch + place.head == 0:
        bits = tl.arange(0, DIM)[:, None] & tl.arange(0, DIM)[None, :]  # their parity is the sign
        for halving in tl.static_range(3):
            bits ^= bits >> (4 >> halving)
        tl.store(square_at(copy.rotation, 0, DIM), 1.0 - 2 * (bits & 1))


@triton.jit
def _write_keys(k: Strided, tokens: tl.tensor, copy: Quantised, tile: tl.tensor, DIM: tl.constexpr) -> None:
    place = Place(tl.program_id(2), tl.program_id(1))
    head = first_tile(place, tl.num_programs(0))
    keys = gather(k, place, tokens, DIM) - head_channels(copy.k_centre, place, DIM)
    keys = rotated(tl.where(tokens[:, None] >= 0, keys, 0.0), copy)
    integers, scale = as_int8(keys, tl.max(tl.abs(keys)))
    tl.store(_slot_pointers(copy, head, tile * TILE + tl.arange(0, TILE), DIM)[0], integers)
    tl.store(copy.k_scale + head + tile, scale)


@triton.jit
def _write_values(v: Strided, tokens: tl.tensor, copy: Quantised, tile: tl.tensor, DIM: tl.constexpr) -> None:
    place = Place(tl.program_id(2), tl.program_id(1))
    head = first_tile(place, tl.num_programs(0))
    values = gather(v, place, tokens, DIM).to(tl.float32) - head_channels(copy.v_centre, place, DIM)
    values *= 1 / head_channels(copy.v_scale, place, DIM)
    pointers = _slot_pointers(copy, head, tile * TILE + tl.arange(0, TILE), DIM)[1]
    tl.store(pointers, operand_order(values.T, pointers.dtype.element_ty))


@triton.jit(do_not_specialize=["video_tiles"])
def _quantise_keys(
    k: Strided,
    v: Strided,
    pooled: Strided,
    table: TileTable,
    copy: Quantised,
    video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Also raises the scale of each channel of v to what this tile needs."""
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    tokens = tile_tokens(table, place.batch, tile)
    needed = tl.max(tl.abs(gather(v, place, tokens, DIM)), 0, keep_dims=True).to(tl.float32) * (
        1 / V_SCALED_MAX
    )
    scales = _head_pointers(copy.v_scale, place, DIM)
    tl.atomic_max(scales, needed, mask=needed > tl.load(scales), sem="relaxed")
    _write_keys(k, tokens, copy, tile, DIM)
    if pooled is not None and tile * TILE < video_tiles:
        _write_keys(pooled, run_of_tokens(tile * TILE, video_tiles), copy, tl.num_programs(0) + tile, DIM)


@triton.jit(do_not_specialize=["video_tiles"])
def _quantise_values(
    v: Strided, pooled: Strided, table: TileTable, copy: Quantised, video_tiles: tl.tensor, DIM: tl.constexpr
) -> None:
    tile = tl.program_id(0)
    _write_values(v, tile_tokens(table, tl.program_id(2), tile), copy, tile, DIM)
    if pooled is not None and tile * TILE < video_tiles:
        _write_values(pooled, run_of_tokens(tile * TILE, video_tiles), copy, tl.num_programs(0) + tile, DIM)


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
    keys, values, video = strided(k), strided(v), (tiling.video.start, tiling.video_tokens)
    launch(_begin_copy, (1, heads, batch), k.device, keys, values, copy, *video, dim)
    (pooled_k, pooled_v), programs = pooled or (None, None), (tiling.tiles, heads, batch)
    launch(_quantise_keys, programs, k.device, keys, values, pooled_k, table, copy, tiling.video_tiles, dim)
    launch(_quantise_values, programs, k.device, values, pooled_v, table, copy, tiling.video_tiles, dim)
    return copy


def tile_descriptor(x: Tensor) -> TensorDescriptor | None:
    """For `Quantised.k` or `v`. None on GPUs that use pointers."""
    return TensorDescriptor.from_tensor(x.flatten(0, 3), list(x.shape[3:])) if has_tma(x.device) else None

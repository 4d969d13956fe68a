"""The tile table, which lists the tokens of each tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import EDGE, TILE, run_of_tokens
from vsa_backend.kernels.launch import launch
from vsa_backend.tiles import TILE_TOKENS, Tiling


class TileTable(NamedTuple):
    tokens: Tensor  # int32 [samples, tiles, 64]: a tile's tokens in ascending order, then -1
    sizes: Tensor  # int32 [samples, tiles]
    bundles: Tensor  # int32 [tiles]: how many tiles share the program of this one; 0 if an earlier one has it
    sample_stride: int  # of `tokens`; 0 when one sample stands for the whole batch


def axes(tiling: Tiling) -> tuple[int | None, ...]:
    """The kernels' `frames, height, width`. A flat sequence has only a width."""
    return (None, None, *tiling.grid) if tiling.is_flat else tiling.grid


@triton.jit
def video_tile_tokens(tile: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """[64]: a video tile's tokens in raster order, with -1 where it overhangs the grid."""
    if frames is None:
        tokens = run_of_tokens(tile * TILE, width)
    else:
        slot = tl.arange(0, TILE)
        down, across = tl.cdiv(height, EDGE), tl.cdiv(width, EDGE)
        frame = tile // (down * across) * EDGE + slot // (EDGE * EDGE)
        row = tile // across % down * EDGE + slot // EDGE % EDGE
        column = tile % across * EDGE + slot % EDGE
        inside = (frame < frames) & (row < height) & (column < width)
        tokens = tl.where(inside, (frame * height + row) * width + column, -1)
    return tokens


@triton.jit
def _video_tile_extents(tile: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The frames, rows and columns of a video tile that lie inside the grid."""
    down, across = tl.cdiv(height, EDGE), tl.cdiv(width, EDGE)
    deep = tl.minimum(frames - tile // (down * across) * EDGE, EDGE)
    high = tl.minimum(height - tile // across % down * EDGE, EDGE)
    return deep, high, tl.minimum(width - tile % across * EDGE, EDGE)


@triton.jit
def video_tile_size(tile: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    if frames is None:
        size = tl.minimum(width - tile * TILE, TILE)
    else:
        deep, high, wide = _video_tile_extents(tile, frames, height, width)
        size = deep * high * wide
    return size


@triton.jit
def _bundle_size(tile: tl.tensor, frames: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Small tiles side by side are bundled in twos or fours, as many as fill 64 slots."""
    deep, high, _ = _video_tile_extents(tile, frames, height, width)
    lines, across = deep * high, tl.cdiv(width, EDGE)
    most = tl.where(lines <= EDGE, 4, tl.where(lines <= 2 * EDGE, 2, 1))
    return tl.where(tile % across % most == 0, tl.minimum(most, across - tile % across), 0)


@triton.jit
def tile_tokens(table: TileTable, batch: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return tl.load(table.tokens + batch * table.sample_stride + tile * TILE + tl.arange(0, TILE))


@triton.jit
def tile_sizes(table: TileTable, batch: tl.tensor, tiles: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(table.sizes + batch * (table.sample_stride // TILE) + tiles, mask=mask, other=0)


@triton.jit(do_not_specialize=range(2, 9))
def _fill_table(
    table: TileTable,
    text_mask: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    video_tiles: tl.tensor,
    video_start: tl.tensor,
    text_tokens: tl.tensor,
    text_start: tl.tensor,
) -> None:
    tile, sample = tl.program_id(0), tl.program_id(1)
    slot = tl.arange(0, TILE)
    if tile < video_tiles:
        tokens = video_tile_tokens(tile, frames, height, width)
        valid = tokens >= 0
        tokens += video_start
        bundle = 1 if frames is None else _bundle_size(tile, frames, height, width)
    else:
        tokens = (tile - video_tiles) * TILE + slot
        valid = tokens < text_tokens
        if text_mask is not None:
            valid &= tl.load(text_mask + sample * text_tokens + tokens, mask=valid, other=0) != 0
        tokens += text_start
        bundle = 1

    size = tl.sum(valid.to(tl.int32))
    valid_so_far = tl.cumsum(valid.to(tl.int32))
    position = tl.where(valid, valid_so_far - 1, size + slot - valid_so_far)
    row = sample * tl.num_programs(0) + tile
    tl.store(table.tokens + row * TILE + position, tl.where(valid, tokens, -1))
    tl.store(table.sizes + row, size)
    tl.store(table.bundles + tile, bundle)


def tile_table(tiling: Tiling, device: torch.device, text_mask: Tensor | None = None) -> TileTable:
    """With a mask there is one sample for each of its rows, and masked text is in no tile."""
    samples, tiles = 1 if text_mask is None else len(text_mask), tiling.tiles
    tokens = torch.empty(samples, tiles, TILE_TOKENS, dtype=torch.int32, device=device)
    sizes, bundles = tokens.new_empty(samples, tiles), tokens.new_empty(tiles)
    table = TileTable(tokens, sizes, bundles, 0 if samples == 1 else tiles * TILE_TOKENS)
    launch(
        _fill_table, (tiles, samples), device,
        table, None if text_mask is None else text_mask.contiguous(),
        *axes(tiling), tiling.video_tiles, tiling.video.start, tiling.text_tokens, tiling.text.start,
    )  # fmt: skip
    return table

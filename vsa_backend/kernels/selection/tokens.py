"""The token table: one kernel from kept tiles to token positions."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import TILE
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import axes, video_tile_tokens
from vsa_backend.selection import Selection
from vsa_backend.tiles import TILE_TOKENS, Tiling

TILES_A_STEP = tl.constexpr(8)


@triton.jit(do_not_specialize=range(6, 14))
def _list_tokens(
    indices: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    position_counts: tl.tensor,
    limits: tl.tensor,
    page_table: tl.tensor,
    pages: tl.tensor,
    page_size: tl.tensor,
    kept_width: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> None:
    sample = tl.program_id(1).to(tl.int64)
    row = sample * tl.num_programs(0) + tl.program_id(0)
    positions += row * kept_width * TILE
    count = tl.minimum(tl.load(counts + row), kept_width)
    if limits is not None:
        length = tl.minimum(length, tl.load(limits + row))

    written = 0
    for first in range(0, count, TILES_A_STEP):
        at = first + tl.arange(0, TILES_A_STEP)[:, None]
        tile = tl.load(indices + row * kept_width + at, mask=at < count, other=-1)
        tokens = video_tile_tokens(tile, frames, height, width)
        tokens = tl.where((tile >= 0) & (tile < tiles) & (tokens < length), tokens, -1).reshape(
            TILES_A_STEP * TILE
        )
        valid = tokens >= 0
        if page_table is not None:
            page = tl.load(page_table + sample * pages + tokens // page_size, mask=valid)
            tokens = page * page_size + tokens % page_size
        tl.store(positions + written + tl.cumsum(valid.to(tl.int32)) - 1, tokens, mask=valid)
        written += tl.sum(valid.to(tl.int32))

    tl.store(position_counts + row, written)
    for first in range(written, kept_width * TILE, TILES_A_STEP * TILE):
        rest = first + tl.arange(0, TILES_A_STEP * TILE)
        tl.store(positions + rest, -1, mask=rest < kept_width * TILE)


def token_table(
    selection: Selection, tiling: Tiling, limits: Tensor | None, page_table: Tensor | None, page_size: int
) -> tuple[Tensor, Tensor]:
    shape, width = selection.counts.shape, selection.indices.shape[-1]
    counts = torch.empty(shape, dtype=torch.int32, device=selection.counts.device)
    positions = counts.new_empty((*shape, width * TILE_TOKENS))
    launch(
        _list_tokens, (counts.numel() // len(counts), len(counts)), counts.device,
        selection.indices.contiguous(), selection.counts.contiguous(), positions, counts,
        None if limits is None else limits.contiguous(),
        *((None, 0) if page_table is None else (page_table.contiguous(), page_table.shape[1])), page_size,
        width, tiling.tiles, tiling.tokens, *axes(tiling),
    )  # fmt: skip
    return positions, counts

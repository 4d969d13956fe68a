"""Making a plan from lists of tiles."""

import math
from functools import lru_cache
from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import (
    BLOCK,
    WORD,
    TileLists,
    find_list,
    kept_words,
    read_list,
    set_bits,
    words_a_row,
)
from vsa_backend.kernels.plan import MEMBER_BITS, QUARTER, SIZE_BITS, Plan, write_span
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.table import TileTable, tile_sizes
from vsa_backend.kernels.tensors import TILE
from vsa_backend.tiles import TILE_TOKENS, Tiling, ceil_div

# Programs that pass through the keys together find them in the cache, even on videos far too long for it. So each
# list of keys is turned to begin where the running programs will be when its own starts. They pass through all the
# keys once while this many programs start (measured on an H100 at head_dim 128).
LAP = tl.constexpr(240)


@triton.jit
def _note_kept(
    lists: TileLists, width: tl.tensor, kept: tl.tensor, row: tl.tensor, size: tl.tensor, tiles: tl.tensor
) -> None:
    """Fill a bundle's rows of `kept`, which no other program touches."""
    words = size * words_a_row(tiles)
    for first in range(0, words, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(kept_words(kept, row, tiles) + at, 0, mask=at < words)
    tl.debug_barrier()
    for member in range(size):
        start, count = find_list(lists, width, row + member)
        for first in range(0, count, BLOCK):
            tile, valid = read_list(lists.tiles + start, count, first, tiles)
            set_bits(kept_words(kept, row + member, tiles), tile, valid)
    tl.debug_barrier()


@triton.jit
def _dropped_by(
    kept: tl.tensor, row: tl.tensor, size: tl.tensor, tile: tl.tensor, valid: tl.tensor, tiles: tl.tensor
) -> tl.tensor:
    """For each `tile`, a bit for each member of the bundle that does not keep it."""
    dropped = tl.zeros_like(tile)
    if kept is not None:
        for member in range(size if size > 1 else 0):
            words = kept_words(kept, row + member, tiles)
            # Read past the first-level cache, which the atomics bypassed.
            word = tl.load(words + tile // WORD, mask=valid, other=0, cache_modifier=".cg")
            dropped |= (~word >> (tile % WORD) & 1) << member
    return dropped


@triton.jit(do_not_specialize=["width", "tiles", "video_tiles", "room"])
def _pack(
    lists: TileLists,
    width: tl.tensor,
    kept: tl.tensor,
    plan: Plan,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    room: tl.tensor,
) -> None:
    """Lists own `room` entries a tile, filled with whole tiles from the front and quarters from the back."""
    batch = tl.program_id(1)
    row = batch * tl.num_programs(0) + tl.program_id(0)
    if kept is None:
        members, into_lap = 1, 0
    else:
        members = tl.load(plan.table.bundles + row % tiles)
        into_lap = (tiles - 1 - row % tiles) % LAP  # a head's last tile starts first
        _note_kept(lists, width, kept, row, members, tiles)
    last, last_count = find_list(lists, width, row + tl.maximum(members - 1, 0))
    front, back = find_list(lists, width, row)[0] * room, (last + last_count) * room
    wholes, quarters = 0, 0
    for member in range(members):
        start, count = find_list(lists, width, row + member)
        turn = into_lap * count // LAP
        for first in range(0, count, BLOCK):
            tile, valid = read_list(lists.tiles + start, count, first, tiles, turn)
            dropped = _dropped_by(kept, row, members, tile, valid, tiles)
            valid &= ~dropped & ((1 << member) - 1) == 0  # or an earlier member has entered it
            size = tile_sizes(plan.table, batch, tile, valid)

            whole = (size == TILE) & (tile < video_tiles)
            origin = tl.load(plan.table.tokens + tile * TILE, mask=whole)  # the same in every sample
            at = plan.entries + front + wholes + tl.cumsum(whole.to(tl.int32)) - 1
            tl.store(at, origin << MEMBER_BITS | dropped, mask=whole)
            wholes += tl.sum(whole.to(tl.int32))

            parts = tl.where(whole, 0, tl.cdiv(size, QUARTER))
            at = plan.entries + back - quarters - tl.cumsum(parts)
            for part in tl.static_range(4):
                quarter = (tile * 4 + part) << SIZE_BITS | tl.minimum(size - part * QUARTER, QUARTER)
                tl.store(at + part, quarter << MEMBER_BITS | dropped, mask=part < parts)
            quarters += tl.sum(parts)
    write_span(plan, row, 0, front, wholes)
    write_span(plan, row, 1, back - quarters, quarters)


@lru_cache
def _most_quarters(tiling: Tiling) -> int:
    """The most entries that one tile can take in a plan."""
    if tiling.text_tokens:
        return 4
    extents = [{min(size, tiling.edge), size % tiling.edge or tiling.edge} for size in tiling.grid]
    return max(1, *(ceil_div(math.prod(box) % TILE_TOKENS, QUARTER.value) for box in product(*extents)))


def pack(lists: TileLists, table: TileTable, tiling: Tiling, kept: Tensor | None = None) -> Plan:
    """One program for each list or, given `blank_bits` to note the kept tiles in, for each bundle of the table.

    With a table of several samples, the lists are grouped by sample.
    """
    rows, samples, room = lists.counts.numel(), len(table.tokens), _most_quarters(tiling)
    spans = lists.tiles.new_empty((rows, 4), dtype=torch.int64)
    plan = Plan(spans, lists.tiles.new_empty(lists.tiles.numel() * room), table)
    launch(
        _pack, (rows // samples, samples), spans.device,
        lists, lists.width, kept, plan, tiling.tiles, tiling.video_tiles, room,
    )  # fmt: skip
    return plan

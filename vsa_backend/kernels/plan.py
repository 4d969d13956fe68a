"""Plans: for each program, the steps of 64 tokens that it takes, with next to no padding in them.

A whole tile is one step. Partial tiles and text are cut into quarters, runs of 16 slots of the tile table,
and four quarters from any tiles make a step. A bundle of query tiles takes each tile that any of them keeps, once.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.lists import BLOCK, WORD, TileLists, find_list, kept_words, read_list
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.table import TileTable, tile_sizes
from vsa_backend.kernels.tensors import TILE
from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS, Tiling, ceil_div

QUARTER = tl.constexpr(TILE_TOKENS // 4)
# An entry's fields, from its low bits up. First a bit for each tile of a bundle, set if that tile drops the entry.
# Then a whole tile's first token, or else a quarter's number of tokens and its place in the table.
MEMBER_BITS, SIZE_BITS = tl.constexpr(4), tl.constexpr(5)
SIZE_MASK = tl.constexpr(2**SIZE_BITS.value - 1)


class Plan(NamedTuple):
    spans: Tensor  # int64 [programs, 4]: start and count in `entries` of whole tiles, then of quarters
    entries: Tensor  # int32
    table: TileTable


@triton.jit
def _write_span(
    plan: Plan, program: tl.tensor, WHICH: tl.constexpr, start: tl.tensor, count: tl.tensor
) -> None:
    tl.store(plan.spans + program * 4 + 2 * WHICH, start)
    tl.store(plan.spans + program * 4 + 2 * WHICH + 1, count)


@triton.jit
def read_span(plan: Plan, program: tl.tensor, WHICH: tl.constexpr) -> tl.tuple:
    """A pointer to the program's whole tiles (0) or quarters (1), and their number."""
    span = plan.spans + program * 4 + 2 * WHICH
    return plan.entries + tl.load(span), tl.load(span + 1).to(tl.int32)


@triton.jit
def packed_entries(quarters: tl.tuple, step: tl.tensor) -> tl.tensor:
    """[64]: the entry of each slot in one step over the span `quarters`. Past its end they have no tokens."""
    entries, count = quarters
    at = 4 * step + tl.arange(0, TILE) // QUARTER
    return tl.load(entries + at, mask=at < count, other=0)


@triton.jit
def is_kept(entry: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Whether each row of a bundle sees an entry, or each of a row of entries."""
    return entry & (1 << members[:, None]) == 0


@triton.jit
def is_filled(slots: tl.tensor) -> tl.tensor:
    return tl.arange(0, TILE) % QUARTER < (slots >> MEMBER_BITS) & SIZE_MASK


@triton.jit
def packed_tokens(table: tl.tensor, slots: tl.tensor) -> tl.tensor:
    at = (slots >> (MEMBER_BITS + SIZE_BITS)) * QUARTER + tl.arange(0, TILE) % QUARTER
    return tl.load(table + at, mask=is_filled(slots), other=-1)


@triton.jit
def _dropped_by(
    kept: tl.tensor, row: tl.tensor, size: tl.tensor, tile: tl.tensor, valid: tl.tensor, tiles: tl.tensor
) -> tl.tensor:
    """For each `tile`, a bit for each member of the bundle that does not keep it."""
    dropped = tl.zeros_like(tile)
    for member in range(size if size > 1 else 0):
        word = tl.load(kept_words(kept, row + member, tiles) + tile // WORD, mask=valid, other=0)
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
    members = 1 if kept is None else tl.load(plan.table.bundles + row % tiles)
    last, last_count = find_list(lists, width, row + tl.maximum(members - 1, 0))
    front, back = find_list(lists, width, row)[0] * room, (last + last_count) * room
    wholes, quarters = 0, 0
    for member in range(members):
        start, count = find_list(lists, width, row + member)
        for first in range(0, count, BLOCK):
            tile, valid = read_list(lists.tiles + start, count, first, tiles)
            dropped = 0 if kept is None else _dropped_by(kept, row, members, tile, valid, tiles)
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
    _write_span(plan, row, 0, front, wholes)
    _write_span(plan, row, 1, back - quarters, quarters)


@lru_cache
def _most_quarters(tiling: Tiling) -> int:
    """The most entries that one tile can take in a plan."""
    if tiling.text_tokens:
        return 4
    extents = [{min(size, TILE_EDGE), size % TILE_EDGE or TILE_EDGE} for size in tiling.grid]
    return max(1, *(ceil_div(math.prod(box) % TILE_TOKENS, QUARTER.value) for box in product(*extents)))


def pack(lists: TileLists, table: TileTable, tiling: Tiling, kept: Tensor | None = None) -> Plan:
    """One program for each list or, given their `kept_bits`, for each bundle of the table.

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

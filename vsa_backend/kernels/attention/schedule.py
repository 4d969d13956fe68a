"""Which tiles each attention program visits, and in which steps.

A *plan* gives each program its steps of 64 tokens, with next to no padding in them. A whole tile is one step. Partial
tiles and text are cut into *quarters*, runs of 16 slots of the tile table, and four quarters from any tiles are a step.
A *bundle* of small query tiles shares a program, which takes each tile that any of them keeps, once.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend.kernels.addressing import QUARTER, TILE, Strided, by_slot, descriptor
from vsa_backend.kernels.attention.reverse import (
    BLOCK,
    WORD,
    TileLists,
    empty_bits,
    find_list,
    kept_words,
    lists_with_text,
    read_list,
    reverse,
    set_bits,
    words_a_row,
)
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import TileTable, tile_sizes, tile_table
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import ReverseIndex, distinct_rows
from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS, Tiling, ceil_div

# An entry's fields, from its low bits up. First a bit for each tile of a bundle, set if that tile drops the entry.
# Then a whole tile's first token (in a quantised copy, its number), or else a quarter's number of tokens and its place
# in the table.
MEMBER_BITS, SIZE_BITS = tl.constexpr(4), tl.constexpr(5)
SIZE_MASK = tl.constexpr(2**SIZE_BITS.value - 1)


class Plan(NamedTuple):
    spans: Tensor  # int64 [programs, 4]: start and count in `entries` of whole tiles, then of quarters
    entries: Tensor  # int32
    table: TileTable


@triton.jit
def write_span(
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
    """[4]: the entries of one step over the span `quarters`. Past its end they have no tokens."""
    entries, count = quarters
    at = 4 * step + tl.arange(0, 4)
    return tl.load(entries + at, mask=at < count, other=0)


@triton.jit
def is_kept(entry: tl.tensor, members: tl.tensor) -> tl.tensor:
    """Whether each row of a bundle sees an entry, or each of a row of entries."""
    return entry & (1 << members[:, None]) == 0


@triton.jit
def is_filled(slots: tl.tensor) -> tl.tensor:
    return tl.arange(0, TILE) % QUARTER < (slots >> MEMBER_BITS) & SIZE_MASK


@triton.jit
def packed_quarters(entries: tl.tensor) -> tl.tensor:
    """Their places in the tile table."""
    return entries >> (MEMBER_BITS + SIZE_BITS)


@triton.jit
def packed_tokens(table: tl.tensor, entries: tl.tensor) -> tl.tensor:
    slots = by_slot(entries)
    at = packed_quarters(slots) * QUARTER + tl.arange(0, TILE) % QUARTER
    return tl.load(table + at, mask=is_filled(slots), other=-1)


# Programs that pass through the keys together find them in the cache, even on videos far too long for it. So each
# list of keys is rotated to begin where the running programs will be when its own starts. They pass through all the
# keys once while this many programs start (measured on an H100 at head_dim 128).
STARTS_PER_PASS = tl.constexpr(240)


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


@triton.jit(do_not_specialize=["width", "query_tiles", "tiles", "video_tiles", "room", "spare"])
def _pack(
    lists: TileLists,
    width: tl.tensor,
    kept: tl.tensor,
    plan: Plan,
    query_tiles: tl.tensor,
    tiles: tl.tensor,
    video_tiles: tl.tensor,
    room: tl.tensor,
    spare: tl.tensor,
    QUANTISED: tl.constexpr,
) -> None:
    """A list owns `room` entries a tile and `spare` more: whole tiles from the front, and quarters from the back."""
    batch = tl.program_id(1)
    row = batch * tl.num_programs(0) + tl.program_id(0)
    # A head's last tile starts first.
    start_in_pass = 0 if query_tiles is None else (query_tiles - 1 - row % query_tiles) % STARTS_PER_PASS
    members = 1
    if kept is not None:
        members = tl.load(plan.table.bundles + row % tiles)
        _note_kept(lists, width, kept, row, members, tiles)
    last, last_count = find_list(lists, width, row + tl.maximum(members - 1, 0))
    front = find_list(lists, width, row)[0] * room + row * spare
    back = (last + last_count) * room + (row + 1) * spare
    wholes, quarters = 0, 0
    for member in range(members):
        start, count = find_list(lists, width, row + member)
        wrap = start_in_pass * count // STARTS_PER_PASS
        for first in range(0, count, BLOCK):
            tile, valid = read_list(lists.tiles + start, count, first, tiles, wrap)
            dropped = _dropped_by(kept, row, members, tile, valid, tiles)
            valid &= ~dropped & ((1 << member) - 1) == 0  # or an earlier member has entered it
            size = tile_sizes(plan.table, batch, tile, valid)

            if QUANTISED:
                whole, origin = size == TILE, tile
            else:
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
    return max(1, *(ceil_div(math.prod(cube) % TILE_TOKENS, QUARTER.value) for cube in product(*extents)))


def pack(
    lists: TileLists,
    table: TileTable,
    tiling: Tiling,
    *,
    query_tiles: int | None = None,
    kept: Tensor | None = None,
    quantised: bool = False,
) -> Plan:
    """The plan for lists of `tiling`'s tiles. With a table of several samples, the lists are grouped by sample.

    Args:
        query_tiles: of a head, if there is a list for each. The lists are then rotated.
        kept: `empty_bits` to note the kept tiles in. There is then a program for each bundle, not for each list.
    """
    rows, samples, room, spare = lists.counts.numel(), len(table.tokens), _most_quarters(tiling), 0
    # In `grouped` mode the only partial tiles are the last and the text.
    if query_tiles is not None and kept is None:
        room, spare = 1, 3 * (1 + tiling.text_tiles)
    spans = lists.tiles.new_empty((rows, 4), dtype=torch.int64)
    plan = Plan(spans, lists.tiles.new_empty(lists.tiles.numel() * room + rows * spare), table)
    launch(
        _pack, (rows // samples, samples), spans.device,
        lists, lists.width, kept, plan, query_tiles, tiling.tiles, tiling.video_tiles, room, spare, quantised,
    )  # fmt: skip
    return plan


# The work list of the key-major backward. A key tile that many queries keep would stall the GPU, so its list is split
# into pieces. There is a program for each row (sample, head, key tile), which takes the row's first piece. Before them
# come the programs for the other pieces, which write partial sums. Those pieces start at least `piece` entries apart
# in the reverse index, so the one that starts at entry e can own partial sum e // piece - 1, and no shape depends on
# the data.
# A piece is at most this many times the mean list. Their partial sums then take 4 / PIECE times the memory of k.
PIECE = 3


class WorkList(NamedTuple):
    rows: Tensor  # int32 [programs]: the row that a program works for, or -1 if it is idle
    splits: Tensor  # int32 [rows, 2]: each row's first split partial sum, and the one after its last


@triton.jit
def _row_of(offsets: tl.tensor, rows: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """The last row that starts at or before `entry`, by bisection."""
    row, reach = tl.zeros(entry.shape, tl.int32), rows
    while reach > 1:
        middle = row + reach // 2
        row = tl.where(tl.load(offsets + middle) <= entry, middle, row)
        reach -= reach // 2
    return row


@triton.jit(do_not_specialize=["rows", "splits", "piece"])
def _cut(
    offsets: tl.tensor,
    work: WorkList,
    pieces: TileLists,
    rows: tl.tensor,
    splits: tl.tensor,
    piece: tl.tensor,
) -> None:
    program = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), splits + rows - 1)
    is_split, bound = program < splits, (program + 1).to(tl.int64) * piece
    row = tl.where(is_split, _row_of(offsets, rows, bound - 1), program - splits)
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    start = tl.where(is_split, bound + first % piece, first)
    tl.store(pieces.starts + program, start)
    tl.store(pieces.counts + program, tl.minimum(tl.maximum(end - start, 0), piece))
    tl.store(work.rows + program, tl.where(is_split & (start >= end), -1, row))
    tl.store(work.splits + 2 * row, first // piece, mask=~is_split)
    tl.store(work.splits + 2 * row + 1, first // piece + tl.cdiv(end - first, piece) - 1, mask=~is_split)


def work_list(index: ReverseIndex) -> tuple[WorkList, TileLists]:
    """The programs, and the piece of `index` that each one takes."""
    offsets, entries = index
    rows = offsets.numel() - 1
    piece = PIECE * ceil_div(entries.numel(), rows)
    splits = entries.numel() // piece
    work = WorkList(entries.new_empty(splits + rows), entries.new_empty(rows, 2))
    pieces = TileLists(entries, offsets.new_empty(splits + rows), torch.empty_like(work.rows))
    programs = (ceil_div(splits + rows, BLOCK.value),)
    launch(_cut, programs, offsets.device, offsets, work, pieces, rows, splits, piece)
    return work, pieces


class Schedule(NamedTuple):
    """With no tables and no plan, every run of 64 queries visits every run of 64 keys."""

    queries: Tiling
    keys: Tiling
    query_table: TileTable | None = None
    key_table: TileTable | None = None
    plan: Plan | None = None  # of the query-major kernels
    lists: TileLists | None = None
    kept: Tensor | None = None  # a row of bits for each query tile, set for the tiles that it keeps
    has_long_rows: bool = True
    tries_direct_int8: bool = False
    causal: bool = False

    @property
    def pitch(self) -> tuple[int, int]:
        """Tokens from a frame of a tile to the next, and from a row. A run of 64 tokens is read as a cube."""
        _, height, width = (0, TILE_EDGE, TILE_EDGE) if self.keys.is_flat else self.keys.grid
        return height * width, width

    def descriptor(self, x: Strided) -> TensorDescriptor | None:
        return None if self.plan is None else descriptor(x, None if self.keys.is_flat else self.pitch)

    def by_key(self) -> tuple[Plan, WorkList] | tuple[None, None]:
        """The plan and the programs of the key-major kernel."""
        if self.lists is None or self.query_table is None:
            return None, None
        work, pieces = work_list(reverse(self.lists, self.queries.tiles, self.keys.tiles))
        return pack(pieces, self.query_table, self.queries), work


def _tables(
    queries: Tiling, keys: Tiling, text_mask: Tensor | None, device: torch.device
) -> tuple[TileTable, TileTable]:
    table = tile_table(queries, device)
    return table, table if keys == queries and text_mask is None else tile_table(keys, device, text_mask)


def sparse_schedule(problem: SparseProblem) -> Schedule:
    """Only bundles, and pooled keys whose bias does not hide the kept tiles, need the bits."""
    queries, keys, selection = problem.queries, problem.keys, problem.selection
    query_table, key_table = _tables(queries, keys, problem.text_mask, problem.q.device)
    lists = lists_with_text(selection, queries, keys)
    kept = empty_bits(lists, keys.tiles) if problem.bias is None else None
    plan = pack(lists, key_table, keys, query_tiles=queries.tiles, kept=kept, quantised=problem.int8)
    return Schedule(
        queries,
        keys,
        query_table,
        key_table,
        plan,
        lists,
        kept,
        problem.has_long_rows,
        problem.tries_direct_int8,
    )


def forward_schedule(problem: SparseProblem) -> Schedule:
    """The samples and heads that a selection is broadcast over share their steps, unless a mask tells them apart."""
    selection = problem.selection
    distinct = distinct_rows(selection) if problem.text_mask is None else selection
    if distinct is selection:
        return sparse_schedule(problem)
    schedule = sparse_schedule(problem._replace(selection=distinct))
    assert schedule.plan is not None and schedule.kept is not None

    def for_every_head(rows: Tensor) -> Tensor:
        return rows.view(*distinct.counts.shape[:2], -1).expand(*selection.counts.shape[:2], -1).contiguous()

    plan = schedule.plan._replace(spans=for_every_head(schedule.plan.spans))
    return schedule._replace(plan=plan, kept=for_every_head(schedule.kept), lists=None)


def full_schedule(queries: Tiling, keys: Tiling, q: Tensor, text_mask: Tensor | None) -> Schedule:
    """Every tile of a flat sequence visits every tile of a quantised copy. A sample's programs share their steps."""
    batch, _, heads, _ = q.shape
    query_table, key_table = _tables(queries, keys, text_mask, q.device)
    every = torch.arange(keys.tiles, dtype=torch.int32, device=q.device).repeat(batch, 1)
    plan = pack(TileLists(every, None, every.new_full((batch,), keys.tiles)), key_table, keys, quantised=True)
    plan = plan._replace(spans=plan.spans.repeat_interleave(heads * queries.tiles, 0))
    return Schedule(queries, keys, query_table, key_table, plan)


def dense_schedule(q: Tensor, k: Tensor, causal: bool) -> Schedule:
    return Schedule(Tiling((q.shape[1],)), Tiling((k.shape[1],)), causal=causal)

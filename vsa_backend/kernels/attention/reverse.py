"""Lists of tiles as the kernels take them, and their reverse index."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch
from vsa_backend.selection import ReverseIndex, Selection, kept_or
from vsa_backend.tiles import Tiling, ceil_div

BLOCK = tl.constexpr(256)
WORD = tl.constexpr(32)


class TileLists(NamedTuple):
    """List r is `tiles[starts[r] : starts[r] + counts[r]]`. An entry that names no tile is skipped."""

    tiles: Tensor  # int32, flat
    starts: Tensor | None  # int64; None if each list starts a row of `tiles`, and ends in it
    counts: Tensor  # int32

    @property
    def width(self) -> int:
        """The most that a list holds. A separate argument: Triton compiles anew for each integer inside a tuple."""
        return self.tiles.shape[-1]


def lists_of(selection: Selection) -> TileLists:
    return TileLists(selection.indices.contiguous(), None, selection.counts.contiguous())


def lists_with_text(selection: Selection, queries: Tiling, keys: Tiling) -> TileLists:
    """A list for each query tile: a video tile also keeps the text tiles, and a text tile keeps all."""
    if not keys.text_tokens:
        return lists_of(selection)
    kept = kept_or(selection, -1).flatten(0, 1)  # [batch * heads, video tiles, width]
    every, rows = (
        torch.arange(side.tiles, dtype=torch.int32, device=kept.device) for side in (keys, queries)
    )
    video_rows = torch.cat([kept, every[keys.video_tiles :].expand(*kept.shape[:2], -1)], -1)
    tiles = torch.cat([video_rows.flatten(1), every.repeat(len(kept), queries.text_tiles)], -1)
    counts = torch.where(rows < queries.video_tiles, video_rows.shape[-1], keys.tiles)
    counts = counts.int().repeat(len(kept))
    return TileLists(tiles, counts.cumsum(0) - counts, counts)


@triton.jit
def find_list(lists: TileLists, width: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Where a list starts in `lists.tiles`, and its length."""
    start = row.to(tl.int64) * width if lists.starts is None else tl.load(lists.starts + row)
    return start, tl.minimum(tl.maximum(tl.load(lists.counts + row), 0), width).to(tl.int32)


@triton.jit
def read_list(
    entries: tl.tensor, count: tl.tensor, first: tl.tensor, tiles: tl.tensor, wrap: tl.tensor = 0
) -> tl.tuple:
    """BLOCK of a list's entries from its `first` on, and which of them name one of `tiles` tiles.

    The list is read as if its first `wrap` entries stood at its end.
    """
    at = first + tl.arange(0, BLOCK)
    tile = tl.load(entries + at + tl.where(at + wrap < count, wrap, wrap - count), mask=at < count, other=-1)
    return tile, (tile >= 0) & (tile < tiles)


@triton.jit
def set_bits(words: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> None:
    """Integer atomics commute, so the result does not depend on the order in which threads run."""
    tl.atomic_or(words + columns // WORD, 1 << (columns % WORD), mask=mask, sem="relaxed")


@triton.jit(do_not_specialize=["width", "query_tiles", "key_tiles", "words"])
def _mark(
    lists: TileLists,
    width: tl.tensor,
    bits: tl.tensor,
    histogram: tl.tensor,
    query_tiles: tl.tensor,
    key_tiles: tl.tensor,
    words: tl.tensor,
) -> None:
    """Count the query tiles that keep each key tile, and set a bit for each in the key tile's row."""
    row = tl.program_id(0)
    head, query_tile = (row // query_tiles).to(tl.int64), row % query_tiles
    start, count = find_list(lists, width, row)
    for first in range(0, count, BLOCK):
        key_tile, valid = read_list(lists.tiles + start, count, first, key_tiles)
        key_row = head * key_tiles + key_tile
        tl.atomic_add(histogram + 1 + key_row, 1, mask=valid, sem="relaxed")
        set_bits(bits + key_row * words, query_tile, valid)


@triton.jit(do_not_specialize=["words"])
def _list_marked(bits: tl.tensor, index: ReverseIndex, words: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    entries = index.indices + tl.load(index.offsets + row)
    for first in range(0, words * WORD, BLOCK):
        column = first + tl.arange(0, BLOCK)
        word = tl.load(bits + row * words + column // WORD, mask=column < words * WORD, other=0)
        marked = (word >> (column % WORD)) & 1
        tl.store(entries + tl.cumsum(marked) - 1, column, mask=marked != 0)
        entries += tl.sum(marked)


def empty_bits(lists: TileLists, tiles: int) -> Tensor:
    """int32 [lists, words], not yet written: bit j of a row is for tile j. Rows are padded to 64 bits."""
    return lists.tiles.new_empty(lists.counts.numel(), 2 * ceil_div(tiles, 2 * WORD.value))


@triton.jit
def words_a_row(tiles: tl.tensor) -> tl.tensor:
    return 2 * tl.cdiv(tiles, 2 * WORD)


@triton.jit
def kept_words(kept: tl.tensor, row: tl.tensor, tiles: tl.tensor) -> tl.tensor:
    """A pointer to a row of such bits."""
    return kept + row.to(tl.int64) * words_a_row(tiles)


def reverse(lists: TileLists, query_tiles: int, key_tiles: int) -> ReverseIndex:
    """Histogram, prefix sum, scatter. Going through a bit matrix sorts each row at no extra cost."""
    rows, words = lists.counts.numel() // query_tiles * key_tiles, ceil_div(query_tiles, WORD.value)
    bits, histogram = lists.tiles.new_zeros(rows, words), lists.tiles.new_zeros(1 + rows, dtype=torch.int64)
    launch(
        _mark, (lists.counts.numel(),), bits.device,
        lists, lists.width, bits, histogram, query_tiles, key_tiles, words,
    )  # fmt: skip
    index = ReverseIndex(histogram.cumsum(0), lists.tiles.new_full((lists.tiles.numel(),), -1))
    launch(_list_marked, (rows,), bits.device, bits, index, words)
    return index

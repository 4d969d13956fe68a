"""Plans: for each program, the steps of 64 tokens that it takes, with next to no padding in them.

A whole tile is one step. Partial tiles and text are cut into quarters, runs of 16 slots of the tile table,
and four quarters from any tiles make a step. A bundle of query tiles takes each tile that any of them keeps, once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.table import TileTable
from vsa_backend.kernels.tensors import TILE
from vsa_backend.tiles import TILE_TOKENS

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

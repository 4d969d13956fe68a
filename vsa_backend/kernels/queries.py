"""The queries that each program of a query-major kernel has."""

from typing import NamedTuple

import triton
import triton.language as tl

from vsa_backend.kernels.plan import QUARTER
from vsa_backend.kernels.table import TileTable, run_of_tokens
from vsa_backend.kernels.tensors import TILE, Place


class Bundle(NamedTuple):
    """A tile of queries or, if tiles are small, up to four side by side, which then load their keys together."""

    place: Place
    tile: tl.tensor  # the first
    row: tl.tensor  # of that tile in [batch, heads, tiles]
    size: tl.tensor  # in tiles; 0 leaves the program idle
    members: tl.tensor  # [64]: which of the tiles each slot belongs to
    tokens: tl.tensor  # [64], and -1 for padding


@triton.jit
def _tokens_at(table: TileTable, tile: tl.tensor, members: tl.tensor, quarters_each: tl.tensor) -> tl.tensor:
    return table.tokens + (tile + members) * TILE + (tl.arange(0, TILE) - members * quarters_each * QUARTER)


@triton.jit
def find_bundle(table: TileTable, length: tl.tensor) -> Bundle:
    """For a program of a (tiles, heads, batch) grid. With no table, a tile is a run of 64 of the `length` tokens."""
    place = Place(tl.program_id(2), tl.program_id(1))
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # last tiles first: they take longest
    row = (place.batch * tl.num_programs(1) + place.head) * tl.num_programs(0) + tile
    slot = tl.arange(0, TILE)
    if table is None:
        size, members = tl.full([], 1, tl.int32), tl.zeros_like(slot)
        tokens = run_of_tokens(tile * TILE, length)
    else:
        size = tl.load(table.bundles + tile)
        quarters_each = 4 // tl.maximum(size, 1)
        members = tl.minimum(slot // QUARTER // quarters_each, size - 1)  # -1 in an idle program
        tokens = tl.load(_tokens_at(table, tile, members, quarters_each), mask=members >= 0, other=-1)
    return Bundle(place, tile, row, size, members, tokens)


@triton.jit
def tokens_again(bundle: Bundle, table: TileTable) -> tl.tensor:
    """`bundle.tokens`, for use after the loops, which have no registers to spare for them."""
    if table is None:
        tokens = bundle.tokens
    else:
        tokens = tl.load(_tokens_at(table, bundle.tile, bundle.members, 4 // bundle.size))
    return tokens

"""How many key tiles each query tile keeps, which ones, and the same relation seen from the keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from vsa_backend.tiles import TILE_TOKENS, as_integer, ceil_div

DEFAULT_SPARSITY = 0.875


def check_sparsity(sparsity: float) -> None:
    if isinstance(sparsity, bool) or not isinstance(sparsity, Real) or not 0 <= sparsity < 1:
        raise ValueError(
            f"sparsity is the share of tiles dropped, at least 0 and below 1 (0.9 drops 90%), got {sparsity!r}"
        )


class Budget(NamedTuple):
    """What one layer may spend in one forward: the share of the key tiles that it keeps, or a tolerance.

    It holds integers because compiled code can follow a changing integer, but is compiled again for each float.
    """

    numerator: int  # 0 with a tolerance
    denominator: int
    tolerance: int = 0  # in millionths

    def top_k(self, tiles: int) -> int:
        """How many of this many tiles are kept, rounded up."""
        return ceil_div(self.numerator * tiles, self.denominator)


DENSE = Budget(1, 1)


def in_millionths(tolerance: float) -> int:
    """A checked tolerance as the op takes it."""
    if torch.compiler.is_compiling():
        tolerance = guard_scalar(tolerance)
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0.001 <= tolerance < 1:
        raise ValueError(
            f"tolerance is a head's relative error, from 0.001 to below 1 (0.05 allows 5%), got {tolerance!r}. "
            "For no error, give sparsity=0"
        )
    return round(float(tolerance) * 1e6)


@lru_cache
def _one_minus(decimal: str) -> tuple[int, int]:
    return (1 - Fraction(decimal)).as_integer_ratio()


@torch.compiler.assume_constant_result
def _kept_share(sparsity: float) -> tuple[int, int]:
    check_sparsity(sparsity)
    return _one_minus(str(sparsity))


def budget_of(sparsity: Any, tolerance: float | None = None) -> Budget:
    """Exact on the decimal as written: 0.95 of 1,440 keeps 72, not floats' 73. A tolerance takes its place."""
    if tolerance is not None:
        return Budget(0, 1, in_millionths(tolerance))
    if torch.compiler.is_compiling():
        sparsity = guard_scalar(sparsity)  # a float that changes between calls arrives as a symbol
    return Budget(*_kept_share(sparsity))


def kept_tiles(sparsity: float, tiles: int) -> int:
    return budget_of(sparsity).top_k(tiles)


@dataclass(frozen=True, eq=False)
class Selection:
    """For each query tile, a list of distinct key tiles.

    Attributes:
        indices: int32 [..., query tiles, width]. A row's first `counts` entries are kept; the rest are -1.
        counts: int32 [..., query tiles].
        key_tiles: how many tiles there were to choose from, if not as many as there are query tiles.
    """

    indices: Tensor
    counts: Tensor
    key_tiles: int | None = None

    def __post_init__(self) -> None:
        if self.indices.dtype != torch.int32 or self.counts.dtype != torch.int32:
            raise TypeError(
                f"a Selection holds int32 tensors, got {self.indices.dtype} and {self.counts.dtype}: call .int()"
            )
        if self.indices.ndim == 0 or self.indices.shape[:-1] != self.counts.shape:
            raise ValueError(
                f"counts must hold one number for each row of indices, "
                f"got indices {tuple(self.indices.shape)} and counts {tuple(self.counts.shape)}"
            )

    @staticmethod
    def from_mask(
        mask: Tensor, block: int | Sequence[int] = (64, 64), tokens: int | Sequence[int] | None = None
    ) -> "Selection":
        """The selection that keeps the blocks where `mask` is true. It never waits for the GPU.

        Args:
            mask: bool [..., query blocks, key blocks]. Attention broadcasts it over the batch and the heads.
            block: the tokens of a block of queries and of one of keys, each a multiple of 64, or one number for both.
            tokens: how many queries and keys there are, or one number for both. Blocks of over 64 need it, unless
                they divide the lengths.

        Returns:
            A `Selection` of tiles of 64 tokens, whose indices ascend.

        Raises:
            TypeError: if the mask is not a bool tensor.
            ValueError: if its shape, `block` and `tokens` do not agree.

        Example:
            >>> from vsa_backend.ops import Selection
            >>> Selection.from_mask(torch.eye(2).bool(), block=128, tokens=150).indices.tolist()
            [[0, 1, -1], [0, 1, -1], [2, -1, -1]]
        """
        (down, across), (query_tiles, key_tiles) = _tiles_of_mask(mask, block, tokens)
        kept = _unexpanded(mask, mask.ndim - 2).repeat_interleave(across, -1)[..., :key_tiles]
        places = kept.cumsum(-1)
        counts = places[..., -1].int()
        tiles = torch.arange(key_tiles, dtype=torch.int32, device=mask.device).expand_as(kept)
        # Every dropped tile goes to place 0, which is then cut off.
        indices = tiles.new_full((*counts.shape, 1 + key_tiles), -1).scatter_(-1, places.mul_(kept), tiles)
        blocks, rows = torch.arange(query_tiles, device=mask.device) // down, (*mask.shape[:-2], query_tiles)
        indices, counts = indices[..., 1:].index_select(-2, blocks), counts.index_select(-1, blocks)
        return ValidSelection(indices.expand(*rows, key_tiles), counts.expand(rows), key_tiles)

    def to_mask(self) -> Tensor:
        """Bool [..., query tiles, key tiles], true where the key tile is kept."""
        tiles = key_tiles_of(self)
        mask = self.indices.new_zeros((*self.counts.shape, tiles + 1), dtype=torch.bool)
        return mask.scatter(-1, kept_or(self, tiles).long(), True)[..., :tiles]


class ValidSelection(Selection):
    """One whose rows are distinct tiles by the way that it was made, so that attention need not check them."""


def _tiles_of_mask(
    mask: Tensor, block: int | Sequence[int], tokens: int | Sequence[int] | None
) -> tuple[list[int], list[int]]:
    """The tiles in a block and in all, each for the queries and for the keys."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        found = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"mask must be a bool tensor, true where a block is kept, got {found}")
    if mask.ndim < 2 or mask.numel() == 0:
        raise ValueError(f"mask must be [..., query blocks, key blocks], got {tuple(mask.shape)}")
    sizes = _for_queries_and_keys("block", block)
    if any(size % TILE_TOKENS for size in sizes):
        raise ValueError(f"block must be multiples of {TILE_TOKENS} tokens, got {block!r}")
    whole = [blocks * size for blocks, size in zip(mask.shape[-2:], sizes, strict=True)]
    lengths = whole if tokens is None else _for_queries_and_keys("tokens", tokens)
    needed = [ceil_div(length, size) for length, size in zip(lengths, sizes, strict=True)]
    if needed != list(mask.shape[-2:]):
        raise ValueError(
            f"tokens={tokens!r} in blocks of {block!r} need a mask of {needed[0]} x {needed[1]} blocks, "
            f"got {tuple(mask.shape)}"
        )
    return [size // TILE_TOKENS for size in sizes], [ceil_div(length, TILE_TOKENS) for length in lengths]


def _for_queries_and_keys(name: str, value: Any) -> list[int]:
    pair = list(value) if isinstance(value, Sequence) else [value, value]
    if len(pair) != 2 or not all(hasattr(type(size), "__index__") and size > 0 for size in pair):
        raise ValueError(f"{name} must be a positive integer, or two: (queries, keys). Got {value!r}")
    return [as_integer(size) for size in pair]


def _unexpanded(x: Tensor, leading: int) -> Tensor:
    """With size 1 in those of its `leading` dimensions that only repeat one entry."""
    return x[tuple([slice(None) if stride else slice(1) for stride in x.stride()[:leading]])]


def distinct_rows(selection: Selection) -> Selection:
    """Without the samples or heads that `expand` has added. With none of those, it is `selection` itself."""
    leading = selection.counts.ndim - 1
    if 0 not in selection.counts.stride()[:leading]:
        return selection
    indices, counts = _unexpanded(selection.indices, leading), _unexpanded(selection.counts, leading)
    return (
        Selection(indices, counts, selection.key_tiles) if indices.shape[:-1] == counts.shape else selection
    )


def equal_rows(indices: Tensor, key_tiles: int | None = None) -> Selection:
    """The selection that keeps every entry of `indices`."""
    return ValidSelection(indices, indices.new_full(indices.shape[:-1], indices.shape[-1]), key_tiles)


NO_SELECTION = equal_rows(torch.empty(0, 0, dtype=torch.int32, device="cpu"))


def key_tiles_of(selection: Selection) -> int:
    return selection.counts.shape[-1] if selection.key_tiles is None else selection.key_tiles


def is_counted(selection: Selection) -> Tensor:
    """Shaped like the indices: whether an entry lies within its row's count."""
    indices = selection.indices
    return torch.arange(indices.shape[-1], device=indices.device) < selection.counts[..., None]


def kept_or(selection: Selection, filler: int) -> Tensor:
    """The indices, with `filler` in place of every entry that is past its row's count or names no tile."""
    indices = selection.indices
    names_a_tile = (indices >= 0) & (indices < key_tiles_of(selection))
    return torch.where(is_counted(selection) & names_a_tile, indices, filler)


class ReverseIndex(NamedTuple):
    """For each key tile, the query tiles that keep it, in ascending order (CSR).

    Rows are the selection's leading dimensions and the key tile, flattened. Row r is
    `indices[offsets[r] : offsets[r + 1]]`; past `offsets[-1]`, `indices` is -1.
    """

    offsets: Tensor  # int64 [rows + 1]
    indices: Tensor  # int32, as many as the selection's

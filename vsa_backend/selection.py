"""How many key tiles each query tile keeps, which ones, and the same relation seen from the keys."""

from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from vsa_backend.tiles import ceil_div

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

    def to_mask(self) -> Tensor:
        """Bool [..., query tiles, key tiles], true where the key tile is kept."""
        tiles = key_tiles_of(self)
        mask = self.indices.new_zeros((*self.counts.shape, tiles + 1), dtype=torch.bool)
        return mask.scatter(-1, kept_or(self, tiles).long(), True)[..., :tiles]


def equal_rows(indices: Tensor, key_tiles: int | None = None) -> Selection:
    """The selection that keeps every entry of `indices`."""
    return Selection(indices, indices.new_full(indices.shape[:-1], indices.shape[-1]), key_tiles)


NO_SELECTION = equal_rows(torch.empty(0, 0, dtype=torch.int32, device="cpu"))


def key_tiles_of(selection: Selection) -> int:
    return selection.counts.shape[-1] if selection.key_tiles is None else selection.key_tiles


def kept_or(selection: Selection, filler: int) -> Tensor:
    """The indices, with `filler` in place of every entry that is past its row's count or names no tile."""
    indices = selection.indices
    counted = torch.arange(indices.shape[-1], device=indices.device) < selection.counts[..., None]
    return torch.where(counted & (indices >= 0) & (indices < key_tiles_of(selection)), indices, filler)


class ReverseIndex(NamedTuple):
    """For each key tile, the query tiles that keep it, in ascending order (CSR).

    Rows are the selection's leading dimensions and the key tile, flattened. Row r is
    `indices[offsets[r] : offsets[r + 1]]`; past `offsets[-1]`, `indices` is -1.
    """

    offsets: Tensor  # int64 [rows + 1]
    indices: Tensor  # int32, as many as the selection's

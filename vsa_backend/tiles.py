"""How a sequence of video tokens, with or without text, is cut into tiles."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import SymInt, Tensor

Grid = tuple[int, int, int]
Shape = tuple[int, ...]  # a grid, or (tokens,) for a flat sequence

TILE_EDGE = 4
TILE_TOKENS = TILE_EDGE**3


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def as_integer(value: int) -> int:
    """A NumPy integer as a Python one. torch.compile's symbolic integers stay symbolic."""
    return value if isinstance(value, (int, SymInt)) else operator.index(value)


def as_grid(grid: Sequence[int]) -> Grid:
    """`grid` as three positive integers."""
    sizes = tuple(grid) if isinstance(grid, Sequence) else ()
    if len(sizes) != 3 or not all(hasattr(type(size), "__index__") and size > 0 for size in sizes):
        raise ValueError(
            f"grid must be three positive integers (frames, height, width) in tokens, got {grid!r}"
        )
    return as_integer(sizes[0]), as_integer(sizes[1]), as_integer(sizes[2])


def as_shape(grid: Sequence[int] | int) -> Shape:
    """A grid, or the length of a flat sequence."""
    sizes = (grid,) if isinstance(grid, int) else grid
    if isinstance(sizes, Sequence) and len(sizes) == 1 and sizes[0] > 0:
        return (sizes[0],)
    return as_grid(sizes)


@dataclass(unsafe_hash=True)
class Tiling:
    """Video tiles are 4x4x4 cubes on a grid, in raster order, and runs of 64 in a flat sequence.

    Text tiles are runs of 64, numbered after the video's. The counts are worked out once, as every launch reads them.
    """

    grid: Shape
    text_tokens: int = 0
    text_first: bool = False

    def __post_init__(self) -> None:
        self.is_flat = len(self.grid) == 1
        self.edge = TILE_TOKENS if self.is_flat else TILE_EDGE  # a whole video tile's length along each axis
        self.tiles_per_axis = tuple([ceil_div(size, self.edge) for size in self.grid])
        self.video_tiles = math.prod(self.tiles_per_axis)
        self.text_tiles = ceil_div(self.text_tokens, TILE_TOKENS)
        self.tiles = self.video_tiles + self.text_tiles
        self.video_tokens = math.prod(self.grid)
        self.tokens = self.video_tokens + self.text_tokens

    def in_mode(self, mode: str) -> "Tiling":
        """`grouped` mode reorders the video's tokens, so there they are a flat sequence."""
        return Tiling((self.video_tokens,), self.text_tokens, self.text_first) if mode == "grouped" else self

    @property
    def video(self) -> slice:
        """Where the video tokens lie in the sequence."""
        start = self.text_tokens if self.text_first else 0
        return slice(start, start + self.video_tokens)

    def video_of(self, x: Tensor) -> Tensor:
        """Of [batch, tokens, ...]. Even a view costs the host time, so with no text this is `x` itself."""
        return x[:, self.video] if self.text_tokens else x

    @property
    def text(self) -> slice:
        """Where the text tokens lie in the sequence."""
        start = 0 if self.text_first else self.video_tokens
        return slice(start, start + self.text_tokens)

"""Reading the token grid off the rotary tables, for a processor that was set by hand and sees no model.

Each channel of a table follows one axis. In raster order the width channels first change at row 1, the
height channels at row W and the time channels at row H*W.
"""

import itertools

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from vsa_backend.models.families.family import Rotary
from vsa_backend.tiles import Grid, as_grid

_SMALLEST_AXIS_SHARE = 1 / 8  # of the channels: HunyuanVideo gives time 16 of 128


class GridReader:
    """Reads a table once, since reading waits for the GPU, and forgets it when the table is freed."""

    def __init__(self) -> None:
        # Keyed on the tensor object: portrait and landscape tables can share address, shape and version.
        self._grids = WeakTensorKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copied or pickled model starts with nothing read: weak references cannot be pickled."""
        return GridReader, ()

    @torch.compiler.disable(reason="the grid is read from tensor values; apply_vsa(pipe) states it instead")
    def __call__(self, rotary: Rotary | None) -> Grid:
        if rotary is None:
            raise ValueError("This model has no rotary tables to read the grid from: call apply_vsa(pipe)")
        cos, sin = rotary
        if cos not in self._grids:
            refuse_shard(rotary)
            self._grids[cos] = read_grid(cos, sin)
        return self._grids[cos]


def read_grid(cos: Tensor, sin: Tensor) -> Grid:
    """Axes of size 1 come first, wherever they really are: the tiles are the same."""
    tables = torch.stack([table if table.ndim == 2 else table[0].flatten(1) for table in (cos, sin)])
    tokens = tables.shape[1]
    moved = (tables != tables[:, :1]).any(0)  # [tokens, channels]
    first_moves = moved.byte().argmax(0).tolist()  # 0 for a channel that never does
    strides = sorted({row for row in first_moves if row > 1 and tokens % row == 0})
    still_share = first_moves.count(0) / len(first_moves)

    for axes in (3, 2, 1):
        if still_share < (3 - axes) * _SMALLEST_AXIS_SHARE:
            break
        for inner_strides in itertools.combinations(strides, axes - 1):
            steps = list(itertools.pairwise((1, *inner_strides, tokens)))
            if any(outer % inner for inner, outer in steps):
                continue
            grid = as_grid([1] * (3 - axes) + [outer // inner for inner, outer in reversed(steps)])
            if _channels_follow_axes(tables.unflatten(1, grid)):
                return grid
    raise ValueError(
        f"The positions of these {tokens} tokens do not form a frames x height x width grid, which VSA "
        "needs: any conditioning tokens must come as whole frames"
    )


def _channels_follow_axes(tables: Tensor) -> bool:
    """Whether each channel of [2, frames, height, width, channels] varies along one axis at most."""
    varies = [(tables != tables.narrow(axis, 0, 1)).flatten(0, 3).any(0) for axis in (1, 2, 3)]
    return bool(torch.stack(varies).sum(0).max() <= 1)


def refuse_shard(rotary: Rotary | None) -> None:
    """A rank's share of a table looks like a whole, shorter video, except that it is a view of a larger storage."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if distributed and rotary is not None and rotary[0].untyped_storage().nbytes() > rotary[0].nbytes:
        raise ValueError(
            "Under enable_parallelism a layer sees only part of the video and cannot tell its size: "
            "call apply_vsa(pipe), and use a pipeline that gives the transformer the video's size"
        )

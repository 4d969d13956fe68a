"""Sums and means over tiles, and their gradient."""

from collections.abc import Sequence
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.precision import working_dtype
from vsa_backend.tiles import Tiling


def tile_sums(x: Tensor, tiling: Tiling) -> Tensor:
    """[batch, video tokens, ...] to [batch, video tiles, ...], one axis at a time and with no padded copy."""
    dtype, edge = working_dtype(x.dtype), tiling.edge
    x = x.unflatten(1, tiling.grid)
    for axis, size in enumerate(tiling.grid, 1):
        whole, rest = x.split([size - size % edge, size % edge], axis)
        x = whole.unflatten(axis, (size // edge, edge)).sum(axis + 1, dtype=dtype)
        if size % edge:
            x = torch.cat([x, rest.sum(axis, keepdim=True, dtype=dtype)], axis)
    return x.flatten(1, len(tiling.grid))


def tile_sizes(tiling: Tiling, device: torch.device) -> Tensor:
    """fp32 [video tiles]: how many real tokens each has."""
    extents = [
        torch.arange(size, 0, -tiling.edge, device=device).clamp_(max=tiling.edge) for size in tiling.grid
    ]
    return reduce(torch.kron, extents).float()


def spread(x: Tensor, tiling: Tiling) -> Tensor:
    """[batch, video tiles, heads, dim] to [batch, tokens, heads, dim]: each token gets its tile's row, text zeros."""
    x = x.unflatten(1, tiling.tiles_per_axis)
    for axis, size in enumerate(tiling.grid, 1):
        x = x.repeat_interleave(tiling.edge, axis).narrow(axis, 0, size)
    return F.pad(
        x.flatten(1, len(tiling.grid)), (0, 0, 0, 0, tiling.video.start, tiling.tokens - tiling.video.stop)
    )


def block_means(xs: Sequence[Tensor], tiling: Tiling) -> Tensor:
    """The video tiles' means of like tensors, in fp32 and joined along the batch."""
    sums = torch.cat([tile_sums(tiling.video_of(x), tiling) for x in xs])
    return (sums / tile_sizes(tiling, sums.device)[:, None, None]).contiguous()


def add_mean_grads(grads: Sequence[Tensor], mean_grads: Tensor, tiling: Tiling) -> None:
    """Add to `grads` what reaches each tensor through its `block_means`."""
    mean_grads = mean_grads / tile_sizes(tiling, mean_grads.device)[:, None, None]
    for grad, mean_grad in zip(grads, mean_grads.chunk(len(grads)), strict=True):
        grad += spread(mean_grad, tiling)

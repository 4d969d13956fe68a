"""Tile means."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, working_dtype
from vsa_backend.ops.checks import check_alike, checked_tiling
from vsa_backend.tiles import Tiling


def block_mean(x: Tensor, grid: Sequence[int] | int, *, backend: str = "auto") -> Tensor:
    """The mean of each tile's real tokens.

    Args:
        x: [batch, tokens, heads, dim].
        grid: the video's grid, or the length of a flat sequence, whose tiles are runs of 64 tokens.
        backend: "triton", "torch" or "auto".

    Returns:
        fp32 [batch, tiles, heads, dim].

    Raises:
        ValueError: if `grid` does not have as many tokens as `x`.

    Example:
        >>> block_mean(torch.ones(1, 210, 2, 64), (5, 6, 7)).shape
        torch.Size([1, 8, 2, 64])
    """
    check_alike(x=x)
    return _mean(x, checked_tiling(x, grid).grid, choose_backend(backend, x.device, x.dtype, x.shape[-1]))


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


@torch.library.custom_op("vsa::block_mean", mutates_args=())
def _mean(x: Tensor, grid: Sequence[int], backend: str) -> Tensor:
    tiling = Tiling(tuple(grid))
    if backend == "triton":
        from vsa_backend.kernels.tiling import mean

        return mean.block_means([x], tiling)
    return (tile_sums(x, tiling) / tile_sizes(tiling, x.device)[:, None, None]).contiguous()


@torch.library.custom_op("vsa::block_mean_backward", mutates_args=())
def _mean_backward(grad: Tensor, grid: Sequence[int], dtype: torch.dtype, backend: str) -> Tensor:
    tiling = Tiling(tuple(grid))
    if backend == "triton":
        from vsa_backend.kernels.tiling import mean

        grad_x = grad.new_zeros((len(grad), tiling.tokens, *grad.shape[2:]), dtype=dtype)
        mean.add_gradients([grad_x], grad, tiling)
        return grad_x
    return spread((grad / tile_sizes(tiling, grad.device)[:, None, None]).to(dtype), tiling).contiguous()


@_mean.register_fake
def _(x: Tensor, grid: Sequence[int], backend: str) -> Tensor:
    return x.new_empty(
        (x.shape[0], Tiling(tuple(grid)).video_tiles, *x.shape[2:]), dtype=working_dtype(x.dtype)
    )


@_mean_backward.register_fake
def _(grad: Tensor, grid: Sequence[int], dtype: torch.dtype, backend: str) -> Tensor:
    return grad.new_empty((grad.shape[0], Tiling(tuple(grid)).video_tokens, *grad.shape[2:]), dtype=dtype)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, grid, backend = inputs
    ctx.arguments = grid, x.dtype, backend


_mean.register_autograd(
    lambda ctx, grad: (_mean_backward(grad, *ctx.arguments), None, None), setup_context=_save
)

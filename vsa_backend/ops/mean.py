"""Tile means."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, implementation
from vsa_backend.ops.checks import check_alike, checked_tiling
from vsa_backend.precision import working_dtype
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


@torch.library.custom_op("vsa::block_mean", mutates_args=())
def _mean(x: Tensor, grid: Sequence[int], backend: str) -> Tensor:
    return implementation(backend).block_means([x], Tiling(tuple(grid)))


@torch.library.custom_op("vsa::block_mean_backward", mutates_args=())
def _mean_backward(grad: Tensor, grid: Sequence[int], dtype: torch.dtype, backend: str) -> Tensor:
    tiling = Tiling(tuple(grid))
    grad_x = grad.new_zeros((len(grad), tiling.tokens, *grad.shape[2:]), dtype=dtype)
    implementation(backend).add_mean_grads([grad_x], grad, tiling)
    return grad_x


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

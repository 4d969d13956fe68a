"""Attention over the kept tiles."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vsa_backend.ops import chunked
from vsa_backend.ops.backend import choose_backend, without_autocast, working_dtype
from vsa_backend.ops.checks import check_alike, check_shape, checked_tiling
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import Selection, key_tiles_of
from vsa_backend.tiles import Tiling


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int] | int,
    selection: Selection,
    *,
    gate: Tensor | None = None,
    coarse: Tensor | None = None,
    pooled: tuple[Tensor, Tensor] | None = None,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each query attends to the tokens of its tile's kept tiles, and gets zeros if there are none.

    Args:
        grid: the video's grid, or the length of a flat sequence, whose tiles are runs of 64 tokens.
        selection: [batch, heads, tiles, width].
        gate, coarse: add `gate * coarse[tile]` to each video token. `coarse` is [batch, tiles, heads, head_dim].
        pooled: a key and a value for each tile, each shaped like `coarse`. They stand in for a dropped tile,
            with the log of its size added to the logit.

    The other arguments are those of `video_sparse_attention`.
    """
    check_alike(q=q, k=k, v=v, gate=gate)
    tiling = checked_tiling(q, grid, text_tokens, text_first, text_mask)
    batch, _, heads, dim = q.shape
    tiles = tiling.video_tiles
    check_shape(
        "selection.counts", selection.counts, (batch, heads, tiles), "[batch, heads, tiles]", q.device
    )
    if key_tiles_of(selection) != tiles or selection.indices.shape[-1] == 0:
        raise ValueError(
            f"the selection must have room for a tile a row, and choose among the grid's {tiles} tiles"
        )
    if (gate is None) != (coarse is None):
        raise ValueError("gate and coarse go together: give both or neither")

    def per_tile(name: str, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        check_shape(name, x, (batch, tiles, heads, dim), "[batch, tiles, heads, head_dim]", q.device)
        return x.to(q.dtype)

    k_mean, v_mean = pooled or (None, None)
    return _attention(
        q, k, v, gate, per_tile("coarse", coarse), per_tile("pooled[0]", k_mean), per_tile("pooled[1]", v_mean),
        selection.indices, selection.counts, text_mask,
        tiling.grid, text_tokens, text_first, choose_backend(backend, q.device, q.dtype, dim),
    )[0]  # fmt: skip


def _implementation(backend: str) -> ModuleType:
    if backend == "triton":
        from vsa_backend.kernels import attention

        return attention
    return chunked


# A custom op takes flat arguments. These hold a SparseProblem and the backend, tensors with gradients first.
_PROBLEM = (
    "Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? coarse, Tensor? k_mean, Tensor? v_mean, "
    "Tensor indices, Tensor counts, Tensor? text_mask, SymInt[] grid, SymInt text_tokens, bool text_first, str backend"
)
_DIFFERENTIABLE, _TENSORS = 7, 10


def _problem(arguments: tuple) -> SparseProblem:
    *differentiable, indices, counts, text_mask, grid, text_tokens, text_first, _ = arguments
    tiling = Tiling(tuple(grid), text_tokens, text_first)
    return SparseProblem(tiling, Selection(indices, counts), text_mask, *differentiable)


@torch.library.custom_op(
    "vsa::block_sparse_attention", mutates_args=(), schema=f"({_PROBLEM}) -> (Tensor, Tensor)"
)
def _attention(*arguments: Any) -> tuple[Tensor, Tensor]:
    with without_autocast(arguments[0].device):
        return _implementation(arguments[-1]).sparse(_problem(arguments))


@torch.library.custom_op(
    "vsa::block_sparse_attention_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor lse, {_PROBLEM}) -> Tensor[]",
)
def _attention_backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> list[Tensor]:
    with without_autocast(grad.device):
        return _implementation(arguments[-1]).sparse_backward(grad, out, lse, _problem(arguments))


def fake_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, tokens), dtype=working_dtype(q.dtype))


def fake_grads(*inputs: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs if x is not None]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    grads = iter(_attention_backward(grad, out, lse, *tensors, *ctx.settings))
    inputs = *tensors, *ctx.settings
    return tuple(
        next(grads) if at < _DIFFERENTIABLE and x is not None else None for at, x in enumerate(inputs)
    )


_attention.register_fake(fake_outputs)
_attention_backward.register_fake(lambda grad, out, lse, *arguments: fake_grads(*arguments[:_DIFFERENTIABLE]))
_attention.register_autograd(_backward, setup_context=_save)

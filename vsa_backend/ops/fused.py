"""All the stages as one op, on the kernels.

The stages of a short video take the host longer to launch than the GPU to run, and each op adds to that. Here
the tokens are also read once for all the means, whose gradients are then added in place, and the kernel that
scores the tiles gives the coarse term too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vsa_backend.ops.block_sparse import fake_grads, fake_outputs
from vsa_backend.ops.topk import best_tiles
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import equal_rows
from vsa_backend.tiles import Tiling

_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? text_mask, "
    "SymInt[] grid, SymInt text_tokens, bool text_first, SymInt kept, bool pooled"
)
_DIFFERENTIABLE, _TENSORS = 4, 5
# The fp32 means are those of q, k and, if it is needed, v, joined along the batch. With no gate the last two are empty.
_OUTPUTS = "Tensor out, Tensor lse, Tensor indices, Tensor means, Tensor coarse, Tensor coarse_lse"


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    text_mask: Tensor | None,
    tiling: Tiling,
    kept: int,
    pooled: bool,
) -> Tensor:
    """What `attention.py` composes from the stages with the selection by tile means. Nothing is checked."""
    return _fused(
        q, k, v, gate, text_mask, tiling.grid, tiling.text_tokens, tiling.text_first, kept, pooled
    )[0]  # fmt: skip


def _tiling(inputs: tuple) -> Tiling:
    grid, text_tokens, text_first = inputs[_TENSORS:-2]
    return Tiling(tuple(grid), text_tokens, text_first)


def _averaged(inputs: tuple) -> tuple[Tensor, ...]:
    q, k, v, gate, *_, pooled = inputs
    return (q, k, v) if pooled or gate is not None else (q, k)


def _problem(inputs: tuple, tiling: Tiling, indices: Tensor, means: Tensor, coarse: Tensor) -> SparseProblem:
    q, k, v, gate, text_mask, *_, pooled = inputs
    k_mean, v_mean = means[len(q) :].to(q.dtype).chunk(2) if pooled else (None, None)
    selection, coarse_term = equal_rows(indices), None if gate is None else coarse
    return SparseProblem(tiling, selection, text_mask, q, k, v, gate, coarse_term, k_mean, v_mean)


@torch.library.custom_op("vsa::attention", mutates_args=(), schema=f"({_INPUTS}) -> ({_OUTPUTS})")
def _fused(*inputs: Any) -> tuple[Tensor, ...]:
    from vsa_backend.kernels import attention, coarse, mean

    q, _, _, gate, *_, kept, pooled = inputs
    tiling, averaged = _tiling(inputs), _averaged(inputs)
    means = mean.block_means(averaged, tiling)
    q_mean, k_mean, *v_mean = means.chunk(len(averaged))
    term = None if gate is None else coarse.blank_term(v_mean[0], q.dtype)
    score = partial(coarse.tile_scores, q_mean, k_mean, tiling.grid, pooled, term=term)
    indices = best_tiles(score, q_mean, kept, "triton")
    coarse_out, coarse_lse = (term.out.base, term.lse) if term else (q.new_empty(0), q.new_empty(0))
    out, lse = attention.sparse(_problem(inputs, tiling, indices, means, coarse_out))
    return out, lse, indices, means, coarse_out, coarse_lse


@torch.library.custom_op(
    "vsa::attention_backward", mutates_args=(), schema=f"(Tensor grad, {_OUTPUTS}, {_INPUTS}) -> Tensor[]"
)
def _fused_backward(grad: Tensor, *arguments: Any) -> list[Tensor]:
    from vsa_backend.kernels import attention, mean

    (out, lse, indices, means, coarse, coarse_lse), inputs = arguments[:6], arguments[6:]
    problem = _problem(inputs, _tiling(inputs), indices, means, coarse)
    grads = attention.sparse_backward(grad, out, lse, problem)
    if problem.gate is not None:
        q_mean, k_mean, v_mean = means.to(out.dtype).chunk(3)
        mean_grads = attention.dense_backward(grads.pop(), coarse, coarse_lse, q_mean, k_mean, v_mean)
        mean.add_gradients(grads[:3], torch.cat(mean_grads), problem.tiling)
    elif problem.k_mean is not None:
        mean.add_gradients(grads[1:3], torch.cat(grads[3:]), problem.tiling)
        del grads[3:]
    return grads


@_fused.register_fake
def _(*inputs: Any) -> tuple[Tensor, ...]:
    q, _, _, gate, *_, kept, _ = inputs
    (batch, _, heads, dim), tiles = q.shape, _tiling(inputs).video_tiles
    indices = q.new_empty((batch, heads, tiles, kept), dtype=torch.int32)
    means = q.new_empty((len(_averaged(inputs)) * batch, tiles, heads, dim), dtype=torch.float32)
    coarse = (q.new_empty(0), q.new_empty(0)) if gate is None else fake_outputs(means[:batch].to(q.dtype))
    return *fake_outputs(q), indices, means, *coarse


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    grads = [] if grad is None else _fused_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_fused_backward.register_fake(lambda grad, *arguments: fake_grads(*arguments[6:][:_DIFFERENTIABLE]))
_fused.register_autograd(_backward, setup_context=_save)

"""`grouped` mode once the order is known: its stages as one op, for either backend.

The forward copies only k and v into the grouped order, so that a key tile is one load. It reads q and writes the
output through the order.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops import chunked, corrections, reorder
from vsa_backend.ops.backend import without_autocast, working_dtype
from vsa_backend.ops.block_sparse import fake_grads, fake_outputs
from vsa_backend.ops.topk import best_indices
from vsa_backend.problem import Corrections, SparseProblem
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Tiling

# Heads are taken a few at a time, which bounds the copies of k and v. A pass has at least this many query tiles.
TILES_A_PASS = 8192


def grouped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    tiling: Tiling,
    kept: int,
    backend: str,
) -> Tensor:
    """Nothing is checked."""
    return _grouped(q, k, v, order, text_mask, tiling.text_tokens, tiling.text_first, kept, backend)[0]


def grouped_selection(
    q: Tensor, k: Tensor, order: Tensor, tiling: Tiling, kept: int, backend: str
) -> Selection:
    """The tiles that `grouped_attention` keeps, for those who look into a layer."""
    stages = _stages(backend)
    with without_autocast(q.device):
        k, _, means = stages.reorder.keys_in_order(q, k, k, order, tiling)
        scores, _ = stages.corrections.score_and_bias(*means.chunk(3)[:2], k, tiling)
    return equal_rows(best_indices(scores, kept, backend))


class _Stages(NamedTuple):
    reorder: ModuleType
    corrections: ModuleType
    attention: ModuleType


def _stages(backend: str) -> _Stages:
    if backend == "torch":
        return _Stages(reorder, corrections, chunked)
    import vsa_backend.kernels.attention
    import vsa_backend.kernels.corrections
    import vsa_backend.kernels.reorder

    return _Stages(
        vsa_backend.kernels.reorder, vsa_backend.kernels.corrections, vsa_backend.kernels.attention
    )


def _tiling(q: Tensor, text_tokens: int, text_first: bool) -> Tiling:
    return Tiling((q.shape[1] - text_tokens,), text_tokens, text_first)


def _passes(q: Tensor, tiling: Tiling) -> list[slice]:
    """The heads of each pass."""
    batch, _, heads, _ = q.shape
    count = min(max(batch * heads * tiling.tiles // TILES_A_PASS, 1), heads)
    return [slice(number * heads // count, (number + 1) * heads // count) for number in range(count)]


@torch.library.custom_op("vsa::grouped_attention", mutates_args=())
def _grouped(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    text_tokens: int,
    text_first: bool,
    kept: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output and, in the grouped order, the lse, each query's weight on dropped tiles, and the kept tiles."""
    tiling, stages, out = _tiling(q, text_tokens, text_first), _stages(backend), q.new_empty(q.shape)

    def attend(heads: slice) -> tuple[Tensor, Tensor, Tensor]:
        own_q, own_order = q[:, :, heads], order[:, heads].contiguous()
        own_k, own_v, means = stages.reorder.keys_in_order(
            own_q, k[:, :, heads], v[:, :, heads], own_order, tiling
        )
        q_mean, k_mean, v_mean = means.chunk(3)
        scores, bias = stages.corrections.score_and_bias(q_mean, k_mean, own_k, tiling)
        selection = equal_rows(best_indices(scores, kept, backend))
        del scores
        slope = stages.corrections.slope(own_k, own_v, k_mean, tiling)
        dropped = q.new_empty(own_order.shape, dtype=working_dtype(q.dtype))
        problem = SparseProblem(
            tiling, selection, text_mask, own_q, own_k, own_v, None, None, k_mean, v_mean,
            Corrections(bias, slope, dropped),
        )  # fmt: skip
        return stages.attention.sparse(problem, own_order, out[:, :, heads])[1], dropped, selection.indices

    with without_autocast(q.device):
        lse, dropped, indices = (
            torch.cat(parts, 1) for parts in zip(*map(attend, _passes(q, tiling)), strict=True)
        )
    return out, lse, dropped, indices


@torch.library.custom_op("vsa::grouped_attention_backward", mutates_args=())
def _grouped_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    dropped: Tensor,
    indices: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    text_tokens: int,
    text_first: bool,
    backend: str,
) -> list[Tensor]:
    """Every tensor is copied into the grouped order. The corrections are made again, as they are cheap and large."""
    tiling, stages, results = _tiling(q, text_tokens, text_first), _stages(backend), fake_grads(q, k, v)

    def differentiate(heads: slice) -> None:
        own_order, own_lse, own_dropped = (x[:, heads].contiguous() for x in (order, lse, dropped))
        own_k, own_v, means = stages.reorder.keys_in_order(
            *(x[:, :, heads] for x in (q, k, v)), own_order, tiling
        )
        own_q, own_out, own_grad = stages.reorder.in_order(
            [x[:, :, heads] for x in (q, out, grad)], own_order, tiling
        )
        q_mean, k_mean, v_mean = means.chunk(3)
        scores, bias = stages.corrections.score_and_bias(q_mean, k_mean, own_k, tiling)
        slope = stages.corrections.slope(own_k, own_v, k_mean, tiling)
        problem = SparseProblem(
            tiling, equal_rows(indices[:, heads]), text_mask, own_q, own_k, own_v, None, None, k_mean, v_mean,
            Corrections(bias, slope, own_dropped),
        )  # fmt: skip
        *grads, grad_k_mean, grad_v_mean, grad_bias, grad_slope = stages.attention.sparse_backward(
            own_grad, own_out, own_lse, problem
        )
        grad_q_mean = stages.corrections.backward(
            grad_bias, grad_slope, scores, q_mean, own_k, own_v, *grads[1:], tiling
        )
        mean_grads = torch.cat([grad_q_mean, grad_k_mean, grad_v_mean])
        stages.reorder.backward(grads, mean_grads, own_order, tiling, [x[:, :, heads] for x in results])

    with without_autocast(q.device):
        for heads in _passes(q, tiling):
            differentiate(heads)
    return results


@_grouped.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    text_tokens: int,
    text_first: bool,
    kept: int,
    backend: str,
) -> tuple[Tensor, ...]:
    (out, lse), tiles = fake_outputs(q), _tiling(q, text_tokens, text_first).video_tiles
    return out, lse, torch.empty_like(lse), order.new_empty((*lse.shape[:2], tiles, kept))


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    *tensors, text_tokens, text_first, _, backend = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.settings = text_tokens, text_first, backend
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    grads = [] if grad is None else _grouped_backward(grad, *ctx.saved_tensors, *ctx.settings)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_grouped_backward.register_fake(lambda grad, *_: fake_grads(grad, grad, grad))
_grouped.register_autograd(_backward, setup_context=_save)

"""`grouped` mode once the order is known: its stages as one op, for either backend.

The forward copies only k and v into the grouped order, so that a key tile is one load. It reads q and writes the
output through the order. The backward copies everything, and makes the corrections again, as they are cheap and large.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops import corrections, reorder
from vsa_backend.ops.attention import empty_outputs, implementation
from vsa_backend.ops.backend import without_autocast, working_dtype
from vsa_backend.ops.registration import define_op, empty_gradients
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
    eight_bit: bool = False,
) -> Tensor:
    """`order` is from `order_of`. Nothing is checked."""
    return _grouped(
        q, k, v, order, text_mask, tiling.text_tokens, tiling.text_first, kept, backend, eight_bit
    )[0]


def grouped_selection(
    q: Tensor, k: Tensor, order: Tensor, tiling: Tiling, kept: int, backend: str
) -> Selection:
    """The tiles that `grouped_attention` keeps, for those who look into a layer."""
    x = _Inputs(q, k, k, order, None, tiling.text_tokens, tiling.text_first, kept, backend, False)
    with without_autocast(q.device):
        return equal_rows(best_indices(_prepare(x).scores, kept, backend))


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    order: Tensor
    text_mask: Tensor | None
    text_tokens: int
    text_first: bool
    kept: int
    backend: str
    eight_bit: bool


class _Outputs(NamedTuple):
    out: Tensor
    lse: Tensor  # in the grouped order, as are the others
    dropped_weight: Tensor  # each query's weight on the pooled keys
    indices: Tensor


class _Prepared(NamedTuple):
    """What both directions make of q, k and v before they attend. All is in the grouped order."""

    k: Tensor
    v: Tensor
    q_mean: Tensor
    k_mean: Tensor
    v_mean: Tensor
    scores: Tensor
    bias: Tensor
    slope: Tensor


def _modules(backend: str) -> tuple[ModuleType, ModuleType]:
    """The backend's `reorder` and `corrections`."""
    if backend == "torch":
        return reorder, corrections
    from vsa_backend.kernels.attention import corrections as correction_kernels
    from vsa_backend.kernels.tiling import reorder as reorder_kernels

    return reorder_kernels, correction_kernels


def _tiling(x: _Inputs) -> Tiling:
    return Tiling((x.q.shape[1] - x.text_tokens,), x.text_tokens, x.text_first)


def _passes(x: _Inputs) -> list[slice]:
    """The heads of each pass."""
    batch, _, heads, _ = x.q.shape
    count = min(max(batch * heads * _tiling(x).tiles // TILES_A_PASS, 1), heads)
    return [slice(number * heads // count, (number + 1) * heads // count) for number in range(count)]


def _only(x: _Inputs, heads: slice) -> _Inputs:
    return x._replace(
        q=x.q[:, :, heads], k=x.k[:, :, heads], v=x.v[:, :, heads], order=x.order[:, heads].contiguous()
    )


def _prepare(x: _Inputs) -> _Prepared:
    tiling, (reorder, corrections) = _tiling(x), _modules(x.backend)
    k, v, means = reorder.keys_in_order(x.q, x.k, x.v, x.order, tiling)
    q_mean, k_mean, v_mean = means.chunk(3)
    scores, bias = corrections.score_and_bias(q_mean, k_mean, k, tiling)
    return _Prepared(k, v, q_mean, k_mean, v_mean, scores, bias, corrections.slope(k, v, k_mean, tiling))


def _problem(x: _Inputs, prepared: _Prepared, indices: Tensor, dropped_weight: Tensor) -> SparseProblem:
    return SparseProblem(
        _tiling(x), equal_rows(indices), x.text_mask, x.q, prepared.k, prepared.v, None, None,
        prepared.k_mean, prepared.v_mean, Corrections(prepared.bias, prepared.slope, dropped_weight), x.eight_bit,
    )  # fmt: skip


def _forward_pass(x: _Inputs, out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    prepared = _prepare(x)
    indices = best_indices(prepared.scores, x.kept, x.backend)
    dropped_weight = torch.empty_like(x.order, dtype=working_dtype(out.dtype))
    _, lse = implementation(x.backend).sparse(_problem(x, prepared, indices, dropped_weight), x.order, out)
    return lse, dropped_weight, indices


def _forward(x: _Inputs) -> _Outputs:
    out = x.q.new_empty(x.q.shape)
    results = [_forward_pass(_only(x, heads), out[:, :, heads]) for heads in _passes(x)]
    if len(results) == 1:
        return _Outputs(out, *results[0])
    return _Outputs(out, *(torch.cat(parts, 1) for parts in zip(*results, strict=True)))


def _backward_pass(grad: Tensor, saved: _Outputs, x: _Inputs, results: list[Tensor]) -> None:
    tiling, (reorder, corrections), prepared = _tiling(x), _modules(x.backend), _prepare(x)
    q, out, grad = reorder.in_order([x.q, saved.out, grad], x.order, tiling)
    problem = _problem(x._replace(q=q), prepared, saved.indices, saved.dropped_weight)
    grads = implementation(x.backend).sparse_backward(grad, out, saved.lse, problem)
    grad_q, grad_k, grad_v, grad_k_mean, grad_v_mean, grad_bias, grad_slope = grads
    q_mean, k, v = prepared.q_mean, prepared.k, prepared.v
    grad_q_mean = corrections.backward(
        grad_bias, grad_slope, prepared.scores, q_mean, k, v, grad_k, grad_v, tiling
    )
    mean_grads = torch.cat([grad_q_mean, grad_k_mean, grad_v_mean])
    reorder.backward([grad_q, grad_k, grad_v], mean_grads, x.order, tiling, results)


def _backward(grad: Tensor, saved: _Outputs, x: _Inputs) -> list[Tensor]:
    results = empty_gradients(*x)
    for heads in _passes(x):
        own = _Outputs(
            saved.out[:, :, heads],
            *(y[:, heads].contiguous() for y in (saved.lse, saved.dropped_weight, saved.indices)),
        )
        _backward_pass(grad[:, :, heads], own, _only(x, heads), [result[:, :, heads] for result in results])
    return results


def _fake(x: _Inputs) -> _Outputs:
    out, lse = empty_outputs(x.q)
    return _Outputs(
        out, lse, torch.empty_like(lse), x.order.new_empty((*lse.shape[:2], _tiling(x).video_tiles, x.kept))
    )


_grouped = define_op("grouped_attention", _Inputs, _Outputs, _forward, _backward, _fake)

"""Sparse and dense attention, forward and backward, from one set of kernels."""

from torch import Tensor

from vsa_backend.kernels.backward_key import key_grads, pooled_key_grads
from vsa_backend.kernels.backward_query import query_grads, saved_of
from vsa_backend.kernels.forward import Extras, Gated, attend
from vsa_backend.kernels.pooled import pooled_keys
from vsa_backend.kernels.schedule import DenseSchedule, SparseSchedule
from vsa_backend.kernels.tensors import boxes, strided
from vsa_backend.problem import SparseProblem


def prepare(problem: SparseProblem) -> tuple[SparseSchedule, Extras]:
    schedule = SparseSchedule(problem.tiling, problem.selection, problem.text_mask)
    gated = pooled = None
    if problem.gate is not None and problem.coarse is not None:
        gated = Gated(strided(problem.gate), strided(problem.coarse))
    if problem.k_mean is not None and problem.v_mean is not None:
        pooled = pooled_keys(schedule, problem.k_mean, problem.v_mean, problem.corrections)
    pooled_boxes = (boxes(pooled.k), boxes(pooled.v)) if pooled else (None, None)
    return schedule, Extras(gated, pooled, *pooled_boxes, problem.tiling.video_tiles, problem.corrections)


def sparse(
    problem: SparseProblem, order: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return attend(problem.q, problem.k, problem.v, *prepare(problem), order, out)


def sparse_backward(grad: Tensor, out: Tensor, lse: Tensor, problem: SparseProblem) -> list[Tensor]:
    schedule, extras = prepare(problem)
    saved = saved_of(problem.q, problem.k, problem.v, grad, lse, has_slope=problem.corrections is not None)
    grad_q, *gated_grads = query_grads(saved, out, schedule, extras)
    pooled_grads = (
        pooled_key_grads(saved, extras.pooled, extras.corrections, schedule) if extras.pooled else []
    )
    grad_k, grad_v = key_grads(saved, schedule)
    if problem.text_mask is not None:
        for unwritten in grad_k, grad_v:
            unwritten[:, problem.tiling.text].masked_fill_(~problem.text_mask[:, :, None, None], 0)
    return [grad_q, grad_k, grad_v, *gated_grads, *pooled_grads]


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return attend(q, k, v, DenseSchedule(causal), Extras())


def dense_backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool = False
) -> list[Tensor]:
    saved, schedule = saved_of(q, k, v, grad, lse), DenseSchedule(causal)
    return [*query_grads(saved, out, schedule, Extras()), *key_grads(saved, schedule)]

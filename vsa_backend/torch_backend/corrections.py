"""The two corrections of the pooled keys in `grouped` mode. All tensors are in the grouped order.

A tile's mean key gets less weight than its tokens would, and its mean value ignores which of them a query prefers.
The *bias* restores the weight, exactly for the query tile's mean query. The *first-order term*, q @ covariance,
moves the value with the query.
"""

import math
from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from vsa_backend.precision import working_dtype
from vsa_backend.problem import Gradients, SparseProblem
from vsa_backend.tiles import TILE_TOKENS, Tiling
from vsa_backend.torch_backend.mean import tile_sizes


def _by_tile(x: Tensor, tiling: Tiling) -> Tensor:
    """The video tokens as [batch, heads, tiles, 64, dim], padded with zeros."""
    x = tiling.video_of(x).transpose(1, 2).to(working_dtype(x.dtype))
    return F.pad(x, (0, 0, 0, -tiling.video_tokens % TILE_TOKENS)).unflatten(2, (-1, TILE_TOKENS))


def _by_token(x: Tensor, tiling: Tiling) -> Tensor:
    """The inverse of `_by_tile`."""
    return x.flatten(2, 3)[:, :, : tiling.video_tokens].transpose(1, 2)


def _centred(x: Tensor, tiling: Tiling) -> Tensor:
    """`_by_tile`, less each tile's mean. The padding is not zero."""
    x = _by_tile(x, tiling)
    return x - x.sum(3, keepdim=True) / tile_sizes(tiling, x.device)[:, None, None]


def _logits(q_mean: Tensor, keys: Tensor, tiling: Tiling) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few query tiles at a time: their scaled mean queries, and the logits [batch, heads, rows, tiles, 64]."""
    dim = q_mean.shape[-1]
    for first in range(0, q_mean.shape[1], dim):  # so the logits take as much memory as the keys
        rows = slice(first, first + dim)
        queries = q_mean[:, rows].transpose(1, 2).to(keys.dtype) * dim**-0.5
        logits = queries @ keys.flatten(2, 3).mT
        logits[..., tiling.video_tokens :] = -math.inf
        yield rows, queries, logits.unflatten(3, (-1, TILE_TOKENS))


def score_and_bias(q_mean: Tensor, k_mean: Tensor, k: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """Both are [batch, heads, query tiles, key tiles], and the bias is padded as a `SparseProblem` takes it.

    The score is the log-sum-exp of the mean query's logits on a tile's keys. The bias is that less their mean.
    """
    keys = _by_tile(k, tiling)
    scores, bias = (keys.new_empty(*keys.shape[:2], q_mean.shape[1], tiling.video_tiles) for _ in range(2))
    for rows, queries, logits in _logits(q_mean, keys, tiling):
        scores[:, :, rows] = logits.logsumexp(4)
        bias[:, :, rows] = scores[:, :, rows] - queries @ k_mean.permute(0, 2, 3, 1).to(keys.dtype)
    return scores, F.pad(bias, (0, -tiling.video_tiles % TILE_TOKENS), value=-math.inf)


def covariance(k: Tensor, v: Tensor, k_mean: Tensor, tiling: Tiling) -> Tensor:
    """[batch, heads, dim, dim]: the covariance of keys and values within tiles, times the softmax scale."""
    keys = _by_tile(k, tiling) - k_mean.transpose(1, 2)[:, :, :, None]
    total = keys.flatten(2, 3).mT @ _by_tile(v, tiling).flatten(2, 3)
    return total.mul_(k.shape[-1] ** -0.5 / tiling.video_tokens).to(k.dtype)


def first_order_term(q: Tensor, problem: SparseProblem) -> tuple[Tensor, Tensor]:
    """For queries [batch, heads, ..., dim]: the term, and the factor that has held it to the limit."""
    assert problem.covariance is not None and problem.term_limit is not None
    term = q.flatten(2, -2) @ problem.covariance.to(q.dtype)
    factor = (problem.term_limit[..., None, None] / (term.norm(dim=3, keepdim=True) + 1e-30)).clamp(max=1)
    return (term * factor).view_as(q), factor.view(*q.shape[:-1], 1)


def add_correction_grads(grads: Gradients, problem: SparseProblem, q_mean: Tensor, scores: Tensor) -> Tensor:
    """Add what the corrections pass on to `grads.k` and `grads.v`, and return the gradient of `q_mean`."""
    assert grads.bias is not None and grads.covariance is not None
    k, v, tiling = problem.k, problem.v, problem.keys
    keys, scale, sizes = _by_tile(k, tiling), k.shape[-1] ** -0.5, tile_sizes(tiling, k.device)
    grad_covariance = grads.covariance[:, :, None] * (scale / tiling.video_tokens)
    grad_keys, grad_q_mean = _centred(v, tiling) @ grad_covariance.mT, q_mean.new_empty(q_mean.shape)
    for rows, queries, logits in _logits(q_mean, keys, tiling):
        softmax, uniform = (logits - scores[:, :, rows, :, None]).exp(), 1 / sizes[:, None].to(logits.dtype)
        grad_logits = ((softmax - uniform) * grads.bias[:, :, rows, :, None]).flatten(3)
        grad_q_mean[:, rows] = (grad_logits @ keys.flatten(2, 3) * scale).transpose(1, 2)
        grad_keys += (grad_logits.mT @ queries).view_as(grad_keys)
    grads.k[:, tiling.video] += _by_token(grad_keys, tiling)
    grads.v[:, tiling.video] += _by_token(_centred(k, tiling) @ grad_covariance, tiling)
    return grad_q_mean

"""Block-sparse attention in plain PyTorch. A few query tiles at a time gather their keys, so memory stays linear."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from vsa_backend.ops.backend import working_dtype
from vsa_backend.ops.mean import spread, tile_sizes, tile_sums
from vsa_backend.ops.quantise import rounded_inputs, sample_mean, weight_rounding
from vsa_backend.ops.reorder import in_order, write_back
from vsa_backend.ops.table import covered_tokens, tile_table
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import equal_rows, kept_or
from vsa_backend.tiles import TILE_TOKENS, Tiling

# Elements in one chunk's gathered keys: what fits a CPU's cache, and what keeps a GPU busy.
CPU_CHUNK, GPU_CHUNK = 2**20, 2**24


@dataclass(frozen=True)
class Rows:
    """Some tokens of each head, as a tensor [batch, heads, query tiles, rows] with -1 for padding."""

    tokens: Tensor

    def _index(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, heads = (torch.arange(size, device=x.device) for size in (x.shape[0], x.shape[2]))
        return batch[:, None, None, None], self.tokens.clamp(min=0), heads[:, None, None]

    def read(self, x: Tensor) -> Tensor:
        return x[self._index(x)].to(working_dtype(x.dtype)).masked_fill_(self.tokens[..., None] < 0, 0)

    def add_to(self, total: Tensor, rows: Tensor) -> None:
        """Rows of padding must be zero. Each device gets the call whose sums have a fixed order there."""
        batch, tokens, heads = self._index(total)
        flat = ((batch * total.shape[1] + tokens) * total.shape[2] + heads).flatten()
        total, rows = total.flatten(0, 2), rows.flatten(0, 3).to(total.dtype)
        if total.is_cuda:
            total.index_put_((flat,), rows, accumulate=True)
        else:
            total.index_add_(0, flat, rows)


@dataclass(frozen=True)
class Chunk:
    tiles: slice
    queries: Rows
    keys: Rows
    q: Tensor  # [batch, heads, query tiles, 64, dim]
    k: Tensor  # [batch, heads, query tiles, keys, dim]: the gathered keys, then any pooled ones
    v: Tensor
    weights: Tensor  # [batch, heads, query tiles, 64, keys]
    lse: Tensor

    @property
    def pooled(self) -> slice:
        """Where the pooled keys lie among the keys."""
        return slice(self.keys.tokens.shape[-1], None)

    def dropped_weight(self) -> Tensor:
        """Each query's weight on the pooled keys."""
        return self.weights[..., self.pooled].sum(-1, keepdim=True)


def _kept_by_chunk(problem: SparseProblem) -> Iterator[tuple[slice, Tensor]]:
    """Runs of query tiles with the tiles that they keep. Text is kept by all, and keeps all."""
    tiling, (batch, _, heads, dim) = problem.tiling, problem.q.shape
    every = torch.arange(tiling.tiles, dtype=torch.int32, device=problem.q.device)
    text = every[tiling.video_tiles :].expand(batch, heads, tiling.video_tiles, -1)
    video_rows = torch.cat([kept_or(problem.selection, -1), text], -1)
    text_rows = every.expand(batch, heads, tiling.text_tiles, -1)
    for first, rows in (0, video_rows), (tiling.video_tiles, text_rows):
        per_tile = batch * heads * rows.shape[-1] * TILE_TOKENS * dim
        step = max(1, (CPU_CHUNK if every.is_cpu else GPU_CHUNK) // per_tile)
        for start in range(0, rows.shape[2], step):
            kept = rows[:, :, start : start + step]
            yield slice(first + start, first + start + kept.shape[2]), kept


def _with_pooled(gathered: Tensor, means: Tensor) -> Tensor:
    return torch.cat(
        [gathered, means.transpose(1, 2)[:, :, None].expand(-1, -1, gathered.shape[2], -1, -1)], 3
    )


def _chunks(problem: SparseProblem) -> Iterator[Chunk]:
    tiling, corrections, device = problem.tiling, problem.corrections, problem.q.device
    query_table, key_table = tile_table(tiling, device), tile_table(tiling, device, problem.text_mask)
    log_sizes = tile_sizes(tiling, device).to(working_dtype(problem.q.dtype)).log()
    for tiles, kept in _kept_by_chunk(problem):
        queries, keys = Rows(query_table[:, None, tiles]), Rows(covered_tokens(kept, key_table))
        q, k, v = queries.read(problem.q), keys.read(problem.k), keys.read(problem.v)
        bias = torch.where(keys.tokens < 0, -math.inf, 0.0)
        if problem.k_mean is not None and problem.v_mean is not None:
            k, v = _with_pooled(k, problem.k_mean), _with_pooled(v, problem.v_mean)
            is_kept = equal_rows(kept, tiling.video_tiles).to_mask()
            pooled_bias = (
                corrections.bias[:, :, tiles]
                if corrections and tiles.start < tiling.video_tiles
                else log_sizes
            )
            bias = torch.cat([bias, torch.where(is_kept, -math.inf, pooled_bias)], -1)
        logits = (q @ k.mT).mul_(q.shape[-1] ** -0.5).add_(bias[..., None, :])
        lse = logits.logsumexp(-1, keepdim=True)
        # An infinite denominator zeroes the weights of padding, and of queries that attend to nothing.
        lse.masked_fill_(lse.isneginf() | (queries.tokens[..., None] < 0), math.inf)
        yield Chunk(tiles, queries, keys, q, k, v, logits.sub_(lse).exp_(), lse)


def sparse(
    problem: SparseProblem, order: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 log of each query's softmax denominator as [batch, heads, tokens].

    With an `order`, all but q and the output are in that order, and the output is written to `out`.
    """
    if order is not None and out is not None:
        (q,) = in_order([problem.q], order, problem.tiling)
        result, lse = sparse(problem._replace(q=q))
        return write_back(result, order, out), lse
    q, corrections = problem.q, problem.corrections
    if problem.eight_bit:
        problem = rounded_inputs(problem)
        v_centre = sample_mean(problem.v, problem.tiling)[:, :, None, None]
    out = q.new_zeros(q.shape, dtype=working_dtype(q.dtype))
    lse = out.new_zeros((*q.shape[:3], 1))
    dropped_weight = torch.zeros_like(lse)
    for chunk in _chunks(problem):
        rows = chunk.weights @ chunk.v
        if problem.eight_bit:
            rows += weight_rounding(chunk.weights) @ (chunk.v - v_centre)
        if corrections:
            rows += chunk.dropped_weight() * (chunk.q @ corrections.slope[:, :, None].to(out.dtype))
            chunk.queries.add_to(dropped_weight, chunk.dropped_weight())
        chunk.queries.add_to(out, rows)
        chunk.queries.add_to(lse, chunk.lse.masked_fill(chunk.queries.tokens[..., None] < 0, 0) / math.log(2))
    if corrections:
        corrections.dropped_weight.copy_(dropped_weight[..., 0].mT)
    if problem.gate is not None and problem.coarse is not None:
        out.addcmul_(problem.gate, spread(problem.coarse, problem.tiling))
    return out.to(q.dtype), lse[..., 0].mT.contiguous()


def dense_in_eight_bits(q: Tensor, k: Tensor, v: Tensor, text_mask: Tensor | None, tiling: Tiling) -> Tensor:
    every = torch.arange(tiling.video_tiles, dtype=torch.int32, device=q.device)
    selection = equal_rows(every.expand(len(q), q.shape[2], tiling.video_tiles, -1))
    return sparse(
        SparseProblem(tiling, selection, text_mask, q, k, v, None, None, None, None, eight_bit=True)
    )[0]


def sparse_backward(grad: Tensor, out: Tensor, lse: Tensor, problem: SparseProblem) -> list[Tensor]:
    """Takes the kernels' arguments, but needs neither `out` nor `lse`: a chunk holds whole softmax rows."""
    tiling, corrections, dtype = problem.tiling, problem.corrections, working_dtype(grad.dtype)
    correction_grads = [x.new_zeros(x.shape, dtype=dtype) for x in (corrections or ())[:2]]
    grad_q, *token_grads = (grad.new_zeros(grad.shape, dtype=dtype) for _ in "qkv")
    mean_grads = [
        x.new_zeros(x.shape, dtype=dtype) for x in (problem.k_mean, problem.v_mean) if x is not None
    ]
    for chunk in _chunks(problem):
        grad_out = chunk.queries.read(grad)
        grad_weights = grad_out @ chunk.v.mT
        if corrections:
            grad_bias, grad_slope = correction_grads
            through_slope = grad_out @ corrections.slope[:, :, None].to(dtype).mT
            grad_weights[..., chunk.pooled] += (through_slope * chunk.q).sum(-1, keepdim=True)
            chunk.queries.add_to(grad_q, chunk.dropped_weight() * through_slope)
            grad_slope += (chunk.dropped_weight() * chunk.q).flatten(2, 3).mT @ grad_out.flatten(2, 3)
        delta = (chunk.weights * grad_weights).sum(-1, keepdim=True)
        grad_logits = grad_weights.sub_(delta).mul_(chunk.weights)
        if corrections and chunk.tiles.start < tiling.video_tiles:
            grad_bias[:, :, chunk.tiles] = grad_logits[..., chunk.pooled].sum(3)
        grad_logits *= grad.shape[-1] ** -0.5
        chunk.queries.add_to(grad_q, grad_logits @ chunk.k)
        for which, rows in enumerate((grad_logits.mT @ chunk.q, chunk.weights.mT @ grad_out)):
            chunk.keys.add_to(token_grads[which], rows[..., : chunk.pooled.start, :])
            if mean_grads:
                mean_grads[which] += rows[..., chunk.pooled, :].sum(2).transpose(1, 2)

    gated_grads = []
    if problem.gate is not None and problem.coarse is not None:
        gated = grad[:, tiling.video].to(dtype) * problem.gate[:, tiling.video]
        gated_grads = [grad * spread(problem.coarse, tiling), tile_sums(gated, tiling)]
    grads = [x.to(grad.dtype).contiguous() for x in (grad_q, *token_grads, *gated_grads, *mean_grads)]
    return grads + correction_grads

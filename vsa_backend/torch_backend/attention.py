"""Block-sparse attention. A few query tiles at a time gather their keys, so memory stays linear."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.precision import WIDEST_SPAN, working_dtype
from vsa_backend.problem import Attended, Gradients, SparseProblem
from vsa_backend.selection import equal_rows, kept_or
from vsa_backend.tiles import TILE_TOKENS, Tiling
from vsa_backend.torch_backend.corrections import first_order_term
from vsa_backend.torch_backend.mean import spread, tile_sizes, tile_sums
from vsa_backend.torch_backend.quantise import direct_rounding, rounded_inputs, sample_mean, weight_rounding
from vsa_backend.torch_backend.reorder import in_order, write_back
from vsa_backend.torch_backend.table import covered_tokens, tile_table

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
    queries, keys, (batch, _, heads, dim) = problem.queries, problem.keys, problem.q.shape
    every = torch.arange(keys.tiles, dtype=torch.int32, device=problem.q.device)
    text = every[keys.video_tiles :].expand(batch, heads, queries.video_tiles, -1)
    video_rows = torch.cat([kept_or(problem.selection, -1), text], -1)
    text_rows = every.expand(batch, heads, queries.text_tiles, -1)
    for first, rows in (0, video_rows), (queries.video_tiles, text_rows):
        per_tile = batch * heads * rows.shape[-1] * TILE_TOKENS * dim
        step = max(1, (CPU_CHUNK if every.is_cpu else GPU_CHUNK) // per_tile)
        for start in range(0, rows.shape[2], step):
            kept = rows[:, :, start : start + step]
            yield slice(first + start, first + start + kept.shape[2]), kept


def _with_pooled(gathered: Tensor, means: Tensor) -> Tensor:
    return torch.cat(
        [gathered, means.transpose(1, 2)[:, :, None].expand(-1, -1, gathered.shape[2], -1, -1)], 3
    )


def _pooled_bias(problem: SparseProblem, tiles: slice, kept: Tensor) -> Tensor:
    """What is added to the pooled keys' logits. It hides those of the `kept` tiles."""
    keys = problem.keys
    if problem.bias is not None and tiles.start < problem.queries.video_tiles:
        return problem.bias[:, :, tiles, : keys.video_tiles]
    log_sizes = tile_sizes(keys, kept.device).to(working_dtype(problem.q.dtype)).log()
    return torch.where(equal_rows(kept, keys.video_tiles).to_mask(), -math.inf, log_sizes)


def _chunks(problem: SparseProblem) -> Iterator[Chunk]:
    query_table = tile_table(problem.queries, problem.q.device)
    key_table = tile_table(problem.keys, problem.q.device, problem.text_mask)
    for tiles, kept in _kept_by_chunk(problem):
        tokens = covered_tokens(kept, key_table)
        if problem.bias is not None:  # most rows are far shorter than the widest that they may be
            tokens = tokens[..., : int((tokens >= 0).sum(3).max())]
        queries, keys = Rows(query_table[:, None, tiles]), Rows(tokens)
        q, k, v = queries.read(problem.q), keys.read(problem.k), keys.read(problem.v)
        bias = torch.where(keys.tokens < 0, -math.inf, 0.0)
        if problem.k_mean is not None and problem.v_mean is not None:
            k, v = _with_pooled(k, problem.k_mean), _with_pooled(v, problem.v_mean)
            bias = torch.cat([bias, _pooled_bias(problem, tiles, kept)], -1)
        logits = (q @ k.mT).mul_(q.shape[-1] ** -0.5).add_(bias[..., None, :])
        lse = logits.logsumexp(-1, keepdim=True)
        # An infinite denominator zeroes the weights of padding, and of queries that attend to nothing.
        lse.masked_fill_(lse.isneginf() | (queries.tokens[..., None] < 0), math.inf)
        yield Chunk(tiles, queries, keys, q, k, v, logits.sub_(lse).exp_(), lse)


def _takes_direct_softmax(problem: SparseProblem, chunk: Chunk) -> Tensor:
    """[batch, heads, query tiles, 1, 1]: whether the logits on a tile's own keys lie close enough together."""
    table = tile_table(problem.keys, chunk.q.device, problem.text_mask)
    tiles = torch.arange(chunk.tiles.start, chunk.tiles.stop, device=table.device)
    own = table[:, None, tiles.clamp(max=problem.keys.tiles - 1)]
    keys = Rows(torch.where(own < 0, own[..., :1], own)).read(problem.k)
    least, largest = (chunk.q @ keys.mT).aminmax(dim=-1, keepdim=True)
    return (largest - least).mean(-2, keepdim=True) * keys.shape[-1] ** -0.5 < WIDEST_SPAN * math.log(2)


def sparse(problem: SparseProblem, out: Tensor | None = None, is_dense: bool = False) -> Attended:
    """Writes to `out`, if that is given. INT8 rounds as it does on Hopper, where dense attention is never direct."""
    out = problem.q.new_empty(problem.q.shape) if out is None else out
    if (order := problem.order) is not None:
        (q,) = in_order([problem.q], order, problem.queries)
        attended = sparse(problem._replace(q=q, order=None))
        return attended._replace(out=write_back(attended.out, order, out))
    if problem.int8:
        problem = rounded_inputs(problem)
        v_centre = sample_mean(problem.v, problem.keys)[:, :, None, None]
    total = out.new_zeros(out.shape, dtype=working_dtype(out.dtype))
    lse, term_weight = total.new_zeros((2, *out.shape[:3], 1))
    for chunk in _chunks(problem):
        rows = chunk.weights @ chunk.v
        if problem.int8:
            rounding = weight_rounding(chunk.weights)
            if problem.tries_direct_int8 and not is_dense:
                is_direct = _takes_direct_softmax(problem, chunk)
                rounding = torch.where(is_direct, direct_rounding(chunk.weights), rounding)
            rows += rounding @ (chunk.v - v_centre)
        if problem.covariance is not None:
            term, factor = first_order_term(chunk.q, problem)
            rows += chunk.dropped_weight() * term
            chunk.queries.add_to(term_weight, chunk.dropped_weight() * factor)
        chunk.queries.add_to(total, rows)
        chunk.queries.add_to(lse, chunk.lse.masked_fill(chunk.queries.tokens[..., None] < 0, 0) / math.log(2))
    if problem.gate is not None and problem.coarse is not None:
        total.addcmul_(problem.gate, spread(problem.coarse, problem.queries))
    lse, term_weight = (x[..., 0].mT.clone(memory_format=torch.contiguous_format) for x in (lse, term_weight))
    return Attended(out.copy_(total), lse, None if problem.covariance is None else term_weight)


def sparse_backward(
    grad: Tensor, attended: Attended, problem: SparseProblem, grad_lse: Tensor | None = None
) -> Gradients:
    """Takes the kernels' arguments, but needs nothing of `attended`: a chunk holds whole softmax rows."""
    queries, dtype = problem.queries, working_dtype(grad.dtype)
    given = {name: getattr(problem, name) for name in ("q", "k", "v", "k_mean", "v_mean", "covariance")}
    sums = {name: x.new_zeros(x.shape, dtype=dtype) for name, x in given.items() if x is not None}
    if problem.bias is not None:
        sums["bias"] = problem.bias.new_zeros((*problem.bias.shape[:3], problem.keys.video_tiles))
    for chunk in _chunks(problem):
        grad_out = chunk.queries.read(grad)
        grad_weights = grad_out @ chunk.v.mT
        if problem.covariance is not None:
            term, factor = first_order_term(chunk.q, problem)
            term_weight = chunk.dropped_weight() * factor
            through_term = grad_out @ problem.covariance[:, :, None].to(dtype).mT
            grad_weights[..., chunk.pooled] += (grad_out * term).sum(-1, keepdim=True)
            chunk.queries.add_to(sums["q"], term_weight * through_term)
            sums["covariance"] += (term_weight * chunk.q).flatten(2, 3).mT @ grad_out.flatten(2, 3)
        delta = (chunk.weights * grad_weights).sum(-1, keepdim=True)
        if grad_lse is not None:
            delta -= chunk.queries.read(grad_lse.mT[..., None]) / math.log(2)
        grad_logits = grad_weights.sub_(delta).mul_(chunk.weights)
        if problem.bias is not None and chunk.tiles.start < queries.video_tiles:
            sums["bias"][:, :, chunk.tiles] = grad_logits[..., chunk.pooled].sum(3)
        grad_logits *= grad.shape[-1] ** -0.5
        chunk.queries.add_to(sums["q"], grad_logits @ chunk.k)
        for name, rows in ("k", grad_logits.mT @ chunk.q), ("v", chunk.weights.mT @ grad_out):
            chunk.keys.add_to(sums[name], rows[..., : chunk.pooled.start, :])
            if problem.k_mean is not None:
                sums[f"{name}_mean"] += rows[..., chunk.pooled, :].sum(2).transpose(1, 2)

    if problem.gate is not None and problem.coarse is not None:
        sums["gate"] = grad * spread(problem.coarse, queries)
        sums["coarse"] = tile_sums(queries.video_of(grad).to(dtype) * queries.video_of(problem.gate), queries)
    wide = {name: sums.pop(name) for name in ("bias", "covariance") if name in sums}
    return Gradients(**{name: x.to(grad.dtype).contiguous() for name, x in sums.items()}, **wide)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
    """PyTorch's attention in our layout, tokens before heads."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2)


def _all_kept(
    q: Tensor, k: Tensor, v: Tensor, text_tokens: int = 0, text_first: bool = False
) -> SparseProblem:
    queries, keys = (Tiling((x.shape[1] - text_tokens,), text_tokens, text_first) for x in (q, k))
    every = torch.arange(keys.video_tiles, dtype=torch.int32, device=q.device)
    selection = equal_rows(every.expand(len(q), q.shape[2], queries.video_tiles, -1), keys.video_tiles)
    return SparseProblem(q=q, k=k, v=v, queries=queries, keys=keys, selection=selection)


def dense(q: Tensor, k: Tensor, v: Tensor) -> Attended:
    """The backward needs no `lse`, so it is empty."""
    return Attended(sdpa(q, k, v), q.new_empty(0))


def dense_backward(grad: Tensor, attended: Attended, q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    return sparse_backward(grad, attended, _all_kept(q, k, v))


def dense_int8(
    q: Tensor, k: Tensor, v: Tensor, text_mask: Tensor | None, text_tokens: int, text_first: bool
) -> Tensor:
    problem = _all_kept(q, k, v, text_tokens, text_first)._replace(text_mask=text_mask, int8=True)
    return sparse(problem, is_dense=True).out

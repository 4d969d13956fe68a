"""What every mode does, on either backend: tile, summarise, select, attend.

The four stages run as one custom op, since on a short video the host takes longer to launch them than the GPU to run
them, and each op adds to that. The backward makes the first two again: their results are cheap and large.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.backend import implementation, without_autocast
from vsa_backend.ops.registration import define_op
from vsa_backend.ops.scores import best_cubes
from vsa_backend.ops.tolerance import lengths_within, rank_outliers_first
from vsa_backend.precision import working_dtype
from vsa_backend.problem import Attended, Gradients, SparseProblem
from vsa_backend.ranking import Spreads, longest_row
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Tiling, ceil_div


class Inputs(NamedTuple):
    """One call of attention. It is also the schema of the op, so it is flat, with the tensors first."""

    q: Tensor  # [batch, tokens, heads, dim], as are k, v and the gate. With no grid, k and v may have other tokens
    k: Tensor
    v: Tensor
    gate: Tensor | None = None
    text_mask: Tensor | None = None
    order: Tensor | None = None  # in `grouped` mode, from `order_of`
    key_order: Tensor | None = None  # where the keys are not as many as the queries, and cannot share theirs

    # A caller may bring a `Selection`, the coarse term or the pooled keys. The stages then do not make them.
    indices: Tensor | None = None
    counts: Tensor | None = None
    coarse: Tensor | None = None
    k_mean: Tensor | None = None
    v_mean: Tensor | None = None

    grid: Sequence[int] = ()  # of the video. With none, its tokens are a flat sequence
    text_tokens: int = 0
    text_first: bool = False
    mode: str = "vsa"
    top_k: int = 0  # key tiles that a query tile keeps; in `grouped` mode, on average
    tolerance: int = 0  # in place of `top_k`. In millionths, as compiled code takes no changing float
    int8: bool = False
    returns_lse: bool = False
    backend: str = "auto"

    @property
    def queries(self) -> Tiling:
        return self._tiling(self.q)

    @property
    def keys(self) -> Tiling:
        return self._tiling(self.k)

    @property
    def order_of_keys(self) -> Tensor | None:
        return self.order if self.key_order is None else self.key_order

    def _tiling(self, x: Tensor) -> Tiling:
        return Tiling(tuple(self.grid) or (x.shape[1] - self.text_tokens,), self.text_tokens, self.text_first)


class _Tiles(NamedTuple):
    queries: Tiling
    keys: Tiling
    k: Tensor
    v: Tensor
    means: Sequence[Tensor]  # of q, k and v, or of as many of them as a later stage reads
    rounded: Sequence[Tensor] = ()  # cubes' means in q's dtype, for the coarse term or the pooled keys
    spreads: Spreads | None = None


class _Summary(NamedTuple):
    """What a mode puts in the place of the dropped tiles. `SparseProblem` describes the fields."""

    coarse: Tensor | None = None
    k_mean: Tensor | None = None
    v_mean: Tensor | None = None
    bias: Tensor | None = None
    covariance: Tensor | None = None
    term_limit: Tensor | None = None
    coarse_lse: Tensor | None = None  # for the backward
    scores: Tensor | None = None  # in `grouped` mode they come with the bias


def _makes_coarse(x: Inputs) -> bool:
    return x.gate is not None and x.coarse is None


def _tile(x: Inputs) -> _Tiles:
    """Cubes are read where they lie. `grouped` copies k and v into their order, so that a key tile is one load."""
    stages, queries, keys = implementation(x.backend), x.queries, x.keys
    if x.order is not None:
        q_means, q_spreads, _ = stages.tile_in_order(
            [x.q], x.order, queries, keys.video_of(x.k), are_queries=True
        )
        means, spreads, (k, v) = stages.tile_in_order(
            [x.k, x.v], x.order_of_keys, keys, queries.video_of(x.q), are_queries=False
        )
        return _Tiles(queries, keys, k, v, [*q_means, *means], spreads=Spreads(*q_spreads, *spreads))
    if x.mode == "pooled" or _makes_coarse(x):
        joined = stages.block_means([x.q, x.k, x.v], keys)
        return _Tiles(queries, keys, x.k, x.v, joined.chunk(3), joined.to(x.q.dtype).chunk(3))
    means = stages.block_means([x.q, x.k], keys).chunk(2) if x.indices is None else ()
    return _Tiles(queries, keys, x.k, x.v, means)


def _summarise(x: Inputs, tiles: _Tiles) -> _Summary:
    stages = implementation(x.backend)
    if tiles.spreads is not None:
        q_mean, k_mean, v_mean = tiles.means
        scores, bias = stages.score_and_bias(q_mean, k_mean, tiles.k, tiles.keys)
        covariance = stages.covariance(tiles.k, tiles.v, k_mean, tiles.keys)
        # Reweighting a tile's tokens moves its value about as far as its values lie from their mean.
        limit = tiles.spreads.v.norm(dim=2).mul_(tiles.keys.video_tiles**-0.5)
        return _Summary(
            k_mean=k_mean, v_mean=v_mean, bias=bias, covariance=covariance, term_limit=limit, scores=scores
        )
    if x.mode == "pooled":
        return _Summary(k_mean=tiles.rounded[1], v_mean=tiles.rounded[2])
    if _makes_coarse(x):
        coarse = stages.dense(*tiles.rounded)
        return _Summary(coarse=coarse.out, coarse_lse=coarse.lse)
    return _Summary(coarse=x.coarse, k_mean=x.k_mean, v_mean=x.v_mean)


def _select(x: Inputs, tiles: _Tiles, summary: _Summary, earlier: Tensor | None = None) -> SparseProblem:
    """Returns all that attending needs, with the kept tiles now hidden in the summary's bias.

    The backward passes the forward's `selected` as `earlier`, so that it keeps the same tiles.
    """
    stages, key_tiles = implementation(x.backend), tiles.keys.video_tiles
    problem = SparseProblem(
        q=x.q, k=tiles.k, v=tiles.v, queries=tiles.queries, keys=tiles.keys, text_mask=x.text_mask, order=x.order,
        int8=x.int8, returns_lse=x.returns_lse, gate=x.gate, coarse=summary.coarse, k_mean=summary.k_mean,
        v_mean=summary.v_mean, bias=summary.bias, covariance=summary.covariance, term_limit=summary.term_limit,
    )  # fmt: skip
    if x.indices is not None and x.counts is not None:
        given = Selection(x.indices, x.counts, key_tiles)
        if summary.bias is not None:
            summary.bias[..., :key_tiles].masked_fill_(given.to_mask(), -torch.inf)
        return problem._replace(selection=given)
    if tiles.spreads is None:
        if earlier is None:
            q_mean, k_mean = tiles.means[:2]
            earlier = best_cubes(q_mean, k_mean, tiles.keys.grid, x.top_k, x.mode == "pooled", x.backend)
        return problem._replace(selection=equal_rows(earlier))

    ranks, lengths = stages.rank_pairs(summary.scores, tiles.spreads), earlier
    if x.tolerance:
        if x.key_order is None:
            # The sampled error can miss a lone query that attends mostly to itself, whose key is in the diagonal tile.
            # Ranks are log2 of a share of the row, so 0 puts that tile at or near the top.
            ranks.pairs.diagonal(dim1=2, dim2=3).clamp_(min=0)
        outlier_tiles = rank_outliers_first(ranks.pairs, problem)
        if lengths is None:
            lengths = lengths_within(
                x.tolerance / 1e6, problem, ranks, tiles.spreads, outlier_tiles, x.backend
            )
    elif lengths is None:
        top_k = ranks.histogram.new_full((*ranks.pairs.shape[:2], 1), x.top_k)
        lengths = stages.row_lengths(ranks, top_k)[:, :, 0]
    width = key_tiles if x.tolerance else longest_row(x.top_k, key_tiles)
    return problem._replace(selection=stages.keep_best(ranks.pairs, lengths, width, hide_in=summary.bias))


def _problem(x: Inputs) -> SparseProblem:
    """What only selecting needs is freed on return."""
    tiles = _tile(x)
    return _select(x, tiles, _summarise(x, tiles))


class _Outputs(NamedTuple):
    """`Attended`, and enough to make the selection again. What a call does not make is empty."""

    out: Tensor
    lse: Tensor
    term_weight: Tensor
    selected: Tensor  # the selection's indices or, in `grouped` mode, its counts


def _forward_pass(x: Inputs, out: Tensor | None) -> _Outputs:
    problem = _problem(x)
    out, lse, term_weight = implementation(x.backend).sparse(problem, out)
    if x.mode == "grouped":
        counts = problem.selection.counts if x.counts is None else x.counts.clone()
        return _Outputs(out, lse, term_weight, counts)
    indices = problem.selection.indices if x.indices is None else x.indices.new_empty(0)
    return _Outputs(out, lse, lse.new_empty(0), indices)


def _backward_on_cubes(grad: Tensor, grad_lse: Tensor | None, saved: _Outputs, x: Inputs) -> Gradients:
    stages, tiles = implementation(x.backend), _tile(x)
    summary = _summarise(x, tiles)
    problem = _select(x, tiles, summary, saved.selected)
    grads = stages.sparse_backward(grad, Attended(saved.out, saved.lse), problem, grad_lse)
    if x.mode == "pooled":
        stages.add_mean_grads([grads.k, grads.v], torch.cat([grads.k_mean, grads.v_mean]), tiles.keys)
    elif summary.coarse is not None and summary.coarse_lse is not None:
        coarse = Attended(summary.coarse, summary.coarse_lse)
        mean_grads = stages.dense_backward(grads.coarse, coarse, *tiles.rounded)
        joined = torch.cat([mean_grads.q, mean_grads.k, mean_grads.v])
        stages.add_mean_grads([grads.q, grads.k, grads.v], joined, tiles.keys)
    return grads


def _backward_in_order(grad: Tensor, saved: _Outputs, x: Inputs, into: Gradients) -> None:
    """`grouped` mode's backward takes every tensor in its order."""
    stages, tiles = implementation(x.backend), _tile(x)
    summary = _summarise(x, tiles)
    q, out, grad = stages.in_order([x.q, saved.out, grad], x.order, tiles.queries)
    problem = _select(x, tiles, summary, saved.selected)._replace(q=q, order=None)
    grads = stages.sparse_backward(grad, Attended(out, saved.lse, saved.term_weight), problem)
    grad_q_mean = stages.add_correction_grads(grads, problem, tiles.means[0], summary.scores)
    stages.grads_from_order([grads.q], grad_q_mean, x.order, tiles.queries, [into.q])
    joined = torch.cat([grads.k_mean, grads.v_mean])
    stages.grads_from_order([grads.k, grads.v], joined, x.order_of_keys, tiles.keys, [into.k, into.v])


# `grouped` takes a few heads at a time, which bounds its copies. A pass has one head, or at most this many key tiles.
TILES_A_PASS = 10_000


def _passes(x: Inputs) -> list[slice]:
    """The heads of each pass."""
    batch, _, heads, _ = x.q.shape
    count = ceil_div(heads, max(TILES_A_PASS // (batch * x.keys.tiles), 1))
    return [slice(number * heads // count, (number + 1) * heads // count) for number in range(count)]


def _only(x: Inputs, heads: slice) -> Inputs:
    by_head = {name: getattr(x, name) for name in ("order", "key_order", "indices", "counts")}
    own = {name: y[:, heads].contiguous() for name, y in by_head.items() if y is not None}
    return x._replace(q=x.q[:, :, heads], k=x.k[:, :, heads], v=x.v[:, :, heads], **own)


def _forward(x: Inputs) -> _Outputs:
    if x.mode != "grouped" or len(passes := _passes(x)) == 1:
        return _forward_pass(x, None)
    out = x.q.new_empty(x.q.shape)
    by_head = [_forward_pass(_only(x, heads), out[:, :, heads])[1:] for heads in passes]
    return _Outputs(out, *(torch.cat(parts, 1) for parts in zip(*by_head, strict=True)))


def _backward(grad: Tensor, grad_lse: Tensor | None, saved: _Outputs, x: Inputs) -> Gradients:
    if x.mode != "grouped":
        return _backward_on_cubes(grad, grad_lse, saved, x)
    grads = [y.new_empty(y.shape) for y in (x.q, x.k, x.v)]
    for heads in _passes(x):
        own = _Outputs(saved.out[:, :, heads], *(y[:, heads].contiguous() for y in saved[1:]))
        into = Gradients(*(y[:, :, heads] for y in grads))
        _backward_in_order(grad[:, :, heads], own, _only(x, heads), into)
    return Gradients(*grads)


def empty_lse(q: Tensor) -> Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty((batch, heads, tokens), dtype=working_dtype(q.dtype))


def _fake(x: Inputs) -> _Outputs:
    out, lse = x.q.new_empty(x.q.shape), empty_lse(x.q)
    rows = *lse.shape[:2], x.queries.video_tiles
    if x.mode == "grouped":
        return _Outputs(out, lse, torch.empty_like(lse), lse.new_empty(rows, dtype=torch.int32))
    indices = lse.new_empty((*rows, x.top_k) if x.indices is None else 0, dtype=torch.int32)
    return _Outputs(out, lse, lse.new_empty(0), indices)


# One op under three names, by which profiles and checkpointing policies tell its uses apart.
_on_cubes, _grouped, _given_selection = (
    define_op(name, Inputs, _Outputs, _forward, _backward, _fake)
    for name in ("attention", "grouped_attention", "block_sparse_attention")
)


def run_stages(x: Inputs) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, its `lse` and, where they may differ, the rows' lengths. The backend must have been chosen."""
    if x.mode == "grouped":
        out, lse, _, lengths = _grouped(*x)
        return out, lse, lengths
    out, lse, *_ = (_on_cubes if x.indices is None else _given_selection)(*x)
    return out, lse, x.counts


def rehearse_stages(x: Inputs) -> None:
    """Go through the stages on meta tensors, for which the custom op would give only the shapes."""
    _forward(x)


@torch.no_grad()
def selection_of(x: Inputs) -> Selection:
    """The tiles that `run_stages` keeps, for those who look into a layer."""
    with without_autocast(x.q.device):
        return _problem(x).selection

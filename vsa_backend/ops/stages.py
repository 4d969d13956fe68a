"""The stages of `vsa` and `pooled` mode, composed once. They run as separate ops, or fused into one.

On a short video the host takes longer to launch the stages than the GPU to run them, and each op adds to that. Fused,
they also read the tokens once for all the means, and add the means' gradients in place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.attention import empty_outputs, flash_attention, sparse_attention
from vsa_backend.ops.mean import block_mean, spread
from vsa_backend.ops.registration import define_op
from vsa_backend.ops.scores import best_tiles, select_tiles
from vsa_backend.problem import SparseProblem
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Shape, Tiling

Selector = Callable[[Tensor, Tensor, Shape, int, bool, str], Selection]  # as `select_tiles`


class StageInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor | None
    text_mask: Tensor | None
    grid: Sequence[int]
    text_tokens: int
    text_first: bool
    kept: int
    pooled: bool
    eight_bit: bool


def compose(stages: "SeparateOps | _Kernels", x: StageInputs) -> Tensor:
    """Tile means, then the selection and the coarse term, then attention over the kept tiles."""
    tiling = _tiling(x)
    means = stages.block_means(_averaged(x), tiling)
    selection, coarse = stages.select(means, x)
    return stages.sparse_attention(_problem(x, tiling, means, selection, coarse))


def run_fused(x: StageInputs) -> Tensor:
    """`compose` as one op, on the kernels and with the selection by tile means."""
    return _fused_op(*x)[0]


def _tiling(x: StageInputs) -> Tiling:
    return Tiling(tuple(x.grid), x.text_tokens, x.text_first)


def _averaged(x: StageInputs) -> list[Tensor]:
    return [x.q, x.k, x.v] if x.pooled or x.gate is not None else [x.q, x.k]


def _problem(
    x: StageInputs, tiling: Tiling, means: Sequence[Tensor], selection: Selection, coarse: Tensor | None
) -> SparseProblem:
    k_mean, v_mean = (mean.to(x.q.dtype) for mean in means[1:]) if x.pooled else (None, None)
    return SparseProblem(
        tiling, selection, x.text_mask, x.q, x.k, x.v, x.gate, coarse, k_mean, v_mean, eight_bit=x.eight_bit
    )


def _added_to_text(x: Tensor, rows: Tensor, tiling: Tiling) -> Tensor:
    return x.slice_scatter(x[:, tiling.text] + rows, 1, tiling.text.start, tiling.text.stop)


class SeparateOps:
    """An op for each stage, on either backend and with any selector. Autograd joins their backwards.

    `segments` are the lengths of the parts of the text, if its runs of 64 are to join the coarse term.
    """

    def __init__(self, backend: str, selector: Selector | None, segments: Sequence[int]) -> None:
        self.backend, self.segments = backend, segments
        self.selector = select_tiles if selector is None else selector
        self.text_rows: Tensor | None = None  # the coarse term for each text token

    def block_means(self, xs: Sequence[Tensor], tiling: Tiling) -> Sequence[Tensor]:
        return [block_mean(x[:, tiling.video], tiling.grid, backend=self.backend) for x in xs]

    def select(self, means: Sequence[Tensor], x: StageInputs) -> tuple[Selection, Tensor | None]:
        selection = self.selector(means[0], means[1], tuple(x.grid), x.kept, x.pooled, self.backend)
        coarse, self.text_rows = (None, None) if x.gate is None else self._coarse_term(means, x)
        return selection, coarse

    def sparse_attention(self, problem: SparseProblem) -> Tensor:
        tiling, out = problem.tiling, sparse_attention(problem, self.backend)
        if problem.gate is None or self.text_rows is None:
            return out
        return _added_to_text(out, problem.gate[:, tiling.text] * self.text_rows, tiling)

    def coarse_rows(self, x: StageInputs) -> Tensor:
        """The coarse term alone, with a row for each token."""
        tiling = _tiling(x)
        coarse, text_rows = self._coarse_term(self.block_means(_averaged(x), tiling), x)
        rows = spread(coarse, tiling)
        return rows if text_rows is None else _added_to_text(rows, text_rows, tiling)

    def _coarse_term(self, means: Sequence[Tensor], x: StageInputs) -> tuple[Tensor, Tensor | None]:
        """Attention between tile means: a row for each video tile, and with segments one for each text token."""
        tiling, runs = _tiling(x), [Tiling((length,)) for length in self.segments]
        if runs:
            means = [
                self._and_text_means(mean, y[:, tiling.text])
                for mean, y in zip(means, _averaged(x), strict=True)
            ]
        q_mean, k_mean, v_mean = (mean.to(x.q.dtype) for mean in means)
        coarse = flash_attention(q_mean, k_mean, v_mean, backend=self.backend)
        if not runs:
            return coarse, None
        video, *text = coarse.split([tiling.video_tiles, *(run.tiles for run in runs)], 1)
        return video, torch.cat([spread(rows, run) for rows, run in zip(text, runs, strict=True)], 1)

    def _and_text_means(self, video_means: Tensor, text: Tensor) -> Tensor:
        means = [
            block_mean(part, part.shape[1], backend=self.backend) for part in text.split(self.segments, 1)
        ]
        return torch.cat([video_means, *means], 1)


class _Kernels:
    """The same stages inside the fused op. It keeps what the backward needs."""

    def block_means(self, xs: Sequence[Tensor], tiling: Tiling) -> Sequence[Tensor]:
        from vsa_backend.kernels.tiling.mean import block_means

        self.means = block_means(xs, tiling)
        return self.means.chunk(len(xs))

    def select(self, means: Sequence[Tensor], x: StageInputs) -> tuple[Selection, Tensor | None]:
        from vsa_backend.kernels.selection.scores import empty_term, tile_scores

        term = None if x.gate is None else empty_term(means[2], x.q.dtype)
        score = partial(tile_scores, means[0], means[1], tuple(x.grid), x.pooled, term=term)
        self.indices = best_tiles(score, means[0], x.kept, "triton")
        self.coarse = (term.out.base, term.lse) if term else (x.q.new_empty(0), x.q.new_empty(0))
        return equal_rows(self.indices), term.out.base if term else None

    def sparse_attention(self, problem: SparseProblem) -> Tensor:
        from vsa_backend.kernels.attention import sparse

        out, self.lse = sparse(problem)
        return out


class _Outputs(NamedTuple):
    out: Tensor
    lse: Tensor
    indices: Tensor
    means: Tensor  # fp32, of `_averaged`, joined along the batch
    coarse: Tensor  # empty without a gate, as is its lse
    coarse_lse: Tensor


def _forward(x: StageInputs) -> _Outputs:
    stages = _Kernels()
    return _Outputs(compose(stages, x), stages.lse, stages.indices, stages.means, *stages.coarse)


def _backward(grad: Tensor, saved: _Outputs, x: StageInputs) -> list[Tensor]:
    from vsa_backend.kernels.attention import dense_backward, sparse_backward
    from vsa_backend.kernels.tiling.mean import add_gradients

    coarse = None if x.gate is None else saved.coarse
    problem = _problem(x, _tiling(x), saved.means.chunk(len(_averaged(x))), equal_rows(saved.indices), coarse)
    grad_q, grad_k, grad_v, *others = sparse_backward(grad, saved.out, saved.lse, problem)
    if x.gate is not None:
        grad_gate, grad_coarse = others
        q_mean, k_mean, v_mean = saved.means.to(grad.dtype).chunk(3)
        mean_grads = dense_backward(grad_coarse, saved.coarse, saved.coarse_lse, q_mean, k_mean, v_mean)
        add_gradients([grad_q, grad_k, grad_v], torch.cat(mean_grads), problem.tiling)
        return [grad_q, grad_k, grad_v, grad_gate]
    if x.pooled:
        add_gradients([grad_k, grad_v], torch.cat(others), problem.tiling)
    return [grad_q, grad_k, grad_v]


def _fake(x: StageInputs) -> _Outputs:
    (batch, _, heads, dim), tiles = x.q.shape, _tiling(x).video_tiles
    indices = x.q.new_empty((batch, heads, tiles, x.kept), dtype=torch.int32)
    means = x.q.new_empty((len(_averaged(x)) * batch, tiles, heads, dim), dtype=torch.float32)
    coarse = (
        (x.q.new_empty(0), x.q.new_empty(0)) if x.gate is None else empty_outputs(means[:batch].to(x.q.dtype))
    )
    return _Outputs(*empty_outputs(x.q), indices, means, *coarse)


_fused_op = define_op("attention", StageInputs, _Outputs, _forward, _backward, _fake)

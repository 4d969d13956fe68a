"""The coarse term as ops of its own, where the stages do not make it: with every tile kept, and with text segments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.attention import flash_attention
from vsa_backend.ops.mean import block_mean
from vsa_backend.ops.stages import Inputs
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend import mean


class CoarseTerm(NamedTuple):
    video: Tensor  # a row for each tile
    text: Tensor | None  # a row for each token


def coarse_term(x: Inputs, segments: Sequence[int]) -> CoarseTerm:
    """Attention between the tile means. Each of the text's `segments` joins it as runs of 64 tokens."""
    tiling, runs = x.queries, [Tiling((length,)) for length in segments]

    def means(tokens: Tensor) -> Tensor:
        parts = [tiling.video_of(tokens), *(tokens[:, tiling.text].split(segments, 1) if runs else ())]
        pairs = zip(parts, [tiling, *runs], strict=True)
        return torch.cat([block_mean(part, run.grid, backend=x.backend) for part, run in pairs], 1).to(
            x.q.dtype
        )

    term = flash_attention(means(x.q), means(x.k), means(x.v), backend=x.backend)
    if not runs:
        return CoarseTerm(term, None)
    video, *text = term.split([tiling.video_tiles, *(run.tiles for run in runs)], 1)
    return CoarseTerm(video, torch.cat([spread(rows, run) for rows, run in zip(text, runs, strict=True)], 1))


def spread(rows: Tensor, tiling: Tiling) -> Tensor:
    """Each video token gets its tile's row, and text zeros."""
    return _spread(rows, tiling.grid, tiling.text_tokens, tiling.text_first)


@torch.library.custom_op("vsa::spread", mutates_args=())
def _spread(rows: Tensor, grid: Sequence[int], text_tokens: int, text_first: bool) -> Tensor:
    """An op, as its reshapes would cost torch.compile a graph whenever an axis has a single tile."""
    return mean.spread(rows, Tiling(tuple(grid), text_tokens, text_first)).contiguous()


@_spread.register_fake
def _(rows: Tensor, grid: Sequence[int], text_tokens: int, text_first: bool) -> Tensor:
    return rows.new_empty((rows.shape[0], Tiling(tuple(grid), text_tokens).tokens, *rows.shape[2:]))


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, grid, text_tokens, text_first = inputs
    ctx.tiling = Tiling(tuple(grid), text_tokens, text_first)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    return mean.tile_sums(ctx.tiling.video_of(grad), ctx.tiling).to(grad.dtype), None, None, None


_spread.register_autograd(_differentiate, setup_context=_save)

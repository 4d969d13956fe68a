"""The coarse term as ops of its own, where the stages do not make it: with every tile kept, and with text segments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.attention import flash_attention
from vsa_backend.ops.mean import block_mean
from vsa_backend.ops.stages import Inputs
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.mean import spread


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

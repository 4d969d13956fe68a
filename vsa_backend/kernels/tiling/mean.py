"""Tile means in one pass over the tokens, and their gradient."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import Place, Strided, channels_at, gather, scatter, strided
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import axes, video_tile_tokens
from vsa_backend.tiles import Tiling


@triton.jit(do_not_specialize=range(2, 6))
def _mean(
    xs: tl.tuple,
    means: Strided,
    heads: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """From `xs` to `means`, which has the samples of one after another. When BACKWARD, both are gradients."""
    # Heads run fastest, so that programs in flight read neighbouring memory.
    tile, place = tl.program_id(0) // heads, Place(tl.program_id(1), tl.program_id(0) % heads)
    tokens = video_tile_tokens(tile, frames, height, width)
    size = tl.sum((tokens >= 0).to(tl.float32))
    for which in tl.static_range(len(xs)):
        mean = channels_at(means, Place(which * tl.num_programs(1) + place.batch, place.head), tile, DIM)
        rows = gather(xs[which], place, tokens, DIM).to(tl.float32)
        if BACKWARD:
            scatter(xs[which], place, tokens, rows + tl.load(mean) / size)
        else:
            tl.store(mean, tl.div_rn(tl.sum(rows, 0, keep_dims=True), size))


def _run(xs: Sequence[Tensor], means: Tensor, tiling: Tiling, backward: bool) -> None:
    samples, tiles, heads, dim = means.shape
    videos = list(map(tiling.video_of, xs))
    launch(
        _mean, (tiles * heads, samples // len(xs)), means.device,
        tuple(map(strided, videos)), strided(means), heads, *axes(tiling), dim, backward,
    )  # fmt: skip


def block_means(xs: Sequence[Tensor], tiling: Tiling) -> Tensor:
    batch, _, heads, dim = xs[0].shape
    means = xs[0].new_empty((len(xs) * batch, tiling.video_tiles, heads, dim), dtype=torch.float32)
    _run(xs, means, tiling, backward=False)
    return means


def add_mean_grads(grads: Sequence[Tensor], mean_grads: Tensor, tiling: Tiling) -> None:
    """`grads` must be contiguous."""
    _run(grads, mean_grads, tiling, backward=True)

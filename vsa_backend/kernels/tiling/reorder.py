"""Copying each head's tokens into its grouped order, and their gradients back."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    channels_at,
    gather,
    run_of_tokens,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.launch import launch
from vsa_backend.tiles import Tiling


@triton.jit(do_not_specialize=range(4, 8))
def _reorder(
    xs: tl.tuple,
    copies: tl.tuple,
    means: Strided,
    order: tl.tensor,
    video_tokens: tl.tensor,
    video_start: tl.tensor,
    text_tokens: tl.tensor,
    text_start: tl.tensor,
    DIM: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """One tile. `means` has the samples of each of `xs` in turn. Either that or `copies` may be None.

    When BACKWARD, all are gradients, and `means` is read.
    """
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    video_tiles = tl.cdiv(video_tokens, TILE)
    if tile < video_tiles:
        positions = run_of_tokens(video_start + tile * TILE, video_start + video_tokens)
    else:
        positions = run_of_tokens(text_start + (tile - video_tiles) * TILE, text_start + text_tokens)
    tokens = through_order(order, place, positions, video_tokens + text_tokens)
    size = tl.sum((tokens >= 0).to(tl.float32))
    for which in tl.static_range(len(xs)):
        rows = gather(xs[which], place, positions if BACKWARD else tokens, DIM)
        if means is not None:
            sample = Place(which * tl.num_programs(2) + place.batch, place.head)
            mean, is_video = (
                channels_at(means, sample, tile, DIM),
                tl.full([1, DIM], tile, tl.int32) < video_tiles,
            )
            if BACKWARD:
                rows = rows + tl.load(mean, mask=is_video, other=0.0).to(tl.float32) / size
            else:
                tl.store(mean, tl.div_rn(tl.sum(rows.to(tl.float32), 0, keep_dims=True), size), mask=is_video)
        if copies is not None:
            scatter(copies[which], place, tokens if BACKWARD else positions, rows)


def _run(
    xs: Sequence[Tensor],
    copies: Sequence[Tensor],
    means: Tensor | None,
    order: Tensor,
    tiling: Tiling,
    backward: bool,
) -> None:
    batch, _, heads, dim = xs[0].shape
    launch(
        _reorder, (tiling.tiles, heads, batch), order.device,
        tuple(map(strided, xs)), tuple(map(strided, copies)) or None, None if means is None else strided(means), order,
        tiling.video_tokens, tiling.video.start, tiling.text_tokens, tiling.text.start, dim, backward,
    )  # fmt: skip


def _empty_copy(x: Tensor) -> Tensor:
    """Heads come first in memory, so that a tile is one contiguous block."""
    batch, tokens, heads, dim = x.shape
    return x.new_empty((batch, heads, tokens, dim)).transpose(1, 2)


def means_in_order(
    xs: Sequence[Tensor], order: Tensor, tiling: Tiling, copy: bool
) -> tuple[Sequence[Tensor], list[Tensor]]:
    batch, _, heads, dim = xs[0].shape
    means = xs[0].new_empty((len(xs) * batch, tiling.video_tiles, heads, dim))
    copies = list(map(_empty_copy, xs)) if copy else []
    _run(xs, copies, means, order, tiling, backward=False)
    return means.chunk(len(xs)), copies


def in_order(xs: Sequence[Tensor], order: Tensor, tiling: Tiling) -> list[Tensor]:
    copies = list(map(_empty_copy, xs))
    _run(xs, copies, None, order, tiling, backward=False)
    return copies


def grads_from_order(
    grads: Sequence[Tensor], mean_grads: Tensor, order: Tensor, tiling: Tiling, outs: Sequence[Tensor]
) -> None:
    _run(grads, outs, mean_grads, order, tiling, backward=True)

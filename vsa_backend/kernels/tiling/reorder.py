"""Copying each head's tokens into its grouped order, and their gradients back."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend import ranking
from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    channels_at,
    gather,
    head_start,
    run_of_tokens,
    sample_places,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.launch import launch
from vsa_backend.tiles import Tiling

PROBES = tl.constexpr(ranking.PROBES)
SPANS = ("video_tokens", "video_start", "text_tokens", "text_start")


def _spans(tiling: Tiling) -> tuple[int, ...]:
    return tiling.video_tokens, tiling.video.start, tiling.text_tokens, tiling.text.start


@triton.jit
def _own_tile(order: tl.tensor, video: tl.tuple, text: tl.tuple) -> tl.tuple:
    """The positions of this program's tile in the order, and the tokens there. A span is a length and a start."""
    tile, video_tiles = tl.program_id(0), tl.cdiv(video[0], TILE)
    if tile < video_tiles:
        positions = run_of_tokens(video[1] + tile * TILE, video[1] + video[0])
    else:
        positions = run_of_tokens(text[1] + (tile - video_tiles) * TILE, text[1] + text[0])
    return positions, through_order(
        order, Place(tl.program_id(2), tl.program_id(1)), positions, video[0] + text[0]
    )


@triton.jit
def _stacked(which: tl.constexpr) -> Place:
    """This program's place in a tensor that has the samples of several, one after another."""
    return Place(which * tl.num_programs(2) + tl.program_id(2), tl.program_id(1))


@triton.jit(do_not_specialize=["other_tokens", *SPANS])
def _tile(
    xs: tl.tuple,
    copies: tl.tuple,
    means: Strided,
    spreads: tl.tensor,
    each_query: tl.tensor,
    order: tl.tensor,
    other: Strided,
    other_tokens: tl.tensor,
    video_tokens: tl.tensor,
    video_start: tl.tensor,
    text_tokens: tl.tensor,
    text_start: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Queries have `each_query` in place of `copies`."""
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    positions, tokens = _own_tile(order, (video_tokens, video_start), (text_tokens, text_start))
    size, video_tiles = tl.sum((tokens >= 0).to(tl.float32)), tl.cdiv(video_tokens, TILE)
    probes = gather(other, place, sample_places(other_tokens, PROBES), DIM)
    for which in tl.static_range(len(xs)):
        rows = gather(xs[which], place, tokens, DIM)
        if copies is not None:
            scatter(copies[which], place, positions, rows)
        mean = tl.div_rn(tl.sum(rows.to(tl.float32), 0, keep_dims=True), size)
        offsets = tl.where(tokens[:, None] >= 0, rows - mean, 0.0)
        if which == 0:
            offsets = tl.dot(offsets.to(rows.dtype), probes.T) * (PROBES * DIM) ** -0.5
            if copies is None:  # what all keys share changes no softmax
                offsets -= tl.sum(offsets, 1, keep_dims=True) / PROBES
        is_video = tl.full([1, DIM], tile, tl.int32) < video_tiles
        tl.store(channels_at(means, _stacked(which), tile, DIM), mean, mask=is_video)
        at = head_start(_stacked(which), tl.num_programs(1), video_tiles) + tile
        squares = tl.sum(offsets * offsets, 1)
        tl.store(spreads + at, tl.sqrt(tl.sum(squares) / size), mask=tile < video_tiles)
        if each_query is not None:
            tl.store(each_query + at * TILE + tl.arange(0, TILE), tl.sqrt(squares), mask=tile < video_tiles)


def _empty_copy(x: Tensor) -> Tensor:
    """Heads come first in memory, so that a tile is one contiguous block."""
    _, tokens, heads, dim = x.shape
    return x.new_empty_strided(x.shape, (heads * tokens * dim, dim, tokens * dim, 1))


def tile_in_order(
    xs: Sequence[Tensor], order: Tensor, tiling: Tiling, other: Tensor, are_queries: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor], list[Tensor]]:
    batch, _, heads, dim = xs[0].shape
    means = other.new_empty((len(xs) * batch, tiling.video_tiles, heads, dim))
    spreads = other.new_empty((len(xs), batch, heads, tiling.video_tiles), dtype=torch.float32)
    copies = [] if are_queries else list(map(_empty_copy, xs))
    each_query = spreads.new_empty((*spreads.shape[1:], TILE.value)) if are_queries else None
    launch(
        _tile, (tiling.tiles, heads, batch), order.device,
        tuple(map(strided, xs)), tuple(map(strided, copies)) or None, strided(means), spreads, each_query, order,
        strided(other), other.shape[1], *_spans(tiling), dim,
    )  # fmt: skip
    if each_query is not None:
        return [means], (each_query, spreads[0]), copies
    return means.chunk(len(xs)), spreads.unbind(), copies


@triton.jit(do_not_specialize=SPANS)
def _reorder(
    xs: tl.tuple,
    outs: tl.tuple,
    mean_grads: Strided,
    order: tl.tensor,
    video_tokens: tl.tensor,
    video_start: tl.tensor,
    text_tokens: tl.tensor,
    text_start: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Into the order or, with `mean_grads`, gradients out of it."""
    tile, place = tl.program_id(0), Place(tl.program_id(2), tl.program_id(1))
    positions, tokens = _own_tile(order, (video_tokens, video_start), (text_tokens, text_start))
    for which in tl.static_range(len(xs)):
        if mean_grads is None:
            scatter(outs[which], place, positions, gather(xs[which], place, tokens, DIM))
        else:
            is_video = tl.full([1, DIM], tile * TILE, tl.int32) < video_tokens
            total = tl.load(channels_at(mean_grads, _stacked(which), tile, DIM), mask=is_video, other=0.0)
            share = total.to(tl.float32) / tl.sum((tokens >= 0).to(tl.float32))
            scatter(outs[which], place, tokens, gather(xs[which], place, positions, DIM) + share)


def _run(
    xs: Sequence[Tensor], outs: Sequence[Tensor], mean_grads: Strided | None, order: Tensor, tiling: Tiling
) -> None:
    batch, _, heads, dim = xs[0].shape
    launch(
        _reorder, (tiling.tiles, heads, batch), order.device,
        tuple(map(strided, xs)), tuple(map(strided, outs)), mean_grads, order, *_spans(tiling), dim,
    )  # fmt: skip


def in_order(xs: Sequence[Tensor], order: Tensor, tiling: Tiling) -> list[Tensor]:
    copies = list(map(_empty_copy, xs))
    _run(xs, copies, None, order, tiling)
    return copies


def grads_from_order(
    grads: Sequence[Tensor], mean_grads: Tensor, order: Tensor, tiling: Tiling, outs: Sequence[Tensor]
) -> None:
    _run(grads, outs, strided(mean_grads), order, tiling)

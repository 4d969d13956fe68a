"""Scoring boxes by their means, and keeping the best."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vsa_backend.ops.backend import without_autocast
from vsa_backend.ops.mean import tile_sizes
from vsa_backend.ops.topk import best_indices
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Shape, Tiling


def select_tiles(
    q_mean: Tensor, k_mean: Tensor, grid: Shape, kept: int, by_size: bool, backend: str
) -> Selection:
    """Top-k of the tile scores, scale * q_mean . k_mean, plus the log of the key tile's size if `by_size`."""
    return equal_rows(_select(q_mean.detach(), k_mean.detach(), grid, kept, by_size, backend))


def best_tiles(score: Callable[[range], Tensor], q_mean: Tensor, kept: int, backend: str) -> Tensor:
    """The top-k of every query tile, given a function that scores a range of them."""
    _, tiles, _, dim = q_mean.shape
    # The scores of this many query tiles take at most the memory of the output, which does not exist yet.
    step = 16 * dim
    parts = [best_indices(score(range(tiles)[at : at + step]), kept, backend) for at in range(0, tiles, step)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


def _tile_scores(q_mean: Tensor, k_mean: Tensor, grid: Shape, by_size: bool, rows: range) -> Tensor:
    with without_autocast(q_mean.device):
        scores = q_mean[:, rows.start : rows.stop].transpose(1, 2) @ k_mean.permute(0, 2, 3, 1)
    scores *= q_mean.shape[-1] ** -0.5
    return scores.add_(tile_sizes(Tiling(grid), scores.device).log()) if by_size else scores


@torch.library.custom_op("vsa::select_tiles", mutates_args=())
def _select(
    q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], kept: int, by_size: bool, backend: str
) -> Tensor:
    score: Callable[..., Tensor] = _tile_scores
    if backend == "triton":
        from vsa_backend.kernels.selection import scores

        score = scores.tile_scores
    return best_tiles(partial(score, q_mean, k_mean, tuple(grid), by_size), q_mean, kept, backend)


@_select.register_fake
def _(q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], kept: int, by_size: bool, backend: str) -> Tensor:
    batch, tiles, heads, _ = q_mean.shape
    return q_mean.new_empty((batch, heads, tiles, kept), dtype=torch.int32)

"""Scoring cubes by their means, and keeping the best."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vsa_backend.ops.backend import implementation, without_autocast
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Shape, Tiling


def select_tiles(
    q_mean: Tensor, k_mean: Tensor, grid: Shape, top_k: int, by_size: bool, backend: str
) -> Selection:
    """Top-k of the tile scores, scale * q_mean . k_mean, plus the log of the key tile's size if `by_size`."""
    return equal_rows(_select(q_mean.detach(), k_mean.detach(), grid, top_k, by_size, backend))


def best_cubes(
    q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], top_k: int, by_size: bool, backend: str
) -> Tensor:
    """The indices of `select_tiles`, for use inside another op."""
    stages, keys = implementation(backend), Tiling(tuple(grid))
    # The scores of this many query tiles take at most the memory of the output, which does not exist yet.
    most = 16 * q_mean.shape[-1]
    chunks = q_mean.split(most, 1) if q_mean.shape[1] > most else [q_mean]
    with without_autocast(q_mean.device):
        parts = [stages.top_k(stages.tile_scores(chunk, k_mean, keys, by_size), top_k) for chunk in chunks]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 2)


_select = torch.library.custom_op("vsa::select_tiles", best_cubes, mutates_args=())


@_select.register_fake
def _(q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], top_k: int, by_size: bool, backend: str) -> Tensor:
    batch, tiles, heads, _ = q_mean.shape
    return q_mean.new_empty((batch, heads, tiles, top_k), dtype=torch.int32)

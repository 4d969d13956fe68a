"""Choosing tiles: exactly k a row, ties to the lower index, with no gradient."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, without_autocast
from vsa_backend.ops.checks import checked_k, describe
from vsa_backend.ops.mean import tile_sizes
from vsa_backend.selection import Selection, equal_rows
from vsa_backend.tiles import Grid, Tiling, as_grid


def topk_select(scores: Tensor, k: int, *, backend: str = "auto") -> Selection:
    """The k best of each row of [..., query tiles, key tiles], compared in fp32, in ascending order of index.

    NaN counts as -inf.
    """
    if scores.ndim == 0 or not scores.is_floating_point():
        raise ValueError(f"scores must be a float tensor [..., key tiles], got {describe(scores)}")
    tiles = scores.shape[-1]
    indices = _top_k(scores.detach().float(), checked_k(k, tiles), choose_backend(backend, scores.device))
    return equal_rows(indices, tiles)


def topk_mask(scores: Tensor, k: int, *, backend: str = "auto") -> Tensor:
    """What `topk_select` keeps, as a bool mask shaped like `scores`."""
    return topk_select(scores, k, backend=backend).to_mask()


def select_tiles(
    q_mean: Tensor, k_mean: Tensor, grid: Grid, kept: int, by_size: bool, backend: str
) -> Selection:
    """Top-k of the tile scores, scale * q_mean . k_mean, plus the log of the key tile's size if `by_size`."""
    return equal_rows(_select(q_mean.detach(), k_mean.detach(), grid, kept, by_size, backend))


def best_indices(scores: Tensor, k: int, backend: str) -> Tensor:
    if backend == "triton":
        from vsa_backend.kernels import topk

        return topk.top_k(scores, k)
    order = scores.masked_fill(scores.isnan(), -math.inf).argsort(descending=True, stable=True)
    return order[..., :k].sort().values.int().contiguous()


_top_k = torch.library.custom_op("vsa::top_k", best_indices, mutates_args=())


def _log_sizes(tiling: Tiling, like: Tensor, backend: str) -> Tensor:
    if backend == "triton":  # fewer launches than PyTorch takes
        from vsa_backend.kernels.table import tile_table

        return tile_table(tiling, like.device).sizes.to(like.dtype).log_()
    return tile_sizes(tiling, like.device).log().to(like.dtype)


def best_tiles(
    q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], kept: int, by_size: bool, backend: str
) -> Tensor:
    batch, tiles, heads, dim = q_mean.shape
    queries, keys = q_mean.transpose(1, 2).flatten(0, 1), k_mean.permute(0, 2, 3, 1).flatten(0, 1)
    bias = _log_sizes(Tiling(as_grid(grid)), keys, backend) if by_size else keys.new_empty(())
    # The scores of this many query tiles take at most the memory of the output, which does not exist yet.
    rows = 16 * dim
    parts = []
    with without_autocast(keys.device):
        for chunk in queries.split(rows, 1) if tiles > rows else [queries]:
            scores = torch.baddbmm(bias, chunk, keys, beta=by_size, alpha=dim**-0.5)
            parts.append(best_indices(scores, kept, backend))
            del scores
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).view(batch, heads, tiles, kept)


_select = torch.library.custom_op("vsa::select_tiles", best_tiles, mutates_args=())


@_top_k.register_fake
def _(scores: Tensor, k: int, backend: str) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int32)


@_select.register_fake
def _(q_mean: Tensor, k_mean: Tensor, grid: Sequence[int], kept: int, by_size: bool, backend: str) -> Tensor:
    batch, tiles, heads, _ = q_mean.shape
    return q_mean.new_empty((batch, heads, tiles, kept), dtype=torch.int32)

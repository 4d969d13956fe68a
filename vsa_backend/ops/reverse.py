"""From each query tile's key tiles to each key tile's query tiles."""

import math

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend
from vsa_backend.selection import ReverseIndex, Selection, kept_or, key_tiles_of


def reverse_index(selection: Selection, *, backend: str = "auto") -> ReverseIndex:
    """For each key tile, the query tiles that keep it. It never waits for the GPU.

    Args:
        selection: [..., query tiles, width].
        backend: "triton", "torch" or "auto".

    Returns:
        `(offsets, indices)`: a CSR row, in ascending order, for each leading index and key tile.

    Raises:
        ValueError: if the selection has no dimension of query tiles.

    Example:
        >>> offsets, query_tiles = reverse_index(topk_select(torch.tensor([[0.0, 1.0], [0.0, 1.0]]), 1))
        >>> offsets.tolist(), query_tiles.tolist()
        ([0, 0, 2], [0, 1])
    """
    if selection.counts.ndim == 0:
        raise ValueError(
            "the selection needs a dimension of query tiles: indices must be [..., query tiles, width]"
        )
    backend = choose_backend(backend, selection.indices.device)
    return ReverseIndex(*_reverse(selection.indices, selection.counts, key_tiles_of(selection), backend))


@torch.library.custom_op("vsa::reverse_index", mutates_args=())
def _reverse(indices: Tensor, counts: Tensor, key_tiles: int, backend: str) -> tuple[Tensor, Tensor]:
    selection = Selection(indices, counts, key_tiles)
    query_tiles, width = indices.shape[-2:]
    if backend == "triton":
        from vsa_backend.kernels.attention.reverse import lists_of, reverse

        return reverse(lists_of(selection), query_tiles, key_tiles)[:]
    kept = kept_or(selection, -1).reshape(-1, query_tiles * width)
    rows = torch.arange(len(kept) * key_tiles + 1, device=kept.device)
    padding = len(rows) - 1
    row, entry = torch.where(kept < 0, padding, kept + rows[:-1:key_tiles, None]).flatten().sort(stable=True)
    return torch.searchsorted(row, rows), torch.where(row == padding, -1, entry // width % query_tiles).int()


@_reverse.register_fake
def _(indices: Tensor, counts: Tensor, key_tiles: int, backend: str) -> tuple[Tensor, Tensor]:
    rows = math.prod(indices.shape[:-2]) * key_tiles
    return indices.new_empty(rows + 1, dtype=torch.int64), indices.new_empty(indices.numel())

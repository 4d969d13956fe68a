"""From kept tiles to the token positions that they cover."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend
from vsa_backend.ops.checks import describe
from vsa_backend.selection import Selection, kept_or
from vsa_backend.tiles import TILE_TOKENS, Tiling, as_shape
from vsa_backend.torch_backend.table import covered_tokens, tile_table


def token_table(
    selection: Selection,
    grid: Sequence[int] | int,
    *,
    causal_limit: Tensor | int | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """The tokens of each row's kept tiles, tile by tile.

    Args:
        selection: [batch, ..., width].
        grid: the video's grid, or the length of a flat sequence, whose tiles are runs of 64 tokens.
        causal_limit: integers that broadcast to `selection.counts`; a row lists only the positions below its limit.
        page_table: integers [batch, pages]. Position p becomes
            `page_table[p // page_size] * page_size + p % page_size`, after the limit is applied.

    Returns:
        int32 positions [batch, ..., width * 64], valid ones first and then -1, and their counts [batch, ...].

    Raises:
        ValueError: if the selection or the page table does not fit the grid.

    Example:
        >>> positions, counts = token_table(topk_select(torch.tensor([[0.0, 1.0]]), 1), 67)
        >>> positions[0, :4].tolist(), counts.tolist()
        ([64, 65, 66, -1], [3])
    """
    tiling = Tiling((grid,) if isinstance(grid, int) else as_shape(grid))
    indices, counts = selection.indices, selection.counts
    if counts.ndim == 0 or tiling.tokens <= 0 or selection.key_tiles not in (None, tiling.tiles):
        raise ValueError(
            f"the selection must be [batch, ..., width] and choose among the {tiling.tiles} tiles of {grid}, "
            f"got {tuple(indices.shape)} among {selection.key_tiles}"
        )
    if causal_limit is not None:
        limits = torch.as_tensor(causal_limit, device=counts.device).long()  # int32 would wrap round
        causal_limit = limits.clamp(0, tiling.tokens).to(counts).expand(counts.shape)
    if (page_table is None) != (page_size is None):
        raise ValueError("page_table and page_size go together: give both or neither")
    if page_table is not None and page_size is not None:
        a_row_a_sample = page_table.ndim == 2 and len(page_table) == len(counts)
        if not a_row_a_sample or page_table.shape[1] * page_size < tiling.tokens:
            raise ValueError(
                f"page_table must be [batch, pages] with batch {len(counts)} and pages of {page_size} for "
                f"{tiling.tokens} tokens, got {describe(page_table)}"
            )
        page_table = page_table.to(counts)
    backend = choose_backend(backend, indices.device)
    return _token_table(indices, counts, tiling.grid, causal_limit, page_table, page_size or 0, backend)


@torch.library.custom_op("vsa::token_table", mutates_args=())
def _token_table(
    indices: Tensor,
    counts: Tensor,
    shape: Sequence[int],
    causal_limit: Tensor | None,
    page_table: Tensor | None,
    page_size: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    tiling = Tiling(tuple(shape))
    selection = Selection(indices, counts, tiling.tiles)
    if backend == "triton":
        from vsa_backend.kernels.selection import tokens

        return tokens.token_table(selection, tiling, causal_limit, page_table, page_size)
    positions = covered_tokens(kept_or(selection, -1), tile_table(tiling, indices.device), causal_limit)
    valid = positions >= 0
    if page_table is not None:
        pages = page_table.gather(1, positions.clamp(min=0).flatten(1) // page_size).view(positions.shape)
        positions = torch.where(valid, pages * page_size + positions % page_size, -1)
    return positions.int().contiguous(), valid.sum(-1).int().contiguous()


@_token_table.register_fake
def _(indices: Tensor, counts: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return indices.new_empty((*counts.shape, indices.shape[-1] * TILE_TOKENS)), counts.new_empty(counts.shape)

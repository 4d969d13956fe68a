"""How dense attention's weight really falls on the tiles: the yardstick for any selection."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, without_autocast
from vsa_backend.ops.checks import check_alike, checked_tiling
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.attention import Rows
from vsa_backend.torch_backend.mean import tile_sums
from vsa_backend.torch_backend.table import tile_table


def tile_mass(
    q: Tensor,
    k: Tensor,
    grid: Sequence[int],
    *,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """fp32 [batch, heads, tiles, tiles]: the softmax weight on each key tile, averaged over a query tile.

    A row sums to one, less the weight that falls on text. There is no gradient.
    """
    check_alike(q=q, k=k)
    tiling = checked_tiling(q, grid, text_tokens, text_first, text_mask)
    backend = choose_backend(backend, q.device, q.dtype, q.shape[-1])
    return _mass(q.detach(), k.detach(), text_mask, tiling.grid, text_tokens, text_first, backend)


@torch.library.custom_op("vsa::tile_mass", mutates_args=())
def _mass(
    q: Tensor,
    k: Tensor,
    text_mask: Tensor | None,
    grid: Sequence[int],
    text_tokens: int,
    text_first: bool,
    backend: str,
) -> Tensor:
    tiling = Tiling(tuple(grid), text_tokens, text_first)
    if backend == "triton":
        from vsa_backend.kernels.selection import mass

        return mass.tile_mass(q, k, tiling, text_mask)
    keys = k.float().permute(0, 2, 3, 1) * k.shape[-1] ** -0.5
    rows = []
    with without_autocast(q.device):
        for tokens in tile_table(tiling, q.device)[0, : tiling.video_tiles]:
            queries = Rows(tokens[None, None, None]).read(q)[:, :, 0].float()
            logits = queries @ keys  # [batch, heads, 64, tokens]
            if text_mask is not None:
                logits[..., tiling.text].masked_fill_(~text_mask[:, None, None], -math.inf)
            real = (tokens >= 0).float()
            weights = (real / real.sum()) @ logits.softmax(-1)
            rows.append(tile_sums(weights[..., tiling.video].mT, tiling).mT)
    return torch.stack(rows, 2).contiguous()


@_mass.register_fake
def _(q: Tensor, k: Tensor, text_mask: Tensor | None, grid: Sequence[int], *_: object) -> Tensor:
    tiles = Tiling(tuple(grid)).video_tiles
    return q.new_empty((q.shape[0], q.shape[2], tiles, tiles), dtype=torch.float32)

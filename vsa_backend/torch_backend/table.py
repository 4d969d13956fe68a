"""The tile table, which lists the tokens of each tile."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS, Tiling


def tile_table(tiling: Tiling, device: torch.device, text_mask: Tensor | None = None) -> Tensor:
    """[1 or batch, tiles, 64]: each tile's tokens, with -1 for padding and masked text."""
    tokens = torch.arange(tiling.tokens, device=device)
    video = tokens.new_full([tiling.edge * tiles for tiles in tiling.tiles_per_axis], -1)
    video[tuple(map(slice, tiling.grid))] = tokens[tiling.video].view(tiling.grid)
    if not tiling.is_flat:
        video = rearrange(video, "(t a) (h b) (w c) -> (t h w a b c)", a=TILE_EDGE, b=TILE_EDGE, c=TILE_EDGE)
    text = tokens[None, tiling.text] if text_mask is None else torch.where(text_mask, tokens[tiling.text], -1)
    table = torch.cat([video.expand(len(text), -1), text], 1)
    return F.pad(table, (0, -tiling.text_tokens % TILE_TOKENS), value=-1).unflatten(1, (-1, TILE_TOKENS))


def covered_tokens(kept: Tensor, table: Tensor, causal_limit: Tensor | None = None) -> Tensor:
    """The tokens of the tiles in `kept` [batch, ..., width], valid ones first. Both are padded with -1."""
    sample = torch.arange(len(table), device=table.device).view(-1, *[1] * (kept.ndim - 1))
    tokens = table[sample, kept].masked_fill(kept[..., None] < 0, -1).flatten(-2)
    if causal_limit is not None:
        tokens = tokens.masked_fill(tokens >= causal_limit[..., None], -1)
    return tokens.gather(-1, (tokens < 0).byte().argsort(stable=True))

"""Video Sparse Attention: the function that checks the inputs and composes the stages."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops import block_mean, block_sparse_attention, flash_attention
from vsa_backend.ops.backend import check_backend, choose_backend
from vsa_backend.ops.checks import check_alike, checked_k, checked_tiling
from vsa_backend.ops.dense import sdpa
from vsa_backend.ops.fused import fused_attention
from vsa_backend.ops.grouped import grouped_attention
from vsa_backend.ops.grouping import order_of
from vsa_backend.ops.mean import spread
from vsa_backend.ops.topk import select_tiles
from vsa_backend.selection import Selection
from vsa_backend.sparsity import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import Shape, Tiling, as_grid

MODES = ("vsa", "grouped", "pooled")

Selector = Callable[[Tensor, Tensor, Shape, int, bool, str], Selection]  # as `select_tiles`

# Tokens. Below this, launching the stages takes longer than dense attention does (docs/performance.md).
DENSE_WINS_BELOW = {"vsa": 8192, "pooled": 8192, "grouped": 14_000}


def video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int] | None = None,
    *,
    sparsity: float | None = None,
    top_k: int | None = None,
    gate: Tensor | None = None,
    mode: str = "vsa",
    backend: str = "auto",
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
) -> Tensor:
    """Attention in which each tile of 64 queries sees only the tiles of keys that score best.

    Args:
        q, k, v: [batch, tokens, heads, head_dim], video tokens in raster order. Views are read in place.
        grid: the video's (frames, height, width) in tokens. "grouped" needs none, and takes tokens in any order.
        sparsity: the share of tiles dropped, 0.875 by default.
        top_k: the number of tiles kept, in place of `sparsity`.
        gate: shaped like q; scales the coarse term, attention between the tile means. None means no such term.
        mode: "vsa" for weights trained with VSA, whose tiles are 4x4x4 boxes. "grouped" for stock weights: a tile
            holds tokens that are alike, and each dropped tile stays in the softmax as one corrected mean key.
            "pooled" keeps such keys, uncorrected, for boxes.
        backend: "triton", "torch", or "auto" for Triton on a GPU.
        text_tokens: how many of the tokens are text. They see, and are seen by, every token.
        text_first: whether the text comes before the video.
        text_mask: bool [batch, text_tokens], false for padding that no query may see.

    Returns:
        A tensor shaped like q.
    """
    return attend(
        q, k, v, grid, sparsity=sparsity, top_k=top_k, gate=gate, mode=mode, backend=backend,
        text_tokens=text_tokens, text_first=text_first, text_mask=text_mask,
    )  # fmt: skip


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int] | None,
    *,
    sparsity: float | None,
    top_k: int | None = None,
    gate: Tensor | None,
    mode: str,
    backend: str,
    text_tokens: int,
    text_first: bool,
    text_mask: Tensor | None,
    select: Selector = select_tiles,
) -> Tensor:
    """`video_sparse_attention`, for callers inside the package that choose the tiles in their own way."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v, gate = q.to(dtype), k.to(dtype), v.to(dtype), None if gate is None else gate.to(dtype)
    check_alike(q=q, k=k, v=v, gate=gate)
    _check_mode(mode, gate)
    check_backend(backend)
    shape = _video_shape(grid, mode, q.shape[1], text_tokens)
    tiling = checked_tiling(q, shape, text_tokens, text_first, text_mask).in_mode(mode)
    kept = _kept(sparsity, top_k, tiling.video_tiles)
    if kept == tiling.video_tiles and gate is None:
        return _dense(q, k, v, tiling, text_mask)

    backend = choose_backend(backend, q.device, q.dtype, q.shape[-1])
    if mode == "grouped":
        return grouped_attention(q, k, v, order_of(q, k, tiling, backend), text_mask, tiling, kept, backend)
    if backend == "triton" and select is select_tiles and kept < tiling.video_tiles:
        return fused_attention(q, k, v, gate, text_mask, tiling, kept, mode == "pooled")

    q_mean, k_mean = _video_mean(q, tiling, backend), _video_mean(k, tiling, backend)
    coarse = pooled = None
    if mode == "pooled":
        pooled = k_mean, _video_mean(v, tiling, backend)
    elif gate is not None:
        v_mean = _video_mean(v, tiling, backend)
        coarse = flash_attention(q_mean.to(q.dtype), k_mean.to(q.dtype), v_mean.to(q.dtype), backend=backend)
        if kept == tiling.video_tiles:
            return _dense(q, k, v, tiling, text_mask) + gate * spread(coarse, tiling)

    selection = select(q_mean, k_mean, tiling.grid, kept, mode == "pooled", backend)
    return block_sparse_attention(
        q, k, v, tiling.grid, selection, gate=gate, coarse=coarse, pooled=pooled,
        text_tokens=text_tokens, text_first=text_first, text_mask=text_mask, backend=backend,
    )  # fmt: skip


def _video_shape(grid: Sequence[int] | None, mode: str, tokens: int, text_tokens: int) -> Shape:
    if grid is not None:
        return as_grid(grid)
    if mode != "grouped":
        raise ValueError(
            f"mode={mode!r} needs grid=(frames, height, width) in tokens. Only mode='grouped' needs none"
        )
    if text_tokens >= tokens:
        raise ValueError(f"text_tokens={text_tokens} leaves no video among the input's {tokens} tokens")
    return (tokens - text_tokens,)


def _check_mode(mode: str, gate: Tensor | None) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'grouped', 'vsa' or 'pooled', got {mode!r}")
    if mode != "vsa" and gate is not None:
        raise ValueError(f"mode={mode!r} takes no gate: leave it out, or use mode='vsa'")


def _kept(sparsity: float | None, top_k: int | None, tiles: int) -> int:
    if top_k is None:
        return kept_tiles(DEFAULT_SPARSITY if sparsity is None else sparsity, tiles)
    if sparsity is not None:
        raise ValueError(f"give sparsity or top_k, not both (got {sparsity} and {top_k})")
    return checked_k(top_k, tiles, "top_k")


def _video_mean(x: Tensor, tiling: Tiling, backend: str) -> Tensor:
    return block_mean(x[:, tiling.video] if tiling.text_tokens else x, tiling.grid, backend=backend)


def _dense(q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, text_mask: Tensor | None) -> Tensor:
    return sdpa(q, k, v, mask=key_mask(tiling, text_mask))


def key_mask(tiling: Tiling, text_mask: Tensor | None) -> Tensor | None:
    """What dense attention takes for `text_mask`: [batch, 1, 1, tokens]."""
    if text_mask is None:
        return None
    return F.pad(text_mask, (tiling.text.start, tiling.tokens - tiling.text.stop), value=True)[:, None, None]

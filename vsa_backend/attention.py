"""Video Sparse Attention: the function that checks the inputs and chooses how the stages run."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.attention import sdpa
from vsa_backend.ops.backend import check_backend, choose_backend
from vsa_backend.ops.checks import check_alike, checked_k, checked_tiling
from vsa_backend.ops.grouped import grouped_attention
from vsa_backend.ops.grouping import order_of
from vsa_backend.ops.mean import spread
from vsa_backend.ops.stages import Selector, SeparateOps, StageInputs, compose, run_fused
from vsa_backend.selection import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import Shape, Tiling, as_grid

MODES = ("vsa", "grouped", "pooled")

# Tokens. Below this, launching a mode's stages takes longer than dense attention does (docs/performance.md).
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
        A tensor shaped like q, with first-order gradients for q, k, v and the gate.

    Raises:
        ValueError: if the shapes, the grid and the mode do not agree, or a setting is out of range.
        RuntimeError: if `backend` is "triton" and the kernels cannot run.

    Example:
        >>> q, k, v = torch.randn(3, 1, 512, 2, 64)
        >>> video_sparse_attention(q, k, v, mode="grouped", sparsity=0.75).shape
        torch.Size([1, 512, 2, 64])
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
    mode: str,
    backend: str,
    sparsity: float | None = None,
    top_k: int | None = None,
    gate: Tensor | None = None,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    selector: Selector | None = None,
) -> Tensor:
    """`video_sparse_attention`, with an optional `selector` that chooses among the boxes in place of their means."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v, gate = q.to(dtype), k.to(dtype), v.to(dtype), None if gate is None else gate.to(dtype)
    check_alike(q=q, k=k, v=v, gate=gate)
    _check_mode(mode, gate)
    check_backend(backend)
    shape = _video_shape(grid, mode, q.shape[1], text_tokens)
    tiling = checked_tiling(q, shape, text_tokens, text_first, text_mask).in_mode(mode)
    kept = _kept(sparsity, top_k, tiling.video_tiles)
    if kept == tiling.video_tiles:
        out = sdpa(q, k, v, mask=key_mask(tiling, text_mask))
        if gate is None:
            return out
        stages = SeparateOps(backend)
        return out + gate * spread(stages.coarse_term(stages.block_means([q, k, v], tiling), q.dtype), tiling)

    backend = choose_backend(backend, q.device, q.dtype, q.shape[-1])
    if mode == "grouped":
        return grouped_attention(q, k, v, order_of(q, k, tiling, backend), text_mask, tiling, kept, backend)
    inputs = StageInputs(
        q, k, v, gate, text_mask, tiling.grid, text_tokens, text_first, kept, mode == "pooled"
    )
    fuse = backend == "triton" and selector is None  # a custom op cannot call back into a selector
    return run_fused(inputs) if fuse else compose(SeparateOps(backend, selector), inputs)


def key_mask(tiling: Tiling, text_mask: Tensor | None) -> Tensor | None:
    """What dense attention takes for `text_mask`: [batch, 1, 1, tokens]."""
    if text_mask is None:
        return None
    return F.pad(text_mask, (tiling.text.start, tiling.tokens - tiling.text.stop), value=True)[:, None, None]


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

"""Video Sparse Attention: the function that checks the inputs and chooses how the stages run."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.attention import dense_in_eight_bits, sdpa
from vsa_backend.ops.backend import check_backend, choose_backend, quantises_dense
from vsa_backend.ops.checks import check_alike, checked_k, checked_tiling
from vsa_backend.ops.grouped import grouped_attention
from vsa_backend.ops.grouping import order_of
from vsa_backend.ops.stages import Selector, SeparateOps, StageInputs, compose, run_fused
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, kept_tiles
from vsa_backend.tiles import Shape, Tiling, as_grid, as_integer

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
    scale: float | None = None,
    coarse_segments: Sequence[int] | None = None,
    precision: str | None = None,
) -> Tensor:
    """Attention in which each tile of 64 queries sees only the tiles of keys that score best.

    Args:
        q, k, v: [batch, tokens, heads, head_dim], video tokens in raster order. Views are read in place.
            k and v may have fewer heads, each shared by a run of q's (grouped-query attention).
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
        scale: multiplies the logits, in place of head_dim ** -0.5.
        coarse_segments: lengths that sum to `text_tokens`, for FastH3. Each such segment of the text is cut into runs
            of 64, which join the coarse term as tiles, and the gate then applies to the text too.
        precision: "int8" attends in eight bits, for inference. None or "native" is the inputs' dtype.

    Returns:
        A tensor shaped like q, with first-order gradients for q, k, v and the gate.

    Raises:
        ValueError: if the shapes, the grid and the mode do not agree, or a setting is out of range.
        RuntimeError: if `backend` is "triton" and the kernels cannot run, or "int8" is asked for gradients.

    Example:
        >>> q, k, v = torch.randn(3, 1, 512, 2, 64)
        >>> video_sparse_attention(q, k, v, mode="grouped", sparsity=0.75).shape
        torch.Size([1, 512, 2, 64])
    """
    return attend(
        q, k, v, grid, sparsity=sparsity, top_k=top_k, gate=gate, mode=mode, backend=backend,
        text_tokens=text_tokens, text_first=text_first, text_mask=text_mask, scale=scale,
        coarse_segments=coarse_segments, precision=precision,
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
    scale: float | None = None,
    coarse_segments: Sequence[int] | None = None,
    precision: str | None = None,
    selector: Selector | None = None,
) -> Tensor:
    """`video_sparse_attention`, with an optional `selector` that chooses among the boxes in place of their means."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v, gate = q.to(dtype), k.to(dtype), v.to(dtype), None if gate is None else gate.to(dtype)
    q, k, v = standard_form(q, k, v, scale)
    check_alike(q=q, k=k, v=v, gate=gate)
    _check_mode(mode, gate)
    check_backend(backend)
    shape = _video_shape(grid, mode, q.shape[1], text_tokens)
    tiling = checked_tiling(q, shape, text_tokens, text_first, text_mask).in_mode(mode)
    kept = _kept(sparsity, top_k, tiling.video_tiles)
    segments = _checked_segments(coarse_segments, gate, text_tokens, text_mask)
    eight_bit = _is_eight_bit(precision, q, k, v, gate)
    inputs = StageInputs(
        q, k, v, gate, text_mask, tiling.grid, text_tokens, text_first, kept, mode == "pooled", eight_bit
    )
    if kept == tiling.video_tiles:
        out = _dense(inputs, tiling, backend)
        return out if gate is None else out + gate * SeparateOps(backend, None, segments).coarse_rows(inputs)

    backend = choose_backend(backend, q.device, q.dtype, q.shape[-1])
    if mode == "grouped":
        order = order_of(q, k, tiling, backend)
        return grouped_attention(q, k, v, order, text_mask, tiling, kept, backend, eight_bit)
    # A custom op cannot call back into a selector, and the fused one takes its coarse term from the video's scores.
    fuse = backend == "triton" and selector is None and not segments
    return run_fused(inputs) if fuse else compose(SeparateOps(backend, selector, segments), inputs)


def _dense(x: StageInputs, tiling: Tiling, backend: str) -> Tensor:
    if not (x.eight_bit and quantises_dense(x.q.device)):
        return sdpa(x.q, x.k, x.v, mask=key_mask(tiling, x.text_mask))
    backend = choose_backend(backend, x.q.device, x.q.dtype, x.q.shape[-1])
    return dense_in_eight_bits(x.q, x.k, x.v, x.text_mask, x.text_tokens, x.text_first, backend)


def _is_eight_bit(precision: str | None, *inputs: Tensor | None) -> bool:
    if precision is None or read_precision(precision) == "native":
        return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs):
        raise RuntimeError(
            "precision='int8' has no gradients. Run under torch.no_grad(), or train with precision='native'"
        )
    return True


def standard_form(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The same attention as the stages take it: the scale is head_dim ** -0.5, and k and v have all of q's heads."""
    if scale is not None and scale != q.shape[-1] ** -0.5:
        q = q * (scale * q.shape[-1] ** 0.5)
    return q, _head_for_each_query_head(k, q), _head_for_each_query_head(v, q)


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


def _head_for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Each query head selects its own tiles, so a shared head of keys or values is copied for each."""
    if x.ndim != 4 or q.ndim != 4 or not 0 < x.shape[2] < q.shape[2]:
        return x
    if q.shape[2] % x.shape[2]:
        raise ValueError(f"the {x.shape[2]} heads of k and v must divide the {q.shape[2]} heads of q")
    return x.repeat_interleave(q.shape[2] // x.shape[2], 2)


def _checked_segments(
    lengths: Sequence[int] | None, gate: Tensor | None, text_tokens: int, text_mask: Tensor | None
) -> tuple[int, ...]:
    """The segments that are not empty."""
    if lengths is None:
        return ()
    if gate is None or text_mask is not None:
        raise ValueError("coarse_segments shapes the coarse term: it needs a gate, and takes no text_mask")
    if any(length < 0 for length in lengths) or sum(lengths) != text_tokens:
        raise ValueError(
            f"coarse_segments must be lengths that sum to text_tokens={text_tokens}, got {tuple(lengths)}"
        )
    return tuple([as_integer(length) for length in lengths if length > 0])

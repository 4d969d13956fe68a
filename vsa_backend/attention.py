"""Video Sparse Attention: checking a call, and deciding whether it is dense. ops/stages.py has what each mode does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.attention import dense_int8
from vsa_backend.ops.backend import check_backend, choose_backend, padded_head_dim, quantises_dense
from vsa_backend.ops.checks import check_operands, checked_k, checked_tiling, flat_shape, refuse_gradients
from vsa_backend.ops.coarse import coarse_term, spread
from vsa_backend.ops.grouping import order_of
from vsa_backend.ops.mean import block_mean
from vsa_backend.ops.stages import Inputs, run_stages
from vsa_backend.ops.standard_form import autocast, standard_form, with_logits_times, with_scale
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, Selection, in_millionths, kept_tiles
from vsa_backend.tiles import Shape, Tiling, as_grid, as_integer
from vsa_backend.torch_backend.attention import sdpa

MODES = ("vsa", "grouped", "pooled")

# Tokens. Below this, launching a mode's stages takes longer than dense attention does (docs/performance.md).
DENSE_WINS_BELOW = {"vsa": 8192, "pooled": 8192, "grouped": 14_000}

Selector = Callable[[Tensor, Tensor, Shape, int, bool, str], Selection]  # as `select_tiles`
DenseAttention = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]  # as `sdpa`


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
    tolerance: float | None = None,
) -> Tensor:
    """Attention in which each tile of 64 queries sees only the tiles of keys that score best.

    Args:
        q, k, v: [batch, tokens, heads, head_dim], video tokens in raster order. Views are read in place.
            k and v may have fewer heads, each shared by a run of q's (grouped-query attention).
            In "grouped" mode they may have another number of tokens, of which `text_tokens` are text too.
        grid: the video's (frames, height, width) in tokens. "grouped" needs none, and takes tokens in any order.
        sparsity: the share of tiles dropped, 0.875 by default.
        top_k: the number of tiles kept, in place of `sparsity`. In "grouped" mode both give the mean of a head's rows.
        gate: shaped like q; scales the coarse term, attention between the tile means. None means no such term.
        mode: "vsa" for weights trained with VSA, whose tiles are 4x4x4 cubes. "grouped" for stock weights: a tile
            holds tokens that are alike, and each dropped tile stays in the softmax as one corrected mean key.
            "pooled" keeps such keys, uncorrected, for cubes.
        backend: "triton", "torch", or "auto" for Triton on a GPU.
        text_tokens: how many of the tokens are text. They see, and are seen by, every token.
        text_first: whether the text comes before the video.
        text_mask: bool [batch, text_tokens], false for padding that no query may see.
        scale: multiplies the logits, in place of head_dim ** -0.5.
        coarse_segments: lengths that sum to `text_tokens`, for FastH3. Each such segment of the text is cut into runs
            of 64, which join the coarse term as tiles, and the gate then applies to the text too.
        precision: "int8" attends in INT8 and FP8, for inference. None or "native" is the inputs' dtype.
        tolerance: in "grouped" mode, in place of `sparsity`. Each head keeps the fewest tiles with which the
            relative L2 error of a sample of its queries stays within this.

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
    q, k, v = standard_form(q, k, v, None)
    gate = None if gate is None else autocast(gate)
    _check_mode(mode, gate)
    check_operands(q, k, v, gate, text_tokens, any_lengths=mode == "grouped")
    check_backend(backend)
    q, k = with_scale(scale, q, k)
    tiling = checked_tiling(q, _video_shape(grid, mode, q, text_tokens), text_tokens, text_first, text_mask)
    tiles = (Tiling((k.shape[1] - text_tokens,)) if mode == "grouped" else tiling).video_tiles
    inputs = Inputs(
        q=q, k=k, v=v, gate=gate, text_mask=text_mask, grid=() if mode == "grouped" else tiling.grid,
        text_tokens=text_tokens, text_first=text_first, mode=mode, backend=backend,
        top_k=_top_k(sparsity, top_k, tolerance, mode, tiles),
        tolerance=0 if tolerance is None else in_millionths(tolerance),
        int8=precision is not None and read_precision(precision) == "int8",
    )  # fmt: skip
    return attend(inputs, segments=_checked_segments(coarse_segments, gate, text_tokens, text_mask)).out


class Result(NamedTuple):
    out: Tensor
    lengths: Tensor | None  # of the rows, where they may differ: int32 [batch, heads, query tiles]


def attend(
    x: Inputs, *, selector: Selector | None = None, segments: Sequence[int] = (), dense: DenseAttention = sdpa
) -> Result:
    """Run a call that has been checked. This is the one place that decides whether it is dense.

    Args:
        selector: chooses among the cubes, in place of their means' scores.
        segments: the lengths, all above 0, of the parts of the text that join the coarse term.
        dense: runs a call that keeps every tile, unless the INT8 kernel does.
    """
    if torch.is_autocast_enabled(x.q.device.type):
        x = x._replace(q=autocast(x.q), k=autocast(x.k), v=autocast(x.v))
        x = x if x.gate is None else x._replace(gate=autocast(x.gate))
    if x.int8:
        refuse_gradients(x.q, x.k, x.v, x.gate)
    is_dense, lengths = x.top_k == x.keys.video_tiles, None
    term = coarse_term(x, segments) if x.gate is not None and (is_dense or segments) else None
    if not is_dense:
        out, _, lengths = run_stages(prepared(x if term is None else x._replace(coarse=term.video), selector))
    elif x.int8 and quantises_dense(x.q.device):
        y = _on_a_backend(x)
        out = dense_int8(y.q, y.k, y.v, y.text_mask, y.text_tokens, y.text_first, y.backend)
    else:
        out = dense(x.q, x.k, x.v, key_mask(x.keys, x.text_mask))
    if out.shape[3] != x.q.shape[3]:
        out = out[..., : x.q.shape[3]]

    if term is not None and x.gate is not None:
        if is_dense:
            out = out + x.gate * spread(term.video, x.queries)
        if term.text is not None:
            text = x.queries.text
            out = out.slice_scatter(out[:, text] + x.gate[:, text] * term.text, 1, text.start, text.stop)
    return Result(out, lengths)


def prepared(x: Inputs, selector: Selector | None = None) -> Inputs:
    """With its backend, and with what is made outside the stages: the grouped order, or a selector's selection."""
    x = _on_a_backend(x)
    if x.mode == "grouped":
        if x.order is not None:
            return x
        group = partial(order_of, x.q, x.k, x.text_tokens, x.text_first, backend=x.backend)
        if x.q.shape[1] == x.k.shape[1]:
            return x._replace(order=group("both"))
        return x._replace(order=group("queries"), key_order=group("keys"))
    if selector is None:
        return x
    q_mean, k_mean = (block_mean(x.keys.video_of(y), x.grid, backend=x.backend) for y in (x.q, x.k))
    selection = selector(q_mean, k_mean, tuple(x.grid), x.top_k, x.mode == "pooled", x.backend)
    return x._replace(indices=selection.indices, counts=selection.counts)


def _on_a_backend(x: Inputs) -> Inputs:
    """With the backend chosen, and for the kernels with each head padded to a size that they take."""
    dim = x.q.shape[3]
    size = padded_head_dim(x.mode, dim)
    backend = choose_backend(x.backend, x.q.device, x.q.dtype, size)
    if backend == "torch" or size == dim:
        return x._replace(backend=backend)
    q, k, v = (F.pad(y, (0, size - dim)) for y in (*with_logits_times((size / dim) ** 0.5, x.q, x.k), x.v))
    return x._replace(q=q, k=k, v=v, backend=backend)


def key_mask(tiling: Tiling, text_mask: Tensor | None) -> Tensor | None:
    """What dense attention takes for `text_mask`: [batch, 1, 1, tokens]."""
    if text_mask is None:
        return None
    return F.pad(text_mask, (tiling.text.start, tiling.tokens - tiling.text.stop), value=True)[:, None, None]


def _video_shape(grid: Sequence[int] | None, mode: str, q: Tensor, text_tokens: int) -> Shape:
    if grid is not None:
        return as_grid(grid)
    if mode != "grouped":
        raise ValueError(
            f"mode={mode!r} needs grid=(frames, height, width) in tokens. Only mode='grouped' needs none"
        )
    return flat_shape(q, text_tokens)


def _check_mode(mode: str, gate: Tensor | None) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be 'grouped', 'vsa' or 'pooled', got {mode!r}")
    if mode != "vsa" and gate is not None:
        raise ValueError(f"mode={mode!r} takes no gate: leave it out, or use mode='vsa'")


def _top_k(sparsity: float | None, top_k: int | None, tolerance: float | None, mode: str, tiles: int) -> int:
    if tolerance is not None:
        if sparsity is not None or top_k is not None:
            raise ValueError("a tolerance chooses each head's sparsity: give it without sparsity and top_k")
        if mode != "grouped":
            raise ValueError(
                f"a tolerance needs mode='grouped', got mode={mode!r}. Give that mode a sparsity"
            )
        return 0
    if top_k is None:
        return kept_tiles(DEFAULT_SPARSITY if sparsity is None else sparsity, tiles)
    if sparsity is not None:
        raise ValueError(f"give sparsity or top_k, not both (got {sparsity} and {top_k})")
    return checked_k(top_k, tiles, "top_k")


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

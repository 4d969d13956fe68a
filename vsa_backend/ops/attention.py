"""Attention over the kept tiles, and exact dense attention on the same kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, implementation, without_autocast
from vsa_backend.ops.checks import (
    check_alike,
    check_operands,
    check_shape,
    checked_selection,
    checked_tiling,
    flat_shape,
    refuse_gradients,
)
from vsa_backend.ops.registration import define_op
from vsa_backend.ops.stages import Inputs, empty_lse, run_stages
from vsa_backend.ops.standard_form import autocast, head_for_each_query_head, standard_form, with_scale
from vsa_backend.precision import read_precision
from vsa_backend.problem import Attended
from vsa_backend.selection import Selection
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.attention import sdpa


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int] | int | None,
    selection: Selection,
    *,
    gate: Tensor | None = None,
    coarse: Tensor | None = None,
    pooled: tuple[Tensor, Tensor] | None = None,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    backend: str = "auto",
    scale: float | None = None,
    precision: str | None = None,
    return_lse: bool = False,
) -> Any:
    """Each query attends to the tokens of its tile's kept tiles.

    Args:
        q, k, v, text_tokens, text_first, text_mask, backend, scale, precision: as in `video_sparse_attention`.
            k and v may have fewer heads than q and, with no grid, another number of tokens.
        grid: the video's grid, whose tiles are cubes. With None, or the sequence's length, they are runs of 64 tokens.
        selection: [batch, heads, query tiles, width], of which the first two may be 1 or left out. With a grid, an
            index that names no tile counts as padding. With None, only -1 does.
        gate, coarse: add `gate * coarse[tile]` to each video token. `coarse` is [batch, query tiles, heads, head_dim].
        pooled: a key and a value for each key tile, [batch, key tiles, heads, head_dim]. They stand in for a dropped
            tile, with the log of its size added to the logit.
        return_lse: whether to return the natural log of each query's softmax denominator too.

    Returns:
        A tensor shaped like q, with zeros for a query that has no key. With `return_lse`, that and the log-sum-exp:
        fp32 [batch, heads, tokens], with -inf for such a query. Both have gradients.

    Raises:
        ValueError: if the shapes do not agree, or only one of `gate` and `coarse` is given.
        RuntimeError: if a row of the selection holds a wrong index or one twice, which on a GPU fails an assertion
            there, or if "int8" is asked for gradients.

    Example:
        >>> from vsa_backend.ops import Selection
        >>> q, k, v = torch.randn(3, 1, 256, 2, 64)
        >>> own_tile = Selection.from_mask(torch.eye(4).bool())
        >>> block_sparse_attention(q, k, v, None, own_tile).shape
        torch.Size([1, 256, 2, 64])
    """
    q, k, v = standard_form(q, k, v, None)
    gate = None if gate is None else autocast(gate)
    check_operands(q, k, v, gate, text_tokens, any_lengths=grid is None)
    shape = flat_shape(q, text_tokens) if grid is None else grid
    queries = checked_tiling(q, shape, text_tokens, text_first, text_mask)
    keys = Tiling((k.shape[1] - text_tokens,)) if grid is None else queries
    selection = checked_selection(
        selection, q, queries.video_tiles, keys.video_tiles, may_overhang=grid is not None
    )
    if (gate is None) != (coarse is None):
        raise ValueError("gate and coarse go together: give both or neither")

    coarse = None if coarse is None else _checked_rows("coarse", coarse, queries, q)
    if pooled is None:
        (q, k), k_mean, v_mean = with_scale(scale, q, k), None, None
    else:
        k_mean, v_mean = (_checked_rows("pooled", head_for_each_query_head(x, q), keys, q) for x in pooled)
        q, k, k_mean = with_scale(scale, q, k, k_mean)
    int8 = precision is not None and read_precision(precision) == "int8"
    if int8:
        refuse_gradients(q, k, v, gate, coarse, k_mean, v_mean)
    inputs = Inputs(
        q=q, k=k, v=v, gate=gate, text_mask=text_mask, indices=selection.indices, counts=selection.counts,
        coarse=coarse, k_mean=k_mean, v_mean=v_mean, grid=() if grid is None else queries.grid,
        text_tokens=text_tokens, text_first=text_first, int8=int8, returns_lse=return_lse,
        backend=choose_backend(backend, q.device, q.dtype, q.shape[3]),
    )  # fmt: skip
    out, lse, _ = run_stages(inputs)
    return (out, (lse * math.log(2)).masked_fill(lse.isposinf(), -math.inf)) if return_lse else out


def _checked_rows(name: str, x: Tensor, tiling: Tiling, q: Tensor) -> Tensor:
    """`x` has one for each video tile."""
    shape = len(q), tiling.video_tiles, *q.shape[2:]
    check_shape(name, x, shape, "[batch, tiles, heads, head_dim]", q.device)
    return x.to(q.dtype)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, *, backend: str = "auto"
) -> Tensor:
    """Exact dense self-attention, with a backward that repeats bit for bit. On long sequences cuDNN is faster.

    Args:
        q, k, v: [batch, tokens, heads, head_dim].
        causal: whether each query sees only the keys up to its own.
        backend: "triton", "auto", or "torch", which is PyTorch's scaled_dot_product_attention.

    Returns:
        A tensor shaped like q.

    Raises:
        ValueError: if q, k and v differ in shape, dtype or device.

    Example:
        >>> q, k, v = torch.randn(3, 1, 100, 2, 64)
        >>> torch.allclose(flash_attention(q, k, v, causal=True)[:, 0], v[:, 0])
        True
    """
    check_alike(q=q, k=k, v=v)
    if choose_backend(backend, q.device, q.dtype, q.shape[-1]) == "torch":
        return sdpa(q, k, v, causal=causal)
    return _dense_op(q, k, v, causal)[0]


class _DenseInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool


class _DenseOutputs(NamedTuple):
    out: Tensor
    lse: Tensor


_dense_op = define_op(
    "flash_attention",
    _DenseInputs,
    _DenseOutputs,
    forward=lambda x: implementation("triton").dense(*x)[:2],
    backward=lambda grad, _, saved, x: implementation("triton").dense_backward(grad, Attended(*saved), *x),
    fake=lambda x: _DenseOutputs(x.q.new_empty(x.q.shape), empty_lse(x.q)),
)


@torch.library.custom_op("vsa::dense_in_eight_bits", mutates_args=())
def dense_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    text_mask: Tensor | None,
    text_tokens: int,
    text_first: bool,
    backend: str,
) -> Tensor:
    with without_autocast(q.device):
        return implementation(backend).dense_int8(q, k, v, text_mask, text_tokens, text_first)


dense_int8.register_fake(lambda q, *_: q.new_empty(q.shape))

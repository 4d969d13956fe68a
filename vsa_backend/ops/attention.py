"""Attention over the kept tiles, and exact dense attention on the same kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, implementation, without_autocast
from vsa_backend.ops.checks import check_alike, check_shape, checked_tiling
from vsa_backend.ops.registration import define_op
from vsa_backend.ops.stages import Inputs, empty_lse, run_stages
from vsa_backend.problem import Attended
from vsa_backend.selection import Selection, key_tiles_of
from vsa_backend.torch_backend.attention import sdpa


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int] | int,
    selection: Selection,
    *,
    gate: Tensor | None = None,
    coarse: Tensor | None = None,
    pooled: tuple[Tensor, Tensor] | None = None,
    text_tokens: int = 0,
    text_first: bool = False,
    text_mask: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Each query attends to the tokens of its tile's kept tiles.

    Args:
        q, k, v, text_tokens, text_first, text_mask, backend: as in `video_sparse_attention`.
        grid: the video's grid, or the length of a flat sequence, whose tiles are runs of 64 tokens.
        selection: [batch, heads, tiles, width]. An index that names no tile counts as padding.
        gate, coarse: add `gate * coarse[tile]` to each video token. `coarse` is [batch, tiles, heads, head_dim].
        pooled: a key and a value for each tile, each shaped like `coarse`. They stand in for a dropped tile,
            with the log of its size added to the logit.

    Returns:
        A tensor shaped like q, with zeros for a query that has no key.

    Raises:
        ValueError: if the shapes do not agree, or only one of `gate` and `coarse` is given.

    Example:
        >>> q, k, v = torch.randn(3, 1, 256, 2, 64)
        >>> own_tile = topk_select(torch.eye(4).expand(1, 2, 4, 4), 1)
        >>> block_sparse_attention(q, k, v, (4, 8, 8), own_tile).shape
        torch.Size([1, 256, 2, 64])
    """
    check_alike(q=q, k=k, v=v, gate=gate)
    tiling = checked_tiling(q, grid, text_tokens, text_first, text_mask)
    batch, _, heads, dim = q.shape
    tiles = tiling.video_tiles
    check_shape(
        "selection.counts", selection.counts, (batch, heads, tiles), "[batch, heads, tiles]", q.device
    )
    if key_tiles_of(selection) != tiles or selection.indices.shape[-1] == 0:
        raise ValueError(
            f"the selection must choose among the grid's {tiles} tiles, and its indices need a width of at least 1"
        )
    if (gate is None) != (coarse is None):
        raise ValueError("gate and coarse go together: give both or neither")

    def per_tile(name: str, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        check_shape(name, x, (batch, tiles, heads, dim), "[batch, tiles, heads, head_dim]", q.device)
        return x.to(q.dtype)

    k_mean, v_mean = pooled or (None, None)
    inputs = Inputs(
        q=q, k=k, v=v, gate=gate, text_mask=text_mask, indices=selection.indices, counts=selection.counts,
        coarse=per_tile("coarse", coarse), k_mean=per_tile("pooled[0]", k_mean), v_mean=per_tile("pooled[1]", v_mean),
        grid=tiling.grid, text_tokens=text_tokens, text_first=text_first,
        backend=choose_backend(backend, q.device, q.dtype, dim),
    )  # fmt: skip
    return run_stages(inputs)[0]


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
    backward=lambda grad, saved, x: implementation("triton").dense_backward(grad, Attended(*saved), *x),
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

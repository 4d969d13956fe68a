"""QK-norm and rotary position embedding, apart or fused into one pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend
from vsa_backend.ops.checks import check_alike, describe
from vsa_backend.ops.registration import empty_gradients
from vsa_backend.precision import working_dtype


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    rotary: Sequence[Tensor] | None = None,
    start: int | None = None,
    interleaved: bool = True,
    backend: str = "auto",
) -> Tensor:
    """RMSNorm of [batch, tokens, heads, dim], computed in fp32.

    Args:
        weight: [heads * dim] normalises across heads, and [dim] each head by itself.
        rotary: `(cos, sin)` applies `rope`, with `start` and `interleaved`, in the same pass.

    Returns:
        A tensor shaped like x.

    Raises:
        ValueError: if the weight or the tables do not fit x.

    Example:
        >>> rms_norm(torch.full((1, 1, 1, 2), 5.0), torch.tensor([1.0, 3.0]), eps=0).flatten()
        tensor([1., 3.])
    """
    check_alike(x=x)
    heads, dim = x.shape[2:]
    if weight.shape not in ((heads * dim,), (dim,)) or weight.device != x.device:
        raise ValueError(
            f"weight must be ({heads * dim},) to normalise across heads or ({dim},) for each head, "
            f"on {x.device}, got {describe(weight)}"
        )
    cos, sin = (None, None) if rotary is None else _checked_tables(x, rotary, start)
    return _norm_rope(
        x, weight, cos, sin, eps, start or 0, interleaved, choose_backend(backend, x.device, x.dtype, dim)
    )


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    start: int | None = None,
    interleaved: bool = True,
    backend: str = "auto",
) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, where `rotate_half` makes (-b, a) of each pair of channels (a, b).

    Args:
        x: [batch, tokens, heads, dim].
        cos, sin: [rows, dim] or [1 or batch, rows, 1 or heads, dim]. They get no gradient.
        start: the token of the tables' first row, if they cover only a part. Other tokens pass unchanged.
        interleaved: whether pairs are neighbouring channels, or channels i and i + dim / 2.

    Returns:
        A tensor shaped like x.

    Raises:
        ValueError: if the tables do not fit x, or require a gradient.

    Example:
        >>> rope(torch.tensor([[[[1.0, 2.0]]]]), cos=torch.zeros(1, 2), sin=torch.ones(1, 2)).flatten()
        tensor([-2.,  1.])
    """
    check_alike(x=x)
    cos, sin = _checked_tables(x, (cos, sin), start)
    backend = choose_backend(backend, x.device, x.dtype, x.shape[-1])
    return _norm_rope(x, None, cos, sin, 0.0, start or 0, interleaved, backend)


def _checked_tables(x: Tensor, tables: Sequence[Tensor], start: int | None) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, dim = x.shape
    cos, sin = (table[None, :, None] if table.ndim == 2 else table for table in tables)
    fits = cos.ndim == 4 and cos.shape[0] in (1, batch) and cos.shape[2] in (1, heads) and cos.shape[3] == dim
    if not fits or dim % 2 or sin.shape != cos.shape or cos.device != x.device or sin.device != x.device:
        raise ValueError(
            f"cos and sin must be [rows, dim] or [1 or batch, rows, 1 or heads, dim], with an even dim, "
            f"for x {describe(x)}; got {describe(tables[0])} and {describe(tables[1])}"
        )
    rows = cos.shape[1]
    if rows != tokens if start is None else not 0 <= start <= tokens - rows:
        raise ValueError(
            f"rotary tables of {rows} rows with start={start} do not fit {tokens} tokens: "
            "give a row for each token, or `start` for tables that cover a part"
        )
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rotary tables get no gradient here: detach them")
    return cos, sin


def _rotate_half(x: Tensor, interleaved: bool) -> Tensor:
    axis, pairs = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    a, b = x.unflatten(-1, pairs).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def _rotate_(x: Tensor, cos: Tensor, sin: Tensor, start: int, interleaved: bool, transpose: bool) -> None:
    part = x.narrow(1, start, cos.shape[1])
    rotated = -_rotate_half(part * sin, interleaved) if transpose else _rotate_half(part, interleaved) * sin
    part.mul_(cos).add_(rotated)


def _working_copy(x: Tensor) -> Tensor:
    return x.to(working_dtype(x.dtype), memory_format=torch.contiguous_format, copy=True)


def _inverse_rms(rows: Tensor, eps: float) -> Tensor:
    return (rows.square().mean(-1, keepdim=True) + eps).rsqrt()


@torch.library.custom_op("vsa::norm_rope", mutates_args=())
def _norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    eps: float,
    start: int,
    interleaved: bool,
    backend: str,
) -> Tensor:
    tables = [table for table in (cos, sin) if table is not None]
    if backend == "triton":
        from vsa_backend.kernels import norm_rope

        return norm_rope.norm_rope(x, weight, eps, tables, start, interleaved)
    out = _working_copy(x)
    if weight is not None:
        rows = out.view(-1, len(weight))
        rows.mul_(_inverse_rms(rows, eps)).mul_(weight)
    if tables:
        _rotate_(out, tables[0], tables[1], start, interleaved, transpose=False)
    return out.to(x.dtype)


@torch.library.custom_op("vsa::norm_rope_backward", mutates_args=())
def _norm_rope_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    tables: list[Tensor],
    eps: float,
    start: int,
    interleaved: bool,
    backend: str,
) -> list[Tensor]:
    if backend == "triton":
        from vsa_backend.kernels import norm_rope

        return norm_rope.norm_rope_backward(grad, x, weight, eps, tables, start, interleaved)
    grad = _working_copy(grad)
    if tables:
        _rotate_(grad, tables[0], tables[1], start, interleaved, transpose=True)
    if weight is None:
        return [grad.to(x.dtype)]
    rows, normed = grad.view(-1, len(weight)), _working_copy(x).view(-1, len(weight))
    scale = _inverse_rms(normed, eps)
    grad_weight = (rows * normed.mul_(scale)).sum(0)
    rows.mul_(weight).sub_(normed * (rows * normed).mean(-1, keepdim=True)).mul_(scale)
    return [grad.to(x.dtype), grad_weight.to(weight.dtype)]


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, weight, cos, sin, *ctx.constants = inputs
    ctx.save_for_backward(x, weight, cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, cos, sin = ctx.saved_tensors
    grads = _norm_rope_backward(grad, x, weight, [] if cos is None else [cos, sin], *ctx.constants)
    return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))


_norm_rope.register_fake(lambda x, *_: x.new_empty(x.shape))
_norm_rope_backward.register_fake(lambda grad, x, weight, *_: empty_gradients(x, weight))
_norm_rope.register_autograd(_backward, setup_context=_save)

"""RMSNorm and rotary embedding of q or k in one pass, forward and backward. A program holds one token's heads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import Strided, strided
from vsa_backend.kernels.launch import launch

# The backward has this many programs a sample. Each sums the weight's gradient over its tokens.
BACKWARD_PROGRAMS = 1024


class Form(NamedTuple):
    """What the kernels are compiled for."""

    heads: tl.constexpr
    padded_heads: tl.constexpr
    dim: tl.constexpr
    norm_heads: tl.constexpr  # heads that one mean square spans: all, or 1
    table_heads: tl.constexpr  # heads that have rotary tables of their own: all, or 1
    interleaved: tl.constexpr


@triton.jit
def _heads_at(x: Strided, token: tl.tensor, form: Form, HEADS: tl.constexpr) -> tl.tuple:
    """Pointers [padded heads or 1, dim] to the first HEADS heads of a token, and which of them exist."""
    head = tl.arange(0, 1 if HEADS == 1 else form.padded_heads)[:, None]
    first = x.base + tl.program_id(1).to(tl.int64) * x.batch_stride + token.to(tl.int64) * x.token_stride
    return first + head.to(tl.int64) * x.head_stride + tl.arange(0, form.dim)[None, :], head < HEADS


@triton.jit
def _read(x: Strided, token: tl.tensor, form: Form, HEADS: tl.constexpr) -> tl.tensor:
    pointers, exists = _heads_at(x, token, form, HEADS)
    return tl.load(pointers, mask=exists, other=0.0).to(tl.float32)


@triton.jit
def _write(x: Strided, token: tl.tensor, form: Form, heads: tl.tensor) -> None:
    pointers, exists = _heads_at(x, token, form, form.heads)
    tl.store(pointers, heads, mask=exists)


@triton.jit
def _norm_mean(x: tl.tensor, form: Form) -> tl.tensor:
    total = tl.sum(x, 1, keep_dims=True)
    if form.norm_heads > 1:
        total = tl.sum(total, 0, keep_dims=True)
    return total / (form.norm_heads * form.dim)


@triton.jit
def _rotate_half(x: tl.tensor, form: Form) -> tl.tensor:
    """(a, b) becomes (-b, a) in each pair of channels."""
    HEADS: tl.constexpr = x.shape[0]
    if form.interleaved:
        a, b = x.reshape(HEADS, form.dim // 2, 2).split()
        rotated = tl.join(-b, a).reshape(HEADS, form.dim)
    else:
        a, b = x.reshape(HEADS, 2, form.dim // 2).permute(0, 2, 1).split()
        rotated = tl.join(-b, a).permute(0, 2, 1).reshape(HEADS, form.dim)
    return rotated


@triton.jit
def _rotate(
    x: tl.tensor, tables: tl.tuple, row: tl.tensor, rows: tl.tensor, form: Form, TRANSPOSE: tl.constexpr
) -> tl.tensor:
    """Tokens that the tables have no row for pass unchanged."""
    if (row >= 0) & (row < rows):
        cos = _read(tables[0], row, form, form.table_heads)
        sin = _read(tables[1], row, form, form.table_heads)
        x = x * cos + (-_rotate_half(x * sin, form) if TRANSPOSE else _rotate_half(x, form) * sin)
    return x


@triton.jit(do_not_specialize=["start", "rows"])
def _norm_rope(
    x: Strided,
    out: Strided,
    weight: Strided,
    eps: tl.tensor,
    tables: tl.tuple,
    start: tl.tensor,
    rows: tl.tensor,
    form: Form,
) -> None:
    token = tl.program_id(0)
    heads = _read(x, token, form, form.heads)
    if weight is not None:
        heads *= tl.rsqrt(_norm_mean(heads * heads, form) + eps) * _read(weight, token, form, form.norm_heads)
    if tables is not None:
        heads = _rotate(heads, tables, token - start, rows, form, False)
    _write(out, token, form, heads)


@triton.jit(do_not_specialize=["start", "rows", "length"])
def _norm_rope_backward(
    x: Strided,
    grad_out: Strided,
    grad_x: Strided,
    grad_weight: Strided,
    length: tl.tensor,
    weight: Strided,
    eps: tl.tensor,
    tables: tl.tuple,
    start: tl.tensor,
    rows: tl.tensor,
    form: Form,
) -> None:
    total = tl.zeros([form.padded_heads, form.dim], tl.float32)
    token = tl.program_id(0)
    while token < length:
        grad = _read(grad_out, token, form, form.heads)
        if tables is not None:
            grad = _rotate(grad, tables, token - start, rows, form, True)
        if weight is not None:
            heads = _read(x, token, form, form.heads)
            scale = tl.rsqrt(_norm_mean(heads * heads, form) + eps)
            normed = heads * scale
            total += grad * normed
            grad *= _read(weight, token, form, form.norm_heads)
            grad = (grad - normed * _norm_mean(grad * normed, form)) * scale
        _write(grad_x, token, form, grad)
        token += tl.num_programs(0)
    if weight is not None:
        _write(grad_weight, tl.program_id(0), form, total)


def _broadcast(x: Tensor) -> Strided:
    """A four-dimensional tensor that repeats along its dimensions of size 1."""
    x = strided(x).base
    return Strided(x, *(stride * (size > 1) for size, stride in zip(x.shape[:3], x.stride(), strict=False)))


def _run(
    kernel: triton.JITFunction,
    programs: int,
    arguments: tuple,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    tables: list[Tensor],
    start: int,
    interleaved: bool,
) -> None:
    batch, _, heads, dim = x.shape
    padded_heads = triton.next_power_of_2(heads)
    norm_heads = 1 if weight is None else len(weight) // dim
    rows, table_heads = tables[0].shape[1:3] if tables else (0, 1)
    form = Form(*map(tl.constexpr, (heads, padded_heads, dim, norm_heads, table_heads, interleaved)))
    launch(
        kernel, (programs, batch), x.device,
        strided(x), *arguments, None if weight is None else _broadcast(weight.view(1, 1, -1, dim)), eps,
        tuple(map(_broadcast, tables)) or None, start, rows, form,
        num_warps=min(max(padded_heads * dim // 512, 1), 16),  # 16 channels a thread
    )  # fmt: skip


def norm_rope(
    x: Tensor, weight: Tensor | None, eps: float, tables: list[Tensor], start: int, interleaved: bool
) -> Tensor:
    out = x.new_empty(x.shape)
    _run(_norm_rope, x.shape[1], (strided(out),), x, weight, eps, tables, start, interleaved)
    return out


def norm_rope_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    tables: list[Tensor],
    start: int,
    interleaved: bool,
) -> list[Tensor]:
    """The gradient of x and then, if there is one, that of the weight."""
    batch, length, heads, dim = x.shape
    programs = min(length, BACKWARD_PROGRAMS)
    grad_x, shares = x.new_empty(x.shape), x.new_empty((batch, programs, heads, dim), dtype=torch.float32)
    arguments = strided(grad), strided(grad_x), strided(shares), length
    _run(_norm_rope_backward, programs, arguments, x, weight, eps, tables, start, interleaved)
    return [grad_x] if weight is None else [grad_x, shares.view(-1, len(weight)).sum(0).to(weight.dtype)]

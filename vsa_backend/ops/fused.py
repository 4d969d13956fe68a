"""The work between the products of Wan's block and decoder, in plain PyTorch and through kernels. Not public.

These are for inference outside `torch.compile`, so they are functions, which cost less to call than custom ops.
"""

from functools import cache
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vsa_backend.ops.backend import KERNEL_DTYPES, device_obstacle
from vsa_backend.precision import FP8_MAX, SMALLEST_RANGE, working_dtype


class Forms(NamedTuple):
    """In which forms the next layers want their input."""

    wide: bool = False
    rounded: bool = False


class Rows(NamedTuple):
    """An input of linear layers. A form that was not wanted has no elements."""

    wide: Tensor  # [..., channels] in the model's dtype. If not wanted, only the channels are missing
    rounded: Tensor  # [rows, channels] in E4M3
    scales: Tensor  # [rows, 1] in fp32


class Vectors(NamedTuple):
    """What a block scales, shifts and gates its rows by. A modulation is the sum of the first two."""

    table: Tensor  # [1, modulations, channels]
    timestep: Tensor  # [batch, tokens, modulations, channels], expanded from a contiguous tensor
    weight: Tensor | None = None  # [channels], of the norm that is not modulated
    bias: Tensor | None = None


class Sum(NamedTuple):
    """x + gated * the modulation `gate` + plain, each [batch, tokens, channels]."""

    x: Tensor
    gated: Tensor | None = None
    gate: int = 0
    plain: Tensor | None = None


class Norm(NamedTuple):
    """A layer norm, and the forms of its result."""

    forms: Forms
    eps: float
    shift: int | None  # the modulation that shifts, which the scale follows. None takes the weight and bias


class Update(NamedTuple):
    """What LoRAs add to a product: low_rank @ up.T * scale."""

    low_rank: Tensor  # [rows, rank]
    up: Tensor  # [columns, rank]
    scale: float


WIDE, ROUNDED = Forms(wide=True), Forms(rounded=True)
_NO_NORM = Norm(Forms(), 0.0, None)


def has_kernels(x: Tensor) -> bool:
    return x.is_cuda and x.dtype != torch.float64 and device_obstacle(x.device) is None


@cache
def _kernels() -> ModuleType:
    from vsa_backend.kernels.fused import rows  # needs Triton

    return rows


def rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """In FP8, with the fp32 scale [rows, 1] of each row. Inductor fuses this into the norm or GELU before it."""
    scale = rows.abs().amax(1, keepdim=True).float().clamp(min=SMALLEST_RANGE) / FP8_MAX
    return (rows / scale).to(torch.float8_e4m3fn).contiguous(), scale


def add_and_norm(
    terms: Sum, vectors: Vectors, norm: Norm = _NO_NORM, *, keep: bool = True
) -> tuple[Sum, Rows]:
    """The sum, as one term if it is to be kept and else as it was, and its norm, for which it is not rounded."""
    x, gated, gate, plain = terms
    x = x.contiguous()
    out = _empty_rows(x, norm.forms)
    total = torch.empty_like(x) if keep else None
    result = terms if total is None else Sum(total)
    if has_kernels(x):
        gated, plain = (None if y is None else y.expand_as(x).contiguous() for y in (gated, plain))
        _kernels().add_and_norm((x, gated, gate, plain), total, vectors, norm.shift, norm.eps, out)
        return result, out

    dtype = working_dtype(x.dtype)

    def modulation(index: int) -> Tensor:
        return vectors.table[:, index].to(dtype) + vectors.timestep[:, :, index].to(dtype)

    x = x.to(dtype)
    if gated is not None:
        x = x + gated * modulation(gate)
    if plain is not None:
        x = x + plain
    if total is not None:
        total.copy_(x)
    if any(norm.forms):
        normed = functional.layer_norm(x, x.shape[-1:], eps=norm.eps)
        if norm.shift is not None:
            normed = normed * (1 + modulation(norm.shift + 1)) + modulation(norm.shift)
        elif vectors.weight is not None and vectors.bias is not None:
            normed = normed * vectors.weight + vectors.bias
        _fill(out, normed)
    return result, out


def gelu(x: Tensor, forms: Forms, *, in_place: bool = False) -> Rows:
    """Its tanh form. `in_place` lets the wide form take x's memory."""
    x = x.contiguous()
    out = _empty_rows(x, forms, x if in_place and forms.wide else None)
    if has_kernels(x):
        _kernels().activate_and_round(x, True, out)
    else:
        _fill(out, functional.gelu(x.to(working_dtype(x.dtype)), approximate="tanh"))
    return out


def as_rows(x: Tensor, forms: Forms) -> Rows:
    """x is its own wide form, which is there whether it is wanted or not."""
    if not forms.rounded:
        return _empty_rows(x, forms, x)
    if torch.compiler.is_compiling() or (x.requires_grad and torch.is_grad_enabled()) or not has_kernels(x):
        return Rows(x, *rounded(x.reshape(-1, x.shape[-1])))
    out = _empty_rows(x, forms, x)
    _kernels().activate_and_round(x.contiguous(), False, out)
    return out


def add_update(x: Tensor, update: Update | None) -> Tensor:
    """x plus the LoRAs' update. It adds in place if x has the update's dtype."""
    if update is None:
        return x
    return x.to(update.up.dtype).addmm_(update.low_rank, update.up.T, alpha=update.scale)


def scale_product(
    x: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, update: Update | None = None
) -> Tensor:
    """Finishes a product [rows, columns] that was taken with unit scales, in its own memory if it can.

    The scales are [rows, 1] and [columns, 1]. A LoRA update is added in the same pass over x.
    """
    if torch.compiler.is_compiling() or x.requires_grad or not has_kernels(x):
        scaled = (x * row_scales).mul_(column_scales.T)
        return add_update((scaled if bias is None else scaled.add_(bias)).to(x.dtype), update)
    from vsa_backend.kernels.fused import product

    update = update and update._replace(up=update.up.contiguous())
    product.scale_product(x, (row_scales.contiguous(), column_scales.contiguous()), bias, update)
    return x


def add_norm_silu(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    total: Tensor | None = None,
    gamma: Tensor | None = None,
    activated: Tensor | None = None,
) -> None:
    """Write x + bias + residual to `total`, and the SiLU of that sum's RMS norm, times `gamma`, to `activated`.

    Either output may be left out, and `total` may be `x`. All are contiguous, with the channels last.
    `bias` and `gamma` are [channels], in fp32 or wider. Only the outputs are rounded to 16 bits.
    """
    if has_kernels(x) and x.dtype in KERNEL_DTYPES:
        from vsa_backend.kernels.fused import pixels

        pixels.add_norm_silu(x, bias, residual, total, gamma, activated)
        return
    for frame in range(len(x)):  # one at a time, since the steps in fp32 would take much memory
        summed = x[frame] + bias
        if residual is not None:
            summed += residual[frame]
        if total is not None:
            total[frame] = summed
        if activated is not None:
            assert gamma is not None
            activated[frame] = functional.silu(
                functional.normalize(summed, dim=-1) * (len(gamma) ** 0.5 * gamma)
            )


def _empty_rows(x: Tensor, forms: Forms, wide: Tensor | None = None) -> Rows:
    *leading, channels = x.shape
    if wide is None:
        wide = x.new_empty((*leading, channels if forms.wide else 0))
    rows = x.numel() // channels if forms.rounded else 0
    return Rows(
        wide,
        x.new_empty((rows, channels), dtype=torch.float8_e4m3fn),
        x.new_empty((rows, 1), dtype=torch.float32),
    )


def _fill(out: Rows, values: Tensor) -> None:
    if out.wide.numel() > 0:
        out.wide.copy_(values)
    if out.rounded.numel() > 0:
        rows, scales = rounded(values.flatten(0, -2))
        out.rounded.copy_(rows)
        out.scales.copy_(scales)

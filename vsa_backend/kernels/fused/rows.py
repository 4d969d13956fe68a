"""The work between the products of a Wan block, which `ops/fused.py` defines. A program holds one row.

Which steps to take is an argument, not a constant. The branches cost nothing beside the memory traffic, and a
model then needs three compilations: `_add_and_norm`, and `_activate_and_round` at its two widths.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend import precision
from vsa_backend.kernels.launch import has_fp8, launch

FP8_MAX, SMALLEST_RANGE = tl.constexpr(precision.FP8_MAX), tl.constexpr(precision.SMALLEST_RANGE)
# GELU's tanh form is x / (1 + 2^(x (GELU_LINEAR + GELU_CUBIC x^2))).
GELU_LINEAR = tl.constexpr(-2 * math.sqrt(2 / math.pi) / math.log(2))
GELU_CUBIC = tl.constexpr(0.044715 * GELU_LINEAR.value)

# The most channels of a row that a warp holds.
NORM_WARP_CHANNELS = 1024
ROUND_WARP_CHANNELS = 2048
NORM_REGISTERS = 128  # so that two programs of 8 warps fit a multiprocessor


@triton.jit
def _read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _modulation(table: tl.tensor, timestep: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return _read(table + offsets, inside) + _read(timestep + offsets, inside)


@triton.jit
def _store_scale(scale_pointer: tl.tensor, magnitudes: tl.tensor) -> tl.tensor:
    """Returns the factor that takes the row into the range of FP8."""
    scale = tl.maximum(tl.max(magnitudes), SMALLEST_RANGE) / FP8_MAX
    tl.store(scale_pointer, scale)
    return 1 / scale


@triton.jit(do_not_specialize=["gate", "adds_plain", "keeps", "shift", "writes_wide", "writes_rounded"])
def _add_and_norm(
    x: tl.tensor,
    gated: tl.tensor,
    plain: tl.tensor,
    total: tl.tensor,
    table: tl.tensor,
    timestep: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    wide: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    gate: tl.tensor,
    adds_plain: tl.tensor,
    keeps: tl.tensor,
    shift: tl.tensor,
    writes_wide: tl.tensor,
    writes_rounded: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """`gate` and `shift` are rows of the table, or -1 for none."""
    token, sample = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    row = sample * tl.num_programs(0) + token
    timestep += sample * batch_stride + token * token_stride
    # Without the hint, FP8 is stored 16 channels a thread, and the row is regrouped through shared memory for it.
    channels = tl.max_contiguous(tl.arange(0, PADDED), 8)
    start, inside = row * WIDTH, channels < WIDTH

    values = _read(x + start + channels, inside)
    if gate >= 0:
        update = _read(gated + start + channels, inside)
        values += update * _modulation(table, timestep, gate * WIDTH + channels, inside)
    if adds_plain != 0:
        values += _read(plain + start + channels, inside)
    if keeps != 0:
        tl.store(total + start + channels, values, mask=inside)

    if writes_wide + writes_rounded != 0:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
        if shift >= 0:
            values *= 1 + _modulation(table, timestep, (shift + 1) * WIDTH + channels, inside)
            values += _modulation(table, timestep, shift * WIDTH + channels, inside)
        elif weight is not None:
            values = values * _read(weight + channels, inside) + _read(bias + channels, inside)
        if writes_wide != 0:
            tl.store(wide + start + channels, values, mask=inside)
        if rounded is not None:  # noqa: SIM102 (decided when compiling, and the next when running)
            if writes_rounded != 0:
                factor = _store_scale(scales + row, tl.abs(values))
                tl.store(rounded + start + channels, (values * factor).to(tl.float8e4nv), mask=inside)


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    return tl.fdiv(x, 1 + tl.exp2(x * (GELU_LINEAR + GELU_CUBIC * x * x)))


@triton.jit(do_not_specialize=["activates", "writes_wide", "writes_rounded"])
def _activate_and_round(
    x: tl.tensor,
    wide: tl.tensor,
    rounded: tl.tensor,
    scales: tl.tensor,
    activates: tl.tensor,
    writes_wide: tl.tensor,
    writes_rounded: tl.tensor,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """The row is held in pieces. Padded to a power of two, it would take up to twice the exponentials."""
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, PIECE)
    offsets = row * WIDTH + channels

    pieces: tl.tuple = ()
    for i in tl.static_range(PIECES):
        pieces += (_read(x + offsets + i * PIECE, channels < WIDTH - i * PIECE),)
    if activates != 0:
        activated: tl.tuple = ()
        for i in tl.static_range(PIECES):
            activated += (_gelu(pieces[i]),)
        pieces = activated

    if writes_wide != 0:
        for i in tl.static_range(PIECES):
            tl.store(wide + offsets + i * PIECE, pieces[i], mask=channels < WIDTH - i * PIECE)
    if rounded is not None:  # noqa: SIM102
        if writes_rounded != 0:
            magnitudes = tl.abs(pieces[0])
            for i in tl.static_range(1, PIECES):
                magnitudes = tl.maximum(magnitudes, tl.abs(pieces[i]))
            factor = _store_scale(scales + row, magnitudes)
            for i in tl.static_range(PIECES):
                piece = (pieces[i] * factor).to(tl.float8e4nv)
                tl.store(rounded + offsets + i * PIECE, piece, mask=channels < WIDTH - i * PIECE)


def _power_of_two(least: int) -> int:
    """Triton's own is made for use in kernels too, and is slow on the host."""
    return 1 << (least - 1).bit_length()


def _warps(width: int, warp_channels: int) -> int:
    return min(_power_of_two(math.ceil(width / warp_channels)), 16)


def _if_supported(rounded: Tensor, device: torch.device) -> Tensor | None:
    """Before Ada, Triton refuses even a pointer to E4M3."""
    return rounded if rounded.numel() > 0 or has_fp8(device) else None


def add_and_norm(
    terms: tuple[Tensor, Tensor | None, int, Tensor | None],
    total: Tensor | None,
    vectors: tuple[Tensor, Tensor, Tensor | None, Tensor | None],
    shift: int | None,
    eps: float,
    out: tuple[Tensor, Tensor, Tensor],
) -> None:
    """Fills any `total`, and those of `out` that are not empty. All but the timestep must be contiguous."""
    x, gated, gate, plain = terms
    (batch, tokens, width), device = x.shape, x.device
    table, timestep, weight, bias = vectors
    wide, rounded, scales = out
    launch(
        _add_and_norm, (tokens, batch), device,
        x, *(x if each is None else each for each in (gated, plain, total)),
        table, timestep, *timestep.stride()[:2], weight, bias, wide, _if_supported(rounded, device), scales, eps,
        -1 if gated is None else gate, int(plain is not None), int(total is not None), -1 if shift is None else shift,
        int(wide.numel() > 0), int(rounded.numel() > 0), width, _power_of_two(width),
        num_warps=_warps(width, NORM_WARP_CHANNELS), maxnreg=NORM_REGISTERS,
    )  # fmt: skip


def activate_and_round(x: Tensor, activates: bool, out: tuple[Tensor, Tensor, Tensor]) -> None:
    """Fills those of `out` that are not empty. x must be contiguous. Its wide form is written only if it changes."""
    width, device = x.shape[-1], x.device
    wide, rounded, scales = out
    warps = _warps(width, ROUND_WARP_CHANNELS)
    piece = warps * 32 * 8  # one load of 16 bytes for each thread
    launch(
        _activate_and_round, (x.numel() // width,), device,
        x, wide, _if_supported(rounded, device), scales,
        int(activates), int(activates and wide.numel() > 0), int(rounded.numel() > 0),
        width, piece, math.ceil(width / piece),
        num_warps=warps,
    )  # fmt: skip

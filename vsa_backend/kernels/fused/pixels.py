"""All that lies between two convolutions of Wan's decoder, in one kernel. `ops/fused.py` defines it.

The optional steps are arguments, not constants, so it is compiled only once for each number of channels.
"""

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch

BLOCK = 2048  # values that a program holds


@triton.jit(do_not_specialize=["pixels", "has_residual", "has_total", "has_norm"])
def _add_norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    gamma: tl.tensor,
    activated: tl.tensor,
    pixels: tl.tensor,
    has_residual: tl.tensor,
    has_total: tl.tensor,
    has_norm: tl.tensor,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program takes PIXELS pixels. WIDTH is CHANNELS, rounded up to a power of two."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    # Loaded in the pixels' shape, `bias` and `gamma` need no trip through shared memory.
    channel = tl.broadcast_to(tl.arange(0, WIDTH)[None, :], (PIXELS, WIDTH))
    at, inside = pixel * CHANNELS + channel, (pixel < pixels) & (channel < CHANNELS)

    values = tl.load(x + at, inside, 0).to(tl.float32)
    values += tl.load(residual + at, inside & (has_residual != 0), 0).to(tl.float32)
    values += tl.load(bias + channel, channel < CHANNELS, 0)
    tl.store(total + at, values, inside & (has_total != 0))

    squares = tl.sum(values * values, 1, keep_dims=True)
    normed = values * tl.rsqrt(tl.maximum(squares, 1e-24) * (1 / CHANNELS))
    normed *= tl.load(gamma + channel, channel < CHANNELS, 0)
    tl.store(activated + at, normed * tl.sigmoid(normed), inside & (has_norm != 0))


def add_norm_silu(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    total: Tensor | None,
    gamma: Tensor | None,
    activated: Tensor | None,
) -> None:
    channels = x.shape[-1]
    pixels, width = x.numel() // channels, triton.next_power_of_2(channels)
    at_once = triton.cdiv(BLOCK, width)
    # An absent tensor is replaced by one of its type that the kernel leaves alone. None would compile it again.
    launch(
        _add_norm_silu, (triton.cdiv(pixels, at_once),), x.device,
        x, bias, _or(residual, x), _or(total, x), _or(gamma, bias), _or(activated, x), pixels,
        int(residual is not None), int(total is not None), int(activated is not None), channels, width, at_once,
    )  # fmt: skip


def _or(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    return stand_in if tensor is None else tensor

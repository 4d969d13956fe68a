"""The products q.k of a step, and the logits that they stand for."""

import math

import triton
import triton.language as tl

from vsa_backend.kernels.tensors import TILE

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def in_registers(rows: tl.tensor) -> tl.tensor:
    """`rows`, as the result of a product. Triton keeps that in registers, and a loaded operand in shared memory."""
    slot = tl.arange(0, TILE)
    return tl.dot((slot[:, None] == slot[None, :]).to(rows.dtype), rows).to(rows.dtype)


@triton.jit
def hiding_bias(visible: tl.tensor) -> tl.tensor:
    """The bias that leaves weight only where `visible` is true."""
    return tl.where(visible, 0.0, -float("inf"))


@triton.jit
def logits(rows: tl.tensor, columns: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """(products, scale, shift), of which the base-2 logits with `bias` are products * scale + shift.

    Scaling q or k instead would round it a second time. A bias for whole rows is the shift, which costs less.
    """
    scale: tl.constexpr = LOG2_E * rows.shape[1] ** -0.5
    if bias is None:
        start, shift = None, 0.0
    elif bias.shape[1] == 1:
        start, shift = None, bias * scale
    else:
        start, shift = tl.broadcast_to(bias, TILE, TILE), 0.0
    return tl.dot(rows, columns.T, start), scale, shift

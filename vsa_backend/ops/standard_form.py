"""A call as the stages take it: one dtype, a key head for each query head, and the scale head_dim ** -0.5."""

import math

import torch
from torch import Tensor

from vsa_backend.ops.backend import dtype_under_autocast


def standard_form(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """The same attention, in that form."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    q, k = with_scale(scale, q, head_for_each_query_head(k, q))
    return q, k, head_for_each_query_head(v, q)


def autocast(x: Tensor) -> Tensor:
    dtype = dtype_under_autocast(x)
    return x if x.dtype == dtype else x.to(dtype)


def head_for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    """Each query head selects its own tiles, so a shared head of keys or values is copied for each."""
    if x.ndim != 4 or q.ndim != 4 or not 0 < x.shape[2] < q.shape[2]:
        return x
    if q.shape[2] % x.shape[2]:
        raise ValueError(f"the {x.shape[2]} heads of k and v must divide the {q.shape[2]} heads of q")
    return x.repeat_interleave(q.shape[2] // x.shape[2], 2)


def with_scale(scale: float | None, q: Tensor, *keys: Tensor) -> tuple[Tensor, ...]:
    """q, and then k and any pooled keys."""
    if scale is None or scale == q.shape[-1] ** -0.5:
        return q, *keys
    return with_logits_times(scale * q.shape[-1] ** 0.5, q, *keys)


def with_logits_times(factor: float, q: Tensor, *keys: Tensor) -> tuple[Tensor, ...]:
    """q takes the factor, unless a head would then overflow fp16.

    In such a head, each channel's size is shared evenly between q and k, by a power of two, which rounds nothing. A
    query that still overflows is shrunk to fit: its logits are of the order of 65,504 squared, so one key wins anyway.
    """
    if q.dtype != torch.float16 or abs(factor) <= 1:
        return q * factor, *keys
    q_excess, k_excess = _octaves_over_fp16(q, 1) + math.log2(abs(factor)), _octaves_over_fp16(keys[0], 1)
    octaves = torch.minimum((q_excess - k_excess) / 2, -k_excess).floor().clamp(min=0)
    moved = torch.where(q_excess.amax(3, keepdim=True) > 0, octaves.exp2(), 1)
    wide = q * (factor / moved)
    fitting = wide / _octaves_over_fp16(wide, 3).ceil().clamp(min=0).exp2()
    return fitting.half(), *((k * moved).half() for k in keys)


def _octaves_over_fp16(x: Tensor, dim: int) -> Tensor:
    """log2 of the largest size along `dim`, over fp16's limit. It is finite, and negative for what fits."""
    largest = x.detach().abs().amax(dim, keepdim=True).float().clamp(min=2**-24)
    return (largest / torch.finfo(torch.float16).max).log2()

"""What a model does on a GPU where the kernels cannot run.

There the torch backend is far slower than dense attention. So stock weights run dense, unless that backend was asked
for. Gated weights were trained with sparse attention, and keep it. The op itself always computes what it is asked to.
"""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from vsa_backend.ops.backend import dtype_under_autocast, gpu_obstacle, padded_head_dim


def slow_reason(
    backend: str, mode: str, device: torch.device, dtype: torch.dtype, head_dim: int
) -> str | None:
    """Why "auto" finds no kernels for this attention on a GPU. None if it does, on a CPU, or with another backend."""
    if backend != "auto":
        return None
    return gpu_obstacle(device, dtype, padded_head_dim(mode, int(guard_scalar(head_dim))))


def dense_reason(
    backend: str, mode: str, device: torch.device, dtype: torch.dtype, head_dim: int
) -> str | None:
    """Why a model in this mode runs dense whatever its sparsity and precision, or None if it does not."""
    return None if mode == "vsa" else slow_reason(backend, mode, device, dtype, head_dim)


def given_up_without_kernels(is_gated: bool) -> tuple[str, ...]:
    """The settings that a model gives up where there is a `slow_reason`."""
    return ("precision",) if is_gated else ("sparsity", "precision")


def slow_reason_for(backend: str, mode: str, x: Tensor, head_dim: int) -> str | None:
    """`slow_reason`, for a call whose q is `x` or is projected from it."""
    return slow_reason(backend, mode, x.device, dtype_under_autocast(x), head_dim)


def dense_warning(reason: str) -> str:
    return (
        f"Attention stays dense, as it is without VSA, because the Triton kernels cannot run: {reason}. "
        "The backend 'torch' is sparse on any device, but on a GPU it is much slower than dense attention."
    )


def gated_warning(reason: str) -> str:
    return (
        "This model's gates need sparse attention, so it runs on the torch backend, which on a GPU is much slower "
        f"than dense attention. The Triton kernels cannot run: {reason}."
    )

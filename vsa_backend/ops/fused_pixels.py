"""All that lies between two convolutions of Wan's decoder. Not public, and for inference alone."""

import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.backend import KERNEL_DTYPES, device_obstacle


def add_norm_silu(
    x: Tensor,
    bias: Tensor,
    residual: Tensor | None = None,
    *,
    total: Tensor | None = None,
    gamma: Tensor | None = None,
    activated: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Write x + bias + residual to `total`, and the SiLU of that sum's RMS norm, times `gamma`, to `activated`.

    Either output may be left out, and `total` may be `x`. All are contiguous, with the channels last.
    `bias` and `gamma` are [channels], in fp32 or wider. Only the outputs are rounded to 16 bits.
    """
    if backend == "auto":
        has_kernel = x.is_cuda and x.dtype in KERNEL_DTYPES and device_obstacle(x.device) is None
        backend = "triton" if has_kernel else "torch"
    if backend == "triton":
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
            activated[frame] = F.silu(F.normalize(summed, dim=-1) * (len(gamma) ** 0.5 * gamma))

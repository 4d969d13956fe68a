"""What the commands use of the op. Not public: any release may change these names."""

import torch

from vsa_backend import releases
from vsa_backend.adapting import ONE_DENSE_STEP, is_short
from vsa_backend.attention import DENSE_WINS_BELOW
from vsa_backend.config import (
    Settings,
    Step,
    budget_for,
    checked_settings,
    stored_settings,
)
from vsa_backend.fallback import dense_reason, dense_warning, slow_reason
from vsa_backend.ops import fused
from vsa_backend.ops.backend import (
    WINDOWS_TRITON,
    build_obstacle,
    choose_backend,
    device_obstacle,
    quantises_dense,
)
from vsa_backend.selection import DEFAULT_SPARSITY
from vsa_backend.tiles import Grid, Tiling

__all__ = [
    "DEFAULT_SPARSITY", "DENSE_WINS_BELOW", "ONE_DENSE_STEP", "WINDOWS_TRITON", "Grid", "Settings", "Step", "Tiling",
    "budget_for", "build_obstacle", "checked_settings", "choose_backend", "dense_reason", "dense_warning",
    "describe_gpu", "device_obstacle", "fused", "is_short", "releases", "slow_reason", "stored_settings",
]  # fmt: skip


def describe_gpu(device: torch.device) -> str:
    """Which backend this GPU gets, and what the kernels do on it."""
    name = str(device)
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        name += f", {gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
    if obstacle := device_obstacle(device):
        return (
            f"{name}: stock weights run dense, and gated ones on the slow torch backend. "
            f"The Triton kernels cannot run: {obstacle}."
        )
    from vsa_backend.kernels.launch import has_fp8, has_tma  # needs Triton

    path = "TMA" if has_tma(device) else "pointers"
    values = "FP8" if has_fp8(device) else "16 bits"
    dense = "take it too" if quantises_dense(device) else "stay on SDPA"
    return (
        f"{name}: triton backend, reading tiles through {path}. It covers float16 and bfloat16 at head_dim 64 "
        "and 128, and in grouped mode any up to 128; with other inputs, stock weights run dense. "
        f"Precision int8 has q and k in INT8, and weights and v in {values}; dense steps and layers {dense}."
    )

"""Rehearsing a model's attention on meta tensors, so that its kernels compile while its weights load."""

from typing import NamedTuple

import torch

from vsa_backend.config import Settings, Step, budget_for
from vsa_backend.ops.backend import gpu_obstacle, implementation, padded_head_dim, quantises_dense
from vsa_backend.ops.stages import Inputs, rehearse_stages
from vsa_backend.tiles import Tiling


class Workload(NamedTuple):
    """The attention of one call of a pipeline. The sizes may be rough: few kernels depend on them."""

    settings: Settings
    steps: int
    layers: int
    tiling: Tiling
    heads: int
    head_dim: int
    dtype: torch.dtype


def compile_attention_ahead(workload: Workload, device: torch.device) -> None:
    """Returns at once. It does nothing where the kernels will not run."""
    settings = workload.settings
    if device.type != "cuda" or settings.backend == "torch":
        return
    if gpu_obstacle(device, workload.dtype, padded_head_dim(settings.mode, workload.head_dim)):
        return
    from vsa_backend.kernels.ahead import compiling_ahead  # needs Triton

    with compiling_ahead(device):
        rehearse(workload, device)


def rehearse(workload: Workload, device: torch.device) -> None:
    """What `attend` launches in the workload's layers and steps."""
    kernels, settings = implementation("triton"), workload.settings
    tiling, dim = workload.tiling.in_mode(settings.mode), padded_head_dim(settings.mode, workload.head_dim)
    q = torch.empty(1, tiling.tokens, workload.heads, dim, dtype=workload.dtype, device="meta")
    x = Inputs(
        q=q, k=q, v=q, gate=q if settings.mode == "vsa" else None, grid=() if tiling.is_flat else tiling.grid,
        text_tokens=tiling.text_tokens, text_first=tiling.text_first, mode=settings.mode,
        int8=settings.precision == "int8", backend="triton",
    )  # fmt: skip
    steps = [Step(number, workload.steps) for number in range(workload.steps)]
    budgets = {budget_for(settings, layer, step) for step in steps for layer in range(workload.layers)}
    calls = {(int(budget.top_k(tiling.video_tiles)), int(budget.tolerance)) for budget in budgets}
    sparse = calls - {(tiling.video_tiles, 0)}

    if sparse != calls and x.int8 and quantises_dense(device):
        kernels.dense_int8(q, q, q, None, x.text_tokens, x.text_first)
    if not sparse:
        return
    if settings.mode == "grouped":
        kernels.group_tokens(tiling.video_of(q), tiling.video_of(q), "both")
        x = x._replace(order=q.new_empty((1, workload.heads, tiling.tokens), dtype=torch.int32))
    # Short, middling and long rows have a kernel each. A ramp that spans all three compiles one at its launch.
    for top_k, tolerance in sorted({min(sparse), max(sparse)}):
        rehearse_stages(x._replace(top_k=top_k, tolerance=tolerance))

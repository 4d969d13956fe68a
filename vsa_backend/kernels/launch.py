"""Launch options for every kernel and GPU, in one table."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from triton import JITFunction

from vsa_backend.kernels.ahead import Launch, current_rehearsal, wait_for


class LaunchOptions(NamedTuple):
    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True  # Triton 3.9 announces that the default will change


HOPPER = {
    "_forward": LaunchOptions(4, 3),
    "_query_grads": LaunchOptions(4, 3),
    "_key_grads": LaunchOptions(4, 2),
    "_pooled_key_grads": LaunchOptions(4, 2),
}
# At head_dim 64, a few registers fewer let a third program run on each multiprocessor.
HOPPER_NARROW = HOPPER | {"_forward": LaunchOptions(4, 3, 168), "_query_grads": LaunchOptions(4, 3, 168)}
# INT8 tiles leave shared memory for a third program too. Only the steps that truncate fit these registers.
HOPPER_INT8 = {"maxnreg": 168}
# Without Hopper's matrix instructions the operands live in registers too, so the backward needs eight warps.
OTHER_GPUS = {
    "_forward": LaunchOptions(4, 2),
    "_query_grads": LaunchOptions(8, 2),
    "_key_grads": LaunchOptions(8, 2),
    "_pooled_key_grads": LaunchOptions(8, 2),
    "_add_key_grads": LaunchOptions(8, 2),
}
EVERY_GPU = {
    "_find_bases": LaunchOptions(8, 1),
    "_halve": LaunchOptions(4, 1),
    "_sum_outer_products": LaunchOptions(8, 2),
    "_score_and_bias": LaunchOptions(8, 3),
    "_tile": LaunchOptions(2),
    "_attend_by_tile": LaunchOptions(4, 2),
    "_scale_product": LaunchOptions(8, 2),
    "_mean": LaunchOptions(2),
    "_score": LaunchOptions(4, 1),
    "_top_k": LaunchOptions(1),
    "_rank": LaunchOptions(1),
    "_keep_best": LaunchOptions(1),
    "_find_thresholds": LaunchOptions(1),
    "_sum_by_choice": LaunchOptions(1, 1),
    "_index": LaunchOptions(1, 1),
    "_fill_table": LaunchOptions(1),
    "_pack": LaunchOptions(1),
    "_mark": LaunchOptions(1),
    "_list_marked": LaunchOptions(1),
}
# In `_halve` one program cuts one group, so larger groups get more warps.
LARGE_GROUP = 2048
LARGE = {"ROWS": 512, "BLOCK": 4096, "STAGES": 3, "num_warps": 8}
SMALL = {"ROWS": 128, "BLOCK": 256, "STAGES": 1, "num_warps": 2}


def architecture(device: torch.device) -> int:
    """The compute capability, as in sm_90. The interpreter stands in for Hopper."""
    return _architecture(current_rehearsal.get().device if device.type == "meta" else device)


@cache
def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def has_tma(device: torch.device) -> bool:
    """Whether tiles are read by TMA. sm_120 has it too, but spills registers when it is used."""
    return 90 <= architecture(device) < 120


def is_hopper(device: torch.device) -> bool:
    return architecture(device) == 90


def has_fp8(device: torch.device) -> bool:
    return architecture(device) >= 89


@cache
def _options(name: str, capability: int, dim: int | None) -> dict[str, Any]:
    table = OTHER_GPUS if capability != 90 else HOPPER_NARROW if dim == 64 else HOPPER
    options = table.get(name) or EVERY_GPU.get(name, LaunchOptions())
    return {key: value for key, value in options._asdict().items() if value is not None}


def launch(
    kernel: JITFunction, programs: tuple[int, ...], device: torch.device, *args: Any, **kw: Any
) -> None:
    """Run `kernel` on `device`, which need not be the current one, with its options from the table."""
    keywords = _options(kernel.fn.__name__, architecture(device), kw.get("DIM")) | kw
    if device.type == "meta":
        current_rehearsal.get().launches.append(Launch(kernel, args, keywords))
        return
    wait_for(kernel)
    is_current = device.index is None or device.index == torch.accelerator.current_device_index()
    with nullcontext() if is_current else torch.cuda.device(device):
        kernel.run(*args, grid=programs, warmup=False, **keywords)

"""Launch settings for every kernel and card, in one table."""

from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from triton import JITFunction


class Settings(NamedTuple):
    num_warps: int = 4
    num_stages: int = 3
    maxnreg: int | None = None
    enable_fp_fusion: bool = True  # Triton 3.9 announces that the default will change


HOPPER = {
    "_attend": Settings(4, 3),
    "_query_grads": Settings(4, 3),
    "_key_grads": Settings(4, 2),
    "_pooled_key_grads": Settings(4, 2),
}
# At head_dim 64, a few registers fewer let a third program run on each multiprocessor.
HOPPER_NARROW = HOPPER | {"_attend": Settings(4, 3, 168), "_query_grads": Settings(4, 3, 168)}
# Without Hopper's matrix instructions the operands live in registers too, so the backward needs eight warps.
OTHER_CARDS = {
    "_attend": Settings(4, 2),
    "_query_grads": Settings(8, 2),
    "_key_grads": Settings(8, 2),
    "_pooled_key_grads": Settings(8, 2),
    "_add_key_grads": Settings(8, 2),
}
EVERY_CARD = {
    "_find_bases": Settings(8, 1),
    "_halve": Settings(4, 1),
    "_sum_outer_products": Settings(8, 2),
    "_score_and_bias": Settings(8, 3),
    "_mean": Settings(2),
    "_score": Settings(4, 1),
    "_top_k": Settings(1),
    "_index": Settings(1, 1),
    "_fill_table": Settings(1),
    "_pack": Settings(1),
    "_mark": Settings(1),
    "_list_marked": Settings(1),
}


@cache
def architecture(device: torch.device) -> int:
    """The compute capability, as in sm_90. The interpreter stands in for Hopper."""
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return 10 * major + minor


def has_tma(device: torch.device) -> bool:
    """Whether tiles are read by the copy engine. sm_120 has one too, but spills registers when it is used."""
    return 90 <= architecture(device) < 120


@cache
def _options(name: str, card: int, dim: int | None) -> dict[str, Any]:
    table = OTHER_CARDS if card != 90 else HOPPER_NARROW if dim == 64 else HOPPER
    return (table.get(name) or EVERY_CARD.get(name, Settings()))._asdict()


def launch(
    kernel: JITFunction, programs: tuple[int, ...], device: torch.device, *args: Any, **kw: Any
) -> None:
    """Run `kernel` on `device`, which need not be the current one, with its settings from the table."""
    options = _options(kernel.fn.__name__, architecture(device), kw.get("DIM"))
    elsewhere = device.type == "cuda" and device.index != torch.accelerator.current_device_index()
    with torch.cuda.device(device) if elsewhere else nullcontext():
        kernel.run(*args, grid=programs, warmup=False, **options | kw)

"""Where a pipeline runs, in which precision, how much of it waits in the CPU's memory, and what that costs."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from diffusers import ComponentsManager, ModularPipeline
from diffusers.hooks import apply_group_offloading

from vsa_pipelines.console import UserError
from vsa_pipelines.machine import TORCH_INSTALL
from vsa_pipelines.model.defaults import DTYPES, OFFLOADS
from vsa_pipelines.model.kinds import authors_dtype
from vsa_pipelines.model.source import ModelSource

GIB = 2**30
FULL_SIZE = 500_000_000  # parameters in a transformer; the smallest released one has 1.3 billion

# Estimates, on the generous side: a block's activations for each token and channel, and a tiled decode.
_ACTIVATION_BYTES = 64
_DECODE_BYTES = 4 * GIB


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    offload: str

    def __str__(self) -> str:
        offload = "" if self.offload == "none" else f", {self.offload} offload"
        return f"{self.device}, {str(self.dtype).removeprefix('torch.')}{offload}"

    def move(self, pipe: Any) -> None:
        match self.offload:
            case "none":
                pipe.to(self.device)
            case _ if isinstance(pipe, ModularPipeline):
                self._offload_components(pipe.components)
            case "model":
                pipe.enable_model_cpu_offload(device=self.device)
            case "group":
                pipe.enable_group_offload(self.device, offload_type="leaf_level", exclude_modules=["vae"])
            case "sequential":  # accelerate's own form of this fails on UMT5's tied embeddings (1.16)
                pipe.enable_group_offload(self.device, offload_type="leaf_level")

    def _offload_components(self, components: dict[str, Any]) -> None:
        """A modular pipeline has no offloading methods."""
        models = {name: part for name, part in components.items() if isinstance(part, torch.nn.Module)}
        if self.offload == "model":
            manager = ComponentsManager()
            for name, model in models.items():
                manager.add(name, model)
            # By default it moves out only what the weights need, and leaves no room for the activations.
            manager.enable_auto_cpu_offload(self.device, offload_strategy=lambda hooks, **_: hooks)
            return
        for name, model in models.items():
            if name == "audio_vae" or (name == "vae" and self.offload == "group"):
                model.to(self.device)
            else:
                apply_group_offloading(model, self.device, offload_type="leaf_level")


def choose_placement(
    source: ModelSource,
    tokens: int,
    device: torch.device | str | None,
    dtype: torch.dtype | str | None,
    offload: str,
    quantised: Mapping[str, int] | None = None,
) -> Placement:
    """Fill in what was left to us: None for `device` and `dtype`, "auto" for `offload`.

    `quantised` has the bytes of the parts that are not held in `dtype`.
    """
    device = choose_device(device)
    dtype = _choose_dtype(dtype, device, source)
    if offload not in OFFLOADS:
        raise UserError(f"offload must be one of {', '.join(OFFLOADS)}, got {offload!r}.")
    if device.type == "cpu" and offload not in ("auto", "none"):
        warnings.warn(f"{offload} offload is left out: the weights are on the CPU already.", stacklevel=2)
        offload = "none"
    if offload == "auto" and device.type == "cuda":
        offload = offload_to_fit(source, tokens, dtype, torch.cuda.mem_get_info(device)[0], quantised)
    return Placement(device, dtype, "none" if offload == "auto" else offload)


def offload_to_fit(
    source: ModelSource,
    tokens: int,
    dtype: torch.dtype,
    free: int,
    quantised: Mapping[str, int] | None = None,
) -> str:
    """The fastest offload under which the weights and the work should fit in `free` bytes."""
    weights, work = weight_bytes(source, dtype, quantised), work_bytes(source, tokens)
    if sum(weights) + work <= free:
        return "none"
    return "model" if max(weights) + work <= free else "group"


def part_dtypes(source: ModelSource, dtype: torch.dtype) -> dict[str, torch.dtype]:
    own = dict.fromkeys(source.kind.float16_parts if dtype == torch.bfloat16 else (), torch.float16)
    own |= dict.fromkeys(source.kind.float32_parts, torch.float32)
    return {part: own.get(part, dtype) for part in source.skeletons}


def weight_bytes(
    source: ModelSource, dtype: torch.dtype, quantised: Mapping[str, int] | None = None
) -> list[int]:
    dtypes = part_dtypes(source, dtype)
    sizes = {name: part.num_parameters() * dtypes[name].itemsize for name, part in source.skeletons.items()}
    return list((sizes | dict(quantised or {})).values())


def work_bytes(source: ModelSource, tokens: int) -> int:
    config = source.transformer.config
    channels = config.num_attention_heads * config.attention_head_dim
    return max(tokens * channels * _ACTIVATION_BYTES, _DECODE_BYTES)


def choose_device(wanted: torch.device | str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if wanted is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(wanted)
    except RuntimeError as error:
        raise UserError(f"{wanted!r} is not a device. Use cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cpu":
        return device
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise UserError(
            f"there is no device {device}: torch {torch.__version__} finds {count} of type {device.type}. "
            "`vsa info` says what this machine has."
        )
    return device


def _choose_dtype(wanted: torch.dtype | str | None, device: torch.device, source: ModelSource) -> torch.dtype:
    if wanted is None:
        if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.float16
        wanted = (
            "float32"
            if device.type == "cpu"
            else authors_dtype(source.kind.class_name, source.transformer.config)
        )
    if (name := str(wanted).removeprefix("torch.")) not in DTYPES:
        raise UserError(f"dtype must be one of {', '.join(DTYPES)}, got {wanted!r}.")
    return getattr(torch, name)


def cpu_cost(source: ModelSource, placement: Placement, tokens: int, passes: int) -> str | None:
    """What `passes` transformer passes will take, if this is a full-size model on a CPU."""
    parameters = source.transformer.num_parameters()
    if placement.device.type != "cpu" or parameters < FULL_SIZE:
        return None
    # Two operations for each weight and token. Attention and the VAE come on top.
    minutes = 2 * parameters * tokens * passes / _operations_per_second(placement.dtype) / 60
    duration = f"{minutes / 60:.0f} hours" if minutes >= 120 else f"{max(minutes, 1):.0f} min"
    memory = sum(weight_bytes(source, placement.dtype)) + work_bytes(source, tokens)
    free = psutil.virtual_memory().available
    return (
        f"a {parameters / 1e9:.1f}B model on this CPU will take roughly {duration} or more a video, and "
        f"about {memory / GIB:.0f} GiB of memory ({free / GIB:.0f} GiB are free). Use an NVIDIA GPU with a "
        f"CUDA build of torch ({TORCH_INSTALL}), or leave out --model to try the demo model."
    )


def _operations_per_second(dtype: torch.dtype, size: int = 512) -> float:
    matrix = torch.ones(size, size, dtype=dtype)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        torch.mm(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)

"""`--offload`: moving a pipeline to its device, less what must wait in the CPU's memory."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from diffusers import ComponentsManager, ModularPipeline
from diffusers.hooks import apply_group_offloading

from vsa_pipelines.request import OFFLOADS
from vsa_pipelines.speedups import memory
from vsa_pipelines.speedups.quantize import quantized_bytes
from vsa_pipelines.speedups.speedup import Speedup, Target, attention_width
from vsa_pipelines.speedups.streaming import is_streamed, stream, streamed_modules


class Offload(Speedup):
    values, off, changes_video = OFFLOADS, None, False

    def settled(self, target: Target) -> Self:
        if target.device.type == "cpu" and self.value not in ("auto", "none"):
            warnings.warn(f"{self} offload is left out: the weights are on the CPU already.", stacklevel=2)
            return replace(self, value="none")
        if self.value != "auto":
            return self
        if target.offloading != "none" or target.device.type != "cuda":
            return replace(self, value=target.offloading)
        models = (target.parts[name] for name in target.sizes)
        there_already = sum(
            weight.nbytes for model in models for weight in model.parameters() if weight.is_cuda
        )
        free = memory.free_bytes(target.device) + there_already
        return replace(self, value=offload_to_fit(target, free))

    def obstacle(self, target: Target) -> str | None:
        if target.offloading in ("none", self.value):
            return None
        return f"the pipeline has {target.offloading} offloading already"

    def apply(self, pipe: Any, target: Target) -> None:
        if target.offloading != "none":
            return
        match self.value:
            case "none":
                pipe.to(target.device)
            case "group":
                stream(pipe.components, target.device)
            case _ if isinstance(pipe, ModularPipeline):
                self._offload_components(pipe.components, target.device)
            case "model":
                pipe.enable_model_cpu_offload(device=target.device)
            case _:  # accelerate's sequential offloading fails on UMT5's tied embeddings (1.16)
                # The fused decoder calls none of the VAE's layers, so it needs their weights at hand.
                whole = ["vae"] if "decode" in target.chosen else None
                pipe.enable_group_offload(target.device, offload_type="leaf_level", exclude_modules=whole)

    def _offload_components(self, components: dict[str, Any], device: torch.device) -> None:
        """A modular pipeline has no offloading methods."""
        models = {name: part for name, part in components.items() if isinstance(part, torch.nn.Module)}
        if self.value == "model":
            manager = ComponentsManager()
            for name, model in models.items():
                manager.add(name, model)
            # By default it moves out only what the weights need, and leaves no room for the activations.
            manager.enable_auto_cpu_offload(device, offload_strategy=lambda hooks, **_: hooks)
            return
        for name, model in models.items():
            if name == "audio_vae":
                model.to(device)
            else:
                apply_group_offloading(model, device, offload_type="leaf_level")


def offload_to_fit(target: Target, free: int) -> str:
    """Never `model`: streaming keeps as much on the GPU, and copies nothing back."""
    return "none" if sum(_final_sizes(target).values()) + work_bytes(target) <= free else "group"


def work_bytes(target: Target) -> int:
    """The room to leave beside the weights."""
    transformers = target.transformers.values()
    passes = (memory.pass_bytes(each, target.tokens * attention_width(each)) for each in transformers)
    return max(*passes, memory.TILED_DECODE_BYTES)


def least_bytes(target: Target) -> Callable[[int], int]:
    """For a number of tokens, the memory below which not even streaming can work."""
    staying, needs = 0, []
    for name, size in _final_sizes(target).items():
        part = target.parts[name]
        if not is_streamed(name):
            staying += size
            continue
        blocks, tables = streamed_modules(part)
        in_blocks, in_tables = [_elements(block) for block in blocks], [_elements(each) for each in tables]
        outside = _elements(part) - _elements(torch.nn.ModuleList(blocks + tables))
        staying += 2 * outside  # these are not quantised
        weights = max([2 * max(in_blocks, default=0), *in_tables]) * size // _elements(part)
        needs.append((weights, attention_width(part) if name in target.transformers else 0))
    return lambda tokens: staying + max(size + tokens * width * memory.LEAST_BYTES for size, width in needs)


def _elements(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _final_sizes(target: Target) -> dict[str, int]:
    sizes = dict(target.sizes)
    if "quantize" in target.chosen:
        sizes |= {name: min(sizes[name], quantized_bytes(part)) for name, part in target.transformers.items()}
    return sizes

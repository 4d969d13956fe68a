"""`--offload`: moving a pipeline to its device, less what must wait in the CPU's memory."""

import warnings
from dataclasses import replace
from typing import Any, Self

import torch
from diffusers import ComponentsManager, ModularPipeline
from diffusers.hooks import apply_group_offloading

from vsa_pipelines.machine import GIB
from vsa_pipelines.request import OFFLOADS
from vsa_pipelines.speedups.quantize import quantized_bytes
from vsa_pipelines.speedups.speedup import Speedup, Target, attention_width

# Estimates, on the generous side: a block's activations for each token and channel, and a tiled decode.
_ACTIVATION_BYTES = 64
_DECODE_BYTES = 4 * GIB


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
        free = torch.cuda.mem_get_info(target.device)[0] + there_already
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
            case _ if isinstance(pipe, ModularPipeline):
                self._offload_components(pipe.components, target.device)
            case "model":
                pipe.enable_model_cpu_offload(device=target.device)
            case _:  # accelerate's sequential offloading fails on UMT5's tied embeddings (1.16)
                # The fused decoder calls none of the VAE's layers, so it needs their weights at hand.
                whole = ["vae"] if self.value == "group" or "decode" in target.chosen else None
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
            if name == "audio_vae" or (name == "vae" and self.value == "group"):
                model.to(device)
            else:
                apply_group_offloading(model, device, offload_type="leaf_level")


def offload_to_fit(target: Target, free: int) -> str:
    """The fastest offload under which the weights and the work should fit in `free` bytes."""
    sizes, work = dict(target.sizes), work_bytes(target)
    if "quantize" in target.chosen:
        sizes |= {name: min(sizes[name], quantized_bytes(part)) for name, part in target.transformers.items()}
    if sum(sizes.values()) + work <= free:
        return "none"
    return "model" if max(sizes.values()) + work <= free else "group"


def work_bytes(target: Target) -> int:
    width = max(map(attention_width, target.transformers.values()))
    return max(target.tokens * width * _ACTIVATION_BYTES, _DECODE_BYTES)

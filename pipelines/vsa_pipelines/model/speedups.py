"""What makes a pipeline faster besides sparse attention, and which of it a model and a machine can have."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from vsa_backend._internal import DENSE_WINS_BELOW, device_obstacle
from vsa_backend.models import settings_of
from vsa_backend.models._internal import transformers_of
from vsa_pipelines.console import UserError
from vsa_pipelines.model.caching import Cache, enable_cache
from vsa_pipelines.model.choosing import Model
from vsa_pipelines.model.compiling import compile_blocks
from vsa_pipelines.model.decoding import decode_in_bf16
from vsa_pipelines.model.fp8 import multiply_in_fp8, multiplying_obstacle
from vsa_pipelines.model.kinds import PipelineKind
from vsa_pipelines.model.presets import ATTENTION, FAST, OFF, Preset, as_options
from vsa_pipelines.model.schedulers import scheduler_for

FEWEST_CACHED_STEPS = 12  # of `fast`


@dataclass(frozen=True)
class Speedups:
    cache: Cache | None = None
    quantizes: bool = False
    decodes_fast: bool = False
    compiles: bool = False

    @classmethod
    def of(cls, options: Mapping[str, str]) -> "Speedups":
        cache = options.get("cache", "none")
        return cls(
            cache=None if cache == "none" else Cache.parse(cache),
            quantizes=options.get("quantize") == "fp8",
            decodes_fast=options.get("decode") == "fast",
            compiles=options.get("compile") == "on",
        )

    @property
    def approximations(self) -> dict[str, str]:
        """As options: those that change the video."""
        values = self.cache, self.quantizes and "fp8", self.decodes_fast and "fast"
        return {
            name: str(value)
            for name, value in zip(("cache", "quantize", "decode"), values, strict=True)
            if value
        }

    def apply(self, pipe: Any, kind: PipelineKind, device: torch.device, dtype: torch.dtype) -> None:
        """After the LoRAs and `apply_vsa`, and before the pipeline moves to `device` or is offloaded."""
        if self.quantizes:
            for transformer in transformers_of(pipe).values():
                multiply_in_fp8(transformer, device, dtype)
        if self.decodes_fast:
            decode_in_bf16(pipe.vae)
        if self.compiles:
            compile_blocks(pipe, kind, under_hooks=self.cache is not None and self.cache.hooks_blocks)
        if self.cache is not None:
            enable_cache(pipe, self.cache)


def fitted(
    preset: Preset, options: Mapping[str, str], model: Model, device: torch.device, steps: int
) -> Preset:
    """`preset` with the speed-ups in `options`.

    An option that cannot work is an error. Such a part of the preset is left out, with a warning.
    """
    for name, value in options.items():
        if value not in OFF and (obstacle := _obstacle(name, value, model, device)):
            raise UserError(f"--{name} {value} cannot be used: {obstacle}.")
    is_fast = preset.name == FAST.name
    for name, value in preset.speedups.items():
        if name in options or value in OFF:
            continue
        if reason := _obstacle(name, value, model, device) or (is_fast and _why_no_gain(name, device, steps)):
            preset = leaving_out(preset, name, reason)
    if is_fast and steps < FEWEST_CACHED_STEPS:  # one dense step, since the share is rounded up
        preset = replace(preset, without_gates={**preset.without_gates, "dense_fraction": 0.01})
    if is_fast and device.type == "cuda" and (tokens := math.prod(model.grid)) < DENSE_WINS_BELOW["grouped"]:
        _warn(preset, "its ramp and INT8", f"dense attention is faster for a video of {tokens:,} tokens")
        preset = replace(preset, attention={}, without_gates={"sparsity": 0})
    return replace(preset, speedups={**preset.speedups, **options})


def leaving_out(preset: Preset, name: str, reason: str) -> Preset:
    speedups = dict(preset.speedups)
    _warn(preset, f"--{name} {speedups.pop(name)}", reason)
    return replace(preset, speedups=speedups)


def _warn(preset: Preset, what: str, reason: str) -> None:
    who = "this run" if preset.name is None else f"preset {preset.name}"
    warnings.warn(f"{who} leaves out {what}: {reason}.", stacklevel=3)


def _obstacle(name: str, value: str, model: Model, device: torch.device) -> str | None:
    match name:
        case "cache":
            return Cache.parse(value).obstacle(model.kind, scheduler_for(model.source, model.settings))
        case "quantize" if any(file.path.suffix.lower() == ".gguf" for file in model.transformers.values()):
            return "GGUF weights are quantised already"
        case "quantize":
            return multiplying_obstacle(device)
        case "decode" if not model.kind.class_name.startswith("Wan"):
            return "it is for Wan's VAE alone"
        case "decode" if device.type == "cuda" and not torch.cuda.is_bf16_supported(
            including_emulation=False
        ):
            return "this GPU has no bf16"
    return None


def _why_no_gain(name: str, device: torch.device, steps: int) -> str | None:
    if name == "cache":
        return f"{steps} steps are too few to skip any" if steps < FEWEST_CACHED_STEPS else None
    if device.type != "cuda":
        return "it saves time only on a GPU"
    return "Triton cannot run here" if name == "compile" and device_obstacle(device) else None


def describe_preset(preset: Preset, pipe: Any) -> str:
    settings = {name: getattr(settings_of(pipe), name) for name in ATTENTION}
    return f"Preset {preset.name}: {as_options({**settings, **preset.speedups})}"

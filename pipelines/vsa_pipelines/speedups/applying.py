"""`apply_preset`: choosing what can work in a pipeline on this machine, and applying it."""

import importlib
import math
import os
import warnings
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModularPipeline

from vsa_backend import apply_vsa
from vsa_backend._internal import Settings
from vsa_backend.models import settings_of
from vsa_backend.models._internal import (
    adapt_to_calls,
    compile_ahead,
    execution_device,
    keeps_its_sparsity,
    offloading_lifted,
    offloading_of,
    transformers_of,
)
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.machine import choose_device
from vsa_pipelines.presets import Preset, read_preset
from vsa_pipelines.request import PART_OF, Attention, Request, as_options
from vsa_pipelines.speedups.speedup import Speedup, Target

_USUAL_GRID, _USUAL_STEPS = (21, 30, 52), 50  # Wan at 480x832x81
_QUANTISED_LAYERS = {
    "Fp8Linear": "FP8",
    "Fp8ProductLinear": "FP8",
    "GGUFLinear": "GGUF",
    "ComfyLinear": "ComfyUI",
}


@dataclass(frozen=True)
class Applied:
    """What `apply_preset` chose, and what it left out. Printing it says so in words."""

    preset: str | None
    chosen: Mapping[str, Speedup]  # by name, in the order of applying
    left_out: Mapping[str, str] = field(default_factory=dict)  # why, by name
    attention: Settings | None = None  # None until there is a pipeline

    def in_call(self, steps: int) -> dict[str, Speedup]:
        """Those that a call of so many steps uses. Offloading is how the pipeline lies, and not a call's."""
        return {name: each for name, each in self.chosen.items() if each.acts_in(steps) and name != "offload"}

    def __str__(self) -> str:
        attention = {} if self.attention is None else vars(self.attention) | {"backend": None}
        lines = [f"Preset {self.preset or 'none'}: {as_options(attention | dict(self.chosen))}"]
        lines += [f"Left out {name}: {reason}." for name, reason in self.left_out.items()]
        if any(each.adapts for each in self.chosen.values()):
            lines.append("A call with few steps or a short video leaves out what would gain it nothing.")
        return "\n".join(lines)


def apply_preset(
    pipe: Any,
    preset: str | os.PathLike[str] | None = "fast",
    *,
    cache: str | None = None,
    quantize: str | None = None,
    decode: str | None = None,
    compile: bool | None = None,
    offload: str | None = None,
    device: torch.device | str | None = None,
    **settings: Any,
) -> Applied:
    """Give a pipeline sparse attention and a preset's speed-ups, in place. Then call it as before.

    What depends on a call's steps, size or scheduler is decided in each call. A second `apply_preset` changes what
    it and its preset name, and keeps the rest.

    Args:
        pipe: any pipeline that `apply_vsa` takes, with its LoRAs and any offloading.
        preset: "fast", a preset's file, or None. The other arguments override it.
        cache, quantize, decode: as the options of `vsa generate`, such as "taylor:3", "fp8" and "fast".
        compile: whether to compile the transformer's blocks. The first call then takes longer.
        offload: as that option, which also moves the pipeline to `device`. By default it stays where it is.
        device: where it will run. By default that is where it is, or the GPU if it is still on the CPU.
        settings: `fuse`, whether to run Wan's blocks in fused kernels, and those of `apply_vsa`, such as `sparsity`.
            Give a `checkpoint` or a `selector` to `apply_vsa` itself, first.

    Returns:
        A record with `attention`, `chosen` and `left_out`, which has a reason for each name. It prints as text.

    Raises:
        TypeError: if the pipeline is not supported.
        ValueError: if an argument is wrong, or cannot work here. The pipeline is then unchanged.

    Example:
        >>> from vsa_pipelines import apply_preset
        >>> applied = apply_preset(pipe, "fast", quantize="none", decode="native", compile=False)
        >>> str(applied.chosen["cache"])
        'taylor:3'
    """
    if not isinstance(pipe, DiffusionPipeline | ModularPipeline):
        raise TypeError(
            f"apply_preset takes a pipeline, got a {type(pipe).__name__}. apply_vsa takes that too."
        )
    if others := [name for name in settings if PART_OF.get(name) not in ("attention", "speedups")]:
        raise UserError(
            f"apply_preset has no setting {others[0]}. It takes the speed-ups and attention's settings."
        )
    speedups = {
        "cache": cache,
        "quantize": quantize,
        "decode": decode,
        "compile": compile,
        "offload": offload,
    }
    options = from_keywords(**speedups, **settings, device=device)
    applied = apply_request(pipe, read_preset(preset), options)
    # A call of any size takes the same kernels, or fewer.
    for transformer in transformers_of(pipe).values():
        compile_ahead(transformer, _USUAL_STEPS, _USUAL_GRID, _device_of(pipe, options.machine.device))
    return applied


def from_keywords(**keywords: Any) -> Request:
    """Python has objects where a command line has text: True for "on", and torch's devices and dtypes."""
    for name, value in keywords.items():
        if isinstance(value, torch.device | torch.dtype):
            keywords[name] = str(value).removeprefix("torch.")
        elif PART_OF.get(name) == "speedups" and speedup_class(name).off == "off" and value is not None:
            if not isinstance(value, bool):
                raise UserError(f"{name} must be True or False, got {value!r}.")
            keywords[name] = "on" if value else "off"
    return Request.of(**keywords)


def speedup_class(name: str) -> type[Speedup]:
    return getattr(importlib.import_module(f"{__package__}.{name}"), name.capitalize())


def choose(target: Target, preset: Preset, options: Request) -> Applied:
    """Changes nothing. An option that cannot work is an error, and such a part of the preset is left out."""
    chosen: dict[str, Speedup] = {}
    left_out: dict[str, str] = {}
    target, earlier = replace(target, options=options.speedups, chosen=chosen), target.earlier
    for name, text in vars(preset.request.speedups.overridden_by(options.speedups)).items():
        kind, is_option = speedup_class(name), name in options.speedups.stated()
        try:
            asked = None if text in (None, kind.off) else kind.parse(name, text)
        except UserError as error:
            raise UserError(str(error) if is_option else f"{preset.name}: {error}") from error
        if name in earlier and (text is None or not kind.can_be_removed):
            if is_option and text == kind.off:
                raise UserError(f"{name} {earlier[name]} cannot be undone. Load the pipeline again.")
            chosen[name] = earlier[name]
        elif asked is not None:
            adapts = preset.is_fast and not is_option
            speedup = replace(asked, adapts=adapts).settled(target)
            reason = (adapts and speedup.why_no_gain(target)) or speedup.obstacle(target)
            if not reason:
                chosen[name] = speedup
            elif is_option:
                raise UserError(f"--{name} {text} cannot be used: {reason}.")
            else:
                left_out[name] = reason
    return Applied(preset.name, chosen, left_out)


def apply_request(pipe: Any, preset: Preset, options: Request) -> Applied:
    """The apply stage, for `apply_preset`, `load_pipeline` and the commands."""
    target = _target_of(pipe, options.machine.device)
    applied = choose(target, preset, options)
    target = replace(target, chosen=applied.chosen)
    placing, left_out = applied.chosen.get("offload"), dict(applied.left_out)
    with as_user_error(), offloading_lifted(pipe):
        _apply_attention(pipe, preset, options.attention)
        for speedup in reversed(list(target.earlier.values())):
            speedup.remove(pipe)
        kept: dict[str, Speedup] = {}
        for transformer in target.transformers.values():  # not on the pipeline: another one may share them
            transformer._vsa_speedups = kept
        for name, speedup in applied.chosen.items():
            if speedup is not placing:
                if untouched := speedup.apply(pipe, target):
                    left_out[f"some of {name}"] = untouched
                kept[name] = speedup
    if placing is not None:  # last, since its hooks would drop any later ones after one video
        placing.apply(pipe, target)

    for name, value in preset.request.video.stated().items():
        left_out[name] = f"the call decides that, so pass it {value!r}"
    who = "this run" if preset.name is None else f"preset {preset.name}"
    for name, reason in left_out.items():
        if name not in applied.left_out or speedup_class(name).alternative not in applied.chosen:
            warnings.warn(f"{who} leaves out {name}: {reason}.", stacklevel=3)
    return replace(applied, left_out=left_out, attention=settings_of(pipe))


def _apply_attention(pipe: Any, preset: Preset, options: Attention) -> None:
    if not preset.is_fast:
        apply_vsa(pipe, **preset.request.attention.overridden_by(options).stated())
        return
    fast = preset.request.attention
    apply_vsa(pipe, **Attention(precision=fast.precision).overridden_by(options).stated())
    adapting = {"precision"}
    if not keeps_its_sparsity(pipe):  # only now is it known whether the weights have gates
        apply_vsa(pipe, **fast.overridden_by(options).stated())
        adapting |= {"dense_fraction"} if options.tolerance else {"dense_fraction", "sparsity"}
    adapt_to_calls(pipe, adapting - options.stated().keys())


def _device_of(pipe: Any, wanted: str | None) -> torch.device:
    place = execution_device(pipe)
    return choose_device(wanted) if wanted or place.type == "cpu" else place


def _target_of(pipe: Any, device: str | None) -> Target:
    transformers = transformers_of(pipe)
    parts = {name: part for name, part in pipe.components.items() if part is not None} | dict(transformers)
    modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    layers = {type(layer).__name__ for part in transformers.values() for layer in part.modules()}
    return Target(
        pipeline=type(pipe),
        parts=parts,
        device=_device_of(pipe, device),
        sizes={name: sum(weight.nbytes for weight in part.parameters()) for name, part in modules.items()},
        formats=frozenset(_QUANTISED_LAYERS[name] for name in layers & _QUANTISED_LAYERS.keys()),
        tokens=math.prod(_USUAL_GRID),
        offloading=offloading_of(pipe),
        earlier=ChainMap(*(vars(each).get("_vsa_speedups", {}) for each in modules.values())),
    )

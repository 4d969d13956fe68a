"""A pipeline's call: the model's settings as its defaults, and what diffusers leaves undone around it."""

import functools
import hashlib
import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers import LTXConditionPipeline, ModularPipeline, WanVideoToVideoPipeline
from diffusers.pipelines.ltx.pipeline_ltx_condition import linear_quadratic_schedule

from vsa_pipelines.model import ltx2
from vsa_pipelines.model.caching import reset_cache
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.fastwan import FastWanScheduler
from vsa_pipelines.model.kinds import PipelineKind

# What pipelines call each setting. One that is not listed has the same name; each takes only some.
_ARGUMENT_NAMES = {
    "steps": ("num_inference_steps",),
    "guidance": ("guidance_scale",),
    "guidance_2": ("guidance_scale_2",),
    "text_length": ("max_sequence_length",),
    "fps": ("fps", "frame_rate"),
}
# A default that gives way when the caller passes the other argument.
_GIVES_WAY_TO = {"negative_prompt": "negative_prompt_embeds", "guidance_scale_2": "guidance_scale"}


def with_defaults(stock: Any, defaults: Defaults) -> Any:
    """A subclass of `stock` under the same name, so that `save_pretrained` still writes a stock pipeline."""
    call = _modular_call if issubclass(stock, ModularPipeline) else _call
    members = {
        "__call__": functools.wraps(stock.__call__)(
            lambda *args, **kwargs: call(stock, defaults, *args, **kwargs)
        ),
        # pickle cannot name this class.
        "__reduce__": lambda pipe: (_empty_pipeline, (stock, defaults), vars(pipe)),
        "__module__": stock.__module__,
    }
    if call is _call:
        members["progress_bar"] = functools.wraps(stock.progress_bar)(
            lambda *args, **kwargs: _progress_bar(stock, *args, **kwargs)
        )
    return type(stock.__name__, (stock,), members)


def change_defaults(pipe: Any, kind: PipelineKind, defaults: Defaults) -> None:
    """Of a loaded pipeline: its size, steps, guidance and negative prompt."""
    pipe.__class__ = with_defaults(getattr(diffusers, kind.class_name), defaults)
    if "guider" in pipe.components and defaults.guidance is not None:
        pipe.guider = pipe.guider.new(guidance_scale=defaults.guidance)


def _empty_pipeline(stock: Any, defaults: Defaults) -> Any:
    return object.__new__(with_defaults(stock, defaults))


def _call(stock: Any, defaults: Defaults, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    signature = inspect.signature(stock.__call__)
    given = signature.bind(pipe, *args, **kwargs).arguments
    del given["self"]
    if isinstance(pipe.scheduler, FastWanScheduler):
        pipe.scheduler.generator = given.get("generator")
    if isinstance(pipe, WanVideoToVideoPipeline):  # it overlooks a VAE's patches, which the demo model's has
        pipe.vae_scale_factor_spatial = pipe.vae.config.scale_factor_spatial
    arguments = {
        name: value
        for setting, value in defaults.stated().items()
        for name in _ARGUMENT_NAMES.get(setting, (setting,))
        if name in signature.parameters and given.get(_GIVES_WAY_TO.get(name, "")) is None
    }
    arguments |= given
    if ltx2.is_ltx2(stock.__name__):
        is_distilled = defaults.sampler == ltx2.SAMPLER
        arguments |= ltx2.call_arguments(pipe.transformer.config, is_distilled, arguments) | given
    if isinstance(pipe, LTXConditionPipeline) and defaults.flow_shift and given.get("timesteps") is None:
        arguments["timesteps"] = _shifted_timesteps(arguments["num_inference_steps"], defaults.flow_shift)
    if (arguments.get("guidance_scale_2") or 0) > 1:
        # Wan guides neither expert unless the first one's scale is above 1. This one rounds to 1 in float32.
        arguments["guidance_scale"] = max(arguments["guidance_scale"], math.nextafter(1, 2))
    reset_cache(pipe)
    with _seeded_by(given.get("generator")):
        return stock.__call__(pipe, **arguments)


def _modular_call(stock: Any, defaults: Defaults, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    """H3's, which counts the noise levels, with the last zero."""
    arguments = {name: getattr(defaults, name) for name in ("height", "width", "num_frames")}
    arguments["num_inference_steps"] = (defaults.steps or 0) + 1
    with _seeded_by(kwargs.get("generator")):
        return stock.__call__(pipe, *args, **arguments | kwargs)


def _shifted_timesteps(steps: int, shift: float) -> list[float]:
    """LTXConditionPipeline gives its scheduler timesteps, and a scheduler's shift would move only the sigmas."""
    sigmas = linear_quadratic_schedule(steps)
    return (1000 * shift * sigmas / (1 + (shift - 1) * sigmas)).tolist()


def _progress_bar(stock: Any, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline opens its bar just before the first step, so this is where to tell the scheduler which that is.

    Many pipelines leave the scheduler to look the timestep up, and it errs where two round to the same number.
    """
    if hasattr(pipe.scheduler, "set_begin_index") and hasattr(pipe, "num_timesteps"):
        pipe.scheduler.set_begin_index(len(pipe.scheduler.timesteps) - pipe.num_timesteps)
    return stock.progress_bar(pipe, *args, **kwargs)


@contextmanager
def _seeded_by(generator: torch.Generator | list[torch.Generator] | None) -> Iterator[None]:
    """Seeds PyTorch's global generators from the caller's, which does not advance, and restores them afterwards.

    Most pipelines hand their generator neither to a scheduler that adds noise nor to LTX's VAE, which adds some too.
    """
    if generator is None:
        yield
        return
    generators = generator if isinstance(generator, list) else [generator]
    digest = hashlib.sha256(b"".join(each.get_state().numpy().tobytes() for each in generators)).digest()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count() if accelerator else 0)
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        torch.manual_seed(int.from_bytes(digest[:8]))
        yield

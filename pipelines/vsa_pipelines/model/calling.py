"""Making a model's settings the defaults of its pipeline's call."""

import functools
import inspect
from typing import Any

import diffusers
from diffusers import ModularPipeline, WanVideoToVideoPipeline

from vsa_pipelines.model import ltx2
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
    if ltx2.is_ltx2(stock.__name__):
        arguments |= ltx2.call_arguments(
            pipe.transformer.config, defaults.sampler == ltx2.SAMPLER, arguments | given
        )
    return stock.__call__(pipe, **arguments | given)


def _modular_call(stock: Any, defaults: Defaults, pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    """H3's, which counts the noise levels, with the last zero."""
    arguments = {name: getattr(defaults, name) for name in ("height", "width", "num_frames")}
    arguments["num_inference_steps"] = (defaults.steps or 0) + 1
    return stock.__call__(pipe, *args, **arguments | kwargs)

"""A pipeline's call: a video's settings as its arguments, and what diffusers leaves undone around it."""

import functools
import hashlib
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from vsa_pipelines.model.families.model import Model
from vsa_pipelines.request import Video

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


def call(pipe: Any, model: Model, video: Video, /, *args: Any, **kwargs: Any) -> Any:
    """The pipeline's own call. Its other arguments override the video's settings."""
    stock_call = getattr(diffusers, model.pipeline).__call__
    signature = inspect.signature(stock_call)
    given = signature.bind(pipe, *args, **kwargs).arguments
    del given["self"]
    given |= given.pop("kwargs", {})  # a modular pipeline names none
    arguments = {
        name: value
        for setting, value in video.stated().items()
        for name in _ARGUMENT_NAMES.get(setting, (setting,))
        if name in signature.parameters and given.get(_GIVES_WAY_TO.get(name, "")) is None
    }
    arguments |= given
    arguments |= model.call_arguments(pipe, video, arguments, given)
    with _seeded_by(given.get("generator")):
        return stock_call(pipe, **arguments)


def with_defaults(model: Model, video: Video) -> Any:
    """The model's pipeline class, with these defaults. It keeps its name, so that it is saved as a stock one."""
    stock = getattr(diffusers, model.pipeline)
    model = replace(model)  # a copy without the cached skeletons, which would be pickled with the pipeline

    class Pipeline(stock):  # type: ignore[misc, valid-type]
        @functools.wraps(stock.__call__)
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return call(self, model, video, *args, **kwargs)

        def progress_bar(self, iterable: Any = None, total: int | None = None) -> Any:
            """A pipeline opens its bar just before the first step, so here the scheduler is told which that is.

            Many pipelines leave it to look the timestep up, and it errs where two round to the same number.
            """
            if hasattr(self.scheduler, "set_begin_index") and hasattr(self, "num_timesteps"):
                self.scheduler.set_begin_index(len(self.scheduler.timesteps) - self.num_timesteps)
            return super().progress_bar(iterable, total)

        def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
            model.save_defaults(Path(save_directory), video)  # first, since diffusers may upload the folder
            return super().save_pretrained(save_directory, *args, **kwargs)

        def __reduce__(self) -> tuple[Any, ...]:  # pickle cannot name this class
            return _empty_pipeline, (model, video), vars(self)

    Pipeline.__name__, Pipeline.__qualname__ = stock.__name__, stock.__qualname__
    Pipeline.__module__ = stock.__module__
    return Pipeline


def _empty_pipeline(model: Model, video: Video) -> Any:
    return object.__new__(with_defaults(model, video))


def guided_by(guider: Any, video: Video) -> Any:
    """HunyuanVideo 1.5 takes its guidance from a part of the pipeline, and not from the call."""
    return guider if video.guidance is None else guider.new(guidance_scale=video.guidance)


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

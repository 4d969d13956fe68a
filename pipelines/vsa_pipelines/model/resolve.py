"""The resolve stage: from a request to a job, with all precedence applied and no weights read.

A value comes from a table's row, else an option, else the preset, else the adapter's folder, else the model.
"""

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial, reduce
from pathlib import Path
from typing import Any, Self

import diffusers
import torch

from vsa_backend._internal import choose_backend, dense_reason, slow_reason
from vsa_pipelines import demo
from vsa_pipelines.console import UserError
from vsa_pipelines.machine import GIB, choose_device
from vsa_pipelines.model.conditions import image_size, read_conditions, video_shape
from vsa_pipelines.model.families import open_model
from vsa_pipelines.model.families.model import Model, check_steps
from vsa_pipelines.model.source import DEMO_NAME, INDEX_FILE
from vsa_pipelines.model.weights.adapters import base_model_of, find_adapter, read_manifest_or_state
from vsa_pipelines.model.weights.user_files import UserFiles, find_files
from vsa_pipelines.presets import Preset, read_defaults
from vsa_pipelines.request import STRENGTH, Attention, Inputs, Request, Video
from vsa_pipelines.speedups.applying import Applied, choose
from vsa_pipelines.speedups.compile import repays_compiling
from vsa_pipelines.speedups.fuse import Fuse
from vsa_pipelines.speedups.memory import free_bytes
from vsa_pipelines.speedups.offload import least_bytes
from vsa_pipelines.speedups.speedup import Target


@dataclass(frozen=True)
class Draft:
    """A request whose model is found, and whose video is settled. It knows nothing of the machine."""

    model: Model
    adapter: Path | None
    defaults: Request  # of the model and the adapter
    preset: Preset
    options: Request
    video: Video  # with nothing left open that the model has a default for

    @property
    def wanted(self) -> Request:
        """What the user said, in options or by a preset."""
        return self.preset.request.overridden_by(self.options)

    @property
    def attention(self) -> Attention:
        """What is still open is decided by `apply_vsa`, which sees the weights."""
        return _in_turn(self.defaults.attention, self.preset.request.attention, self.options.attention)

    @property
    def seed(self) -> int:
        return self.options.inputs.seed or 0

    @cached_property
    def tokens(self) -> int:
        return math.prod(self.model.grid(self.video))

    @property
    def steps(self) -> int:
        """How many run. Redrawing a video runs only the last of them."""
        inputs = self.options.inputs
        return int((self.video.steps or 0) * (1 if inputs.video is None else inputs.strength or STRENGTH))

    @property
    def passes(self) -> int:
        """Of the transformer, for one video."""
        return self.steps * self.model.passes_a_step(self.video)


@dataclass(frozen=True)
class Job(Draft):
    """All that `load` needs, and has been checked as far as it can be without the weights."""

    files: UserFiles
    dtype: torch.dtype
    backend: str  # what `auto` comes to
    target: Target
    speedups: Applied  # as the apply stage will choose them
    read: Callable[[Video, Inputs], dict[str, Any]]  # `read_conditions`, with its latest result kept

    @property
    def device(self) -> torch.device:
        return self.target.device

    @property
    def conditions(self) -> dict[str, Any]:
        """The image or video, as keywords of the call. Rows that follow each other with the same one read it once."""
        return self.read(Video(*self.video.size, self.video.fps), replace(self.options.inputs, seed=None))

    @property
    def compiles(self) -> bool:
        return "compile" in self.speedups.chosen

    @property
    def approximations(self) -> dict[str, str]:
        """As options: the speed-ups that change the video."""
        return {
            name: str(each) for name, each in self.speedups.in_call(self.steps).items() if each.changes_video
        }

    @property
    def placement(self) -> str:
        offload = str(self.speedups.chosen["offload"])
        place = f"{self.device}, {str(self.dtype).removeprefix('torch.')}"
        return place if offload == "none" else f"{place}, {offload} offload"

    def why_dense(self, mode: str) -> str | None:
        """On a GPU without kernels, weights without gates run dense whatever was asked."""
        head_dim = self.model.transformer.config.attention_head_dim
        return dense_reason(self.attention.backend or "auto", mode, self.device, self.dtype, head_dim)

    def fused_if_faster(self) -> Self:
        """Fusing costs nothing, so it is done wherever it can be, unless an option or the preset has decided."""
        wanted, speedup = self.wanted.speedups, Fuse("on")
        if wanted.fuse or wanted.compile or speedup.why_no_gain(self.target) or speedup.obstacle(self.target):
            return self
        return self._with_preset(self.preset.request.with_values(fuse="on"))

    def compiled_if_faster(self, videos: int) -> Self:
        """Compiles only if the run repays it, unless an option or a preset's file has decided."""
        if self.options.speedups.compile or (self.wanted.speedups.compile and not self.preset.is_fast):
            return self
        if repays_compiling(replace(self.target, chosen=self.speedups.chosen), videos * self.passes):
            return self._with_preset(self.preset.request.with_values(compile="on"))
        return self._with_preset(self.preset.request.without("compile")) if self.compiles else self

    def _with_preset(self, request: Request) -> Self:
        preset = replace(self.preset, request=request)
        return replace(self, preset=preset, speedups=choose(self.target, preset, self.options))


@lru_cache(maxsize=1)  # every row of a batch asks, and each override checks the settings again
def _in_turn(*sources: Attention) -> Attention:
    return reduce(Attention.overridden_by, sources)


def resolve(options: Request, preset: Preset) -> Job:
    """For one video. Its image or video is read too, so that a bad one is refused before loading."""
    image, video = options.inputs.image, options.inputs.video
    picture = None if image is None else image_size(image)
    draft = find_model(options, preset, from_image=image is not None, from_video=video is not None)
    job = on_this_machine(for_row(draft, Request(), picture))
    _ = job.conditions
    return job


def find_model(
    options: Request, preset: Preset, *, from_image: bool = False, from_video: bool = False
) -> Draft:
    wanted, weights = preset.request.overridden_by(options), options.weights
    name, adapter, mode = weights.model, weights.adapter, wanted.attention.mode
    wants_stock_weights = mode in ("grouped", "pooled") or wanted.attention.tolerance is not None
    if name is None and adapter is None and not wants_stock_weights:
        adapter = demo.ADAPTER
    folder = None if adapter is None else find_adapter(adapter)
    if folder is not None and (folder / INDEX_FILE).exists():
        warnings.warn(f"{folder} is a whole fine-tuned pipeline, so it is used as the model.", stacklevel=2)
        name, folder = folder, None
    if name is None and folder is not None:
        model = _base_of(folder, weights.revision)
    else:
        model = open_model(DEMO_NAME if name is None else name, weights.revision)

    model = model.starting_from(from_image, from_video)
    defaults = model.defaults()
    if folder is not None:  # an adapter records the sparsity that it was trained for
        defaults = defaults.without("sparsity").overridden_by(read_defaults(folder))
    model.check_release(from_image)
    return Draft(model, folder, defaults, preset, options, _video(model, defaults.video, wanted.video))


def _base_of(adapter: Path, revision: str | None) -> Model:
    recorded = base_model_of(adapter)
    if recorded is None and _made_for(adapter) != _made_for(demo.ADAPTER):
        raise UserError(f"{adapter} is not an adapter of the demo model. Name its model with --model.")
    try:
        return open_model(recorded or DEMO_NAME, revision)
    except UserError as error:
        raise UserError(
            f"cannot open the model that {adapter} was trained on: {error} If it has moved, give it with --model."
        ) from error


def _made_for(adapter: Path) -> list[Any]:
    """The class and size of each transformer."""
    entries = read_manifest_or_state(adapter).get("transformers")
    described = entries.values() if isinstance(entries, dict) else ()
    return [entry.get("model") for entry in described if isinstance(entry, dict)]


def _video(model: Model, defaults: Video, wanted: Video) -> Video:
    """A distilled model's sampler fixes the steps and the noise levels, and turns guidance off."""
    sampler = wanted.sampler or defaults.sampler or "model"
    if sampler not in (own := (*model.samplers, *model.distilled_samplers)):
        raise UserError(f"the {sampler} sampler is not for a {model.pipeline}. Choose {' or '.join(own)}.")
    if steps := model.distilled_samplers.get(sampler):
        check_steps(sampler, steps, wanted.steps or steps)
        if wanted.flow_shift is not None:
            raise UserError(f"the {sampler} sampler has fixed noise levels. Leave out --flow-shift.")
        defaults = replace(defaults, flow_shift=None).overridden_by(Video(steps=steps, guidance=1.0))
    video = model.for_sampler(defaults, sampler).overridden_by(wanted)
    model.check(video)
    return video


def for_row(draft: Draft, row: Request, picture: tuple[int, int] | None) -> Draft:
    """With one video's own settings, which are checked. `picture` is the width and height of its image."""
    model, draft = draft.model, replace(draft, options=draft.options.overridden_by(row))
    wanted, inputs = draft.wanted.video, draft.options.inputs
    video = _video(model, draft.defaults.video, wanted)
    size_is_given = wanted.height is not None or wanted.width is not None
    if picture is None and model.needs_image:
        raise UserError(f"{model.name} makes video from an image. Give one with --image.")
    if inputs.control_video is not None and not model.takes_control_video:
        raise UserError(f"--control-video needs a Wan VACE model, and {model.name} is a {model.pipeline}.")
    if inputs.video is not None and not size_is_given:
        picture = video_shape(model, video, inputs.video)
    if picture is not None:
        video = video.overridden_by(Video(*model.shaped_like(picture, video, size_is_given)))
    model.geometry.check(*video.size)

    draft = replace(draft, video=video)
    if draft.steps == 0:
        raise UserError(
            f"--strength {inputs.strength or STRENGTH} leaves none of the {video.steps} steps. Raise either."
        )
    if wanted.negative_prompt and not model.is_guided(video):
        reason = "guidance is off (--guidance above 1 turns it on)"
        if not model.takes_negative_prompt:
            reason = f"{model.pipeline} has its guidance built in"
        warnings.warn(f"--negative-prompt has no effect: {reason}.", stacklevel=2)
    return draft


def on_this_machine(draft: Draft, *, any_size: bool = False) -> Job:
    """Also finds the user's files of weights, and refuses those that do not fit.

    A video that is too large for the GPU is refused too, unless the pipeline may be called with `any_size`.
    """
    model, options = draft.model, draft.options
    check_layer_count(model, draft.wanted.attention.sparsity)
    device = choose_device(options.machine.device)
    dtype = _dtype(model, options.machine.dtype, device)

    files = find_files(options.weights, model, draft.adapter)
    contents, skeletons = files.contents, dict(files.skeletons)
    sizes = {name: x.num_parameters() * model.dtype_of(name, dtype).itemsize for name, x in skeletons.items()}
    target = Target(
        pipeline=getattr(diffusers, model.pipeline),
        parts=skeletons | {"scheduler": model.scheduler(draft.video)},
        device=device,
        sizes=sizes | {part: found.nbytes for part, found in contents.items() if found.quantised_dtypes},
        formats=frozenset(name for found in contents.values() for name in found.formats),
        tokens=draft.tokens,
    )
    speedups = choose(target, draft.preset, options.with_values(offload=options.speedups.offload or "auto"))
    must_stream = options.speedups.offload in (None, "auto") and str(speedups.chosen["offload"]) == "group"
    if must_stream and not any_size:
        check_fits(draft, replace(target, chosen=speedups.chosen), free_bytes(device))
    # Whether to offload is decided once, before the weights take any memory.
    options = options.with_values(offload=str(speedups.chosen["offload"]), device=str(device))
    return Job(
        model,
        draft.adapter,
        draft.defaults,
        draft.preset,
        options,
        draft.video,
        files=files,
        dtype=dtype,
        backend=_backend(options.attention.backend or "auto", model, device, dtype),
        target=target,
        speedups=speedups,
        read=lru_cache(maxsize=1)(partial(read_conditions, model)),
    )


def check_fits(draft: Draft, target: Target, free: int) -> None:
    """Raise if the video cannot be made in `free` bytes, and name the most frames that could."""
    geometry, (height, width, num_frames) = draft.model.geometry, draft.video.size
    least, ranks = least_bytes(target), int(os.environ.get("WORLD_SIZE", 1))  # which may share the tokens

    def needed(frames: int) -> int:
        return least(math.prod(geometry.grid(height, width, frames)) // ranks)

    if needed(num_frames) <= free:
        return
    shorter = range(num_frames, geometry.first_frames - 1, -geometry.multiples[0])
    if fitting := next((frames for frames in shorter if needed(frames) <= free), None):
        advice = f"Use --num-frames {fitting} at most, or a smaller --height and --width."
    elif least(0) < free:
        advice = "Use a smaller --height and --width."
    else:
        advice = (
            f"The weights alone need {least(0) / GIB:.1f} GiB, so free some memory or use a smaller model."
        )
    raise UserError(
        f"this video needs at least {needed(num_frames) / GIB:.1f} GiB on {target.device}, even with offloading, "
        f"and {free / GIB:.1f} GiB are free. {advice}"
    )


def check_layer_count(model: Model, sparsity: object) -> None:
    if isinstance(sparsity, tuple) and len(sparsity) != model.layers:
        raise UserError(
            f"--sparsity has {len(sparsity)} values between commas, and the model has {model.layers} "
            "layers. Give one value, such as 0.875, or one for each layer."
        )


def _dtype(model: Model, wanted: str | None, device: torch.device) -> torch.dtype:
    if wanted is not None:
        return getattr(torch, wanted)
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.float32 if device.type == "cpu" else model.authors_dtype()


def _backend(wanted: str, model: Model, device: torch.device, dtype: torch.dtype) -> str:
    head_dim = model.transformer.config.attention_head_dim
    if slow_reason(wanted, "vsa", device, dtype, head_dim):
        return "torch"  # without the warning of `choose_backend`, since stock weights will not run on it
    try:
        return choose_backend(wanted, device, dtype, head_dim)
    except (ValueError, RuntimeError) as error:
        raise UserError(str(error)) from error

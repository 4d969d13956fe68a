"""From the command's options to frames: check everything, announce it, load, then run each prompt."""

import argparse
import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vsa_backend import apply_vsa
from vsa_backend._internal import DENSE_WINS_BELOW, choose_backend, dense_warning, slow_reason
from vsa_backend.models import ShortSequenceWarning, settings_of
from vsa_backend.models._internal import configure_progress_bar, recorded_settings
from vsa_pipelines import demo
from vsa_pipelines.console import UserError, as_user_error, say
from vsa_pipelines.demo.prompts import unnamed_attributes
from vsa_pipelines.generation.conditions import (
    check_conditions,
    conditions,
    image_size,
    padded_to_patches,
    read_image,
    read_video,
    shaped_like,
    video_shape,
)
from vsa_pipelines.generation.options import STRENGTH, Sparsity, wanted_settings, wanted_speedups
from vsa_pipelines.machine import installation_advice
from vsa_pipelines.model import ltx2
from vsa_pipelines.model.calling import change_defaults
from vsa_pipelines.model.choosing import Model, choose_model
from vsa_pipelines.model.compiling import CompilingNotice, repays_compiling, room_for_graphs
from vsa_pipelines.model.decoding import is_out_of_memory
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.kinds import H3, HUNYUAN_15_IMAGE
from vsa_pipelines.model.loading import load, plan, with_weights
from vsa_pipelines.model.placement import Placement, cpu_cost
from vsa_pipelines.model.presets import DENSE, FAST, Preset, checked_speedups, read_preset
from vsa_pipelines.model.speedups import FEWEST_CACHED_STEPS, Speedups, describe_preset
from vsa_pipelines.video import Frames, Sound, as_frames, as_sound

_FEW_STEPS = 10
_DENSE_WINS_BELOW = DENSE_WINS_BELOW["grouped"]  # tokens, in the mode that stock weights get
# These options go into the video's record unchanged.
_STORED_AS_GIVEN = (
    "model", "revision", "adapter", "lora", "transformer", "image", "video", "strength", "control_video",
)  # fmt: skip


@dataclass(frozen=True)
class Job:
    model: Model
    placement: Placement
    attention: dict[str, Any]  # keywords of `apply_vsa`, as given
    backend: str  # what `auto` comes to
    conditions: dict[str, Any]
    seed: int
    preset: Preset  # with the speed-ups of the command line
    options: dict[str, Any]  # of the command line, which name the files

    @property
    def speedups(self) -> Speedups:
        return Speedups.of(self.preset.speedups)

    @property
    def compiles(self) -> bool:
        return self.speedups.compiles

    @property
    def steps(self) -> int:
        """How many run: on a video, only the last."""
        return int(self.model.steps * self.conditions.get("strength", 1))

    @property
    def passes(self) -> int:
        """Of the transformer, for one video."""
        if not _is_guided(self.model):
            return self.steps
        if ltx2.is_ltx2(self.model.kind.class_name) and self.model.settings.sampler != ltx2.SAMPLER:
            return self.steps * ltx2.guided_passes(self.model.source.transformer.config)
        return self.steps * 2

    def announce(self) -> None:
        model, settings = self.model, self.model.settings
        adapter = "" if model.adapter is None else f", with adapter {model.adapter}"
        if model.adapter == demo.ADAPTER:
            adapter = " with its VSA adapter"
        if model.source.folder == demo.MODEL:
            say(f"Using the built-in demo model{adapter}. {demo.DESCRIPTION} Choose another with --model.")
        else:
            say(f"Model: {model.source.name}{adapter}")
        for lora in model.loras:
            say(f"LoRA: {lora}")
        for file in dict.fromkeys(model.transformers.values()):
            say(f"Transformer: {file}")
        say(f"Video: {_describe(settings)}, seed {self.seed}; on {self.placement}")
        if self.compiles:
            say("Compiling makes the first steps slow, and the rest faster. --compile off skips it.")
        cost = cpu_cost(model.source, self.placement, math.prod(model.grid), self.passes)
        # On a GPU, `load` says what is missing, once it knows whether the weights have gates.
        missing = installation_advice(self.placement.device) if self.placement.device.type == "cpu" else None
        for advice in filter(None, (missing, cost)):
            warnings.warn(advice, stacklevel=2)

    def load(self, dense_if_faster: bool = False) -> Any:
        if self.model.source.folder == demo.MODEL:  # small on purpose
            warnings.simplefilter("ignore", ShortSequenceWarning)
        pipe = load(self.model, self.placement, self.attention, self.preset)
        tokens, mode = math.prod(self.model.grid), settings_of(pipe).mode
        if reason := self._why_no_kernels(mode):
            apply_vsa(pipe, **self.forced_attention(mode))
            if mode != "vsa":  # of gated weights, the library warns
                warnings.warn(dense_warning(reason), stacklevel=1)
        elif dense_if_faster and tokens < _DENSE_WINS_BELOW and self._may_run_dense(pipe):
            say(
                f"Attention is dense: this video has {tokens:,} tokens, and below {_DENSE_WINS_BELOW:,} that is "
                "faster on a GPU. Give --sparsity to make it sparse."
            )
            apply_vsa(pipe, **DENSE)
        if self.compiles:
            CompilingNotice(pipe)
        if self.steps <= _FEW_STEPS and (dense := settings_of(pipe).dense_steps(self.steps)):
            say(
                f"Dense steps: {dense} of only {self.steps}. --dense-fraction 0 makes all sparse: faster, and rougher."
            )
        if self.preset.name is not None:
            say(describe_preset(self.preset, pipe))
        show_progress(pipe, "Denoising")
        return pipe

    def forced_attention(self, mode: str) -> dict[str, Any]:
        """What the library does on a GPU without kernels, as keywords of `apply_vsa`, so that records are true."""
        if self._why_no_kernels(mode) is None:
            return {}
        return {"precision": "native", **({} if mode == "vsa" else DENSE)}

    def _why_no_kernels(self, mode: str) -> str | None:
        backend = self.attention["backend"] or "auto"
        head_dim = self.model.source.transformer.config.attention_head_dim
        return slow_reason(backend, mode, self.placement.device, self.placement.dtype, head_dim)

    def _may_run_dense(self, pipe: Any) -> bool:
        """Stock weights on a GPU, whose attention no option, adapter or file has set."""
        model = self.model
        named = (*self.attention.values(), model.adapter, model.settings.sparsity, self.preset.name)
        is_stock = settings_of(pipe).mode == "grouped" and not recorded_settings(model.source.transformer)
        return self.placement.device.type == "cuda" and is_stock and all(value is None for value in named)

    def compiled_if_faster(self, videos: int) -> "Job":
        """Compiles if the run repays it, unless the preset has decided."""
        # Offloading by layer would break the blocks' graphs, and Inductor needs Triton.
        is_whole = self.placement.offload in ("none", "model")
        on_kernels = self.placement.device.type == "cuda" and self.backend == "triton"
        repays = repays_compiling(self.model.source, self.model.grid, videos * self.passes)
        speedups = {"compile": "on" if is_whole and on_kernels and repays else "off", **self.preset.speedups}
        return replace(self, preset=replace(self.preset, speedups=speedups))

    def following(self, earlier: "Job", pipe: Any) -> "Job":
        """Gives this job's settings to the `pipe` that ran `earlier`. Its image or video is read if it is another."""
        change_defaults(pipe, self.model.kind, self.model.settings)
        mine, theirs = ((job.model.size, job.options["image"]) for job in (self, earlier))
        return replace(
            self, conditions=earlier.conditions if mine == theirs else _inputs(self.model, self.options)
        )

    def video(self, pipe: Any, prompt: str) -> tuple[Frames, list[Sound]]:
        """The frames, and the sound if the model makes any."""
        result = self.run(pipe, prompt, "pt")  # so that the GPU turns them into bytes
        video = (result.videos if self.model.kind == H3 else result.frames)[0]
        frames = as_frames(video[-self.model.size[2] :].permute(0, 2, 3, 1))  # without any padding in front
        if not self.model.kind.makes_sound:
            return frames, []
        rate = result.sampling_rate if self.model.kind == H3 else pipe.vocoder.config.output_sampling_rate
        return frames, [as_sound(result.audio[0], rate)]

    def run(self, pipe: Any, prompt: str, output_type: str) -> Any:
        # Noise is drawn on the CPU, so that a seed starts from the same noise on every device.
        generator = torch.Generator().manual_seed(self.seed)
        settings = self.model.settings
        _warn_if_cut_short(pipe, "prompt", prompt, settings.text_length)
        if settings.negative_prompt and _is_guided(self.model):
            _warn_if_cut_short(pipe, "negative prompt", settings.negative_prompt, settings.text_length)
        if self.model.source.folder == demo.MODEL:
            _warn_if_not_drawable(pipe, prompt)
        try:
            with room_for_graphs(), as_user_error():  # the pipeline has checks, such as Cosmos's guardrail
                return pipe(prompt=prompt, generator=generator, output_type=output_type, **self.conditions)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(_out_of_memory(self.placement)) from error


def prepare_job(
    args: argparse.Namespace,
    sparsity: Sparsity | None,
    device: str | None,
    videos: int,
    tolerance: float | str | None = None,
) -> Job:
    """Everything that can be checked without the weights is checked here."""
    wanted, size = wanted_settings(args), args.image and image_size(args.image)
    model = fit_model(args, open_model(args, from_image=size is not None), wanted, size)
    job = plan_job(args, model, args.image, sparsity, tolerance, device)
    return job.compiled_if_faster(videos) if args.compile == "auto" else job


def open_model(args: argparse.Namespace, from_image: bool) -> Model:
    preset = read_preset(args.preset).attention
    mode, tolerance = args.mode or preset.get("mode"), args.tolerance or preset.get("tolerance")
    return choose_model(
        args.model, args.adapter, wanted_settings(args), mode=mode, from_image=from_image,
        from_video=args.video is not None, revision=args.revision, has_tolerance=bool(tolerance),
    )  # fmt: skip


def fit_model(
    args: argparse.Namespace, model: Model, wanted: Defaults, image: tuple[int, int] | None
) -> Model:
    """With the size of one video, which is checked. `image` is the width and height of its first frame."""
    model = _sized(model, wanted, image, args.video)
    model.source.geometry().check(*model.size)
    _check_negative_prompt(model, wanted)
    check_conditions(model, image is not None, args.control_video)
    if _steps_run(args, model) == 0:
        strength = args.strength or STRENGTH
        raise UserError(f"--strength {strength} leaves none of the {model.steps} steps. Raise either.")
    return model


def _steps_run(args: argparse.Namespace, model: Model) -> int:
    return model.steps if args.video is None else int(model.steps * (args.strength or STRENGTH))


def loading_key(args: argparse.Namespace, model: Model) -> Hashable:
    """What is fixed when a pipeline loads. The rest of what a row may set is changed by `Job.following`."""
    is_short = math.prod(model.grid) < _DENSE_WINS_BELOW
    is_cached = args.preset == FAST.name and _steps_run(args, model) >= FEWEST_CACHED_STEPS
    return model.kind.class_name, is_short, is_cached, model.settings.guidance is None


def plan_job(
    args: argparse.Namespace,
    model: Model,
    image: Path | None,
    sparsity: Sparsity | None,
    tolerance: float | str | None,
    device: str | None,
) -> Job:
    if tolerance is not None and args.mode in ("vsa", "pooled"):
        raise UserError(f"--tolerance needs --mode grouped. Give --mode {args.mode} a --sparsity.")
    preset, speedups = read_preset(args.preset), checked_speedups(wanted_speedups(args))
    check_layer_count(model, preset.attention.get("sparsity") if sparsity is None else sparsity)
    options = {name: getattr(args, name) for name in _STORED_AS_GIVEN} | {"image": image}
    inputs = _inputs(model, options)
    model = with_weights(model, args.lora, args.transformer)
    steps = _steps_run(args, model)
    placement, preset = plan(model, preset, speedups, steps, device, args.dtype, args.offload)
    attention = {
        name: getattr(args, name)
        for name in ("mode", "dense_fraction", "dense_layers", "backend", "precision")
    }
    return Job(
        model=model,
        placement=placement,
        attention=attention | {"sparsity": sparsity, "tolerance": tolerance},
        backend=_backend(args.backend or "auto", model, placement),
        conditions=inputs,
        seed=args.seed,
        preset=preset,
        options=options,
    )


def _inputs(model: Model, options: dict[str, Any]) -> dict[str, Any]:
    if options["video"] is not None:
        frames = padded_to_patches(model, read_video(model, options["video"]))
        return {"video": frames, "strength": options["strength"] or STRENGTH}
    return conditions(model, options["image"] and read_image(options["image"]), options["control_video"])


def show_progress(pipe: Any, title: str) -> None:
    configure_progress_bar(pipe, desc=title, unit="step", dynamic_ncols=True)


def check_layer_count(model: Model, sparsity: Sparsity | None) -> None:
    if isinstance(sparsity, tuple) and len(sparsity) != model.source.layers:
        raise UserError(
            f"--sparsity has {len(sparsity)} values between commas, and the model has {model.source.layers} "
            "layers. Give one value, such as 0.875, or one for each layer."
        )


def _describe(settings: Defaults) -> str:
    scales = [f"{scale:g}" for scale in (settings.guidance, settings.guidance_2) if scale is not None]
    guidance = "guidance " + " then ".join(scales) if scales else "the model's own guidance"
    sampler = "" if settings.sampler in (None, "model") else f" of the {settings.sampler} sampler"
    shift = "" if settings.flow_shift is None else f", flow shift {settings.flow_shift:g}"
    return (
        f"height {settings.height}, width {settings.width}, {settings.num_frames} frames at "
        f"{settings.fps:g} fps; {settings.steps} steps{sampler}, {guidance}{shift}"
    )


def _sized(model: Model, wanted: Defaults, image: tuple[int, int] | None, video: Path | None) -> Model:
    """With no size given, the video takes the shape of what it starts from."""
    given = wanted.height is not None or wanted.width is not None
    if image is not None and model.kind == HUNYUAN_15_IMAGE:
        shaped = shaped_like(model, *(reversed(model.size[:2]) if given else image))
        if given and shaped.size != model.size:
            raise UserError(
                f"this model has fixed sizes. The nearest is --height {shaped.size[0]} --width {shaped.size[1]}."
            )
        return shaped
    if image is not None and not given:
        return shaped_like(model, *image)
    return model if given or video is None else shaped_like(model, *video_shape(model, video))


def _backend(wanted: str, model: Model, placement: Placement) -> str:
    head_dim = model.source.transformer.config.attention_head_dim
    if slow_reason(wanted, "vsa", placement.device, placement.dtype, head_dim):
        return "torch"  # without the warning of `choose_backend`, since stock weights will not run on it
    try:
        return choose_backend(wanted, placement.device, placement.dtype, head_dim)
    except (ValueError, RuntimeError) as error:
        raise UserError(str(error)) from error


def _is_guided(model: Model) -> bool:
    guidance, guidance_2 = model.settings.guidance, model.settings.guidance_2 or 0
    return model.kind.takes_negative_prompt and (guidance is None or max(guidance, guidance_2) > 1)


def _check_negative_prompt(model: Model, wanted: Defaults) -> None:
    if wanted.negative_prompt and not _is_guided(model):
        reason = "guidance is off (--guidance above 1 turns it on)"
        if not model.kind.takes_negative_prompt:
            reason = f"{model.kind.class_name} has its guidance built in"
        warnings.warn(f"--negative-prompt has no effect: {reason}.", stacklevel=2)


def _warn_if_cut_short(pipe: Any, name: str, text: str, text_length: int | None) -> None:
    tokens = len(pipe.tokenizer(text, verbose=False).input_ids)
    if text_length is not None and tokens > text_length:
        warnings.warn(
            f"the {name} is {tokens} tokens, and the model reads the first {text_length}.", stacklevel=2
        )


def _warn_if_not_drawable(pipe: Any, prompt: str) -> None:
    """The demo model ignores the words that it does not know, and still draws something."""
    if unnamed := unnamed_attributes(pipe.tokenizer.tokenize(prompt)):
        warnings.warn(
            f"the demo model finds no {' and no '.join(unnamed)} that it knows in {prompt!r}, "
            "so the video may not match it.",
            stacklevel=2,
        )


def _out_of_memory(placement: Placement) -> str:
    stronger = {"none": "model", "model": "group", "group": "sequential"}.get(placement.offload)
    offload = f"--offload {stronger}, or " if stronger else ""
    return f"{placement.device} ran out of memory. Try {offload}a smaller --height, --width or --num-frames."

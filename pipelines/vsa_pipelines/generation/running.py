"""Announcing a job, loading its pipeline, and making a video with it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from vsa_backend._internal import Settings
from vsa_backend.models import ShortSequenceWarning, settings_of
from vsa_backend.models._internal import (
    adapt_to_calls,
    configure_progress_bar,
    recorded_settings,
    settings_in_call,
)
from vsa_pipelines import demo
from vsa_pipelines.console import UserError, as_user_error, say
from vsa_pipelines.demo.prompts import unnamed_attributes
from vsa_pipelines.machine import FULL_SIZE, GIB, TORCH_INSTALL, installation_advice
from vsa_pipelines.model.calling import call, guided_by
from vsa_pipelines.model.decoding import is_out_of_memory
from vsa_pipelines.model.load import load
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.request import Video, as_options
from vsa_pipelines.speedups.offload import work_bytes
from vsa_pipelines.video import Frames, Sound, as_frames, as_sound

_MENTION_DENSE_UP_TO = 10  # steps. In a longer run, one dense step matters too little to mention


def announce(job: Job) -> None:
    adapter = "" if job.adapter is None else f", with adapter {job.adapter}"
    if job.adapter == demo.ADAPTER:
        adapter = " with its VSA adapter"
    if job.model.folder == demo.MODEL:
        say(f"Using the built-in demo model{adapter}. {demo.DESCRIPTION} Choose another with --model.")
    else:
        say(f"Model: {job.model.name}{adapter}")
    for lora in job.files.loras:
        say(f"LoRA: {lora}")
    for file in job.files.transformers.values():
        say(f"Transformer: {file}")
    say(f"Video: {_describe(job.video)}, seed {job.seed}; on {job.placement}")
    if job.compiles:
        say("Compiling makes the first steps slow, and the rest faster. --compile off skips it.")
    if job.device.type == "cpu":
        for advice in filter(None, (installation_advice(job.device), _cost_on_a_cpu(job))):
            warnings.warn(advice, stacklevel=2)


def _describe(video: Video) -> str:
    scales = [f"{scale:g}" for scale in (video.guidance, video.guidance_2) if scale is not None]
    guidance = "guidance " + " then ".join(scales) if scales else "the model's own guidance"
    sampler = "" if video.sampler in (None, "model") else f" of the {video.sampler} sampler"
    shift = "" if video.flow_shift is None else f", flow shift {video.flow_shift:g}"
    return (
        f"height {video.height}, width {video.width}, {video.num_frames} frames at "
        f"{video.fps:g} fps; {video.steps} steps{sampler}, {guidance}{shift}"
    )


def _cost_on_a_cpu(job: Job) -> str | None:
    if (parameters := job.model.transformer.num_parameters()) < FULL_SIZE:
        return None
    memory, free = sum(job.target.sizes.values()) + work_bytes(job.target), psutil.virtual_memory().available
    return (
        f"a {parameters / 1e9:.1f}B model on a CPU takes hours for a video of its usual size, and this one needs "
        f"about {memory / GIB:.0f} GiB of memory ({free / GIB:.0f} GiB are free). Use an NVIDIA GPU with a "
        f"CUDA build of torch ({TORCH_INSTALL}), or leave out --model to try the demo model."
    )


def load_aloud(job: Job, dense_if_faster: bool = False) -> Any:
    """`load`, and then say what the job's attention and preset came to."""
    if job.model.folder == demo.MODEL:  # small on purpose
        warnings.simplefilter("ignore", ShortSequenceWarning)
    pipe = load(job)
    if dense_if_faster:
        _keep_short_videos_dense(job, pipe)
    attention = attention_of(job, pipe)
    if (
        job.steps <= _MENTION_DENSE_UP_TO
        and attention.sparsity != 0
        and (dense := attention.dense_steps(job.steps))
    ):
        say(
            f"Dense steps: {dense} of only {job.steps}. --dense-fraction 0 makes all sparse: faster, and rougher."
        )
    if job.preset.name is not None:
        chosen = vars(attention) | {"backend": None} | job.speedups.in_call(job.steps)
        say(f"Preset {job.preset.name}: {as_options(chosen)}")
    show_progress(pipe, "Denoising")
    return pipe


def _keep_short_videos_dense(job: Job, pipe: Any) -> None:
    """For stock weights whose attention no option, preset, adapter or file has set."""
    is_set = job.attention.stated() or job.preset.name or job.adapter
    if is_set or recorded_settings(job.model.transformer) or settings_of(pipe).mode != "grouped":
        return
    sparse = attention_of(job, pipe)
    adapt_to_calls(pipe, ["sparsity"])
    if attention_of(job, pipe) != sparse:
        say(
            f"Attention is dense: on a GPU that is faster for a video of {job.tokens:,} tokens. "
            "Give --sparsity to make it sparse."
        )


def attention_of(job: Job, pipe: Any) -> Settings:
    """What the job's call runs with."""
    return settings_in_call(pipe, job.steps, job.tokens, job.device)


def show_progress(pipe: Any, title: str) -> None:
    configure_progress_bar(pipe, desc=title, unit="step", dynamic_ncols=True)


def make_video(job: Job, pipe: Any, prompt: str) -> tuple[Frames, list[Sound]]:
    """The frames, and the sound if the model makes any."""
    frames, sounds = job.model.outputs(pipe, run(job, pipe, prompt, "pt"))  # the GPU turns them into bytes
    frames = frames[-job.video.size[2] :]  # without any padding in front
    return as_frames(frames.permute(0, 2, 3, 1)), [as_sound(*sound) for sound in sounds]


def run(job: Job, pipe: Any, prompt: str, output_type: str) -> Any:
    # Noise is drawn on the CPU, so that a seed starts from the same noise on every device.
    generator, video = torch.Generator().manual_seed(job.seed), job.video
    _warn_if_cut_short(pipe, "prompt", prompt, video.text_length)
    if video.negative_prompt and job.model.is_guided(video):
        _warn_if_cut_short(pipe, "negative prompt", video.negative_prompt, video.text_length)
    if job.model.folder == demo.MODEL:
        _warn_if_not_drawable(pipe, prompt)
    arguments = {"prompt": prompt, "generator": generator, "output_type": output_type, **job.conditions}
    try:
        with _guided(pipe, video), as_user_error():  # the pipeline has checks, such as Cosmos's guardrail
            return call(pipe, job.model, video, **arguments)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(_out_of_memory(job)) from error


@contextmanager
def _guided(pipe: Any, video: Video) -> Iterator[None]:
    """For one video, since the next row may leave its guidance to the model."""
    if (own := pipe.components.get("guider")) is None:
        yield
        return
    pipe.guider = guided_by(own, video)
    try:
        yield
    finally:
        pipe.guider = own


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


def _out_of_memory(job: Job) -> str:
    present = str(job.speedups.chosen["offload"])
    stronger = {"none": "group", "model": "group", "group": "sequential"}.get(present)
    offload = f"--offload {stronger}, or " if stronger else ""
    return f"{job.device} ran out of memory. Try {offload}a smaller --height, --width or --num-frames."

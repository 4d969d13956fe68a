"""Running one prompt against the clock, densely and at each sparsity."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vsa_backend import apply_vsa
from vsa_backend._internal import Settings
from vsa_backend.models import dense_baseline, settings_of
from vsa_backend.models._internal import configure_progress_bar, transformers_of
from vsa_pipelines.comparison.mass import MassRecorder, Snapshot
from vsa_pipelines.comparison.quality import psnr, ssim
from vsa_pipelines.generation.job import Job, show_progress
from vsa_pipelines.generation.options import Sparsity
from vsa_pipelines.video import Frames, Sound


@dataclass(frozen=True)
class Timed:
    frames: Frames
    seconds: float  # from the prompt to the frames
    denoising_seconds: float  # in the transformer
    sounds: Sequence[Sound] = ()


class _WarmedUp(BaseException):
    """Not an Exception, which a modular pipeline would log as a failure."""


def timed_run(job: Job, pipe: Any, prompt: str, title: str) -> Timed:
    _warm_up(job, pipe, prompt)
    show_progress(pipe, title)
    stamps: list[float] = []

    def stamp(*_: object) -> None:
        if job.placement.device.type != "cpu":
            torch.accelerator.synchronize(job.placement.device)
        stamps.append(time.perf_counter())

    with _around_passes(pipe, stamp, stamp):
        start = time.perf_counter()
        frames, sounds = job.video(pipe, prompt)
        seconds = time.perf_counter() - start
    return Timed(frames, seconds, sum(stamps[1::2]) - sum(stamps[::2]), sounds)


def _warm_up(job: Job, pipe: Any, prompt: str) -> None:
    """One pass of the transformer with no dense step before it, so that no kernel compiles on the clock."""

    def stop(*_: object) -> None:
        raise _WarmedUp

    dense_fraction = settings_of(pipe).dense_fraction
    apply_vsa(pipe, dense_fraction=0)
    configure_progress_bar(pipe, disable=True)
    with _around_passes(pipe, lambda *_: None, stop), suppress(_WarmedUp):
        job.run(pipe, prompt, "latent")
    if hasattr(pipe, "maybe_free_model_hooks"):  # not modular
        pipe.maybe_free_model_hooks()
    apply_vsa(pipe, dense_fraction=dense_fraction)


@contextmanager
def _around_passes(pipe: Any, before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for transformer in transformers_of(pipe).values():
            hooks.enter_context(transformer.register_forward_pre_hook(before))
            hooks.enter_context(transformer.register_forward_hook(after))
        yield


@dataclass(frozen=True)
class SparseRun:
    label: str
    settings: Settings
    video: Timed
    psnr: float
    ssim: float
    speedup: float
    denoising_speedup: float
    mass_kept: NDArray[np.float64]  # [layers, steps]


@dataclass(frozen=True)
class Results:
    dense: Timed
    runs: list[SparseRun]
    snapshot: Snapshot


def compare(job: Job, prompt: str, sparsities: Sequence[Sparsity]) -> Results:
    """With no `sparsities`, the model's own is compared."""
    pipe = job.load()
    sparsities = sparsities or [settings_of(pipe).sparsity]
    recorder = _observe(job, pipe, prompt, sparsities)  # on a run of its own, since observing takes time
    with dense_baseline(pipe):
        dense = timed_run(job, pipe, prompt, "Dense")
    runs = []
    for label, sparsity, mass_kept in zip(_labels(sparsities), sparsities, recorder.mass_kept, strict=True):
        apply_vsa(pipe, sparsity=sparsity)
        video = timed_run(job, pipe, prompt, label.capitalize())
        run = SparseRun(
            label=label,
            settings=settings_of(pipe),
            video=video,
            psnr=psnr(dense.frames, video.frames),
            ssim=ssim(dense.frames, video.frames),
            speedup=dense.seconds / video.seconds,
            denoising_speedup=dense.denoising_seconds / video.denoising_seconds,
            mass_kept=mass_kept,
        )
        runs.append(run)
    assert recorder.snapshot is not None
    return Results(dense, runs, recorder.snapshot)


def for_each_layer(sparsity: Sparsity, layers: int) -> tuple[float, ...]:
    return sparsity if isinstance(sparsity, tuple) else (sparsity,) * layers


def _observe(job: Job, pipe: Any, prompt: str, sparsities: Sequence[Sparsity]) -> MassRecorder:
    recorder = MassRecorder(
        job, [for_each_layer(sparsity, job.model.source.layers) for sparsity in sparsities]
    )
    apply_vsa(pipe, sparsity=sparsities[0])
    show_progress(pipe, "Measuring attention")
    with recorder.watching(pipe):
        job.video(pipe, prompt)  # decoded too, which warms the VAE up
    return recorder


def _labels(sparsities: Sequence[Sparsity]) -> list[str]:
    return [
        f"per layer (run {number})" if isinstance(sparsity, tuple) else f"sparsity {sparsity:g}"
        for number, sparsity in enumerate(sparsities, start=1)
    ]

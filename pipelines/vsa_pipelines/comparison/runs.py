"""Running prompts against the clock, densely and in each mode at each sparsity or tolerance, and precision."""

import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vsa_backend import Ramp, apply_vsa
from vsa_backend._internal import Settings, dense_warning
from vsa_backend.models import settings_of
from vsa_backend.models._internal import configure_progress_bar, transformers_of, without_vsa
from vsa_pipelines.comparison.quality import PSNR_CEILING, psnr, ssim
from vsa_pipelines.comparison.recording import Figures, Recorder, Snapshot
from vsa_pipelines.console import as_user_error, say
from vsa_pipelines.generation import running
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.presets import Preset
from vsa_pipelines.request import Request
from vsa_pipelines.speedups.applying import apply_request
from vsa_pipelines.video import Frames, Sound


@dataclass(frozen=True)
class Timed:
    frames: Frames
    seconds: float  # from the prompt to the frames
    denoising_seconds: float  # in the transformer
    sounds: Sequence[Sound] = ()


class _WarmedUp(BaseException):
    """Not an Exception, which a modular pipeline would log as a failure."""


@contextmanager
def _stamping(job: Job, pipe: Any) -> Iterator[list[float]]:
    """Yields the times at which each pass starts and ends."""
    stamps: list[float] = []

    def stamp(*_: object) -> None:
        if job.device.type != "cpu":
            torch.accelerator.synchronize(job.device)
        stamps.append(time.perf_counter())

    with _around_passes(pipe, stamp, stamp):
        yield stamps


def seconds_a_pass(job: Job, pipe: Any, prompt: str) -> float:
    _warm_up(job, pipe, prompt)
    with _stamping(job, pipe) as stamps:
        _warm_up(job, pipe, prompt)
    return stamps[1] - stamps[0]


def timed_run(job: Job, pipe: Any, prompt: str) -> Timed:
    with _stamping(job, pipe) as stamps:
        start = time.perf_counter()
        frames, sounds = running.make_video(job, pipe, prompt)
        seconds = time.perf_counter() - start
    return Timed(frames, seconds, sum(stamps[1::2]) - sum(stamps[::2]), sounds)


def _warm_up(job: Job, pipe: Any, prompt: str) -> None:
    """One pass of a dense step and one of a sparse step, so that nothing compiles on the clock."""

    def stop(*_: object) -> None:
        raise _WarmedUp

    dense_fraction = settings_of(pipe).dense_fraction
    configure_progress_bar(pipe, disable=True)
    for share in (1, 0) if dense_fraction else (0,):
        apply_vsa(pipe, dense_fraction=share)
        with _around_passes(pipe, lambda *_: None, stop), suppress(_WarmedUp):
            running.run(job, pipe, prompt, "latent")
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


class Score(NamedTuple):
    """One prompt's video against its dense one."""

    psnr: float
    ssim: float
    seconds: float
    denoising_seconds: float


@dataclass
class SparseRun:
    label: str
    settings: Settings
    figures: Figures  # for the first prompt
    scores: list[Score] = field(default_factory=list)  # by prompt

    @property
    def mean(self) -> Score:
        return _mean(self.scores)

    @property
    def worst_psnr(self) -> float:
        return min(score.psnr for score in self.scores)

    @property
    def ran_dense(self) -> NDArray[np.bool_]:
        """[layers, steps]: the first steps and layers, whose `figures` are as if they had been sparse."""
        layers, steps = self.figures.error.shape
        first_layers = np.arange(layers)[:, None] < self.settings.dense_layers
        return first_layers | (np.arange(steps) < self.settings.dense_steps(steps))

    @property
    def error(self) -> float:
        return float(np.nanmean(self._as_run(self.figures.error, 0)))

    @property
    def worst_error(self) -> float:
        return float(np.nanmax(self._as_run(self.figures.worst_error, 0)))

    @property
    def share_kept(self) -> float:
        return float(np.nanmean(self._as_run(self.figures.share_kept, 1)))

    @property
    def mass_kept(self) -> float:
        """With the dense steps and layers as if they had been sparse."""
        return float(np.nanmean(self.figures.mass_kept))

    def _as_run(self, figure: NDArray[np.float64], when_dense: float) -> NDArray[np.float64]:
        return np.where(self.ran_dense & ~np.isnan(figure), when_dense, figure)


@dataclass
class Results:
    runs: list[SparseRun]
    snapshot: Snapshot  # of the first run and prompt, as are `snapshot_frames`
    snapshot_frames: Frames
    dense_scores: list[Score] = field(default_factory=list)
    shown_prompt: int = 0  # the one with the lowest PSNR in any run
    shown: list[Timed] = field(default_factory=list)  # its videos: dense, then each run's

    @property
    def dense(self) -> Score:
        return _mean(self.dense_scores)

    def speedup(self, run: SparseRun) -> float:
        return self.dense.seconds / run.mean.seconds


def _mean(scores: Sequence[Score]) -> Score:
    return Score(*map(statistics.fmean, zip(*scores, strict=True)))


def compare(
    job: Job,
    prompts: Sequence[str],
    modes: Sequence[str],
    sparsities: Sequence[Any],
    precisions: Sequence[str],
    tolerances: Sequence[Any] = (),
) -> Results:
    """With no `modes`, no `precisions`, or neither `sparsities` nor `tolerances`, the job's own is compared.

    A cache, FP8 and fast decoding apply to every run but the dense one. So all the dense videos come first.
    """
    exact = _without_approximations(job)
    pipe = running.load_aloud(exact)
    own = running.attention_of(job, pipe)
    budgets: list[dict[str, Any]] = [{"sparsity": each} for each in sparsities]
    budgets += [{"tolerance": each} for each in tolerances]
    budgets = budgets or [{"sparsity": own.sparsity, "tolerance": own.tolerance}]
    if reason := job.why_dense(own.mode):
        warnings.warn(dense_warning(reason), stacklevel=1)
    with as_user_error():
        by_mode = [
            _settings_in(job, pipe, mode, budgets, precisions or [own.precision], alone=len(modes) < 2)
            for mode in modes or [own.mode]
        ]
    with torch.compiler.set_stance("force_eager"):  # what observes a layer cannot be compiled
        results = _observe(exact, pipe, prompts[0], by_mode)
    dense_videos: Iterable[Timed] = _dense_videos(exact, pipe, prompts)
    if exact is not job:
        dense_videos = [replace(video, frames=_on_disk(video.frames)) for video in dense_videos]
        apply_request(pipe, Preset(), Request.of(**job.approximations, device=str(job.device)))
    dense_in_turn = iter(dense_videos)
    lowest = math.inf
    for number, prompt in enumerate(prompts):
        if len(prompts) > 1:
            say(f"Prompt {number + 1} of {len(prompts)}: {prompt}")
        videos = [next(dense_in_turn)]
        for run in results.runs:
            apply_vsa(pipe, **vars(run.settings))
            videos.append(timed_video(job, pipe, prompt, run.label.capitalize(), warm=number > 0))
        dense = videos[0]
        results.dense_scores.append(Score(PSNR_CEILING, 1, dense.seconds, dense.denoising_seconds))
        for run, video in zip(results.runs, videos[1:], strict=True):
            quality = psnr(dense.frames, video.frames), ssim(dense.frames, video.frames)
            run.scores.append(Score(*quality, video.seconds, video.denoising_seconds))
        if (worst := min(run.scores[-1].psnr for run in results.runs)) < lowest:
            lowest, results.shown_prompt, results.shown = worst, number, videos
    return results


def _without_approximations(job: Job) -> Job:
    if not (names := job.approximations):
        return job
    preset = replace(job.preset, request=job.preset.request.without(*names))
    return replace(job, preset=preset, options=job.options.without(*names))


def _dense_videos(job: Job, pipe: Any, prompts: Sequence[str]) -> Iterator[Timed]:
    for number, prompt in enumerate(prompts):
        with without_vsa(pipe):
            video = timed_video(job, pipe, prompt, "Dense", warm=number > 0)
        yield video


def _on_disk(frames: Frames) -> Frames:
    """Many prompts' videos would not fit in memory."""
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, frames.dtype, "w+", shape=frames.shape)
    mapped[:] = frames
    return mapped


def timed_video(job: Job, pipe: Any, prompt: str, title: str, warm: bool) -> Timed:
    if not warm:
        _warm_up(job, pipe, prompt)
    running.show_progress(pipe, title)
    return timed_run(job, pipe, prompt)


def _settings_in(
    job: Job,
    pipe: Any,
    mode: str,
    budgets: Sequence[Mapping[str, Any]],
    precisions: Sequence[str],
    alone: bool,
) -> dict[str, Settings]:
    """One mode's runs by label, with the defaults filled in. Among several modes, tolerances are for `grouped`."""
    runs = {}
    for number, budget in enumerate(budgets, start=1):
        if "sparsity" not in budget and mode != "grouped" and not alone:
            continue
        for precision in precisions:
            apply_vsa(pipe, mode=mode, precision=precision, **budget)
            settings = running.attention_of(job, pipe)
            is_per_layer = isinstance(settings.sparsity, tuple)
            label = f"per layer (run {number})" if is_per_layer else " ".join(budget_option(settings))
            label = label if alone else f"{settings.mode}, {label}"
            runs[label if settings.precision == "native" else f"{label}, {precision}"] = settings
    return runs


def budget_option(settings: Settings) -> tuple[str, str]:
    """The name and the value of the option that gives this sparsity or tolerance."""
    name = "sparsity" if settings.tolerance is None else "tolerance"
    value = getattr(settings, name)
    if isinstance(value, Ramp):
        return name, f"{value.first:g}:{value.last:g}"
    return name, ",".join(f"{each:g}" for each in np.atleast_1d(value))


def _observe(job: Job, pipe: Any, prompt: str, by_mode: Sequence[Mapping[str, Settings]]) -> Results:
    """One run in each mode, off the clock since observing takes time. It decodes too, which warms the VAE up."""
    runs: list[SparseRun] = []
    snapshots = []
    for labelled in by_mode:
        settings = list(labelled.values())
        recorder = Recorder(job, settings)
        apply_vsa(pipe, **vars(settings[0]))
        running.show_progress(pipe, "Measuring attention")
        with recorder.watching(pipe):
            frames, _ = running.make_video(job, pipe, prompt)
        assert recorder.snapshot is not None
        snapshots.append((recorder.snapshot, frames))
        runs += map(SparseRun, labelled, settings, recorder.figures)
    return Results(runs, *snapshots[0])

"""Running presets as `vsa generate` would, and keeping each finished video's figures for a run that is killed."""

import hashlib
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from vsa_backend import __version__, apply_vsa
from vsa_backend.models import settings_of
from vsa_pipelines.comparison.quality import PSNR_CEILING, psnr
from vsa_pipelines.comparison.runs import seconds_a_pass, timed_video
from vsa_pipelines.console import say
from vsa_pipelines.files import atomic_path, write_json
from vsa_pipelines.generation.inputs import Fingerprints
from vsa_pipelines.generation.running import load_aloud
from vsa_pipelines.machine import release_memory
from vsa_pipelines.model.resolve import Job, resolve
from vsa_pipelines.presets import DENSE, PRESET_KEYS, Preset
from vsa_pipelines.request import Request
from vsa_pipelines.text import read_json_object
from vsa_pipelines.tuning.search import MOST_TRIALS, Trial

Figures = dict[str, Any]  # of one video


class Trials:
    """A file in `folder` is named after all that decides its video, so other options or inputs never find it."""

    def __init__(self, job: Job, options: Request, prompts: Sequence[str], folder: Path) -> None:
        self._options = options.without(*PRESET_KEYS)
        inputs = Fingerprints().described(job), job.conditions.get("strength"), job.seed
        machine = str(job.dtype), str(job.device), options.speedups.offload, job.backend
        self._context = __version__, inputs, job.video.stated(), machine
        self._prompts, self._folder = prompts, folder
        self._references: list[Path] = []
        self._count = 0
        self._bar: tqdm | None = None

    def reference(self, preset: Request) -> tuple[Trial, str]:
        """The first run, which is dense unless the weights have gates. Also returns the mode that they take."""
        self._references = [self._path(preset, prompt, True).with_suffix(".npy") for prompt in self._prompts]
        figures = self._figures(preset, "Reference", is_reference=True)
        return _trial(preset, figures), figures[0]["mode"]

    def attempt(self, preset: Request) -> Trial:
        self._count += 1
        return _trial(preset, self._figures(preset, f"Run {self._count}", is_reference=False))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _figures(self, preset: Request, title: str, is_reference: bool) -> list[Figures]:
        paths = [self._path(preset, prompt, is_reference) for prompt in self._prompts]
        missing = [number for number, path in enumerate(paths) if not path.exists()]
        if len(missing) < len(paths):
            say(f"{title}: {len(paths) - len(missing)} of {len(paths)} videos were finished earlier.")
            self._advance(len(paths) - len(missing), lambda: _finished_seconds(paths))
        if missing:
            self._run(preset, title, is_reference, {number: paths[number] for number in missing})
            release_memory()
        return list(map(read_json_object, paths))

    def _run(self, preset: Request, title: str, is_reference: bool, paths: dict[int, Path]) -> None:
        """On a fresh pipeline, so that this is the video which `vsa generate` makes with that preset."""
        job = resolve(self._options, Preset(None if is_reference else f"of {title.lower()}", preset))
        pipe = load_aloud(job)
        mode = settings_of(pipe).mode
        if is_reference and mode != "vsa":
            apply_vsa(pipe, mode="grouped", **DENSE.stated())
        self._advance(0, lambda: job.passes * seconds_a_pass(job, pipe, self._prompts[0]))
        for turn, (number, path) in enumerate(paths.items()):
            video = timed_video(job, pipe, self._prompts[number], title, warm=turn > 0)
            if is_reference:
                with atomic_path(self._references[number]) as partial:
                    np.save(partial, video.frames)
            quality = PSNR_CEILING if is_reference else psnr(np.load(self._references[number]), video.frames)
            times = {"seconds": video.seconds, "denoising_seconds": video.denoising_seconds}
            write_json(path, {"psnr": quality, "mode": mode, **times})
            self._advance(1)

    def _advance(self, videos: int, dense_seconds: Callable[[], float] | None = None) -> None:
        """The first call, which is about the reference, gives the estimate and opens the bar."""
        if self._bar is None:
            assert dense_seconds is not None
            total, seconds = (1 + MOST_TRIALS) * len(self._prompts), dense_seconds()
            say(
                f"Tuning makes up to {total} videos. The first denoises in about {seconds:.0f} s, so expect about "
                f"{tqdm.format_interval(total * seconds)} at that speed, besides loading, compiling and decoding."
            )
            self._bar = tqdm(total=total, desc="Tuning", unit="video", dynamic_ncols=True)
        self._bar.update(videos)

    def _path(self, preset: Request, prompt: str, is_reference: bool) -> Path:
        key = json.dumps([self._context, preset.stated(), prompt, is_reference], default=str)
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _finished_seconds(paths: Sequence[Path]) -> float:
    return read_json_object(next(filter(Path.exists, paths)))["denoising_seconds"]


def _trial(preset: Request, figures: Sequence[Figures]) -> Trial:
    times = (statistics.fmean(video[name] for video in figures) for name in ("seconds", "denoising_seconds"))
    return Trial(preset, min(video["psnr"] for video in figures), *times)

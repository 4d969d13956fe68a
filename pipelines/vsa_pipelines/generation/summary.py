"""What `vsa generate` says of a finished video: its attention, its memory, and what a tolerance came to."""

import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import psutil
import torch

from vsa_backend._internal import Settings, Step, Tiling, budget_for
from vsa_backend.models import measure_error, settings_of
from vsa_pipelines.generation.job import Job
from vsa_pipelines.model.caching import describe_passes
from vsa_pipelines.model.placement import GIB


def describe_attention(job: Job, pipe: Any) -> str:
    settings = settings_of(pipe)
    dense_steps = settings.dense_steps(job.steps)
    dense = " and ".join(
        f"{count} {noun}{'s' * (count > 1)}"
        for count, noun in ((dense_steps, "step"), (settings.dense_layers, "layer"))
        if count
    )
    exceptions = f" (first {dense} dense)" if dense else ""
    precision = "" if settings.precision == "native" else f", {settings.precision}"
    passes = "" if job.speedups.cache is None else f", {describe_passes(pipe)}"
    budget = _describe_budget(job, settings)
    return f"mode {settings.mode}, {budget}{exceptions}, backend {job.backend}{precision}{passes}"


def _describe_budget(job: Job, settings: Settings) -> str:
    if settings.tolerance is not None:
        return f"tolerance {settings.tolerance}"
    tiles = Tiling(job.model.grid).in_mode(settings.mode).video_tiles
    all_sparse = replace(settings, dense_fraction=0, dense_layers=0)
    top_ks = [
        budget_for(all_sparse, layer, Step(step, job.steps)).top_k(tiles)
        for step in (0, job.steps - 1)
        for layer in range(job.model.source.layers)
    ]
    ends = (top_ks[0], top_ks[-1]) if settings.has_ramp else (min(top_ks), max(top_ks))
    return f"{' to '.join(str(int(end)) for end in dict.fromkeys(ends))} of {tiles} tiles kept"


def describe_peak_memory(device: torch.device) -> str:
    """The most that this process has held."""
    if device.type == "cuda":
        return f"peak memory {torch.cuda.max_memory_allocated(device) / GIB:.1f} GiB on the GPU"
    return f"peak memory {_peak_resident_bytes() / GIB:.1f} GiB"


def _peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def measured_error(pipe: Any) -> Iterator[list[str]]:
    """Around one video, on every rank that shares it. With a tolerance, the list has a line when this ends."""
    lines: list[str] = []
    if settings_of(pipe).tolerance is None:
        yield lines
        return
    with measure_error(pipe) as rows:
        yield lines
    if rows:
        worst = max(rows, key=lambda row: row.worst_error)
        lines.append(
            f"Kept {statistics.fmean(row.share_kept for row in rows):.0%} of the tiles on average. The largest error "
            f"was {worst.worst_error:.3f} (step {worst.step}, layer {worst.layer}, head {worst.worst_head})."
        )

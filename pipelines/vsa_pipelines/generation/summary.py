"""What `vsa generate` says of a finished video: its memory, and what a tolerance came to."""

import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch

from vsa_backend.models import measure_error, settings_of
from vsa_pipelines.machine import GIB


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

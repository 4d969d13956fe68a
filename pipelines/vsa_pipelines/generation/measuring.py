"""What a run kept and cost, for the closing line."""

import sys
from typing import Any

import psutil
import torch

from vsa_backend.models import settings_of
from vsa_backend.sparsity import kept_tiles
from vsa_backend.tiles import Tiling
from vsa_pipelines.generation.job import Job
from vsa_pipelines.generation.placement import GIB


def describe_attention(job: Job, pipe: Any) -> str:
    settings = settings_of(pipe)
    tiles = Tiling(job.model.grid).in_mode(settings.mode).video_tiles
    sparsities = settings.sparsity if isinstance(settings.sparsity, tuple) else (settings.sparsity,)
    kept = [kept_tiles(sparsity, tiles) for sparsity in sparsities]
    span = f"{min(kept)}" if min(kept) == max(kept) else f"{min(kept)} to {max(kept)}"
    dense_steps = settings.dense_steps(pipe.num_timesteps)
    dense = " and ".join(
        f"{count} {noun}{'s' * (count > 1)}"
        for count, noun in ((dense_steps, "step"), (settings.dense_layers, "layer"))
        if count
    )
    exceptions = f" (first {dense} dense)" if dense else ""
    return f"mode {settings.mode}, {span} of {tiles} tiles kept{exceptions}, backend {job.backend}"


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

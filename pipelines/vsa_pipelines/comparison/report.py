"""The figures of a comparison, as report.json and as lines for the terminal."""

from dataclasses import asdict
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray

from vsa_backend._internal import Tiling
from vsa_pipelines.comparison.runs import Results, SparseRun, for_each_layer
from vsa_pipelines.generation.job import Job

FORMAT_VERSION = 1

# A rule of thumb: a layer this far below the median layer's mass stands out, and dense layers cost speed.
_STANDS_OUT = 0.1
_MOST_DENSE = 0.25


def layers_to_keep_dense(mass_kept: NDArray[np.float64]) -> list[int]:
    """From the mass kept, [layers, steps]: the few layers that keep far less than the others."""
    by_layer = mass_kept.mean(axis=1)
    worst = np.argsort(by_layer, kind="stable")[: max(1, int(_MOST_DENSE * len(by_layer)))]
    return sorted(int(layer) for layer in worst if by_layer[layer] <= np.median(by_layer) - _STANDS_OUT)


def build_report(job: Job, prompt: str, results: Results) -> dict[str, Any]:
    runs = [_describe_run(run) for run in results.runs]
    device, model = job.placement.device, job.model
    return {
        "format_version": FORMAT_VERSION,
        **{name: runs[0][name] for name in ("psnr", "ssim", "speedup")},
        "prompt": prompt,
        "model": model.source.name,
        "adapter": None if model.adapter is None else str(model.adapter),
        "seed": job.seed,
        "video": {name: value for name, value in model.settings.stated().items() if name != "sparsity"},
        "grid": model.grid,
        "tiles": Tiling(model.grid).in_mode(runs[0]["mode"]).video_tiles,
        "machine": {
            "placement": str(job.placement),
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "backend": job.backend,
            "torch": torch.__version__,
            "diffusers": diffusers.__version__,
        },
        "dense": {"seconds": results.dense.seconds, "denoising_seconds": results.dense.denoising_seconds},
        "runs": runs,
    }


def _describe_run(run: SparseRun) -> dict[str, Any]:
    dense_layers = layers_to_keep_dense(run.mass_kept)
    sparsities = for_each_layer(run.settings.sparsity, len(run.mass_kept))
    return {
        **{name: value for name, value in asdict(run.settings).items() if name != "backend"},
        "psnr": run.psnr,
        "ssim": run.ssim,
        "speedup": run.speedup,
        "denoising_speedup": run.denoising_speedup,
        "seconds": run.video.seconds,
        "denoising_seconds": run.video.denoising_seconds,
        "mass_kept": float(run.mass_kept.mean()),
        "suggested_dense_layers": dense_layers,
        "suggested_sparsity": [
            0 if layer in dense_layers else value for layer, value in enumerate(sparsities)
        ],
        "mass_kept_by_layer_and_step": run.mass_kept.round(4).tolist(),
    }


def summary(results: Results) -> list[str]:
    row = "{:<20}{:>10}{:>8}{:>11}{:>10}{:>10}".format
    lines = [
        row("", "PSNR", "SSIM", "mass kept", "time", "speed-up"),
        row("dense", "", "", "", f"{results.dense.seconds:.1f} s", "").rstrip(),
    ]
    for run in results.runs:
        quality = f"{run.psnr:.1f} dB", f"{run.ssim:.3f}", f"{run.mass_kept.mean():.0%}"
        lines.append(row(run.label, *quality, f"{run.video.seconds:.1f} s", f"{run.speedup:.2f}x"))
    if all(run.speedup < 1 for run in results.runs):
        lines.append("Dense attention was faster here. Sparsity pays on long or large videos, on a GPU.")
    return [*lines, _suggestion(results.runs[0])]


def _suggestion(run: SparseRun) -> str:
    described = _describe_run(run)
    if not (layers := described["suggested_dense_layers"]):
        return f"At {run.label}, no layer keeps much less attention than the others."
    advice = (
        f"At {run.label}, much less attention is kept in layer{'s' * (len(layers) > 1)} "
        f"{', '.join(map(str, layers))} than in the others. To stay dense there: "
        f"--sparsity {','.join(f'{value:g}' for value in described['suggested_sparsity'])}"
    )
    if run.settings.mode == "vsa":
        advice += "\nWeights trained with VSA have adapted to their sparsity, so this can make them worse."
    return advice

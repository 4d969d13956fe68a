"""The figures of a comparison, as report.json and as lines for the terminal."""

from collections.abc import Sequence
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray

from vsa_backend._internal import Tiling, stored_settings
from vsa_pipelines.comparison.runs import Results, SparseRun, budget_option
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.model.weights.user_files import as_option

FORMAT_VERSION = 1

# A rule of thumb: a layer this far below the median layer's mass stands out, and dense layers cost speed.
# Keeping such layers dense has not been seen to help, so they are reported and not advised.
_STANDS_OUT = 0.1
_MOST_DENSE = 0.25


def layers_to_keep_dense(mass_kept: NDArray[np.float64]) -> list[int]:
    """From the mass kept, [layers, steps]: the few layers that keep far less than the others."""
    by_layer = np.nanmean(mass_kept, axis=1)
    worst = np.argsort(by_layer, kind="stable")[: max(1, int(_MOST_DENSE * len(by_layer)))]
    return sorted(int(layer) for layer in worst if by_layer[layer] <= np.median(by_layer) - _STANDS_OUT)


def fastest_holding(results: Results, min_psnr: float) -> SparseRun | None:
    """The fastest run in which every prompt has at least this PSNR."""
    return max((run for run in results.runs if run.worst_psnr >= min_psnr), key=results.speedup, default=None)


def build_report(
    job: Job, inputs: dict[str, Any], prompts: Sequence[str], results: Results, min_psnr: float | None
) -> dict[str, Any]:
    runs = [_describe_run(results, run) for run in results.runs]
    device, grid = job.device, job.model.grid(job.video)
    fastest = None if min_psnr is None else fastest_holding(results, min_psnr)
    names = {option: as_option(described) for option, described in inputs.items()}
    return {
        "format_version": FORMAT_VERSION,
        **{name: runs[0][name] for name in ("psnr", "ssim", "speedup")},
        "prompt": prompts[results.shown_prompt],
        "prompts": list(prompts),
        "min_psnr": min_psnr,
        "fastest_holding": None if fastest is None else fastest.label,
        "loras": names.get("lora", []),
        "model": names["model"],
        "adapter": names.get("adapter"),
        "inputs": inputs,
        "seed": job.seed,
        "video": job.video.stated(),
        "preset": names.get("preset", job.preset.name),
        **job.approximations,
        "grid": grid,
        "tiles": Tiling(grid).in_mode(runs[0]["mode"]).video_tiles,
        "machine": {
            "placement": job.placement,
            "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
            "backend": job.backend,
            "compiled": job.compiles,
            "torch": torch.__version__,
            "diffusers": diffusers.__version__,
        },
        "dense": {"seconds": results.dense.seconds, "denoising_seconds": results.dense.denoising_seconds},
        "runs": runs,
    }


def _describe_run(results: Results, run: SparseRun) -> dict[str, Any]:
    settings, dense_layers = run.settings, layers_to_keep_dense(run.figures.mass_kept)
    suggested = None
    if settings.has_fixed_sparsity:
        sparsities = np.broadcast_to(np.array(settings.sparsity), len(run.figures.mass_kept)).tolist()
        suggested = [0 if layer in dense_layers else value for layer, value in enumerate(sparsities)]
    return {
        "label": run.label,
        **{name: value for name, value in stored_settings(vars(settings)).items() if name != "backend"},
        **run.mean._asdict(),
        "worst_psnr": run.worst_psnr,
        "psnr_by_prompt": [score.psnr for score in run.scores],
        "speedup": results.speedup(run),
        "denoising_speedup": results.dense.denoising_seconds / run.mean.denoising_seconds,
        "error": run.error,
        "worst_error": run.worst_error,
        "share_kept": run.share_kept,
        "mass_kept": run.mass_kept,
        "suggested_dense_layers": dense_layers,
        "suggested_sparsity": suggested,
        **{
            f"{name}_by_layer_and_step": np.where(np.isnan(figure), np.array(None), figure.round(4)).tolist()
            for name, figure in run.figures._asdict().items()
        },
    }


def summary(results: Results, min_psnr: float | None = None) -> list[str]:
    """With several prompts, the figures are means, and the worst PSNR has a column."""
    worst = "{2:>10}" if len(results.dense_scores) > 1 else ""
    width = max(20, *(len(run.label) + 1 for run in results.runs))
    row = (f"{{0:<{width}}}{{1:>10}}{worst}" + "{3:>8}{4:>12}{5:>8}{6:>12}{7:>10}{8:>10}").format
    lines = [
        row("", "PSNR", "worst", "SSIM", "tiles kept", "error", "worst head", "time", "speed-up"),
        row("dense", *[""] * 6, f"{results.dense.seconds:.1f} s", "").rstrip(),
    ]
    for run in results.runs:
        quality = f"{run.mean.psnr:.1f} dB", f"{run.worst_psnr:.1f} dB", f"{run.mean.ssim:.3f}"
        cost = f"{run.mean.seconds:.1f} s", f"{results.speedup(run):.2f}x"
        attention = f"{run.share_kept:.0%}", f"{run.error:.3f}", f"{run.worst_error:.3f}"
        lines.append(row(run.label, *quality, *attention, *cost))
    if all(results.speedup(run) < 1 for run in results.runs):
        lines.append("Dense attention was faster here. Sparsity pays on long or large videos, on a GPU.")
    return lines if min_psnr is None else [*lines, _verdict(results, min_psnr)]


def _verdict(results: Results, min_psnr: float) -> str:
    if (run := fastest_holding(results, min_psnr)) is None:
        return f"No setting holds {min_psnr:g} dB on every prompt. Try a lower --sparsity or --tolerance."
    name, value = budget_option(run.settings)
    options = f"--mode {run.settings.mode} --{name} {value}"
    if run.settings.precision != "native":
        options += f" --precision {run.settings.precision}"
    return f"The fastest setting that holds {min_psnr:g} dB on every prompt: {options}"

"""From the command's options to the preset, its plot and the table of what was tried."""

import argparse
import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from vsa_backend._internal import checked_settings, merged_settings
from vsa_pipelines.comparison.plots import save_figure
from vsa_pipelines.console import say
from vsa_pipelines.files import remove_path
from vsa_pipelines.generation.job import Job, check_layer_count, prepare_job
from vsa_pipelines.generation.options import wanted_settings, wanted_speedups
from vsa_pipelines.model.loading import plan
from vsa_pipelines.model.presets import (
    FAST,
    Preset,
    as_options,
    checked_speedups,
    read_preset,
    write_preset,
)
from vsa_pipelines.tuning.search import Trial, dense_preset, fastest_holding, ladder, search
from vsa_pipelines.tuning.trials import Trials


def tune(args: argparse.Namespace, prompts: Sequence[str], output: Path) -> list[str]:
    """Writes the preset and its plot. Returns the lines of the report."""
    if args.preset == FAST.name:  # where the search starts anyway
        args.preset = None
    if args.tolerance and args.mode in (None, "auto"):
        args.mode = "grouped"
    job = prepare_job(args, None, args.device, len(prompts), next(iter(args.tolerance), None))
    for sparsity in args.sparsity:
        check_layer_count(job.model, sparsity)
    budgets = [
        checked_settings(**{name: x}) for name in ("sparsity", "tolerance") for x in getattr(args, name)
    ]
    _, fast = plan(job.model, FAST, {}, job.steps, args.device, args.dtype, args.offload)
    kept = _kept(args, job, fast)
    job.announce()
    plot, folder = output.with_suffix(".png"), output.with_name(f".{output.name}.tuning")
    if taken := [str(path) for path in (output, plot) if path.exists()]:
        say(f"Will replace {' and '.join(taken)}")

    with closing(Trials(args, job, prompts, folder)) as runs:
        plain = dense_preset(kept)
        dense, mode = runs.dense(replace(plain, attention=checked_settings(mode=kept.attention.get("mode"))))
        dense = replace(dense, preset=plain)
        if mode == "vsa":
            warnings.warn(
                "these weights have gates, and the dense run has neither them nor an adapter. The PSNR therefore "
                "includes what training changed, and a dense preset leaves the gates out.",
                stacklevel=2,
            )
        rungs = ladder(replace(kept, attention={**kept.attention, "mode": mode}), fast, budgets)
        trials = [dense, *search(rungs, dense, _fewer_steps(job), runs.attempt, args.min_psnr)]
    best = fastest_holding(trials, args.min_psnr)
    write_preset(output, best.preset)
    save_figure(_plot(trials, best, args.min_psnr), plot)
    remove_path(folder)
    return [*_table(trials), _verdict(trials, best, args.min_psnr), f"Wrote {output} and {plot}"]


def _kept(args: argparse.Namespace, job: Job, fast: Preset) -> Preset:
    """What the options and their preset state. Compiling is always stated, since it changes the rounding."""
    stated = {*read_preset(args.preset).speedups, *checked_speedups(wanted_speedups(args))}
    speedups = {name: value for name, value in job.preset.speedups.items() if name in stated}
    attention = merged_settings(job.preset.attention, job.attention | {"backend": None, "tolerance": None})
    compiling = {"compile": fast.speedups.get("compile", "off")}
    return Preset(video=wanted_settings(args), attention=attention, speedups=compiling | speedups)


def _fewer_steps(job: Job) -> range:
    """A distilled model's steps are fixed, and redrawing a video must leave one."""
    model = job.model
    is_fixed = model.settings.sampler not in (None, "model") or model.source.recipe is not None
    return range(model.steps if is_fixed else math.ceil(1 / job.conditions.get("strength", 1)), model.steps)


def _labels(trials: Sequence[Trial]) -> list[str]:
    return ["dense", *(f"run {number}" for number in range(1, len(trials)))]


def _table(trials: Sequence[Trial]) -> list[str]:
    row = "{:<6}{:>12}{:>10}{:>10}  {}".format
    dense, *others = trials
    lines = [
        row("", "worst PSNR", "time", "speed-up", ""),
        row("dense", "", f"{dense.seconds:.1f} s", "", ""),
    ]
    for label, trial in zip(_labels(trials)[1:], others, strict=True):
        cost = f"{trial.seconds:.1f} s", f"{dense.seconds / trial.seconds:.2f}x"
        preset = trial.preset
        options = as_options({"steps": preset.video.steps, **preset.attention, **preset.speedups})
        lines.append(row(label, f"{trial.worst_psnr:.1f} dB", *cost, options))
    return [line.rstrip() for line in lines]


def _verdict(trials: Sequence[Trial], best: Trial, min_psnr: float) -> str:
    bar = f"holds {min_psnr:g} dB on every prompt"
    if best is not trials[0]:
        return f"The fastest that {bar} is {_labels(trials)[trials.index(best)]}. Give its file to --preset."
    if any(trial.worst_psnr >= min_psnr for trial in trials[1:]):
        return f"Nothing that {bar} was faster than dense attention, so the preset is dense."
    return f"Nothing {bar}, so the preset is dense. Try a lower --min-psnr."


def _plot(trials: Sequence[Trial], best: Trial, min_psnr: float) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="grey", linestyle="--", label="as fast as dense")
    axes.axhline(min_psnr, color="firebrick", linestyle=":", label="--min-psnr")
    for label, trial in zip(_labels(trials)[1:], trials[1:], strict=True):
        marker, size, label = ("*", 16, f"{label}: chosen") if trial is best else ("o", 9, label)
        axes.plot(trials[0].seconds / trial.seconds, trial.worst_psnr, marker, markersize=size, label=label)
    axes.set(xlabel="speed-up of the whole video", ylabel="worst prompt's PSNR against dense (dB)")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure

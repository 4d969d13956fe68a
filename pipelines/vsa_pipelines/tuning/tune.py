"""From the command's options to the preset, its plot and the table of what was tried."""

import argparse
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from vsa_backend._internal import checked_settings, merged_settings
from vsa_pipelines.comparison.outputs import check_outputs
from vsa_pipelines.comparison.plots import save_figure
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
from vsa_pipelines.tuning.search import Trial, fastest_holding, ladder, reference_preset, search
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
    plot, folder = output.with_suffix(".png"), output.with_name(f".{output.name}.tuning")
    check_outputs(job, args.prompt_file, named=[output], derived=[plot])
    job.announce()

    with closing(Trials(args, job, prompts, folder)) as runs:
        reference, mode = _reference(runs, kept)
        forced = job.forced_attention(mode)
        kept = replace(kept, attention=merged_settings(kept.attention, {"mode": mode}, forced))
        rungs = ladder(kept, fast, [] if "sparsity" in forced else budgets)
        trials = [reference, *search(rungs, reference, _fewer_steps(job), runs.attempt, args.min_psnr)]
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


def _reference(runs: Trials, kept: Preset) -> tuple[Trial, str]:
    """The first run, with the preset that makes its videos again, and the mode for the other runs."""
    wants_gates = kept.attention.get("mode") == "vsa"
    # In `vsa` mode, stock weights would be given gates, and then pass for trained ones.
    attention = {} if wants_gates else checked_settings(mode=kept.attention.get("mode"))
    trial, mode = runs.reference(replace(reference_preset(kept, has_gates=False), attention=attention))
    trial = replace(trial, preset=reference_preset(kept, has_gates=mode == "vsa"))
    return trial, "vsa" if wants_gates else mode


def _fewer_steps(job: Job) -> range:
    """A distilled model's steps are fixed, and redrawing a video must leave one."""
    model = job.model
    is_fixed = model.settings.sampler not in (None, "model") or model.source.recipe is not None
    return range(model.steps if is_fixed else math.ceil(1 / job.conditions.get("strength", 1)), model.steps)


def _labels(trials: Sequence[Trial]) -> list[str]:
    reference = "as trained" if trials[0].preset.attention["mode"] == "vsa" else "dense"
    return [reference, *(f"run {number}" for number in range(1, len(trials)))]


def _table(trials: Sequence[Trial]) -> list[str]:
    row = "{:<10}{:>12}{:>10}{:>10}  {}".format
    (reference, *others), labels = trials, _labels(trials)
    lines = [
        row("", "worst PSNR", "time", "speed-up", ""),
        row(labels[0], "", f"{reference.seconds:.1f} s", "", ""),
    ]
    for label, trial in zip(labels[1:], others, strict=True):
        cost = f"{trial.seconds:.1f} s", f"{reference.seconds / trial.seconds:.2f}x"
        preset = trial.preset
        options = as_options({"steps": preset.video.steps, **preset.attention, **preset.speedups})
        lines.append(row(label, f"{trial.worst_psnr:.1f} dB", *cost, options))
    return [line.rstrip() for line in lines]


def _verdict(trials: Sequence[Trial], best: Trial, min_psnr: float) -> str:
    bar, labels = f"holds {min_psnr:g} dB on every prompt", _labels(trials)
    if best is not trials[0]:
        return f"The fastest that {bar} is {labels[trials.index(best)]}. Give its file to --preset."
    if any(trial.worst_psnr >= min_psnr for trial in trials[1:]):
        return f"Nothing that {bar} was faster than the first run, so the preset is {labels[0]}."
    return f"Nothing {bar}, so the preset is {labels[0]}. Try a lower --min-psnr."


def _plot(trials: Sequence[Trial], best: Trial, min_psnr: float) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="grey", linestyle="--", label=_labels(trials)[0])
    axes.axhline(min_psnr, color="firebrick", linestyle=":", label="--min-psnr")
    for label, trial in zip(_labels(trials)[1:], trials[1:], strict=True):
        marker, size, label = ("*", 16, f"{label}: chosen") if trial is best else ("o", 9, label)
        axes.plot(trials[0].seconds / trial.seconds, trial.worst_psnr, marker, markersize=size, label=label)
    axes.set(xlabel="speed-up of the whole video", ylabel="worst prompt's PSNR against the first run (dB)")
    axes.margins(0.15)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    return figure

"""From the command's options to the preset, its plot and the table of what was tried."""

import math
import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from vsa_backend._internal import ONE_DENSE_STEP, dense_warning, is_short
from vsa_backend.models._internal import FEW_STEPS
from vsa_pipelines.comparison.outputs import check_outputs
from vsa_pipelines.comparison.plots import save_figure
from vsa_pipelines.files import remove_path
from vsa_pipelines.generation.running import announce
from vsa_pipelines.model.resolve import Job, check_layer_count, resolve
from vsa_pipelines.presets import DENSE, FAST, PRESET_KEYS, Preset, write_preset
from vsa_pipelines.request import Request, as_options
from vsa_pipelines.speedups.applying import choose
from vsa_pipelines.tuning.search import Trial, fastest_holding, ladder, reference_preset, search
from vsa_pipelines.tuning.trials import Trials


def tune(
    options: Request,
    preset: Preset,
    budgets: Sequence[Request],
    prompts: Sequence[str],
    prompt_file: Path | None,
    min_psnr: float,
    output: Path,
) -> list[str]:
    """Writes the preset and its plot. Returns the lines of the report."""
    job = resolve(options, preset)
    for budget in budgets:
        check_layer_count(job.model, budget.attention.sparsity)
    options, fast = options.without("tolerance"), _fast_here(job)
    # What the options and their preset state. Compiling and fusing are always stated, since they change the rounding.
    stated = preset.request.without(*job.speedups.left_out).overridden_by(options).stated()
    kept = Request.of(compile=fast.speedups.compile or "off", fuse=fast.speedups.fuse or "off")
    kept = kept.with_values(**{name: value for name, value in stated.items() if name in PRESET_KEYS})
    plot, folder = output.with_suffix(".png"), output.with_name(f".{output.name}.tuning")
    check_outputs(job, prompt_file, named=[output], derived=[plot])
    announce(job)

    with closing(Trials(job, options, prompts, folder)) as runs:
        reference, mode = _reference(runs, kept)
        kept = kept.with_values(mode=mode)
        if mode == "vsa":  # gates keep the sparsity that they were trained for
            fast = fast.without(*DENSE.stated())
        if job.device.type != "cpu" and job.backend == "torch" and job.attention.backend != "torch":
            kept = kept.with_values(precision="native")  # without kernels, nothing runs in INT8
        if reason := job.why_dense(mode):
            warnings.warn(dense_warning(reason), stacklevel=1)
            kept, budgets = kept.overridden_by(DENSE), []
        rungs = ladder(kept, fast, budgets)
        trials = [reference, *search(rungs, reference, _fewer_steps(job), runs.attempt, min_psnr)]
    best = fastest_holding(trials, min_psnr)
    write_preset(output, best.preset)
    save_figure(_plot(trials, best, min_psnr), plot)
    remove_path(folder)
    return [*_table(trials), _verdict(trials, best, min_psnr), f"Wrote {output} and {plot}"]


def _fast_here(job: Job) -> Request:
    """What `fast` comes to in this job's call. A preset's file adapts to no call, so it must state that."""
    speedups = choose(job.target, FAST, Request.of(offload=job.options.speedups.offload)).in_call(job.steps)
    fast = Request.of(**{name: str(each) for name, each in speedups.items()})
    if is_short(job.tokens, job.device):
        return fast.overridden_by(DENSE)
    fast = replace(fast, attention=FAST.request.attention)
    return fast.with_values(dense_fraction=ONE_DENSE_STEP) if job.steps < FEW_STEPS else fast


def _reference(runs: Trials, kept: Request) -> tuple[Trial, str]:
    """The first run, with the preset that makes its videos again, and the mode for the other runs."""
    wants_gates = kept.attention.mode == "vsa"
    # In `vsa` mode, stock weights would be given gates, and then pass for trained ones.
    first = reference_preset(kept, has_gates=True).without("mode")
    trial, mode = runs.reference(first if wants_gates else first.with_values(mode=kept.attention.mode))
    trial = replace(trial, preset=reference_preset(kept, has_gates=mode == "vsa"))
    return trial, "vsa" if wants_gates else mode


def _fewer_steps(job: Job) -> range:
    """Steps that the user gave stay, and so do a distilled model's. Redrawing a video must leave one."""
    model, steps = job.model, job.video.steps or 0
    is_fixed = job.wanted.video.steps or job.video.sampler in model.distilled_samplers or model.recipe
    return range(steps if is_fixed else math.ceil(1 / job.conditions.get("strength", 1)), steps)


def _labels(trials: Sequence[Trial]) -> list[str]:
    reference = "as trained" if trials[0].preset.attention.mode == "vsa" else "dense"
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
        options = as_options({"steps": preset.video.steps, **vars(preset.attention), **vars(preset.speedups)})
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

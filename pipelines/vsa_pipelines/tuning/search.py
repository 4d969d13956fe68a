"""Which presets to try, and in which order."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vsa_backend import Ramp
from vsa_backend._internal import merged_settings
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.presets import DENSE, FAST, Preset

MOST_TRIALS = 5  # three on the ladder and two with fewer steps, besides the reference

# From mild to bold: a ramp, TaylorSeer's interval, and whether INT8, FP8 and fast decoding are on.
# Halving starts in the middle, which is `fast`.
_RUNGS = (
    (Ramp(0.25, 0.75), None, False),
    (Ramp(0.5, 0.875), None, True),
    (Ramp(0.5, 0.875), 2, True),
    (FAST.without_gates["sparsity"], 3, True),
    (Ramp(0.75, 0.95), 3, True),
    (Ramp(0.75, 0.95), 4, True),
    (Ramp(0.85, 0.97), 5, True),
)


@dataclass(frozen=True)
class Trial:
    """A preset's videos against the reference's. The times are means over the prompts."""

    preset: Preset
    worst_psnr: float
    seconds: float
    denoising_seconds: float


def ladder(kept: Preset, fast: Preset, budgets: Sequence[Mapping[str, Any]]) -> list[Preset]:
    """Every rung has what the user `kept`, and only what is left of `fast` on this model and machine.

    `budgets` are sparsities or tolerances to spread over the rungs, in place of the ramps.
    """
    budgets = sorted(budgets, key=_boldness)
    presets: list[Preset] = []
    for number, (ramp, interval, is_rounded) in enumerate(_RUNGS):
        attention = {} if kept.attention["mode"] == "vsa" else dict(fast.without_gates)
        if isinstance(attention.get("sparsity"), Ramp):
            attention["sparsity"] = ramp
        budget = budgets[number * len(budgets) // len(_RUNGS)] if budgets else {}
        attention = merged_settings(attention, fast.attention if is_rounded else {}, kept.attention, budget)
        speedups = {name: value for name, value in fast.speedups.items() if is_rounded and name != "cache"}
        if interval and "cache" in fast.speedups:
            speedups["cache"] = f"taylor:{interval}"
        preset = replace(kept, attention=attention, speedups={**speedups, **kept.speedups})
        presets += [preset] * (preset not in presets)
    return presets


def _boldness(budget: Mapping[str, Any]) -> float:
    (value,) = budget.values()
    return statistics.fmean([value.first, value.last] if isinstance(value, Ramp) else np.atleast_1d(value))


def reference_preset(kept: Preset, has_gates: bool) -> Preset:
    """What the others are measured against. Gates were trained for sparse attention, so it stays as it is for them."""
    attention = {"mode": "vsa"} if has_gates else {"mode": "grouped", **DENSE}
    return Preset(video=kept.video, attention=attention, speedups={"compile": kept.speedups["compile"]})


def search(
    rungs: Sequence[Preset],
    reference: Trial,
    steps: range,
    attempt: Callable[[Preset], Trial],
    min_psnr: float,
) -> list[Trial]:
    """Halves the ladder, on which quality should fall, and then tries fewer steps.

    `steps` holds the counts that the model can run, and its `stop` is that of the reference.
    """
    trials: list[Trial] = []

    def holds(preset: Preset) -> bool:
        trials.append(attempt(preset))
        return trials[-1].worst_psnr >= min_psnr

    def holds_in(count: int, preset: Preset) -> bool:
        return count in steps and holds(
            replace(preset, video=preset.video.overridden_by(Defaults(steps=count)))
        )

    rungs = [rung for rung in rungs if rung != reference.preset]
    low, high = 0, len(rungs)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if holds(rungs[middle]) else (low, middle)

    # The reference, in as many steps as could still win.
    best = fastest_holding([reference, *trials], min_psnr)
    count = min(
        math.ceil(steps.stop * best.denoising_seconds / reference.denoising_seconds) - 1, steps.stop // 2
    )
    if holds_in(count, reference.preset):
        holds_in(count // 2, reference.preset)
    elif best is reference:
        holds_in(max(steps.stop * 3 // 4, count + 1), reference.preset)
    else:  # fewer steps in place of the cache
        speedups = {name: value for name, value in best.preset.speedups.items() if name != "cache"}
        holds_in(steps.stop // 2, replace(best.preset, speedups=speedups))
    return trials


def fastest_holding(trials: Sequence[Trial], min_psnr: float) -> Trial:
    return min((trial for trial in trials if trial.worst_psnr >= min_psnr), key=lambda trial: trial.seconds)

"""Which presets to try, and in which order."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vsa_backend import Ramp
from vsa_pipelines.presets import DENSE, FAST
from vsa_pipelines.request import Request

MOST_TRIALS = 5  # three on the ladder and two with fewer steps, besides the reference

# From mild to bold: a ramp, TaylorSeer's interval, and whether INT8, FP8 and fast decoding are on.
# Halving starts in the middle, which is `fast`.
_RUNGS = (
    (Ramp(0.25, 0.75), None, False),
    (Ramp(0.5, 0.875), None, True),
    (Ramp(0.5, 0.875), 2, True),
    (FAST.request.attention.sparsity, 3, True),
    (Ramp(0.75, 0.95), 3, True),
    (Ramp(0.75, 0.95), 4, True),
    (Ramp(0.85, 0.97), 5, True),
)


@dataclass(frozen=True)
class Trial:
    """A preset's videos against the reference's. The times are means over the prompts."""

    preset: Request
    worst_psnr: float
    seconds: float
    denoising_seconds: float


def ladder(kept: Request, fast: Request, budgets: Sequence[Request]) -> list[Request]:
    """Every rung has what the user `kept`, and only what is left of `fast` for these weights and this machine.

    `budgets` are sparsities or tolerances to spread over the rungs, in place of the ramps.
    """
    budgets = sorted(budgets, key=_boldness)
    presets: list[Request] = []
    for number, (ramp, interval, is_rounded) in enumerate(_RUNGS):
        rung = fast.without("cache") if is_rounded else fast.without("precision", *fast.speedups.stated())
        if isinstance(fast.attention.sparsity, Ramp):
            rung = rung.with_values(sparsity=ramp)
        if interval and fast.speedups.cache:
            rung = rung.with_values(cache=f"taylor:{interval}")
        budget = budgets[number * len(budgets) // len(_RUNGS)] if budgets else Request()
        preset = rung.overridden_by(kept).overridden_by(budget)
        presets += [preset] * (preset not in presets)
    return presets


def _boldness(budget: Request) -> float:
    (value,) = budget.stated().values()
    return statistics.fmean([value.first, value.last] if isinstance(value, Ramp) else np.atleast_1d(value))


def reference_preset(kept: Request, has_gates: bool) -> Request:
    """What the others are measured against. Gates were trained for sparse attention, so it stays as it is for them."""
    attention = Request.of(mode="vsa") if has_gates else DENSE.with_values(mode="grouped")
    return attention.with_values(
        **kept.video.stated(), compile=kept.speedups.compile, fuse=kept.speedups.fuse
    )


def search(
    rungs: Sequence[Request],
    reference: Trial,
    steps: range,
    attempt: Callable[[Request], Trial],
    min_psnr: float,
) -> list[Trial]:
    """Halves the ladder, on which quality should fall, and then tries fewer steps.

    `steps` holds the counts that the model can run, and its `stop` is that of the reference.
    """
    trials: list[Trial] = []

    def holds(preset: Request) -> bool:
        trials.append(attempt(preset))
        return trials[-1].worst_psnr >= min_psnr

    def holds_in(count: int, preset: Request) -> bool:
        return count in steps and holds(preset.with_values(steps=count))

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
        holds_in(steps.stop // 2, best.preset.without("cache"))
    return trials


def fastest_holding(trials: Sequence[Trial], min_psnr: float) -> Trial:
    return min((trial for trial in trials if trial.worst_psnr >= min_psnr), key=lambda trial: trial.seconds)

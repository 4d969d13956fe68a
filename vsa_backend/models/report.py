"""The record of a denoising loop, and the line that says what its attention did."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vsa_backend.config import Settings


class StepRun(NamedTuple):
    """What one transformer did in one step."""

    settings: Settings  # after adapting, and with the backend that ran
    steps: int
    tiles: int
    kept: tuple[int, ...]  # of the tiles, by each sparse layer. Empty in a dense step, and 0 with a tolerance
    has_selector: bool = False  # which may keep any number


@dataclass(eq=False)
class Report:
    """What a call has done so far. It is put into words only if someone reads it."""

    passes: int = 0
    passes_run: int = 0
    steps: list[StepRun] = field(default_factory=list)  # not those that a cache skipped whole

    def __str__(self) -> str:
        sparse = [step for step in self.steps if step.kept]
        counts = {"dense": len(self.steps) - len(sparse), "sparse": len(sparse)}
        parts = [_describe_sparse(sparse) if sparse else "dense attention"]
        if any(step.settings.precision == "int8" for step in self.steps):
            parts.append("int8")
        parts.append(f"{self.passes_run} of {self.passes} passes run")
        kinds = [f"{count} {kind}" for kind, count in counts.items() if count]
        ending = f" in {' and '.join(kinds)} step{'s' * (len(self.steps) > 1)}" if kinds else ""
        return ", ".join(parts) + ending


@dataclass(eq=False)
class Call:
    """One denoising loop: a call of a pipeline, or one chunk of its video. Both experts are given the same one."""

    steps: int
    scheduler: Any
    report: Report = field(default_factory=Report)  # the chunks of a video share one
    skipped: int = 0  # a cache adds 1 for each pass that it predicts, or whose blocks it skips
    skipped_earlier: int = 0  # before the step in hand

    def count_step(self, passes: int, run: StepRun) -> None:
        passes_run = passes - (self.skipped - self.skipped_earlier)
        self.skipped_earlier = self.skipped
        self.report.passes += passes
        self.report.passes_run += passes_run
        if passes_run > 0:
            self.report.steps.append(run)


class Tally:
    """A count that is kept as a chain. torch.compile would guard on an integer, and compile again as it grows."""

    def __init__(self, earlier: "Tally | None" = None) -> None:
        self.earlier = earlier

    def count(self) -> int:
        count, link = 0, self.earlier
        while link is not None:
            count, link = count + 1, link.earlier
        return count


def _describe_sparse(steps: list[StepRun]) -> str:
    last = steps[-1]
    settings = last.settings
    dense = {"step": settings.dense_steps(last.steps), "layer": settings.dense_layers}
    firsts = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in dense.items() if count]
    exceptions = f" (first {' and '.join(firsts)} dense)" if firsts else ""
    return f"mode {settings.mode}, {_describe_budget(steps)}{exceptions}, backend {settings.backend}"


def _describe_budget(steps: list[StepRun]) -> str:
    settings = steps[-1].settings
    if settings.tolerance is not None:
        return f"tolerance {settings.tolerance}"
    if steps[-1].has_selector:
        return f"the selector's choice of {steps[-1].tiles} tiles"
    kept = [count for step in steps for count in step.kept]
    ends = (kept[0], kept[-1]) if settings.has_ramp else (min(kept), max(kept))
    return f"{' to '.join(map(str, dict.fromkeys(ends)))} of {steps[-1].tiles} tiles kept"

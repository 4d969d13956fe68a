"""Checking, timing and weighing one function."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from vsa_pipelines.console import UserError

Measurement = dict[str, Any]

_MILLISECONDS_A_CASE = 250
_FEWEST_CALLS, _MOST_CALLS = 5, 100


@dataclass(frozen=True)
class Case:
    """`function(*inputs)`, whose result has been checked."""

    name: str
    function: Callable[..., Any]
    inputs: Sequence[Tensor] = ()
    backward: bool = False
    notes: Measurement = field(default_factory=dict)
    warm_up: Callable[[], object] | None = None  # for a function so slow that it is timed once, after this
    scale: float = 1  # the time is multiplied by this, where the function is a sample of longer work


@dataclass(frozen=True)
class Run:
    """A case that prepares, times and checks itself."""

    name: str
    measure: Callable[[], Measurement]


class Benchmark(Protocol):
    @property
    def name(self) -> str: ...

    def cases(self, device: torch.device) -> Iterator[Case | Run]: ...


def relative_error(got: Tensor, want: Tensor) -> float:
    return (torch.dist(got.float(), want.float()) / want.float().norm()).item()


def check(name: str, errors: Sequence[float], tolerance: float) -> Measurement:
    """The note that goes with a case which passed."""
    if not all(error <= tolerance for error in errors):
        raise UserError(
            f"{name} gave a wrong result (relative errors {errors}, allowed {tolerance}), so it was not timed. "
            "Please report this with the output of `vsa info`."
        )
    return {"error": float(f"{max(errors):.2g}")}


def with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output and every input's gradient. The third input, v, stands in for the output's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, inputs[2])]


def _times(call: Callable[[], object], count: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return list(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def _cost(call: Callable[[], object], warm_up: Callable[[], object] | None = None) -> tuple[float, float]:
    """Median milliseconds of calls made back to back, and peak MiB beyond the inputs."""
    _times(warm_up or call, 1)  # compiles, and lets libraries make their workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (once,) = _times(call, 1)
    extra = torch.cuda.max_memory_allocated() - before
    count = min(max(round(_MILLISECONDS_A_CASE / once), _FEWEST_CALLS), _MOST_CALLS)
    return round(once if warm_up else statistics.median(_times(call, count)), 3), round(extra / 2**20, 1)


def measure(case: Case | Run) -> Measurement:
    row: Measurement = {"case": case.name}
    if isinstance(case, Run):
        return row | case.measure()
    with torch.no_grad():
        row["forward_ms"], row["forward_mib"] = _cost(lambda: case.function(*case.inputs), case.warm_up)
    if case.scale != 1:
        row |= {"forward_ms": round(row["forward_ms"] * case.scale, 3), "multiplied_by": case.scale}
    if case.backward:
        row["with_backward_ms"], row["with_backward_mib"] = _cost(
            lambda: with_gradients(case.function, case.inputs)
        )
    return row | case.notes

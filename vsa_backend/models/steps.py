"""Following a pipeline's denoising loop, to tell its transformers which step it is."""

import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from diffusers import ModularPipeline

from vsa_backend.config import Step
from vsa_backend.models import compat
from vsa_backend.models.families import COMPONENTS, unwrap
from vsa_backend.models.methods import unwrap_method, wrap_method
from vsa_backend.models.patch import Patch, patch_of
from vsa_backend.models.report import Call

logger = logging.getLogger("vsa_backend")


def follow_steps(pipe: Any) -> None:
    """A modular pipeline calls `loop_step` once a step. Others are followed through their progress bar.

    They open it when the loop starts, advance it once a step however many forwards guidance takes, and close it
    however the loop ends. It also lies outside any compiled graph.
    """
    for owner, name, wrapper in _wrappers(pipe):
        wrap_method(owner, name, wrapper)


def unfollow_steps(pipe: Any) -> None:
    for owner, name, _ in _wrappers(pipe):
        unwrap_method(owner, name)


def configure_progress_bar(pipe: Any, **options: Any) -> None:
    """A modular pipeline's own method does not reach a loop that is nested in other blocks."""
    for owner in compat.blocks_of(pipe) if isinstance(pipe, ModularPipeline) else [pipe]:
        if hasattr(owner, "set_progress_bar_config"):
            owner.set_progress_bar_config(**options)


def _wrappers(pipe: Any) -> list[tuple[Any, str, Callable[..., Any]]]:
    if isinstance(pipe, ModularPipeline):
        return [(block, "loop_step", _loop_step) for block in compat.blocks_of(pipe)]
    return [(pipe, "progress_bar", _progress_bar), (pipe, "check_inputs", _check_inputs)]


def _transformers(pipe: Any) -> dict[str, Any]:
    """Those that it has now, of any class."""
    return {name: unwrap(getattr(pipe, name)) for name in COMPONENTS if getattr(pipe, name, None) is not None}


def _patches(pipe: Any) -> list[Patch]:
    return [patch for transformer in _transformers(pipe).values() if (patch := patch_of(transformer))]


def _announce(pipe: Any, call: Call | None, number: int = 0) -> None:
    """End the step in hand, and begin this one, or with None leave the loop. For this thread alone.

    Each step is a new object, by which a cache tells that its passes belong together.
    """
    patches = _patches(pipe)
    used = [patch for patch in patches if patch.passes()]
    if used and (ended := used[0].thread.running.call) is not None:
        ended.count_step(sum(patch.passes() for patch in used), used[0].step_run(ended.steps))
    step = None if call is None else Step(number, call.steps)
    for patch in patches:
        patch.join(call)
        patch.announce(step)


def _log(call: Call) -> None:
    if call.report.passes:  # a pipeline may show a bar for something else, such as decoding
        logger.info("%s", call.report)


def _warn_of_dense_transformers(pipe: Any) -> None:
    for name, transformer in _transformers(pipe).items():
        if patch_of(transformer) is None:
            warnings.warn(
                f"pipe.{name} is not sparse: it was set after apply_vsa(pipe), or VSA was removed from it. Call "
                f"apply_vsa(pipe, ...) again with your settings, or apply_vsa(pipe.{name}, sparsity=0) to keep it "
                "dense.",
                stacklevel=1,
            )


def _loop_step(block: Any, loop_step: Callable[..., Any], pipe: Any, state: Any, **position: Any) -> Any:
    if position.get("i", 0) == 0:
        _warn_of_dense_transformers(pipe)
    timesteps = getattr(state, "timesteps", None)
    if "i" not in position or timesteps is None:  # a loop over something else, such as chunks of the video
        return loop_step(pipe, state, **position)
    number, patches = position["i"], _patches(pipe)
    earlier = patches[0].thread.running.latest_call if patches and number > 0 else None
    call = earlier or Call(len(timesteps), getattr(pipe, "scheduler", None))
    _announce(pipe, call, number)
    try:
        result = loop_step(pipe, state, **position)
    finally:
        _announce(pipe, None)
    if number == call.steps - 1:
        _log(call)
    return result


def _check_inputs(pipe: Any, check_inputs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each run starts with this call. The user may have set another progress bar since the last."""
    wrap_method(pipe, "progress_bar", _progress_bar)
    return check_inputs(*args, **kwargs)


def _progress_bar(
    pipe: Any, make_bar: Callable[..., Any], iterable: Any = None, total: int | None = None
) -> "_Bar":
    _warn_of_dense_transformers(pipe)
    bar = make_bar(total=total) if iterable is None else make_bar(iterable)
    return _Bar(bar, pipe, len(iterable) if total is None else total)


def _scheduled_steps(scheduler: Any, total: int) -> int:
    """The steps of one loop. A bar's `total` is more if it spans several, or a distilled sampler cuts it short."""
    if getattr(scheduler, "timesteps", None) is None:
        return total
    lists_final_zero = type(scheduler).__name__ == "LTXEulerAncestralRFScheduler"
    return min(total, len(scheduler.timesteps) - lists_final_zero)


class _Bar:
    """The pipeline's own bar, announcing the coming step.

    Some pipelines open one bar, then set the timesteps for each chunk of the video. Each chunk counts from 0. Its
    length is read after its first step, which is dense whatever the length.
    """

    def __init__(self, bar: Any, pipe: Any, total: int) -> None:
        self._bar, self._pipe, self._total = bar, pipe, total
        self._timesteps = getattr(pipe.scheduler, "timesteps", None)
        self._step, self._in_chunks, self._is_open = 0, False, True
        self._call = Call(_scheduled_steps(pipe.scheduler, total), pipe.scheduler)
        _announce(pipe, self._call)

    def __enter__(self) -> "_Bar":
        self._entered = self._bar
        self._bar = self._entered.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        self._end()
        return self._entered.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        try:
            for step, item in enumerate(self._bar):
                _announce(self._pipe, self._call, step)
                yield item
        finally:
            self._end()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def update(self, n: int = 1) -> Any:
        scheduler = self._pipe.scheduler
        if (timesteps := getattr(scheduler, "timesteps", None)) is not self._timesteps:
            self._timesteps, self._in_chunks = timesteps, True
            if self._step > 0:
                self._begin_chunk()
            self._step, self._call.steps = 0, _scheduled_steps(scheduler, self._total)
        self._step += n
        if self._in_chunks and self._step >= self._call.steps:
            self._step %= self._call.steps
            self._begin_chunk()
        _announce(self._pipe, self._call, self._step)
        return self._bar.update(n)

    def close(self) -> None:
        self._end()
        self._bar.close()

    def _begin_chunk(self) -> None:
        self._call = Call(self._call.steps, self._pipe.scheduler, self._call.report)

    def _end(self) -> None:
        if self._is_open:
            self._is_open = False
            _announce(self._pipe, None)
            _log(self._call)

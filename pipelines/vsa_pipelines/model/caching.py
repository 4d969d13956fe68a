"""diffusers' caches, which predict some of the transformer's passes in place of running them."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from diffusers import FirstBlockCacheConfig, SeaCacheConfig
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.taylorseer_cache import TaylorSeerState

from vsa_backend._internal import Step
from vsa_backend.models._internal import context_parallel_config, patch_of, transformers_of
from vsa_pipelines.console import UserError
from vsa_pipelines.model.compiling import blocks_of
from vsa_pipelines.model.kinds import WAN_VACE, PipelineKind
from vsa_pipelines.model.schedulers import adds_noise

_DEFAULT_VALUES = {"taylor": 3, "sea": 0.25, "first-block": 0.05}  # the thresholds are diffusers' own
_HOOK = "vsa_cache"
_hooks = HookRegistry.check_if_exists_or_initialize


@dataclass(frozen=True)
class Cache:
    name: str
    value: float  # taylor runs one step in this many; the others skip while a change stays below it

    @classmethod
    def parse(cls, text: object) -> "Cache":
        name, colon, written = str(text).partition(":")
        with suppress(KeyError, ValueError):
            default = _DEFAULT_VALUES[name]
            value = type(default)(written) if colon else default
            if (1 if name == "taylor" else 0) < value < math.inf:
                return cls(name, value)
        raise UserError(
            "cache must be taylor[:N], which runs every Nth step (2 or more), sea[:THRESHOLD] or "
            f"first-block[:THRESHOLD], with a threshold above 0, or none, got {text!r}."
        )

    def __str__(self) -> str:
        return f"{self.name}:{self.value}"

    @property
    def hooks_blocks(self) -> bool:
        return self.name != "taylor"

    def obstacle(self, kind: PipelineKind, scheduler: Any) -> str | None:
        """Why this cache cannot work in such a pipeline, if it cannot."""
        if adds_noise(scheduler):
            return f"{type(scheduler).__name__} adds noise at each step, so no step can be predicted from the last"
        if self.name == "sea" and kind.class_name != "WanPipeline":
            return f"SeaCache works in Wan's text-to-video pipeline, not in {kind.class_name} (taylor works in all)"
        # VACE adds its hints between the blocks, so a skipped pass would get them twice.
        unknown_blocks = kind.class_name.startswith(("HunyuanVideo15", "Cosmos", "LTX2", "MiniMaxH3"))
        if self.name == "first-block" and (unknown_blocks or kind == WAN_VACE):
            return f"the first-block cache cannot skip the blocks of {kind.class_name} (taylor works in all)"
        return None


def taylor_runs(step: Step, interval: float) -> bool:
    """TaylorSeer's schedule, with the first fifth of the steps as its warm-up."""
    warm_up = math.ceil(step.total / 5)
    return step.number < warm_up or (step.number - warm_up - 1) % interval == 0


@dataclass
class _Video:
    """What a cache knows of the video in hand."""

    asked: int = 0  # passes
    run: int = 0
    step: Step | None = None
    branch: int = 0  # which pass of the step: guidance takes two or more, and each has its own history
    histories: dict[tuple[Any, int], TaylorSeerState] = field(default_factory=dict)  # by expert and branch
    begun: set[Any] = field(default_factory=set)  # the experts that have run


class _Skipper:
    """Decides on every pass of a pipeline. Many pipelines tell a cache nothing, so this follows VSA's steps."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.video = cache, _Video()

    def __call__(self, transformer: Any, forward: Callable[[], Any]) -> Any:
        patch = patch_of(transformer)
        step = None if patch is None else patch.thread.running.step
        video = self._advance(step)
        if self.cache.name == "taylor":
            output = self._taylor(transformer, forward)
        elif self.cache.name == "first-block":
            output = self._first_block(transformer, forward)
        else:  # Wan's pipeline tells SeaCache its steps and noise levels
            output = forward()
        if step is not None and (step.number + 1, video.branch, video.run) == (step.total, 0, video.asked):
            warnings.warn(
                f"the cache {self.cache} skipped nothing. It needs more steps, or a higher value.",
                stacklevel=1,
            )
        return output

    def _advance(self, step: Step | None) -> _Video:
        """The passes of one step are told the very same object, so a video that was cut short is not continued."""
        earlier = self.video.step
        is_same = step is not None and step is earlier
        if not is_same and (earlier is None or step != Step(earlier.number + 1, earlier.total)):
            self.video = _Video()
        video = self.video
        video.step, video.branch, video.asked = step, video.branch + 1 if is_same else 0, video.asked + 1
        return video

    def _taylor(self, transformer: Any, forward: Callable[[], Any]) -> Any:
        """Extrapolates the whole output. That equals diffusers' lite mode, and needs no hook in a compiled block."""
        video = self.video
        if video.step is None:
            return forward()
        history = video.histories.setdefault((transformer, video.branch), TaylorSeerState(torch.float32))
        history.current_step = video.step.number
        has_slope = len(history.taylor_factors.get(0, ())) > 1  # a second expert starts without one
        if has_slope and not taylor_runs(video.step, self.cache.value):
            return tuple(history.predict())
        video.run += 1
        history.update(output := forward())
        return output

    def _first_block(self, transformer: Any, forward: Callable[[], Any]) -> Any:
        if context_parallel_config(transformer) is not None:
            raise UserError(
                "the first-block cache cannot share a video between processes, as each would skip other passes. "
                "Use taylor."
            )
        if transformer not in self.video.begun:
            self.video.begun.add(transformer)
            _hooks(transformer).reset_stateful_hooks()
        with transformer.cache_context(f"branch {self.video.branch}"):
            return forward()


class _TransformerHook(ModelHook):
    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    def new_forward(self, transformer: Any, *args: Any, **kwargs: Any) -> Any:
        return self.skipper(transformer, partial(self.fn_ref.original_forward, *args, **kwargs))


class _LastBlockHook(ModelHook):
    """Lies inside diffusers' hook, so it counts only the passes that reach the block."""

    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    def post_forward(self, block: Any, output: Any) -> Any:
        self.skipper.video.run += 1
        return output


def enable_cache(pipe: Any, cache: Cache) -> None:
    """After compiling, and before offloading, which would drop a later hook after one video."""
    skipper = _Skipper(cache)
    for transformer in transformers_of(pipe).values():
        if cache.hooks_blocks:
            _hooks(blocks_of(transformer)[-1]).register_hook(_LastBlockHook(skipper), _HOOK)
            config = SeaCacheConfig if cache.name == "sea" else FirstBlockCacheConfig
            transformer.enable_cache(config(threshold=cache.value))
        _hooks(transformer).register_hook(_TransformerHook(skipper), _HOOK)


def reset_cache(pipe: Any) -> None:
    """diffusers does this only at the end of a call, which an interrupted call never reaches."""
    for transformer in transformers_of(pipe).values():
        if getattr(transformer, "is_cache_enabled", False):
            _hooks(transformer).reset_stateful_hooks()


def describe_passes(pipe: Any) -> str:
    """Of the latest video, after `enable_cache`."""
    video = _hooks(next(iter(transformers_of(pipe).values()))).get_hook(_HOOK).skipper.video
    return f"{video.run} of {video.asked} passes run"

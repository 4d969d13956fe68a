"""`--cache`: diffusers' caches, which predict some of the transformer's passes in place of running them."""

import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from diffusers import FirstBlockCacheConfig, SeaCacheConfig, WanPipeline
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.taylorseer_cache import TaylorSeerState
from torch.utils._pytree import tree_flatten, tree_unflatten

from vsa_backend._internal import Step
from vsa_backend.models._internal import FEW_STEPS, context_parallel_config, patch_of, transformers_of
from vsa_pipelines.console import UserError
from vsa_pipelines.speedups.speedup import Speedup, Target, blocks_of

_DEFAULT_LIMITS = {"taylor": 3, "sea": 0.25, "first-block": 0.05}  # the thresholds are diffusers' own
# Not VACE, which adds its hints between the blocks, so that a skipped pass would get them twice.
_SKIPS_BLOCKS = re.compile("(Wan|HunyuanVideo|CogVideoX|LTXVideo)Transformer3DModel")
# In the class names of the schedulers that add noise whatever their config says.
_ALWAYS_NOISY = re.compile(
    "Ancestral|SDE|Stochastic|LCM|TCD|SCM|DDPM|SASolver|CogVideoXDPM|CosineDPM|FastWan"
)
_HOOK = "vsa_cache"
_hooks = HookRegistry.check_if_exists_or_initialize


@dataclass(frozen=True)
class Cache(Speedup):
    off = "none"

    limit: float = 0  # taylor runs one step in this many; the others skip while a change stays below it

    @classmethod
    def parse(cls, name: str, text: object) -> Self:
        method, colon, written = str(text).partition(":")
        with suppress(KeyError, ValueError):
            default = _DEFAULT_LIMITS[method]
            limit = type(default)(written) if colon else default
            if (1 if method == "taylor" else 0) < limit < math.inf:
                return cls(method, limit=limit)
        raise UserError(
            "cache must be taylor[:N], which runs every Nth step (2 or more), sea[:THRESHOLD] or "
            f"first-block[:THRESHOLD], with a threshold above 0, or none, got {text!r}."
        )

    def __str__(self) -> str:
        return f"{self.value}:{self.limit}"

    def obstacle(self, target: Target) -> str | None:
        pipeline, transformers = target.pipeline.__name__, target.transformers.values()
        if "cache" not in target.earlier and any(getattr(x, "is_cache_enabled", False) for x in transformers):
            return "the pipeline has one of diffusers' caches already"
        if self.value == "sea" and not issubclass(target.pipeline, WanPipeline):
            return f"SeaCache works in Wan's text-to-video pipeline, not in {pipeline} (taylor works in all)"
        skips_blocks = all(_SKIPS_BLOCKS.fullmatch(type(each).__name__) for each in transformers)
        if self.value == "first-block" and not skips_blocks:
            return f"the first-block cache cannot skip the blocks of {pipeline} (taylor works in all)"
        return _noise_of(target.parts.get("scheduler"))

    def why_no_gain(self, target: Target) -> None:
        """It saves as much on a CPU."""

    def acts_in(self, steps: int) -> bool:
        return steps >= FEW_STEPS or not self.adapts

    def apply(self, pipe: Any, target: Target) -> None:
        skipper = _Skipper(self)
        for transformer in target.transformers.values():
            if self.value != "taylor":
                _hooks(blocks_of(transformer)[-1]).register_hook(_LastBlockHook(skipper), _HOOK)
                config = SeaCacheConfig if self.value == "sea" else FirstBlockCacheConfig
                transformer.enable_cache(config(threshold=self.limit))
            _hooks(transformer).register_hook(_TransformerHook(skipper), _HOOK)

    def remove(self, pipe: Any) -> None:
        for transformer in transformers_of(pipe).values():
            _hooks(transformer).remove_hook(_HOOK, recurse=False)
            if self.value != "taylor" and transformer.is_cache_enabled:
                transformer.disable_cache()
                _hooks(transformer).remove_hook(_HOOK)


def _noise_of(scheduler: Any) -> str | None:
    """Why no cache goes with this scheduler, if its steps mix fresh noise into the latents."""
    config = getattr(scheduler, "config", {})
    by_config = config.get("stochastic_sampling") or config.get("algorithm_type", "").startswith("sde")
    if by_config or any(_ALWAYS_NOISY.search(base.__name__) for base in type(scheduler).__mro__):
        return (
            f"{type(scheduler).__name__} adds noise at each step, so no step can be predicted from the last"
        )
    return None


def taylor_runs(step: Step, interval: float) -> bool:
    """TaylorSeer's schedule, with the first fifth of the steps as its warm-up."""
    warm_up = math.ceil(step.total / 5)
    return step.number < warm_up or (step.number - warm_up - 1) % interval == 0


@dataclass
class _Video:
    """What a cache knows of the call in hand."""

    call: Any = None
    acts: bool = False
    step: Step | None = None
    branch: int = 0  # which pass of the step: guidance takes two or more, and each has its own history
    histories: dict[Any, TaylorSeerState] = field(default_factory=dict)  # by expert, branch and input shapes
    layouts: dict[Any, Any] = field(default_factory=dict)  # of the outputs, by the same
    begun: set[Any] = field(default_factory=set)  # the experts that have run
    reached_last_block: bool = False


class _Skipper:
    """Decides on every pass of a pipeline. Many pipelines tell a cache nothing, so this follows VSA's steps."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.video = cache, _Video()

    def __call__(self, transformer: Any, forward: Callable[[], Any], inputs: Any) -> Any:
        patch = patch_of(transformer)
        running = None if patch is None or patch.thread.running.baseline else patch.thread.running
        video = self._advance(running and running.call, running and running.step)
        if self.cache.value != "taylor":
            output = self._by_threshold(transformer, forward)
        else:
            output = self._taylor(transformer, forward, inputs) if video.acts else forward()
        is_last = video.acts and video.step and (video.step.number + 1, video.branch) == (video.step.total, 0)
        if is_last and not video.call.skipped:
            warnings.warn(
                f"the cache {self.cache} skipped nothing. It needs more steps, or a higher value.",
                stacklevel=1,
            )
        return output

    def _advance(self, call: Any, step: Any) -> _Video:
        """Without a call, as in `dense_baseline` or outside a pipeline's loop, every pass runs."""
        if call is None or call is not self.video.call:
            self.video = _Video(call, acts=call is not None and self.cache.acts_in(call.steps))
            if self.video.acts and (noise := _noise_of(call.scheduler)):
                warnings.warn(f"this call runs without the cache: {noise}.", stacklevel=1)
                self.video.acts = False
        video = self.video
        video.step, video.branch = step, video.branch + 1 if step == video.step else 0
        return video

    def _taylor(self, transformer: Any, forward: Callable[[], Any], inputs: Any) -> Any:
        """Extrapolates the whole output. That equals diffusers' lite mode, and needs no hook in a compiled block."""
        video = self.video
        assert video.step is not None
        shapes = tuple(each.shape for each in tree_flatten(inputs)[0] if torch.is_tensor(each))
        key = transformer, video.branch, shapes
        history = video.histories.setdefault(key, TaylorSeerState(torch.float32))
        history.current_step = video.step.number
        has_slope = len(history.taylor_factors.get(0, ())) > 1  # a second expert starts without one
        if has_slope and not taylor_runs(video.step, self.cache.limit):
            video.call.skipped += 1
            return tree_unflatten(history.predict(), video.layouts[key])
        tensors, video.layouts[key] = tree_flatten(output := forward())
        if all(map(torch.is_tensor, tensors)):
            history.update(tuple(tensors))
        return output

    def _by_threshold(self, transformer: Any, forward: Callable[[], Any]) -> Any:
        """These caches run the first pass that they see. So one that must not act is reset before every pass."""
        video, (number, total) = self.video, self.video.step or (0, 1)
        if self.cache.value == "first-block" and context_parallel_config(transformer) is not None:
            raise UserError(
                "the first-block cache cannot share a video between processes, as each would skip other passes. "
                "Use taylor."
            )
        if not video.acts or transformer not in video.begun:
            video.begun.add(transformer)
            _hooks(transformer).reset_stateful_hooks()
        sigma = (
            float(video.call.scheduler.sigmas[number]) if video.acts and self.cache.value == "sea" else 1.0
        )
        position = {"step_index": number, "num_inference_steps": total, "sigma": sigma}
        video.reached_last_block = False
        with transformer.cache_context(f"branch {video.branch}", **position):
            output = forward()
        if not video.reached_last_block:
            video.call.skipped += 1
        return output


class _TransformerHook(ModelHook):
    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    def new_forward(self, transformer: Any, *args: Any, **kwargs: Any) -> Any:
        return self.skipper(
            transformer, partial(self.fn_ref.original_forward, *args, **kwargs), (args, kwargs)
        )


class _LastBlockHook(ModelHook):
    """Lies inside diffusers' hook, so it sees only the passes that reach the block."""

    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    def post_forward(self, block: Any, output: Any) -> Any:
        self.skipper.video.reached_last_block = True
        return output

"""`--cache`: diffusers' caches, which predict some of the transformer's passes in place of running them."""

import math
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any, Self

import torch
from diffusers import FirstBlockCacheConfig, SeaCacheConfig, WanPipeline
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.taylorseer_cache import TaylorSeerState
from torch.utils._pytree import tree_flatten, tree_unflatten

from vsa_backend._internal import Step
from vsa_backend.models._internal import (
    FEW_STEPS,
    context_parallel_config,
    family_of,
    patch_of,
    transformers_of,
)
from vsa_pipelines.console import UserError
from vsa_pipelines.speedups.speedup import Speedup, Target, blocks_of

_DEFAULT_LIMITS = {"taylor": 3, "sea": 0.25, "first-block": 0.05}  # the thresholds are diffusers' own
# Not VACE, which adds its hints between the blocks, so that a skipped pass would get them twice.
_SKIPS_BLOCKS = re.compile("(Wan|HunyuanVideo|CogVideoX|LTXVideo)Transformer3DModel")
# In the class names of the schedulers that add noise whatever their config says.
_ALWAYS_NOISY = re.compile(
    "Ancestral|SDE|Stochastic|LCM|TCD|SCM|DDPM|SASolver|CogVideoXDPM|CosineDPM|FastWan|DMD"
)
_HOOK = "vsa_cache"
_hooks = HookRegistry.check_if_exists_or_initialize
_HAS_A_CACHE = "the pipeline has one of diffusers' caches already"
_uncompiled = torch.compiler.disable(
    reason='a cache decides outside the graph: give apply_preset cache="none"'
)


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
        ours_is_diffusers = "cache" in target.earlier and target.earlier["cache"].value != "taylor"
        if any(map(_has_diffusers_cache, transformers)) and not ours_is_diffusers:
            return _HAS_A_CACHE
        if any(family_of(each).leading_keys == "video" for each in transformers):
            return "its transformer stores keys and values for later passes, so every pass must run"
        if any("DiffusionForcing" in base.__name__ for base in target.pipeline.__mro__):
            return (
                f"{pipeline} moves along the video between steps, so no step can be predicted from the last"
            )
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
                with _copyable_hooks(transformer):
                    _hooks(blocks_of(transformer)[-1]).register_hook(_LastBlockHook(skipper), _HOOK)
                config = SeaCacheConfig if self.value == "sea" else FirstBlockCacheConfig
                with _copyable_hooks(transformer):
                    transformer.enable_cache(config(threshold=self.limit))
            with _copyable_hooks(transformer):
                _hooks(transformer).register_hook(_TransformerHook(skipper), _HOOK)

    def remove(self, pipe: Any) -> None:
        for transformer in transformers_of(pipe).values():
            _hooks(transformer).remove_hook(_HOOK, recurse=False)
            if self.value != "taylor" and transformer.is_cache_enabled:
                transformer.disable_cache()
            _hooks(transformer).remove_hook(_HOOK)


@contextmanager
def _copyable_hooks(transformer: Any) -> Iterator[None]:
    """Inside, each module may get one of diffusers' hooks.

    diffusers calls a hook from a closure, which a deep copy shares, so the copy would run the original's weights.
    This makes the same calls from a `partial`, whose arguments are copied.
    """
    before = {module: vars(module).get("forward") for module in transformer.modules()}
    yield
    for module, earlier in before.items():
        if vars(module).get("forward") is not earlier:
            *_, hook = _hooks(module).hooks.values()
            forward = partial(_call_hook, hook.fn_ref, module)
            module.forward = update_wrapper(forward, module.forward.__wrapped__)


def _call_hook(functions: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = functions.pre_forward(module, *args, **kwargs)
    return functions.post_forward(module, functions.forward(*args, **kwargs))


def _has_diffusers_cache(transformer: Any) -> bool:
    return getattr(transformer, "is_cache_enabled", False)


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
    outputs: dict[Any, Any] = field(default_factory=dict)  # each history's latest, flattened
    key: Any = None  # of the pass in hand
    begun: set[Any] = field(default_factory=set)  # the experts that have run
    reached_last_block: bool = False


class _Skipper(threading.local):
    """Decides on every pass of a pipeline. Many pipelines tell a cache nothing, so this follows VSA's steps."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.video = cache, _Video()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Skipper, (self.cache,)

    @_uncompiled
    def begin_pass(self, transformer: Any, inputs: Any) -> tuple[Any, AbstractContextManager[Any]]:
        """The predicted output if there is one, and otherwise None and the context for the pass to run in."""
        video = self._advance(transformer)
        if self.cache.value != "taylor":
            return None, self._threshold_context(transformer)
        return self._predict(transformer, inputs) if video.acts else None, nullcontext()

    @_uncompiled
    def end_pass(self, output: Any) -> None:
        """After a pass that was not predicted."""
        if not (video := self.video).acts:
            return
        if self.cache.value == "taylor":
            leaves, _ = video.outputs[video.key] = tree_flatten(output)
            video.histories[video.key].update(tuple(filter(torch.is_tensor, leaves)))
        elif not video.reached_last_block:
            video.call.skipped += 1
        is_last = video.step and (video.step.number + 1, video.branch) == (video.step.total, 0)
        if is_last and not video.call.skipped:
            warnings.warn(
                f"the cache {self.cache} skipped nothing. It needs more steps, or a higher value.",
                stacklevel=1,
            )

    def _advance(self, transformer: Any) -> _Video:
        """Without a call, as in `dense_baseline` or outside a pipeline's loop, every pass runs."""
        patch = patch_of(transformer)
        running = None if patch is None or patch.thread.running.baseline else patch.thread.running
        call, step = (None, None) if running is None else (running.call, running.step)
        if call is None:
            self.video = _Video()
        elif call is not self.video.call:
            self.video = _Video(call, acts=self.cache.acts_in(call.steps))
            has_two = self.cache.value == "taylor" and _has_diffusers_cache(transformer)
            if self.video.acts and (reason := _HAS_A_CACHE if has_two else _noise_of(call.scheduler)):
                warnings.warn(f"this call runs without the cache {self.cache}: {reason}.", stacklevel=1)
                self.video.acts = False
        video = self.video
        video.step, video.branch = step, video.branch + 1 if step == video.step else 0
        return video

    def _predict(self, transformer: Any, inputs: Any) -> Any:
        """Extrapolates the whole output. That equals diffusers' lite mode, and needs no hook in a compiled block."""
        video, step = self.video, self.video.step
        assert step is not None
        # Not those of vectors: H3 lists its distinct timesteps, and the first step has fewer.
        shapes = tuple(x.shape for x in tree_flatten(inputs)[0] if torch.is_tensor(x) and x.ndim > 1)
        video.key = transformer, video.branch, shapes
        history = video.histories.setdefault(video.key, TaylorSeerState(torch.float32))
        history.current_step = step.number
        has_slope = len(history.taylor_factors.get(0, ())) > 1  # a second expert starts without one
        is_next_loop = step.number >= step.total  # under the same progress bar
        if not has_slope or is_next_loop or taylor_runs(step, self.cache.limit):
            return None
        video.call.skipped += 1
        predicted, (leaves, layout) = iter(history.predict()), video.outputs[video.key]
        return tree_unflatten([next(predicted) if torch.is_tensor(each) else each for each in leaves], layout)

    def _threshold_context(self, transformer: Any) -> AbstractContextManager[Any]:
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
        return transformer.cache_context(f"branch {video.branch}", **position)


class _TransformerHook(ModelHook):
    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    def new_forward(self, transformer: Any, *args: Any, **kwargs: Any) -> Any:
        output, context = self.skipper.begin_pass(transformer, (args, kwargs))
        if output is None:
            with context:
                output = self.fn_ref.original_forward(*args, **kwargs)
            self.skipper.end_pass(output)
        return output


class _LastBlockHook(ModelHook):
    """Lies inside diffusers' hook, so it sees only the passes that reach the block."""

    def __init__(self, skipper: _Skipper) -> None:
        super().__init__()
        self.skipper = skipper

    @_uncompiled
    def post_forward(self, block: Any, output: Any) -> Any:
        self.skipper.video.reached_last_block = True
        return output

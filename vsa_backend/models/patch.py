"""What `apply_vsa` leaves on a transformer: its processors, and the hooks that give each forward its budgets."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.sym_node import DynamicInt

from vsa_backend.adapting import for_steps, giving_up, is_short
from vsa_backend.config import Settings, Step, budget_for
from vsa_backend.fallback import given_up_without_kernels, slow_reason
from vsa_backend.models import compat
from vsa_backend.models.families import family_of, transformers_of, video_layers
from vsa_backend.models.families.family import FusedFamily, Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.intercept import intercepting
from vsa_backend.models.layer import ALL_LAYERS, Forward, PerThread, Processor
from vsa_backend.models.methods import unwrap_method, wrap_method
from vsa_backend.models.processor import VSAAttnProcessor
from vsa_backend.models.recompile_limit import restore_recompile_limit, widen_recompile_limit
from vsa_backend.models.report import Call, StepRun, Tally
from vsa_backend.models.selector import Rule
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.weights.fasth3 import Recipe
from vsa_backend.models.weights.lora import adapters_lora_off
from vsa_backend.models.weights.modules import compute_dtype, head_shape
from vsa_backend.notices import Notices
from vsa_backend.selection import Budget
from vsa_backend.tiles import Shape, Tiling, as_shape

_ROTARY_ARGUMENT = "image_rotary_emb"
_UNFOLLOWED = (
    "The transformer is running outside the pipeline that apply_vsa was given, or in a loop that reports no steps, "
    "so no first steps are kept dense. If another pipeline shares it, call apply_vsa on that one too."
)
_RAMP_UNFOLLOWED = (
    "A Ramp follows the steps of the pipeline that apply_vsa was given. The transformer is running outside it, "
    "so the ramp stays at its last value. If a pipeline holds the transformer, call apply_vsa on that pipeline."
)


class Patch:
    """Lives at `transformer._vsa_patch` from `apply_vsa` until `remove_vsa`. Made by `new_patch`."""

    given: dict[str, Any]  # the settings that were asked for
    settings: Settings

    def __init__(self, transformer: Any) -> None:
        self.family: Any = family_of(transformer)
        self.layers: list[Any] = list(video_layers(transformer).values())
        self._layer_names = list(video_layers(transformer))
        self.stepped = False  # whether a pipeline reports its steps
        self.recipe: Recipe | None = None
        self.rule: Rule | None = None  # the user's selector
        self.is_trained_for_every_step = False  # its adapter was trained with no dense step
        self.adapting: tuple[str, ...] = ()  # the settings that each call may adapt
        self.thread = PerThread()
        self._replaced: dict[int, Any] = {}
        self._slots = [0] * len(self.layers)
        self._kinds: set[tuple[Any, ...]] = set()  # of the forwards so far. Each has its own compiled graphs
        self._notices = Notices()
        self._parameters = _parameter_names(transformer)
        self._hooks = [
            transformer.register_forward_pre_hook(self._count_pass),
            transformer.register_forward_pre_hook(self._before_transformer, with_kwargs=True),
            transformer.register_forward_hook(self._after_transformer, always_call=True),
        ]
        transformer._vsa_patch = self

    def configure(self, transformer: Any, given: dict[str, Any], settings: Settings) -> None:
        self.given, self.settings = given, settings
        self._fused_layers = _fused_layers(transformer)
        self._displacements = Notices()  # anew, so that a processor that is replaced again is named again
        self._budgets = self._budgets_at(None)
        self.announce(self.thread.running.step)

        # A compiled block is tied to the entry of `Forward.budgets` that it reads, so layers with the same budget
        # read the same entry. Layers that once differed stay apart: an earlier forward may yet be recomputed.
        sparse_steps = replace(settings, dense_fraction=0, dense_layers=0)
        at_first = [budget_for(sparse_steps, layer, Step(0, 1)) for layer in range(len(self.layers))]
        histories = list(zip(self._slots, at_first, self._budgets, strict=True))
        self._slots = [histories.index(history) for history in histories]
        for index, attn in enumerate(self.layers):
            if not isinstance(attn.processor, Processor) or attn.processor._family is None:
                self._install(index, attn, transformer)
            attn.processor._layer, attn.processor._slot = DynamicInt(index), self._slots[index]

    def announce(self, step: Step | None) -> None:
        """Tell this thread's next forwards their step. Its budgets are made here, outside any compiled graph."""
        running = self.thread.running
        self._after_transformer()  # Ctrl-C skips that hook
        running.step, running.budgets = step, None if step is None else self._budgets_at(step)

    def join(self, call: Call | None) -> None:
        """Count this thread's passes from 0, for a step of `call`."""
        running = self.thread.running
        running.call, running.passes = call, None if call is None else Tally()
        if call is not None and call is not running.latest_call:
            running.latest_call, running.video = call, None

    def passes(self) -> int:
        """Since `join`."""
        tally = self.thread.running.passes
        return 0 if tally is None else tally.count()

    def step_run(self, steps: int) -> StepRun:
        """What this thread's step came to."""
        running = self.thread.running
        if running.baseline or running.video is None:
            return StepRun(giving_up(self.settings, ("sparsity", "precision")), steps, 0, ())
        grid, device = running.video
        settings = self.settings_in_call(steps, math.prod(grid), device)
        if settings.backend == "auto":
            has_kernels = device.type == "cuda" and self._slow_reason(device) is None
            settings = replace(settings, backend="triton" if has_kernels else "torch")
        tiles = Tiling(grid).in_mode(settings.mode).video_tiles
        budgets = () if settings.sparsity == 0 else (running.budgets or ())[settings.dense_layers :]
        kept = tuple(int(budget.top_k(tiles)) for budget in dict.fromkeys(budgets))
        is_sparse = any(count < tiles for count in kept)
        return StepRun(settings, steps, tiles, kept if is_sparse else (), self.rule is not None)

    def settings_in_call(self, steps: int, tokens: int, device: torch.device) -> Settings:
        given_up = self.adapting if is_short(tokens, device) else ()
        if self._slow_reason(device) is not None:
            given_up += given_up_without_kernels(is_gated=self.settings.mode == "vsa")
        return giving_up(for_steps(self.settings, self.adapting, steps), given_up)

    def _slow_reason(self, device: torch.device) -> str | None:
        """What the layers will find. Where they do not state their dtype and head size, the device decides."""
        dtype, head_dim = torch.float16, 64
        with contextlib.suppress(TypeError, AttributeError, StopIteration):
            dtype, head_dim = compute_dtype(self.layers[0]), head_shape(self.layers[0])[1]
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        return slow_reason(self.settings.backend, self.settings.mode, device, dtype, head_dim)

    def remove(self, transformer: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        for index, processor in self._replaced.items():
            if isinstance(self.layers[index].processor, Processor):
                swap_processor(self.layers[index], processor)
        del transformer._vsa_patch

    @property
    def in_place(self) -> bool:
        """False once a video layer is given another processor."""
        return all(isinstance(attn.processor, Processor) for attn in self.layers)

    def _budgets_at(self, step: Step | None) -> tuple[Budget, ...]:
        settings = self.settings if step is None else for_steps(self.settings, self.adapting, step.total)
        layers = range(0 if settings.is_dense_step(step) else len(self.layers))
        no_dense_layers = replace(settings, dense_layers=0)
        return tuple(budget_for(no_dense_layers, layer, step) for layer in layers)

    def _count_pass(self, *_: object) -> None:
        running = self.thread.running
        if running.passes is not None:
            running.passes = Tally(running.passes)

    def _install(self, index: int, attn: Any, transformer: Any) -> None:
        if not isinstance(attn.processor, Processor):
            self._replaced[index] = attn.processor
        swap_processor(attn, self._new_processor(attn))
        if compat.context_parallel_config(transformer) is not None:
            compat.set_parallel(attn.processor, transformer)

    def _new_processor(self, attn: Any) -> Processor:
        raise NotImplementedError

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _after_transformer(self, *_: object) -> None:
        self.thread.running.forward = None
        restore_recompile_limit()

    def _check_not_displaced(self, transformer: Any) -> None:
        """Warn of processors that the user replaced. Raise if fusing the projections replaced them instead."""
        if _fused_layers(transformer) != self._fused_layers:
            raise RuntimeError(
                f"Fusing or unfusing {self.family.name}'s projections replaced VSA's attention processors: "
                "call apply_vsa(pipe) again, or remove_vsa(pipe) to stay dense"
            )
        displaced = [
            index for index, attn in enumerate(self.layers) if not isinstance(attn.processor, Processor)
        ]
        first = displaced[0]
        others = f" and {len(displaced) - 1} more layers" if len(displaced) > 1 else ""
        self._displacements.warn_even_if_compiled(
            f"Attention in {self._layer_names[first]}{others} of {self.family.name} is not sparse: its processor "
            f"was replaced by {type(self.layers[first].processor).__name__} after apply_vsa. Call apply_vsa(pipe) "
            "again, or remove_vsa(pipe) to be dense throughout."
        )

    def _prepare_ranks(self, transformer: Any, arguments: dict[str, Any], sequence: Shape | None) -> None:
        if (parallel := compat.context_parallel_config(transformer)) is not None:
            self.family.prepare_parallelism(transformer, arguments)
            check_parallelism(parallel, head_shape(self.layers[0])[0], sequence)

    def _forward(self, grid: Shape, device: torch.device, segments: tuple[int, ...] = ()) -> Forward:
        settings, running, budgets = self.settings, self.thread.running, self._budgets
        is_inference = not torch.is_grad_enabled()
        if is_inference:  # training has no steps
            if grid:  # otherwise the layers note it
                running.video = grid, device
            if running.budgets is not None:
                budgets = running.budgets
            elif (settings.has_ramp or settings.dense_fraction > 0) and not running.baseline:
                self._notices.warn(_RAMP_UNFOLLOWED if settings.has_ramp else _UNFOLLOWED)
        by_slot = {slot: budgets[slot] for slot in set(self._slots)} if budgets else {}
        if by_slot and grid and settings.has_fixed_sparsity:  # in whole tiles, so that keeping all shows
            tiles = Tiling(grid).in_mode(settings.mode).video_tiles
            by_slot = {slot: Budget(budget.top_k(tiles), tiles) for slot, budget in by_slot.items()}
            budgets = tuple([by_slot[slot] for slot in self._slots])
        is_sparse = any(budget.numerator < budget.denominator for budget in by_slot.values())
        step = running.step if is_inference and self.rule is not None else None
        forward = Forward(
            grid=grid, tokens=math.prod(grid), budgets=budgets,
            dense_layers=settings.dense_layers if is_sparse else ALL_LAYERS,
            mode=settings.mode, backend=settings.backend, precision=settings.precision, baseline=running.baseline,
            segment_tokens=sum(segments), later_segments=segments[1:] if segments else None,
            measure=running.measuring and is_inference, adapting=self.adapting,
            rule=self.rule, step=None if step is None else step.number,
        ).adapted(device)  # fmt: skip
        if torch.compiler.is_compiling():  # the whole transformer
            return forward
        self._make_room(forward)
        return forward.with_symbols()

    def _make_room(self, forward: Forward) -> None:
        """For each graph of stock blocks, each kind of forward has a dense one, and a sparse one for each slot."""
        kind = forward.mode, forward.backend, forward.precision, forward.baseline, forward.measure
        self._kinds.add((*kind, self.settings.tolerance is None, id(self.rule)))
        widen_recompile_limit(len(self._kinds) * (1 + len(set(self._slots))))


class _FusedPatch(Patch):
    """The `Forward` is appended to the rotary tables, the one argument that every block hands on to its layer."""

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self._read_grid = GridReader()
        if self.family.rope is not None:
            rope = getattr(transformer, self.family.rope)
            self._hooks.append(rope.register_forward_hook(self._after_rope, with_kwargs=True))
            self._rope_parameters = _parameter_names(rope)

    def configure(self, transformer: Any, given: dict[str, Any], settings: Settings) -> None:
        """A layer that is called with no `Forward` acts as if its processor had been set by hand, so tell it these."""
        super().configure(transformer, given, settings)
        for layer, attn in enumerate(self.layers):
            budget = budget_for(settings, layer, None)
            processor, dropped = attn.processor, budget.denominator - budget.numerator
            processor.sparsity = None if budget.tolerance else dropped / budget.denominator
            processor.tolerance, processor.mode = budget.tolerance / 1e6 or None, settings.mode
            processor.backend, processor.precision = settings.backend, settings.precision

    def _new_processor(self, attn: Any) -> Processor:
        processor = VSAAttnProcessor()
        processor._family, processor._notices = self.family, self._notices
        return processor

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.in_place:  # another processor would fail on our settings
            self._check_not_displaced(transformer)
            return None
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        module = transformer if self.family.rope is None else getattr(transformer, self.family.rope)
        grid = self.family.grid(module, arguments)
        self._prepare_ranks(transformer, arguments, grid)
        if self.family.rope is not None:
            return None
        tables = self._with_forward(arguments.get(_ROTARY_ARGUMENT), grid, _device_of(arguments))
        return (), arguments | {_ROTARY_ARGUMENT: tables}

    def _after_rope(self, rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tables: Any) -> Any:
        if not self.in_place:
            return tables
        arguments = dict(zip(self._rope_parameters, args, strict=False)) | kwargs
        return self._with_forward(tables, self.family.grid(rope, arguments), _device_of(arguments))

    def _with_forward(
        self, tables: Rotary | None, grid: Shape | None, device: torch.device
    ) -> tuple[Any, ...]:
        if grid is None and tables is not None and self.settings.mode == "grouped":
            refuse_shard(tables)
            grid = (tables[0].shape[-2],)
        return (*(tables or ()), self._forward(grid or self._read_grid(tables), device))


class _InterceptingPatch(Patch):
    """These blocks hand on nothing that could carry the `Forward`, so the thread holds it meanwhile."""

    def remove(self, transformer: Any) -> None:
        unwrap_method(transformer, compat.CHECKPOINTING_METHOD)
        super().remove(transformer)

    def _new_processor(self, attn: Any) -> Processor:
        processor = intercepting(attn.processor, self.thread, self.family, self._notices)
        processor.read_head_dim(attn)
        return processor

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.in_place:
            self._check_not_displaced(transformer)
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        stated, segments = self.family.grid(transformer, arguments), self.family.segments(arguments)
        grid = () if stated is None else as_shape(stated)
        if len(grid) != 3 and self.settings.mode != "grouped" and not self.thread.running.baseline:
            raise ValueError(no_grid_message(self.family.name, self.settings.mode))
        self._prepare_ranks(transformer, arguments, (math.prod(grid) + sum(segments),))
        # A compiled graph recomputes its blocks by itself.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            wrap_method(transformer, compat.CHECKPOINTING_METHOD, self._checkpoint)
        self.thread.running.forward = self._forward(grid, _device_of(arguments), segments)

    def _checkpoint(self, transformer: Any, checkpoint: Callable[..., Any], block: Any, *args: Any) -> Any:
        """The backward runs the block again, later and perhaps in another thread, with this forward's settings."""
        if torch.compiler.is_compiling():
            return checkpoint(block, *args)
        forward = self.thread.running.forward

        def run_block(*inputs: Any) -> Any:
            running = self.thread.running
            earlier, running.forward = running.forward, forward
            try:
                return block(*inputs)
            finally:
                running.forward = earlier

        return checkpoint(run_block, *args)


def new_patch(transformer: Any) -> Patch:
    is_fused = isinstance(family_of(transformer), FusedFamily)
    return _FusedPatch(transformer) if is_fused else _InterceptingPatch(transformer)


def patch_of(transformer: Any) -> Patch | None:
    return getattr(transformer, "_vsa_patch", None)


def require_patch(transformer: Any) -> Patch:
    patch = patch_of(transformer)
    if patch is None:
        raise ValueError(f"This {type(transformer).__name__} has no VSA settings: call apply_vsa on it first")
    return patch


def no_grid_message(family: str, mode: str) -> str:
    return f"Mode {mode!r} needs one frames x height x width grid, and {family}'s tokens form none: use 'grouped'"


def swap_processor(attn: Any, processor: Any) -> None:
    """Set a processor, keeping what `set_attention_backend` and `enable_parallelism` told the last one."""
    processor = compat.inherit_configuration(processor, attn.processor)
    if hasattr(attn, "set_processor"):
        attn.set_processor(processor)
    else:
        attn.processor = processor


def _parameter_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _device_of(arguments: dict[str, Any]) -> torch.device:
    """A pipeline puts the latents where the transformer runs, but may leave a timestep or a mask on the CPU."""
    for value in arguments.values():
        if isinstance(value, torch.Tensor) and value.device.type != "cpu":
            return value.device
    return torch.device("cpu")


def _fused_layers(transformer: Any) -> int:
    """CogVideoX's `fuse_qkv_projections` sets the processors aside here, and unfusing takes them back."""
    return len(getattr(transformer, "original_attn_processors", None) or ())


@contextlib.contextmanager
def dense_baseline(pipe_or_transformer: Any) -> Iterator[None]:
    """Forwards inside run stock attention, with no gates and no LoRA: the original model, or a teacher.

    It may be entered between a checkpointed forward and its backward. Attention changes in this thread alone,
    but LoRAs are switched off for every thread.

    Args:
        pipe_or_transformer: a model after `apply_vsa`.

    Returns:
        A context manager.

    Raises:
        ValueError: if the processors were set by hand.

    Example:
        >>> apply_vsa(pipe)
        >>> with dense_baseline(pipe):
        ...     dense = pipe("a fox", height=32, width=32, num_frames=1, num_inference_steps=1).frames
    """
    with _stock_attention(pipe_or_transformer, compat.loras_disabled):
        yield


def without_vsa(pipe_or_transformer: Any) -> contextlib.AbstractContextManager[None]:
    """As `dense_baseline`, but only an adapter's LoRA is off. The user's own stay on."""
    return _stock_attention(pipe_or_transformer, adapters_lora_off)


@contextlib.contextmanager
def _stock_attention(pipe_or_transformer: Any, loras_off: Callable[[Any], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for transformer in transformers_of(pipe_or_transformer).values():
            patch = patch_of(transformer)
            layers = video_layers(transformer).values()
            if patch is not None and patch.in_place:
                running = patch.thread.running
                stack.callback(setattr, running, "baseline", running.baseline)
                running.baseline = True
            elif any(isinstance(attn.processor, Processor) for attn in layers):
                raise ValueError(
                    "dense_baseline cannot reach processors that were set by hand: use apply_vsa"
                )
            stack.enter_context(loras_off(transformer))
        yield

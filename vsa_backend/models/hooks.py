"""What `apply_vsa` leaves on a transformer: its processors, and the hooks that give each forward its settings."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from vsa_backend.config import Settings
from vsa_backend.models import compat
from vsa_backend.models.families import family_of, transformers_of, video_layers
from vsa_backend.models.families.family import FusedFamily, Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.intercept import intercepting
from vsa_backend.models.methods import unwrap_method, wrap_method
from vsa_backend.models.processor import ForwardSettings, Notices, VSAAttnProcessor
from vsa_backend.models.threads import PerThread
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.weights.fasth3 import Recipe
from vsa_backend.models.weights.lora import adapters_lora_off
from vsa_backend.models.weights.modules import head_shape
from vsa_backend.selection import kept_tiles
from vsa_backend.tiles import Shape, Tiling, as_shape

_ROTARY_ARGUMENT = "image_rotary_emb"
_UNFOLLOWED = (
    "The transformer is running outside the pipeline that apply_vsa was given, or in a loop that reports no steps, "
    "so no first steps are kept dense. If another pipeline shares it, call apply_vsa on that one too."
)


class Patch:
    """Lives at `transformer._vsa_patch` from `apply_vsa` until `remove_vsa`. Made by `new_patch`."""

    given: dict[str, Any]  # the settings that were asked for
    settings: Settings
    sparsities: tuple[float, ...]

    def __init__(self, transformer: Any) -> None:
        self.family: Any = family_of(transformer)
        self.layers: list[Any] = list(video_layers(transformer).values())
        self.stepped = False  # whether a pipeline reports its steps
        self.recipe: Recipe | None = None
        self.thread = PerThread()
        self.baseline = False
        self._replaced: dict[int, Any] = {}
        self._slots = [0] * len(self.layers)
        self._notices = Notices()
        self._parameters = _parameter_names(transformer)
        self._hooks = [transformer.register_forward_pre_hook(self._before_transformer, with_kwargs=True)]
        transformer._vsa_patch = self

    def configure(self, transformer: Any, given: dict[str, Any], settings: Settings) -> None:
        self.given, self.settings = given, settings
        self.sparsities = settings.layer_sparsities(len(self.layers))
        self._fused_layers = _fused_layers(transformer)

        # Layers that have always had the same sparsity read the same entry of `ForwardSettings.kept`. They
        # then share compiled code, and the entry is right for a forward made before this call as for the next one.
        histories = list(zip(self._slots, self.sparsities, strict=True))
        self._slots = [histories.index(history) for history in histories]

        for index, attn in enumerate(self.layers):
            processor = self._install(index, attn, transformer)
            processor.sparsity, processor._slot = self.sparsities[index], self._slots[index]
            processor.mode, processor.backend = settings.mode, settings.backend
            processor.precision, processor._patched = settings.precision, True

    def remove(self, transformer: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        for index, processor in self._replaced.items():
            if isinstance(self.layers[index].processor, VSAAttnProcessor):
                swap_processor(self.layers[index], processor)
        del transformer._vsa_patch

    @property
    def in_place(self) -> bool:
        """False once a video layer is given another processor."""
        return all(isinstance(attn.processor, VSAAttnProcessor) for attn in self.layers)

    def _install(self, index: int, attn: Any, transformer: Any) -> VSAAttnProcessor:
        if not isinstance(attn.processor, VSAAttnProcessor):
            self._replaced[index] = attn.processor
        elif attn.processor._patched:
            return attn.processor
        processor = self._new_processor(attn.processor)
        swap_processor(attn, processor)
        processor._family, processor._notices = self.family, self._notices
        if compat.context_parallel_config(transformer) is not None:
            compat.set_parallel(processor, transformer)
        return processor

    def _new_processor(self, stock: Any) -> VSAAttnProcessor:
        raise NotImplementedError

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _check_not_displaced(self, transformer: Any) -> None:
        """Processors that the user replaced are left alone. Raise if fusing the projections replaced them instead."""
        if _fused_layers(transformer) != self._fused_layers:
            raise RuntimeError(
                f"Fusing or unfusing {self.family.name}'s projections replaced VSA's attention processors: "
                "call apply_vsa(pipe) again, or remove_vsa(pipe) to stay dense"
            )

    def _prepare_ranks(self, transformer: Any, arguments: dict[str, Any], sequence: Shape | None) -> None:
        if (parallel := compat.context_parallel_config(transformer)) is not None:
            self.family.prepare_parallelism(transformer, arguments)
            check_parallelism(parallel, head_shape(self.layers[0])[0], sequence)

    def _forward_settings(self, grid: Shape, segments: tuple[int, ...] = ()) -> ForwardSettings:
        """An empty `grid` leaves it to each layer to count the tokens."""
        generating, dense_step = not torch.is_grad_enabled(), self.thread.running.dense_step
        if generating and dense_step is None and self.settings.dense_fraction > 0 and not self.baseline:
            self._notices.warn(_UNFOLLOWED)
        tiles = Tiling(grid).in_mode(self.settings.mode).video_tiles
        return ForwardSettings(
            grid=grid,
            kept=tuple(kept_tiles(sparsity, tiles) for sparsity in self.sparsities) if grid else (),
            sparsities=() if grid else self.sparsities,
            mode=self.settings.mode,
            backend=self.settings.backend,
            precision=self.settings.precision,
            dense_step=generating and bool(dense_step),
            baseline=self.baseline,
            segment_tokens=sum(segments),
            later_segments=segments[1:] if segments else None,
        )


class _FusedPatch(Patch):
    """The settings are appended to the rotary tables."""

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self._read_grid = GridReader()
        if self.family.rope is not None:
            rope = getattr(transformer, self.family.rope)
            self._hooks.append(rope.register_forward_hook(self._after_rope, with_kwargs=True))
            self._rope_parameters = _parameter_names(rope)

    def _new_processor(self, stock: Any) -> VSAAttnProcessor:
        return VSAAttnProcessor()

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
        return (), arguments | {_ROTARY_ARGUMENT: self._with_settings(arguments.get(_ROTARY_ARGUMENT), grid)}

    def _after_rope(self, rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tables: Any) -> Any:
        if not self.in_place:
            return tables
        arguments = dict(zip(self._rope_parameters, args, strict=False)) | kwargs
        return self._with_settings(tables, self.family.grid(rope, arguments))

    def _with_settings(self, tables: Rotary | None, grid: Shape | None) -> tuple[Any, ...]:
        if grid is None and tables is not None and self.settings.mode == "grouped":
            refuse_shard(tables)
            grid = (tables[0].shape[-2],)
        return self._forward_settings(grid or self._read_grid(tables)).appended_to(tables)


class _InterceptingPatch(Patch):
    """These blocks hand on nothing that could carry the settings, so the thread holds them during the forward."""

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer)
        self._hooks.append(transformer.register_forward_hook(self._after_transformer, always_call=True))

    def remove(self, transformer: Any) -> None:
        unwrap_method(transformer, compat.CHECKPOINTING_METHOD)
        super().remove(transformer)

    def _new_processor(self, stock: Any) -> VSAAttnProcessor:
        return intercepting(stock, self.thread)

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self.in_place:
            self._check_not_displaced(transformer)
        arguments = dict(zip(self._parameters, args, strict=False)) | kwargs
        stated, segments = self.family.grid(transformer, arguments), self.family.segments(arguments)
        grid = () if stated is None else as_shape(stated)
        if len(grid) != 3 and self.settings.mode != "grouped" and not self.baseline:
            raise ValueError(no_grid_message(self.family.name, self.settings.mode))
        self._prepare_ranks(transformer, arguments, (math.prod(grid) + sum(segments),))
        if (
            torch.is_grad_enabled() and not torch.compiler.is_compiling()
        ):  # a compiled graph recomputes by itself
            wrap_method(transformer, compat.CHECKPOINTING_METHOD, self._checkpoint)
        self.thread.running.forward = self._forward_settings(grid, segments)

    def _after_transformer(self, *_: object) -> None:
        self.thread.running.forward = None

    def _checkpoint(self, transformer: Any, checkpoint: Callable[..., Any], block: Any, *args: Any) -> Any:
        """The backward runs the block again, later and perhaps in another thread, with this forward's settings."""
        if torch.compiler.is_compiling():
            return checkpoint(block, *args)
        settings = self.thread.running.forward

        def run_block(*inputs: Any) -> Any:
            running = self.thread.running
            earlier, running.forward = running.forward, settings
            try:
                return block(*inputs)
            finally:
                running.forward = earlier

        return checkpoint(run_block, *args)


def new_patch(transformer: Any) -> Patch:
    return (_FusedPatch if isinstance(family_of(transformer), FusedFamily) else _InterceptingPatch)(
        transformer
    )


def patch_of(transformer: Any) -> Patch | None:
    return getattr(transformer, "_vsa_patch", None)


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


def _fused_layers(transformer: Any) -> int:
    """CogVideoX's `fuse_qkv_projections` sets the processors aside here, and unfusing takes them back."""
    return len(getattr(transformer, "original_attn_processors", None) or ())


@contextlib.contextmanager
def dense_baseline(pipe_or_transformer: Any) -> Iterator[None]:
    """Forwards inside run stock attention, with no gates and no LoRA: the original model, or a teacher.

    It may be entered between a checkpointed forward and its backward.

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
                stack.callback(setattr, patch, "baseline", patch.baseline)
                patch.baseline = True
            elif any(isinstance(attn.processor, VSAAttnProcessor) for attn in layers):
                raise ValueError(
                    "dense_baseline cannot reach processors that were set by hand: use apply_vsa"
                )
            stack.enter_context(loras_off(transformer))
        yield

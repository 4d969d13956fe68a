"""What `apply_vsa` leaves on a transformer and its pipeline: the hooks that give each forward its settings."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vsa_backend.config import Settings
from vsa_backend.models import compat
from vsa_backend.models.families import COMPONENTS, family_of, transformers_of, video_layers
from vsa_backend.models.families.family import Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.processor import ForwardSettings, Notices, VSAAttnProcessor
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.selection import kept_tiles
from vsa_backend.tiles import Shape, Tiling

_ROTARY_ARGUMENT = "image_rotary_emb"
_UNFOLLOWED = (
    "The transformer is running outside the pipeline that apply_vsa was given, so no first steps are kept "
    "dense. If another pipeline shares it, call apply_vsa on that one too."
)


class Patch:
    """Lives at `transformer._vsa_patch` from `apply_vsa` until `remove_vsa`."""

    given: dict[str, Any]  # the settings that were asked for
    settings: Settings
    sparsities: tuple[float, ...]

    def __init__(self, transformer: Any) -> None:
        self.family = family_of(transformer)
        self.layers: list[Any] = list(self.family.layers(transformer).values())
        self.stepped = False  # whether a pipeline reports its steps
        self.dense_step: bool | None = None  # None outside a pipeline's loop
        self.baseline = False
        self._replaced: dict[int, Any] = {}
        self._slots = [0] * len(self.layers)
        self._notices = Notices()
        self._read_grid = GridReader()
        self._hooks = self._add_hooks(transformer)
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

    def remove(self, transformer: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        for index, processor in self._replaced.items():
            if isinstance(self.layers[index].processor, VSAAttnProcessor):
                swap_processor(self.layers[index], processor)
        del transformer._vsa_patch

    @property
    def in_place(self) -> bool:
        """False once a video layer is given another processor, which would fail on our `ForwardSettings`."""
        return all(isinstance(attn.processor, VSAAttnProcessor) for attn in self.layers)

    def _install(self, index: int, attn: Any, transformer: Any) -> VSAAttnProcessor:
        if not isinstance(attn.processor, VSAAttnProcessor):
            self._replaced[index] = attn.processor
        elif attn.processor._slot is not None:
            return attn.processor
        processor = VSAAttnProcessor()
        swap_processor(attn, processor)
        processor._family, processor._notices = self.family, self._notices
        if compat.context_parallel_config(transformer) is not None:
            compat.set_parallel(processor, transformer)
        return processor

    def _add_hooks(self, transformer: Any) -> list[Any]:
        hooks = [transformer.register_forward_pre_hook(self._before_transformer, with_kwargs=True)]
        self._transformer_parameters = _parameter_names(transformer)
        if self.family.rope is not None:
            rope = getattr(transformer, self.family.rope)
            hooks.append(rope.register_forward_hook(self._after_rope, with_kwargs=True))
            self._rope_parameters = _parameter_names(rope)
        return hooks

    def _before_transformer(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.in_place:
            self._check_not_displaced(transformer)
            return None
        arguments = dict(zip(self._transformer_parameters, args, strict=False)) | kwargs
        module = transformer if self.family.rope is None else getattr(transformer, self.family.rope)
        grid = self.family.grid(module, arguments)
        if (parallel := compat.context_parallel_config(transformer)) is not None:
            check_parallelism(parallel, transformer.config.num_attention_heads, grid)
            self.family.prepare_parallelism(transformer)
        if self.family.rope is not None:
            return None
        return (), arguments | {_ROTARY_ARGUMENT: self._with_settings(arguments.get(_ROTARY_ARGUMENT), grid)}

    def _after_rope(self, rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tables: Any) -> Any:
        if not self.in_place:
            return tables
        arguments = dict(zip(self._rope_parameters, args, strict=False)) | kwargs
        return self._with_settings(tables, self.family.grid(rope, arguments))

    def _check_not_displaced(self, transformer: Any) -> None:
        """Processors that the user replaced are left alone. Raise if fusing the projections replaced them instead."""
        if _fused_layers(transformer) != self._fused_layers:
            raise RuntimeError(
                f"Fusing or unfusing {self.family.name}'s projections replaced VSA's attention processors: "
                "call apply_vsa(pipe) again, or remove_vsa(pipe) to stay dense"
            )

    def _with_settings(self, tables: Rotary | None, grid: Shape | None) -> tuple[Any, ...]:
        generating = not torch.is_grad_enabled()
        if generating and self.dense_step is None and self.settings.dense_fraction > 0 and not self.baseline:
            self._notices.warn(_UNFOLLOWED)
        if grid is None and tables is not None and self.settings.mode == "grouped":
            refuse_shard(tables)
            grid = (tables[0].shape[-2],)
        grid = grid or self._read_grid(tables)
        tiles = Tiling(grid).in_mode(self.settings.mode).video_tiles
        settings = ForwardSettings(
            grid=grid,
            kept=tuple(kept_tiles(sparsity, tiles) for sparsity in self.sparsities),
            mode=self.settings.mode,
            backend=self.settings.backend,
            dense_step=generating and bool(self.dense_step),
            baseline=self.baseline,
        )
        return settings.appended_to(tables)


def patch_of(transformer: Any) -> Patch | None:
    return getattr(transformer, "_vsa_patch", None)


def swap_processor(attn: Any, processor: Any) -> None:
    """Set a processor, keeping what `set_attention_backend` and `enable_parallelism` told the last one."""
    attn.set_processor(compat.inherit_configuration(processor, attn.processor))


def _parameter_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _fused_layers(transformer: Any) -> int:
    """CogVideoX's `fuse_qkv_projections` sets the processors aside here, and unfusing takes them back."""
    return len(getattr(transformer, "original_attn_processors", None) or ())


def follow_steps(pipe: Any) -> None:
    """Count the denoising steps through the pipeline's progress bar.

    Every pipeline opens it when its loop starts, advances it once a step however many forwards guidance takes, and
    closes it however the loop ends. It also lies outside any compiled graph.
    """
    if not isinstance(pipe.progress_bar, _BarFactory):
        pipe.progress_bar = _BarFactory(pipe)


def unfollow_steps(pipe: Any) -> None:
    factory = pipe.progress_bar
    if isinstance(factory, _BarFactory):
        del pipe.progress_bar
        if pipe.progress_bar != factory.make_bar:  # the user had set one of their own
            pipe.progress_bar = factory.make_bar


class _BarFactory:
    """Stands in for one pipeline's `progress_bar` method."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        self.make_bar = pipe.progress_bar

    def __call__(self, iterable: Any = None, total: int | None = None) -> "_Bar":
        bar = self.make_bar(total=total) if iterable is None else self.make_bar(iterable)
        steps = len(iterable) if total is None else total
        # A distilled sampler may run fewer steps than were asked for.
        return _Bar(bar, self.pipe, min(steps, len(self.pipe.scheduler.timesteps)))


class _Bar:
    """The pipeline's own bar, telling the patched transformers whether the coming step is dense."""

    def __init__(self, bar: Any, pipe: Any, steps: int) -> None:
        self._bar, self._pipe, self._steps = bar, pipe, steps
        self._step = 0

    def __enter__(self) -> "_Bar":
        self._entered = self._bar
        self._bar = self._entered.__enter__()
        self._announce(0)
        return self

    def __exit__(self, *error: object) -> Any:
        self._announce(None)
        return self._entered.__exit__(*error)

    def __iter__(self) -> Iterator[Any]:
        try:
            for step, item in enumerate(self._bar):
                self._announce(step)
                yield item
        finally:
            self._announce(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._bar, name)

    def update(self, n: int = 1) -> Any:
        self._step += n
        self._announce(self._step)
        return self._bar.update(n)

    def _announce(self, step: int | None) -> None:
        for name in COMPONENTS:
            patch = patch_of(getattr(self._pipe, name, None))
            if patch is not None:
                patch.dense_step = None if step is None else step < patch.settings.dense_steps(self._steps)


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
            stack.enter_context(compat.loras_disabled(transformer))
        yield

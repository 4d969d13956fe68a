"""What `apply_vsa` leaves on a transformer: its layers' processors, and hooks that send them a plan."""

import inspect
from typing import Any

import torch
from torch import nn

from vsa_backend.config import Choices, Settings
from vsa_backend.models.families import family_of
from vsa_backend.models.families.family import Rotary
from vsa_backend.models.grid import GridReader, refuse_shard
from vsa_backend.models.notices import Notices
from vsa_backend.models.plan import Plan, attach_plan
from vsa_backend.models.processor import VSAAttnProcessor
from vsa_backend.models.ulysses import check_parallelism, context_parallel_config
from vsa_backend.sparsity import kept_tiles
from vsa_backend.tiles import Shape, Tiling

_ROTARY_ARGUMENT = "image_rotary_emb"
_UNFOLLOWED = (
    "The transformer is running outside the pipeline that apply_vsa was given, so no first steps are kept "
    "dense. If another pipeline shares it, call apply_vsa on that one too."
)


class Patch:
    """Lives at `transformer._vsa_patch` from `apply_vsa` until `remove_vsa`."""

    choices: Choices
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

    def configure(self, transformer: Any, choices: Choices, settings: Settings) -> None:
        self.choices, self.settings = choices, settings
        self.sparsities = settings.layer_sparsities(len(self.layers))
        self._fused_layers = _fused_layers(transformer)

        # Layers that have always had the same sparsity read the same slot of a plan. They then share
        # compiled code, and the slot is as right for a plan made before this call as for the next one.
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
        """False once a video layer is given another processor, which could not take a plan."""
        return all(isinstance(attn.processor, VSAAttnProcessor) for attn in self.layers)

    def _install(self, index: int, attn: Any, transformer: Any) -> VSAAttnProcessor:
        if not isinstance(attn.processor, VSAAttnProcessor):
            self._replaced[index] = attn.processor
        elif attn.processor._slot is not None:
            return attn.processor
        processor = VSAAttnProcessor()
        swap_processor(attn, processor)
        processor._family, processor._notices = self.family, self._notices
        if context_parallel_config(transformer) is not None:
            processor._parallel_config = transformer._parallel_config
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
        if (parallel := context_parallel_config(transformer)) is not None:
            check_parallelism(parallel, transformer.config.num_attention_heads, grid)
            self.family.prepare_parallelism(transformer)
        if self.family.rope is not None:
            return None
        return (), arguments | {_ROTARY_ARGUMENT: self._attach_plan(arguments.get(_ROTARY_ARGUMENT), grid)}

    def _after_rope(self, rope: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], tables: Any) -> Any:
        if not self.in_place:
            return tables
        arguments = dict(zip(self._rope_parameters, args, strict=False)) | kwargs
        return self._attach_plan(tables, self.family.grid(rope, arguments))

    def _check_not_displaced(self, transformer: Any) -> None:
        """A user who sets other processors means it. One who fuses projections does not."""
        if _fused_layers(transformer) != self._fused_layers:
            raise RuntimeError(
                f"Fusing or unfusing {self.family.name}'s projections replaced VSA's attention processors: "
                "call apply_vsa(pipe) again, or remove_vsa(pipe) to stay dense"
            )

    def _attach_plan(self, tables: Rotary | None, grid: Shape | None) -> tuple[Any, ...]:
        generating = not torch.is_grad_enabled()
        if generating and self.dense_step is None and self.settings.dense_fraction > 0 and not self.baseline:
            self._notices.warn(_UNFOLLOWED)
        if grid is None and tables is not None and self.settings.mode == "grouped":
            refuse_shard(tables[0])
            grid = (tables[0].shape[-2],)
        grid = grid or self._read_grid(tables)
        tiles = Tiling(grid).in_mode(self.settings.mode).video_tiles
        plan = Plan(
            grid=grid,
            kept=tuple(kept_tiles(sparsity, tiles) for sparsity in self.sparsities),
            mode=self.settings.mode,
            backend=self.settings.backend,
            dense_step=generating and bool(self.dense_step),
            baseline=self.baseline,
        )
        return attach_plan(tables, plan)


def patch_of(transformer: Any) -> Patch | None:
    return getattr(transformer, "_vsa_patch", None)


def swap_processor(attn: Any, processor: Any) -> None:
    """Set a processor, keeping what `set_attention_backend` and `enable_parallelism` told the last one."""
    for name in ("_attention_backend", "_parallel_config"):
        if hasattr(processor, name):
            setattr(processor, name, getattr(attn.processor, name, None))
    attn.set_processor(processor)


def _parameter_names(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def _fused_layers(transformer: Any) -> int:
    """CogVideoX's `fuse_qkv_projections` sets the processors aside here, and unfusing takes them back."""
    return len(getattr(transformer, "original_attn_processors", None) or ())

"""Putting VSA into a pipeline or a transformer, saving and loading it, and taking it out again."""

import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from diffusers.models.attention_processor import AttnProcessor2_0
from torch import nn

from vsa_backend.config import (
    Ramp,
    Settings,
    checked_settings,
    merged_settings,
    resolve_settings,
    stored_settings,
)
from vsa_backend.models.compat import context_parallel_config
from vsa_backend.models.families import PIPELINES, family_of, transformers_of, video_layers
from vsa_backend.models.families.family import FusedFamily
from vsa_backend.models.patch import (
    Patch,
    new_patch,
    no_grid_message,
    patch_of,
    require_patch,
    swap_processor,
)
from vsa_backend.models.processor import VSAAttnProcessor
from vsa_backend.models.selector import Rule
from vsa_backend.models.steps import follow_steps, unfollow_steps
from vsa_backend.models.ulysses import check_parallelism
from vsa_backend.models.weights import adapters, checkpoints, fasth3
from vsa_backend.models.weights.gates import GATES, gates_look_trained
from vsa_backend.models.weights.indexer import INDEXERS
from vsa_backend.models.weights.lora import has_other_loras, replace_lora, unguard_lora
from vsa_backend.models.weights.modules import check_accepts_weights, head_shape
from vsa_backend.ops.backend import check_backend

logger = logging.getLogger(__name__)


def apply_vsa(
    pipe_or_transformer: Any,
    *,
    sparsity: float | Sequence[float] | Ramp | None = None,
    mode: str | None = None,
    dense_fraction: float | None = None,
    dense_layers: int | None = None,
    backend: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    precision: str | None = None,
    tolerance: float | Ramp | None = None,
    selector: Rule | Literal[False] | None = None,
) -> None:
    """Switch a pipeline's transformers, or one transformer, to Video Sparse Attention, in place.

    A setting comes from its argument, else from an earlier call or adapter, else from the checkpoint,
    else from its default. So a second call changes only what it names, and a sparsity and a tolerance
    replace each other.

    Args:
        pipe_or_transformer: a diffusers pipeline, modular or not, or a transformer.
        sparsity: the share of key tiles dropped, one share for each video attention layer, or a `Ramp` over the
            steps. Default 0.875.
        mode: "vsa" uses the gates, and adds zero ones where there are none. "grouped" is for stock weights, and
            ignores any gates and indexers. "pooled" ignores gates. The default, "auto", is "vsa" if the model or
            its checkpoint has gates, "pooled" if it has only indexers or a selector, and otherwise "grouped".
        dense_fraction: the share of the steps, from the first, kept dense. Default 0.2, but 0 in "vsa" and with a
            ramp or a tolerance.
        dense_layers: how many first layers of each transformer stay dense. Default 0 in "vsa", else 1.
        backend: "triton", "torch", or the default, "auto", which is Triton on a GPU. Where its kernels cannot run
            there, "auto" leaves a model without gates dense, and warns.
        checkpoint: a folder, safetensors file or Hub id to take the gates and indexers from. By default
            they are looked for where the model was loaded from.
        precision: "int8" attends in INT8 and FP8, for inference. The default, "native", is the model's dtype.
        tolerance: in "grouped" mode, in place of `sparsity`: the relative error that each head may have, or a `Ramp`.
        selector: in "vsa" and "pooled" mode, your own rule for the sparse layers: a function from `tiles` to an
            `ops.Selection`. `tiles` has the means `q` and `k`, `scores`, `positions`, `grid`, `top_k`, `layer` and
            `step`. It takes the place of any indexers, and is not saved. False removes an earlier one.

    Raises:
        TypeError: if the model is not supported, or the selector is not a function.
        ValueError: if a setting is out of range, the checkpoint does not fit, or a layer has a processor of your own
            whose effect would be lost. The model is then unchanged.
        RuntimeError: if weights must be added to a model that is already offloaded or sharded.

    Example:
        >>> apply_vsa(pipe, sparsity=0.9)
        >>> settings_of(pipe).mode
        'grouped'
    """
    given = checked_settings(
        sparsity=sparsity,
        mode=mode,
        dense_fraction=dense_fraction,
        dense_layers=dense_layers,
        backend=backend,
        precision=precision,
        tolerance=tolerance,
    )
    check_backend(given.get("backend", "auto"))
    if not (selector is None or selector is False or callable(selector)):
        raise TypeError(f"selector must be a function from `tiles` to an ops.Selection, got {selector!r}")
    transformers = transformers_of(pipe_or_transformer)
    changes = []
    for name, transformer in transformers.items():
        component = name if len(transformers) > 1 else None
        recipe = None if checkpoint is None else checkpoints.find_recipe(transformer, checkpoint, given)
        found = None if checkpoint is None else checkpoints.read_weights(transformer, checkpoint, component)
        changes.append(_prepare_change(pipe_or_transformer, transformer, given, found, recipe, selector))
    if given.get("dense_fraction") and not all(change.stepped for change in changes):
        raise ValueError(
            f"dense_fraction={dense_fraction} needs a pipeline, since a bare transformer has no steps to "
            "count: call apply_vsa(pipe), or leave it out"
        )

    for change in changes:
        change.make()
        if change.found is not None:  # a warning, to answer diffusers' own that these weights were not used
            contents = " and ".join(kind.name for kind in change.found.weights)
            logger.warning("VSA is using the %s in %s", contents, change.found.source)


def remove_vsa(pipe_or_transformer: Any) -> None:
    """Restore stock attention and delete the gates and indexers, with a warning if trained. Any LoRA stays loaded.

    Args:
        pipe_or_transformer: a diffusers pipeline, modular or not, or a transformer.

    Raises:
        TypeError: if the model is not supported.

    Example:
        >>> apply_vsa(pipe)
        >>> remove_vsa(pipe)
    """
    for name, transformer in transformers_of(pipe_or_transformer).items():
        _check_stock_processors_remain(transformer)
        trained = [GATES.name] if gates_look_trained(transformer) else []
        trained += [INDEXERS.name] if INDEXERS.parameters(transformer) else []
        if trained:
            warnings.warn(
                f"remove_vsa deleted the trained {' and '.join(trained)} of {name}. load_vsa, or apply_vsa on "
                "a checkpoint that holds them, brings back a saved copy.",
                stacklevel=2,
            )
        GATES.delete(transformer)
        INDEXERS.delete(transformer)
        checkpoints.forget_settings(transformer)
        unguard_lora(transformer)
        if (patch := patch_of(transformer)) is not None:
            patch.remove(transformer)
        _remove_bare_processors(transformer)
    if isinstance(pipe_or_transformer, PIPELINES):
        unfollow_steps(pipe_or_transformer)
        fasth3.forget_schedule(pipe_or_transformer)


def settings_of(pipe_or_transformer: Any) -> Settings:
    """The settings in force.

    Args:
        pipe_or_transformer: a transformer, or a pipeline, whose first transformer is read.

    Returns:
        A frozen dataclass with `sparsity`, `mode`, `dense_fraction`, `dense_layers`, `backend`, `precision` and
        `tolerance`. One of `sparsity` and `tolerance` is None.

    Raises:
        ValueError: if `apply_vsa` was not called on the model.

    Example:
        >>> apply_vsa(pipe)
        >>> settings = settings_of(pipe)
        >>> settings.sparsity, settings.mode, settings.dense_fraction, settings.dense_layers
        (0.875, 'grouped', 0.2, 1)
    """
    return require_patch(next(iter(transformers_of(pipe_or_transformer).values()))).settings


def save_vsa(pipe_or_transformer: Any, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write the gates, the indexers, the active LoRA and the settings as an adapter, for `load_vsa`.

    If the model is sharded with FSDP, every rank must call this, and rank 0 writes.

    Args:
        pipe_or_transformer: a model after `apply_vsa`.
        folder: where to write. Other files there are left alone.
        overwrite: whether to replace an adapter that is already there.

    Raises:
        FileExistsError: if `folder` holds an adapter and `overwrite` is false.
        ValueError: if several LoRAs are active, or the LoRA is not a plain one, such as DoRA.

    Example:
        >>> apply_vsa(pipe, mode="vsa")
        >>> save_vsa(pipe, "my-adapter")
    """
    folder = Path(folder).expanduser()
    if (folder / adapters.MANIFEST).exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds an adapter: pass overwrite=True to replace it")
    transformers = transformers_of(pipe_or_transformer)
    write_adapter_of(transformers, folder, only_ours=False)
    if any(require_patch(transformer).rule is not None for transformer in transformers.values()):
        warnings.warn(
            "An adapter holds no selector. Give it to apply_vsa again after load_vsa.", stacklevel=2
        )


def write_adapter_of(transformers: Mapping[str, Any], folder: Path, *, only_ours: bool) -> None:
    settings = {name: _settings_to_store(require_patch(each)) for name, each in transformers.items()}
    adapters.write_adapter(folder, transformers, settings, only_ours)


def load_vsa(pipe_or_transformer: Any, folder: str | os.PathLike[str]) -> None:
    """Apply VSA with an adapter's gates, indexers, LoRA and settings. The LoRA is loaded under the name "vsa".

    Args:
        pipe_or_transformer: a diffusers pipeline, modular or not, or a transformer.
        folder: what `save_vsa` or `vsa finetune` wrote, or the Hub id that it was uploaded to.

    Raises:
        FileNotFoundError: if `folder` holds no adapter.
        ValueError: if the adapter is damaged or does not fit. The model is then unchanged.

    Example:
        >>> apply_vsa(pipe, sparsity=0.5)
        >>> save_vsa(pipe, "my-adapter")
        >>> remove_vsa(pipe)
        >>> load_vsa(pipe, "my-adapter")
        >>> settings_of(pipe).sparsity
        0.5
    """
    found = adapters.locate_adapter(folder)
    parts = adapters.read_adapter(found, transformers_of(pipe_or_transformer))
    under = [file["name"] for file in adapters.trained_on(found).get("lora", ())]
    if under and not any(has_other_loras(part.transformer) for part in parts):
        warnings.warn(
            f"This adapter was trained on top of {' and '.join(under)}, and the model has no other LoRA. "
            "Load that too, unless it is fused into the weights.",
            stacklevel=2,
        )
    changes = [
        _prepare_change(pipe_or_transformer, part.transformer, part.settings, part.found) for part in parts
    ]
    for change, part in zip(changes, parts, strict=True):
        change.make()
        if change.found is None or INDEXERS not in change.found.weights:
            INDEXERS.delete(part.transformer)  # earlier ones were fitted to other weights
        replace_lora(part.transformer, part.lora)
        require_patch(part.transformer).is_trained_for_every_step = part.is_trained_for_every_step


def _settings_to_store(patch: Patch) -> dict[str, Any]:
    settings = vars(patch.settings) | {"backend": None, "precision": None}
    if not patch.stepped:  # its fraction of 0 was not chosen, so a pipeline gets the default
        settings["dense_fraction"] = patch.given.get("dense_fraction")
    return stored_settings(checked_settings(**settings))


@dataclass(frozen=True)
class _Change:
    """A checked change to one transformer. All are prepared before any is made: an error changes nothing."""

    target: Any
    transformer: Any
    given: dict[str, Any]
    stated: set[str]  # the settings that this call names, which no longer adapt
    settings: Settings
    stepped: bool
    found: checkpoints.FoundWeights | None
    recipe: fasth3.Recipe | None
    rule: Rule | None

    def make(self) -> None:
        if self.settings.mode == "vsa":
            GATES.add(self.transformer)
        for kind, weights in self.found.weights.items() if self.found else ():
            kind.add(self.transformer, weights)
        patch = patch_of(self.transformer) or new_patch(self.transformer)
        patch.stepped, patch.recipe, patch.rule = self.stepped, self.recipe, self.rule
        patch.adapting = tuple(name for name in patch.adapting if name not in self.stated)
        patch.configure(self.transformer, self.given, self.settings)
        checkpoints.record_settings(self.transformer, self.given, self.settings)
        if isinstance(self.target, PIPELINES):
            follow_steps(self.target)
            if patch.recipe is not None:
                fasth3.use_schedule(self.target, patch.recipe)


def _prepare_change(
    target: Any,
    transformer: Any,
    given: dict[str, Any],
    found: checkpoints.FoundWeights | None,
    recipe: fasth3.Recipe | None = None,
    selector: Rule | Literal[False] | None = None,
) -> _Change:
    patch, layers = patch_of(transformer), list(video_layers(transformer).values())
    present = {kind for kind in (GATES, INDEXERS) if kind.parameters(transformer)}
    _check_stock_processors_remain(transformer)
    _check_no_processor_is_lost(transformer)
    if (parallel := context_parallel_config(transformer)) is not None:
        check_parallelism(parallel, head_shape(layers[0])[0])
    recipe = recipe or (checkpoints.find_recipe(transformer, None, given) if patch is None else patch.recipe)
    if patch is None and found is None and not present:
        found = checkpoints.find_weights(transformer)

    stated = {"sparsity" if name == "tolerance" else name for name in given}
    earlier = checkpoints.recorded_settings(transformer) if patch is None else patch.given
    released = found.settings if found else {}
    if recipe and (found or (patch is None and GATES in present)):
        released |= checked_settings(sparsity=recipe.sparsity)
    given = merged_settings(released, earlier, _settings_of_bare_processor(layers[0]), given)
    stepped = isinstance(target, PIPELINES) or (patch is not None and patch.stepped)
    kinds = present | set(found.weights if found else ())
    rule = _rule_in_force(selector, patch, given)
    indexed = INDEXERS in kinds or rule is not None
    settings = resolve_settings(given, gated=GATES in kinds, indexed=indexed, stepped=stepped)

    settings.check_layers(len(layers))
    family = family_of(transformer)
    if settings.mode != "grouped" and not family.has_grid:
        raise ValueError(no_grid_message(family.name, settings.mode))
    if found is not None or (settings.mode == "vsa" and GATES not in present):
        check_accepts_weights(transformer)
    return _Change(target, transformer, given, stated, settings, stepped, found, recipe, rule)


def _rule_in_force(
    selector: Rule | Literal[False] | None, patch: Patch | None, given: dict[str, Any]
) -> Rule | None:
    if selector is None and patch is not None:
        selector = patch.rule
    if selector is None or selector is False:
        return None
    if given.get("mode") == "grouped" or "tolerance" in given:
        raise ValueError(
            "a selector chooses among cubes, so it goes with neither mode 'grouped' nor a tolerance. Give "
            "mode='pooled' or 'vsa' and a sparsity, or selector=False"
        )
    return selector


def _settings_of_bare_processor(attn: Any) -> dict[str, Any]:
    processor = attn.processor
    if isinstance(processor, VSAAttnProcessor) and processor._family is None:
        return {
            name: getattr(processor, name)
            for name in ("sparsity", "tolerance", "mode", "backend", "precision")
        }
    return {}


def _check_stock_processors_remain(transformer: Any) -> None:
    """Only a `FusedFamily` can do without the processors that a model came with."""
    family, layers = family_of(transformer), video_layers(transformer).values()
    set_by_hand = any(type(attn.processor) is VSAAttnProcessor for attn in layers)
    if set_by_hand and not isinstance(family, FusedFamily):
        raise ValueError(
            f"{family.name} needs its own attention processors, and set_attn_processor has replaced them: "
            "load the model again, and call only apply_vsa"
        )


def _check_no_processor_is_lost(transformer: Any) -> None:
    """A fused family's processors are replaced. Any other's are called by ours, and are no longer the layer's."""
    family = family_of(transformer)
    for name, attn in video_layers(transformer).items():
        processor = attn.processor
        if isinstance(family, FusedFamily):
            is_kept = family.is_stock(processor) or type(processor) is VSAAttnProcessor
            loss = f"VSA replaces {family.name}'s processors, so its effect would be lost"
        else:
            is_kept = not isinstance(processor, nn.Module)
            loss = "It is a module, and VSA would take it and its weights out of the model"
        if not is_kept:
            raise ValueError(
                f"{name} has its own processor, {type(processor).__name__}. {loss}. Give the layer its stock "
                "processor, or keep yours and call the transformer inside sparse_sdpa in place of apply_vsa"
            )


def _remove_bare_processors(transformer: Any) -> None:
    """`set_attn_processor` keeps no record of what it replaced."""
    family = family_of(transformer)
    if not isinstance(family, FusedFamily):
        return
    for name, module in transformer.named_modules():
        if isinstance(getattr(module, "processor", None), VSAAttnProcessor):
            in_blocks = name.partition(".")[0] in family.blocks
            swap_processor(module, family.stock_processor() if in_blocks else AttnProcessor2_0())

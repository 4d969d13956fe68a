"""Putting VSA into a pipeline or a transformer, and taking it out again."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from diffusers import DiffusionPipeline
from diffusers.models.attention_processor import AttnProcessor2_0

from vsa_backend.config import Choices, Settings
from vsa_backend.models import checkpoints, gates, indexers
from vsa_backend.models.families import family_of
from vsa_backend.models.patch import Patch, patch_of, swap_processor
from vsa_backend.models.processor import VSAAttnProcessor
from vsa_backend.models.steps import follow_steps, unfollow_steps
from vsa_backend.models.targets import transformers_of
from vsa_backend.models.ulysses import check_parallelism, context_parallel_config
from vsa_backend.ops.backend import check_backend

logger = logging.getLogger(__name__)


def apply_vsa(
    pipe_or_transformer: Any,
    *,
    sparsity: float | Sequence[float] | None = None,
    mode: str | None = None,
    dense_fraction: float | None = None,
    dense_layers: int | None = None,
    backend: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> None:
    """Switch a pipeline's transformers, or one transformer, to Video Sparse Attention, in place.

    A setting comes from its argument, else from an earlier call or adapter, else from the checkpoint,
    else from its default. So a second call changes only what it names.

    Args:
        sparsity: The share of key tiles dropped, or one share for each video attention layer. Default 0.875.
        mode: "vsa" uses the gates, and adds zero ones where there are none. "grouped" is for stock weights, and
            ignores any gates and indexers. "pooled" ignores gates. The default, "auto", is "vsa" if the model or
            its checkpoint has gates, "pooled" if it has only indexers, and otherwise "grouped".
        dense_fraction: The share of the steps, from the first, kept dense. Default 0 in "vsa", else 0.2.
        dense_layers: How many first layers of each transformer stay dense. Default 0 in "vsa", else 1.
        backend: "triton", "torch", or the default, "auto".
        checkpoint: A folder, safetensors file or Hub id to take the gates and indexers from. By default
            they are looked for where the model was loaded from.
    """
    choices = Choices.checked(
        sparsity=sparsity,
        mode=mode,
        dense_fraction=dense_fraction,
        dense_layers=dense_layers,
        backend=backend,
    )
    check_backend(choices.backend or "auto")
    transformers = transformers_of(pipe_or_transformer)
    changes = []
    for name, transformer in transformers.items():
        component = name if len(transformers) > 1 else None
        found = None if checkpoint is None else checkpoints.read_weights(transformer, checkpoint, component)
        changes.append(prepare_change(pipe_or_transformer, transformer, choices, found))
    if choices.dense_fraction and not all(change.stepped for change in changes):
        raise ValueError(
            f"dense_fraction={dense_fraction} needs a pipeline, since a bare transformer has no steps to "
            "count: call apply_vsa(pipe), or leave it out"
        )

    for change in changes:
        change.make()
        if change.found is not None:  # a warning, to answer diffusers' own that these weights were not used
            logger.warning("VSA is using the %s in %s", change.found.contents, change.found.source)


def remove_vsa(pipe_or_transformer: Any) -> None:
    """Restore stock attention and delete the gates and indexers. Any LoRA stays loaded."""
    for name, transformer in transformers_of(pipe_or_transformer).items():
        trained = ["gates"] if gates.gates_look_trained(transformer) else []
        trained += ["indexers"] if indexers.indexer_parameters(transformer) else []
        if trained:
            warnings.warn(
                f"remove_vsa deleted the trained {' and '.join(trained)} of {name}. load_vsa, or apply_vsa on "
                "a checkpoint that holds them, brings back a saved copy.",
                stacklevel=2,
            )
        gates.delete_gates(transformer)
        indexers.delete_indexers(transformer)
        checkpoints.forget_choices(transformer)
        if (patch := patch_of(transformer)) is not None:
            patch.remove(transformer)
        _remove_bare_processors(transformer)
    if isinstance(pipe_or_transformer, DiffusionPipeline):
        unfollow_steps(pipe_or_transformer)


def settings_of(pipe_or_transformer: Any) -> Settings:
    """The settings in force; of a pipeline, those of its first transformer."""
    return require_patch(next(iter(transformers_of(pipe_or_transformer).values()))).settings


def require_patch(transformer: Any) -> Patch:
    patch = patch_of(transformer)
    if patch is None:
        raise ValueError(f"This {type(transformer).__name__} has no VSA settings: call apply_vsa on it first")
    return patch


@dataclass(frozen=True)
class Change:
    """A checked change to one transformer. All are prepared before any is made: an error changes nothing."""

    target: Any
    transformer: Any
    choices: Choices
    settings: Settings
    stepped: bool
    found: checkpoints.FoundWeights | None

    def make(self) -> None:
        if self.found is not None and self.found.gates:
            gates.add_gates(self.transformer, self.found.gates)
        elif self.settings.mode == "vsa":
            gates.add_gates(self.transformer)
        if self.found is not None and self.found.indexers:
            indexers.add_indexers(self.transformer, self.found.indexers)
        patch = patch_of(self.transformer) or Patch(self.transformer)
        patch.stepped = self.stepped
        patch.configure(self.transformer, self.choices, self.settings)
        checkpoints.record_choices(self.transformer, self.choices, self.settings)
        if isinstance(self.target, DiffusionPipeline):
            follow_steps(self.target)


def prepare_change(
    target: Any, transformer: Any, choices: Choices, found: checkpoints.FoundWeights | None
) -> Change:
    patch, gated = patch_of(transformer), gates.has_gates(transformer)
    indexed = bool(indexers.indexer_parameters(transformer))
    layers = list(family_of(transformer).layers(transformer).values())
    check_parallelism(context_parallel_config(transformer), transformer.config.num_attention_heads)
    if patch is None and found is None and not gated and not indexed:
        found = checkpoints.find_weights(transformer)

    choices = choices.over(_choices_of_bare_processor(layers[0]))
    choices = choices.over(checkpoints.recorded_choices(transformer) if patch is None else patch.choices)
    if found is not None:
        choices = choices.over(found.choices)
    stepped = isinstance(target, DiffusionPipeline) or (patch is not None and patch.stepped)
    settings = choices.resolve(
        gated=gated or bool(found and found.gates),
        indexed=indexed or bool(found and found.indexers),
        stepped=stepped,
    )

    settings.layer_sparsities(len(layers))  # raises on a list of the wrong length
    if found is not None or (settings.mode == "vsa" and not gated):
        gates.check_accepts_weights(transformer)
    return Change(target, transformer, choices, settings, stepped, found)


def _choices_of_bare_processor(attn: Any) -> Choices:
    processor = attn.processor
    if isinstance(processor, VSAAttnProcessor) and processor._slot is None:
        return Choices(sparsity=processor.sparsity, mode=processor.mode, backend=processor.backend)
    return Choices()


def _remove_bare_processors(transformer: Any) -> None:
    """`set_attn_processor` keeps no record of what it replaced."""
    family = family_of(transformer)
    for name, module in transformer.named_modules():
        if isinstance(getattr(module, "processor", None), VSAAttnProcessor):
            in_blocks = name.partition(".")[0] in family.blocks
            swap_processor(module, family.stock_processor() if in_blocks else AttnProcessor2_0())

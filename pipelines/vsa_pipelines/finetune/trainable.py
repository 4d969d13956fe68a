"""The choices of `--train`: each adds what it needs to a frozen transformer and unfreezes its weights."""

from collections.abc import Callable
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer

from vsa_backend.models import apply_vsa, gate_parameters, load_vsa, settings_of
from vsa_backend.models.indexers import add_indexers, indexer_parameters
from vsa_pipelines.finetune.options import Options

_LORA_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")  # of self- and cross-attention


def add_lora(transformer: Any, options: Options) -> None:
    alpha = options.lora_alpha or options.lora_rank
    transformer.add_adapter(
        LoraConfig(r=options.lora_rank, lora_alpha=alpha, target_modules=list(_LORA_TARGETS))
    )
    for layer in transformer.modules():
        if isinstance(layer, LoraLayer):
            # Or peft copies every input to fp32, only for autocast to copy it back.
            layer.cast_input_dtype_enabled = False


def _gates(transformer: Any, options: Options) -> None:
    apply_vsa(transformer, mode="vsa", dense_layers=0)
    for gate in gate_parameters(transformer).values():
        gate.requires_grad_(True)


def _lora(transformer: Any, options: Options) -> None:
    add_lora(transformer, options)  # first, since it freezes everything else
    _gates(transformer, options)


def _full(transformer: Any, options: Options) -> None:
    _gates(transformer, options)
    transformer.requires_grad_(True)


def _indexer(transformer: Any, options: Options) -> None:
    """The model runs as it will in generation: in its own mode, and on the tiles that the indexers choose."""
    if options.adapter is None:
        apply_vsa(transformer)
    else:
        load_vsa(transformer, options.adapter)
    transformer.requires_grad_(False)
    add_indexers(transformer)
    if settings_of(transformer).mode == "grouped":  # an indexer chooses among boxes
        apply_vsa(transformer, mode="pooled")


Unfreeze = Callable[[Any, Options], None]
TRAINABLE: dict[str, Unfreeze] = {"lora": _lora, "gates": _gates, "full": _full, "indexer": _indexer}


def make_trainable(transformer: Any, options: Options, unfreeze: Unfreeze) -> None:
    """Trained weights become fp32. The rest keep the dtype they were loaded in."""
    torch.manual_seed(options.seed)  # LoRA starts the same in every process
    transformer.requires_grad_(False).train()
    unfreeze(transformer, options)
    for weight in indexer_parameters(transformer).values():  # the other losses give them no gradient
        weight.requires_grad_(options.train == "indexer")
    for weight in trained_weights(transformer).values():
        weight.data = weight.data.float()
    if (
        options.gradient_checkpointing and options.train != "indexer"
    ):  # which has no backward through the model
        transformer.enable_gradient_checkpointing()


def trained_weights(transformer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in transformer.named_parameters() if weight.requires_grad}

"""Which weights are trained, and one optimizer step on them."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator
from peft import LoraConfig
from peft.tuners.lora import LoraLayer

from vsa_backend import apply_vsa, load_vsa
from vsa_backend.models import gate_parameters, settings_of
from vsa_backend.models._internal import INDEXERS
from vsa_pipelines.finetune.batches import Batch
from vsa_pipelines.finetune.losses import LOSSES, Models
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype, distribute, local_part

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
    INDEXERS.add(transformer)
    if settings_of(transformer).mode == "grouped":  # an indexer chooses among boxes
        apply_vsa(transformer, mode="pooled")


Unfreeze = Callable[[Any, Options], None]
TRAINABLE: dict[str, Unfreeze] = {"lora": _lora, "gates": _gates, "full": _full, "indexer": _indexer}


def make_trainable(transformer: Any, options: Options, unfreeze: Unfreeze) -> None:
    """Trained weights become fp32. The rest keep the dtype they were loaded in."""
    torch.manual_seed(options.seed)  # LoRA starts the same in every process
    transformer.requires_grad_(False).train()
    unfreeze(transformer, options)
    for weight in INDEXERS.parameters(transformer).values():  # the other losses give them no gradient
        weight.requires_grad_(options.train == "indexer")
    for weight in trained_weights(transformer).values():
        weight.data = weight.data.float()
    if options.gradient_checkpointing and options.train != "indexer":  # its backward skips the model
        transformer.enable_gradient_checkpointing()


def trained_weights(transformer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in transformer.named_parameters() if weight.requires_grad}


class Trainer:
    """Trains the weights of `transformer` that require a gradient."""

    def __init__(
        self, accelerator: Accelerator, transformer: Any, options: Options, frozen_copy: Any = None
    ) -> None:
        self.accelerator = accelerator
        student = distribute(accelerator, transformer)
        frozen_copy = frozen_copy and distribute(accelerator, frozen_copy, frozen=True)
        self.models = Models(transformer, student, frozen_copy, activation_dtype(accelerator))
        self.weights = trained_weights(transformer)  # after sharding, which replaces them
        self.optimizer = accelerator.prepare_optimizer(
            torch.optim.AdamW(self.weights.values(), weight_decay=options.weight_decay, fused=True)
        )
        self._loss = LOSSES[options.loss]
        self._max_grad_norm = options.max_grad_norm

    def step(self, batches: list[Batch], learning_rate: float) -> torch.Tensor:
        """Returns this process's mean loss, on the device: reading it would make the host wait."""
        # DDP can put off its all-reduce until the last batch. FSDP would have to hold whole gradients.
        put_off = getattr(self.models.student, "no_sync", nullcontext)
        losses = []
        for batch in batches:
            with nullcontext() if batch is batches[-1] else put_off():
                loss = self._loss(self.models, batch)
                self.accelerator.backward(loss / len(batches))
            losses.append(loss.detach())
        if self._max_grad_norm:
            self.accelerator.clip_grad_norm_(self.weights.values(), self._max_grad_norm)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.stack(losses).mean()

    def weights_are_finite(self) -> bool:
        """Every process must ask, and all get the same answer."""
        finite = torch.stack([local_part(weight).isfinite().all() for weight in self.weights.values()])
        return not self.accelerator.reduce((~finite).sum(), "sum")

"""Which weights are trained, and one optimizer step on them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from peft import LoraConfig
from torch import Tensor

from vsa_backend import apply_vsa
from vsa_backend._internal import DEFAULT_SPARSITY, Step
from vsa_backend.models import settings_of
from vsa_backend.models._internal import (
    ADAPTER_NAME,
    GATES,
    INDEXERS,
    Components,
    add_lora,
    our_layers,
    patch_of,
    placement_of,
    recorded_settings,
)
from vsa_pipelines.finetune.batches import BatchByExpert
from vsa_pipelines.finetune.losses import LOSSES, Models
from vsa_pipelines.finetune.offloading import inputs_on_host, move_moments
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype, distribute, local_part, whole
from vsa_pipelines.model.families.training import Training
from vsa_pipelines.model.weights.checkpoint import stored_name


def unfreeze_lora(transformer: Any, family: Training, options: Options) -> None:
    """An adapter's, or else a new one. The user's own stay frozen."""
    if not our_layers(transformer):
        layers = rf"{family.blocks}\..*\.({'|'.join(map(re.escape, family.lora_layers))})"
        alpha = options.lora_alpha or options.lora_rank
        add_lora(transformer, LoraConfig(r=options.lora_rank, lora_alpha=alpha, target_modules=layers))
    for layer in our_layers(transformer):
        layer.lora_A[ADAPTER_NAME].requires_grad_(True)
        layer.lora_B[ADAPTER_NAME].requires_grad_(True)
        # Or peft copies every input to fp32, only for autocast to copy it back.
        layer.cast_input_dtype_enabled = False


def use_mode(transformer: Any, mode: str | None) -> None:
    sparsity = _in_place_of_a_tolerance(transformer)
    if mode == "grouped":
        apply_vsa(transformer, mode="grouped", sparsity=sparsity)
        GATES.delete(transformer)  # those of a checkpoint that was trained with VSA
    else:
        had_dense_steps = patch_of(transformer) is not None and settings_of(transformer).mode != "vsa"
        dense_fraction = 0 if had_dense_steps else None
        apply_vsa(transformer, mode="vsa", sparsity=sparsity, dense_layers=0, dense_fraction=dense_fraction)


def _in_place_of_a_tolerance(transformer: Any) -> float | None:
    """A sparsity, if the model was saved with a tolerance, which only `grouped` takes. Each step then sets its own."""
    return DEFAULT_SPARSITY if "tolerance" in recorded_settings(transformer) else None


def _gates(transformer: Any, family: Training, options: Options) -> None:
    use_mode(transformer, options.mode)
    for gate in GATES.parameters(transformer).values():
        gate.requires_grad_(True)


def _lora(transformer: Any, family: Training, options: Options) -> None:
    unfreeze_lora(transformer, family, options)
    _gates(transformer, family, options)


def _full(transformer: Any, family: Training, options: Options) -> None:
    use_mode(transformer, options.mode)
    transformer.requires_grad_(True)


def _indexer(transformer: Any, family: Training, options: Options) -> None:
    """The model runs as it will in generation: in its own mode, and on the tiles that the indexers choose."""
    apply_vsa(transformer, sparsity=_in_place_of_a_tolerance(transformer))
    transformer.requires_grad_(False)
    INDEXERS.add(transformer)
    if settings_of(transformer).mode == "grouped":  # an indexer chooses among cubes
        apply_vsa(transformer, mode="pooled")


Unfreeze = Callable[[Any, Training, Options], None]
TRAINABLE: dict[str, Unfreeze] = {"lora": _lora, "gates": _gates, "full": _full, "indexer": _indexer}


def make_trainable(transformer: Any, family: Training, options: Options, unfreeze: Unfreeze) -> None:
    """Trained weights become fp32. The rest keep the dtype they were loaded in."""
    torch.manual_seed(options.seed)  # LoRA starts the same in every process
    transformer.requires_grad_(False).train()
    unfreeze(transformer, family, options)
    for module in family.unused_modules(transformer):
        module.requires_grad_(False)
    for weight in INDEXERS.parameters(transformer).values():  # the other losses give them no gradient
        weight.requires_grad_(options.train == "indexer")
    for weight in trained_weights(transformer).values():
        weight.data = weight.data.float()
    if options.gradient_checkpointing and options.train != "indexer":  # its backward skips the model
        transformer.enable_gradient_checkpointing()


def trained_weights(transformer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in transformer.named_parameters() if weight.requires_grad}


class StepResult(NamedTuple):
    """On the device: reading them would make the host wait."""

    loss: Tensor  # this process's mean
    grad_norm: Tensor  # before clipping


class Trainer:
    """Trains the weights that require a gradient. A transformer that has none stays where it is.

    Two experts have a loss and a clipping of their own, so each trains as it would alone.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        family: Training,
        transformers: Mapping[str, Any],
        options: Options,
        frozen_copies: Mapping[str, Any] | None = None,
    ) -> None:
        self.accelerator, self.transformers = accelerator, Components(transformers)
        self.experts: dict[str, Models] = {}
        for part, transformer in transformers.items():
            if trained_weights(transformer):
                student = distribute(accelerator, transformer, family.blocks)
                copy = (frozen_copies or {}).get(part)
                copy = copy and distribute(accelerator, copy, family.blocks, frozen=True)
                self.experts[part] = Models(family, transformer, student, copy, activation_dtype(accelerator))
        # After sharding, which replaces them.
        self._weights_of = {part: trained_weights(transformers[part]) for part in self.experts}
        self.weights = {
            stored_name(part, name): weight
            for part, own in self._weights_of.items()
            for name, weight in own.items()
        }
        self.optimizer = accelerator.prepare_optimizer(
            torch.optim.AdamW(self.weights.values(), weight_decay=options.weight_decay, fused=True)
        )
        self._options = options
        self.is_streamed = any(map(placement_of, transformers.values()))

    @property
    def mode(self) -> str:
        """Of the transformers that are trained."""
        return settings_of(next(iter(self.experts.values())).transformer).mode

    def set_sparsity(self, sparsity: Any) -> None:
        if any(settings_of(model).sparsity != sparsity for model in self.transformers.values()):
            apply_vsa(self.transformers, sparsity=sparsity)

    @contextmanager
    def at_sparsity(self, sparsity: float) -> Iterator[None]:
        earlier = settings_of(self.transformers).sparsity
        self.set_sparsity(sparsity)
        try:
            yield
        finally:
            self.set_sparsity(earlier)

    def step(self, batches: list[BatchByExpert], learning_rate: float) -> StepResult:
        losses = []
        for part, models in self.experts.items():
            # DDP can put off its all-reduce until the last batch. FSDP would have to hold whole gradients.
            put_off = getattr(models.student, "no_sync", nullcontext)
            for batch in batches:
                with nullcontext() if batch is batches[-1] else put_off():
                    with self._saving_for_backward():
                        loss = LOSSES[self._options.loss](models, batch[part])
                    self.accelerator.backward(loss / len(batches))
                losses.append(loss.detach())
        self.accelerator.unscale_gradients()
        most = self._options.max_grad_norm or math.inf
        norms = [
            whole(torch.nn.utils.clip_grad_norm_(own.values(), most)) for own in self._weights_of.values()
        ]
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.keep_moments_on(self.accelerator.device)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.keep_moments_on(torch.device("cpu"))
        return StepResult(torch.stack(losses).mean(), torch.stack(norms).norm())

    def _saving_for_backward(self) -> AbstractContextManager[None]:
        if not self.is_streamed:
            return nullcontext()
        to_come = sum(weight.nbytes for weight in self.weights.values() if weight.grad is None)
        return inputs_on_host(self.accelerator.device, to_come)

    def keep_moments_on(self, device: torch.device) -> None:
        """If the blocks are streamed. The copy is in the device's queue, so read the weights before the moments."""
        if self.is_streamed:
            move_moments(self.optimizer, device)

    def validation_loss(self, batches: Iterable[BatchByExpert]) -> float:
        """Every process must call this, with the same batches."""
        loss_of, losses = LOSSES[self._options.loss], []
        needs_grad = self._options.train == "indexer"  # that loss takes its own gradient
        for batch in batches:
            for part, models in self.experts.items():
                # With no gradients and no step announced, the processor would warn that dense steps are skipped.
                if patch := patch_of(models.transformer):
                    patch.announce(Step(1, 1))  # past the last step, and so never dense
                with torch.set_grad_enabled(needs_grad):
                    losses.append(loss_of(replace(models, student=models.transformer), batch[part]).detach())
        return torch.stack(losses).mean().item()

    def weights_are_finite(self) -> bool:
        """Every process must ask, and all get the same answer."""
        finite = torch.stack([local_part(weight).isfinite().all() for weight in self.weights.values()])
        return not self.accelerator.reduce((~finite).sum(), "sum")

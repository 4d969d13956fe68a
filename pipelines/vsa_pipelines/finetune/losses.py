"""The choices of `--loss`, and the loss of `--train indexer`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import mse_loss

from vsa_backend.models._internal import INDEXERS, LayerView, watch_layers, without_vsa
from vsa_pipelines.finetune.base_model import TIMESTEPS
from vsa_pipelines.finetune.batches import Batch
from vsa_pipelines.model.families.training import Training


@dataclass(frozen=True)
class Models:
    family: Training
    transformer: Any  # the diffusers model
    student: torch.nn.Module  # the same, as it is called for gradients: it may be wrapped in DDP
    frozen_copy: torch.nn.Module | None  # the original weights, where training changes them
    dtype: torch.dtype  # of the activations

    def predict(self, batch: Batch) -> torch.Tensor:
        return self._velocity(self.student, batch)

    @torch.no_grad()
    def predict_dense(self, batch: Batch) -> torch.Tensor:
        """What the original model predicts: dense attention, no gates, and only the user's LoRAs."""
        with nullcontext() if self.frozen_copy else without_vsa(self.transformer):
            return self._velocity(self.frozen_copy or self.transformer, batch)

    def _velocity(self, model: torch.nn.Module, batch: Batch) -> torch.Tensor:
        inputs = self.family.inputs(self.transformer.config, batch.noisy, batch.text, batch.clip)
        inputs = {name: tensor.to(self.dtype) for name, tensor in inputs.items()}
        return model(**inputs, timestep=batch.sigma * TIMESTEPS, return_dict=False)[0].float()


Loss = Callable[[Models, Batch], torch.Tensor]


def flow(models: Models, batch: Batch) -> torch.Tensor:
    return mse_loss(models.predict(batch), models.family.target(batch.latents, batch.noise))


def distill(models: Models, batch: Batch) -> torch.Tensor:
    return mse_loss(models.predict(batch), models.predict_dense(batch))


def mass(models: Models, batch: Batch) -> torch.Tensor:
    losses = []
    with watch_layers(models.transformer, lambda _, view: losses.append(layer_loss(view))):
        models.predict(batch)
    return torch.stack(losses).mean()


LOSSES: dict[str, Loss] = {"flow": flow, "distill": distill, "mass": mass}


def layer_loss(view: LayerView) -> Tensor:
    """The mean over heads and video tokens.

    The gradient is taken at once and rides on the result, so that only one layer's scores exist at a time.
    """
    indexer = getattr(view.attn, INDEXERS.attribute)
    target = F.normalize(view.mass, p=1, dim=-1)  # without what falls on text
    predicted = indexer.scores(*view.means, view.tiling.grid).log_softmax(-1)
    loss = view.token_mean(F.kl_div(predicted, target, reduction="none").sum(-1))

    weights = list(indexer.parameters())
    pairs = zip(weights, torch.autograd.grad(loss, weights), strict=True)
    carrier = torch.stack([(weight * gradient).sum() for weight, gradient in pairs]).sum()
    return loss.detach() + (carrier - carrier.detach())

"""A transformer's peft LoRA as plain tensors and numbers, and back."""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from vsa_backend.models.families import video_layers
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.modules import base_layer, check_accepts_weights, check_shapes, compute_dtype

ADAPTER_NAME = "vsa"
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_orig_mod)\.")


@dataclass(frozen=True)
class Lora:
    """A module adds alpha / rank * B @ A. Its rank is its tensors'; its alpha is `alpha` unless listed."""

    alpha: float
    other_alphas: dict[str, float]
    weights: Mapping[str, Tensor]

    @property
    def ranks(self) -> dict[str, int]:
        downs = {name: weight for name, weight in self.weights.items() if name.endswith(_DOWN)}
        return {name.removesuffix(_DOWN): weight.shape[0] for name, weight in downs.items()}

    @property
    def rank(self) -> int:
        return statistics.mode(self.ranks.values())


def is_lora_weight(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def extract_lora(transformer: Any) -> Lora | None:
    """The active LoRA, with any scale set on it folded into its alphas."""
    alphas, weights, adapters = {}, {}, set()
    for path, layer in transformer.named_modules():
        if not isinstance(layer, BaseTunerLayer) or layer.disable_adapters:
            continue
        name = _WRAPPERS.sub("", path)
        for adapter in layer.active_adapters:
            _check_plain_lora(layer, transformer.peft_config[adapter])
            if adapter in layer.lora_A:
                adapters.add(adapter)
                alphas[name] = layer.scaling[adapter] * layer.r[adapter]
                weights[name + _DOWN] = layer.lora_A[adapter].weight
                weights[name + _UP] = layer.lora_B[adapter].weight
    if len(adapters) > 1:
        raise ValueError(
            f"An adapter holds one LoRA, and {sorted(adapters)} are active: pick one with set_adapters"
        )
    if not adapters:
        return None
    alpha = statistics.mode(alphas.values())
    return Lora(alpha, {name: other for name, other in alphas.items() if other != alpha}, weights)


def check_lora_fits(transformer: Any, lora: Lora, source: object) -> None:
    features = {
        name: (module.out_features, module.in_features)
        for name, module in transformer.named_modules()
        if isinstance(base_layer(module), nn.Linear)
    }
    gate_shapes = GATES.shapes(transformer)  # an "all-linear" LoRA covers the gates too
    shapes: dict[str, tuple[int, ...]] = {}
    for name, rank in lora.ranks.items():
        if size := features.get(name) or gate_shapes.get(f"{name}.weight"):
            shapes |= {name + _UP: (size[0], rank), name + _DOWN: (rank, size[1])}
    check_shapes(lora.weights, shapes, source)
    check_accepts_weights(transformer)
    if any(getattr(module, "fused_projections", False) for module in transformer.modules()):
        raise RuntimeError(
            "Fused projections would bypass the adapter's LoRA: call unfuse_qkv_projections() first"
        )


def replace_lora(transformer: Any, lora: Lora | None) -> None:
    """Put `lora` in the place of an earlier adapter's. The user's other LoRAs stay as they are."""
    if ADAPTER_NAME in getattr(transformer, "peft_config", {}):
        transformer.delete_adapters(ADAPTER_NAME)
    if lora is None:
        return
    layers = [layer for layer in transformer.modules() if isinstance(layer, BaseTunerLayer)]
    others = sorted({adapter for layer in layers for adapter in layer.active_adapters})
    trainable = [(parameter, parameter.requires_grad) for parameter in transformer.parameters()]

    transformer.add_adapter(_peft_config(lora), ADAPTER_NAME)
    transformer.set_adapter([*others, ADAPTER_NAME])
    for parameter, requires_grad in trainable:  # peft freezes everything else, gates included
        parameter.requires_grad_(requires_grad)

    dtype = compute_dtype(next(iter(video_layers(transformer).values())))
    with torch.no_grad():
        for name in lora.ranks:
            layer = transformer.get_submodule(name)
            for linears, suffix in ((layer.lora_A, _DOWN), (layer.lora_B, _UP)):
                linears[ADAPTER_NAME].to(dtype).weight.copy_(lora.weights[name + suffix])


def _peft_config(lora: Lora) -> LoraConfig:
    usual_rank = lora.rank
    return LoraConfig(
        r=usual_rank,
        lora_alpha=lora.alpha,
        target_modules=list(lora.ranks),
        rank_pattern={f"^{name}": rank for name, rank in lora.ranks.items() if rank != usual_rank},
        alpha_pattern={f"^{name}": alpha for name, alpha in lora.other_alphas.items()},
    )


def _check_plain_lora(layer: Any, config: Any) -> None:
    if not isinstance(layer, LoraLayer) or not isinstance(layer.get_base_layer(), nn.Linear):
        raise ValueError(f"An adapter holds LoRA on Linear layers only, not {type(layer).__module__}")
    for option in ("use_dora", "lora_bias", "modules_to_save"):
        if getattr(config, option):
            raise ValueError(f"An adapter holds plain LoRA only, and this one was made with {option}")

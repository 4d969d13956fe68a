"""A transformer's peft LoRA as plain tensors and numbers, and back."""

import re
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from vsa_backend.models.families import video_layers
from vsa_backend.models.methods import unwrap_method, wrap_method
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.modules import base_layer, check_accepts_weights, check_shapes, compute_dtype

ADAPTER_NAME = "vsa"
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"
_MAY_TAKE_OURS_AWAY = ("unload_lora", "disable_lora", "disable_adapters", "delete_adapters", "set_adapters")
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


def extract_lora(transformer: Any, only_ours: bool) -> Lora | None:
    """The active LoRA, with any scale set on it folded into its alphas."""
    alphas, weights, adapters = {}, {}, set()
    candidates = {ADAPTER_NAME} if only_ours else set(getattr(transformer, "peft_config", ()))
    for path, layer in transformer.named_modules():
        if not isinstance(layer, BaseTunerLayer) or layer.disable_adapters:
            continue
        if only_ours and not _is_ours(layer):
            continue
        name = _WRAPPERS.sub("", path)
        for adapter in candidates.intersection(layer.active_adapters):  # some may be another expert's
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
    if getattr(transformer, "_vsa_lora_merged", False) or _is_merged(transformer):
        raise RuntimeError(
            "An adapter's LoRA is already fused into this model, and a second would add to it: "
            "call unfuse_lora() first, or load the model again"
        )
    if any(getattr(module, "fused_projections", False) for module in transformer.modules()):
        raise RuntimeError(
            "Fused projections would bypass the adapter's LoRA: call unfuse_qkv_projections() first"
        )


def replace_lora(transformer: Any, lora: Lora | None) -> None:
    """Put `lora` in the place of an earlier adapter's. The user's other LoRAs stay as they are."""
    unguard_lora(transformer)
    if ADAPTER_NAME in getattr(transformer, "peft_config", {}):
        transformer.delete_adapters(ADAPTER_NAME)
    if lora is None:
        return
    add_lora(transformer, _peft_config(lora))
    dtype = compute_dtype(next(iter(video_layers(transformer).values())))
    with torch.no_grad():
        for name in lora.ranks:
            layer = transformer.get_submodule(name)
            for linears, suffix in ((layer.lora_A, _DOWN), (layer.lora_B, _UP)):
                linears[ADAPTER_NAME].to(dtype).weight.copy_(lora.weights[name + suffix])
    wrap_method(transformer, "load_lora_adapter", _keeping_ours_active)
    for method in _MAY_TAKE_OURS_AWAY:
        wrap_method(transformer, method, _warning_if_ours_goes)


def add_lora(transformer: Any, config: LoraConfig) -> None:
    """A new one under our name. The user's LoRAs stay active, and every weight stays as trainable as it was."""
    others = _active_adapters(transformer)
    trainable = [(parameter, parameter.requires_grad) for parameter in transformer.parameters()]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Already found a `peft_config`")
        transformer.add_adapter(config, ADAPTER_NAME)
    transformer.enable_adapters()  # any that were disabled are not among the others, and so stay out
    transformer.set_adapter([*others, ADAPTER_NAME])
    for parameter, requires_grad in trainable:  # peft freezes everything else, gates included
        parameter.requires_grad_(requires_grad)


def has_other_loras(transformer: Any) -> bool:
    return bool(set(_active_adapters(transformer)) - {ADAPTER_NAME})


def unguard_lora(transformer: Any) -> None:
    for method in ("load_lora_adapter", *_MAY_TAKE_OURS_AWAY):
        unwrap_method(transformer, method)


@contextmanager
def adapters_lora_off(transformer: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in our_layers(transformer):
            stack.callback(layer.scaling.update, {ADAPTER_NAME: layer.scaling[ADAPTER_NAME]})
            layer.scaling[ADAPTER_NAME] = 0.0
        yield


def _keeping_ours_active(transformer: Any, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """diffusers leaves only the LoRA that it loaded last active."""
    was_active = _is_active(transformer)
    result = load(*args, **kwargs)
    if was_active and not _is_active(transformer):
        transformer.set_adapter([*_active_adapters(transformer), ADAPTER_NAME])
    return result


def _warning_if_ours_goes(transformer: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    was_active, was_merged = _is_active(transformer), _is_merged(transformer)
    result = method(*args, **kwargs)
    if was_merged and not our_layers(transformer):  # it lives on in the weights
        transformer._vsa_lora_merged = True
    elif was_active and not _is_active(transformer) and GATES.parameters(transformer):
        warnings.warn(
            "The VSA adapter's LoRA is no longer active, but its gates are, and they were trained together. "
            "Call load_vsa again to bring it back, or remove_vsa to drop the gates too.",
            stacklevel=1,
        )
    return result


def our_layers(transformer: Any) -> list[Any]:
    return list(filter(_is_ours, transformer.modules()))


def _is_ours(layer: Any) -> bool:
    return isinstance(layer, LoraLayer) and ADAPTER_NAME in layer.lora_A


def _is_active(transformer: Any) -> bool:
    return any(ADAPTER_NAME in x.active_adapters and not x.disable_adapters for x in our_layers(transformer))


def _is_merged(transformer: Any) -> bool:
    return any(ADAPTER_NAME in layer.merged_adapters for layer in our_layers(transformer))


def _active_adapters(transformer: Any) -> list[str]:
    layers = [x for x in transformer.modules() if isinstance(x, BaseTunerLayer) and not x.disable_adapters]
    return sorted({adapter for layer in layers for adapter in layer.active_adapters})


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

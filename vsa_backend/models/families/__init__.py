"""Finding the transformers in what the user hands over, and the family of a model or of a layer.

A family's file is imported when its model is met, so a rename in diffusers can break only that family.
"""

import sys
from importlib import import_module
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import nn

from vsa_backend.models.families.family import Family, LayerInputs

COMPONENTS = ("transformer", "transformer_2")

# Each family's file and class, by the name of diffusers' transformer class.
_BY_MODEL = {
    "WanTransformer3DModel": "wan.Wan",
    "WanVACETransformer3DModel": "wan.Wan",
    "HunyuanVideoTransformer3DModel": "hunyuan.HunyuanVideo",
    "HunyuanVideo15Transformer3DModel": "hunyuan.HunyuanVideo15",
    "CogVideoXTransformer3DModel": "cogvideox.CogVideoX",
    "LTXVideoTransformer3DModel": "ltx.LTXVideo",
    "CosmosTransformer3DModel": "cosmos.Cosmos",
}
# A processor that was set by hand sees only its layer. These are the families that use each class of layer.
_BY_LAYER = {
    "WanAttention": ("wan.Wan",),
    "LTXAttention": ("ltx.LTXVideo",),
    "Attention": ("hunyuan.HunyuanVideo", "hunyuan.HunyuanVideo15", "cogvideox.CogVideoX"),
}
_NAMES = ", ".join(dict.fromkeys(path.partition(".")[2] for path in _BY_MODEL.values()))


def transformers_of(target: Any) -> dict[str, Any]:
    """By component name, out of their compile and DDP wrappers. Raises on an unsupported family."""
    if isinstance(target, DiffusionPipeline):
        found = {
            name: getattr(target, name) for name in COMPONENTS if getattr(target, name, None) is not None
        }
    else:
        found = {COMPONENTS[0]: target}
    found = {name: _unwrap(module) for name, module in found.items()}
    for module in found.values() or [target]:
        family_of(module)
    return found


def model_class_name(transformer: object) -> str:
    """The supported diffusers class that `transformer` is an instance of."""
    for model in type(transformer).__mro__:
        if model.__name__ in _BY_MODEL:
            return model.__name__
    raise TypeError(f"VSA does not support {type(transformer).__name__}. The supported families are {_NAMES}")


def family_of(transformer: object) -> Family:
    return _load(_BY_MODEL[model_class_name(transformer)])


def video_layers(transformer: Any) -> dict[str, Any]:
    return family_of(transformer).layers(transformer)


def family_of_layer(attn: nn.Module, inputs: LayerInputs) -> Family | None:
    """The family whose video attention this is, if any."""
    for family in _families_using(attn):
        if family.is_video_layer(attn, inputs):
            return family
    return None


def stock_processor_of(attn: nn.Module, inputs: LayerInputs) -> type:
    """For a layer that is no family's video attention."""
    for family in _families_using(attn):
        processor = family.other_layer_processor(attn, inputs)
        if processor is not None:
            return processor
    raise TypeError(
        f"VSAAttnProcessor does not recognise this {type(attn).__name__} layer. If the model is of a "
        f"supported family ({_NAMES}), call apply_vsa(pipe) instead"
    )


def _families_using(attn: nn.Module) -> list[Family]:
    return [_load(path) for layer in type(attn).__mro__ for path in _BY_LAYER.get(layer.__name__, ())]


def _load(path: str) -> Family:
    file, _, name = path.partition(".")
    return getattr(sys.modules[_import(file)], name)()


@torch.compiler.assume_constant_result  # torch.compile cannot trace an import, so it runs this one instead
def _import(file: str) -> str:
    return import_module(f"{__name__}.{file}").__name__


def _unwrap(module: Any) -> Any:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return _unwrap(module.module)
    return _unwrap(module._orig_mod) if hasattr(module, "_orig_mod") else module

"""Finding the transformers in what the user hands over, and the family of a model or of a layer.

A family's file is imported when its model is met, so a rename in diffusers can break only that family.
"""

import inspect
import sys
from importlib import import_module
from typing import Any

import torch
from diffusers import DiffusionPipeline, ModelMixin, ModularPipeline
from torch import nn

from vsa_backend.models.families.family import Family, FusedFamily, LayerInputs

COMPONENTS = ("transformer", "transformer_2", "transformer_ref")
PIPELINES = (DiffusionPipeline, ModularPipeline)

# Each family's file and class, by the name of diffusers' transformer class.
_BY_MODEL = {
    "WanTransformer3DModel": "wan.Wan",
    "WanVACETransformer3DModel": "wan.WanVACE",
    "HunyuanVideoTransformer3DModel": "hunyuan.HunyuanVideo",
    "HunyuanVideo15Transformer3DModel": "hunyuan.HunyuanVideo15",
    "CogVideoXTransformer3DModel": "cogvideox.CogVideoX",
    "LTXVideoTransformer3DModel": "ltx.LTXVideo",
    "CosmosTransformer3DModel": "cosmos.Cosmos",
    "MiniMaxH3Transformer3DModel": "h3.MiniMaxH3",
    "LTX2VideoTransformer3DModel": "ltx2.LTX2",
    "Kandinsky5Transformer3DModel": "kandinsky.Kandinsky5",
    "Kandinsky6Transformer3DModel": "kandinsky.Kandinsky6",
    "SkyReelsV2Transformer3DModel": "wan_derived.SkyReelsV2",
    "WanAnimateTransformer3DModel": "wan_derived.WanAnimate",
    "ChronoEditTransformer3DModel": "wan_derived.ChronoEdit",
    "AnyFlowTransformer3DModel": "wan_derived.AnyFlow",
    "HeliosTransformer3DModel": "wan_derived.Helios",
    "PAN2Transformer3DModel": "joint.PAN2",
    "MotifVideoTransformer3DModel": "joint.MotifVideo",
    "HunyuanVideoFramepackTransformer3DModel": "joint.FramePack",
    "MochiTransformer3DModel": "joint.Mochi",
    "EasyAnimateTransformer3DModel": "joint.EasyAnimate",
    "ConsisIDTransformer3DModel": "joint.ConsisID",
    "Cosmos3OmniTransformer": "cosmos3.Cosmos3",
    "AllegroTransformer3DModel": "allegro.Allegro",
    "KandinskyS2VTransformer3DModel": "kandinsky.KandinskyS2V",
    "SanaWMLTX2RefinerTransformer3DModel": "sana.SanaWMRefiner",
}
# Why each of diffusers' other video transformers is refused.
UNSUPPORTED = {
    "AnyFlowFARTransformer3DModel": "its attention is causal, with a block mask or a cache of keys",
    "Kandinsky6SRTransformer3DModel": "it has a block mask of its own",
    "LatteTransformer3DModel": "it attends within frames and along time, never over the whole video",
    "SanaVideoTransformer3DModel": "its attention is linear",
    "SanaWMTransformer3DModel": "most of its attention is linear",
    "WanAnimate2Transformer3DModel": "each frame attends to its own frame of the reference, under a block mask",
}
_REGISTERED: dict[type, Family] = {}
# A processor that was set by hand sees only its layer. These are the families that use each class of layer.
_BY_LAYER = {
    "WanAttention": ("wan.Wan",),
    "LTXAttention": ("ltx.LTXVideo",),
    "Attention": ("hunyuan.HunyuanVideo", "hunyuan.HunyuanVideo15", "cogvideox.CogVideoX"),
}
_NAMES = ", ".join(dict.fromkeys(path.partition(".")[2] for path in _BY_MODEL.values()))


def register_family(transformer_class: type, family: Family) -> None:
    """Make `apply_vsa` take a transformer that it does not know, for the rest of this process.

    Args:
        transformer_class: a diffusers `ModelMixin` class. Its subclasses are covered too.
        family: says where the video attention is. It takes the place of any earlier one for this class.

    Raises:
        TypeError: if the arguments are not such a class and an instance of `Family` with a name.
        ValueError: if the family's `text` is none of its three values.

    Example:
        >>> from diffusers import ModelMixin
        >>> from vsa_backend import Family
        >>> class MyTransformer(ModelMixin): ...
        >>> class Mine(Family):
        ...     name, blocks, attention = "Mine", ("layers",), "self_attn"
        >>> register_family(MyTransformer, Mine())
    """
    if not (isinstance(transformer_class, type) and issubclass(transformer_class, ModelMixin)):
        raise TypeError(
            f"register_family takes a subclass of diffusers' ModelMixin, got {transformer_class!r}"
        )
    if not (isinstance(family, Family) and hasattr(family, "name")):
        raise TypeError(f"register_family takes an instance of a Family that has a name, got {family!r}")
    if family.text not in ("first", "last", None):
        raise ValueError(f"{family.name}.text must be 'first', 'last' or None, got {family.text!r}")
    _REGISTERED[transformer_class] = family


class Components(dict[str, Any]):
    """Transformers by their names in a pipeline, for work that needs no more of it."""


def transformers_of(target: Any) -> dict[str, Any]:
    """By component name, out of their compile and DDP wrappers. Raises on an unsupported family."""
    if isinstance(target, PIPELINES):
        found = {
            name: getattr(target, name) for name in COMPONENTS if getattr(target, name, None) is not None
        }
    else:
        found = target if isinstance(target, Components) else {COMPONENTS[0]: target}
    if not found and isinstance(target, ModularPipeline):
        raise ValueError(f"This {type(target).__name__} has no transformer yet: call load_components() first")
    found = {name: unwrap(module) for name, module in found.items()}
    for module in found.values() or [target]:
        family_of(module)
    return found


def supported_class(transformer: object) -> type:
    """The class, among those that `transformer` is an instance of, that has a family."""
    for model in type(transformer).__mro__:
        if model in _REGISTERED or model.__name__ in _BY_MODEL:
            return model
    raise TypeError(refusal(type(transformer).__name__))


def refusal(class_name: str) -> str | None:
    """Why a class of this name has no built-in family, or None if it has."""
    if class_name in _BY_MODEL:
        return None
    if class_name in UNSUPPORTED:
        return f"VSA does not support {class_name}: {UNSUPPORTED[class_name]}"
    return (
        f"VSA does not support {class_name}. The supported families are {_NAMES}, "
        "and vsa_backend.register_family adds others"
    )


def family_of(transformer: object) -> Family:
    model = supported_class(transformer)
    return _REGISTERED.get(model) or _load(_BY_MODEL[model.__name__])


def video_layers(transformer: Any) -> dict[str, Any]:
    return family_of(transformer).layers(transformer)


def family_of_layer(attn: nn.Module, inputs: LayerInputs) -> FusedFamily | None:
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
    model = _running_model()
    advice = (
        refusal(model) if model in UNSUPPORTED else "Load the model again, and call apply_vsa(pipe) instead"
    )
    raise TypeError(
        f"VSAAttnProcessor does not recognise this {type(attn).__name__} layer of {model}, so it cannot do the "
        f"work of that layer's own processor. {advice}"
    )


def _running_model() -> str:
    """A layer has no link to its model, and diffusers does not tell a processor that it was set."""
    callers = (caller.frame.f_locals.get("self") for caller in inspect.stack(0))
    return next((type(caller).__name__ for caller in callers if isinstance(caller, ModelMixin)), "the model")


def _families_using(attn: nn.Module) -> list[FusedFamily]:
    return [_load(path) for layer in type(attn).__mro__ for path in _BY_LAYER.get(layer.__name__, ())]


def _load(path: str) -> Any:
    file, _, name = path.partition(".")
    return getattr(sys.modules[_import(file)], name)()


@torch.compiler.assume_constant_result  # torch.compile cannot trace an import, so it runs this one instead
def _import(file: str) -> str:
    return import_module(f"{__name__}.{file}").__name__


def unwrap(module: Any) -> Any:
    """Out of its compile and DDP wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    return unwrap(module._orig_mod) if hasattr(module, "_orig_mod") else module

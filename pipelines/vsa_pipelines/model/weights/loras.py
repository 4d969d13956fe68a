"""The LoRAs that the user adds to a model."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from vsa_backend.models._internal import GATES
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights.adapters import parts_with_gates
from vsa_pipelines.model.weights.finding import DOES_NOT_FIT, PEFT_CONFIG, PEFT_WEIGHTS, WeightFile, find_file
from vsa_pipelines.model.weights.lora_differences import LoraDifferences
from vsa_pipelines.model.weights.lora_layouts import LORA_LAYERS, Changes, read_changes, recorded_config
from vsa_pipelines.model.weights.names import has_no_effect
from vsa_pipelines.model.weights.pruned import new_skeleton, time_table

_FOR_CONNECTORS = re.compile(r"^(connectors|text_embedding_projection)\.|_embeddings_connector")  # LTX-2's


def find_lora(text: str, source: ModelSource, skeletons: Mapping[str, Any] | None = None) -> WeightFile:
    """From [high=|low=]PATH_OR_ID[:SCALE]. With no expert named, it is for both.

    Checks the file's header against `skeletons`, which are the source's own by default.
    """
    lora = find_file(text, source, (".safetensors",))
    with _refusing(lora):
        changes = _read(lora, skeletons or source.skeletons, header_only=True)
    if unused := changes[lora.parts[0]].unused:
        warnings.warn(
            f"{text} has {len(unused)} tensors for the image input of Wan 2.1 I2V, such as {unused[0]}. "
            "This model has no such layers, so they are left out.",
            stacklevel=2,
        )
    return lora


def check_gates(
    loras: Sequence[WeightFile], adapter: Path | None, source: ModelSource, skeletons: Mapping[str, Any]
) -> None:
    """Raise if the adapter, which loads later, would overwrite a LoRA's gates. Reads no LoRA's weights."""
    if adapter is None:
        return
    for lora in loras:
        if any(part in parts_with_gates(adapter, source) for part in parts_given_gates(lora, skeletons)):
            raise UserError(
                f"--lora {lora.text} sets the gates, and so does the adapter {adapter}. A model has one set "
                "of gates, so leave out one of the two."
            )


def parts_given_gates(lora: WeightFile, skeletons: Mapping[str, Any]) -> list[str]:
    """The transformers whose gates it sets."""
    with warnings.catch_warnings(action="ignore"):  # `find_lora` has given them
        changes = _read(lora, skeletons, header_only=True)
    return [part for part in lora.parts if any(map(GATES.owns, changes[part].replacements))]


def load_loras(pipe: Any, loras: Sequence[WeightFile]) -> None:
    """As peft adapters named lora_1, lora_2 and so on."""
    parts = {part for lora in loras for part in (*lora.parts, "connectors")}
    models = {part: getattr(pipe, part) for part in parts if hasattr(pipe, part)}
    # Quantising and peft change a loaded model's shapes and names.
    skeletons = {part: new_skeleton(model, time_table(model)) for part, model in models.items()}
    scales: dict[str, dict[str, float]] = defaultdict(dict)
    replaced: set[tuple[str, str]] = set()
    for number, lora in enumerate(loras, 1):
        with _refusing(lora):
            for part, changes in _read(lora, skeletons, header_only=False).items():
                if twice := [name for name in changes.replacements if (part, name) in replaced]:
                    raise ValueError(f"it replaces {twice[0]}, and so does an earlier --lora")
                replaced |= {(part, name) for name in changes.replacements}
                _add_adapter(changes, models[part], f"lora_{number}")
                scales[part][f"lora_{number}"] = lora.scale
    for part, by_name in scales.items():
        models[part].set_adapters(list(by_name), list(by_name.values()))


@contextmanager
def _refusing(lora: WeightFile) -> Iterator[None]:
    try:
        yield
    except (*DOES_NOT_FIT, TypeError, re.error) as error:  # the last two from a damaged config
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise UserError(f"cannot load {lora.text} as a LoRA of this model: {reason}.") from error


def _read(lora: WeightFile, skeletons: Mapping[str, Any], header_only: bool) -> dict[str, Changes]:
    with safe_open(lora.path, "pt") as file:
        metadata, keys = file.metadata() or {}, list(filterfalse(has_no_effect, file.keys()))
        tensors = {key: file.get_tensor(key) for key in keys}  # mapped into memory, and not yet read
    if header_only:
        tensors = {key: tensor.to("meta") for key, tensor in tensors.items()}
    elif broken := [key for key, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise ValueError(f"{broken[0]} holds NaN or infinity. Its training seems to have diverged")
    by_part = dict.fromkeys(lora.parts, tensors)
    if "connectors" in skeletons and (keys := list(filter(_FOR_CONNECTORS.search, tensors))):
        by_part["connectors"] = {key.removeprefix("connectors."): tensors.pop(key) for key in keys}
    changes = {}
    for part, own in by_part.items():
        config = recorded_config(lora.path, metadata, own, part, skeletons[part])
        changes[part] = _changes_to(skeletons[part], own, config)
        if header_only and not config:
            _check_alpha_is_known(lora, own)
    if not any(x.factors or x.differences or x.replacements or x.lokr for x in changes.values()):
        raise ValueError("it has no weights for the transformer")
    return changes


def _changes_to(skeleton: Any, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> Changes:
    try:
        return read_changes(tensors, config, skeleton)
    except ValueError as error:
        if time_table(skeleton) is None:
            raise
        read_changes(tensors, config, new_skeleton(skeleton, None))  # raises if it fits neither
        raise ValueError(
            "it changes the time embedder or the AdaLN layers of the full H3, and these weights are pruned of "
            "them. Use the full weights, or a version of the LoRA for pruned ones"
        ) from error


def _check_alpha_is_known(lora: WeightFile, keys: Collection[str]) -> None:
    """Under peft's own name, the file is half of an adapter, and peft refuses it too.

    Under another name it was published by itself, for diffusers and ComfyUI, which take alpha to equal the rank.
    """
    from_peft = any(key.startswith("base_model.") for key in keys)
    if not from_peft or lora.states_scale or any(key.endswith("alpha") for key in keys):
        return
    fix = f"give lora_alpha / r as its scale, such as {lora.text}:1"
    if lora.path.name == PEFT_WEIGHTS:
        raise ValueError(f"peft keeps its strength in {PEFT_CONFIG}. Put that file beside it, or {fix}")
    warnings.warn(
        f"{lora.text} was saved by peft, and has no alpha. As in diffusers and ComfyUI, alpha is taken to equal the "
        f"rank. If you have its {PEFT_CONFIG}, {fix}.",
        stacklevel=4,
    )


def _add_adapter(changes: Changes, model: Any, adapter: str) -> None:
    if any(map(GATES.owns, changes.replacements)):
        GATES.add(model)
    differences = changes.differences | {
        name: _difference_to(value, model, name) for name, value in changes.replacements.items()
    }
    factors, biases, others = dict(changes.factors), {}, {}
    for name, difference in differences.items():
        if not _is_for_peft(model, name):
            others[name] = difference
            continue
        path, _, kind = name.rpartition(".")
        if kind == "weight":
            factors[name] = _with_difference(factors.get(name), difference.flatten(1))
        else:  # peft keeps a bias on B, so there must be a B
            biases[path] = difference
            factors.setdefault(f"{path}.weight", _zero_factors(_layer_of(model, name)))
    if not factors and not changes.lokr:  # diffusers knows an adapter only if peft has a layer of it
        path = next(path for path, layer in model.named_children() if hasattr(layer, "in_features"))
        factors[f"{path}.weight"] = _zero_factors(model.get_submodule(path))

    for key in changes.lokr:  # peft gives a LoKr's product the shape of the stored weight
        layer = _layer_of(model, key)
        if layer.weight.shape[1:] != _input_shape(layer):
            raise ValueError(f"{key} is a LoKr on a packed weight. Use weights in bf16, FP8 or INT8")
    state = {key: _like(tensor, _layer_of(model, key)) for key, tensor in changes.lokr.items()}
    for name, (down, up) in factors.items():
        layer, path = _layer_of(model, name), name.removesuffix(".weight")
        inputs = _input_shape(layer)
        state[f"{path}.lora_A.weight"] = _like(down.unflatten(1, inputs), layer)
        state[f"{path}.lora_B.weight"] = _like(up.reshape(up.shape + (1,) * (len(inputs) - 1)), layer)
        if name in changes.magnitudes:
            _plain_weight(model, name)  # DoRA takes the weight's norm
            state[f"{path}.lora_magnitude_vector"] = _like(changes.magnitudes[name], layer)
    _load_into_peft(state, model, adapter)
    for path, bias in biases.items():  # peft's own option would give one to every layer
        wrapper = model.get_submodule(path)
        wrapper.lora_B[adapter].bias = nn.Parameter(_like(bias, wrapper.get_base_layer()))
        wrapper.lora_bias[adapter] = True
    if others:
        LoraDifferences.of(model).add(adapter, others)


def _is_for_peft(model: Any, name: str) -> bool:
    """Gates are not: peft would make three products of a gate's one."""
    return isinstance(_layer_of(model, name), LORA_LAYERS) and not GATES.owns(name)


def _difference_to(value: Tensor, model: Any, name: str) -> Tensor:
    """What turns a tensor into `value`. A model with no gates is one with zero gates, as in FastVideo."""
    if _is_for_peft(model, name):
        return value.float() - _plain_weight(model, name).float()
    original = LoraDifferences.of(model).original(name)
    return value.float() - original.float() if original.any() else value


def _zero_factors(layer: Any) -> tuple[Tensor, Tensor]:
    return torch.zeros(1, _input_shape(layer).numel()), torch.zeros(len(layer.weight), 1)


def _load_into_peft(state: dict[str, Tensor], model: Any, adapter: str) -> None:
    with warnings.catch_warnings():  # of a second adapter, and of layers whose names merely end alike
        warnings.filterwarnings("ignore", "Already found a `peft_config`|While injecting the PEFT adapters")
        model.load_lora_adapter(state, prefix=None, adapter_name=adapter, low_cpu_mem_usage=True)
    if unfilled := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"peft factors it in another way, and would need {unfilled[0]}")


def _with_difference(factors: tuple[Tensor, Tensor] | None, difference: Tensor) -> tuple[Tensor, Tensor]:
    """As further ranks, one factor of which is the identity. A quantised weight is thus never rounded again."""
    identity = torch.eye(min(difference.shape))
    down, up = (difference, identity) if len(difference) == len(identity) else (identity, difference)
    if factors is None:
        return down, up
    return torch.cat([factors[0], down]), torch.cat([factors[1], up], dim=1)


def _layer_of(model: Any, name: str) -> Any:
    """The module that holds this tensor, inside any earlier LoRA's wrapper."""
    module = model.get_submodule(name.rpartition(".")[0])
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _input_shape(layer: Any) -> torch.Size:
    return torch.Size([layer.in_features]) if isinstance(layer, nn.Linear) else layer.weight.shape[1:]


def _like(tensor: Tensor, layer: Any) -> Tensor:
    dtype = getattr(layer, "compute_dtype", None) or layer.weight.dtype
    return tensor.to(layer.weight.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _plain_weight(model: Any, name: str) -> Tensor:
    weight: Tensor = getattr(_layer_of(model, name), name.rpartition(".")[2])
    if weight.itemsize == 1:
        raise ValueError(f"it needs {name} unquantised. Use the model's bf16 weights")
    return weight.detach()

"""Weights as other projects store them."""

import json

import torch
from safetensors.torch import save_file

from vsa_pipelines.model.weights.names import Names

E4M3 = torch.float8_e4m3fn


def original(model):
    """Under its authors' names. test_names.py checks those against diffusers' converters."""
    weights = model.state_dict()
    return {x.name: x.join(weights) for x in Names(model).originals if x.targets[0] in weights}


def in_fp8(weights, scale_name="scale_weight", rows=False, dtype=E4M3):
    """(stored, what they mean). With no `scale_name` every tensor is cast, as in ComfyUI's plain files."""
    stored, meant = dict(weights), dict(weights)
    for name, weight in weights.items():
        if scale_name is None:
            stored[name] = weight.to(dtype)
            meant[name] = stored[name].float()
        elif weight.ndim == 2 and name.endswith(".weight"):
            scale = (weight.abs().amax(1, keepdim=True) if rows else weight.abs().max()) / 448
            stored[name], stored[name.removesuffix("weight") + scale_name] = (weight / scale).to(dtype), scale
            meant[name] = stored[name].float() * scale
    return stored, meant


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def write(path, tensors, prefix="", metadata=None):
    path.unlink(missing_ok=True)  # a model that was loaded from it may still have it mapped
    save_file({prefix + name: tensor.clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def filled(model, originals):
    names = Names(model)
    model.load_state_dict({k: v for key, x in originals.items() for k, v in names.find(key).split(x).items()})
    return model

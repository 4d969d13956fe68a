"""Weights as other projects store them."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from tests import tiny
from tests.tiny.parts import seeded
from vsa_pipelines.model.weights.contents import read_contents
from vsa_pipelines.model.weights.names import Names
from vsa_pipelines.model.weights.reading import load_transformer

E4M3 = torch.float8_e4m3fn
TABLE_WIDTH = 4  # of a pruned tiny H3: half of the full one's time embedding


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


def loaded(model, file, dtype=torch.float32, widen=False):
    """`file` as a transformer with `model`'s config, with no pipeline around it."""
    model.save_config(file.parent / "transformer")
    source = SimpleNamespace(name="tiny", folder=file.parent, skeletons={"transformer": model}, recipe=None)
    contents = read_contents([file], model, file.name)
    return load_transformer(source, "transformer", contents, dtype, folder=None, widen=widen)


class BothSigns(nn.Module):
    """Gives [e, -e]. Since silu(e) - silu(-e) = e, a stock layer with the weight [W, -W] then computes W e."""

    def __init__(self, table):
        super().__init__()
        self.table = nn.Parameter(table)

    def forward(self, t):
        columns = self.table.detach().T.numpy()
        e = torch.tensor(np.array([np.interp(t, np.linspace(0, 1, 1025), x) for x in columns])).T.float()
        return torch.cat([e, -e], dim=1)


def pruned_weights(**config):
    weights = original(tiny.tiny_h3_transformer(**config))
    weights = {key: x for key, x in weights.items() if "time_embedder" not in key}
    weights |= {
        key: x[:, :TABLE_WIDTH].clone() for key, x in weights.items() if "adaln_proj.linear.weight" in key
    }
    with seeded(0):
        return weights | {"adaln_t_table": torch.randn(1025, TABLE_WIDTH)}


def pruned_oracle(weights, **config):
    """Stock diffusers, with weights that undo its SiLU."""
    model, weights = tiny.tiny_h3_transformer(**config), dict(weights)
    table = weights.pop("adaln_t_table")
    weights |= {key: torch.cat([x, -x], 1) for key, x in weights.items() if "adaln_proj.linear.weight" in key}
    filled(model, original(model) | weights)
    model.time_proj, model.time_embedder = nn.Identity(), BothSigns(table)
    return model

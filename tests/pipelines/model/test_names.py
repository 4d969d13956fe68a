"""The table of original names, against diffusers' own converters of single files."""

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from tests import tiny
from vsa_pipelines.model.weights.names import Names

CONFIGS = {
    "wan_i2v": {},
    "wan_vace": {},
    "hunyuan": {"num_single_layers": 0},  # diffusers splits a single block at the real model's width
    "ltx": {},
    "ltx2": {},
    "h3": {},
    "cosmos": {},
}


class NeverEmptied(dict):
    """diffusers tells Cosmos 1 from 2 by a key that it has taken out already."""

    pop = dict.get


def weights_of(model):
    return {name: torch.rand(weight.shape) for name, weight in model.state_dict().items()}


def as_original(names, weights):
    return {x.name: x.join(weights) for x in names.originals if x.targets[0] in weights}


def assert_same(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)


@pytest.mark.parametrize("family", CONFIGS)
def test_diffusers_reads_the_names_that_we_write_and_so_do_we(family):
    model = getattr(tiny, f"tiny_{family}_transformer")(**CONFIGS[family])
    names, weights = Names(model), weights_of(model)
    original = as_original(names, weights)
    assert original.keys() != weights.keys()
    prefix = {"cosmos": "net.", "hunyuan": "", "h3": ""}.get(family, "model.diffusion_model.")
    file = {prefix + name: tensor for name, tensor in original.items()}
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    assert_same(convert((NeverEmptied if family == "cosmos" else dict)(file), config=model.config), weights)
    assert_same({name: x for key in file for name, x in names.find(key).split(file[key]).items()}, weights)
    assert all(names.find(key).shape == file[key].shape for key in file)


@pytest.mark.parametrize(
    ("family", "key", "targets"),
    [
        ("wan", "blocks.1.to_gate_compress.bias", ["blocks.1.attn1.to_gate_compress.bias"]),
        ("wan", "blocks.1.ffn.fc_in.bias", ["blocks.1.ffn.net.0.proj.bias"]),
        ("hunyuan15", "double_blocks.1.txt_attn_k.bias", ["transformer_blocks.1.attn.add_k_proj.bias"]),
        ("hunyuan15", "byt5_in.fc3.bias", ["context_embedder_2.linear_3.bias"]),
        ("hunyuan15", "model.model.time_in.in_layer.bias", ["time_embed.timestep_embedder.linear_1.bias"]),
        (
            "hunyuan15",
            "double_blocks.0.img_attn.norm.key_norm.scale",
            ["transformer_blocks.0.attn.norm_k.weight"],
        ),
        (
            "hunyuan",
            "single_blocks.0.linear1.bias",
            [
                f"single_transformer_blocks.0.{x}.bias"
                for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
            ],
        ),
        ("cogvideox", "transformer.proj_out.bias", ["proj_out.bias"]),
    ],
)
def test_names_that_diffusers_has_no_converter_for(family, key, targets):
    assert Names(getattr(tiny, f"tiny_{family}_transformer")()).find(key).targets == targets

"""Pruned H3, against stock diffusers with weights that undo its SiLU."""

import shutil

import pytest
import torch

from tests import tiny
from tests.models import cases
from tests.models.intercepted_cases import h3_inputs
from tests.pipelines.model.stored import (
    in_fp8,
    loaded,
    original,
    pruned_oracle,
    pruned_weights,
    write,
)
from tests.tiny.parts import seeded
from vsa_backend import apply_vsa
from vsa_pipelines import load_pipeline
from vsa_pipelines.console import UserError

pytestmark = pytest.mark.filterwarnings(
    "ignore:This video has fewer", "ignore:The transformer is running outside"
)

ADALN = "blocks.0.adaln_proj.linear"


@pytest.fixture(scope="module")
def inputs():
    with seeded(2):
        inputs = h3_inputs(None, (1, 2, 2), 1)
    timestep = torch.tensor([0, 0.1234, 0.5, 0.9996, 1])
    return inputs | {"timestep": timestep, "timestep_indices": torch.arange(len(inputs["token_tags"])) % 5}


@pytest.fixture(scope="module")
def h3(tmp_path_factory):
    tiny.tiny_h3_pipeline().save_pretrained(str(folder := tmp_path_factory.mktemp("h3")))
    return folder


@torch.no_grad()
def assert_same_output(got, want, inputs, tolerance=1e-5):
    outputs = [cases.outputs(model, inputs).float() for model in (got, want)]
    torch.testing.assert_close(*outputs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_it_gives_the_definitions_output_and_so_does_what_it_saves(tmp_path, inputs, is_fp8):
    stored, meant = in_fp8(pruned_weights()) if is_fp8 else (pruned_weights(),) * 2
    full = tiny.tiny_h3_transformer()
    got = loaded(full, write(tmp_path / "f.safetensors", stored, "model.diffusion_model."))
    assert_same_output(got, pruned_oracle(meant), inputs)
    got.save_pretrained(tmp_path / "saved")
    again = loaded(full, tmp_path / "saved/diffusion_pytorch_model.safetensors")
    assert_same_output(again, got, inputs, tolerance=0)
    with pytest.raises(ValueError, match=r"fp8|shape"):
        type(full).from_pretrained(tmp_path / "saved")


def test_a_pruned_folder_loads(h3, tmp_path, inputs):
    folder = shutil.copytree(h3, tmp_path / "model")
    file = write(tmp_path / "f.safetensors", pruned_weights())
    loaded(tiny.tiny_h3_transformer(), file).save_pretrained(folder / "transformer")
    got = load_pipeline(folder, sparsity=0, device="cpu").transformer
    assert_same_output(got, pruned_oracle(pruned_weights()), inputs)


def test_in_bf16_its_table_and_adaln_layers_stay_in_fp32(tmp_path, inputs):
    weights = pruned_weights()
    got = loaded(tiny.tiny_h3_transformer(), write(tmp_path / "f.safetensors", weights), torch.bfloat16)
    assert torch.equal(got.time_embedder.table, weights["adaln_t_table"])
    assert torch.equal(got.transformer_blocks[0].adaln_proj.linear.weight, weights[f"{ADALN}.weight"])
    assert got.dtype == torch.bfloat16
    assert_same_output(got, pruned_oracle(weights), inputs, tolerance=0.03)


def test_its_pipeline_takes_a_lora_and_makes_the_definitions_video(h3, tmp_path):
    weights, lora = pruned_weights(), {}
    file = write(tmp_path / "f.safetensors", weights)
    for layer in ADALN, "blocks.1.attn.qkv_proj":
        rows, columns = weights[f"{layer}.weight"].shape
        up, down = torch.randn(rows, 2) / 5, torch.randn(2, columns) / 5
        lora |= {f"{layer}.lora_B.weight": up, f"{layer}.lora_A.weight": down}
        weights[f"{layer}.weight"] += up @ down
    got = load_pipeline(h3, transformer=file, lora=write(tmp_path / "lora.safetensors", lora), device="cpu")
    size = {"height": 32, "width": 32, "num_frames": 124, "num_inference_steps": 3, "output": "latents"}
    latents = got(prompt="a cat", generator=torch.Generator().manual_seed(0), **size)
    got.update_components(transformer=pruned_oracle(weights))
    apply_vsa(got)
    torch.testing.assert_close(
        latents, got(prompt="a cat", generator=torch.Generator().manual_seed(0), **size), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("layer", [ADALN, "final_layer.adaln_proj.linear", "time_embedder.proj_out"])
def test_a_lora_on_what_was_pruned_is_refused_before_any_weights_load(h3, tmp_path, monkeypatch, layer):
    rows, columns = original(tiny.tiny_h3_transformer())[f"{layer}.weight"].shape
    lora = {f"{layer}.lora_B.weight": torch.ones(rows, 2), f"{layer}.lora_A.weight": torch.ones(2, columns)}
    file, lora = write(tmp_path / "f.safetensors", pruned_weights()), write(tmp_path / "l.safetensors", lora)
    monkeypatch.delattr("vsa_pipelines.model.load.load")
    with pytest.raises(UserError, match="these weights are pruned"):
        load_pipeline(h3, transformer=file, lora=lora, device="cpu")

"""ComfyUI's INT8 and NVFP4 files, against the formats' definitions. Most of these need comfy-kitchen."""

import json
import shutil
from functools import partial, reduce
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch
from diffusers import WanTransformer3DModel

from tests import tiny
from tests.models import cases
from tests.models.intercepted_cases import h3_inputs
from tests.pipelines.helpers import save
from tests.pipelines.model.stored import (
    E4M3,
    as_bytes,
    filled,
    loaded,
    original,
    pruned_oracle,
    pruned_weights,
    write,
)
from tests.pipelines.speedups.helpers import latents, offload_on_the_cpu
from vsa_backend import apply_vsa, save_vsa
from vsa_pipelines import apply_preset, load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.console import UserError

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")
needs_extra = pytest.mark.skipif(not find_spec("comfy_kitchen"), reason="needs comfy-kitchen")

Q = "blocks.0.self_attn.q"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def int8(weight, rotated=False, per_row=True):
    """W = (q * scale) blockdiag(H). Groups are of 256 columns by default, and of 16 for the narrow layers here."""
    rotation, note = torch.eye(weight.shape[1]), {"format": "int8_tensorwise"}
    if rotated:
        power = 4 if weight.shape[1] % 256 == 0 else 2
        h = reduce(torch.kron, [1 - 2 * torch.eye(4).flip(0)] * power) / 2**power
        rotation = torch.block_diag(*[h] * (weight.shape[1] // len(h)))
        note |= {"convrot": True} if power == 4 else {"params": {"convrot": True, "convrot_groupsize": 16}}
    weight = weight @ rotation.T
    scale = (weight.abs().amax(1, keepdim=True) if per_row else weight.abs().max()) / 127
    q = (weight / scale).round()
    return {"weight": q.to(torch.int8), "weight_scale": scale}, note, (q * scale) @ rotation


def nvfp4(weight):
    """Two E2M1 values in a byte, the first in the high half. Each 16 share an E4M3 scale, and all an fp32 one.

    The scales lie in tiles of 128 by 4, as in cuBLAS's "1D block scaling factors layout".
    """
    blocks, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / (6 * overall)).to(E4M3).float()
    step = (scales * overall)[..., None]
    codes = ((blocks / step)[..., None] - E2M1).abs().argmin(-1)
    row, column = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
    across = -(-scales.shape[1] // 4)
    tiled = torch.zeros(-(-len(weight) // 128) * 128, 4 * across)
    tile = row // 128 * across + column // 4
    tiled.view(-1)[512 * tile + 16 * (row % 32) + 4 * (row % 128 // 32) + column % 4] = scales
    packed = (16 * codes.flatten(1)[:, ::2] + codes.flatten(1)[:, 1::2]).to(torch.uint8)
    tensors = {"weight": packed, "weight_scale": tiled.to(E4M3), "weight_scale_2": overall}
    return tensors | {"input_scale": torch.tensor(0.01)}, {"format": "nvfp4"}, (E2M1[codes] * step).flatten(1)


FORMS = {
    "int8": int8,
    "one scale": lambda weight: int8(weight, per_row=False),
    "rotated": lambda weight: int8(weight, rotated=True),
    "nvfp4": nvfp4,
}


def quantised(weights, form, **options):
    """(stored, what they mean). With `full_precision_matrix_mult`, INT8 layers do not round their input."""
    stored, meant = dict(weights), dict(weights)
    for key, weight in weights.items():
        if weight.ndim == 2 and key.endswith(".weight") and not any(size % 16 for size in weight.shape):
            tensors, note, meant[key] = FORMS[form](weight)
            tensors["comfy_quant"] = as_bytes(note | options)
            stored |= {key.removesuffix("weight") + kind: tensor for kind, tensor in tensors.items()}
    return stored, meant


def exact_file(path, model, form):
    """Also gives `model` what the file means."""
    stored, meant = quantised(original(model), form, full_precision_matrix_mult=True)
    filled(model, meant)
    return write(path, stored)


@needs_extra
def test_fine_tuning_refuses_such_a_file_before_it_caches(wan, vsa, tmp_path):
    file = exact_file(tmp_path / "int8.safetensors", tiny.tiny_wan_transformer(), "int8")
    (tmp_path / "list.txt").write_text("ant")
    options = ["--model", wan, "--transformer", file, "--prompt-file=list.txt", "--sampling-steps=4", "-oout"]
    assert "pass no gradient" in vsa("finetune", *options, status=1).err and not (tmp_path / "out").exists()


def error(got, want):
    return float((got.detach().float() - want.detach()).norm() / want.detach().norm())


@needs_extra
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", ["wan", "hunyuan"])  # Hunyuan's have fused layers, and swapped halves
def test_a_file_gives_the_definitions_weights_and_output(tmp_path, case, form):
    model, inputs = cases.make(case, grid=(1, 2, 2), **{"ffn_dim": 256} if case == "wan" else {})
    file = exact_file(tmp_path / "f.safetensors", model, form)
    torch.testing.assert_close(loaded(model, file, widen=True).state_dict(), model.state_dict())
    got = loaded(model, file)
    assert error(cases.run(got, inputs), cases.run(model, inputs)) < 1e-5
    keys = [x for name, x in got.named_parameters() if name.endswith("to_k.weight") and "refiner" not in name]
    assert {x.nbytes for x in keys} == {32 * 32 // (2 if form == "nvfp4" else 1)}


@needs_extra
@pytest.mark.parametrize("form", FORMS)
def test_products_in_bf16_round_no_more_than_their_input(tmp_path, form):
    """The notes are in the file's metadata. A cast and back must leave the scales as they are."""
    model = tiny.tiny_wan_transformer(ffn_dim=256)
    stored, meant = quantised(original(model), form)
    notes = {key: stored.pop(key) for key in list(stored) if key.endswith(".comfy_quant")}
    layers = {key.rpartition(".")[0]: json.loads(bytes(x.tolist())) for key, x in notes.items()}
    notes = {"_quantization_metadata": json.dumps({"layers": layers})}
    got = loaded(
        model, write(tmp_path / "f.safetensors", stored, "model.diffusion_model.", notes), torch.bfloat16
    )
    layer, x = got.blocks[0].ffn.net[2], torch.randn(2, 20, 256).bfloat16()
    want, before = filled(model, meant).blocks[0].ffn.net[2](x.float()), layer(x)
    assert before.dtype == torch.bfloat16 and error(before, want) < 0.015
    assert layer.float().compute_dtype == torch.float32
    assert torch.equal(layer.bfloat16()(x), before)


@needs_extra
@pytest.mark.parametrize(("form", "offload"), [("rotated", "group"), ("nvfp4", "model"), ("int8", "none")])
def test_they_take_a_lora_the_fused_block_and_offloading(wan, tmp_path, form, offload):
    model = tiny.tiny_wan_transformer()
    file, merged = exact_file(tmp_path / "f.safetensors", model, form), original(model)
    up, down, bias = torch.randn(32, 4) / 5, torch.randn(4, 32) / 5, torch.randn(32) / 5
    lora = {f"{Q}.lora_up.weight": up, f"{Q}.lora_down.weight": down, "blocks.1.ffn.0.diff_b": bias}
    merged[f"{Q}.weight"] += up @ down
    merged["blocks.1.ffn.0.bias"] += bias
    lora = write(tmp_path / "lora.safetensors", lora)
    got = load_pipeline(wan, transformer=file, lora=lora, fuse=True, device="cpu")
    offload_on_the_cpu(got, offload)
    want = load_pipeline(wan, transformer=write(tmp_path / "merged.safetensors", merged), device="cpu")
    assert error(latents(got, 2), latents(want, 2)) < 1e-5
    for method in "fuse_lora", "fuse_qkv_projections", "save_pretrained":
        with pytest.raises(RuntimeError, match=f"{method} does not work on INT8 or NVFP4"):
            getattr(got.transformer, method)(tmp_path / "saved")


@needs_extra
def test_int8_takes_an_adapter_with_gates_and_a_lokr(wan, tmp_path):
    model = tiny.tiny_wan_transformer()
    file, merged = exact_file(tmp_path / "f.safetensors", model, "rotated"), original(model)
    lokr = {"lokr_w1": torch.randn(4, 4) / 5, "lokr_w2": torch.randn(8, 8) / 5}
    merged["blocks.0.ffn.0.weight"] += torch.kron(*lokr.values())
    apply_vsa(model, mode="vsa", sparsity=0.5)
    cases.train_gates(model)
    cases.add_trained_lora(model)
    save_vsa(model, tmp_path / "adapter")
    load = partial(load_pipeline, wan, adapter=tmp_path / "adapter", device="cpu")
    got = load(transformer=file, lora=write(tmp_path / "lokr.safetensors", lokr, "blocks.0.ffn.0."))
    want = load(transformer=write(tmp_path / "merged.safetensors", merged))
    assert error(latents(got, 2), latents(want, 2)) < 1e-5


@needs_extra
@pytest.mark.parametrize("form", ["rotated", "nvfp4"])
def test_pruned_h3_may_be_quantised(tmp_path, form):
    stored, meant = quantised(pruned_weights(hidden_size=32), form, full_precision_matrix_mult=True)
    got = loaded(tiny.tiny_h3_transformer(hidden_size=32), write(tmp_path / "f.safetensors", stored))
    want, inputs = pruned_oracle(meant, hidden_size=32), h3_inputs(None, (1, 2, 2), 1)
    assert got.transformer_blocks[0].ff.net[0].proj.weight.itemsize == 1
    assert error(cases.outputs(got, inputs), cases.outputs(want, inputs)) < 1e-5


@needs_extra
def test_their_blocks_compile_with_sparse_attention(tmp_path):
    model, inputs = cases.make(num_layers=1)
    got = loaded(model, exact_file(tmp_path / "f.safetensors", model, "rotated"))
    for transformer in got, model:
        apply_vsa(transformer, sparsity=0.5, dense_layers=0)
    got.blocks[0].compile(backend="eager")
    with torch.no_grad():
        assert error(cases.run(got, inputs), cases.run(model, inputs)) < 1e-5


@needs_extra
def test_fp8_is_refused_as_an_option_and_left_out_of_a_preset(wan, weightless, tmp_path):
    file = exact_file(tmp_path / "f.safetensors", tiny.tiny_wan_transformer(), "int8")
    reason = "INT8 and NVFP4 weights are quantised already"
    with pytest.raises(UserError, match=reason):
        load_pipeline(weightless, transformer=file, quantize="fp8", device="cpu")
    (tmp_path / "preset.json").write_text(json.dumps({"format_version": 1, "quantize": "fp8"}))
    pipe = load_pipeline(wan, transformer=file, device="cpu")
    with pytest.warns(UserWarning, match=reason):
        assert apply_preset(pipe, tmp_path / "preset.json").left_out == {"quantize": reason}


@needs_extra
@pytest.mark.parametrize(
    ("form", "lora", "message"),
    [
        ("int8", {"set_weight": torch.ones(32, 32)}, "unquantised"),
        ("nvfp4", {"lokr_w1": torch.ones(4, 4), "lokr_w2": torch.ones(8, 8)}, "LoKr on a packed weight"),
    ],
)
def test_a_lora_that_needs_the_wide_weight_is_refused(wan, tmp_path, form, lora, message):
    file = exact_file(tmp_path / "f.safetensors", tiny.tiny_wan_transformer(), form)
    with pytest.raises(UserError, match=message):
        load_pipeline(
            wan, transformer=file, lora=write(tmp_path / "l.safetensors", lora, f"{Q}."), device="cpu"
        )


@needs_extra
def test_a_folder_is_described_and_is_widened_to_export(wan, tmp_path, capsys):
    folder, model = shutil.copytree(wan, tmp_path / "model"), tiny.tiny_wan_transformer()
    exact_file(folder / "transformer/diffusion_pytorch_model.safetensors", model, "rotated")
    assert main(["info", "--model", str(folder)]) == 0
    assert "weights in INT8, which stay so" in capsys.readouterr().out
    apply_vsa(model)
    cases.add_trained_lora(model)
    save_vsa(model, tmp_path / "adapter")
    options = ["--model", folder, "--adapter", tmp_path / "adapter", "-o", tmp_path / "merged"]
    assert main(["export", *map(str, options)]) == 0
    model.fuse_lora()
    model.unload_lora()
    merged = WanTransformer3DModel.from_pretrained(tmp_path / "merged/transformer")
    torch.testing.assert_close(merged.state_dict(), model.state_dict())


@needs_extra
def test_rotated_gates_are_read_from_a_file_and_refused_in_a_folder(tmp_path):
    pipe = tiny.tiny_wan_pipeline()
    folder = save(pipe, tmp_path / "model")
    apply_vsa(pipe, mode="vsa")
    cases.train_gates(pipe)
    file = exact_file(folder / "transformer/diffusion_pytorch_model.safetensors", pipe.transformer, "rotated")
    with pytest.raises(UserError, match=r"to_gate_compress\.weight in INT8\. Give its file to --transformer"):
        load_pipeline(folder, device="cpu")
    got = load_pipeline(folder, transformer=file, device="cpu").transformer
    torch.testing.assert_close(*(x.blocks[0].attn1.to_gate_compress.weight for x in (got, pipe.transformer)))


@needs_extra
@pytest.mark.parametrize(
    ("form", "kind", "tensor", "message"),
    [
        ("int8", "weight_scale", None, f"lacks {Q}.weight_scale"),
        ("int8", "weight_scale", torch.ones(32, 2), f"{Q}.weight_scale must be"),
        ("int8", "weight", torch.ones(32, 32), f"marks {Q}.weight as INT8, and it is F32"),
        ("int8", "comfy_quant", as_bytes({"format": "int8_tensorwise", "convrot": True}), "group-aligned"),
        ("int8", "pre_quant_scale", torch.ones(32), f"no place for {Q}.pre_quant_scale"),
        ("nvfp4", "weight_scale", torch.ones(32, 2).to(E4M3), r"needs F8_E4M3 \[128, 4\]"),
        ("nvfp4", "comfy_quant", None, f"NVFP4 .{Q}.weight_scale_2"),
    ],
)
def test_a_damaged_file_is_refused_before_any_weights_load(weightless, tmp_path, form, kind, tensor, message):
    stored = quantised(original(tiny.tiny_wan_transformer()), form)[0] | {f"{Q}.{kind}": tensor}
    file = write(tmp_path / "f.safetensors", {key: x for key, x in stored.items() if x is not None})
    with pytest.raises(UserError, match=message):
        load_pipeline(weightless, transformer=file)


@pytest.mark.parametrize(
    ("installed", "wanted"),
    [
        ({"diffusers": "0.44.0"}, "comfy-kitchen>=0.2.41"),
        ({"diffusers": "0.43.0", "comfy-kitchen": "1"}, "diffusers>=0.44"),
    ],
)
def test_without_the_extra_the_error_says_what_to_install(
    weightless, tmp_path, monkeypatch, installed, wanted
):
    version = metadata.version
    versions = {"comfy-kitchen": None} | installed

    def pretended(name):
        if versions.get(name, "") is None:
            raise metadata.PackageNotFoundError(name)
        return versions.get(name) or version(name)

    monkeypatch.setattr(metadata, "version", pretended)
    file = exact_file(tmp_path / "f.safetensors", tiny.tiny_wan_transformer(), "int8")
    with pytest.raises(UserError, match=f'INT8, which needs: pip install "{wanted}"$'):
        load_pipeline(weightless, transformer=file)

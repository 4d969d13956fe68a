"""Transformers from single files and FP8 folders: the dequantised weights' result, or a refusal."""

import json
import shutil
import warnings
from types import SimpleNamespace

import gguf
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests import tiny
from tests.models import cases
from tests.pipelines.helpers import edit_json, save
from tests.pipelines.model.stored import E4M3, as_bytes, filled, in_fp8, loaded, original, write
from tests.pipelines.speedups.helpers import offload_on_the_cpu
from tests.tiny.h3 import make_fasth3
from vsa_backend import apply_vsa, load_vsa, save_vsa
from vsa_backend.models import gate_parameters, settings_of
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.console import UserError
from vsa_pipelines.model import load
from vsa_pipelines.model.families import open_model
from vsa_pipelines.model.weights.finding import find_file
from vsa_pipelines.speedups.quantize import Fp8Linear, Fp8ProductLinear, multiply_in_fp8

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
Q = "blocks.0.self_attn.q"
# As in FastH3's FP8 release.
FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "weight_scheme": "per_channel"}


def assert_same_output(got, want, inputs):
    torch.testing.assert_close(cases.run(got, inputs), cases.run(want, inputs), atol=1e-5, rtol=1e-5)


def assert_same_video(got, want):
    latents = [cases.generate(pipe, 2, guidance_scale=1) for pipe in (got, want)]
    torch.testing.assert_close(*latents, atol=1e-5, rtol=1e-5)


def is_in_fp8(transformer):
    return transformer.blocks[0].attn1.to_k.weight.dtype == E4M3


def fp8_folder(model, folder):
    """Returns what its weights mean."""
    shutil.copytree(model, folder)
    stored, meant = in_fp8(load_file(model / WEIGHTS), "weight_scale", rows=True)
    write(folder / WEIGHTS, stored)
    edit_json(folder / "transformer/config.json", quantization_config=FP8_CONFIG)
    return meant


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    """A Wan file as Comfy-Org's are."""
    stored, meant = in_fp8(original(tiny.tiny_wan_transformer(seed=7)))
    stored["scaled_fp8"] = torch.zeros(0, dtype=E4M3)
    file = write(tmp_path_factory.mktemp("scaled") / "wan_fp8_scaled.safetensors", stored)
    return SimpleNamespace(
        file=file, stored=stored, dequantised=lambda: filled(tiny.tiny_wan_transformer(), meant)
    )


@pytest.mark.parametrize(
    "layout", ["plain", "e5m2", "scale_weight", "rows", "comfy_quant", "metadata", "bytes"]
)
def test_each_fp8_layout_gives_the_dequantised_weights_output_and_stays_in_fp8(tmp_path, layout):
    model, inputs = cases.make()
    scale = {"plain": None, "e5m2": "scale_weight", "scale_weight": "scale_weight"}.get(
        layout, "weight_scale"
    )
    dtype = torch.float8_e5m2 if layout == "e5m2" else E4M3
    stored, meant = in_fp8(original(model), scale, layout == "rows", dtype)
    layers = {
        key.removesuffix(".weight_scale"): {"format": "float8_e4m3fn"} for key in stored if "t_scale" in key
    }
    if layout == "scale_weight":
        stored |= {"scaled_fp8": torch.zeros(2, dtype=E4M3), f"{Q}.scale_input": torch.tensor(3.0)}
    if layout in ("comfy_quant", "bytes"):
        stored |= {f"{layer}.comfy_quant": as_bytes(stated) for layer, stated in layers.items()}
    if layout == "bytes":
        stored |= {key: x.view(torch.uint8) for key, x in stored.items() if x.dtype == E4M3}
    metadata = {"_quantization_metadata": json.dumps({"layers": layers})} if layout == "metadata" else None
    got = loaded(model, write(tmp_path / "f.safetensors", stored, "model.diffusion_model.", metadata))
    assert_same_output(got, filled(model, meant), inputs)
    assert {x.weight.dtype for x in got.blocks.modules() if isinstance(x, torch.nn.Linear)} == {dtype}


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("case", [*cases.FAMILIES, "wan-i2v", "wan-vace"])
def test_every_family_loads_from_fp8_as_from_a_folder_of_the_dequantised_weights(tmp_path, case, rows):
    """In bfloat16, which shows the modules that stay in float32. Fused weights share their scales out."""
    model, inputs = cases.make(case)
    stored, meant = in_fp8(original(model), rows=rows)
    got = loaded(model, write(tmp_path / "f.safetensors", stored), torch.bfloat16)
    filled(model, meant).save_pretrained(tmp_path / "folder")
    want = type(model).from_pretrained(tmp_path / "folder", dtype=torch.bfloat16)
    assert any(isinstance(module, Fp8Linear) for module in got.modules())
    assert got.dtype == torch.bfloat16
    assert all(x.dtype in (E4M3, want.get_parameter(name).dtype) for name, x in got.named_parameters())
    inputs = cases.moved(inputs, "cpu", torch.bfloat16)
    for transformer in got, want:
        apply_vsa(transformer, sparsity=0.5)
    assert torch.equal(cases.run(got, inputs), cases.run(want, inputs))


def test_a_plain_file_keeps_the_float32_modules_unrounded(tmp_path):
    model = tiny.tiny_wan_transformer()
    got = loaded(model, write(tmp_path / "f.safetensors", original(model)), torch.bfloat16)
    for name in "scale_shift_table", "condition_embedder.time_embedder.linear_1.weight":
        assert torch.equal(got.get_parameter(name), model.get_parameter(name))
    assert got.proj_out.weight.dtype == torch.bfloat16


@settings(max_examples=60)
@given(data=st.data(), change=st.sampled_from(["drop", "add", "rename"]))
def test_a_file_with_one_tensor_changed_is_right_or_refused(scaled, data, change):
    stored = dict(scaled.stored)
    key, other = (data.draw(st.sampled_from(sorted(stored))) for _ in range(2))
    ends = ["weight", "bias", "weight_scale", "scale_weight", "scale_input", "comfy_quant", "alpha", "diff"]
    names = [f"{other.rpartition('.')[0]}.{end}" for end in ends]
    names += [f"diffusion_model.{key}", f"diffusion_model.{other}", key.replace("self_attn", "attn1")]
    new = data.draw(
        st.sampled_from([x for x in (*names, key.replace(".1.", ".2."), "extra") if x not in stored])
    )
    tensor = stored[key] if change == "add" else stored.pop(key)
    if change != "drop":
        stored[new] = tensor
    want = scaled.dequantised()
    try:
        got = loaded(want, write(scaled.file.with_name("changed.safetensors"), stored))
    except UserError as error:
        assert "changed.safetensors" in str(error)
    else:
        assert_same_output(got, want, cases.inputs_for("wan", want, (1, 2, 2)))


def wan_file(**config):
    return original(tiny.tiny_wan_transformer(**config))


BYTES = torch.zeros(32, 16, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (
            lambda _: wan_file(num_layers=6),
            r"no place for blocks\.2\..*6 layers in blocks, and the model has 2",
        ),
        (lambda _: wan_file(num_layers=1), r"lacks blocks\.1\..*1 layers in blocks, and the model has 2"),
        (lambda _: wan_file(ffn_dim=8), r"ffn\.0\.bias is \[8\], and the model's is \[32\]"),
        (
            lambda _: original(tiny.tiny_wan_vace_transformer()),
            r"no place for vace_blocks.*It is a VACE model",
        ),
        (lambda _: original(tiny.tiny_wan_i2v_transformer()), "It is an image-to-video model"),
        (lambda _: original(tiny.tiny_ltx_transformer()), "does not seem to be a WanTransformer3DModel"),
        (lambda _: {f"{Q}.lora_down.weight": torch.ones(4, 32)}, "lacks .*a LoRA, which goes to --lora"),
        (lambda x: x | {f"{Q}.weight": BYTES, f"{Q}.weight_scale_2": torch.ones(())}, r"NVFP4 \(.*scale_2"),
        (lambda x: x | {f"{Q}.comfy_quant": as_bytes({"format": "mxfp8"})}, rf"MXFP8 \({Q}\)"),
        (lambda x: x | {f"{Q}.comfy_quant": BYTES[0]}, "comfy_quant does not state a format"),
        (lambda x: x | {f"{Q}.weight": torch.ones(32, 32, dtype=torch.int8)}, rf"INT8 \({Q}.weight\)"),
        (lambda x: x | {f"{Q}.scale_weight": torch.ones(2, 16)}, f"blocks .*{Q}.scale_weight"),
        (lambda x: x | {f"{Q}.pre_quant_scale": torch.ones(32)}, f"no place for {Q}.pre_quant_scale"),
        (lambda x: x | {f"{Q}.weight": torch.ones(32, 32)}, "beside a weight in F32"),
        (lambda x: x | {f"{Q}.weight_scale": torch.ones(())}, f"both {Q}.scale_weight and {Q}.weight_scale"),
        (lambda x: {key: x[key] for key in x if key != f"{Q}.scale_weight"}, f"the scale of {Q}.weight"),
        (lambda x: x | {"blocks.0.to_gate_compress.bias": torch.ones(32)}, "lacks .*to_gate_compress.weight"),
    ],
)
def test_a_file_is_refused_by_name_before_any_weights_load(weightless, scaled, tmp_path, tensors, message):
    with pytest.raises(UserError, match=message):
        load_pipeline(weightless, transformer=write(tmp_path / "f.safetensors", tensors(scaled.stored)))


def test_a_file_of_a_whole_pipeline_says_which_parts_are_left(tmp_path):
    model, inputs = cases.make("ltx")
    file = write(tmp_path / "f.safetensors", original(model) | {"vae.conv.weight": torch.ones(1)})
    with pytest.warns(UserWarning, match="also holds vae"):
        assert_same_output(loaded(model, file), model, inputs)


TEXT = "text_encoders.umt5xxl.transformer.wi"


@pytest.mark.parametrize(
    "beside",
    [
        {"text_encoders.umt5xxl.transformer.scaled_fp8": torch.zeros(0, dtype=E4M3)},
        {f"{TEXT}.weight": BYTES, f"{TEXT}.comfy_quant": as_bytes({"format": "int8_tensorwise"})},
        {f"{TEXT}.weight": BYTES, f"{TEXT}.weight_scale_2": torch.ones(())},
        {"first_stage_model.conv.weight": torch.ones(1), "model_sampling.sigmas": torch.ones(9)},
        {"an_upscaler.conv.weight": torch.ones(1)},
    ],
)
def test_what_lies_beside_the_transformer_does_not_decide_whether_it_loads(tmp_path, beside):
    model, inputs = cases.make(grid=(1, 2, 2))
    stored, meant = in_fp8(original(model), None)
    tensors = {f"model.diffusion_model.{key}": x for key, x in stored.items()} | beside
    metadata = {"_quantization_metadata": json.dumps({"layers": {TEXT: {"format": "nvfp4"}}})}
    file = write(tmp_path / "f.safetensors", tensors, metadata=metadata if len(beside) == 2 else None)
    with pytest.warns(UserWarning, match=f"also holds {next(iter(beside)).partition('.')[0]}\\."):
        assert_same_output(loaded(model, file), filled(model, meant), inputs)


def write_gguf(path, model, reshape=lambda x: x, states_shapes=False, wide="F32"):
    """Returns what its weights mean."""
    writer, meant, kinds = gguf.GGUFWriter(path, "wan"), {}, gguf.GGMLQuantizationType
    for name, weight in original(model).items():
        stored = reshape(weight).contiguous()
        kind = kinds.Q8_0 if stored.ndim == 2 and stored.shape[1] % 32 == 0 else kinds[wide]
        packed = gguf.quants.quantize(stored.numpy(), kind)
        writer.add_tensor(name, packed, raw_dtype=kind)
        if states_shapes:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(weight.shape))
        meant[name] = torch.from_numpy(gguf.quants.dequantize(packed, kind)).reshape(weight.shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return meant


@pytest.mark.parametrize(
    ("reshape", "states_shapes"),
    [
        (lambda x: x.flatten(0, 1) if x.ndim == 5 else x.squeeze(0), False),
        (lambda x: x.flatten(0, 1) if x.ndim == 5 else x.squeeze(0), True),
        (lambda x: x.reshape(-1, 256) if x.numel() % 256 == 0 else x, True),
    ],
)
def test_a_gguf_file_may_hold_its_tensors_in_other_shapes(tmp_path, reshape, states_shapes):
    model, inputs = cases.make(grid=(1, 2, 2))
    meant = write_gguf(tmp_path / "f.gguf", model, reshape, states_shapes)
    got = loaded(model, tmp_path / "f.gguf")
    assert got.blocks[0].attn1.to_k.weight.dtype == torch.uint8
    torch.testing.assert_close(
        cases.run(got, inputs), cases.run(filled(model, meant), inputs), atol=3e-3, rtol=0
    )


def test_a_transposed_gguf_tensor_is_refused(tmp_path):
    model = tiny.tiny_wan_transformer(ffn_dim=64)
    write_gguf(tmp_path / "f.gguf", model, lambda x: x.T if x.shape == (64, 32) else x, False)
    with pytest.raises(UserError, match=r"is \[32, 64\], and the model's is \[64, 32\]"):
        loaded(model, tmp_path / "f.gguf")


@pytest.mark.parametrize(
    ("given", "name", "advice"),
    [
        ("high=", "x_low_noise.safetensors", "low="),
        ("", "WanHighNoise-Q8.gguf", "high="),
        ("low=", "Wan2_2-A14B-HIGH_fp8.safetensors", "high="),
        ("", "low_noise_model/adapter.safetensors", "low="),
        ("low=", "x_low_noise.safetensors", None),
        ("", "low_poly_slow_noise.safetensors", None),
        ("", "high_noise_and_low_noise.safetensors", None),
    ],
)
def test_a_file_that_is_named_for_another_expert_is_a_warning(tmp_path, given, name, advice):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.touch()
    source = SimpleNamespace(transformer_parts=("transformer", "transformer_2"))
    with warnings.catch_warnings(record=True, action="always") as said:
        found = find_file(f"{given}{file}:0.5", source, (file.suffix,))
    assert [f"as {advice}" in str(warning.message) for warning in said] == [True] * bool(advice)
    experts = f"{given[:-1]}-noise expert" if given else "high-noise and low-noise experts"
    assert str(found) == f"{file} in the {experts} at scale 0.5"


@pytest.mark.parametrize("place", ["blocks.{}", "blocks.{}.self_attn"])
def test_a_single_files_gates_and_indexers_are_used(wan, tmp_path, place):
    want = WanPipeline.from_pretrained(wan)
    apply_vsa(want, mode="vsa")
    cases.train_gates(want)
    stored, meant = in_fp8(original(want.transformer))
    filled(want.transformer, meant)
    for layer in range(2):
        gate = f"blocks.{layer}.self_attn.to_gate_compress"
        stored = {key.replace(gate, f"{place.format(layer)}.to_gate_compress"): stored[key] for key in stored}
    cases.train_indexers(want.transformer)
    stored |= {name: x.detach() for name, x in cases.indexer_parameters(want.transformer).items()}
    got = load_pipeline(wan, transformer=write(tmp_path / "f.safetensors", stored), device="cpu")
    assert settings_of(got).mode == "vsa"
    assert_same_video(got, want)


def test_a_gguf_file_in_capitals_with_gates_for_hunyuan_video_15(tmp_path):
    model, inputs = cases.make("hunyuan-1.5")
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    meant = write_gguf(tmp_path / "Q8.GGUF", model, wide="BF16")
    folder = save(tiny.tiny_hunyuan15_pipeline(), tmp_path / "model")
    got = load_pipeline(folder, transformer=tmp_path / "Q8.GGUF", device="cpu").transformer
    assert got.transformer_blocks[0].attn.to_k.weight.dtype == torch.uint8
    # diffusers multiplies Q8_0's blocks by their scales in float16.
    torch.testing.assert_close(
        cases.run(got, inputs), cases.run(filled(model, meant), inputs), atol=2e-3, rtol=0
    )


def test_a_scale_may_have_an_exponent(wan, scaled):
    assert find_file(f"{scaled.file}:1e-1", open_model(wan), (".safetensors",)).scale == 0.1


@pytest.mark.parametrize("offload", ["none", "model", "group"])
def test_fp8_takes_an_adapter_with_gates_and_a_lora_and_offloading(wan, scaled, tmp_path, offload):
    trained = tiny.tiny_wan_transformer()
    apply_vsa(trained, mode="vsa", sparsity=0.5)
    cases.train_gates(trained)
    cases.add_trained_lora(trained)
    save_vsa(trained, tmp_path)
    want = WanPipeline.from_pretrained(wan, transformer=scaled.dequantised())
    load_vsa(want, tmp_path)
    got = load_pipeline(wan, adapter=tmp_path, transformer=scaled.file, device="cpu")
    offload_on_the_cpu(got, offload)
    assert_same_video(got, want)
    assert is_in_fp8(got.transformer)


def test_fp8_takes_a_lora_with_whole_differences(wan, scaled, tmp_path):
    merged, lora = original(scaled.dequantised()), {}
    ends = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}
    for name, weight in merged.items():
        layer, _, kind = name.rpartition(".")
        difference = lora[f"{layer}.{ends[kind]}"] = torch.randn(weight.shape) / 20
        weight += 0.7 * difference
    up, down = torch.randn(32, 4) / 5, torch.randn(4, 32) / 5
    lora |= {f"{Q}.lora_up.weight": up, f"{Q}.lora_down.weight": down}
    merged[f"{Q}.weight"] += 0.7 * up @ down
    file = write(tmp_path / "lora.safetensors", lora, "diffusion_model.")
    got = load_pipeline(wan, transformer=scaled.file, lora=f"{file}:7e-1", sparsity=0, device="cpu")
    want = filled(tiny.tiny_wan_transformer(), merged)
    assert_same_output(got.transformer, want, cases.inputs_for("wan", want))
    assert is_in_fp8(got.transformer)
    for fuse in got.transformer.fuse_lora, got.transformer.fuse_qkv_projections:
        with pytest.raises(RuntimeError, match="would drop the scales"):
            fuse()


@pytest.mark.parametrize("cast", ["float32", "through float64", "bfloat16", "layerwise"])
def test_casting_leaves_fp8_weights_and_their_scales_as_they_are(scaled, cast):
    got = loaded(tiny.tiny_wan_transformer(), scaled.file)
    layer, x = got.blocks[0].attn1.to_q, torch.randn(3, 32)
    want, scale = layer(x), layer.weight_scale.clone()
    if cast == "layerwise":
        got.enable_layerwise_casting(torch.float8_e5m2, torch.float32)
    elif cast == "bfloat16":
        got.to(torch.bfloat16)
        x = x.bfloat16()
    else:
        (got if cast == "float32" else got.double()).to(torch.float32)
    torch.testing.assert_close(layer(x).float(), want, atol=0.03 if cast == "bfloat16" else 0, rtol=0)
    assert is_in_fp8(got) and torch.equal(layer.weight_scale, scale) and layer.compute_dtype == x.dtype


@pytest.mark.parametrize("origin", ["file", "quantize"])
def test_saved_fp8_weights_load_here_and_stock_diffusers_refuses_them(scaled, tmp_path, origin):
    model = tiny.tiny_wan_transformer()
    if origin == "file":
        model = loaded(model, scaled.file)
    else:
        multiply_in_fp8(model, torch.device("cpu"))
    model.save_pretrained(tmp_path / "transformer")
    with pytest.raises(ValueError, match="fp8"):
        WanTransformer3DModel.from_pretrained(tmp_path / "transformer")
    again = loaded(tiny.tiny_wan_transformer(), tmp_path / WEIGHTS)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("place", ["tensor", "metadata"])
def test_layers_marked_for_full_precision_do_not_multiply_in_fp8(scaled, tmp_path, place):
    layer, stated = "blocks.0.self_attn.v", {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    note = {f"{layer}.comfy_quant": as_bytes(stated)} if place == "tensor" else {}
    metadata = None if note else {"_quantization_metadata": json.dumps({"layers": {layer: stated}})}
    file = write(tmp_path / "f.safetensors", scaled.stored | note, metadata=metadata)
    got = loaded(tiny.tiny_wan_transformer(), file)
    with pytest.warns(UserWarning, match="1 linear layers .*full_precision_matrix_mult"):
        multiply_in_fp8(got, torch.device("cpu"))
    attn = got.blocks[0].attn1
    assert (type(attn.to_k), type(attn.to_v)) == (Fp8ProductLinear, Fp8Linear)
    attn(torch.randn(1, 3, 32))
    assert attn.to_k.rounding.kept is None


def test_fp8_blocks_compile_whole(scaled):
    want = scaled.dequantised()
    got = loaded(want, scaled.file)
    for transformer in got, want:
        apply_vsa(transformer, sparsity=0.5, dense_layers=0)
    got.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_same_output(got, want, cases.inputs_for("wan", want))


def test_a_device_without_fp8_gets_wide_weights_and_a_warning(wan, scaled, monkeypatch):
    monkeypatch.setattr(load, "holds_fp8", lambda device: False)
    with pytest.warns(UserWarning, match="no FP8 on cpu"):
        got = load_pipeline(wan, transformer=scaled.file, device="cpu").transformer
    assert torch.equal(got.blocks[0].attn1.to_k.weight, scaled.dequantised().blocks[0].attn1.to_k.weight)


def test_fasth3_in_fp8_runs_with_its_gates_and_recipe_from_a_folder_or_a_file(tmp_path, capsys):
    model, fp8 = tmp_path / "model", tmp_path / "fp8"
    tiny.tiny_h3_pipeline().save_pretrained(str(model))
    make_fasth3(model)
    write(model / WEIGHTS, fp8_folder(model, fp8))
    size = {"height": 32, "width": 32, "num_frames": 124, "output_type": "pt", "output": "videos"}
    results = []
    for folder, files in (model, []), (fp8, []), (model, [fp8 / WEIGHTS]):
        pipe = load_pipeline(folder, transformer=files, device="cpu")
        assert (settings_of(pipe).mode, settings_of(pipe).sparsity) == ("vsa", 0.8)
        results.append(pipe(prompt="a cat", generator=torch.Generator().manual_seed(0), **size))
    torch.testing.assert_close(results[1:], results[:1] * 2)
    assert main(["info", "--model", str(fp8)]) == 0
    assert "weights in F8_E4M3, which stay so" in capsys.readouterr().out


def test_the_library_scales_fp8_gates(tmp_path):
    model = tiny.tiny_wan_transformer()
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    stored, meant = in_fp8({name: gate.detach() for name, gate in gate_parameters(model).items()})
    apply_vsa(model, checkpoint=write(tmp_path / "f.safetensors", stored))
    torch.testing.assert_close(gate_parameters(model), meant)


def test_an_fp8_folder_runs_in_fp8_and_is_widened_to_export(wan, tmp_path):
    want = WanPipeline.from_pretrained(wan)
    want.transformer.load_state_dict(fp8_folder(wan, tmp_path / "fp8"))
    apply_vsa(want)
    got = load_pipeline(tmp_path / "fp8", device="cpu")
    assert is_in_fp8(got.transformer)
    assert_same_video(got, want)

    cases.add_trained_lora(want.transformer)
    save_vsa(want, tmp_path / "adapter")
    options = ["--model", tmp_path / "fp8", "--adapter", tmp_path / "adapter", "-o", tmp_path / "merged"]
    assert main(["export", *map(str, options)]) == 0
    merged = WanTransformer3DModel.from_pretrained(tmp_path / "merged/transformer")
    want.transformer.fuse_lora()
    want.transformer.unload_lora()
    torch.testing.assert_close(merged.state_dict(), want.transformer.state_dict())


def add_to(file, name):
    write(file, (load_file(file) if file.exists() else {}) | {name: torch.ones(1)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: add_to(x / WEIGHTS, "blocks.0.extra.weight"), "no place for blocks.0.extra.weight"),
        (lambda x: edit_json(x / "transformer/config.json", num_layers=3), "2 layers in blocks"),
        (lambda x: add_to(x / "transformer/nvfp4_weights.safetensors", "a::_nvfp4_weight"), "in NVFP4"),
        (
            lambda x: edit_json(x / "transformer/config.json", quantization_config={"quant_method": "awq"}),
            "in awq",
        ),
        (lambda x: add_to(x / "text_encoder/model.safetensors", "a.weight_scale"), "(a.weight_scale)"),
    ],
)
def test_a_folder_is_refused_by_name_and_info_agrees(vsa, wan, tmp_path, capsys, change, message):
    change(shutil.copytree(wan, tmp_path / "model"))
    refusal = vsa("generate", "a cat", "--model", "model", status=1).err.rpartition("error: ")[2]
    assert message in refusal
    assert main(["info", "--model", "model"]) == 0
    assert capsys.readouterr().out.endswith(f"not supported: {refusal}")

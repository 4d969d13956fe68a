"""`--lora` on each trainer's layout, against a model with the same changes merged into its weights.

A layout maps a name in the file to the diffusers layers that it stacks, and is written apart from the table.
"""

import copy
import json
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from accelerate import cpu_offload
from diffusers import GGUFQuantizationConfig
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.models import cases
from tests.pipelines.generation.test_recipes import write_gguf
from tests.pipelines.helpers import planned, save
from vsa_backend import apply_vsa, save_vsa
from vsa_backend.models import dense_baseline, settings_of
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.console import UserError
from vsa_pipelines.model.weights.loras import find_lora, load_loras
from vsa_pipelines.speedups.quantize import Fp8Linear

RANK = 4
PEFT, KOHYA = ("lora_A.weight", "lora_B.weight"), ("lora_down.weight", "lora_up.weight")
DIFFSYNTH = ("lora_A.default.weight", "lora_B.default.weight")


def qkv(pattern):
    return [pattern.format(letter) for letter in "qkv"]


WAN = {
    "blocks.1.self_attn.q": ["blocks.1.attn1.to_q"],
    "blocks.1.cross_attn.o": ["blocks.1.attn2.to_out.0"],
    "blocks.1.ffn.0": ["blocks.1.ffn.net.0.proj"],
    "time_projection.1": ["condition_embedder.time_proj"],
}
WAN_IN_FASTVIDEO = {
    "blocks.0.to_out": ["blocks.0.attn1.to_out.0"],
    "blocks.1.ffn.fc_out": ["blocks.1.ffn.net.2"],
}
WAN_DIFFERENCES = {
    "blocks.1.self_attn.q.diff_b": "blocks.1.attn1.to_q.bias",
    "blocks.1.self_attn.q.diff": "blocks.1.attn1.to_q.weight",
    "blocks.0.self_attn.v.diff_b": "blocks.0.attn1.to_v.bias",
    "blocks.0.self_attn.norm_k.diff": "blocks.0.attn1.norm_k.weight",
    "blocks.0.norm3.diff": "blocks.0.norm2.weight",
    "blocks.0.norm3.diff_b": "blocks.0.norm2.bias",
    "blocks.0.diff_m": "blocks.0.scale_shift_table",
    "blocks.1.modulation.diff": "blocks.1.scale_shift_table",
    "head.diff_m": "scale_shift_table",
    "head.head.diff": "proj_out.weight",
    "patch_embedding.diff": "patch_embedding.weight",
    "patch_embedding.diff_b": "patch_embedding.bias",
}
DOUBLE_BLOCK = {
    "double_blocks.0.img_attn_qkv": qkv("transformer_blocks.0.attn.to_{}"),
    "double_blocks.0.txt_attn_qkv": qkv("transformer_blocks.0.attn.add_{}_proj"),
    "double_blocks.0.img_mlp.fc1": ["transformer_blocks.0.ff.net.0.proj"],
    "double_blocks.0.txt_mod.linear": ["transformer_blocks.0.norm1_context.linear"],
    "final_layer.adaLN_modulation.1": ["norm_out.linear"],
}
SINGLE_BLOCK = {
    "single_blocks.0.linear1": [
        *qkv("single_transformer_blocks.0.attn.to_{}"),
        "single_transformer_blocks.0.proj_mlp",
    ],
    "final_layer.linear": ["proj_out"],  # a single block has a proj_out too
}
UNFUSED = {"double_blocks.1.img_attn_v": ["transformer_blocks.1.attn.to_v"]}
LTX = {"transformer_blocks.1.attn1.to_v": ["transformer_blocks.1.attn1.to_v"], "patchify_proj": ["proj_in"]}
COSMOS = {"blocks.block1.blocks.0.block.attn.to_v.0": ["transformer_blocks.1.attn1.to_v"]}
H3 = {
    "blocks.1.attn.qkv_proj": qkv("transformer_blocks.1.attn.to_{}"),
    "blocks.0.mlp.fc1": ["transformer_blocks.0.ff.net.0.proj"],
}


def as_in_diffusers(*layers):
    return {layer: [layer] for layer in layers}


def make_lora(model, layers, prefix="diffusion_model.", endings=PEFT, alpha=None, differences=None):
    """(the file's tensors, what they add to each weight)"""
    weights, tensors, added = model.state_dict(), {}, {}
    for name, targets in layers.items():
        stem = prefix + (name.replace(".", "_") if prefix.endswith("_") else name)
        shapes = [weights[f"{target}.weight"].shape for target in targets]
        down, up = torch.randn(RANK, shapes[0][1]) / 4, torch.randn(sum(x[0] for x in shapes), RANK) / 4
        tensors |= {f"{stem}.{endings[0]}": down, f"{stem}.{endings[1]}": up}
        if alpha:
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
        product = up @ down * (alpha or RANK) / RANK
        if name.endswith("adaLN_modulation.1") or name == "blocks.0.mlp.fc1":
            product = product.roll(len(product) // 2, 0)
        added |= {
            f"{x}.weight": rows
            for x, rows in zip(targets, product.split([x[0] for x in shapes]), strict=True)
        }
    for key, target in (differences or {}).items():
        tensors[prefix + key] = torch.randn(weights[target].shape) / 8
        added[target] = added.get(target, 0) + tensors[prefix + key]
    return tensors, added


def merged(model, added, scale=1.0):
    model = copy.deepcopy(model)
    for name, difference in added.items():
        model.get_parameter(name).data += scale * difference
    return model


def source_of(model):
    return SimpleNamespace(name="tiny", transformer_parts=("transformer",), skeletons={"transformer": model})


def loaded(model, *files, skeleton=None):
    pipe = SimpleNamespace(transformer=model if skeleton else copy.deepcopy(model))
    load_loras(pipe, [find_lora(str(file), source_of(skeleton or model)) for file in files])
    return pipe.transformer


def assert_same_output(got, want, inputs):
    torch.testing.assert_close(cases.run(got, inputs), cases.run(want, inputs), atol=2e-5, rtol=1e-4)


def assert_same_weights(got, want):
    """For the families that have no inputs here."""
    got.fuse_lora()
    got.unload_lora()
    torch.testing.assert_close(got.state_dict(), want.state_dict())


@pytest.fixture
def write(tmp_path):
    def write(tensors, name="lora.safetensors", **metadata):
        save_file(
            {key: tensor.contiguous() for key, tensor in tensors.items()}, tmp_path / name, metadata or None
        )
        return tmp_path / name

    return write


LAYOUTS = {
    "musubi, one block": ("wan", WAN, {"prefix": "lora_unet_", "endings": KOHYA, "alpha": 1}),
    "VideoX-Fun": ("wan", WAN, {"prefix": "lora_unet__", "endings": KOHYA, "alpha": 2.0}),
    "DiffSynth": ("wan", WAN, {"prefix": "", "endings": DIFFSYNTH}),
    "ai-toolkit": ("wan", WAN, {}),
    "ComfyUI with alpha": ("wan", WAN, {"alpha": 1.0}),
    "lightx2v": ("wan", WAN, {"endings": KOHYA, "alpha": 8.0, "differences": WAN_DIFFERENCES}),
    "FastVideo": ("wan", WAN_IN_FASTVIDEO, {"prefix": "", "endings": ("lora_A", "lora_B")}),
    "VACE": ("wan-vace", {"vace_blocks.0.after_proj": ["vace_blocks.0.proj_out"]}, {}),
    "Hunyuan, musubi": (
        "hunyuan",
        DOUBLE_BLOCK | SINGLE_BLOCK,
        {"prefix": "lora_unet_", "endings": KOHYA, "alpha": 1.0},
    ),
    "Hunyuan, Tencent": ("hunyuan", DOUBLE_BLOCK, {"prefix": "Hunyuan_video_I2V_lora_", "endings": KOHYA}),
    "LTX in a wrapper": ("ltx", LTX, {"prefix": "lora_unet_model_", "endings": KOHYA}),
    "Wan in two wrappers": ("wan", WAN, {"prefix": "lora_unet_model_diffusion_model_", "endings": KOHYA}),
    "compiled under DDP": ("wan", WAN, {"prefix": "module._orig_mod."}),
    "Hunyuan, diffusion-pipe": ("hunyuan", DOUBLE_BLOCK | SINGLE_BLOCK, {"prefix": "transformer."}),
    "Hunyuan 1.5, fused": ("hunyuan-1.5", DOUBLE_BLOCK, {"alpha": 1.0}),
    "Hunyuan 1.5, Tencent": ("hunyuan-1.5", UNFUSED, {"prefix": ""}),
    "LTX": ("ltx", LTX, {"alpha": 1.0}),
    "Cosmos": ("cosmos", COSMOS, {"alpha": 1.0}),
} | {
    f"diffusers with alpha, {family}": (
        family,
        as_in_diffusers("proj_out"),
        {"prefix": "transformer.", "alpha": 1.0},
    )
    for family in cases.FAMILIES
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_merged_weights_output(write, layout):
    family, layers, options = LAYOUTS[layout]
    model, inputs = cases.make(family, grid=(2, 2, 2))
    tensors, added = make_lora(model, layers, **options)
    want = merged(model, added, -0.7)
    assert not torch.allclose(cases.run(want, inputs), cases.run(model, inputs), atol=1e-3)
    assert_same_output(loaded(model, f"{write(tensors)}:-0.7"), want, inputs)


@pytest.fixture(scope="module")
def small():
    return cases.make("wan", grid=(2, 2, 2))


@pytest.fixture
def two(small, write):
    """A model with two LoRAs at scales 1 and 2, and a check that it is as at other scales."""
    model, inputs = small
    first, one = make_lora(model, WAN, differences=WAN_DIFFERENCES)
    second, two = make_lora(model, {}, differences={"head.diff_m": "scale_shift_table"})  # nothing for peft
    value = torch.randn(32)
    second["blocks.1.norm3.set_weight"] = value
    two["blocks.1.norm2.weight"] = value - model.blocks[1].norm2.weight.detach()
    got = loaded(model, write(first, "a.safetensors"), f"{write(second)}:2")

    def check(*scales, **arguments):
        want = merged(merged(model, one, scales[0]), two, scales[1])
        torch.testing.assert_close(
            cases.run(got, inputs | arguments), cases.run(want, inputs), atol=2e-5, rtol=1e-4
        )

    return got, check


@pytest.mark.parametrize("how", ["plain", "group", "sequential", "compiled"])
def test_norms_tables_and_replaced_tensors_follow_their_lora(two, how):
    got, check = two
    apply_vsa(got, sparsity=0)
    if how == "group":
        got.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    elif how == "sequential":
        cpu_offload(got, torch.device("cpu"))
    elif how == "compiled":
        got.compile_repeated_blocks(backend="eager")
    check(1, 2)
    check(0.5, 1, attention_kwargs={"scale": 0.5})
    with dense_baseline(got):
        check(0, 0)
    check(1, 2)
    got.set_adapters(["lora_1", "lora_2"], [1, -0.3])
    check(1, -0.3)
    if how != "compiled":  # each would compile again
        got.disable_lora()
        check(0, 0)
        got.enable_lora()
        got.delete_adapters("lora_1")
        check(0, -0.3)
        got.unload_lora()
        check(0, 0)


def test_fused_differences_stay_until_they_are_unfused(two):
    got, check = two
    got.fuse_lora()
    check(1, 2, attention_kwargs={"scale": 0.5})
    got.unfuse_lora()
    got.set_adapters("lora_2")
    check(0, 1)
    got.fuse_lora(lora_scale=0.5)
    got.unload_lora()
    check(0, 0.5)


def test_unloading_gives_back_the_very_weights_and_leaves_room_for_another_lora(small, write):
    model = copy.deepcopy(small[0]).bfloat16()
    got = loaded(model, write(make_lora(model, WAN, differences=WAN_DIFFERENCES)[0]))
    got.unload_lora()
    torch.testing.assert_close(got.state_dict(), model.state_dict(), atol=0, rtol=0)
    got.load_lora_adapter(make_lora(model, as_in_diffusers("proj_out"), "")[0], prefix=None)
    assert list(got.peft_config) == ["default_0"]


def test_differences_on_disk_cannot_be_rescaled(two, tmp_path):
    got, _ = two
    got.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))
    with pytest.raises(RuntimeError, match="offloaded to disk"):
        got.disable_lora()


@pytest.mark.parametrize(
    ("metadata", "options", "strength"),
    [
        ({"lora_config": json.dumps({"r": RANK, "lora_alpha": 16})}, {}, 4),  # finetrainers
        ({"lora_config": json.dumps({"rank": RANK, "alpha": 16})}, {}, 4),
        ({"lora_config": json.dumps({"lora_alpha": 16, "use_rslora": True})}, {}, 8),
        ({"lora_alpha": "16"}, {}, 4),
        ({"lora_alpha": "16", "lora_rank": "8"}, {}, 2),  # a layer with fewer ranks than the rest
        ({"ss_network_alpha": "16.0"}, {}, 4),
        ({"ss_network_alpha": "16", "ss_network_module": "networks.lora_wan"}, {"endings": KOHYA}, 4),
        ({"ss_network_alpha": "16", "ss_network_module": "networks.lora_wan"}, {}, 1),  # converted
        ({"ss_network_alpha": "16"}, {"alpha": 2.0}, 1),
        ({"ss_network_alpha": "Dynamic", "ss_network_dim": "Dynamic"}, {"alpha": 2.0}, 1),  # resized
    ],
)
def test_alpha_in_the_metadata(small, write, metadata, options, strength):
    model, inputs = small
    tensors, added = make_lora(model, WAN, **options)
    assert_same_output(loaded(model, write(tensors, **metadata)), merged(model, added, strength), inputs)


def test_a_loras_notes_for_comfyui_are_passed_over(small, write):
    model, inputs = small
    tensors, added = make_lora(model, WAN)
    tensors["diffusion_model.blocks.0.self_attn.config"] = torch.ones(9, dtype=torch.uint8)
    assert_same_output(loaded(model, write(tensors)), merged(model, added), inputs)


def test_differences_on_gguf_weights(small, wan, write, tmp_path):
    model, inputs = small
    quantised = type(model).from_single_file(
        str(write_gguf(tmp_path / "wan.gguf", model)), config=str(wan), subfolder="transformer",
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.float32),
    )  # fmt: skip
    plain = copy.deepcopy(model)
    for name, layer in quantised.named_modules():
        if isinstance(layer, torch.nn.Linear):
            plain.get_submodule(name).weight.data = (
                layer(torch.eye(layer.in_features)) - layer.bias
            ).T.detach()
    assert quantised.blocks[1].attn1.to_q.weight.dtype == torch.uint8
    tensors, added = make_lora(model, WAN, differences=WAN_DIFFERENCES)
    assert_same_output(
        loaded(quantised, f"{write(tensors)}:0.5", skeleton=model), merged(plain, added, 0.5), inputs
    )
    with pytest.raises(UserError, match=r"needs blocks\.0\.attn1\.to_q\.weight unquantised"):
        loaded(quantised, write({"blocks.0.self_attn.q.set_weight": torch.eye(32)}), skeleton=model)


def test_differences_on_fp8_weights_are_not_rounded_to_fp8(small, write):
    model, inputs = small
    quantised, plain = copy.deepcopy(model), copy.deepcopy(model)
    for name, layer in plain.named_modules():
        if isinstance(layer, torch.nn.Linear):
            scale = layer.weight.detach().abs().amax(1, keepdim=True) / 448
            weight = (layer.weight.detach() / scale).to(torch.float8_e4m3fn)
            quantised.set_submodule(name, Fp8Linear(weight, scale, layer.bias.detach(), torch.float32))
            layer.weight.data = weight.float() * scale
    tensors, added = make_lora(model, WAN, differences=WAN_DIFFERENCES)
    w1, w2 = torch.randn(4, 4) / 4, torch.randn(8, 8) / 4
    lokr = write({"blocks.0.self_attn.k.lokr_w1": w1, "blocks.0.self_attn.k.lokr_w2": w2}, "lokr.safetensors")
    want = merged(merged(plain, added, 0.5), {"blocks.0.attn1.to_k.weight": torch.kron(w1, w2)})
    assert_same_output(loaded(quantised, f"{write(tensors)}:0.5", lokr, skeleton=model), want, inputs)
    assert quantised.blocks[1].attn1.to_q.weight.dtype == torch.float8_e4m3fn


def test_fastvideos_extracted_lora(small, write):
    model, inputs = small
    differences = {"blocks.0.scale_shift_table.diff_param": "blocks.0.scale_shift_table"}
    tensors, added = make_lora(model, as_in_diffusers("proj_out"), "", differences=differences)
    tensors |= {f"proj_out.lora_{name}": torch.tensor([RANK]) for name in ("rank", "alpha")}
    assert_same_output(loaded(model, write(tensors)), merged(model, added), inputs)


def test_a_lokr_that_peft_would_factor_otherwise_is_refused(small, write):
    shapes = {"w1": (4, 4), "w2_a": (8, 6), "w2_b": (6, 8)}  # peft keeps a w2 of so high a rank whole
    file = write({f"blocks.0.self_attn.k.lokr_{name}": torch.ones(shape) for name, shape in shapes.items()})
    with pytest.raises(UserError, match=r"blocks\.0\.attn1\.to_k\.lokr_w2"):
        loaded(small[0], file)


def test_a_replaced_weight_is_reached_at_scale_one(small, write):
    model, inputs = small
    value = torch.randn_like(model.proj_out.weight)
    want = merged(model, {"proj_out.weight": value - model.proj_out.weight.detach()}, 0.25)
    file = write({"head.head.set_weight": value})
    assert_same_output(loaded(model, f"{file}:0.25"), want, inputs)
    with pytest.raises(UserError, match="so does an earlier --lora"):
        loaded(model, file, file)


@pytest.mark.parametrize("trainer", ["musubi", "DiffSynth", "alpha in the metadata"])
def test_h3s_fused_layers(write, trainer):
    model = tiny.tiny_h3_transformer()
    options = {"musubi": ("lora_unet_", KOHYA, 1.0), "DiffSynth": ("", DIFFSYNTH)}.get(trainer, ())
    tensors, added = make_lora(model, H3, *options)
    if trainer == "DiffSynth":  # two heads of 16: q0 k0 v0 q1 k1 v1
        pieces = tensors[key := "blocks.1.attn.qkv_proj.lora_B.default.weight"].split(16)
        tensors[key] = torch.cat([pieces[index] for index in (0, 2, 4, 1, 3, 5)])
    file = write(tensors) if options else write(tensors, alpha="2")
    assert_same_weights(loaded(model, file), merged(model, added, 1 if options else 0.5))


def test_fasth3s_lora_brings_its_gates(write):
    model = tiny.tiny_h3_transformer()
    differences = {
        "proj_in.diff": "proj_in.weight",
        "proj_in.diff_b": "proj_in.bias",
        "norm_out.norm.diff": "norm_out.norm.weight",
    }
    tensors, added = make_lora(
        model, as_in_diffusers("transformer_blocks.0.attn.to_q"), "", differences=differences
    )
    gates = {f"transformer_blocks.{n}.attn.to_gate_compress": torch.randn(32, 24) for n in (0, 1)}
    tensors |= {f"{name}.set_weight": gate for name, gate in gates.items()}
    got, want = loaded(model, f"{write(tensors)}:0.5"), copy.deepcopy(model)
    apply_vsa(got)
    assert settings_of(got).mode == "vsa"
    apply_vsa(want, mode="vsa")
    got.set_adapters("lora_1", 0.25)
    assert_same_weights(got, merged(want, added | {f"{name}.weight": x for name, x in gates.items()}, 0.25))
    tensors.popitem()
    with pytest.raises(UserError, match=r"lacks transformer_blocks\.1\.attn\.to_gate_compress\.weight"):
        loaded(model, write(tensors))


def test_an_adapter_with_gates_is_refused_before_loading_if_a_lora_sets_them(weightless, write, tmp_path):
    model = tiny.tiny_wan_transformer()
    for mode in "grouped", "vsa":
        apply_vsa(model, mode=mode)
        save_vsa(model, tmp_path / mode)
    gates = {name: weight for name, weight in model.state_dict().items() if "to_gate_compress" in name}
    lora = write({f"{name}.set_param": gate for name, gate in gates.items()})
    with pytest.raises(UserError, match="sets the gates, and so does the adapter"):
        load_pipeline(weightless, adapter=tmp_path / "vsa", lora=lora)
    for adapter, file in ("grouped", lora), ("vsa", write(make_lora(model, WAN)[0], "plain.safetensors")):
        assert (
            planned("--model", weightless, "--adapter", tmp_path / adapter, "--lora", file)
            .files.loras[0]
            .path
            == file
        )


def test_ltx2s_connectors_get_their_part_at_the_same_scale(write):
    pipe = tiny.tiny_ltx2_pipeline()
    tensors, added = make_lora(pipe.transformer, LTX, alpha=1.0)
    more, added_there = make_lora(
        pipe.connectors, {"aggregate_embed": ["text_proj_in"]}, "text_embedding_projection."
    )
    want = merged(pipe.transformer, added, 0.5), merged(pipe.connectors, added_there, 0.5)
    source = source_of(pipe.transformer)
    source.skeletons["connectors"] = pipe.connectors
    load_loras(pipe, [find_lora(f"{write(tensors | more)}:0.5", source)])
    assert_same_weights(pipe.transformer, want[0])
    assert_same_weights(pipe.connectors, want[1])


@pytest.mark.parametrize(
    "options",
    [
        {"alpha_pattern": {"to_v": 16}, "rank_pattern": {"to_q": 2}},
        {"use_rslora": True, "lora_bias": True},
        {"use_dora": True},
        {"target_modules": ["patch_embedding"]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_diffusers_saves_gives_the_trained_models_output(small, tmp_path, options):
    model, inputs = small
    trained = copy.deepcopy(model)
    config = {"r": RANK, "lora_alpha": 1, "target_modules": ["to_q", "to_v"]} | options
    trained.add_adapter(LoraConfig(**config))
    for weight in trained.parameters():
        weight.data += weight.requires_grad * torch.randn_like(weight) / 4
    trained.save_lora_adapter(tmp_path)
    assert_same_output(loaded(model, tmp_path), trained, inputs)


def test_alpha_is_read_from_the_files_beside_pefts_and_our_weights(small, write, tmp_path):
    model, inputs = small
    trained = copy.deepcopy(model)
    cases.add_trained_lora(trained, r=RANK, lora_alpha=1)
    tensors = {f"base_model.model.{key}": x for key, x in get_peft_model_state_dict(trained).items()}
    file = write(tensors, "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 1}))
    assert_same_output(loaded(model, file), trained, inputs)
    stock = copy.deepcopy(trained)
    apply_vsa(trained)
    save_vsa(trained, tmp_path / "ours")
    assert_same_output(loaded(model, tmp_path / "ours"), stock, inputs)


@pytest.mark.parametrize("order", [1, -1])
def test_a_lokr_beside_a_lora(small, write, order):
    model, inputs = small
    w1, w2_a, w2_b = torch.randn(4, 4), torch.randn(8, 2), torch.randn(2, 8)
    lokr = {"lokr_w1": w1, "lokr_w2_a": w2_a, "lokr_w2_b": w2_b, "alpha": torch.tensor(0.5)}
    file = write(
        {f"diffusion_model.blocks.1.self_attn.q.{k}": x for k, x in lokr.items()}, "lokr.safetensors"
    )
    tensors, added = make_lora(model, WAN)
    want = merged(merged(model, added), {"blocks.1.attn1.to_q.weight": torch.kron(w1, w2_a @ w2_b) / 4}, 0.5)
    assert_same_output(loaded(model, *[f"{file}:0.5", write(tensors)][::order]), want, inputs)


def test_wan_21s_image_branch_is_left_out_with_a_warning_only_where_the_model_has_none(small, write):
    i2v, i2v_inputs = cases.make("wan-i2v", grid=(2, 2, 2))
    tensors, added = make_lora(i2v, WAN | {"blocks.0.cross_attn.v_img": ["blocks.0.attn2.add_v_proj"]})
    assert_same_output(loaded(i2v, write(tensors)), merged(i2v, added), i2v_inputs)
    added.popitem()
    model, inputs = small
    with pytest.warns(UserWarning, match="2 tensors for the image input"):
        assert_same_output(loaded(model, write(tensors)), merged(model, added), inputs)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lora_unet_blocks_5_self_attn_q.lora_up.weight", "at least 6 layers, and this one has 2"),
        ("blocks.0.self_attn.q.hada_w1_a", "a LoHa"),
        ("blocks.0.self_attn.q.dora_scale", "a DoRA"),
        ("lora_te_encoder_block_0.lora_up.weight", "for a text encoder"),
        ("vace_blocks.0.after_proj.lora_A.weight", "for Wan VACE"),
        ("double_blocks.0.img_attn_qkv.lora_A.weight", "for another model"),
        ("blocks.0.self_attn.q.weight", "give it to --transformer"),
        ("transformer.blocks.0.attn1.to_gate_compress.weight", "give its folder to --adapter"),
        ("blocks.0.self_attn.k.diff", "another size"),
        ("blocks.0.self_attn.k.alpha", "has no down tensor"),
        ("blocks.1.attn1.to_q.lora_down.weight", "under two names"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_named_from_the_header(small, write, key, message):
    file = write(make_lora(small[0], WAN)[0] | {key: torch.ones(3, 3)})
    with pytest.raises(UserError) as refusal:
        find_lora(str(file), source_of(small[0]))
    assert key in str(refusal.value) and message in str(refusal.value)


def test_the_command_refuses_before_it_loads_the_model(vsa, weightless, write):
    file = write(
        make_lora(tiny.tiny_wan_transformer(num_layers=6), as_in_diffusers("blocks.5.attn1.to_q"))[0]
    )
    assert (
        "6 layers, and this one has 2"
        in vsa("generate", "a cat", "--model", weightless, "--lora", file, status=1).err
    )


def test_an_empty_file_and_a_diverged_one_are_refused(small, write):
    with pytest.raises(UserError, match="no weights for the transformer"):
        loaded(small[0], write({}))
    with pytest.raises(UserError, match=r"head\.head\.diff_b holds NaN"):
        loaded(small[0], write({"head.head.diff_b": small[0].proj_out.bias.detach() * torch.nan}))


STEMS = WAN | {
    "blocks.0.self_attn.k": ["blocks.0.attn1.to_k"],
    "blocks.0.self_attn.v": ["blocks.0.attn1.to_v"],
}
ENDINGS = [*KOHYA, "alpha", "diff", "diff_b", "weight", "lora_mid.weight", "dora_scale"]


def meaning(tensors):
    """What a lightx2v file adds to each weight. Fails on any tensor that has no meaning."""
    left, added = dict(tensors), []
    for stem, (layer,) in STEMS.items():
        if f"{stem}.lora_down.weight" in left:
            down, up = (left.pop(f"{stem}.{ending}") for ending in KOHYA)
            added.append((f"{layer}.weight", up @ down * left.pop(f"{stem}.alpha", len(down)) / len(down)))
        for ending, kind in ("diff", "weight"), ("diff_b", "bias"):
            if f"{stem}.{ending}" in left:
                added.append((f"{layer}.{kind}", left.pop(f"{stem}.{ending}")))
    return added + [(WAN_DIFFERENCES[key], tensor) for key, tensor in left.items()]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(data=st.data())
def test_with_one_tensor_dropped_added_or_renamed_a_lora_is_right_or_refused(small, tmp_path_factory, data):
    model, inputs = small
    torch.manual_seed(0)
    tensors, _ = make_lora(model, WAN, "", KOHYA, 2.0, WAN_DIFFERENCES)
    key = data.draw(st.sampled_from(sorted(tensors)))
    stems = st.sampled_from([*STEMS, "blocks.2.self_attn.q", "blocks.0.self_attn.x"])
    other = data.draw(st.builds("{}.{}".format, stems, st.sampled_from(ENDINGS)))
    change = data.draw(st.sampled_from(["drop", "add", "rename"]))
    tensor = tensors[key].clone() if change == "add" else tensors.pop(key)
    if change != "drop":
        tensors[other] = tensor
    save_file(tensors, file := tmp_path_factory.mktemp("lora") / "lora.safetensors")
    try:
        got = loaded(model, file)
    except UserError as refusal:
        assert any(name.rpartition(".")[0].partition(".lora_")[0] in str(refusal) for name in (key, other))
        return
    added = defaultdict(int)
    for name, difference in meaning(tensors):
        added[name] += difference
    assert_same_output(got, merged(model, added), inputs)


@pytest.mark.parametrize(
    ("family", "layers", "untrained"),
    [
        ("wan", WAN, None),
        ("hunyuan15", DOUBLE_BLOCK, "transformer_blocks.0.attn.to_k"),
        ("ltx", LTX, None),
    ],
)
def test_an_export_for_comfyui_has_the_original_names(tmp_path, family, layers, untrained):
    pipe = getattr(tiny, f"tiny_{family}_pipeline")()
    base, model = save(pipe, tmp_path / "model"), pipe.transformer
    before = copy.deepcopy(model.state_dict())
    trained = [layer for stack in layers.values() for layer in stack if layer != untrained]
    model.add_adapter(
        LoraConfig(r=RANK, lora_alpha=1, target_modules="|".join(trained), init_lora_weights=False)
    )
    apply_vsa(model)
    save_vsa(model, tmp_path / "adapter")
    file = tmp_path / "comfy.safetensors"
    options = ["--model", base, "--adapter", tmp_path / "adapter", "--format", "comfyui", "-o", file]
    assert main(["export", *map(str, options)]) == 0
    model.fuse_lora()
    model.unload_lora()
    tensors, after = load_file(file), model.state_dict()
    for name, stack in layers.items():
        down, up = (tensors.pop(f"diffusion_model.{name}.{ending}") for ending in PEFT)
        want = torch.cat([after[f"{layer}.weight"] - before[f"{layer}.weight"] for layer in stack])
        torch.testing.assert_close(up @ down, want.roll(len(want) // 2, 0) if "adaLN" in name else want)
    assert not tensors

import json
import shutil

import huggingface_hub
import pytest
import torch
from diffusers import TorchAoConfig, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file, save_file

from tests.models import cases
from tests.models.cases import flat, generate, make, run
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from tests.tiny.parts import quiet
from vsa_backend import Ramp, apply_vsa
from vsa_backend.models import gate_parameters, settings_of

WEIGHTS = "diffusion_pytorch_model.safetensors"


def write_like_fastvideo(folder, *, shards=1, seed=0):
    """Gates on the blocks, and no shard index. Returns the gates under our names."""
    model, _ = make(seed=seed)
    model.save_pretrained(folder)
    apply_vsa(model, mode="vsa")
    cases.train_gates(model, seed)
    weights = [(key.replace("attn1.to_gate", "to_gate"), value) for key, value in model.state_dict().items()]
    (folder / WEIGHTS).unlink()
    for shard in range(shards):
        name = WEIGHTS if shards == 1 else WEIGHTS.replace(".", f"-0000{shard + 1}-of-0000{shards}.")
        save_file(dict(weights[shard::shards]), folder / name)
    return flat(gate_parameters(model)).detach()


def gates_of(model):
    return flat(gate_parameters(model))


def test_a_fastvideo_checkpoint_round_trips(tmp_path, caplog):
    folder = tmp_path / "FastWan2.1-T2V-1.3B-Diffusers"
    tiny_wan_pipeline().save_pretrained(folder)
    gates = write_like_fastvideo(folder / "transformer")
    pipe = quiet(WanPipeline.from_pretrained(folder))
    apply_vsa(pipe)
    assert torch.equal(gates_of(pipe.transformer), gates)
    assert (settings_of(pipe).mode, settings_of(pipe).sparsity, settings_of(pipe).dense_layers) == (
        "vsa",
        0.8,
        0,
    )
    assert f"gates in {folder / 'transformer'}" in caplog.text

    apply_vsa(pipe, sparsity=[0.5, 0.7], dense_fraction=0.5)
    pipe.save_pretrained(tmp_path / "again", max_shard_size="20KB")
    again = quiet(WanPipeline.from_pretrained(tmp_path / "again"))
    apply_vsa(again)
    assert settings_of(again) == settings_of(pipe)
    assert torch.equal(gates_of(again.transformer), gates)
    assert relative_error(generate(again, steps=2), generate(pipe, steps=2)) < 1e-5


@pytest.mark.parametrize(
    ("name", "mode", "sparsity"),
    [
        ("Wan2.1-VSA-T2V-14B-720P-Diffusers", "vsa", 0.9),
        ("FastWan2.2-TI2V-5B-FullAttn-Diffusers", "grouped", 0.875),
    ],
)
def test_a_release_is_known_by_its_name(name, mode, sparsity, tmp_path):
    write_like_fastvideo(tmp_path / name)
    model = WanTransformer3DModel.from_pretrained(tmp_path / name)
    apply_vsa(model)
    assert (settings_of(model).mode, settings_of(model).sparsity) == (mode, sparsity)


@pytest.mark.parametrize("case", ["hunyuan", "cogvideox-5b", "ltx", "cosmos"])
def test_save_pretrained_loses_nothing(case, tmp_path):
    model, inputs = make(case)
    apply_vsa(model, mode="vsa", sparsity=0.7)
    cases.train_gates(model)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    apply_vsa(again)
    assert torch.equal(gates_of(again), gates_of(model))
    assert relative_error(run(again, inputs), run(model, inputs)) < 1e-5


@pytest.mark.parametrize("subfolder", ["transformer", "transformer_2"])
def test_the_subfolder_is_told_by_its_weights(subfolder, tmp_path):
    gates = {
        name: write_like_fastvideo(tmp_path / name, seed=len(name))
        for name in ("transformer", "transformer_2")
    }
    model = WanTransformer3DModel.from_pretrained(tmp_path, subfolder=subfolder).to(torch.bfloat16)
    apply_vsa(model)
    assert torch.equal(gates_of(model), gates[subfolder].bfloat16())


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """someone/model in an offline Hub cache, with two revisions."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, gates = tmp_path / "models--someone--model", {}
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(("old", "main")):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        gates[revision] = write_like_fastvideo(
            repository / "snapshots" / (str(seed) * 40) / "transformer", seed=seed
        )
    return gates


@pytest.mark.parametrize("revision", ["old", "main"])
def test_the_revision_in_the_hub_cache_is_told_by_its_weights(revision, hub_cache, tmp_path):
    model = WanTransformer3DModel.from_pretrained(
        "someone/model", subfolder="transformer", revision=revision, cache_dir=tmp_path, local_files_only=True
    )
    apply_vsa(model)
    assert torch.equal(gates_of(model), hub_cache[revision])


def test_a_hub_id_as_the_checkpoint(hub_cache):
    model, _ = make()
    apply_vsa(model, checkpoint="someone/model")
    assert torch.equal(gates_of(model), hub_cache["main"])
    with pytest.raises(FileNotFoundError, match="neither a local path nor"):
        apply_vsa(model, checkpoint="someone/else")


def test_gates_are_not_trusted_when_the_weights_differ(tmp_path):
    write_like_fastvideo(tmp_path)
    torch.manual_seed(5)
    model = WanTransformer3DModel.from_config(WanTransformer3DModel.from_pretrained(tmp_path).config)
    with pytest.warns(UserWarning, match="not that checkpoint's"):
        apply_vsa(model)
    assert settings_of(model).mode == "grouped"


def test_a_checkpoint_that_has_moved_is_reported(tmp_path):
    write_like_fastvideo(tmp_path / "model")
    model = WanTransformer3DModel.from_pretrained(tmp_path / "model")
    shutil.move(tmp_path / "model", tmp_path / "moved")
    with pytest.warns(UserWarning, match="checkpoint=PATH"):
        apply_vsa(model)


def test_stock_weights_have_no_gates(tmp_path):
    make()[0].save_pretrained(tmp_path)
    model = WanTransformer3DModel.from_pretrained(tmp_path)
    apply_vsa(model)
    assert settings_of(model).mode == "grouped"
    with pytest.raises(ValueError, match="holds no VSA gates"):
        apply_vsa(model, checkpoint=tmp_path)


def test_a_named_checkpoint_as_shards_without_an_index_or_as_one_file(tmp_path):
    first = write_like_fastvideo(tmp_path / "transformer", shards=3, seed=1)
    second = write_like_fastvideo(tmp_path / "transformer_2", seed=0)
    pipe = tiny_wan_pipeline(boundary_ratio=0.5)
    apply_vsa(pipe, checkpoint=tmp_path)
    assert torch.equal(gates_of(pipe.transformer), first)
    assert torch.equal(gates_of(pipe.transformer_2), second)

    apply_vsa(pipe.transformer, checkpoint=tmp_path / "transformer_2" / WEIGHTS)
    assert torch.equal(gates_of(pipe.transformer), second)


def test_a_bad_checkpoint_is_named(tmp_path):
    write_like_fastvideo(tmp_path)
    model, _ = make()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        apply_vsa(model, checkpoint=tmp_path / "absent")
    with pytest.raises(ValueError, match=r"shape \(32,\) there, and \(48,\) here"):
        apply_vsa(make(num_attention_heads=3)[0], checkpoint=tmp_path)

    weights = load_file(tmp_path / WEIGHTS)
    del weights["blocks.1.to_gate_compress.bias"]
    save_file(weights, tmp_path / "part.safetensors")
    with pytest.raises(ValueError, match=r"lacks blocks\.1\.attn1\.to_gate_compress\.bias"):
        apply_vsa(model, checkpoint=tmp_path / "part.safetensors")

    (tmp_path / "cut.safetensors").write_bytes((tmp_path / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"cut\.safetensors is not a readable"):
        apply_vsa(model, checkpoint=tmp_path / "cut.safetensors")
    assert not gate_parameters(model)


def test_the_settings_in_a_config_carry_a_version(tmp_path):
    make()[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())

    def load(record):
        (tmp_path / "config.json").write_text(json.dumps(config | {"_vsa": record}))
        model = WanTransformer3DModel.from_pretrained(tmp_path)
        apply_vsa(model)
        return settings_of(model)

    settings = load({"format_version": 1, "sparsity": 0.6, "dense_layers": 2})
    assert (settings.sparsity, settings.dense_layers) == (0.6, 2)
    assert load({"format_version": 2, "tolerance": "0.02:0.1"}).tolerance == Ramp(0.02, 0.1)
    with pytest.raises(ValueError, match="format version 3"):
        load({"format_version": 3})


@pytest.mark.parametrize("mode", ["grouped", "pooled"])
def test_a_mode_that_was_named_is_saved_even_beside_gates(mode, tmp_path):
    model, _ = make()
    apply_vsa(model, mode="vsa")
    apply_vsa(model, mode=mode)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    apply_vsa(again)
    assert settings_of(again).mode == mode


def test_gates_are_found_for_a_model_loaded_with_torchao(tmp_path):
    quantization = pytest.importorskip("torchao.quantization")
    gates = write_like_fastvideo(tmp_path)
    config = TorchAoConfig(quantization.Int8WeightOnlyConfig())
    model = WanTransformer3DModel.from_pretrained(tmp_path, quantization_config=config, dtype=torch.float32)
    plain = WanTransformer3DModel.from_pretrained(tmp_path)
    for either in model, plain:
        apply_vsa(either, sparsity=0)
    assert torch.equal(gates_of(model), gates)
    assert 0 < relative_error(*(run(either, make()[1]) for either in (model, plain))) < 2e-2


def test_a_gguf_checkpoint_is_named_as_the_cause(tmp_path):
    (tmp_path / "wan-Q8_0.gguf").write_bytes(b"GGUF" + bytes(60))
    with pytest.raises(ValueError, match="is a GGUF file"):
        apply_vsa(make()[0], checkpoint=tmp_path / "wan-Q8_0.gguf")

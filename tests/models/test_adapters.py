import json
import shutil
from pathlib import Path

import pytest
import torch

from tests import FIXTURES
from tests.models import cases
from tests.models.cases import flat, generate, make, run
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, load_vsa, save_vsa
from vsa_backend.config import Settings
from vsa_backend.models import gate_parameters, settings_of

FIXTURE = FIXTURES / "adapter_v1"
MANIFEST = "vsa_adapter.json"


def tuned(case="wan", **lora):
    model, inputs = make(case)
    apply_vsa(model, mode="vsa", sparsity=0.7)
    cases.train_gates(model)
    cases.add_trained_lora(model, **lora)
    return model, inputs


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("case", "lora"),
    [
        ("wan", {}),
        ("wan", {"target_modules": "all-linear"}),
        ("wan", {"rank_pattern": {"to_v": 2}, "alpha_pattern": {"to_q": 3}, "use_rslora": True}),
        ("hunyuan", {}),
        ("cosmos", {}),
    ],
)
def test_gates_lora_and_settings_come_back(case, lora, tmp_path):
    model, inputs = tuned(case, **lora)
    save_vsa(model, tmp_path)
    fresh, _ = make(case)
    for _ in range(2):
        load_vsa(fresh, tmp_path)
        assert relative_error(run(fresh, inputs), run(model, inputs)) < 1e-6
    assert settings_of(fresh) == settings_of(model)
    assert all(gate.requires_grad for gate in gate_parameters(fresh).values())


def test_a_pipeline_with_two_transformers(tmp_path):
    pipe, fresh = tiny_wan_pipeline(boundary_ratio=0.9), tiny_wan_pipeline(boundary_ratio=0.9)
    apply_vsa(pipe, mode="vsa", sparsity=[0.5, 0.7], dense_fraction=0.25)
    cases.train_gates(pipe.transformer, seed=1)
    cases.train_gates(pipe.transformer_2, seed=2)
    cases.add_trained_lora(pipe.transformer_2)
    save_vsa(pipe, tmp_path)
    load_vsa(fresh, tmp_path)
    assert torch.equal(generate(fresh, steps=4), generate(pipe, steps=4))

    with pytest.raises(ValueError, match="for transformer and transformer_2, but the model has transformer"):
        load_vsa(tiny_wan_pipeline(), tmp_path)


@pytest.mark.parametrize(("mode", "stored"), [("auto", "grouped"), ("pooled", "pooled")])
def test_an_adapter_from_a_bare_transformer_keeps_its_mode_and_gets_dense_steps(tmp_path, mode, stored):
    model, _ = make()
    apply_vsa(model, mode=mode, sparsity=0.5, backend="torch")
    save_vsa(model, tmp_path)
    pipe = tiny_wan_pipeline()
    load_vsa(pipe, FIXTURE)
    load_vsa(pipe, tmp_path)
    assert settings_of(pipe) == Settings(0.5, stored, 0.2, 1, "auto")
    assert not any("lora" in name for name in pipe.transformer.state_dict())


def test_the_users_own_lora_stays_active():
    (model, inputs), (alone, _) = make(), make()
    cases.add_trained_lora(model, "style", target_modules=["to_k"])
    load_vsa(model, FIXTURE)
    load_vsa(alone, FIXTURE)
    assert not torch.equal(run(model, inputs), run(alone, inputs))
    model.delete_adapters("style")
    assert torch.equal(run(model, inputs), run(alone, inputs))


def test_format_version_1_loads_in_the_models_dtype():
    model, inputs = make(dtype=torch.bfloat16)
    load_vsa(model, FIXTURE)
    assert settings_of(model) == Settings(0.7, "vsa", 0, 0, "auto")
    to_q = model.blocks[1].attn1.to_q
    assert (to_q.r, to_q.scaling) == ({"vsa": 4}, {"vsa": 2})
    assert torch.equal(to_q.lora_B.vsa.weight, torch.arange(128).view(32, 4).bfloat16() / 128)
    assert torch.equal(model.blocks[0].attn1.to_gate_compress.bias, torch.arange(32).bfloat16() / 32)
    assert run(model, inputs).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("ltx", {}, "class is WanTransformer3DModel there, and LTXVideoTransformer3DModel here"),
        ("wan", {"num_layers": 3}, "layers is 2 there, and 3 here"),
        ("wan", {"num_attention_heads": 1, "attention_head_dim": 32}, "heads is 2 there, and 1 here"),
        ("wan", {"ffn_dim": 8}, r"ffn\.net\.2\.lora_A\.weight has shape \(4, 32\) there, and \(4, 8\) here"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(case, config, message, tmp_path):
    save_vsa(tuned(target_modules=["net.2"])[0], tmp_path)
    model, inputs = make(case, **config)
    before = run(model, inputs)
    with pytest.raises(ValueError, match=message):
        load_vsa(model, tmp_path)
    assert torch.equal(run(model, inputs), before)


def test_saving_overwrites_only_when_asked_and_only_its_own_files(tmp_path):
    model, _ = tuned()
    (tmp_path / "notes.txt").write_text("mine")
    save_vsa(model, tmp_path)
    first = files(tmp_path)
    cases.train_gates(model, seed=9)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_vsa(model, tmp_path)
    assert files(tmp_path) == first

    save_vsa(model, tmp_path, overwrite=True)
    fresh, _ = make()
    load_vsa(fresh, tmp_path)
    assert torch.equal(flat(gate_parameters(fresh)), flat(gate_parameters(model)))
    assert len(files(tmp_path)) == 3 and files(tmp_path)["notes.txt"] == b"mine"


@pytest.mark.parametrize("failing", [".safetensors", ".json"])
def test_a_save_that_is_cut_short_leaves_the_earlier_adapter(failing, tmp_path, monkeypatch):
    model, inputs = tuned()
    save_vsa(model, tmp_path)
    want, rename = run(model, inputs), Path.replace

    def cut_short(source, target):
        if target.suffix == failing:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", cut_short)
    cases.train_gates(model, seed=9)
    apply_vsa(model, sparsity=0.1)
    with pytest.raises(KeyboardInterrupt):
        save_vsa(model, tmp_path, overwrite=True)
    fresh, _ = make()
    load_vsa(fresh, tmp_path)
    assert torch.equal(run(fresh, inputs), want)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 3', "format version 3"),
        ('"sparsity": 0.7', '"sparsity": 70', "share of tiles dropped"),
        ('"sparsity": 0.7', '"sparsity": null', "'sparsity' is missing"),
        ('"sparsity"', '"sparseness"', "unknown settings"),
        ('"rank": 4', '"rank": 8', "no LoRA of rank 8"),
        ('"alpha": 8.0', '"alpha": NaN', "finite"),
        ('"lora"', '"other"', "'lora' is missing"),
        ('"transformers"', '"other"', "describes no transformers"),
        ('"vsa_adapter-', '"../vsa_adapter-', "no such file beside it"),
        ("}", "", "not valid JSON"),
    ],
)
def test_a_damaged_manifest_is_named(old, new, message, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "adapter")
    (folder / MANIFEST).write_text((FIXTURE / MANIFEST).read_text().replace(old, new))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_vsa(make()[0], folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_edited_on_windows(encoding, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "adapter")
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest["transformers"]["transformer"]["settings"]["sparsity"] = 0.5
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding=encoding, newline="\r\n")
    model, _ = make()
    load_vsa(model, folder)
    assert settings_of(model).sparsity == 0.5


def test_what_cannot_be_saved_or_found_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a VSA adapter"):
        load_vsa(make()[0], tmp_path)
    with pytest.raises(ValueError, match="call apply_vsa"):
        save_vsa(make()[0], tmp_path)
    with pytest.raises(ValueError, match="use_dora"):
        save_vsa(tuned(use_dora=True)[0], tmp_path)

    model, _ = tuned()
    cases.add_trained_lora(model, "style")
    model.set_adapters(["default", "style"])
    with pytest.raises(ValueError, match="holds one LoRA"):
        save_vsa(model, tmp_path)
    assert not files(tmp_path)

"""`vsa export`, and adapters on the Hub."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from tests.pipelines import children
from tests.pipelines.finetune.runs import SETTINGS, latents, weights, write_model
from tests.pipelines.helpers import save
from tests.tiny import tiny_hunyuan15_pipeline, tiny_wan_pipeline, tiny_wan_transformer
from vsa_backend import apply_vsa, load_vsa, save_vsa
from vsa_backend.models import settings_of
from vsa_pipelines import demo, load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.files import atomic_path

WITHOUT_US = """
import gc, sys
gc.disable()
sys.modules["vsa_backend"] = sys.modules["vsa_pipelines"] = None
import torch
from diffusers import DiffusionPipeline
from safetensors.torch import save_file

with_lora, merged = map(DiffusionPipeline.from_pretrained, (sys.argv[1], "merged"))
with_lora.load_lora_weights("lora-high.safetensors")
with_lora.load_lora_weights("lora-low.safetensors", load_into_transformer_2=True)
options = dict(height=80, width=96, num_frames=5, num_inference_steps=2, guidance_scale=2.0, max_sequence_length=8)
latents = {
    name: pipe("ant", generator=torch.Generator().manual_seed(0), output_type="latent", **options).frames
    for name, pipe in {"lora": with_lora, "merged": merged}.items()
}
save_file(latents, "latents.safetensors")
gc.freeze()
"""


@pytest.fixture
def export(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs.folder)

    def run(adapter, form, output, *options, status=0):
        assert (
            main(["export", "--adapter", str(adapter), "--format", form, "-o", output, *map(str, options)])
            == status
        )
        return capsys.readouterr().err

    return run


def test_a_grouped_result_runs_without_this_package(runs, export):
    runs.model = write_model(runs.folder / "model", boundary_ratio=0.8)
    adapter = runs.train("--mode grouped --lora-alpha 8")
    assert "warning" not in export(adapter, "lora", "lora.safetensors") + export(
        adapter, "diffusers", "merged"
    )
    subprocess.run([sys.executable, "-c", WITHOUT_US, runs.model], check=True, timeout=180)
    want = latents(adapter=adapter, sparsity=0)
    assert (want - latents(runs.model, sparsity=0)).abs().max() > 1e-2
    torch.testing.assert_close(load_file("latents.safetensors"), {"lora": want, "merged": want})
    torch.testing.assert_close(
        latents("merged", 17), latents(None, 17, adapter=adapter)
    )  # enough to be sparse


def test_a_hunyuan_lora_loads_into_the_stock_transformer(runs, export):
    pipe = tiny_hunyuan15_pipeline()
    runs.model = save(pipe, runs.folder / "model", replace(SETTINGS, text_length=None))
    adapter = runs.train("--mode grouped --steps 2")
    export(adapter, "lora", "lora")
    ours = load_pipeline(adapter=adapter, device="cpu").transformer
    pipe.transformer.load_lora_adapter(
        "lora", weight_name="pytorch_lora_weights.safetensors", adapter_name="vsa"
    )
    torch.testing.assert_close(pipe.transformer.state_dict(), ours.state_dict())


@pytest.mark.parametrize(
    ("form", "options", "gate"),
    [
        ("diffusers", "", "blocks.0.attn1.to_gate_compress.weight"),
        ("fastvideo", "", "blocks.0.to_gate_compress.weight"),
        ("fastvideo", "--train full", "blocks.0.to_gate_compress.weight"),
    ],
)
def test_a_pipeline_with_gates_gives_the_same_latents_in_a_new_process(runs, export, form, options, gate):
    checkpoint = runs.train(options) / "checkpoints" / "step-000004"
    export(checkpoint, form, "merged")
    merged, file = runs.folder / "merged", runs.folder / "latents.safetensors"
    assert gate in weights(merged) and not any(
        "lora" in name or "base_layer" in name for name in weights(merged)
    )
    assert ("_vsa" in json.loads((merged / "transformer/config.json").read_text())) == (form == "diffusers")
    assert children.exit_codes(children.generate_latents, [merged, None, "ant", file]) == [0]
    torch.testing.assert_close(load_file(file)["latents"], latents(adapter=checkpoint))


def test_a_lora_of_several_ranks_and_alphas_keeps_its_scales(runs, export):
    pipe = tiny_wan_pipeline()
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"to_v": 16}}
    pipe.transformer.add_adapter(
        LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False, **patterns)
    )
    apply_vsa(pipe)
    save_vsa(pipe, "adapter")
    assert "--model" in export("adapter", "lora", "lora", status=1)
    export("adapter", "lora", "lora", "--model", runs.model)
    torch.testing.assert_close(latents(runs.model, lora="lora"), latents(runs.model, adapter="adapter"))


def test_what_an_export_cannot_hold_is_named(runs, export):
    with_gates, grouped = runs.train("--steps 1", "gates"), runs.train("--steps 1 --mode grouped", "grouped")
    assert "trained together with gates" in export(with_gates, "lora", "a.safetensors")
    assert "exists already" in export(grouped, "lora", "a.safetensors", status=1)
    assert "exists already" in export(grouped, "diffusers", "gates", status=1)
    assert "needs gates" in export(grouped, "fastvideo", "b", status=1)
    assert "holds no LoRA" in export(runs.train("--steps 1 --train gates"), "lora", "b", status=1)
    assert not (runs.folder / "b").exists()


def test_an_export_clears_up_after_a_killed_one_and_spares_the_current_folder(runs, export, monkeypatch):
    here = runs.folder / "here"
    here.mkdir()
    monkeypatch.chdir(here)
    with atomic_path(runs.folder / "running", locked=True) as running:
        running.mkdir()
        for path in runs.folder.glob(".*"):  # a copy is what a killed export leaves: nobody holds its lock
            (shutil.copytree if path.is_dir() else shutil.copy)(path, here / path.name)
        assert len(list(here.iterdir())) == 2
        assert "is the current folder" in export(demo.ADAPTER, "diffusers", ".", status=1)
        assert not any(here.iterdir()) and running.exists()
    assert sorted(path.name for path in runs.folder.iterdir()) == ["here", "running"]


def test_an_adapter_comes_from_the_hub_and_names_its_model(runs, monkeypatch):
    adapter, downloads = runs.train(), runs.folder / "downloads"

    def snapshot_download(repo_id, allow_patterns):
        if repo_id != "someone/adapter":
            raise FileNotFoundError("404")
        downloads.mkdir(exist_ok=True)
        for name in huggingface_hub.utils.filter_repo_objects(
            [p.name for p in adapter.iterdir()], allow_patterns=allow_patterns
        ):
            shutil.copy(adapter / name, downloads)
        return str(downloads)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    transformer = tiny_wan_transformer()
    load_vsa(transformer, "someone/adapter")
    assert settings_of(transformer).sparsity == 0.5
    assert torch.equal(latents(adapter="someone/adapter"), latents(runs.model, adapter=adapter))
    runs.train("--adapter someone/adapter", "further")
    with pytest.raises(FileNotFoundError, match="neither a local path nor a Hub repository"):
        load_vsa(transformer, "someone/else")

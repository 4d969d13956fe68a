"""A tiny checkpoint in FastH3's layout, through stock loading and `apply_vsa`."""

import json
import shutil

import pytest
import torch
from diffusers import MiniMaxH3Transformer3DModel, ModularPipeline

from tests.tiny import tiny_wan_transformer
from tests.tiny.h3 import FASTH3_RECIPE, make_fasth3, tiny_h3_pipeline
from vsa_backend import apply_vsa, remove_vsa
from vsa_backend.models import gate_parameters, settings_of


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    tiny_h3_pipeline().save_pretrained(str(folder))
    return folder, make_fasth3(folder)


def transformer_of(folder):
    return MiniMaxH3Transformer3DModel.from_pretrained(folder, subfolder="transformer")


def test_the_gates_sparsity_and_schedule_are_found(release, sparse_calls):
    folder, gates = release
    pipe = ModularPipeline.from_pretrained(str(folder))
    pipe.load_components(workflow="t2va")
    apply_vsa(pipe)
    settings, found = settings_of(pipe), gate_parameters(pipe)
    assert (settings.mode, settings.sparsity, settings.dense_fraction, settings.dense_layers) == (
        "vsa",
        0.8,
        0,
        0,
    )
    assert found.keys() == gates.keys()
    assert all(torch.equal(found[name], gate) for name, gate in gates.items())

    pipe(prompt="a cat", height=32, width=64, num_inference_steps=9, output_type="np")
    assert sparse_calls == [2] * 16  # of 10 cubes, in both layers and all 8 forwards
    rungs = torch.tensor([*FASTH3_RECIPE["dmd_denoising_steps"], 0]) / 1000
    for scheduler, shift in (pipe.scheduler, 10), (pipe.audio_scheduler, 3):
        torch.testing.assert_close(scheduler.sigmas, shift * rungs / (1 + (shift - 1) * rungs))

    with pytest.warns(UserWarning, match="trained for num_inference_steps=9"):
        pipe.scheduler.set_timesteps(3)
    assert len(pipe.scheduler.timesteps) == 2
    with pytest.warns(UserWarning, match="deleted the trained gates"):
        remove_vsa(pipe)
    pipe.scheduler.set_timesteps(9)
    assert pipe.scheduler.sigmas[0] == 1


def test_the_recipe_of_a_hub_model_is_fetched(release, monkeypatch):
    """diffusers downloads only the folders of the components."""
    asked = []

    def snapshot_download(repo_id, allow_patterns):
        asked.append((repo_id, allow_patterns))
        return release[0]

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    model = tiny_h3_pipeline().transformer
    apply_vsa(model, checkpoint="FastVideo/FastVideo-FastH3-8-Step-V2")
    assert ("FastVideo/FastVideo-FastH3-8-Step-V2", ["fastvideo_inference.json"]) in asked
    assert settings_of(model).sparsity == 0.8


@pytest.mark.parametrize(
    ("name", "recipe", "message"),
    [
        ("FastH3-Omni-8-Step-V1", FASTH3_RECIPE, "4x4x8 tiles"),
        ("FastPAN2", FASTH3_RECIPE, "4x4x8 tiles"),
        ("renamed", FASTH3_RECIPE | {"vsa_tile_size": 128}, "FastH3 Omni and FastPAN2"),
        ("renamed", FASTH3_RECIPE | {"schema_version": "v2"}, "its schema is 'v2'"),
        ("renamed", FASTH3_RECIPE | {"dmd_denoising_steps": [250, 999]}, "must fall"),
        ("renamed", FASTH3_RECIPE | {"vsa_sparsity": 80}, "share of tiles dropped"),
        ("renamed", {"schema_version": FASTH3_RECIPE["schema_version"]}, "'dmd_denoising_steps' is missing"),
        ("renamed", [], "is not a FastH3 recipe"),
    ],
)
def test_what_cannot_run_as_trained_is_refused(release, tmp_path, name, recipe, message):
    shutil.copytree(release[0] / "transformer", tmp_path / name / "transformer")
    (tmp_path / name / "fastvideo_inference.json").write_text(json.dumps(recipe))
    model = transformer_of(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        apply_vsa(model)
    assert not gate_parameters(model)


def test_a_missing_recipe_is_refused_and_one_beside_another_model_is_not_read(release, tmp_path):
    shutil.copytree(release[0] / "transformer", tmp_path / "FastH3-8-Step-V2" / "transformer")
    model = transformer_of(tmp_path / "FastH3-8-Step-V2")
    with pytest.raises(ValueError, match="has no fastvideo_inference"):
        apply_vsa(model)
    apply_vsa(model, sparsity=0.8)
    assert gate_parameters(model)

    wan = tiny_wan_transformer()
    wan.save_pretrained(tmp_path / "wan")
    (tmp_path / "wan" / "fastvideo_inference.json").write_text("{}")
    apply_vsa(wan := type(wan).from_pretrained(tmp_path / "wan"))
    assert settings_of(wan).mode == "grouped"

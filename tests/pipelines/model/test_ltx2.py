"""Each release of LTX-2 against stock diffusers, called with its authors' values."""

import shutil

import pytest
import torch
from diffusers import LTX2Pipeline

from tests.pipelines.helpers import edit_json, planned, save, without_weights
from tests.tiny import tiny_ltx2_pipeline
from tests.tiny.parts import quiet
from vsa_pipelines.generation.running import run
from vsa_pipelines.model.load import load
from vsa_pipelines.request import Video

SIZE = {"height": 64, "width": 64, "num_frames": 9}
SIGMAS = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875]
UNGUIDED = {
    "guidance_scale": 1, "audio_guidance_scale": 1, "stg_scale": 0, "audio_stg_scale": 0, "modality_scale": 1,
    "audio_modality_scale": 1,
}  # fmt: skip
FIRST_RELEASE = {"spatio_temporal_guidance_blocks": [29], "use_cross_timestep": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, defaults = tmp_path_factory.mktemp("ltx2"), Video(**SIZE, text_length=8)
    save(tiny_ltx2_pipeline(), folder / "2.0", defaults)
    later = dict.fromkeys(("cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"), True)
    save(tiny_ltx2_pipeline(**later), folder / "2.3", defaults)
    shutil.copytree(folder / "2.3", folder / "2.5")
    edit_json(folder / "2.5/scheduler/scheduler_config.json", use_dynamic_shifting=False)
    return folder


@pytest.mark.parametrize(
    ("name", "options", "authors", "passes"),
    [
        ("2.5", [], UNGUIDED | {"sigmas": SIGMAS}, 8),
        ("2.3", ["--steps", 2], {"num_inference_steps": 2}, 8),
        ("2.3", ["--steps", 2, "--guidance", 1], UNGUIDED | {"num_inference_steps": 2}, 2),
        ("2.0", ["--steps", 2], FIRST_RELEASE | {"num_inference_steps": 2}, 6),
    ],
)
def test_a_release_is_sampled_as_its_authors_do(models, name, options, authors, passes):
    job = planned("--model", models / name, "--sparsity", 0, *options)
    pipe, forwards = load(job), []
    pipe.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: forwards.append(kwargs), with_kwargs=True
    )
    found = run(job, pipe, "a cat", "latent")
    assert sum(len(forward["hidden_states"]) for forward in forwards) == job.passes == passes
    assert {forward["use_cross_timestep"] for forward in forwards} == {name != "2.0"}

    want = quiet(LTX2Pipeline.from_pretrained(models / name))(
        "a cat", negative_prompt=job.video.negative_prompt, max_sequence_length=8, output_type="latent",
        generator=torch.Generator().manual_seed(0), **SIZE, **authors,
    )  # fmt: skip
    torch.testing.assert_close((found.frames, found.audio), (want.frames, want.audio))


@pytest.mark.parametrize(
    ("release", "name", "options", "steps", "is_shifted"),
    [
        ("2.0", "renamed", [], 40, True),
        ("2.3", "renamed", [], 30, True),
        ("2.0", "LTX-2-19b-Distilled", [], 8, False),
        ("2.3", "renamed", ["--sampler", "ltx2-distilled"], 8, False),
        ("2.5", "renamed", ["--sampler", "model"], 30, True),
    ],
)
def test_the_schedule_follows_the_sampler(models, tmp_path, release, name, options, steps, is_shifted):
    job = planned("--model", without_weights(models / release, tmp_path / name), *options)
    assert job.steps == steps
    assert job.model.scheduler(job.video).config.use_dynamic_shifting == is_shifted


def test_the_distilled_model_refuses_other_steps(vsa, models):
    assert (
        "exactly 8 steps" in vsa("generate", "a cat", "--model", models / "2.5", "--steps", 4, status=1).err
    )

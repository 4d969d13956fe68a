import shutil

import huggingface_hub
import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file

from tests.pipelines.helpers import edit_json, without_weights
from vsa_backend.models import settings_of
from vsa_pipelines import load_pipeline

NAME = "FastVideo/FastWan2.1-T2V-1.3B-Diffusers"


@pytest.fixture(scope="module")
def fastwan(wan, tmp_path_factory):
    """As FastVideo writes it: its own pipeline class, and gates on the blocks."""
    folder = shutil.copytree(wan, tmp_path_factory.mktemp("models") / "renamed")
    edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    path = folder / "transformer/diffusion_pytorch_model.safetensors"
    weights = load_file(path)
    for block in range(2):
        weights[f"blocks.{block}.to_gate_compress.weight"] = torch.randn(32, 32)
        weights[f"blocks.{block}.to_gate_compress.bias"] = torch.randn(32)
    save_file(weights, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)
    return folder


@torch.no_grad()
def test_the_sampler_follows_its_update_rule_with_the_callers_seed(fastwan):
    pipe = load_pipeline(fastwan, device="cpu")
    latents = pipe("a cat", generator=torch.Generator().manual_seed(7), output_type="latent").frames

    text, _ = pipe.encode_prompt("a cat", do_classifier_free_guidance=False, max_sequence_length=16)
    generator = torch.Generator().manual_seed(7)
    clean = torch.zeros(1, 4, 5, 10, 12)
    for timestep, sigma in [(1000, 1), (757, 0.756757), (522, 0.521739)]:
        x = (1 - sigma) * clean + sigma * torch.randn(clean.shape, generator=generator)
        clean = x - sigma * pipe.transformer(x, torch.tensor([timestep]), text).sample
    torch.testing.assert_close(latents, clean)
    with pytest.raises(ValueError, match="exactly 3 steps"):
        pipe("a cat", num_inference_steps=50)


def test_the_hub_id_alone_picks_the_sampler_gates_and_sparsity(vsa, fastwan, tmp_path, monkeypatch):
    configs = without_weights(fastwan, tmp_path / "models--FastVideo--FastWan/snapshots/0abc")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {NAME: configs}[name])
    monkeypatch.setattr(WanPipeline, "download", lambda name, **_: {NAME: fastwan}[name])
    finished = vsa("generate", "a cat", "--model", NAME, "--num-frames", 5, "--width", 160)
    assert "3 steps of the fastwan sampler, guidance 1," in finished.err
    assert "mode vsa, 2 of 6 tiles kept, backend" in finished.out  # 0.875 would keep 1


def test_saving_keeps_the_sampler_and_a_changed_sparsity(fastwan, tmp_path):
    load_pipeline(fastwan, sparsity=0.6, device="cpu").save_pretrained(tmp_path)
    pipe = load_pipeline(tmp_path, device="cpu")
    assert (settings_of(pipe).mode, settings_of(pipe).sparsity) == ("vsa", 0.6)
    pipe("a cat", height=16, width=16, num_frames=1, output_type="latent")
    assert pipe.num_timesteps == 3


@torch.no_grad()
def test_a_video_is_redrawn_from_the_samplers_last_level(fastwan):
    pipe, video = load_pipeline(fastwan, device="cpu", video_to_video=True), torch.rand(1, 5, 3, 32, 32)
    options = {"height": 32, "width": 32, "strength": 0.4, "output_type": "latent"}
    latents = pipe(video, "a cat", generator=torch.Generator().manual_seed(7), **options).frames

    text, _ = pipe.encode_prompt("a cat", do_classifier_free_guidance=False, max_sequence_length=16)
    mean, std = (
        torch.tensor(pipe.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std")
    )
    clean = (pipe.vae.encode(2 * video.transpose(1, 2) - 1).latent_dist.mode() - mean) / std
    sigma, noise = 0.521739, torch.randn(clean.shape, generator=torch.Generator().manual_seed(7))
    x = (1 - sigma) * clean + sigma * noise
    torch.testing.assert_close(latents, x - sigma * pipe.transformer(x, torch.tensor([522]), text).sample)

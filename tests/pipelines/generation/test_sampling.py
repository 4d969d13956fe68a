"""What the commands and `load_pipeline` tell a pipeline and its scheduler, where diffusers alone would go wrong."""

import shutil
from contextlib import suppress
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, LTXConditionPipeline

from tests import tiny
from tests.pipelines.helpers import TINY, decode, planned, save
from tests.tiny.parts import CHANNELS, build
from vsa_pipelines import load_pipeline

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")

SMALLEST = replace(TINY, height=32, width=32, num_frames=1, text_length=8, negative_prompt="")
SDE = {"algorithm_type": "sde-dpmsolver++", "prediction_type": "flow_prediction", "use_flow_sigmas": True}


def sampled(pipe, seed=3, **arguments):
    generator = torch.Generator().manual_seed(seed)
    result = pipe(generator=generator, **{"prompt": "a cat", "output_type": "latent"} | arguments)
    return result.videos if hasattr(result, "videos") else result.frames


def with_scheduler(model, folder, scheduler):
    pipe = diffusers.DiffusionPipeline.from_pretrained(model)
    pipe.scheduler = scheduler
    return save(pipe, folder, SMALLEST)


@pytest.fixture(scope="module")
def noisy(wan, tmp_path_factory):
    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    return with_scheduler(wan, tmp_path_factory.mktemp("noisy"), scheduler)


def test_a_seed_makes_one_video_with_a_scheduler_that_adds_noise(vsa, noisy, tmp_path):
    for name in "first.mp4", "again.mp4":
        vsa("generate", "a cat", "--model", noisy, "--seed=3", "--steps=4", "-o", name)
    assert np.array_equal(decode(tmp_path / "first.mp4"), decode(tmp_path / "again.mp4"))


def stochastic(pipe):
    return type(pipe.scheduler).from_config(pipe.scheduler.config, stochastic_sampling=True)


def noisy_vae(_):
    sizes = {"block_out_channels": (4,) * 4, "decoder_block_out_channels": (4,) * 4}
    sizes |= {"layers_per_block": (1,) * 5, "decoder_layers_per_block": (1,) * 5}
    vae = build(
        diffusers.AutoencoderKLLTXVideo, latent_channels=CHANNELS, decoder_inject_noise=(True,) * 5, **sizes
    )
    for name, weight in vae.named_parameters():
        if "per_channel_scale" in name:
            weight.data.fill_(1)
    return vae


@pytest.mark.parametrize(
    ("family", "part", "make", "arguments"),
    [
        ("wan", "scheduler", lambda _: diffusers.DPMSolverMultistepScheduler(**SDE), {}),
        ("ltx2", "scheduler", stochastic, {"num_frames": 9, "guidance_scale": 1}),
        ("ltx", "vae", noisy_vae, {"output_type": "pt"}),
        ("h3", "scheduler", stochastic, {"width": 64, "num_frames": 124, "output_type": "pt"}),
    ],
)
def test_all_noise_comes_from_the_generator(tmp_path, family, part, make, arguments):
    settings = replace(SMALLEST, num_frames=124, fps=24, guidance=None) if family == "h3" else SMALLEST
    pipe = load_pipeline(save(getattr(tiny, f"tiny_{family}_pipeline")(), tmp_path, settings), device="cpu")
    setattr(pipe, part, make(pipe))
    state = torch.get_rng_state()
    first = sampled(pipe, **arguments)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    assert torch.equal(sampled(pipe, **arguments), first)


def test_each_seed_has_its_own_added_noise(noisy):
    pipe, start = load_pipeline(noisy, device="cpu"), torch.ones(1, CHANNELS, 1, 4, 4)
    assert not torch.equal(sampled(pipe, 3, latents=start), sampled(pipe, 4, latents=start))


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("FlowMatchEulerDiscreteScheduler", {"stochastic_sampling": True}),
        ("DPMSolverMultistepScheduler", SDE),
        ("CogVideoXDPMScheduler", {}),
        ("EulerAncestralDiscreteScheduler", {}),
        ("FlowMatchLCMScheduler", {}),
        ("SASolverScheduler", {}),
    ],
)
def test_no_cache_goes_with_a_scheduler_that_adds_noise(vsa, wan, tmp_path, name, config):
    model = with_scheduler(wan, tmp_path / "model", getattr(diffusers, name)(**config))
    shutil.rmtree(model / "tokenizer")  # so that the refusal must come before loading
    options = "generate", "a cat", "--model", model, "--steps", 12
    assert (
        f"--cache taylor cannot be used: {name} adds noise" in vsa(*options, "--cache=taylor", status=1).err
    )
    assert f"{name} adds noise" in planned("--model", model, "--preset=fast").speedups.left_out["cache"]


@pytest.mark.parametrize("cache", ["taylor", "sea:1.2", "first-block:9"])
def test_a_video_owes_nothing_to_one_that_was_stopped_in_its_first_step(wan, cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe = load_pipeline(wan, device="cpu", cache=cache, sparsity=0)
    call = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 6}
    want = sampled(pipe, **call)
    with suppress(KeyboardInterrupt):
        sampled(pipe, seed=4, prompt="a dog", callback_on_step_end=interrupt, **call)
    assert torch.equal(sampled(pipe, **call), want)


def test_the_second_expert_is_guided_though_the_first_is_not(vsa, tmp_path):
    stock = tiny.tiny_wan_pipeline(boundary_ratio=0.9)
    model = save(stock, tmp_path / "model", replace(SMALLEST, guidance=1, guidance_2=3))
    call = {"height": 32, "width": 32, "num_frames": 1, "num_inference_steps": 2, "max_sequence_length": 8}
    want = sampled(stock, guidance_scale=1.000001, guidance_scale_2=3, **call)
    assert not torch.allclose(want, sampled(stock, guidance_scale=1, **call), atol=1e-4)
    torch.testing.assert_close(sampled(load_pipeline(model, device="cpu", sparsity=0)), want)
    assert "no effect" not in vsa("generate", "a cat", "--model", model, "--negative-prompt", "dog").err


def test_a_second_guidance_needs_a_second_expert(vsa, weightless, tmp_path):
    (tmp_path / "preset.json").write_text('{"guidance_2": 3}')
    said = vsa("generate", "a cat", "--model", weightless, "--preset", "preset.json", status=1).err
    assert "guidance_2 is for" in said


@pytest.mark.parametrize("pipeline_class", [diffusers.LTXPipeline, LTXConditionPipeline])
def test_a_shift_moves_the_timesteps_with_the_noise_levels(tmp_path, pipeline_class):
    model = save(pipeline_class(**tiny.tiny_ltx_pipeline().components), tmp_path, replace(SMALLEST, steps=4))
    plain, shifted = (load_pipeline(model, device="cpu", flow_shift=shift) for shift in (None, 3))
    sampled(plain), sampled(shifted)
    sigmas = plain.scheduler.sigmas
    torch.testing.assert_close(shifted.scheduler.sigmas, 3 * sigmas / (1 + 2 * sigmas))
    torch.testing.assert_close(shifted.scheduler.timesteps, 1000 * shifted.scheduler.sigmas[:-1])


@pytest.mark.parametrize(
    ("build", "loading", "call"),
    [
        (tiny.tiny_wan_vace_pipeline, {"flow_shift": 16}, {"num_inference_steps": 64}),
        (
            tiny.tiny_wan_pipeline,
            {"flow_shift": 1000, "video_to_video": True},
            {"num_inference_steps": 10, "strength": 0.7, "video": torch.zeros(1, 1, 3, 32, 32)},
        ),
    ],
)
def test_a_run_may_begin_with_two_equal_timesteps(tmp_path, build, loading, call):
    model = save(build(num_layers=1), tmp_path, replace(SMALLEST, guidance=1))
    pipe = load_pipeline(model, device="cpu", sparsity=0, **loading)
    assert sampled(pipe, **call).isfinite().all()
    first, second = pipe.scheduler.timesteps[-pipe.num_timesteps :][:2]
    assert first == second and pipe.scheduler.step_index == call["num_inference_steps"]

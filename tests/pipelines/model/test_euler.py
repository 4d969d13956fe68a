"""`--sampler euler`, against a loop written by hand on lightx2v's levels."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from diffusers import FlowMapEulerDiscreteScheduler, WanPipeline
from PIL import Image

from tests import tiny
from tests.pipelines.helpers import TINY, edit_json, planned, real_size_configs, save
from vsa_pipelines import load_pipeline

pytestmark = pytest.mark.filterwarnings(
    "ignore:This video has fewer", "ignore:The transformer is running outside"
)

SMALL = replace(TINY, height=32, width=32, num_frames=5, steps=4, guidance=1)
AT_SHIFT_5 = [1, 15 / 16, 5 / 6, 5 / 8]
PICTURE = Image.new("RGB", (32, 32), "red")
FRAMES = torch.rand(1, 5, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def latents_of(pipe, **arguments):
    generator = torch.Generator().manual_seed(7)
    return pipe(prompt="a cat", generator=generator, output_type="latent", **arguments).frames


@pytest.mark.parametrize(
    ("boundary", "options", "sigmas"),
    [
        (None, {}, AT_SHIFT_5),
        (0.875, {}, AT_SHIFT_5),  # Wan 2.2's for text
        (0.9, {}, AT_SHIFT_5),  # and for images
        (None, {"flow_shift": 2}, [1, 4 / 5, 1 / 2]),
        (None, {}, [1]),
    ],
)
@torch.no_grad()
def test_steps_are_eulers_and_each_expert_takes_two_of_four(tmp_path, boundary, options, sigmas):
    model = save(tiny.tiny_wan_pipeline(boundary_ratio=boundary), tmp_path, SMALL)
    pipe = load_pipeline(model, device="cpu", sampler="euler", sparsity=0, **options)
    latents = latents_of(pipe, num_inference_steps=len(sigmas))

    text, _ = pipe.encode_prompt("a cat", do_classifier_free_guidance=False, max_sequence_length=16)
    x = torch.randn(latents.shape, generator=torch.Generator().manual_seed(7))
    for step, (sigma, next_sigma) in enumerate(pairwise([*sigmas, 0])):
        expert = pipe.transformer_2 if boundary and step >= 2 else pipe.transformer
        x = x + (next_sigma - sigma) * expert(x, torch.tensor([1000.0 * sigma]), text).sample
    torch.testing.assert_close(latents, x)


@pytest.mark.parametrize(
    ("build", "loading", "call", "steps"),
    [
        (tiny.tiny_wan22_i2v_pipeline, {}, {"image": PICTURE}, 4),
        (tiny.tiny_wan_vace_pipeline, {}, {}, 4),
        (tiny.tiny_wan_pipeline, {"video_to_video": True}, {"video": FRAMES, "strength": 0.5}, 2),
    ],
)
def test_the_other_pipelines_take_the_same_steps(tmp_path, build, loading, call, steps):
    pipe = load_pipeline(save(build(), tmp_path, SMALL), device="cpu", sampler="euler", **loading)
    passes = []

    def record(_, args, given, output):
        passes.append((given["timestep"].item(), given["hidden_states"][:, :4], output[0]))

    for expert in filter(None, (pipe.transformer, getattr(pipe, "transformer_2", None))):
        expert.register_forward_hook(record, with_kwargs=True)
    latents = latents_of(pipe, **call)

    sigmas, (timesteps, inputs, velocities) = AT_SHIFT_5[-steps:], zip(*passes, strict=True)
    assert timesteps == pytest.approx([1000 * sigma for sigma in sigmas])
    changes = [(b - a) * v for (a, b), v in zip(pairwise([*sigmas, 0]), velocities, strict=True)]
    torch.testing.assert_close(latents, inputs[0] + sum(changes))


def test_a_shift_belongs_to_its_sampler(wan, tmp_path):
    model = real_size_configs(wan, tmp_path / "A14B", "14B")
    edit_json(model / "model_index.json", boundary_ratio=0.875)
    (preset := tmp_path / "preset.json").write_text('{"sampler": "euler"}')

    def shift(*options):
        return planned("--model", model, *options).video.flow_shift

    assert [shift(), shift("--sampler=euler"), shift("--preset", preset)] == [12, 5, 5]
    stored = preset.rename(model / "vsa_defaults.json")
    assert shift() == 5
    edit_json(stored, flow_shift=7)
    assert [shift("--sampler=euler"), shift("--flow-shift=3")] == [7, 3]


def test_saving_keeps_it_for_us_and_for_diffusers(wan, tmp_path):
    load_pipeline(wan, device="cpu", sampler="euler", flow_shift=7).save_pretrained(tmp_path)
    schedulers = [
        load_pipeline(tmp_path, device="cpu").scheduler,
        WanPipeline.from_pretrained(tmp_path).scheduler,
    ]
    (tmp_path / "vsa_defaults.json").unlink()  # as a stock pipeline is saved
    schedulers.append(load_pipeline(tmp_path, device="cpu", sampler="euler").scheduler)
    assert {(type(each), each.config.shift) for each in schedulers} == {(FlowMapEulerDiscreteScheduler, 7)}


def test_another_family_keeps_its_own_euler_scheduler_or_refuses(tmp_path):
    model = save(tiny.tiny_ltx_pipeline(), tmp_path)
    own, euler = (load_pipeline(model, device="cpu", sampler=name).scheduler for name in ("model", "euler"))
    assert (type(euler), euler.config.shift) == (type(own), own.config.shift)
    edit_json(model / "scheduler/scheduler_config.json", stochastic_sampling=True)
    with pytest.raises(ValueError, match="euler sampler is not for"):
        load_pipeline(model, sampler="euler")
    edit_json(model / "scheduler/scheduler_config.json", stochastic_sampling=False)
    edit_json(model / "model_index.json", scheduler=["diffusers", "UniPCMultistepScheduler"])
    with pytest.raises(ValueError, match="euler sampler is not for"):
        load_pipeline(model, sampler="euler")

"""Which forwards of a pipeline are dense ("D") and which sparse ("s")."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanVideoToVideoPipeline

from tests.models.cases import generate, inputs_for, loss, run
from tests.tiny import tiny_wan_pipeline
from tests.tiny.parts import quiet
from vsa_backend import apply_vsa
from vsa_backend.config import Settings


@pytest.fixture
def watch(sparse_calls):
    def start(pipe):
        forwards = []
        sparse_calls.clear()

        def record(*_):
            forwards.append("s" if sparse_calls else "D")
            sparse_calls.clear()

        def take():
            pattern = "".join(forwards)
            forwards.clear()
            return pattern

        for model in filter(None, (pipe.transformer, pipe.transformer_2)):
            model.register_forward_hook(record)
        return take

    return start


def test_guidance_repeated_calls_and_a_new_scheduler(watch):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe)
    pattern = watch(pipe)
    generate(pipe, steps=6)
    assert pattern() == "DDDDssssssss"
    pipe.scheduler = FlowMatchEulerDiscreteScheduler()
    generate(pipe, steps=5, guidance_scale=1)
    assert pattern() == "Dssss"


def test_the_number_of_dense_steps_is_exact():
    assert Settings(0.875, "pooled", 0.28, 1, "auto").dense_steps(25) == 7  # floats give 8


def test_steps_are_counted_across_both_transformers(watch):
    pipe = tiny_wan_pipeline(boundary_ratio=0.95)
    apply_vsa(pipe, dense_fraction=0.5)
    pattern = watch(pipe)
    generate(pipe, steps=6, guidance_scale=1)
    assert pattern() == "DDDsss"
    assert (pipe.scheduler.timesteps >= 950).sum() == 1


@pytest.mark.parametrize("stop", ["interrupt", "error"])
def test_a_run_that_was_stopped_leaves_nothing_behind(stop, watch):
    def stop_run(pipe, step, timestep, tensors):
        if stop == "error":
            raise KeyboardInterrupt
        pipe._interrupt = True
        return tensors

    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=0.6)
    want, pattern = generate(pipe, guidance_scale=1), watch(pipe)
    try:
        generate(pipe, guidance_scale=1, callback_on_step_end=stop_run)
    except KeyboardInterrupt:
        assert stop == "error"
    with pytest.warns(UserWarning, match="outside the pipeline"):
        run(pipe.transformer, inputs_for("wan", pipe.transformer))
    assert pattern() == "Ds"
    assert torch.equal(generate(pipe, guidance_scale=1), want)


def test_steps_are_not_counted_while_training(watch):
    def train(pipe, step, timestep, tensors):
        with torch.enable_grad():
            loss(pipe.transformer, inputs_for("wan", pipe.transformer))
        return tensors

    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=1)
    pattern = watch(pipe)
    generate(pipe, steps=2, guidance_scale=1, callback_on_step_end=train)
    assert pattern() == "DsDs"


def test_a_pipeline_that_shares_the_transformer(watch):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=0.5)
    pattern, other = watch(pipe), quiet(WanPipeline.from_pipe(pipe))
    with pytest.warns(UserWarning, match="call apply_vsa on that one too"):
        generate(other, steps=2, guidance_scale=1)
    assert pattern() == "ss"

    apply_vsa(other)
    for either in (other, pipe):
        generate(either, steps=2, guidance_scale=1)
        assert pattern() == "Ds"


def test_video_to_video_counts_the_steps_that_it_runs(watch):
    pipe = tiny_wan_pipeline()
    pattern, editor = watch(pipe), quiet(WanVideoToVideoPipeline.from_pipe(pipe))
    apply_vsa(editor, dense_fraction=0.5)
    video = torch.rand(1, 5, 3, 112, 80)
    generate(
        editor, steps=10, strength=0.4, guidance_scale=1, video=video, height=112, width=80, num_frames=None
    )
    assert pattern() == "DDss"


def test_a_sampler_with_fewer_steps_than_were_asked_for(watch):
    class ThreeSteps(FlowMatchEulerDiscreteScheduler):
        def set_timesteps(self, steps, device):
            super().set_timesteps(3, device)

    pipe = tiny_wan_pipeline()
    pipe.scheduler = ThreeSteps()
    apply_vsa(pipe)
    pattern = watch(pipe)
    generate(pipe, steps=50, guidance_scale=1)
    assert pattern() == "Dss"


def test_a_loop_over_the_bar_itself(watch):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=0.5)
    pattern = watch(pipe)
    pipe.scheduler.set_timesteps(4)
    for _ in pipe.progress_bar(pipe.scheduler.timesteps):
        run(pipe.transformer, inputs_for("wan", pipe.transformer))
    assert pattern() == "DDss"

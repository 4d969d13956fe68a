"""Which forwards of a pipeline are dense ("D") and which sparse ("s")."""

import copy
import logging
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    LTXEulerAncestralRFScheduler,
    WanModularPipeline,
    WanPipeline,
    WanVideoToVideoPipeline,
)
from tqdm import tqdm

from tests.models.cases import generate, inputs_for, loss, run
from tests.tiny import tiny_h3_pipeline, tiny_ltx2_pipeline, tiny_wan_pipeline
from tests.tiny.parts import quiet
from vsa_backend import VSAAttnProcessor, apply_vsa, load_vsa, remove_vsa, save_vsa
from vsa_backend.models import measure_error
from vsa_backend.models.calls import describe_call
from vsa_backend.models.patch import patch_of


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

        for model in filter(None, (pipe.transformer, getattr(pipe, "transformer_2", None))):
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


def test_a_processor_set_by_hand_afterwards_keeps_the_dense_steps_and_its_own_sparsity(watch):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, sparsity=0, dense_fraction=0.5)
    pipe.transformer.set_attn_processor(VSAAttnProcessor())
    pattern = watch(pipe)
    generate(pipe, steps=2, guidance_scale=1)
    assert pattern() == "Ds"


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


def test_a_call_after_ctrl_c_in_the_first_step_has_its_own_step_and_measures_afresh():
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe, steps = tiny_wan_pipeline(), []
    apply_vsa(pipe, dense_fraction=0, dense_layers=0, sparsity=0.9)
    running = patch_of(pipe.transformer).thread.running
    pipe.transformer.register_forward_pre_hook(lambda *_: steps.append(running.step))
    last_block = pipe.transformer.blocks[-1]
    with (
        pytest.raises(KeyboardInterrupt),
        measure_error(pipe),
        last_block.register_forward_pre_hook(interrupt),
    ):
        generate(pipe, steps=1)

    apply_vsa(pipe, sparsity=0)
    with measure_error(pipe) as rows:
        generate(pipe, steps=1)
    assert [row.share_kept for row in rows] == [1, 1]
    interrupted, prompt, negative_prompt = steps
    assert interrupted is not prompt and prompt is negative_prompt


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


def test_a_bar_that_is_only_updated_and_closed(watch):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=0.5)
    pattern, inputs, bar = watch(pipe), inputs_for("wan", pipe.transformer), pipe.progress_bar(total=2)
    for _ in range(2):
        run(pipe.transformer, inputs)
        bar.update()
    bar.close()
    with pytest.warns(UserWarning, match="outside the pipeline"):
        run(pipe.transformer, inputs)
    assert pattern() == "Dss"


@pytest.mark.parametrize(
    ("scheduler", "chunks", "want"),
    [
        (FlowMatchEulerDiscreteScheduler, [6], "DDDsss"),  # LTX-2's DFR
        (FlowMatchEulerDiscreteScheduler, [4, 4], "DDssDDss"),  # Cosmos Transfer
        (FlowMatchEulerDiscreteScheduler, [3, 6], "DDsDDDsss"),
        (LTXEulerAncestralRFScheduler, [4, 4], "DDssDDss"),  # DFR's temporal refinement
    ],
)
def test_timesteps_that_are_set_under_an_open_bar(watch, scheduler, chunks, want):
    pipe = tiny_wan_pipeline()
    pipe.scheduler = scheduler()
    pipe.scheduler.set_timesteps(sigmas=[1.0, 0.5])  # left by an earlier call
    apply_vsa(pipe, dense_fraction=0.5)
    pattern, inputs = watch(pipe), inputs_for("wan", pipe.transformer)
    calls = []
    with pipe.progress_bar(total=sum(chunks)) as bar:
        for steps in chunks:
            sigmas = torch.linspace(1, 0, steps + 1).tolist()
            pipe.scheduler.set_timesteps(
                sigmas=sigmas if scheduler is LTXEulerAncestralRFScheduler else sigmas[:-1]
            )
            for _ in range(steps):
                calls.append(patch_of(pipe.transformer).thread.running.call)
                run(pipe.transformer, inputs)
                bar.update()
    assert pattern() == want
    assert [(call.steps, count) for call, count in Counter(calls).items()] == [
        (steps, steps) for steps in chunks
    ]
    assert describe_call(pipe).endswith(f"in {want.count('D')} dense and {want.count('s')} sparse steps")


def test_the_users_own_bar_may_be_set_afterwards(watch):
    totals = []

    def own_bar(total):
        totals.append(total)
        return tqdm(total=total, disable=True)

    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, dense_fraction=0.5)
    pipe.progress_bar, pattern = own_bar, watch(pipe)
    generate(pipe, steps=4, guidance_scale=1)
    assert (pattern(), totals) == ("DDss", [4])
    remove_vsa(pipe)
    assert pipe.progress_bar is own_bar


@pytest.mark.parametrize("build", [tiny_wan_pipeline, tiny_ltx2_pipeline])
def test_two_threads_share_a_transformer(build):
    """The second starts at the first's step 3, and from then on they take turns, forward by forward."""
    first = build()
    second = quiet(type(first)(**first.components | {"scheduler": copy.deepcopy(first.scheduler)}))
    for pipe in first, second:
        apply_vsa(pipe, dense_fraction=0.4, sparsity=0.7)
    size = {"height": 160, "width": 192} if build is tiny_ltx2_pipeline else {}
    want, forwards = generate(first, **size), []
    with first.transformer.register_forward_hook(lambda *_: forwards.append(None)):
        generate(first, steps=2, **size)
    at_step_3, turn, turns_left = threading.Event(), threading.Barrier(2, timeout=60), {}

    def take_turns(*_):
        if at_step_3.is_set() and turns_left.setdefault(threading.get_ident(), len(forwards)):
            turns_left[threading.get_ident()] -= 1
            turn.wait()

    def after_step(pipe, step, timestep, tensors):
        if step == 2:
            at_step_3.set()
        return tensors

    next(block for block in first.transformer.modules() if hasattr(block, "attn1")).register_forward_pre_hook(
        take_turns
    )
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(generate, first, callback_on_step_end=after_step, **size)]
        assert at_step_3.wait(60)
        runs.append(pool.submit(generate, second, **size))
    for finished in runs:
        torch.testing.assert_close(finished.result(), want)


def test_a_modular_wan(watch, tmp_path):
    def modular():
        parts = tiny_wan_pipeline().components
        pipe = WanModularPipeline()
        pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
        return pipe

    def latents(pipe):
        size = {
            "height": 80,
            "width": 96,
            "num_frames": 17,
            "max_sequence_length": 8,
            "num_inference_steps": 4,
        }
        return pipe(prompt="a cat", generator=torch.Generator().manual_seed(0), output="latents", **size)

    pipe, other = modular(), modular()
    stock, pattern = latents(pipe), watch(pipe)
    apply_vsa(pipe, dense_fraction=0.5)
    sparse = latents(pipe)
    assert pattern() == "DDDDssss"

    save_vsa(pipe, tmp_path)
    load_vsa(other, tmp_path)
    assert torch.equal(latents(other), sparse)
    remove_vsa(pipe)
    assert torch.equal(latents(pipe), stock)
    assert not torch.equal(sparse, stock)


def test_h3_keeps_its_first_steps_dense(watch, caplog):
    caplog.set_level(logging.INFO, "vsa_backend")
    pipe = tiny_h3_pipeline()
    apply_vsa(pipe, dense_fraction=0.5)
    pattern = watch(pipe)
    pipe(prompt="a cat", height=64, width=64, num_inference_steps=5, output_type="np")
    assert pattern() == "DDss"
    (line,) = [record.message for record in caplog.records if record.name == "vsa_backend"]
    assert line.endswith("4 of 4 passes run in 2 dense and 2 sparse steps")


def test_a_modular_pipeline_with_nothing_loaded():
    with pytest.raises(ValueError, match=r"call load_components\(\) first"):
        apply_vsa(WanModularPipeline())

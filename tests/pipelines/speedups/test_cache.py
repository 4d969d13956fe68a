"""That a cache really skips passes. They are counted where a block does its work, and not by the cache."""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch
from diffusers import TaylorSeerCacheConfig
from torch._dynamo.testing import CompileCounter

from tests import tiny
from tests.pipelines.speedups.helpers import SHORT, counting_work, latents
from vsa_backend.models._internal import describe_call
from vsa_pipelines import apply_preset
from vsa_pipelines.console import UserError
from vsa_pipelines.speedups.cache import Cache

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")

# Of 8 steps, taylor:3 runs 0 and 1 to warm up, then 3 and 6.
STEPS, TAYLOR_STEPS = 8, 4


def with_cache(pipe, text, **others):
    apply_preset(pipe, None, cache=text, sparsity=0, device="cpu", **others)
    return pipe


H3 = {"steps": STEPS + 1, "width": 64, "num_frames": 124, "output_type": "pt"}
FAMILIES = {
    "wan": (tiny.tiny_wan_pipeline, SHORT, 2),
    "vace": (tiny.tiny_wan_vace_pipeline, SHORT, 2),
    "hunyuan": (tiny.tiny_hunyuan_pipeline, {}, 1),
    "hunyuan15": (tiny.tiny_hunyuan15_pipeline, {}, 2),
    "cogvideox": (tiny.tiny_cogvideox_pipeline, {}, 1),
    "ltx": (tiny.tiny_ltx_pipeline, SHORT, 1),
    "ltx2": (tiny.tiny_ltx2_pipeline, SHORT | {"num_frames": 9, "spatio_temporal_guidance_blocks": [1]}, 3),
    "h3": (tiny.tiny_h3_pipeline, H3, 1),
}


@pytest.mark.parametrize(
    "family", FAMILIES
)  # Cosmos needs its guardrail, and is in generation/test_families.py
def test_taylor_skips_passes_in_every_family(family):
    build, arguments, branches = FAMILIES[family]
    pipe = build()
    want = latents(pipe, **arguments)
    with counting_work(with_cache(pipe, "taylor")) as calls:
        got = latents(pipe, **arguments)
    assert len(calls) == TAYLOR_STEPS * branches
    assert f"{len(calls)} of {STEPS * branches} passes run" in describe_call(pipe)
    assert 0 < (got - want).norm() / want.norm() < 0.25


def test_taylor_is_diffusers_lite_mode():
    stock = tiny.tiny_wan_pipeline()
    lite = {"use_lite_mode": True, "taylor_factors_dtype": torch.float32}
    stock.transformer.enable_cache(
        TaylorSeerCacheConfig(cache_interval=3, disable_cache_before_step=3, **lite)
    )
    got = latents(with_cache(tiny.tiny_wan_pipeline(), "taylor:3"), 15, **SHORT)
    torch.testing.assert_close(got, latents(stock, 15, **SHORT), atol=1e-4, rtol=1e-4)


def test_the_second_expert_runs_twice_before_it_is_predicted():
    pipe, steps = with_cache(tiny.tiny_wan_pipeline(boundary_ratio=0.8), "taylor"), []
    pipe.transformer_2.proj_out.register_forward_hook(lambda *_: steps.append(pipe.scheduler.step_index))
    latents(pipe, guidance_scale=1, **SHORT)
    assert (pipe.scheduler.timesteps >= 800).sum() == 4
    assert steps == [4, 5, 6]


@pytest.mark.parametrize(
    ("family", "cache"),
    [("wan", "sea:9"), *((family, "first-block:9") for family in ("wan", "hunyuan", "cogvideox", "ltx"))],
)
def test_a_cache_with_a_threshold_skips_blocks(family, cache):
    build, arguments, branches = FAMILIES[family]
    pipe = with_cache(build(), cache)
    with counting_work(pipe) as calls:
        latents(pipe, **arguments)
    assert 0 < len(calls) < STEPS * branches
    assert f"{len(calls)} of {STEPS * branches} passes run" in describe_call(pipe)


@pytest.mark.parametrize("cache", ["taylor", "sea:9", "first-block:9"])
def test_a_video_owes_nothing_to_one_that_was_cut_short(cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe = with_cache(tiny.tiny_wan_pipeline(boundary_ratio=0.8), cache)
    want = latents(pipe, **SHORT)
    with suppress(KeyboardInterrupt):
        latents(pipe, prompt="a dog", callback_on_step_end=interrupt, **SHORT)
    assert torch.equal(latents(pipe, **SHORT), want)


@pytest.mark.parametrize("cache", ["taylor", "sea:9", "first-block:9"])
def test_a_copy_runs_its_own_weights(cache):
    pipe = with_cache(tiny.tiny_wan_pipeline(), cache)
    want, duplicate = latents(pipe, **SHORT), copy.deepcopy(pipe)
    for weight in pipe.transformer.parameters():
        torch.nn.init.zeros_(weight)
    assert torch.equal(latents(duplicate, **SHORT), want)


def test_a_cache_that_the_user_disabled_can_be_applied_again():
    pipe = with_cache(tiny.tiny_wan_pipeline(), "first-block:9")
    want = latents(pipe, **SHORT)
    pipe.transformer.disable_cache()
    assert torch.equal(latents(with_cache(pipe, "first-block:9"), **SHORT), want)


@pytest.mark.parametrize("cache", ["taylor", "first-block:9"])
def test_compiled_and_offloaded_fp8_blocks_are_skipped_and_share_their_graphs(cache, monkeypatch):
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    eager = with_cache(tiny.tiny_wan_pipeline(num_layers=3), cache, quantize="fp8")
    no_dense = {"dense_fraction": 0, "dense_layers": 0}
    pipe = with_cache(tiny.tiny_wan_pipeline(num_layers=3), cache, quantize="fp8", compile=True, **no_dense)
    pipe.enable_model_cpu_offload(device="cpu")
    want = latents(eager, **SHORT)
    for _ in range(2):  # offloading renews its hooks after each video
        torch.testing.assert_close(latents(pipe, **SHORT), want)
        assert describe_call(pipe) == describe_call(eager)
    assert counter.frame_count == 1
    torch.compiler.reset()


def test_the_first_block_cache_refuses_ulysses(monkeypatch):
    monkeypatch.setattr("vsa_pipelines.speedups.cache.context_parallel_config", lambda _: object())
    with pytest.raises(UserError, match="cannot share a video between processes"):
        latents(with_cache(tiny.tiny_wan_pipeline(), "first-block"), **SHORT)


def test_a_cache_that_skipped_nothing_says_so():
    with pytest.warns(UserWarning, match="first-block:1e-09 skipped nothing"):
        latents(with_cache(tiny.tiny_wan_pipeline(), "first-block:1e-9"), 3, **SHORT)


@pytest.mark.parametrize(
    "text", ["tea", "taylor:1", "taylor:2.5", "taylor:", "sea:0", "sea:nan", "sea:inf", 3]
)
def test_a_cache_that_is_misspelt(text):
    with pytest.raises(UserError, match="cache must be taylor"):
        Cache.parse("cache", text)

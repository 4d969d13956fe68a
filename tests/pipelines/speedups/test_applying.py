"""`apply_preset`, on pipelines that a user built."""

import copy
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import diffusers
import pytest
import torch
from diffusers import FirstBlockCacheConfig, FlowMatchEulerDiscreteScheduler, WanModularPipeline, WanPipeline

from tests.models import intercepted_cases
from tests.models.cases import add_trained_lora
from tests.models.test_offloading import WAYS
from tests.oracle import relative_error
from tests.pipelines.speedups import helpers
from tests.pipelines.speedups.helpers import SHORT, SIZE, counting_work
from tests.tiny import tiny_wan_pipeline
from vsa_backend import remove_vsa
from vsa_backend.models import dense_baseline, settings_of
from vsa_backend.models._internal import describe_call, offloading_of
from vsa_pipelines import apply_preset, load_pipeline
from vsa_pipelines.bench.video import _Pipeline

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer", "ignore:preset fast leaves out")

CACHES = ["taylor:3", "sea:9", "first-block:9"]
# Of 12 steps, taylor:3 runs 0 to 2 to warm up, then 4, 7 and 10.
STEPS, TAYLOR_STEPS = 12, 6
SPARSE = {"height": 80, "width": 96, "num_frames": 17}

latents = partial(helpers.latents, steps=STEPS, guidance_scale=1, **SHORT)
on_the_cpu = partial(apply_preset, device="cpu")


def passes_run(pipe, **arguments):
    with counting_work(pipe) as calls:
        latents(pipe, **arguments)
    return len(calls)


def with_preset(pipe=None, **options):
    on_the_cpu(pipe := pipe or tiny_wan_pipeline(), **options)
    return pipe


def test_each_call_decides_on_its_cache_and_logs_what_it_did(caplog):
    pipe = with_preset(tiny_wan_pipeline(num_layers=3))
    with caplog.at_level(logging.INFO, "vsa_backend"):
        assert [passes_run(pipe, steps=steps, **SPARSE) for steps in (5, 20)] == [5, 9]
    few, many = (record.getMessage() for record in caplog.records if record.name == "vsa_backend")
    assert "5 of 5 passes run in 1 dense and 4 sparse steps" in few
    assert "9 of 20 passes run in 9 sparse steps" in many


@pytest.mark.parametrize("cache", CACHES)
def test_the_baseline_and_a_pipeline_without_vsa_are_stock(cache):
    pipe = tiny_wan_pipeline(boundary_ratio=0.8)
    run = partial(latents, pipe, guidance_scale=2)
    stock = run()
    on_the_cpu(pipe, cache=cache)
    cached = run()
    with dense_baseline(pipe):
        assert torch.equal(run(), stock)
    assert torch.equal(run(), cached) and not torch.equal(cached, stock)
    remove_vsa(pipe)
    assert torch.equal(run(), stock)


@pytest.mark.parametrize("cache", CACHES)
def test_a_noisy_scheduler_that_is_set_afterwards_gets_no_cache(cache):
    pipe = with_preset(cache=cache)
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    with pytest.warns(UserWarning, match="runs without the cache.*adds noise"):
        assert passes_run(pipe) == STEPS


@pytest.mark.parametrize("cache", CACHES)
def test_ctrl_c_in_a_first_step_leaks_nothing(cache):
    def interrupt(*_):
        raise KeyboardInterrupt

    pipe = with_preset(cache=cache, quantize="fp8")
    want = latents(pipe)
    with pipe.transformer.proj_out.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        latents(pipe, prompt="a dog")
    assert torch.equal(latents(pipe), want)


def test_two_threads_keep_their_own_histories():
    def in_step(pipe, step, timestep, tensors):
        barrier.wait(timeout=30)
        return tensors

    first, barrier = with_preset(), threading.Barrier(2)
    second = with_preset(WanPipeline(**first.components | {"scheduler": copy.deepcopy(first.scheduler)}))
    calls = [partial(latents, first), partial(latents, second, prompt="a dog")]
    alone = [call() for call in calls]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda call: call(callback_on_step_end=in_step), calls))
    torch.testing.assert_close(together, alone, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("first", "second"),
    [(CACHES[0], CACHES[0]), (CACHES[1], CACHES[2]), (CACHES[2], CACHES[0]), (CACHES[1], "none")],
)
def test_a_second_call_gives_what_it_would_have_given_alone(graphs, first, second):
    pipe = with_preset(cache=first, quantize="fp8", compile=True)
    applied = on_the_cpu(pipe, cache=second, compile=False)
    assert torch.equal(latents(pipe), latents(with_preset(cache=second, quantize="fp8")))
    assert str(applied.chosen["quantize"]) == "fp8" and graphs.frame_count == 0


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"cache": "tea"}, "cache must be"),
        ({"quantize": "fp4"}, "quantize must be"),
        ({"quantize": "none"}, "cannot be undone"),
        ({"compile": "yes"}, "True or False"),
        ({"sparsity": 2}, "sparsity"),
        ({"sparsity": [0.5] * 7}, "7"),
        ({"steps": 4}, "no setting steps"),
        ({"preset": "fastest"}, "no file fastest"),
    ],
)
def test_a_bad_value_changes_nothing(bad, message):
    pipe = with_preset(quantize="fp8")
    settings = settings_of(pipe)
    with pytest.raises(ValueError, match=message):
        on_the_cpu(pipe, **{"cache": "none", "dense_layers": 0} | bad)
    assert (settings_of(pipe), passes_run(pipe)) == (settings, TAYLOR_STEPS)


def test_it_gives_the_latents_of_load_pipeline(wan):
    options = {"preset": "fast", "quantize": "fp8", "dense_layers": 1}
    own = with_preset(WanPipeline.from_pretrained(wan), **options)
    assert torch.equal(latents(own, **SPARSE), latents(load_pipeline(wan, device="cpu", **options), **SPARSE))


def test_both_experts_loras_may_come_before_or_after():
    def add_loras(pipe):
        for seed, transformer in enumerate((pipe.transformer, pipe.transformer_2)):
            torch.manual_seed(seed)
            add_trained_lora(transformer)
        return pipe

    build, apply = partial(tiny_wan_pipeline, boundary_ratio=0.8), partial(with_preset, quantize="fp8")
    before, after = apply(add_loras(build())), add_loras(apply(build()))
    assert torch.equal(latents(before), want := latents(after))
    after.unload_lora_weights()
    assert torch.equal(latents(after), plain := latents(apply(build()))) and not torch.equal(plain, want)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("way", [way for way in WAYS if way != "none"])
def test_the_users_offloading_stays(way, is_first, device):
    decode = "fast" if way == "model" else "native"  # the others put hooks on the VAE's layers
    options = {"quantize": "fp8", "compile": False, "decode": decode, "device": device}
    run = partial(latents, output_type="pt")
    plain, pipe = tiny_wan_pipeline().to(device), tiny_wan_pipeline()
    apply_preset(plain, cache="first-block:9", **options)
    steps = [partial(WAYS[way], pipe, device), partial(apply_preset, pipe, **options)]
    for step in steps if is_first else reversed(steps):
        step()
    run(pipe, steps=1)
    apply_preset(pipe, cache="first-block:9", **options)
    want = run(plain)
    for _ in range(2):  # offloading renews its hooks after each video
        assert torch.equal(run(pipe), want)
    assert offloading_of(pipe) == way.split()[0]


def test_a_vae_that_is_offloaded_by_layer_is_not_fused(tmp_path):
    WAYS["sequential"](pipe := tiny_wan_pipeline(), "cpu")
    with pytest.raises(ValueError, match=r"--decode fast cannot be used.*offloading layer by layer"):
        on_the_cpu(pipe, decode="fast")
    (tmp_path / "mine.json").write_text('{"decode": "fast"}')
    with pytest.warns(UserWarning, match="leaves out decode.*offloading layer by layer"):
        assert not on_the_cpu(pipe, tmp_path / "mine.json").chosen


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_the_users_cache_is_the_only_one_and_outlasts_compiling(graphs, is_first):
    pipe, config = tiny_wan_pipeline(), FirstBlockCacheConfig(threshold=9)
    if not is_first:
        on_the_cpu(pipe, compile=True)
    pipe.transformer.enable_cache(config)
    if not is_first:
        with pytest.warns(UserWarning, match="runs without the cache taylor:3"):
            latents(pipe)
    assert "diffusers' caches" in on_the_cpu(pipe, compile=True).left_out["cache"]
    compiled = latents(pipe)
    on_the_cpu(pipe, compile=False)
    assert passes_run(pipe) == 1 and graphs.frame_count > 0
    torch.testing.assert_close(compiled, latents(pipe))


@pytest.mark.parametrize("way", ["whole", "blocks"])
def test_the_users_compiling_takes_no_graph_for_each_step(graphs, way):
    pipe = tiny_wan_pipeline(num_layers=1)
    if way == "whole":
        pipe.transformer = torch.compile(pipe.transformer)
    else:
        pipe.transformer.compile_repeated_blocks()
    options = {"preset": None, "cache": "taylor", "sparsity": 0, "dense_fraction": 0}
    got = latents(with_preset(pipe, **options))
    torch.testing.assert_close(got, latents(with_preset(tiny_wan_pipeline(num_layers=1), **options)))
    assert 0 < graphs.frame_count <= 2
    assert f"{TAYLOR_STEPS} of {STEPS} passes run" in describe_call(pipe)


def test_a_copy_of_a_compiled_transformer_runs_its_own_weights(graphs):
    pipe = with_preset(compile=True, cache="none")
    pipe.transformer = copy.deepcopy(original := pipe.transformer)
    torch.nn.init.zeros_(original.blocks[0].ffn.net[2].weight)
    assert torch.equal(latents(pipe), latents(with_preset(cache="none")))


def test_blocks_that_were_compiled_can_be_fused_instead(graphs):
    pipe = with_preset(compile=True)
    assert not on_the_cpu(pipe, None, compile=False, fuse=True).left_out
    assert torch.equal(latents(pipe), latents(with_preset(fuse=True)))


def test_a_lora_that_was_fused_before_fp8_stays_fused():
    add_trained_lora((pipe := tiny_wan_pipeline()).transformer)
    pipe.fuse_lora()
    want = latents(with_preset(pipe, quantize="fp8"))
    with pytest.raises(RuntimeError, match="fused into weights that are now FP8"):
        pipe.unfuse_lora()
    with dense_baseline(pipe), pytest.raises(RuntimeError, match="fused into weights that are now FP8"):
        latents(pipe)
    assert torch.equal(latents(pipe), want)


def test_a_vae_that_came_fused_from_another_pipeline_is_recorded_and_can_be_native():
    pipe, decoded = tiny_wan_pipeline(), partial(latents, steps=1, output_type="pt")
    want = decoded(with_preset(pipe))
    pipe.vae = with_preset(decode="fast").vae
    assert "decode" in on_the_cpu(pipe, None).chosen
    assert torch.equal(decoded(with_preset(pipe, decode="native")), want)
    assert "decode" not in on_the_cpu(pipe, None).chosen


def test_layerwise_casting_takes_the_place_of_fp8():
    pipe = tiny_wan_pipeline()
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    stock = latents(pipe)
    with pytest.raises(ValueError, match="cast layer by layer"):
        on_the_cpu(pipe, quantize="fp8")
    assert 0 < relative_error(latents(with_preset(pipe)), stock) < 0.1


def test_a_modular_pipeline():
    pipe, parts = WanModularPipeline(), tiny_wan_pipeline().components
    pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
    on_the_cpu(pipe, quantize="fp8")
    for steps, passes in (5, 10), (STEPS, 2 * TAYLOR_STEPS):
        with counting_work(pipe) as calls:
            pipe(prompt="a cat", num_inference_steps=steps, output="latents", **SIZE, **SHORT)
        assert len(calls) == passes and f"{passes} of {2 * steps} passes run" in describe_call(pipe)


def test_the_record_says_what_was_chosen_and_why_the_rest_was_not():
    with pytest.warns(UserWarning, match="preset fast leaves out"):
        chosen, *others = str(on_the_cpu(tiny_wan_pipeline(), quantize="fp8")).splitlines()
    assert chosen.startswith("Preset fast: --sparsity 0.625:0.9375")
    assert chosen.endswith("--quantize fp8 --cache taylor:3")
    assert others[:3] == [
        f"Left out {name}: it saves time only on a GPU." for name in ("decode", "fuse", "compile")
    ]


def test_an_output_with_lists_and_gaps_is_predicted():
    transformer, inputs = intercepted_cases.make("cosmos-3", grid=(1, 2, 2))
    pipe = with_preset(_Pipeline(transformer))
    (video,) = pipe(inputs, STEPS, stop=4)  # the same inputs at each step, and the last pass is predicted
    assert "3 of 4 passes run" in describe_call(pipe)
    torch.testing.assert_close(video, pipe(inputs, STEPS, stop=1)[0])


def test_a_transformer_that_stores_keys_gets_no_cache():
    transformer, _ = intercepted_cases.make("sana-refiner")
    assert "every pass must run" in on_the_cpu(_Pipeline(transformer)).left_out["cache"]


def test_nor_does_a_pipeline_that_moves_along_the_video():
    parts = {name: part for name, part in tiny_wan_pipeline().components.items() if part is not None}
    parts["transformer"], _ = intercepted_cases.make("skyreels")
    pipe = diffusers.SkyReelsV2DiffusionForcingPipeline(**parts)
    assert "moves along the video" in on_the_cpu(pipe).left_out["cache"]

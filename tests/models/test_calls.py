"""What each call of a pipeline adapts, and what it says that it did."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.models import intercepted_cases
from tests.models.cases import generate
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import Ramp, apply_vsa, load_vsa, save_vsa
from vsa_backend.models import dense_baseline, settings_of
from vsa_backend.models._internal import adapt_to_calls, describe_call, patch_of, settings_in_call

ALL = ("sparsity", "precision", "dense_fraction")
FAST = {"sparsity": Ramp(0.25, 0.75), "precision": "int8"}


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Every video here is short."""
    for module in ("patch", "layer"):
        monkeypatch.setattr(f"vsa_backend.models.{module}.is_short", lambda tokens, device: True)


@pytest.mark.parametrize(
    ("names", "stated"),
    [
        (["sparsity"], {"sparsity": 0, "dense_fraction": 0, "dense_layers": 0}),
        (["precision"], {"precision": "native"}),
        (["dense_fraction"], {"dense_fraction": 0.01}),
    ],
)
def test_an_adapted_call_gives_the_video_of_the_settings_that_it_reports(cpu_as_gpu, names, stated):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, **FAST)
    adapt_to_calls(pipe, names)
    adapted, reported = generate(pipe, steps=2, guidance_scale=1), settings_in_call(pipe, 2, 100, "cpu")
    apply_vsa(pipe, **stated)
    assert not patch_of(pipe.transformer).adapting and settings_of(pipe) == reported
    assert torch.equal(generate(pipe, steps=2, guidance_scale=1), adapted)


def test_a_short_video_adapts_where_only_the_layers_see_its_length(cpu_as_gpu, sparse_calls):
    model, inputs = intercepted_cases.make("helios")
    stock = intercepted_cases.run(model, inputs)
    apply_vsa(model, sparsity=0.7, precision="int8")
    adapt_to_calls(model, ALL)
    assert relative_error(intercepted_cases.run(model, inputs), stock) < 1e-5 and not sparse_calls


def test_where_adapting_begins_and_what_ends_it(monkeypatch, tmp_path):
    monkeypatch.setattr("vsa_backend.fallback.gpu_obstacle", lambda *_: None)
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, **FAST)
    adapt_to_calls(pipe, ALL[:1])
    adapt_to_calls(pipe, ALL[1:])
    assert (
        settings_in_call(pipe, 12, 14_000, "cuda")
        == settings_in_call(pipe, 12, 9, "cpu")
        == settings_of(pipe)
    )
    assert settings_in_call(pipe, 11, 14_000, "cuda").dense_fraction == 0.01
    short = settings_in_call(pipe, 11, 13_999, "cuda")
    assert (short.sparsity, short.dense_fraction, short.dense_layers, short.precision) == (0, 0, 0, "native")

    apply_vsa(pipe, tolerance=0.1)
    assert patch_of(pipe.transformer).adapting == ("dense_fraction", "precision")
    save_vsa(pipe, tmp_path)
    load_vsa(pipe, tmp_path)
    assert patch_of(pipe.transformer).adapting == ("precision",)
    with pytest.raises(ValueError, match="and not mode"):
        adapt_to_calls(pipe, ["mode"])


@pytest.mark.parametrize(("mode", "sparsity"), [("grouped", 0), ("vsa", 0.5)])
def test_the_settings_on_a_gpu_without_kernels(monkeypatch, mode, sparsity):
    monkeypatch.setattr("vsa_backend.fallback.gpu_obstacle", lambda *_: "it is too old")
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, sparsity=0.5, mode=mode, precision="int8")
    settings = settings_in_call(pipe, 50, 10**5, "cuda")
    assert (settings.sparsity, settings.precision) == (sparsity, "native")


def test_each_call_logs_what_it_did(caplog, sparse_calls):
    pipe = tiny_wan_pipeline(boundary_ratio=0.95)
    apply_vsa(pipe, sparsity=Ramp(0.25, 0.75), dense_fraction=0.01)
    calls = []

    def skip_step_2(transformer, _):
        running = patch_of(transformer).thread.running
        calls.append(running.call)
        running.call.skipped += running.step.number == 2

    for transformer in (pipe.transformer, pipe.transformer_2):
        transformer.register_forward_pre_hook(skip_step_2)
    with caplog.at_level(logging.INFO, "vsa_backend"):
        generate(pipe, steps=4)
        with dense_baseline(pipe):
            generate(pipe, steps=1)
    assert caplog.messages == [
        f"mode grouped, {sparse_calls[0]:d} to {sparse_calls[-1]:d} of 3 tiles kept (first 1 step and 1 layer dense), "
        "backend torch, 6 of 8 passes run in 1 dense and 2 sparse steps",
        "dense attention, 2 of 2 passes run in 1 dense step",
    ]
    assert describe_call(pipe) == caplog.messages[-1]
    assert [(call.steps, call.scheduler) for call in dict.fromkeys(calls)] == [
        (4, pipe.scheduler),
        (1, pipe.scheduler),
    ]
    assert patch_of(pipe.transformer).thread.running.call is None
    with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="has not called"):
        pool.submit(describe_call, pipe).result()


@pytest.mark.parametrize("wraps", [True, False])
def test_a_whole_compiled_transformer_counts_its_passes_without_compiling_again(wraps):
    torch.compiler.reset()
    pipe, graphs = tiny_wan_pipeline(), []
    apply_vsa(pipe, sparsity=0)
    adapt_to_calls(pipe, ALL[:2])
    apply_vsa(pipe, dense_fraction=0)
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    if wraps:
        pipe.transformer = torch.compile(pipe.transformer, **options)
    else:
        pipe.transformer.compile(**options)
    for steps in (2, 3):
        generate(pipe, steps=steps)
    assert describe_call(pipe) == "dense attention, 6 of 6 passes run in 3 dense steps"
    assert len(graphs) == 1

"""`--compile` and `--precision`, through the commands."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.pipelines.helpers import TINY, decode, planned, real_size_configs, save
from vsa_backend import save_vsa
from vsa_pipelines import load_pipeline
from vsa_pipelines.comparison import runs
from vsa_pipelines.request import Video
from vsa_pipelines.speedups.compile import Compile

H3 = Video(height=32, width=64, num_frames=124)


# A graph for dense steps, and in sparse ones for the first layer and for the rest. H3 also has a text refiner,
# and CogVideoX gives its first block a strided input.
@pytest.mark.parametrize(
    ("build", "defaults", "mode", "most"),
    [
        (tiny.tiny_wan_pipeline, TINY, "grouped", 3),
        (tiny.tiny_cogvideox_pipeline, Video(height=112, width=80, num_frames=9), "grouped", 4),
        (tiny.tiny_h3_pipeline, H3, "grouped", 4),
        (tiny.tiny_h3_pipeline, H3, "vsa", 4),
    ],
)
def test_no_step_layer_or_prompt_compiles_again(vsa, graphs, tmp_path, build, defaults, mode, most):
    model = save(build(num_layers=3), tmp_path / "model", replace(defaults, steps=3))
    (tmp_path / "prompts.txt").write_text("a cat\na much longer dog")
    options = ["--model", model, "--sparsity", 0.6, "--mode", mode, "--dense-fraction", 0.2]
    said = vsa("generate", "--prompt-file", "prompts.txt", *options, "--compile", "on", "-o", "on.mp4").err
    assert 0 < graphs.frame_count <= most
    assert "--compile off" in said
    assert "Compiling" not in vsa("generate", "a cat", *options, "-o", "auto.mp4").err
    assert np.array_equal(decode(tmp_path / "on-001.mp4"), decode(tmp_path / "auto.mp4"))


def test_a_comparison_compiles_the_dense_run_too_and_nothing_on_the_clock(
    vsa, wan, graphs, monkeypatch, tmp_path
):
    counts, timed_run = [], runs.timed_run

    def counting(*args):
        before, result = graphs.frame_count, timed_run(*args)
        counts.append((before, graphs.frame_count))
        return result

    monkeypatch.setattr(runs, "timed_run", counting)
    precisions = ["--precision", "native", "--precision", "int8"]
    vsa("compare", "cat", "--model", wan, "--compile=on", "--sparsity", 0.6, 0.8, 0.2, *precisions, "-oout")
    assert all(0 < before == after for before, after in counts) and len(counts) == 7
    assert graphs.frame_count <= 5  # the sparsities share their graphs
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert [run["label"] for run in report["runs"]][:2] == ["sparsity 0.6", "sparsity 0.6, int8"]
    assert [run["precision"] for run in report["runs"]] == ["native", "int8"] * 3
    assert len({run["psnr"] for run in report["runs"]}) == 6


@pytest.mark.parametrize(
    ("size", "passes", "repays"), [("1.3B", 100, True), ("1.3B", 3, False), ("14B", 40, True)]
)
def test_only_a_long_run_repays_compiling(wan, tmp_path, monkeypatch, size, passes, repays):
    for obstacle in "why_no_gain", "obstacle":  # as on a GPU
        monkeypatch.setattr(Compile, obstacle, lambda *_: None)
    options = ["--height", 480, "--width", 832, "--steps", passes, "--guidance", 1]
    options += ["--model", real_size_configs(wan, tmp_path / "model", size)]
    (tmp_path / "mine.json").write_text('{"compile": "on"}')
    for more, compiles in [
        ([], repays),
        (["--preset", "fast"], repays),
        (["--preset", "fast", "--compile", "on"], True),
        (["--preset", tmp_path / "mine.json"], True),
    ]:
        assert planned(*options, *more).compiled_if_faster(videos=1).compiles == compiles, more


def test_load_pipeline_compiles_and_rounds_and_an_adapter_does_not_keep_that(wan, graphs, tmp_path):
    def latents(pipe):
        return pipe("a cat", generator=torch.Generator().manual_seed(0), output_type="latent").frames

    native, rounded = (
        load_pipeline(wan, device="cpu"),
        load_pipeline(wan, device="cpu", precision="int8", compile=True),
    )
    want = latents(native)
    assert 1e-5 < (latents(rounded) - want).norm() / want.norm() < 1e-2
    assert graphs.frame_count > 0
    save_vsa(rounded, tmp_path / "adapter")
    assert "precision" not in rounded.transformer.config["_vsa"]
    assert torch.equal(latents(load_pipeline(wan, adapter=tmp_path / "adapter", device="cpu")), want)


def test_generate_names_the_precision(vsa, wan):
    assert "backend torch, int8" in vsa("generate", "a cat", "--model", wan, "--precision", "int8").out

import json
import sys
from functools import partial

import pytest
import torch
from accelerate.state import AcceleratorState
from diffusers import WanPipeline
from PIL import Image
from safetensors.torch import load_file

import evaluate_demo
import evaluate_indexer
import train_demo
from demo import evaluation
from demo import model as demo_model
from demo.clips import Painter
from demo.training import CaptureError
from vsa_backend import apply_vsa, save_vsa
from vsa_backend.models import gate_parameters
from vsa_pipelines.bench.workloads import Workload
from vsa_pipelines.demo.prompts import PROMPTS

WEIGHTS = "diffusion_pytorch_model.safetensors"


def train(stage, output, *options):
    toy = ["--size", "16", "--num-frames", "5", "--seconds", "1e-6", "--batch-size", "2", "--device", "cpu"]
    return train_demo.main([stage, "-o", str(output), *toy, *map(str, options)])


@pytest.fixture(scope="module", autouse=True)
def small_model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo_model, "_STEPS", 2)
        patch.setattr(demo_model, "build_transformer", partial(demo_model.build_transformer, 3, 1, 16))
        yield


@pytest.fixture
def four_prompts(monkeypatch):
    monkeypatch.setattr(evaluation, "PROMPTS", PROMPTS[:4])
    monkeypatch.setattr(evaluation, "sample", partial(evaluation.sample, labels=range(4)))


@pytest.fixture(scope="module")
def runs(small_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train("vae", root / "first")
    train("transformer", root / "second", "--start", root / "first/model")
    return root


def test_each_stage_writes_figures_and_a_sheet_and_keeps_the_other_network(runs):
    for stage in (runs / "first/vae", runs / "second/transformer"):
        figures = json.loads(stage.with_suffix(".json").read_text())
        assert figures["training"]["steps"] == 5
        assert [result["accuracy"]["all"] for result in figures["check"].values()] == [0] * 3  # untrained
        Image.open(stage.with_suffix(".png")).verify()
    torch.testing.assert_close(
        *(load_file(runs / run / "model/vae" / WEIGHTS) for run in ("first", "second"))
    )
    assert not any(str(runs) in path.read_text() for path in runs.rglob("*.json"))


def test_a_check_counts_and_names_the_clips_that_miss_their_prompt(tmp_path, four_prompts):
    painter, labels = Painter(64, 5), torch.tensor([0, 1, 2, 2])  # the four differ in direction alone
    clips = painter(labels, painter.random_midpoints(labels))
    (result,) = evaluation.score({"painted": clips}, tmp_path / "sheet.png").values()
    assert result["accuracy"] == {"colour": 1, "shape": 1, "direction": 0.75, "all": 0.75}
    assert result["wrong"] == {PROMPTS[3].caption: " ".join(PROMPTS[2])}


def test_stock_diffusers_loads_the_model_in_float32(runs):
    pipe = WanPipeline.from_pretrained(runs / "second/model")
    assert {network.dtype for network in (pipe.vae, pipe.transformer, pipe.text_encoder)} == {torch.float32}


def test_a_stage_continues_from_earlier_weights_and_saves_before_its_check(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(train_demo, "check_transformer", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("transformer", tmp_path, "--start", runs / "second/model", "--seed", 1)
    before, after = (load_file(run / "model/transformer" / WEIGHTS) for run in (runs / "second", tmp_path))
    assert 0 < max((before[name] - after[name]).abs().max() for name in before) < 0.01


def test_a_failed_capture_restarts_eagerly_and_says_so(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise CaptureError("a wait for the device")

    commands = []
    monkeypatch.setattr(train_demo, "train_vae", fail)
    monkeypatch.setattr(train_demo.subprocess, "call", lambda command: commands.append(command) or 7)
    assert train("vae", tmp_path) == 7
    assert commands[0][:3] == [sys.executable, train_demo.__file__, "vae"]
    assert commands[0][-1] == "--eager"
    assert "CAPTURE FAILED: a wait for the device" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stage", "output", "options", "message"),
    [
        ("vae", "first", [], "exists"),
        ("transformer", "new", [], "--start"),
        ("vae", "new", ["--seconds", "0"], "above 0"),
        ("vae", "new", ["--num-frames", "8"], "5, 9, 13"),
    ],
)
def test_mistakes_are_named_before_training(runs, capsys, stage, output, options, message):
    with pytest.raises(SystemExit):
        train(stage, runs / output, *options)
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:This video has fewer than")
def test_evaluation_tells_the_variants_apart(tmp_path, four_prompts, monkeypatch):
    pipe = demo_model.build_pipeline()
    for layer in (pipe.transformer.proj_out, pipe.transformer.blocks[0].attn1.to_out[0]):
        torch.nn.init.normal_(layer.weight)
    demo_model.save_weights(pipe, {"transformer"}, Painter(48, 5), tmp_path / "model")  # four tiles, one kept
    pipe = WanPipeline.from_pretrained(tmp_path / "model")
    apply_vsa(pipe, mode="vsa")
    for gate in gate_parameters(pipe.transformer).values():
        torch.nn.init.normal_(gate)
    save_vsa(pipe, tmp_path / "adapter")
    options = ["--model", tmp_path / "model", "--adapter", tmp_path / "adapter", "--device", "cpu"]
    monkeypatch.setattr(evaluation, "FAST_STEPS", 3)
    evaluate_demo.main(["-o", str(tmp_path), *map(str, options)])

    variants = json.loads((tmp_path / "evaluation.json").read_text())["variants"]
    assert list(variants) == [
        "dense",
        "dropped",
        "pooled",
        "grouped",
        "grouped, int8",
        "as timed",
        "fine-tuned",
        "dense, as many steps as fast",
        "fast",
    ]
    psnrs = {variants[name]["psnr"] for name in ("dropped", "pooled", "fine-tuned", "fast")}
    assert len(psnrs) == 4
    assert max(psnrs) < 60


@pytest.mark.filterwarnings("ignore:This video has fewer than")
def test_the_indexer_is_measured_on_prompts_that_it_never_saw(tmp_path, monkeypatch):
    def write_and_read(clips, *arguments):
        write_clips(clips, *arguments)
        trained_on.update(file.read_text().strip() for file in clips.glob("*.txt"))

    trained_on, write_clips = set(), evaluate_indexer.write_clips
    monkeypatch.setattr(evaluate_indexer, "write_clips", write_and_read)
    monkeypatch.setattr(evaluate_indexer, "WAN_480P", Workload("small", (5, 6, 9), heads=2))
    pipe = demo_model.build_pipeline()
    for layer in (pipe.transformer.proj_out, pipe.transformer.blocks[0].attn1.to_out[0]):
        torch.nn.init.normal_(layer.weight)
    demo_model.save_weights(pipe, {"transformer"}, Painter(48, 5), tmp_path / "model")
    options = f"-o {tmp_path} --model {tmp_path}/model --device cpu --clips 24 --steps 2 --learning-rate 1"
    try:
        evaluate_indexer.main(options.split())
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)

    report = json.loads((tmp_path / "indexer.json").read_text())
    assert (len(trained_on), len(trained_on | set(report["held_out"]))) == (24, 32)
    kept = report["mass_kept"]
    assert 0 < kept["indexer"] < kept["true_mass"] == max(kept.values()) < 1
    assert report["indexer"]["psnr"] != report["tile_means"]["psnr"]
    assert report["layer_480p_ms"].keys() == {"tile_means", "indexer"}

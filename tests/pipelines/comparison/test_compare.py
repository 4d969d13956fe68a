import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from tests import tiny
from tests.models.cases import train_indexers
from tests.pipelines.helpers import TINY, decode, planned, save
from vsa_backend.config import Settings
from vsa_backend.models import measure_error, settings_of
from vsa_backend.ops import stages
from vsa_pipelines.cli import build_parser
from vsa_pipelines.comparison.plots import _frame_spans, montage
from vsa_pipelines.comparison.quality import psnr, ssim
from vsa_pipelines.comparison.recording import Figures, Recorder
from vsa_pipelines.comparison.report import layers_to_keep_dense, summary
from vsa_pipelines.comparison.runs import Results, Score, SparseRun
from vsa_pipelines.generation import running
from vsa_pipelines.model.load import load
from vsa_pipelines.speedups.offload import Offload


@pytest.mark.draws
@pytest.mark.parametrize(("mode", "tiles"), [("auto", 2), ("pooled", 4)])
def test_compare_writes_its_video_report_and_plots(vsa, wan, tmp_path, mode, tiles):
    options = ["--model", wan, "--num-frames", 13, "--mode", mode, "--dense-layers", 0]
    finished = vsa("compare", "a $cat$", "--output", "out", *options, "--sparsity", 0.75, 0, "0,0.5")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["tiles"] == tiles
    sparse, dense, per_layer = report["runs"]
    assert [run["sparsity"] for run in report["runs"]] == [0.75, 0, [0, 0.5]]
    assert all(report[name] == sparse[name] for name in ("psnr", "ssim", "speedup"))
    assert report["speedup"] == pytest.approx(report["dense"]["seconds"] / sparse["seconds"])
    assert 0 < sparse["denoising_seconds"] < sparse["seconds"]
    assert sparse["psnr"] < dense["psnr"]
    assert sparse["mass_kept"] < per_layer["mass_kept"] < dense["mass_kept"] == 1
    assert per_layer["mass_kept_by_layer_and_step"][0] == [1, 1]
    assert sparse["worst_error"] > sparse["error"] > per_layer["error"] > dense["error"]
    assert f"{sparse['psnr']:.1f} dB" in finished.out
    assert decode(tmp_path / "out/comparison.mp4").shape == (13, 2 * (80 + 16), 2 * 96 + 4, 3)
    for name in ("error", "mass", "quality", "tiles"):
        with Image.open(tmp_path / f"out/{name}.png") as plot:
            assert np.asarray(plot).std() > 10

    # The same two videos, made apart from the command.
    jobs = [planned(*options, "--sparsity", value) for value in (0, 0.75)]
    videos = [running.make_video(job, load(job), "a $cat$")[0] for job in jobs]
    assert report["psnr"] == pytest.approx(psnr(*videos), abs=0.5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compare_runs_in_half_precision_over_two_transformers(vsa, tmp_path, device):
    model = save(tiny.tiny_wan_pipeline(attention_head_dim=64, boundary_ratio=0.9), tmp_path / "model")
    options = ["--model", model, "--num-frames", 9, "--device", device, "--dtype", "bfloat16"]
    vsa("compare", "a cat", "-o", "out", *options)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["machine"]["backend"] == ("triton" if device == "cuda" else "torch")
    assert all(0 < share < 1 for layer in report["runs"][0]["mass_kept_by_layer_and_step"] for share in layer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sparsity 0.5,0.7,0.9", "3 values between commas, and the model has 2 layers"),
        ("--tolerance 0.1 --mode pooled --sparsity 0.5", "--tolerance needs --mode grouped"),
        ("--tolerance 0.1 --mode grouped --mode vsa", "--mode vsa needs a --sparsity"),
    ],
)
def test_runs_that_cannot_be_made_are_refused_early(vsa, weightless, options, message):
    assert (
        message in vsa("compare", "a cat", "-o", "out", "--model", weightless, *options.split(), status=1).err
    )


def test_an_option_that_all_runs_share_is_refused_twice(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["compare", "a cat", "-o", "out", "--steps", "8", "--steps", "2"])
    assert "--steps: given twice" in capsys.readouterr().err


def test_the_last_value_of_a_machines_option_wins():
    args = build_parser().parse_args(["compare", "a cat", "-o", "out", "--device", "cpu", "--device", "cuda"])
    assert args.device == "cuda"


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("build", "mode", "calls_of_the_prompt"),
    [
        (tiny.tiny_wan_pipeline, "vsa", [0, 1, 4, 5]),
        (tiny.tiny_hunyuan_pipeline, "pooled", [0, 1, 2, 3]),
        (tiny.tiny_cogvideox_pipeline, "pooled", [0, 1, 2, 3]),
    ],
)
def test_mass_kept_is_the_dense_softmax_on_the_tiles_that_really_ran(
    tmp_path, monkeypatch, build, mode, calls_of_the_prompt, indexed
):
    model = save(build(), tmp_path, replace(TINY, text_length=None))
    job = planned(
        "--model", model, "--mode", mode, "--sparsity", 0.7, "--dense-layers", 0, "--dense-fraction", 0
    )
    shares = []

    def look(x, selection):
        text = {"text_tokens": x.text_tokens, "text_first": x.text_first, "text_mask": x.text_mask}
        shares.append(share_on_kept_tokens(x.q[-1], x.k[-1], x.grid, selection.to_mask()[-1], **text))

    pipe = load(job)
    recorder = Recorder(job, [settings_of(pipe)])
    if indexed:
        train_indexers(pipe.transformer)
    with recorder.watching(pipe):
        running.run(job, pipe, "a cat", "latent")
    watch_the_op(monkeypatch, look)
    running.run(job, pipe, "a cat", "latent")
    expected = np.reshape([shares[call] for call in calls_of_the_prompt], (2, 2)).T
    np.testing.assert_allclose(recorder.figures[0].mass_kept, expected, atol=1e-5)


def test_the_recorder_sees_the_groups_and_tiles_that_really_ran(tmp_path, monkeypatch):
    model = save(tiny.tiny_cogvideox_pipeline(), tmp_path, replace(TINY, text_length=None))
    job = planned("--model", model, "--sparsity", "0.5:0.7", "--dense-layers", 0, "--guidance", 1)
    shares, tiles = [], []

    def look(x, selection):
        text = x.text_tokens
        tiles.append(x.order[-1, :, text:].argsort() // 64)
        member = torch.nn.functional.one_hot(tiles[-1]).double()
        kept = member @ selection.to_mask()[-1].double() @ member.mT
        logits = torch.einsum("qhd,khd->hqk", x.q[-1, text:], x.k[-1]) / x.q.shape[-1] ** 0.5
        shares.append(1 - (logits.softmax(-1)[..., text:] * (1 - kept)).sum(-1).mean().item())

    pipe = load(job)
    recorder = Recorder(job, [settings_of(pipe)])
    with recorder.watching(pipe), measure_error(pipe) as rows:
        running.run(job, pipe, "a cat", "latent")
    watch_the_op(monkeypatch, look)
    running.run(job, pipe, "a cat", "latent")
    for name in ("error", "worst_error", "share_kept"):
        measured = np.reshape([getattr(row, name) for row in rows], (2, 2)).T
        np.testing.assert_allclose(getattr(recorder.figures[0], name), measured, atol=1e-5)
    np.testing.assert_allclose(recorder.figures[0].mass_kept, np.reshape(shares, (2, 2)).T, atol=1e-5)
    assert recorder.snapshot.tile_of_token.tolist() == tiles[3][0].tolist()


def watch_the_op(monkeypatch, look):
    """`look` gets the inputs of each call that attends, and the tiles that it attends to."""
    stock = stages._problem

    def spy(x):
        problem = stock(x)
        look(x, problem.selection)
        return problem

    monkeypatch.setattr(stages, "_problem", spy)


def share_on_kept_tokens(q, k, grid, kept, *, text_tokens, text_first, text_mask):
    is_video = torch.ones(len(q), dtype=torch.bool)
    is_video[slice(text_tokens) if text_first else slice(math.prod(grid), None)] = False
    logits = torch.einsum("qhd,khd->hqk", q[is_video].double(), k.double()) / q.shape[-1] ** 0.5
    if text_mask is not None:
        logits[..., ~is_video] = logits[..., ~is_video].masked_fill(~text_mask[-1], -math.inf)
    tile = np.ravel_multi_index(np.indices(grid).reshape(3, -1) // 4, [math.ceil(size / 4) for size in grid])
    return 1 - (logits.softmax(-1)[..., is_video] * ~kept[:, tile][:, :, tile]).sum(-1).mean().item()


def test_psnr_and_ssim_match_their_definitions():
    random = np.random.default_rng(0)
    video = random.integers(0, 200, (2, 14, 17, 3), np.uint8)
    assert psnr(video, video + 5) == pytest.approx(20 * math.log10(255 / 5))
    assert (psnr(video, video), ssim(video, video)) == (100, pytest.approx(1))

    noisy = video + random.integers(0, 56, video.shape, np.uint8)
    x, y = (sliding_window_view(frames / 255, (11, 11), axis=(1, 2)) for frames in (video, noisy))
    weights = np.exp(-((np.indices((11, 11)) - 5) ** 2).sum(0) / (2 * 1.5**2))

    def mean(windows):
        return (windows * weights).sum((-1, -2), keepdims=True) / weights.sum()

    dx, dy = x - mean(x), y - mean(y)
    above = (2 * mean(x) * mean(y) + 1e-4) * (2 * mean(dx * dy) + 9e-4)
    below = (mean(x) ** 2 + mean(y) ** 2 + 1e-4) * (mean(dx**2) + mean(dy**2) + 9e-4)
    assert ssim(video, noisy) == pytest.approx((above / below).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("by_layer", "suggested"),
    [
        ([0.8, 0.75, 0.85, 0.8], []),
        ([0.8, 0.8, 0.5, 0.8], [2]),
        ([0.5, 0.9, 0.9, 0.6, 0.9, 0.9, 0.9, 0.4], [0, 7]),  # a quarter at most, the worst first
    ],
)
def test_layers_that_stand_out_are_suggested(by_layer, suggested):
    assert layers_to_keep_dense(np.array(by_layer)[:, None]) == suggested


@pytest.mark.parametrize(
    ("dense_seconds", "min_psnr", "verdict"),
    [
        (4, 24, "--sparsity 0.9"),
        (4, 26, "--mode grouped --sparsity 0.5,0"),
        (0.5, 31, "No setting holds 31 dB"),
    ],
)
def test_the_summary_names_the_fastest_setting_whose_worst_prompt_holds(dense_seconds, min_psnr, verdict):
    def run(sparsity, psnrs, seconds):
        settings = Settings(sparsity, "grouped", 0, 0, "torch")
        scores = [Score(value, 0.9, seconds, seconds) for value in psnrs]
        return SparseRun(f"{sparsity}", settings, Figures(*np.full((4, 2, 1), 0.5)), scores)

    runs = [run((0.5, 0), (30, 40), 2), run(0.9, (25, 35), 1)]
    lines = summary(Results(runs, None, None, [Score(100, 1, dense_seconds, 1)] * 2), min_psnr)
    assert lines[3].split()[1:5] == ["30.0", "dB", "25.0", "dB"]
    assert verdict in lines[-1]
    assert ("Dense attention was faster" in lines[-2]) == (dense_seconds < 1)


@pytest.mark.draws
def test_several_prompts_and_modes(vsa, wan, tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\na dog")
    options = ["--model", wan, "--num-frames", 9, "--sparsity", 0.5, "--dense-layers", 0]
    modes = ["--mode", "grouped", "--mode", "vsa", "--tolerance", "0.01:0.5"]
    finished = vsa("compare", "--prompt-file", "prompts.txt", "-o", "both", *modes, "--min-psnr", 1, *options)
    both = json.loads((tmp_path / "both/report.json").read_text())
    assert [(run["label"], run["dense_fraction"], run["tolerance"]) for run in both["runs"]] == [
        ("grouped, sparsity 0.5", 0.2, None),
        ("grouped, tolerance 0.01:0.5", 0, "0.01:0.5"),
        ("vsa, sparsity 0.5", 0, None),
    ]
    assert both["fastest_holding"] == max(both["runs"], key=lambda run: run["speedup"])["label"]
    assert "The fastest setting that holds 1 dB" in finished.out

    vsa("compare", "a dog", "-o", "one", "--mode", "vsa", *options)
    run, alone = both["runs"][2], json.loads((tmp_path / "one/report.json").read_text())
    assert run["psnr_by_prompt"][1] == pytest.approx(alone["psnr"])
    assert (run["psnr"], run["worst_psnr"]) == (np.mean(run["psnr_by_prompt"]), min(run["psnr_by_prompt"]))
    by_prompt = np.min([run["psnr_by_prompt"] for run in both["runs"]], 0)
    assert both["prompt"] == both["prompts"][by_prompt.argmin()]


def test_the_montage_keeps_the_order_of_its_videos():
    videos = [np.full((1, 32, 64, 3), value, np.uint8) for value in (10, 20, 30)]
    assert montage(videos, ["a", "b", "c"])[0, -1, [0, 100, -1], 0].tolist() == [10, 20, 30]


@pytest.mark.parametrize(
    ("num_frames", "token_frames", "last_frames"),
    [(1, 1, [0]), (33, 9, [12, 28, 32]), (81, 11, [24, 56, 80]), (57, 8, [24, 56])],
)
def test_a_tile_is_drawn_over_the_frames_that_it_covers(num_frames, token_frames, last_frames):
    assert [span[-1] for span in _frame_spans(num_frames, token_frames, 4)] == last_frames


def test_speed_ups_join_an_offloaded_pipeline_after_runs_in_several_modes(vsa, wan, tmp_path, monkeypatch):
    monkeypatch.setattr(Offload, "settled", lambda offload, target: offload)  # as on a GPU
    options = "--offload=sequential", "--quantize=fp8", "--num-frames=1", "--steps=1", "-oout"
    modes = "--mode=vsa", "--mode=grouped", "--sparsity=0.5", "--tolerance=0.1"
    vsa("compare", "a cat", "--model", wan, *options, *modes)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["quantize"] == "fp8" and [run["psnr"] < 100 for run in report["runs"]] == [True] * 3

"""`--preset`, and the speed-ups that it chooses among."""

import json
from dataclasses import replace

import av
import numpy as np
import pytest
import torch

from tests import FIXTURES, tiny
from tests.pipelines.helpers import decode, planned, save, without_weights
from vsa_backend import Ramp
from vsa_backend.models import settings_of
from vsa_pipelines import load_pipeline
from vsa_pipelines.presets import FAST, read_preset
from vsa_pipelines.request import Request
from vsa_pipelines.speedups.applying import choose

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")

PRESET = FIXTURES / "preset_v2" / "preset.json"


def test_a_video_records_its_preset_as_options_that_make_it_again(vsa, wan, tmp_path):
    finished = vsa(
        "generate", "a cat", "--model", wan, "--preset", PRESET, "--decode", "fast", "-o", "first.mp4"
    )
    assert "--sparsity 0.25:0.75 --mode grouped" in finished.err and "--cache taylor:2" in finished.err
    assert "8 of 12 passes run" in finished.out
    with av.open(str(tmp_path / "first.mp4")) as container:
        record = json.loads(container.metadata["comment"])
    options = record["options"]
    assert (record["preset"], options["model"]) == (PRESET.name, wan.name)
    options["model"] = wan
    assert [options[name] for name in ("cache", "quantize", "decode")] == ["taylor:2", "fp8", "fast"]
    vsa("generate", "a cat", *(f"--{k.replace('_', '-')}={v}" for k, v in options.items()), "-o", "again.mp4")
    assert np.array_equal(decode(tmp_path / "first.mp4"), decode(tmp_path / "again.mp4"))


def test_a_comparisons_dense_run_has_no_cache_and_no_fp8(vsa, wan, tmp_path):
    def psnr(*options):
        vsa(
            "compare",
            "a cat",
            "--model",
            wan,
            "--sparsity=0",
            "--steps=4",
            "--num-frames=5",
            *options,
            "-oout",
        )
        return json.loads((tmp_path / "out/report.json").read_text())["psnr"]

    assert max(psnr("--cache=taylor"), psnr("--quantize=fp8")) < 60 < psnr()


def test_fast_says_what_it_leaves_out_and_a_short_run_starts_dense(vsa, wan):
    finished = vsa("generate", "a cat", "--model", wan, "--preset", "fast", "--steps", 3, "--num-frames", 1)
    assert "leaves out quantize: it saves time only on a GPU" in finished.err
    assert "--dense-fraction 0.01 --dense-layers 2 --precision int8\n" in finished.err  # and no --cache
    assert "Dense steps: 1 of only 3" in finished.err and "int8, 6 of 6 passes run" in finished.out


@pytest.mark.filterwarnings("ignore:preset fast leaves out")
@pytest.mark.parametrize(
    ("given", "want"),
    [
        ({}, (Ramp(0.625, 0.9375), None, 0, 2)),
        ({"tolerance": 0.1, "dense_layers": 1}, (None, 0.1, 0, 1)),
        ({"mode": "vsa"}, (0.875, None, 0, 0)),
    ],
)
def test_fast_gives_way_to_arguments_and_to_gates(wan, given, want):
    got = settings_of(load_pipeline(wan, device="cpu", preset="fast", **given))
    assert (got.sparsity, got.tolerance, got.dense_fraction, got.dense_layers) == want
    assert got.precision == "int8"


@pytest.mark.parametrize(
    ("capability", "left_out"), [((9, 0), {"compile"}), ((8, 0), {"compile", "quantize"})]
)
def test_fast_on_a_gpu(weightless, monkeypatch, capability, left_out):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    for check in (
        "fuse.device_obstacle",
        "compile.device_obstacle",
        "compile.build_obstacle",
        "quantize._trial_failure",
    ):
        monkeypatch.setattr(f"vsa_pipelines.speedups.{check}", lambda *_, **__: None)
    target = replace(planned("--model", weightless).target, device=torch.device("cuda"))
    got = choose(target, FAST, Request())
    assert FAST.request.speedups.stated().keys() - got.chosen.keys() == got.left_out.keys() == left_out
    if "quantize" in left_out:
        with pytest.raises(ValueError, match="FP8 needs an NVIDIA GPU from Ada"):
            choose(target, FAST, Request.of(quantize="fp8"))


def test_fast_decoding_is_close_and_leaves_encoding_alone():
    stock, fast = (load_pipeline("demo", device="cpu", decode=way).vae for way in ("native", "fast"))
    torch.manual_seed(0)
    with torch.no_grad():
        video = torch.rand(1, 3, 1, 1, 1).expand(1, 3, 5, 32, 32)
        latents = stock.encode(video).latent_dist.mean
        assert torch.equal(fast.encode(video.to(fast.dtype)).latent_dist.mean, latents)
        want, got = stock.decode(latents).sample, fast.decode(latents).sample
    assert got.dtype == torch.float32 and 0 < (got - want).norm() / want.norm() < 0.05


def test_a_cache_that_cannot_work_is_refused_as_an_option_and_left_out_of_a_preset(vsa, tmp_path):
    without_weights(save(tiny.tiny_wan_vace_pipeline(), tmp_path / "vace"), tmp_path / "model")
    for cache in "sea", "first-block":
        said = vsa("generate", "a cat", "--model", "model", "--cache", cache, status=1).err
        assert f"--cache {cache} cannot be used" in said and "WanVACEPipeline" in said
    (tmp_path / "sea.json").write_text('{"cache": "sea"}')
    speedups = planned("--model", "model", "--preset", "sea.json").speedups
    assert "cache" not in speedups.chosen and "WanVACEPipeline" in speedups.left_out["cache"]


def test_a_version_1_defaults_file_is_a_preset():
    path = FIXTURES / "defaults_v1" / "vsa_defaults.json"
    preset = read_preset(path)
    assert {"format_version": 1, **preset.request.stated()} == json.loads(path.read_text())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        ('{"quantise": "fp8"}', "unknown setting 'quantise'"),
        ('{"compile": true}', "compile must be 'on' or 'off'"),
        ('{"cache": ["taylor"]}', "cache must be"),
        ('{"sparsity": 0.5, "tolerance": 0.1}', "not both"),
        ('{"mode": "vsa", "tolerance": 0.1}', "needs mode 'grouped'"),
        ('{"sparsity": [0.5, 0.5, 0.5]}', "has 3 values"),
    ],
)
def test_a_bad_preset_is_refused_before_loading(vsa, weightless, tmp_path, content, message):
    if content is not None:
        (tmp_path / "preset.json").write_text(content)
    assert message in vsa("generate", "a cat", "--model", weightless, "--preset", "preset.json", status=1).err

import json
import os
import re
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from diffusers import WanPipeline

from tests.pipelines.helpers import decode, save
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, save_vsa
from vsa_backend.models import gate_parameters
from vsa_pipelines import demo, load_pipeline
from vsa_pipelines.presets import write_defaults
from vsa_pipelines.request import Request
from vsa_pipelines.video import write_video

CALL = {"height": 80, "width": 96, "num_frames": 17, "num_inference_steps": 2, "guidance_scale": 2.0}
CALL |= {"max_sequence_length": 16}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, mode="vsa", sparsity=0.5)
    for gate in gate_parameters(pipe.transformer).values():
        gate.data.normal_(generator=seeded())
    folder = tmp_path_factory.mktemp("trained") / "adapter"
    save_vsa(pipe, folder)
    write_defaults(folder, Request.of(num_frames=9, text_length=12))
    return pipe, folder


def test_the_command_writes_what_the_one_liner_makes_and_says_what_it_did(vsa, wan, tmp_path):
    options = ["--seed", 3, "--negative-prompt", "dog", "--guidance", 4, "--sparsity", 0.7]
    finished = vsa("generate", "a cat", "--model", wan, "-o", "new/cat.mp4", *options)
    assert "height 80, width 96, 17 frames at 8 fps; 2 steps, guidance 4, seed 3; on cpu" in finished.err
    assert "2/2" in finished.err  # the progress bar
    assert re.fullmatch(
        r"Wrote new.cat.mp4: mode grouped, 1 of 3 tiles kept \(first 1 step and 1 layer dense\), "
        r"backend torch, 4 of 4 passes run in 1 dense and 1 sparse steps, [\d.]+ s, peak memory [\d.]+ GiB\n",
        finished.out,
    )
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, sparsity=0.7)
    frames = pipe("a cat", "dog", generator=seeded(3), **CALL | {"guidance_scale": 4.0}).frames[0]
    write_video(frames, tmp_path / "expected.mp4", 8)
    assert np.array_equal(decode(tmp_path / "new/cat.mp4"), decode(tmp_path / "expected.mp4"))


def test_a_loaded_pipeline_is_stock_with_the_models_defaults(wan, tmp_path):
    pipe = load_pipeline(wan, sparsity=0, device="cpu")
    latents = pipe("a cat", generator=seeded(), output_type="latent").frames
    expected = tiny_wan_pipeline()("a cat", generator=seeded(), output_type="latent", **CALL).frames
    torch.testing.assert_close(latents, expected, atol=1e-4, rtol=1e-4)
    assert pipe("a cat", None, 32, output_type="latent").frames.shape[2:] == (5, 4, 12)
    assert isinstance(pipe, WanPipeline)
    pipe.save_pretrained(tmp_path)
    assert WanPipeline.load_config(tmp_path)["_class_name"] == "WanPipeline"


def test_each_line_of_a_prompt_file_gives_the_video_of_a_run_alone(vsa, wan, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a cat\r\n\r\n  a dog \r\n".encode("utf-16"))
    options = ["--model", wan, "--num-frames", 5, "--steps", 1]
    vsa("generate", "--prompt-file", "prompts.txt", "-o", "out.mp4", *options)
    vsa("generate", "a dog", *options)
    cat, dog, alone = (decode(tmp_path / name) for name in ("out-001.mp4", "out-002.mp4", "video-001.mp4"))
    assert np.array_equal(dog, alone)
    assert not np.array_equal(cat, dog)


def test_an_adapter_brings_its_gates_sparsity_and_sizes(wan, adapted):
    trained, adapter = adapted
    pipe = load_pipeline(wan, adapter=adapter, device="cpu")
    call = CALL | {"num_frames": 9, "max_sequence_length": 12}
    expected = trained("a cat", generator=seeded(), output_type="latent", **call).frames
    torch.testing.assert_close(pipe("a cat", generator=seeded(), output_type="latent").frames, expected)


def test_an_adapter_for_another_model_is_refused(vsa, adapted, tmp_path):
    other = save(tiny_wan_pipeline(num_layers=3), tmp_path / "other")
    finished = vsa("generate", "a cat", "--model", other, "--adapter", adapted[1], status=1)
    assert "does not fit this model: layers" in finished.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ([], "mode vsa, 2 of 4"),
        (["--sparsity", 0.25], "mode vsa, 3 of 4"),
        (["--mode", "pooled"], "mode pooled, 1 of 8"),
        (["--mode", "grouped"], "mode grouped, 1 of 3"),
    ],
)
def test_with_no_model_the_demo_and_its_adapter_run(vsa, wan, adapted, monkeypatch, options, kept):
    monkeypatch.setattr(demo, "MODEL", wan)
    monkeypatch.setattr(demo, "ADAPTER", adapted[1])
    finished = vsa("generate", "a red circle", "--steps", 2, *options)
    assert demo.DESCRIPTION in finished.err
    assert ("with its VSA adapter" in finished.err) == ("mode vsa" in kept)
    assert kept in finished.out


def test_what_will_be_ignored_is_said(vsa, wan):
    options = ["--model", wan, "--num-frames", 1, "--guidance", 1, "--negative-prompt", "dog"]
    finished = vsa("generate", "a" * 20, "--offload", "model", *options)
    assert "model offload is left out" in finished.err
    assert "--negative-prompt has no effect" in finished.err
    assert "the prompt is 22 tokens, and the model reads the first 16" in finished.err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "vsa_pipelines", "generate", "--help"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    finished = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "--num-frames" in finished.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "diffusers", "transformers", "numpy", "av", "matplotlib"}


@pytest.mark.gpu
def test_every_offload_runs_the_kernels_and_gives_the_same_video(vsa, tmp_path, monkeypatch):
    """An offloaded norm is not fused and rounds once more, so here none is fused."""
    monkeypatch.setattr("vsa_backend.models.processor._is_plain_rms_norm", lambda norm: False)
    model, videos = save(tiny_wan_pipeline(attention_head_dim=64), tmp_path / "model"), []
    monkeypatch.setattr(
        "vsa_pipelines.generation.writer.write_video",
        lambda frames, *_: videos.append(np.concatenate([*frames], dtype=float)),
    )
    for offload in ("auto", "model", "group", "sequential"):
        options = [
            "--model",
            model,
            "--device",
            "cuda",
            "--offload",
            offload,
            "--mode",
            "vsa",
            "--fuse",
            "off",
        ]
        assert "backend triton" in vsa("generate", "a cat", "-o", "out.mp4", *options).out
    assert [np.abs(video - videos[0]).mean() for video in videos] == pytest.approx([0] * 4, abs=0.1)


def test_a_tolerance_is_recorded_and_ends_with_what_it_came_to(vsa, wan, tmp_path):
    finished = vsa("generate", "a cat", "--model", wan, "--tolerance", "0.1:0.5", "-o", "out.mp4")
    with av.open(str(tmp_path / "out.mp4")) as container:
        options = json.loads(container.metadata["comment"])["options"]
    assert (options["tolerance"], options["dense_fraction"], "sparsity" in options) == ("0.1:0.5", 0, False)
    share, error = re.search(r"Kept (\d+)% .* was ([\d.]+) \(", finished.out.splitlines()[-1]).groups()
    assert 50 < int(share) < 100  # the first of two layers is dense
    assert 0 < float(error) < 0.5

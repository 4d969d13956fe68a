import shutil
from importlib import metadata

import huggingface_hub
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.pipelines.helpers import edit_json, read_prompts, without_weights
from vsa_pipelines.commands._options import _budget as budget
from vsa_pipelines.console import UserError
from vsa_pipelines.model.geometry import Geometry


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--num-frames", 80],
            "--num-frames 80 does not suit this model, which needs a multiple of 4, plus 1: use 77 or 81",
        ),
        (["--width", 100], "use 96 or 112"),
        (["--height", 8], "multiple of 16: use 16."),
        (["--height", 4096], "has positions for 128"),
        (["--num-frames", 0], "--num-frames must be a whole number above 0"),
        (["--fps", "nan"], "--fps must be a number"),
        (["--seed", -1], "--seed must be"),
        (["--dense-fraction", 20], "--dense-fraction is the share"),
        (["-o", "file/out.mp4"], "cannot write to file"),
        (["-o", "out.gif"], "written as mp4"),
        (["--device", "gpu"], "'gpu' is not a device"),
        (["--device", "cuda:99"], "there is no device cuda:99"),
        (["--adapter", "nowhere"], "no adapter at nowhere"),
        (["--image", "file"], "cannot read file as an image"),
        (["--control-video", "file"], "needs a Wan VACE model"),
        (["--sampler", "fastwan", "--steps", 4], "exactly 3 steps"),
        (["--model", "."], "it has no model_index.json"),
        (["--model", "./typo"], "there is no folder ./typo"),
    ],
)
def test_a_mistake_is_one_line_before_any_weights_load(vsa, weightless, tmp_path, options, message):
    (tmp_path / "file").write_text("text")
    finished = vsa("generate", "a cat", "--model", weightless, *options, status=1)
    assert message in finished.err
    assert len(finished.err.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("sparsity", ["90", "-0.1", "1", "nan", "0.5,", "most"])
def test_sparsity_is_the_share_dropped(vsa, sparsity):
    assert "share of tiles dropped" in vsa("generate", "a cat", f"--sparsity={sparsity}", status=2).err


@given(st.lists(st.floats(0, 1, exclude_max=True), min_size=2))
def test_a_sparsity_for_each_layer_is_read_exactly(values):
    assert budget("sparsity")(", ".join(map(str, values))) == tuple(values)


@pytest.mark.parametrize(("content", "message"), [(b" \n\n", "is empty"), (b"\x89PNG\0\0", "not plain text")])
def test_an_unusable_prompt_file(vsa, tmp_path, content, message):
    (tmp_path / "prompts.txt").write_bytes(content)
    assert message in vsa("generate", "--prompt-file", "prompts.txt", status=1).err


def test_pasted_text_reads_as_typed_text(tmp_path):
    (tmp_path / "prompts.txt").write_text("un\u00a0cafe\u0301", encoding="utf-8")
    assert read_prompts(tmp_path / "prompts.txt") == ["un café"]


def test_another_kind_of_pipeline_is_named(vsa, wan, tmp_path):
    edit_json(without_weights(wan, tmp_path / "flux") / "model_index.json", _class_name="FluxPipeline")
    assert "flux is a FluxPipeline" in vsa("generate", "a cat", "--model", "flux", status=1).err


def test_a_model_that_the_hub_lacks(vsa, monkeypatch):
    def missing(*_, **__):
        raise OSError("404 Client Error.\n\nA page of detail.")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", missing)
    finished = vsa("generate", "a cat", "--model", "someone/typo", status=1)
    assert "no folder someone/typo" in finished.err
    assert finished.err.endswith("404 Client Error.\n")


@pytest.mark.parametrize("fault", ["pickled", "cut short"])
def test_weights_must_be_whole_safetensors(vsa, wan, tmp_path, fault):
    weights = shutil.copytree(wan, tmp_path / "model") / "transformer/diffusion_pytorch_model.safetensors"
    if fault == "pickled":
        torch.save(load_file(weights), weights.with_suffix(".bin"))
        weights.unlink()
    else:
        weights.write_bytes(weights.read_bytes()[:-100])
    assert (
        "must be complete and have safetensors" in vsa("generate", "a cat", "--model", "model", status=1).err
    )


@given(st.integers(1, 2000), st.integers(1, 2000), st.integers(1, 200), st.floats(0.2, 5))
def test_every_size_that_is_suggested_is_accepted(height, width, num_frames, aspect):
    geometry = Geometry((4, 16, 16), (1, 2, 2), (4, 32, 32))
    sizes = {"height": height, "width": width, "num_frames": num_frames}
    try:
        geometry.check(**sizes)
    except UserError as error:
        for sentence in str(error).split("--")[1:]:
            name, nearest = sentence.split()[0].replace("-", "_"), int(sentence.split()[-1].rstrip("."))
            assert 0 < nearest - sizes[name] < 32
            sizes[name] = nearest
    geometry.check(**sizes)
    geometry.check(*geometry.size_like(aspect, height * width), 1)


@pytest.mark.parametrize(("version", "refused"), [("0.37.0", True), ("0.43.0.dev0", False)])
def test_the_commands_name_the_diffusers_that_they_need(vsa, monkeypatch, version, refused):
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "diffusers" else "99")
    said = vsa("generate", "", status=1).err
    assert ('pip install "diffusers>=0.43"\n' in said) == refused

"""A run says what it takes from each input, and what it leaves."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests import tiny
from tests.pipelines.generation.test_recipes import write_lora
from tests.pipelines.helpers import TINY, decode, edit_json, save, without_weights
from tests.pipelines.model.stored import write
from vsa_pipelines.video import write_video

SMALL = replace(TINY, height=32, width=32, num_frames=1, steps=1)


@pytest.mark.parametrize(
    ("option", "class_name"), [("--video", "WanPipeline"), ("--control-video", "WanVACEPipeline")]
)
@pytest.mark.parametrize(
    ("num_frames", "advice"),
    [(81, "the last 19 are left out. --num-frames 97 keeps the most."), (97, "the last 3 are left out.\n")],
)
def test_the_frames_left_of_a_video_are_counted(vsa, wan, tmp_path, option, class_name, num_frames, advice):
    edit_json(without_weights(wan, tmp_path / "model") / "model_index.json", _class_name=class_name)
    write_video(np.zeros((100, 16, 16, 3)), tmp_path / "long.mp4", 8)
    options = "--model=model", option, "long.mp4", "--num-frames", num_frames, "--height=16", "--width=16"
    assert f"long.mp4 has 100 frames at 8 fps, and {advice}" in vsa("generate", "cat", *options, status=1).err


@pytest.mark.parametrize("num_frames", [9, 17])
def test_cogvideox_15_redraws_a_video_of_its_usual_lengths(vsa, tmp_path, num_frames):
    settings = replace(SMALL, num_frames=num_frames, steps=2)
    model = save(tiny.tiny_cogvideox_pipeline(patch_size_t=2), tmp_path / "model", settings)
    write_video(np.zeros((num_frames, 32, 32, 3)), tmp_path / "source.mp4", 8)
    vsa("generate", "a cat", "--model", model, "--video", "source.mp4", "-o", "out.mp4")
    assert len(decode(tmp_path / "out.mp4")) == num_frames


def test_a_negative_prompt_that_is_cut_is_reported(vsa, wan):
    options = "a cat", "--model", wan, "--num-frames=1", "--steps=1", "--negative-prompt", "x" * 20
    assert (
        "the negative prompt is 22 tokens, and the model reads the first 16" in vsa("generate", *options).err
    )


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_truncated_image_in_the_first_row_fails_that_row_alone(vsa, tmp_path, suffix):
    model = save(tiny.tiny_wan_pipeline(expand_timesteps=True), tmp_path / "model", SMALL)
    whole = tmp_path / f"whole.{suffix}"
    Image.effect_noise((64, 64), 50).save(whole)
    (tmp_path / f"cut.{suffix}").write_bytes(whole.read_bytes()[:1000])
    (tmp_path / "p.csv").write_text(f"prompt,image,output\na cat,cut.{suffix},cat\na dog,{whole.name},dog")
    said = vsa("generate", "--prompt-file=p.csv", "--model", model, "-o", "out/", status=1).err
    assert f"cut.{suffix} as an image" in said
    assert [path.name for path in (tmp_path / "out").glob("*.mp4")] == ["dog.mp4"]


def test_each_file_of_weights_is_printed_with_its_expert_and_scale(vsa, tmp_path):
    model = save(tiny.tiny_wan_pipeline(boundary_ratio=0.9), tmp_path / "model", SMALL)
    write_lora(tmp_path / "style.safetensors", tiny.tiny_wan_transformer())
    write(tmp_path / "wan.safetensors", tiny.tiny_wan_transformer().state_dict())
    files = "--lora=high=style.safetensors:0.5", "--transformer=low=wan.safetensors"
    said = vsa("generate", "a cat", "--model", model, *files).err
    assert "LoRA: style.safetensors in the high-noise expert at scale 0.5" in said
    assert "Transformer: wan.safetensors in the low-noise expert" in said

from dataclasses import replace
from functools import partial

import diffusers
import numpy as np
import pytest
from diffusers import AutoencoderKLCosmos, CosmosTextToWorldPipeline, EDMEulerScheduler
from diffusers.pipelines.cosmos import pipeline_cosmos_text2world, pipeline_cosmos_video2world
from PIL import Image
from transformers import T5EncoderModel

from tests import tiny
from tests.pipelines.helpers import TINY, decode, edit_json, planned, save, without_weights
from tests.tiny.parts import letter_tokenizer, t5_encoder
from vsa_pipelines import load_pipeline
from vsa_pipelines.model.conditions import read_image
from vsa_pipelines.request import Video
from vsa_pipelines.video import write_video

# Each makes the grid 3x7x5 or, with two latent frames to a token, 2x7x5: two tiles.
SMALL = Video(height=112, width=80, num_frames=9, steps=2)
IMAGE = ["--image", "first.png", "--height", 112]


@pytest.mark.parametrize(
    ("build", "defaults", "options"),
    [
        (tiny.tiny_wan_i2v_pipeline, SMALL, IMAGE),
        (partial(tiny.tiny_wan_pipeline, expand_timesteps=True), SMALL, IMAGE),
        (partial(tiny.tiny_wan_pipeline, boundary_ratio=0.9), SMALL, []),
        (tiny.tiny_wan22_i2v_pipeline, SMALL, IMAGE),
        (tiny.tiny_wan_vace_pipeline, SMALL, [*IMAGE, "--control-video", "control.mp4"]),
        (tiny.tiny_hunyuan_pipeline, SMALL, []),
        (tiny.tiny_hunyuan15_pipeline, SMALL, []),
        (tiny.tiny_cogvideox_pipeline, SMALL, []),
        (partial(tiny.tiny_cogvideox_pipeline, use_rotary_positional_embeddings=False), SMALL, []),
        (partial(tiny.tiny_cogvideox_pipeline, patch_size_t=2), SMALL, []),
        (tiny.tiny_ltx_pipeline, replace(SMALL, height=224, width=160, num_frames=17), []),
    ],
    ids=[
        "i2v",
        "ti2v",
        "a14b",
        "a14b-i2v",
        "vace",
        "hunyuan",
        "hunyuan15",
        "cogvideox",
        "cogvideox2b",
        "cogvideox15",
        "ltx",
    ],
)
def test_each_family_makes_a_video_of_the_size_asked_for(vsa, tmp_path, build, defaults, options):
    Image.new("RGB", (50, 40), "red").save(tmp_path / "first.png")
    write_video(np.zeros((9, 40, 50, 3)), tmp_path / "control.mp4", 16)
    model = save(build(), tmp_path / "model", defaults)
    finished = vsa("generate", "a cat", "--model", model, "--sparsity", 0.5, "-o", "out.mp4", *options)
    assert "1 of 2 tiles kept" in finished.out
    assert decode(tmp_path / "out.mp4").shape == (defaults.num_frames, defaults.height, defaults.width, 3)


def ltx_under_the_name_of_later_releases():
    return diffusers.LTXConditionPipeline(**tiny.tiny_ltx_pipeline().components)


LTX = replace(SMALL, height=224, width=160, num_frames=17, text_length=8)


@pytest.mark.parametrize(
    ("build", "defaults"),
    [
        (tiny.tiny_ltx_pipeline, LTX),
        (ltx_under_the_name_of_later_releases, LTX),
        (tiny.tiny_ltx2_pipeline, LTX),
        (tiny.tiny_cogvideox_i2v_pipeline, SMALL),
        (tiny.tiny_hunyuan_i2v_pipeline, replace(SMALL, text_length=256)),
        (tiny.tiny_hunyuan15_i2v_pipeline, SMALL),
    ],
    ids=["ltx", "ltx-condition", "ltx-2", "cogvideox", "hunyuan", "hunyuan15"],
)
def test_each_family_starts_from_an_image(vsa, tmp_path, build, defaults):
    model = save(build(), tmp_path / "model", defaults)
    for colour in ("red", "blue"):
        Image.new("RGB", (50, 70), colour).save(tmp_path / "first.png")
        vsa(
            "generate",
            "a cat",
            "--model",
            model,
            "--image",
            "first.png",
            "--sparsity",
            0.5,
            "-o",
            f"{colour}.mp4",
        )
    red, blue = decode(tmp_path / "red.mp4"), decode(tmp_path / "blue.mp4")
    assert red.shape == (defaults.num_frames, defaults.height, defaults.width, 3)
    assert not np.array_equal(red, blue)


def test_ltxs_later_releases_need_no_image(vsa, tmp_path):
    model = save(ltx_under_the_name_of_later_releases(), tmp_path / "model", LTX)
    assert "1 of 2 tiles kept" in vsa("generate", "a cat", "--model", model, "--sparsity", 0.5).out


@pytest.mark.parametrize("build", [tiny.tiny_wan_pipeline, tiny.tiny_cogvideox_pipeline])
def test_a_video_is_redrawn_in_its_own_shape(vsa, tmp_path, build):
    model = save(build(), tmp_path / "model", replace(SMALL, steps=4, fps=8))
    for shade in (0, 1):
        write_video(np.full((9, 50, 70, 3), float(shade)), tmp_path / "source.mp4", 8)
        options = ["--model", model, "--video", "source.mp4", "--strength", 0.5]
        assert "2/2" in vsa("generate", "a cat", *options, "-o", f"{shade}.mp4").err
    dark, light = decode(tmp_path / "0.mp4"), decode(tmp_path / "1.mp4")
    assert dark.shape == (9, 80, 112, 3)
    assert not np.array_equal(dark, light)
    vsa("compare", "a cat", *options, "-o", "out")
    assert "leaves none" in vsa("generate", "a cat", *options, "--strength", 0.1, status=1).err


class MockGuardrail:
    def to(self, *_):
        return self

    def check_text_safety(self, prompt):
        return prompt != "refused"

    def check_video_safety(self, video):
        return video


def test_cosmos_runs_through_its_guardrail(vsa, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline_cosmos_text2world, "CosmosSafetyChecker", MockGuardrail)
    (tmp_path / "cosmos_guardrail.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    widths = {"encoder_block_out_channels": (8, 8, 8, 8), "decode_block_out_channels": (8, 8, 8, 8)}
    transformer = tiny.tiny_cosmos_transformer()
    vae = AutoencoderKLCosmos(
        latent_channels=transformer.config.in_channels,
        num_layers=1,
        latents_mean=None,
        latents_std=None,
        **widths,
    )
    pipe = CosmosTextToWorldPipeline(
        t5_encoder(T5EncoderModel), letter_tokenizer(), transformer, vae, EDMEulerScheduler()
    )
    pipe.safety_checker = None
    options = ["--model", save(pipe, tmp_path / "model", SMALL), "--sparsity", 0.5, "-o", "out.mp4"]
    assert "1 of 2 tiles kept" in vsa("generate", "a cat", *options).out
    assert decode(tmp_path / "out.mp4").shape == (9, 112, 80, 3)
    assert "8 of 16 passes run" in vsa("generate", "a cat", *options, "--cache=taylor", "--steps=8").out
    assert "Guardrail detected" in vsa("generate", "refused", *options, status=1).err

    monkeypatch.setattr(pipeline_cosmos_video2world, "CosmosSafetyChecker", MockGuardrail)
    pipe.transformer = tiny.tiny_cosmos_transformer(in_channels=transformer.config.in_channels + 1)
    edit_json(
        save(pipe, tmp_path / "model", SMALL) / "model_index.json", _class_name="CosmosVideoToWorldPipeline"
    )
    Image.new("RGB", (50, 70)).save(tmp_path / "first.png")
    assert "1 of 2 tiles kept" in vsa("generate", "a cat", *options, "--image", "first.png").out


def test_each_expert_has_its_guidance_until_the_caller_gives_one(tmp_path):
    model = save(tiny.tiny_wan_pipeline(boundary_ratio=0.9), tmp_path, replace(TINY, guidance_2=3.0))
    pipe = load_pipeline(model, device="cpu")
    for given, expected in [({}, (2, 3)), ({"guidance_scale": 5}, (5, 5))]:
        pipe("a cat", num_frames=1, output_type="latent", **given)
        assert (pipe.guidance_scale, pipe._guidance_scale_2) == expected


def test_guidance_reaches_hunyuan_15s_guider(tmp_path):
    model = save(tiny.tiny_hunyuan15_pipeline(), tmp_path / "model", replace(SMALL, guidance=2.5))
    assert load_pipeline(model, device="cpu").guider.guidance_scale == 2.5


def test_an_image_sets_the_shape_and_the_first_latent_frame(vsa, tmp_path):
    model = save(tiny.tiny_wan_pipeline(expand_timesteps=True), tmp_path / "model", replace(SMALL, height=32))
    for colour in ("red", "blue"):
        Image.new("RGB", (200, 500), colour).save(tmp_path / "first.png")
        vsa(
            "generate",
            "a cat",
            "--model",
            model,
            "--image",
            "first.png",
            "--num-frames",
            1,
            "-o",
            f"{colour}.mp4",
        )
    red, blue = decode(tmp_path / "red.mp4"), decode(tmp_path / "blue.mp4")
    assert red.shape == (1, 80, 32, 3)
    assert not np.array_equal(red, blue)


def test_vace_keeps_the_image_and_generates_the_rest(tmp_path):
    folder = save(tiny.tiny_wan_vace_pipeline(), tmp_path, SMALL)
    Image.new("RGB", (9, 9), "red").save(tmp_path / "first.png")
    given = planned("--model", folder, "--image", tmp_path / "first.png", "--height", 112).conditions
    assert [frame.getpixel((79, 31)) for frame in given["video"]] == [(255, 0, 0)] + [(128, 128, 128)] * 8
    assert [frame.getpixel((79, 31)) for frame in given["mask"]] == [0] + [255] * 8


def test_images_are_read_as_a_viewer_shows_them(tmp_path):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    Image.new("RGB", (40, 20)).save(tmp_path / "phone.jpg", exif=sideways)
    Image.new("RGBA", (4, 4), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("I;16", (4, 4), 128 * 257).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "phone.jpg").size == (20, 40)
    assert read_image(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)
    assert read_image(tmp_path / "deep.png").getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("class_name", "options", "message"),
    [
        ("WanImageToVideoPipeline", [], "Give one with --image"),
        ("WanPipeline", ["--image", "first.png"], "makes video from text alone"),
        ("LTXPipeline", ["--video", "source.mp4"], "--video needs a text-to-video Wan 2.1 or CogVideoX"),
        ("CosmosTextToWorldPipeline", [], "pip install cosmos_guardrail"),
        ("LTXPipeline", ["--sampler", "fastwan"], "is not for a LTXPipeline. Choose model"),
    ],
)
def test_what_a_family_lacks_is_named(vsa, wan, tmp_path, class_name, options, message):
    Image.new("RGB", (16, 16)).save(tmp_path / "first.png")
    edit_json(without_weights(wan, tmp_path / "model") / "model_index.json", _class_name=class_name)
    assert message in vsa("generate", "a cat", "--model", "model", *options, status=1).err

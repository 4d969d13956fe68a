"""The models that make sound: MiniMax H3, FastH3 and LTX-2, through the commands."""

import json
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLMiniMaxH3, LTX2Pipeline, ModularPipeline
from PIL import Image
from transformers import Gemma3ForConditionalGeneration, PreTrainedTokenizerFast

from tests.pipelines.helpers import decode, edit_json, planned, save, without_weights
from tests.tiny import tiny_h3_pipeline, tiny_ltx2_pipeline
from tests.tiny.h3 import make_fasth3
from vsa_backend import apply_vsa
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.presets import write_defaults
from vsa_pipelines.request import Request, Video
from vsa_pipelines.speedups.offload import Offload
from vsa_pipelines.video import as_frames, as_sound, write_video

H3_SIZE = {"height": 32, "width": 64, "num_frames": 124}  # a grid of 37x1x2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    tiny_h3_pipeline().save_pretrained(str(folder / "saved"))
    (folder / "saved").rename(folder / "h3")  # its index still names the folder that it was saved in
    shutil.copytree(folder / "h3", folder / "fasth3")
    make_fasth3(folder / "fasth3")
    write_defaults(folder / "h3", Request.of(**H3_SIZE, steps=2))
    write_defaults(folder / "fasth3", Request.of(**H3_SIZE))
    save(
        tiny_ltx2_pipeline(),
        folder / "ltx2",
        Video(height=224, width=160, num_frames=17, steps=2, text_length=8),
    )
    edit_json(folder / "ltx2" / "model_index.json", connectors=["ltx2", "LTX2TextConnectors"])  # as released
    return folder


def tracks(path):
    """(rate, samples [channels, samples]) of each audio track."""
    found = []
    with av.open(str(path)) as container:
        count = len(container.streams.audio)
    for number in range(count):
        with av.open(str(path)) as container:
            stream = container.streams.audio[number]
            assert stream.codec_context.name == "aac"
            found.append(
                (
                    stream.codec_context.sample_rate,
                    np.concatenate([frame.to_ndarray() for frame in container.decode(stream)], 1),
                )
            )
    return found


@pytest.mark.filterwarnings("error::DeprecationWarning")
def test_a_tone_comes_back_in_time_and_on_its_channel(tmp_path):
    tone = torch.zeros(2, 24000)
    tone[0, 12000:] = 0.5 * torch.sin(torch.arange(12000) * 0.1)
    write_video(np.zeros((24, 16, 16, 3)), tmp_path / "a.mp4", 24, [as_sound(tone, 24000)])
    ((rate, samples),) = tracks(tmp_path / "a.mp4")
    assert rate == 24000
    assert np.abs(samples[:, :24000] - tone.numpy()).mean() < 0.01


@pytest.mark.parametrize(
    ("name", "shape", "rate", "said"),
    [
        ("h3", (124, 32, 64, 3), 8000, "mode grouped, 1 of 2 tiles kept (first 1 step and 1 layer dense)"),
        ("fasth3", (124, 32, 64, 3), 8000, "mode vsa, 2 of 10 tiles kept, backend"),
        (
            "ltx2",
            (17, 224, 160, 3),
            24000,
            "mode grouped, 1 of 2 tiles kept (first 1 step and 1 layer dense)",
        ),
    ],
)
def test_generate_writes_the_sound(vsa, models, tmp_path, name, shape, rate, said):
    finished = vsa("generate", "a cat", "--model", models / name, "-o", "out.mp4")
    assert said in finished.out
    assert f"{8 if name == 'fasth3' else 2} steps" in finished.err
    assert decode(tmp_path / "out.mp4").shape == shape
    ((found_rate, samples),) = tracks(tmp_path / "out.mp4")
    assert (found_rate, len(samples)) == (rate, 2)
    assert samples.shape[1] / rate == pytest.approx(shape[0] / 24, abs=0.15)
    assert samples.std() > 1e-5


def test_load_pipeline_runs_fasth3_as_the_one_liner_does(models):
    stock = ModularPipeline.from_pretrained(str(models / "fasth3"))
    stock.load_components(workflow="t2va")
    apply_vsa(stock)
    results = [
        pipe(prompt="a cat", generator=torch.Generator().manual_seed(0), output_type="np", **options)
        for pipe, options in (
            (load_pipeline(models / "fasth3", device="cpu"), {}),
            (stock, H3_SIZE | {"num_inference_steps": 9}),
        )
    ]
    assert np.array_equal(*(as_frames(result.videos[0]) for result in results))
    assert torch.equal(*(result.audio for result in results))


@pytest.mark.parametrize("name", ["h3", "fasth3", "ltx2"])
def test_compare_has_a_track_for_each_video(vsa, models, tmp_path, name, caplog):
    vsa("compare", "a cat", "--model", models / name, "--sparsity", 0.5, "-o", "out")
    assert len(tracks(tmp_path / "out" / "comparison.mp4")) == 2
    (run,) = json.loads((tmp_path / "out" / "report.json").read_text())["runs"]
    mass = np.array(run["mass_kept_by_layer_and_step"], dtype=float)
    assert mass.shape == (2, 8 if name == "fasth3" else 2)
    assert ((mass > 0) & (mass < 1)).all()
    assert "Error in block" not in caplog.text


@pytest.mark.parametrize(
    ("device", "offload"),
    [("cpu", "group"), ("cpu", "sequential")]
    + [pytest.param("cuda", offload, marks=pytest.mark.gpu) for offload in ("model", "group", "sequential")],
)
@pytest.mark.parametrize("name", ["fasth3", "ltx2"])
def test_offloading_changes_nothing(models, name, device, offload):
    def audio(offload):
        pipe = load_pipeline(models / name, device="cpu", backend="torch")
        Offload(offload).apply(
            pipe, SimpleNamespace(device=torch.device(device), offloading="none", chosen={})
        )
        return pipe(prompt="a cat", generator=torch.Generator().manual_seed(0), output_type="np").audio

    torch.testing.assert_close(audio(offload), audio("none"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--num-frames", 125], "a multiple of 17, plus 5: use 124 or 141"),
        (["--num-frames", 22], "makes 5 to 15 seconds"),
        (["--fps", 30], "Leave out --fps"),
        (["--height", 48], "use 32 or 64"),
    ],
)
def test_what_h3_cannot_make_is_refused_before_loading(vsa, models, tmp_path, options, message):
    model = without_weights(models / "h3", tmp_path / "model")
    assert message in vsa("generate", "a cat", "--model", model, *options, status=1).err


def test_a_part_that_does_not_load_is_named(vsa, models, tmp_path):
    shutil.copytree(models / "h3", tmp_path / "model")
    next((tmp_path / "model" / "audio_vae").glob("*.safetensors")).unlink()
    assert "audio_vae" in vsa("generate", "a cat", "--model", "model", status=1).err.splitlines()[-1]


def test_fasth3_omni_is_refused_by_name_with_no_download(vsa):
    assert (
        "4x4x8 tiles" in vsa("generate", "a cat", "--model", "FastVideo/FastH3-Omni-8-Step-V1", status=1).err
    )


def test_a_hub_model_is_downloaded_without_its_second_transformer(vsa, models, tmp_path, monkeypatch):
    asked, snapshot = [], shutil.copytree(models / "h3", tmp_path / "snapshot")
    index = snapshot / "modular_model_index.json"
    edit_json(index, transformer_ref=json.loads(index.read_text())["transformer"])

    def snapshot_download(name, allow_patterns, revision):
        asked.extend(allow_patterns)
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    vsa("generate", "a cat", "--model", "MiniMaxAI/MiniMax-H3", "--steps", 1)
    assert {"modular_model_index.json", "fastvideo_inference.json", "transformer/*", "audio_vae/*"} <= set(
        asked
    )
    assert "transformer_ref/*" not in asked


@pytest.mark.parametrize(
    ("change", "lines"),
    [
        (
            {},
            [
                "MiniMax H3, 2 video attention layers with 2 heads of 16",
                "8 steps at sparsity 0.8",
                "and by vsa generate",
            ],
        ),
        (
            {"_class_name": "PikaH3FlexModularPipeline"},
            ["modes grouped, vsa and pooled", "but not by the commands"],
        ),
        ({"transformer": ["diffusers", "SanaVideoTransformer3DModel"]}, ["its attention is linear"]),
        (
            {"transformer": ["diffusers", "FluxTransformer2DModel"]},
            ["does not support FluxTransformer2DModel"],
        ),
        ({"transformer": [None, None]}, ["it has no transformer"]),
    ],
)
def test_info_says_whether_and_how_a_model_is_supported(models, tmp_path, capsys, change, lines):
    model = without_weights(models / "fasth3", tmp_path / "model")
    edit_json(model / "modular_model_index.json", **change)
    assert main(["info", "--model", str(model)]) == 0
    said = capsys.readouterr().out
    assert all(line in said for line in lines)
    assert ("supported by apply_vsa" in said) == ("transformer" not in change)


def test_h3_starts_from_an_image(vsa, models, tmp_path, monkeypatch):
    """Its vision tokens need the release's processor, so the text is encoded without them."""
    from diffusers.modular_pipelines.minimax_h3 import encoders

    monkeypatch.setattr(
        encoders.MiniMaxH3FL2VATextEncoderStep, "__call__", encoders.MiniMaxH3TextEncoderStep.__call__
    )
    encoded, encode = [], AutoencoderKLMiniMaxH3.encode
    monkeypatch.setattr(
        AutoencoderKLMiniMaxH3,
        "encode",
        lambda vae, x, **options: encoded.append(x) or encode(vae, x, **options),
    )
    Image.new("RGB", (100, 50), "red").save(tmp_path / "first.png")
    vsa("generate", "a cat", "--model", models / "h3", "--image", "first.png", "-o", "out.mp4")
    assert decode(tmp_path / "out.mp4").shape == (124, 32, 64, 3)
    (first,) = encoded
    assert first.shape[-2:] == (32, 64)
    assert (first[:, 0] > 0).all() and (first[:, 1:] < 0).all()


def test_a_saved_fasth3_keeps_its_size_and_its_noise_levels(models, tmp_path):
    pipe = load_pipeline(models / "fasth3", device="cpu")
    pipe.save_pretrained(str(tmp_path))
    want, saved = planned("--model", models / "fasth3"), planned("--model", tmp_path)
    assert (saved.video, saved.model.recipe) == (want.video, want.model.recipe)
    assert saved.video.height == H3_SIZE["height"] and len(saved.model.recipe.timesteps) == 8


def test_fasth3_warns_of_an_image(models, tmp_path):
    Image.new("RGB", (64, 32)).save(tmp_path / "first.png")
    with pytest.warns(UserWarning, match="distilled on text alone"):
        planned("--model", models / "fasth3", "--image", tmp_path / "first.png")


@pytest.mark.parametrize(("copy", "name"), [(shutil.copytree, "renamed"), (without_weights, "FastH3-8-Step")])
def test_fasth3_without_its_recipe_is_known_by_its_gates_or_name(vsa, models, tmp_path, copy, name):
    (copy(models / "fasth3", tmp_path / name) / "fastvideo_inference.json").unlink()
    assert "has no fastvideo_inference.json" in vsa("generate", "a cat", "--model", name, status=1).err
    write_defaults(tmp_path / name, Request.of(steps=8, sparsity=0.8))
    assert planned("--model", name).steps == 8


def test_ltx2s_text_encoder_gets_line_breaks_as_in_stock_diffusers(vsa, models, tmp_path, monkeypatch):
    def noting(encoder, input_ids, **others):
        seen.append(input_ids.tolist())
        return forward(encoder, input_ids, **others)

    seen, forward, prompt = [], Gemma3ForConditionalGeneration.forward, "a\nb\n\nc"
    monkeypatch.setattr(Gemma3ForConditionalGeneration, "forward", noting)
    tokenizer_file = shutil.copytree(models / "ltx2", tmp_path / "ltx2") / "tokenizer/tokenizer.json"
    keeps_spacing = {"type": "Metaspace", "replacement": "▁"}  # as Gemma's tokenizer does
    edit_json(tokenizer_file, normalizer=None, pre_tokenizer=keeps_spacing)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tokenizer_file.parent)
    stock = LTX2Pipeline.from_pretrained("ltx2", tokenizer=tokenizer)
    for text in prompt, "a b c":
        stock.encode_prompt(text, do_classifier_free_guidance=False, max_sequence_length=8)
    want, on_one_line = seen
    assert want != on_one_line
    (tmp_path / "p.csv").write_text(f'prompt,seed\n"{prompt}",0')
    for given in prompt, "--prompt-file=p.csv":
        seen.clear()
        vsa("generate", given, "--model=ltx2", "--height=32", "--width=32", "--num-frames=9")
        assert seen[0] == want

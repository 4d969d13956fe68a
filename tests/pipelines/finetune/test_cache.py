import json
import os
import shutil
import sys
import weakref
from pathlib import Path

import pytest
import torch
from diffusers import AutoencoderKLWan, FlowMatchEulerDiscreteScheduler
from safetensors.torch import save_file

from tests import FIXTURES
from tests.pipelines.data.make import flat, write_captioned, write_clip
from tests.pipelines.finetune import released
from tests.pipelines.finetune.runs import blocks, zero_half
from tests.pipelines.helpers import edit_json
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.data import dataset as cache
from vsa_pipelines.finetune import caching, run
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.earlier import EarlierEntries
from vsa_pipelines.model.families.wan import WanTraining


@pytest.fixture
def datasets(monkeypatch):
    """The data set of each run, which stops there."""
    seen = []

    def stop(dataset, held_out):
        seen.append(dataset)
        raise SystemExit(0)

    monkeypatch.setattr(run, "data_recipe", stop)
    return seen


@pytest.fixture
def own(runs):
    """Runs on small frames, with a model, a clip and a cache that the test may change."""
    runs.model = shutil.copytree(runs.model, runs.folder / "model")
    runs.data, runs.cache = runs.folder / "data", runs.folder / "cache"
    write_captioned(runs.data, "a.mp4", flat([0] * 5), "ant")
    return runs


@pytest.fixture
def loaded(monkeypatch):
    parts, load = [], BaseModel.load
    monkeypatch.setattr(
        BaseModel, "load", lambda self, part, *rest: parts.append(part) or load(self, part, *rest)
    )
    return parts


SMALL = "--height 32 --width 32"
ONE_BUCKET = f"{SMALL} --no-buckets"


def test_black_and_white_reach_the_vae_as_minus_and_plus_one_and_are_normalised_once(own, datasets):
    write_captioned(own.data, "b.mp4", flat([255] * 5), "bee")
    own.train(SMALL)
    vae = tiny_wan_pipeline().vae
    mean, std = (torch.tensor(vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    for example, level in zip(datasets[0].examples, (-1.0, 1.0), strict=True):
        expected = vae.encode(torch.full((1, 3, 5, 32, 32), level)).latent_dist.mean[0]
        torch.testing.assert_close(datasets[0].cache.read(example.latents)["value"] * std + mean, expected)


def test_text_is_padded_as_generation_pads_it(own, datasets):
    (own.data / "a.txt").write_text("a caption that is too long")
    own.train(f"{SMALL} --text-length 11 --sample-prompts ant")
    assert "1 of 3 captions fill all 11 tokens" in own.said
    for caption in ("a caption that is too long", "ant", ""):
        expected = tiny_wan_pipeline().encode_prompt(caption, max_sequence_length=11)[0][0]
        torch.testing.assert_close(
            WanTraining().text(datasets[0].texts.entries([caption]), 11)["prompt_embeds"][0], expected
        )


def change_vae(runs):
    vae = AutoencoderKLWan.from_pretrained(runs.model / "vae")
    vae.quant_conv.bias.data += 1
    vae.save_pretrained(runs.folder / "vae")
    shutil.copytree(runs.folder / "vae", runs.model / "vae", dirs_exist_ok=True)


def cut_off_entries(runs):
    for entry in runs.cache.iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])


def zero_entries(runs):
    for entry in runs.cache.iterdir():
        zero_half(entry)


@pytest.mark.parametrize(
    ("change", "options", "encoders"),
    [
        (None, "--sparsity 0.9 --seed 1", set()),
        (lambda runs: (runs.data / "a.txt").write_text("bee"), "", {"text_encoder"}),
        (None, "--text-length 3", {"text_encoder"}),
        (lambda runs: write_clip(runs.data / "a.mp4", flat([200] * 5)), "", {"vae"}),
        (None, "--height 48 --width 48", {"vae"}),
        (None, "--num-frames 1", {"vae"}),
        (change_vae, "", {"vae"}),
        (cut_off_entries, "", {"vae", "text_encoder"}),
        (zero_entries, "", {"vae", "text_encoder"}),
    ],
)
def test_only_what_changed_is_rebuilt(own, datasets, loaded, change, options, encoders):
    def contents(dataset):
        (example,) = dataset.examples
        return dataset.cache.read(example.latents)["value"], dataset.texts.entries(example.captions)[0][
            "value"
        ]

    own.train(SMALL)
    before = contents(datasets[0])
    loaded.clear()
    if change:
        change(own)
    own.train(f"{SMALL} {options}")
    assert set(loaded) - {"tokenizer"} == encoders
    for encoder, old, new in zip(("vae", "text_encoder"), before, contents(datasets[1]), strict=True):
        assert torch.equal(old, new) == (encoder not in encoders or change in (cut_off_entries, zero_entries))


def test_captions_stay_with_their_clips_when_one_is_skipped(own, datasets, loaded):
    for name, level, frames in (("a", 0, 33), ("b", 128, 25), ("c", 255, 33)):
        write_captioned(own.data, f"{name}.mp4", flat([level] * frames), f"clip {name}")
    write_captioned(own.data, "broken.mp4", flat([0]), "broken").write_bytes(b"not a video")
    options = f"{SMALL} --num-frames 33"

    own.train(f"{options} --dry-run")
    lines = [json.loads(line) for line in own.printed.splitlines()]
    assert [(Path(line["video"]).stem, line["caption"]) for line in lines] == [
        ("a", "clip a"),
        ("c", "clip c"),
    ]
    assert not loaded and not own.cache.exists() and not (own.folder / "out").exists()

    own.train(options)
    assert "b.mp4: it has 25 frames, and 33 are needed" in own.said
    assert "broken.mp4: it cannot be decoded" in own.said
    together = {example.captions: datasets[0].cache.read(example.latents) for example in datasets[0].examples}
    assert list(together) == [("clip a",), ("clip c",)]
    (own.data / "a.mp4").unlink()
    own.train(f"{options} --cache-dir {own.folder}/alone")
    torch.testing.assert_close(datasets[1].cache.read(datasets[1].examples[0].latents), together["clip c",])


def test_a_dry_run_needs_no_model(tmp_path, capsys):
    video = write_captioned(tmp_path, "a.mp4", flat([0] * 3), 'a "café"', fps=8)
    assert main(["finetune", "--data", str(tmp_path), "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out) == {"video": str(video), "caption": 'a "café"'}
    assert main(["finetune", "--data", str(tmp_path), "--dry-run", "--num-frames", "5"]) == 1


def test_clips_go_to_the_bucket_of_their_shape(own, datasets):
    write_captioned(own.data, "a.mp4", blocks(0, height=32, width=64), "wide")
    write_captioned(own.data, "b.mp4", blocks(0, height=64, width=32), "tall")
    own.train("--height 16 --width 32")
    own.train("--height 16 --width 32 --no-buckets")
    sizes = [[example.shape[2:] for example in dataset.examples] for dataset in datasets]
    assert sizes == [[(2, 4), (4, 2)], [(2, 4), (2, 4)]]


def test_each_encoder_is_freed_before_the_next_part_loads(own, monkeypatch):
    earlier, load = [], BaseModel.load

    def watched_load(self, part, *rest):
        network = load(self, part, *rest)
        if part in ("vae", "text_encoder"):
            assert all(reference() is None for _, reference in earlier)
            earlier.append((part, weakref.ref(network)))
        return network

    def watched_transformers(*args, load=BaseModel.load_transformers, **keywords):
        assert [reference() for _, reference in earlier] == [None, None]
        return load(*args, **keywords)

    monkeypatch.setattr(BaseModel, "load", watched_load)
    monkeypatch.setattr(BaseModel, "load_transformers", watched_transformers)
    own.train(f"{SMALL} --steps 2 --sample-every 1")
    assert [name for name, _ in earlier] == ["vae", "text_encoder", "vae", "vae", "vae"]


def test_a_full_disk_is_noticed_before_encoding(own, monkeypatch, loaded):
    usage = shutil.disk_usage(own.folder)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "choose another --cache-dir" in own.refusal()
    assert not loaded


def test_an_earlier_cache_serves_only_the_clips_that_are_read_as_before(own, datasets):
    frames = flat([0] * 5)
    write_captioned(own.data, "fields.mp4", frames, "ant", first_field="tff")
    write_captioned(own.data, "mirror.mp4", frames, "ant", flip="hflip")
    write_captioned(own.data, "pause.mp4", frames, "ant", times=[0, 1 / 16, 2 / 16, 3 / 16, 2])
    keys = [released.clip_key(own.model, video, says_reading=False) for video in own.data.glob("*.mp4")]
    entry = {"value": torch.zeros(4, 2, 4, 4)}

    def renewed():
        own.train(ONE_BUCKET)
        return [example.video.stem for example in datasets[-1].examples if example.latents not in keys]

    for key in keys:
        cache.Cache(own.cache).write(key, entry)
    assert renewed() == ["fields", "pause"] and "again: 2 of 4 clips, such as fields.mp4" in own.said
    assert renewed() == ["fields", "pause"] and "earlier release" not in own.said
    own.cache = own.folder / "first"
    own.cache.mkdir()
    for key in keys:  # as the first release wrote it
        save_file(entry, own.cache / f"{key}.safetensors", cache._METADATA)
    assert renewed() == ["fields", "mirror", "pause"]


def test_a_released_entry_of_a_clip_that_lost_its_start_is_made_again(own, datasets, loaded, monkeypatch):
    cache.Cache(own.cache).write(released.clip_key(own.model, own.data / "a.mp4"), {"value": torch.zeros(1)})
    monkeypatch.setattr(caching, "has_lost_its_start", lambda path: True)
    own.train(ONE_BUCKET)
    assert "vae" in loaded and "again: 1 of 1 clips" in own.said


def test_a_caption_that_was_stored_on_one_line_is_the_same_to_wan(own, loaded):
    (own.data / "a.txt").write_text("an ant")
    own.train(f"{SMALL} --steps 1")
    (own.data / "a.txt").write_text("an\nant")
    loaded.clear()
    own.train(f"{SMALL} --steps 2 --resume")
    assert not loaded


@pytest.mark.parametrize("is_released", [False, True])
def test_a_cache_goes_by_content_and_not_by_place_or_date(own, datasets, loaded, is_released):
    video = own.data / "a.mp4"
    padding = (2**21).to_bytes(4, "big") + b"free"  # a box that players skip
    video.write_bytes(video.read_bytes() + padding.ljust(2**21, b"\0"))
    if is_released:
        for key in (
            released.clip_key(own.model, video),
            *(released.text_key(own.model, t) for t in ("ant", "")),
        ):
            cache.Cache(own.cache).write(key, {"value": torch.zeros(4, 2, 4, 4)})
    own.train(ONE_BUCKET)
    assert bool(loaded) != is_released

    loaded.clear()
    model, data = (
        shutil.copytree(folder, own.folder / "copies" / folder.name, copy_function=shutil.copyfile)
        for folder in (own.model, own.data)
    )
    own.train(f"{ONE_BUCKET} --model {model} --data {data}")
    assert not loaded

    date = video.stat().st_mtime_ns
    video.write_bytes(video.read_bytes()[:-1] + b"1")
    os.utime(video, ns=(date, date))
    own.train(ONE_BUCKET)
    assert loaded == ["vae"]


def test_a_sample_to_distill_from_follows_from_its_own_seed(own, datasets):
    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    scheduler.save_pretrained(own.model / "scheduler")
    edit_json(own.model / "model_index.json", scheduler=["diffusers", type(scheduler).__name__])
    for name, prompts in {"alone": "ant", "first": "ant\nbee"}.items():
        (own.folder / "list.txt").write_text(prompts)
        own.cache = own.folder / name
        own.train(f"{SMALL} --prompt-file {own.folder}/list.txt --loss distill")
    torch.testing.assert_close(*(dataset.cache.read(dataset.examples[0].latents) for dataset in datasets))


def test_resume_alone_continues_a_run_that_was_killed_while_caching(own, datasets, loaded, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(caching.Caching, "_texts", lambda *_: sys.exit(137))
        assert own.call(SMALL, "out") == 137
    loaded.clear()
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["finetune", "--resume", "-o", str(own.folder / "out")])
    assert "vae" not in loaded and datasets[0].examples[0].shape[2:] == (4, 4)


def test_a_version_1_cache_opens(monkeypatch):
    stored = cache.Cache(FIXTURES / "cache_v1")
    assert stored.shape("entry") == (2, 1, 2, 2)
    assert stored.read("entry")["value"].flatten().tolist() == list(range(8))
    assert EarlierEntries(stored).find("of its content", lambda: None) == "entry"
    monkeypatch.setitem(cache._METADATA, "format_version", "2")
    assert cache.Cache(stored.folder).shape("entry") is None

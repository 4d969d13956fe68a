"""Prompt files, output names and limits, as people use them."""

import copy
import json
import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests import tiny
from tests.pipelines.helpers import TINY, decode, read_prompts, save
from vsa_backend import apply_vsa, save_vsa
from vsa_pipelines import load_pipeline
from vsa_pipelines.console import UserError
from vsa_pipelines.data.layouts import find_clips, read_prompt_list
from vsa_pipelines.generation import running
from vsa_pipelines.generation.outputs import OutputFolder, Take
from vsa_pipelines.presets import read_defaults
from vsa_pipelines.video import write_video

QUICK = ["--num-frames", 1, "--steps", 1]
PROMPTS = ["a cat, asleep", "[close-up] a #1 dog"]
RECORDS = [{"id": number, "prompt": prompt} for number, prompt in enumerate(PROMPTS)]
FILES = {
    "plain.txt": "# pets\n{}\n\n  #a fox\n{}\n".format(*PROMPTS),
    "records.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(PROMPTS),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
    "json.txt": json.dumps(RECORDS, indent=2),
    "strings.txt": json.dumps(PROMPTS, indent=2),
    "one.csv": 'Prompt\n"{}"\n{}\n'.format(*PROMPTS),
    "two.csv": "id;caption\n1;{}\n2;{}\n".format(*PROMPTS),
}


@pytest.mark.parametrize("name", FILES)
def test_every_command_reads_the_same_prompts(tmp_path, name):
    path, said = tmp_path / name, []
    path.write_text(FILES[name])
    assert read_prompts(path) == PROMPTS
    for clips in read_prompt_list(path, said.append), find_clips(path, said.append):
        assert [(clip.video, *clip.captions) for clip in clips] == [(None, prompt) for prompt in PROMPTS]
    assert all("skipped 2 comments" in line for line in said)
    assert len(said) == 2 * (name == "plain.txt")


def test_a_training_manifest_gives_its_captions(tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,text\nmissing.mp4,a cat\n")
    assert read_prompts(tmp_path / "metadata.csv") == ["a cat"]


def test_a_file_of_comments_or_past_the_limit_is_refused(tmp_path):
    (tmp_path / "prompts.txt").write_text("# a cat")
    with pytest.raises(UserError, match="has no prompt"):
        read_prompts(tmp_path / "prompts.txt")
    os.truncate(tmp_path / "prompts.txt", 2**30 + 1)
    with pytest.raises(UserError, match="1 GiB at most"):
        read_prompts(tmp_path / "prompts.txt")


def test_a_run_that_finishes_first_keeps_its_video(vsa, wan, tmp_path, monkeypatch):
    run = running.run

    def while_another_run_finishes(*args):
        with OutputFolder("videos/").claimed("video-001.mp4") as path:
            path.write_text("the other run's")
        return run(*args)

    monkeypatch.setattr(running, "run", while_another_run_finishes)
    assert "video-002.mp4" in vsa("generate", "a cat", "--model", wan, "-o", "videos/", *QUICK).out
    assert (tmp_path / "videos/video-001.mp4").read_text() == "the other run's"
    assert len(decode(tmp_path / "videos/video-002.mp4")) == 1


def test_names_that_we_choose_replace_nothing(tmp_path):
    (tmp_path / "video-002.mp4").touch()
    assert OutputFolder(str(tmp_path)).names([Take(None, 0, None)] * 2) == ["video-001.mp4", "video-003.mp4"]


def test_a_claimed_name_is_held_and_freed_after_a_failure(tmp_path):
    claimed = OutputFolder(str(tmp_path)).claimed
    with (
        pytest.raises(KeyboardInterrupt),
        claimed("video-001.mp4") as first,
        claimed("video-001.mp4") as second,
    ):
        raise KeyboardInterrupt
    assert (first.name, second.name, list(tmp_path.iterdir())) == ("video-001.mp4", "video-002.mp4", [])


def test_a_symbolic_link_is_written_through(vsa, wan, tmp_path):
    (tmp_path / "latest.mp4").symlink_to("takes/7")
    vsa("generate", "a cat", "--model", wan, "-o", "latest.mp4", *QUICK)
    assert (tmp_path / "latest.mp4").is_symlink()
    assert len(decode(tmp_path / "takes/7")) == 1


@pytest.mark.parametrize(("frames", "warned"), [(9, True), (18, False)])
def test_a_control_video_is_resampled_or_its_speed_is_reported(vsa, tmp_path, frames, warned):
    model = save(tiny.tiny_wan_vace_pipeline(), tmp_path / "model")
    write_video(np.zeros((frames, 16, 16, 3)), tmp_path / "pose.mp4", 30)
    options = ["--control-video", "pose.mp4", "--fps", 16, "--num-frames", 9, "--steps", 1]
    assert ("lasts 1.9 times as long" in vsa("generate", "a cat", "--model", model, *options).err) == warned


@pytest.mark.parametrize(
    ("command", "options", "limit"),
    [
        (
            "generate",
            ["--height", 8192, "--width", 8192, "--num-frames", 4001],
            "--height must be at most 4,096",
        ),
        ("generate", ["--height", 4096, "--width", 4096, "--num-frames", 4001], "the limit is 5,000,000,000"),
        ("generate", ["--num-frames", 10**9 + 1], "at most 10,001"),
        ("generate", ["--steps", 10**12], "--steps must be at most 10,000"),
        ("finetune", ["--steps", 10**12], "from 1 to 100,000,000"),
        ("finetune", ["--rank", 10**9], "from 1 to 4,096"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_any_weights_load(vsa, weightless, command, options, limit):
    own = ["a cat"] if command == "generate" else ["--data", "clips", "-o", "out"]
    assert (
        limit in vsa(command, *own, "--model", weightless, *options, status=1 + (command == "finetune")).err
    )


def test_an_adapter_with_no_model_asks_for_it(vsa, tmp_path):
    model = tiny.tiny_wan_transformer()
    apply_vsa(model, mode="vsa")
    save_vsa(model, tmp_path / "adapter")
    assert "Name its model with --model" in vsa("generate", "a cat", "--adapter", "adapter", status=1).err


def test_a_loaded_pipeline_keeps_its_defaults_when_it_is_saved_copied_or_pickled(wan, tmp_path):
    def latents(pipe):
        return pipe("a cat", generator=torch.Generator().manual_seed(0), output_type="latent").frames

    pipe = load_pipeline(wan, device="cpu", sparsity=0.6, flow_shift=7)
    pipe.save_pretrained(tmp_path / "saved")
    assert read_defaults(tmp_path / "saved").video == replace(TINY, flow_shift=7)
    saved, want = load_pipeline(tmp_path / "saved", device="cpu"), latents(pipe)
    for other in saved, copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe)):
        assert torch.equal(latents(other), want)

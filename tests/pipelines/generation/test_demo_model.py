"""The trained model and adapter that ship in the package."""

import pytest
import torch

from demo.judge import read_clip
from tests.pipelines.helpers import decode, planned
from vsa_pipelines import demo
from vsa_pipelines.demo.prompts import Prompt
from vsa_pipelines.video import as_sound, write_video


@pytest.mark.parametrize(
    ("options", "attention", "prompt"),
    [
        ([], "mode vsa, 6 of 48", Prompt("red", "circle", "right")),
        (["--model", "demo"], "mode grouped, 5 of 36", Prompt("yellow", "square", "up")),
    ],
)
def test_the_demo_draws_what_a_prompt_says(vsa, tmp_path, options, attention, prompt):
    finished = vsa("generate", prompt.caption, "--steps", 4, "-o", "out.mp4", *options)
    assert f"{attention} tiles kept" in finished.out
    assert "that it knows" not in finished.err
    assert read_clip(torch.from_numpy(decode(tmp_path / "out.mp4")).movedim(-1, 0) / 127.5 - 1) == prompt


def test_a_tolerance_takes_the_demo_without_its_gated_adapter():
    assert planned().adapter == demo.ADAPTER
    assert planned("--tolerance", 0.1).adapter is None


def test_a_prompt_that_the_demo_cannot_draw_gets_a_warning(vsa):
    finished = vsa("generate", "a golden cat", "--steps", 1, "--num-frames", 1)
    assert "no shape and no direction that it knows in 'a golden cat'" in finished.err


@pytest.mark.parametrize("sounds", [[], [as_sound(torch.zeros(1, 8000), 8000)]])
def test_the_demo_redraws_a_video_and_reports_its_sound(vsa, tmp_path, sounds):
    write_video(torch.zeros(5, 128, 128, 3), tmp_path / "in.mp4", 16, sounds)
    finished = vsa("generate", "a cat", "--video", "in.mp4", "--num-frames", 5, "--steps", 2, "-o", "out.mp4")
    assert decode(tmp_path / "out.mp4").shape == (5, 128, 128, 3)
    assert ("in.mp4 has sound" in finished.err) == bool(sounds)


def test_the_demo_is_at_most_12_mb():
    files = [path for folder in (demo.MODEL, demo.ADAPTER) for path in folder.rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) <= 12_000_000

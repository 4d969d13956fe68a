import av
import numpy as np
import pytest
import torch

from demo.clips import Painter, write_clips
from demo.judge import UNCLEAR, accuracy, psnr, read_clip
from vsa_pipelines.demo.prompts import PROMPTS, Prompt

RED_CIRCLE_RIGHT = Prompt("red", "circle", "right")


def paint(prompt, midpoint=None):
    painter, label = Painter(64, 5), torch.tensor([PROMPTS.index(prompt)])
    return painter(label, painter.random_midpoints(label) if midpoint is None else torch.tensor([midpoint]))[
        0
    ]


def test_true_clips_are_read_right_even_with_grain():
    clips = [paint(prompt) for prompt in PROMPTS]
    assert [read_clip(clip + 0.1 * torch.randn_like(clip)) for clip in clips] == list(PROMPTS)


def test_the_words_mean_what_they_say():
    clip = paint(RED_CIRCLE_RIGHT, (0.5, 0.5))
    assert (clip[0, 0, 32, 14] > 0, clip[0, -1, 32, 14] > 0, clip[0, -1, 32, 50] > 0) == (True, False, True)
    assert read_clip(clip.flip(3)) == Prompt("red", "circle", "left")
    assert read_clip(clip.transpose(2, 3)) == Prompt("red", "circle", "down")
    assert read_clip(clip[[1, 0, 2]]) == Prompt("green", "circle", "right")


@pytest.mark.parametrize("shape", ["circle", "square"])
def test_a_shape_that_crosses_the_border_is_recognised(shape):
    prompt = Prompt("blue", shape, "up")
    assert read_clip(paint(prompt, (0.1, 0.5))) == prompt


def test_noise_and_empty_frames_show_nothing():
    clip = paint(RED_CIRCLE_RIGHT)
    vanishing = clip.clone()
    vanishing[:, -1] = clip[:, :1, 0, :1]
    for nothing in (2 * torch.rand_like(clip) - 1, torch.full_like(clip, torch.nan), vanishing):
        assert read_clip(nothing) == (UNCLEAR,) * 3


def test_flawed_clips_fail_where_they_are_flawed():
    upper, lower = (paint(RED_CIRCLE_RIGHT, (0.5, y)) for y in (0.25, 0.75))
    assert read_clip(torch.maximum(upper, lower)) == ("red", UNCLEAR, "right")
    assert read_clip(upper[:, [0] * 5]) == ("red", "circle", UNCLEAR)
    diagonal = torch.stack([upper[:, frame].roll(5 * frame, 1) for frame in range(5)], 1)
    assert read_clip(diagonal) == ("red", "circle", UNCLEAR)
    assert read_clip(torch.cat([upper[:, :3], upper[[1, 0, 2], 3:]], 1)) == (UNCLEAR, "circle", "right")


def test_accuracy_counts_each_attribute_and_all_three():
    readings = [RED_CIRCLE_RIGHT, ("red", "square", "up"), ("red", UNCLEAR, "right"), (UNCLEAR,) * 3]
    expected = {"colour": 0.75, "shape": 0.25, "direction": 0.5, "all": 0.25}
    assert accuracy(readings, [RED_CIRCLE_RIGHT] * 4) == expected


def test_psnr_of_an_error_of_a_tenth_of_the_range():
    clips = torch.zeros(2, 3, 5, 8, 8)
    assert psnr(clips + 0.2, clips) == pytest.approx(20)


def test_written_clips_show_their_captions(tmp_path):
    write_clips(tmp_path / "clips", 6, Painter(64, 5))
    videos = sorted((tmp_path / "clips").glob("*.mp4"))
    assert len(videos) == 6
    for video in videos:
        with av.open(video) as container:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
        seen = read_clip(torch.from_numpy(frames).movedim(-1, 0) / 127.5 - 1)
        assert video.with_suffix(".txt").read_text().strip() == seen.caption

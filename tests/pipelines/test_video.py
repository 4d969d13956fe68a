from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import av
import numpy as np
import pytest
import torch
from PIL import Image

from tests.pipelines.helpers import decode
from vsa_pipelines.console import UserError
from vsa_pipelines.video import ArrivingFrames, FramesStopped, write_video


@pytest.mark.parametrize(
    "frames",
    [
        np.full((5, 32, 48, 3), 128, np.uint8),
        np.full((5, 32, 48, 3), 0.5, np.float32),
        torch.full((5, 32, 48, 3), 0.5, dtype=torch.bfloat16),
        [Image.new("RGB", (48, 32), (128, 128, 128))] * 5,
    ],
    ids=["bytes", "floats", "tensor", "images"],
)
def test_grey_stays_grey_in_a_file_that_browsers_play(frames, tmp_path):
    path = tmp_path / "grey.mp4"
    write_video(frames, path, 23.976)
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert float(stream.average_rate) == pytest.approx(23.976, abs=1e-3)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")  # plays while it downloads
    decoded = decode(path)
    assert decoded.shape == (5, 32, 48, 3)
    assert np.abs(decoded.astype(int) - 128).max() <= 2


def test_colours_survive_an_odd_size_and_a_colon_in_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(np.broadcast_to(np.uint8([30, 200, 90]), (2, 15, 17, 3)), "take:1/a.mp4", 8)
    decoded = decode(tmp_path / "take:1/a.mp4")
    assert decoded.shape == (2, 16, 18, 3)
    assert np.abs(decoded.astype(int) - [30, 200, 90]).max() <= 4


def test_frames_with_nan_are_refused(tmp_path):
    with pytest.raises(UserError, match="NaN"):
        write_video(np.full((1, 8, 8, 3), np.nan), tmp_path / "a.mp4", 8)
    assert not list(tmp_path.iterdir())


def test_frames_that_are_still_arriving_give_the_same_file(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (21, 33, 48, 3), np.uint8)
    write_video(frames, tmp_path / "whole.mp4", 16)
    with ThreadPoolExecutor(1) as thread, closing(ArrivingFrames()) as arriving:
        written = thread.submit(write_video, arriving, tmp_path / "chunks.mp4", 16)
        for chunk in np.split(frames, [1, 5, 18]):
            arriving.put(chunk)
        arriving.finish()
    written.result()
    assert (tmp_path / "chunks.mp4").read_bytes() == (tmp_path / "whole.mp4").read_bytes()
    assert len(decode(tmp_path / "chunks.mp4")) == 21


@pytest.mark.parametrize("chunks", [0, 2])
def test_frames_that_stop_coming_leave_the_old_file(tmp_path, chunks):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"old")
    with (
        pytest.raises(KeyboardInterrupt),
        ThreadPoolExecutor(1) as thread,
        closing(ArrivingFrames()) as arriving,
    ):
        written = thread.submit(write_video, arriving, path, 16)
        for _ in range(chunks):
            arriving.put(np.zeros((40, 16, 16, 3), np.uint8))
        raise KeyboardInterrupt
    assert isinstance(written.exception(), FramesStopped)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_no_frames_are_refused(tmp_path):
    with pytest.raises(ValueError, match="at least one frame"):
        write_video(iter([]), tmp_path / "a.mp4", 16)

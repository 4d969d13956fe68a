"""Wan's mp4 is written while it is decoded, whatever goes wrong on either side."""

import signal
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d
from diffusers.video_processor import VideoProcessor

from tests.pipelines.generation.test_batches import index, videos
from tests.pipelines.generation.test_nothing_lost import no_space
from tests.pipelines.helpers import decode, planned
from vsa_pipelines import video
from vsa_pipelines.generation import batch, running, writer
from vsa_pipelines.generation.records import as_metadata, read_record
from vsa_pipelines.model.load import load
from vsa_pipelines.speedups import host_frames

QUICK = ["--height=32", "--width=32", "--num-frames=5", "--steps=1", "--guidance=1"]  # decoded in two chunks
PATIENCE = 20


@pytest.fixture
def generate(vsa, wan):
    return lambda *options, **how: vsa("generate", "a cat", "--model", wan, *QUICK, *options, **how)


@pytest.fixture
def before(monkeypatch):
    """`before(owner, name, n, act)` acts before the nth call of that function."""

    def install(owner, name, number, act):
        function, calls = getattr(owner, name), []

        def acting(*args, **kwargs):
            calls.append(None)
            if len(calls) == number:
                act()
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, acting)

    return install


def fail():
    raise RuntimeError("it broke")


def wait_for(event):
    assert event.wait(PATIENCE)


@pytest.mark.parametrize("way", ["native", "fast"])
def test_the_file_is_begun_before_decoding_ends_and_is_as_one_written_afterwards(generate, wan, before, way):
    def look():
        wait_for(begun)
        assert not list(Path().glob("video-*"))  # so a kill leaves nothing under that name

    begun = Event()
    before(video, "open_container", 1, begun.set)
    before(host_frames, "_pixels", 2, look)
    generate("--decode", way)
    job = planned("--model", wan, *QUICK, "--decode", way)
    frames, _ = running.make_video(job, load(job), "a cat")
    video.write_video(
        frames, "after.mp4", job.video.rate, metadata=as_metadata(read_record(Path("video-001.mp4")))
    )
    assert videos(".")["video-001.mp4"] == videos(".")["after.mp4"]


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_failure_in_decoding_counts_once_and_leaves_nothing(generate, before, disk_is_full):
    before(WanDecoder3d, "forward", 2, fail)
    if disk_is_full:
        before(writer, "write_video", 1, no_space)
    said = generate("--num-videos=2", status=1).err
    assert said.count("was not made") == 1 and "it broke" in said and "1 failed, 1 were made" in said
    assert sorted(path.name for path in Path().iterdir()) == ["video-002.mp4", "vsa_index.jsonl"]


def test_a_failure_after_decoding_loses_nothing(generate, before):
    before(VideoProcessor, "postprocess_video", 1, fail)
    assert "it broke" in generate().err and len(decode(Path("video-001.mp4"))) == 5


@pytest.fixture
def ctrl_c_works():
    """A suite that a script starts in the background ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.mark.usefixtures("ctrl_c_works")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("moment", "kept"),
    [
        ((running, "run", 2), 1),
        ((WanDecoder3d, "forward", 4), 1),
        ((VideoProcessor, "postprocess_video", 2), 2),
    ],
    ids=["denoising", "decoding", "decoded"],
)
def test_a_signal_behind_a_slow_disk_keeps_each_decoded_video(generate, before, number, moment, kept):
    def stop():
        stopped.set()
        signal.raise_signal(number)

    stopped = Event()
    before(writer, "write_video", 1, lambda: wait_for(stopped))
    before(*moment, stop)
    assert generate("--num-videos=3", status=128 + number).out.count("Wrote") == kept
    assert sorted(videos(".")) == [entry["file"] for entry in index(".")]
    assert [len(decode(Path(name))) for name in videos(".")] == [5] * kept and not list(Path().glob(".*"))


def test_waiting_for_the_disk_counts_as_writing(generate, before, monkeypatch):
    def slow_disk():
        wait_for(decoded)
        now[0] += 100

    def denoise():
        now[0] += 1

    now, decoded = [0], Event()
    for module in batch, writer:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(batch, "Made", lambda *args: writer.Made(*args, started=now[0]))
    for number in 1, 2:
        before(running, "run", number, denoise)
    before(writer, "write_video", 1, slow_disk)
    before(VideoProcessor, "postprocess_video", 2, decoded.set)
    said = generate("--num-videos=2").out
    assert [(entry["seconds"], entry["writing_seconds"]) for entry in index(".")] == [(1, 101), (1, 100)]
    assert " 102.0 s" in said and " 101.0 s" in said

"""Writing frames, and any sound, as a video that plays in a browser."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from numpy.typing import NDArray

from vsa_pipelines.console import UserError
from vsa_pipelines.containers import open_container
from vsa_pipelines.files import atomic_path

Frames = NDArray[np.uint8]  # [frames, height, width, 3], RGB

_X264_OPTIONS = {
    "crf": "17",  # close to lossless by eye
    "x264-params": "cpu-independent=1",  # without it, the same frames can give a different file each time
}
# The file depends on the number of threads, so that does not follow the machine's cores.
_X264_THREADS = 16
_BT709 = 1  # FFmpeg's code for the primaries, transfer curve and matrix alike


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]  # [channels, samples], from -1 to 1
    rate: int

    @property
    def layout(self) -> str:
        return "mono" if len(self.samples) == 1 else "stereo"


def as_sound(samples: Any, rate: int) -> Sound:
    """From a tensor [channels, samples]."""
    array = samples.detach().float().cpu().numpy()
    if not np.isfinite(array).all():
        raise UserError("the sound holds NaN or infinity. If the model ran in float16, use bfloat16.")
    return Sound(np.ascontiguousarray(array.clip(-1, 1)), rate)


def as_frames(frames: Any) -> Frames:
    """RGB frames [frames, height, width, 3] as bytes. Integers are taken as 0 to 255, floats as 0 to 1.

    `frames` is an array, a tensor, or a list of arrays or PIL images.
    """
    if (
        isinstance(frames, np.ndarray)
        and frames.dtype == np.uint8
        and frames.shape[3:] == (3,)
        and frames.size
    ):
        return frames
    tensor = frames.detach() if torch.is_tensor(frames) else torch.from_numpy(np.array(frames, order="C"))
    if tensor.ndim != 4 or tensor.shape[-1] != 3 or tensor.numel() == 0:
        raise ValueError(f"frames must have the shape [frames, height, width, 3], got {list(tensor.shape)}")
    check_finite(bool(tensor.isfinite().all()))
    # On the tensor's own device, and frame by frame to need little of its memory.
    pixels = torch.empty(tensor.shape, dtype=torch.uint8, device=tensor.device)
    for out, frame in zip(pixels, tensor, strict=True):
        out.copy_(as_bytes(frame))
    return pixels.cpu().numpy()


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    scale = 255 if values.is_floating_point() else 1
    return (values.float() * scale).round().clamp(0, 255).to(torch.uint8)


def check_finite(frames_are_finite: bool) -> None:
    if not frames_are_finite:
        raise UserError("the frames hold NaN or infinity. If the model ran in float16, use bfloat16.")


class FramesStopped(Exception):
    """Whatever was making the frames has failed, and reports that itself."""


class ArrivingFrames(Iterator[Frames]):
    """Chunks that one thread puts while `write_video` takes them in another.

    If they are closed before `finish`, the writing fails, and leaves no file.
    """

    def __init__(self) -> None:
        self._queue: SimpleQueue[Frames | None] = SimpleQueue()
        self.is_whole = False

    def put(self, chunk: Frames) -> None:
        self._queue.put(chunk)

    def finish(self) -> None:
        self.is_whole = True
        self.close()

    def close(self) -> None:
        self._queue.put(None)

    def __next__(self) -> Frames:
        if (chunk := self._queue.get()) is not None:
            return chunk
        self.close()  # for any later call, which would otherwise wait for ever
        raise StopIteration if self.is_whole else FramesStopped


def write_video(
    frames: Any,
    path: str | os.PathLike[str],
    fps: float,
    sounds: Sequence[Sound] = (),
    metadata: Mapping[str, str] | None = None,
    replace: bool = True,
) -> None:
    """Write what `as_frames` accepts as H.264 yuv420p in an mp4, with an AAC track for each sound.

    `frames` may also be an iterator of such chunks, each of which is encoded as it comes.
    An odd size repeats its last line. Without `replace`, a file that is there is left, and an error names the new one.
    """
    images = _as_yuv(frames if isinstance(frames, Iterator) else iter([frames]))
    if (first := next(images, None)) is None:
        raise ValueError("a video needs at least one frame")
    with (
        atomic_path(Path(path), locked=True, replace=replace) as partial,
        open_container(partial, "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata.update(metadata or {})
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), dict(_X264_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = first.height, first.width
        # PyAV's default cuts each frame into slices, which is slower and compresses less well.
        codec.thread_type, codec.thread_count = "FRAME", _X264_THREADS
        codec.pix_fmt = "yuv420p"
        # Players guess an untagged video's colours from its size.
        codec.color_primaries = codec.color_trc = codec.colorspace = _BT709
        codec.color_range = ColorRange.MPEG
        # Every stream must be added before the first packet.
        tracks = [container.add_stream("aac", sound.rate, layout=sound.layout) for sound in sounds]
        for image in chain([first], images):
            container.mux(stream.encode(image))
        container.mux(stream.encode())
        for track, sound in zip(tracks, sounds, strict=True):
            samples = av.AudioFrame.from_ndarray(sound.samples, format="fltp", layout=sound.layout)
            samples.sample_rate, samples.pts = sound.rate, 0
            container.mux([*track.encode(samples), *track.encode()])


def _as_yuv(chunks: Iterator[Any]) -> Iterator[av.VideoFrame]:
    reformatter = VideoReformatter()  # one for all frames, since each builds tables and starts threads
    for image in chain.from_iterable(map(as_frames, chunks)):
        height, width, _ = image.shape
        if height % 2 or width % 2:
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        yield reformatter.reformat(
            av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )

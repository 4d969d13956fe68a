"""From a video file to the frames that are trained on, cropped to one of a few sizes so that they can be batched."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

from vsa_pipelines.containers import open_container
from vsa_pipelines.data.pictures import (
    Pixels,
    RgbConverter,
    deinterlaced,
    is_hdr,
    is_read_differently,
    orientation,
    with_png_profile,
)

Size = tuple[int, int]  # height, width

_ASPECTS = (1, 4 / 3, 3 / 4, 16 / 9, 9 / 16)
_DISTINCT = math.log(1.1)  # a shape within 10% of an existing bucket does not get its own
_FULL = 0.8  # the share of the area that a bucket must keep once its sides are rounded down


def make_buckets(size: Size, multiple: Size) -> tuple[Size, ...]:
    """`size` itself, then other common shapes with at most its area and sides divisible by `multiple`."""
    height, width = size
    area = height * width
    shapes = [(width, height), *((math.sqrt(area / aspect), math.sqrt(area * aspect)) for aspect in _ASPECTS)]
    buckets = [size]
    for tall, wide in shapes:
        bucket = int(tall // multiple[0]) * multiple[0], int(wide // multiple[1]) * multiple[1]
        if math.prod(bucket) >= _FULL * area and all(
            _distance(bucket, other) > _DISTINCT for other in buckets
        ):
            buckets.append(bucket)
    return tuple(buckets)


def nearest_bucket(buckets: tuple[Size, ...], height: float, width: float) -> Size:
    """The bucket that crops the least from a picture of this shape."""
    return min(buckets, key=lambda bucket: _distance(bucket, (height, width)))


def _distance(first: tuple[float, float], second: tuple[float, float]) -> float:
    return abs(math.log(first[1] / first[0] * second[0] / second[1]))


_CLIPS_AHEAD = 4


class UnusableClip(Exception):
    """The clip is skipped. The message says why."""


@dataclass(frozen=True)
class ClipFormat:
    buckets: tuple[Size, ...]
    num_frames: int
    fps: float
    strict_fps: bool = False  # skip a clip that is too short at `fps`, even with enough frames of its own


@dataclass(frozen=True)
class Decoded:
    frames: NDArray[np.uint8]  # [frames, height, width, 3], RGB
    fps: float  # the format's, unless the clip was too slow or too short to be resampled
    was_hdr: bool
    had_sound: bool
    repeats: int  # frames that are the one before again, where a variable rate fell below `fps`
    available: int  # the most frames that the clip has to give at `fps`


def decode_clip(path: Path, wanted: ClipFormat) -> Decoded:
    """The start of the clip, upright, resampled, and cropped about its centre to the nearest bucket."""
    try:
        indices, fps, available = choose_frames(_frame_times(path), wanted)
        uses = Counter(indices)
        with _open(path) as stream:
            aspect, convert = float(stream.sample_aspect_ratio or 1), RgbConverter(path)
            frames, was_hdr, had_sound = [], False, bool(stream.container.streams.audio)
            for index, frame in enumerate(islice(deinterlaced(_frames(stream)), indices[-1] + 1)):
                if index in uses:
                    frames += [_fit(frame, convert, aspect, wanted.buckets)] * uses[index]
                    was_hdr = is_hdr(frame)
    except (av.FFmpegError, OSError) as error:
        raise UnusableClip(f"it cannot be decoded ({error.strerror})") from error
    if len(frames) < wanted.num_frames:
        raise UnusableClip(f"it breaks off after {len(frames)} of the {wanted.num_frames} frames needed")
    if len({frame.shape for frame in frames}) > 1:
        raise UnusableClip("its shape changes part of the way through")
    return Decoded(np.stack(frames), fps, was_hdr, had_sound, len(indices) - len(uses), available)


def is_read_as_before(path: Path, first_release: bool) -> bool:
    """Whether earlier releases took the same frames from this clip, judging by its timing and first frame."""
    try:
        with _open(path) as stream:
            first = next(_frames(stream), None)
            if first is None or is_read_differently(first, first_release):
                return False
        return _is_steady(_frame_times(path)) and not has_lost_its_start(path)
    except (av.FFmpegError, OSError, UnusableClip):
        return False  # decoding will fail too, and report it


def has_lost_its_start(path: Path) -> bool:
    """Whether its first packets give no frames. Earlier releases counted them, and so took the wrong frames."""
    try:
        return len(_frame_times(path)) < len(_packet_times(path))
    except (av.FFmpegError, OSError, UnusableClip):
        return False  # no release can have cached it


def decode_clips(
    paths: Sequence[Path], wanted: ClipFormat, report: Callable[[str], None]
) -> Iterator[tuple[int, Decoded]]:
    """The usable clips, each with its index in `paths`. Threads decode a few clips ahead of the caller."""
    at_own_rate, hdr, repeating = [], [], []
    with ThreadPoolExecutor(_CLIPS_AHEAD) as pool:
        started = (pool.submit(decode_clip, path, wanted) for path in paths)
        ahead = deque(islice(started, _CLIPS_AHEAD))
        for index, path in enumerate(paths):
            ahead.extend(islice(started, 1))
            try:
                decoded = ahead.popleft().result()
            except UnusableClip as fault:
                report(f"skipped {path}: {fault}")
                continue
            if decoded.fps != wanted.fps:
                at_own_rate.append(f"{path.name} at {decoded.fps:.4g} fps")
            if decoded.was_hdr:
                hdr.append(path.name)
            if decoded.repeats:
                repeating.append(f"{path.name} in {decoded.repeats} of its {wanted.num_frames}")
            yield index, decoded
    if repeating:
        report(
            f"frames are repeated where a variable rate falls below {wanted.fps:g} fps: "
            f"{len(repeating)} of {len(paths)} clips, such as {repeating[0]}"
        )
    if hdr:
        report(
            f"converted from HDR, with highlights clipped: {len(hdr)} of {len(paths)} clips, such as {hdr[0]}"
        )
    if at_own_rate:
        report(
            f"too slow or too short to resample to {wanted.fps:g} fps, and so taken frame by frame: "
            f"{len(at_own_rate)} of {len(paths)} clips, such as {at_own_rate[0]}"
        )


def choose_frames(times: NDArray[np.float64], wanted: ClipFormat) -> tuple[list[int], float, int]:
    """Which frames to take, given when each is shown. Only a variable rate repeats any.

    Also returns their rate, and the most frames that could have been taken in the same way.
    """
    count, needed = len(times), wanted.num_frames
    if count < needed:
        raise UnusableClip(f"it has {count} frames, and {needed} are needed (--num-frames)")
    if count == 1 or times[-1] == times[0]:
        return list(range(needed)), wanted.fps, count
    own_fps = (count - 1) / (times[-1] - times[0])
    # A millisecond is Matroska's clock tick: rounding to it must not cost a clip its last frame.
    available = int((count / own_fps + 1e-3) * wanted.fps)
    is_steady, steps = _is_steady(times), np.arange(needed)
    if available >= needed and (own_fps > wanted.fps or not is_steady):
        # A frame takes over halfway from the one before, but after a pause only half a step before its time.
        starts = np.maximum((times[:-1] + times[1:]) / 2, times[1:] - 0.5 / wanted.fps)
        indices = np.searchsorted(starts, times[0] + steps / wanted.fps - 1e-9)
        if is_steady:  # jitter must not repeat a frame
            indices = np.minimum(np.maximum.accumulate(indices - steps), count - needed) + steps
        return indices.tolist(), wanted.fps, min(available, count)
    if own_fps > wanted.fps and wanted.strict_fps:
        raise UnusableClip(
            f"its {count} frames at {own_fps:.4g} fps are {available} at {wanted.fps:g} fps, "
            f"and {needed} are needed (--num-frames, --fps)"
        )
    if not is_steady and times[needed - 1] > times[0]:
        own_fps = (needed - 1) / (times[needed - 1] - times[0])
    return list(range(needed)), wanted.fps if abs(own_fps / wanted.fps - 1) < 0.01 else float(own_fps), count


def _is_steady(times: NDArray[np.float64]) -> bool:
    """Whether every frame is within half a frame of where a constant rate would put it."""
    if len(times) < 3:
        return True
    even, gap = np.linspace(times[0], times[-1], len(times), retstep=True)
    return bool(np.abs(times - even).max() <= gap / 2)


@contextmanager
def _open(path: Path) -> Iterator[av.VideoStream]:
    with open_container(path) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise UnusableClip("it has no video stream that can be decoded")
        yield stream


def _frames(stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    """FFmpeg's own VP8 and VP9 decoders drop the transparency of a WebM."""
    decoder: Any = stream.codec_context
    if {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode") == "1":
        decoder = av.CodecContext.create("libvpx-vp9" if decoder.name == "vp9" else "libvpx", "r")
    for packet in stream.container.demux(stream):  # type: ignore[attr-defined]
        for frame in decoder.decode(packet):
            yield with_png_profile(frame, bytes(packet)) if decoder.name in ("png", "apng") else frame


def _frame_times(path: Path) -> NDArray[np.float64]:
    """When each frame is shown, in seconds.

    A clip that was cut without encoding it again starts with packets whose key frame is gone. They give no
    frames, so time starts at the first frame that decodes.
    """
    with _open(path) as stream:
        first = next(_frames(stream), None)
    return _packet_times(path, start=None if first is None else first.pts)


def _packet_times(path: Path, start: int | None = None) -> NDArray[np.float64]:
    """In seconds, in order, and without decoding. Leaves out those whose time stamp is before `start`."""
    with _open(path) as stream:
        packets = stream.container.demux(stream)  # type: ignore[attr-defined]
        stamps = [packet.pts for packet in packets if packet.size and not packet.is_discard]
        if None in stamps or stream.time_base is None:
            return np.arange(len(stamps)) / float(stream.guessed_rate or 25)
        shown = sorted(stamp for stamp in stamps if start is None or stamp >= start)
        return np.array(shown, dtype=np.float64) * float(stream.time_base)


def _fit(
    frame: av.VideoFrame, convert: RgbConverter, pixel_aspect: float, buckets: tuple[Size, ...]
) -> Pixels:
    swapped, down, across = orientation(frame)
    upright = -1 if swapped else 1
    shown = (frame.height, frame.width * pixel_aspect)
    height, width = nearest_bucket(buckets, *shown[::upright])[::upright]
    scale = max(height / shown[0], width / shown[1])
    image = convert(frame, round(shown[0] * scale), round(shown[1] * scale))
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    image = image[top : top + height, left : left + width]
    return (image.swapaxes(0, 1) if swapped else image)[::down, ::across].copy()

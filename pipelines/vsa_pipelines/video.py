"""Writing frames, and any sound, as a video that plays in a browser."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import ColorRange, Colorspace
from numpy.typing import NDArray

from vsa_pipelines.console import UserError
from vsa_pipelines.containers import open_container
from vsa_pipelines.files import atomic_path

Frames = NDArray[np.uint8]  # [frames, height, width, 3], RGB

_X264_OPTIONS = {
    "crf": "17",  # close to lossless by eye
    "x264-params": "cpu-independent=1",  # without it, the same frames can give a different file each time
}
_BT709 = 1  # FFmpeg's code for the primaries, transfer curve and matrix alike


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]  # [channels, samples], from -1 to 1
    rate: int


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
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise UserError("the frames hold NaN or infinity. If the model ran in float16, use bfloat16.")
    scale = 255 if tensor.is_floating_point() else 1
    # On the tensor's own device, and frame by frame to need little of its memory.
    pixels = torch.empty(tensor.shape, dtype=torch.uint8, device=tensor.device)
    for out, frame in zip(pixels, tensor, strict=True):
        out.copy_((frame.float() * scale).round().clamp(0, 255))
    return pixels.cpu().numpy()


def write_video(
    frames: Any,
    path: str | os.PathLike[str],
    fps: float,
    sounds: Sequence[Sound] = (),
    metadata: Mapping[str, str] | None = None,
    replace: bool = True,
) -> None:
    """Write what `as_frames` accepts as H.264 yuv420p in an mp4, with an AAC track for each sound.

    An odd size repeats its last line. Without `replace`, a file that is there is left, and an error names the new one.
    """
    pixels = as_frames(frames)
    pixels = np.pad(pixels, [(0, 0), (0, pixels.shape[1] % 2), (0, pixels.shape[2] % 2), (0, 0)], mode="edge")
    with (
        atomic_path(Path(path), locked=True, replace=replace) as partial,
        open_container(partial, "w", format="mp4", options={"movflags": "+faststart"}) as container,
    ):
        container.metadata.update(metadata or {})
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), dict(_X264_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = pixels.shape[1:3]
        codec.pix_fmt = "yuv420p"
        # Players guess an untagged video's colours from its size.
        codec.color_primaries = codec.color_trc = codec.colorspace = _BT709
        codec.color_range = ColorRange.MPEG
        # Every stream must be added before the first packet.
        tracks = [_add_track(container, sound) for sound in sounds]
        for image in pixels:
            container.mux(stream.encode(_as_yuv(image)))
        container.mux(stream.encode())
        for track, sound in zip(tracks, sounds, strict=True):
            samples = av.AudioFrame.from_ndarray(sound.samples, format="fltp", layout=track.layout.name)
            samples.sample_rate, samples.pts = sound.rate, 0
            container.mux([*track.encode(samples), *track.encode()])


def _as_yuv(image: NDArray[np.uint8]) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
        format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
    )


def _add_track(container: av.container.OutputContainer, sound: Sound) -> av.AudioStream:
    return container.add_stream("aac", sound.rate, layout="mono" if len(sound.samples) == 1 else "stereo")

"""The image, video or control video that a model starts from."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageOps

from vsa_pipelines.console import UserError
from vsa_pipelines.data.decode import ClipFormat, Decoded, UnusableClip, decode_clip, make_buckets
from vsa_pipelines.data.pictures import to_srgb
from vsa_pipelines.model.families.model import Model, Pictures
from vsa_pipelines.request import LIMITS, STRENGTH, Inputs, Video


def read_conditions(model: Model, video: Video, inputs: Inputs) -> dict[str, Any]:
    """The keywords that hand the inputs to the model's pipeline."""
    if inputs.video is not None:
        frames, geometry = read_video(model, video, inputs.video), model.geometry
        if geometry.patch[0] > 1:  # CogVideoX 1.5 redraws only whole patches, so the first frame fills one
            frames = frames[:1] * (-len(frames) % (geometry.compression[0] * geometry.patch[0])) + frames
        return {"video": frames, "strength": inputs.strength or STRENGTH}
    image = None
    if inputs.image is not None:  # cropped, since the pipeline would stretch it
        height, width, _ = video.size
        image = ImageOps.fit(read_image(inputs.image), (width, height), Image.Resampling.LANCZOS)
    control = None if inputs.control_video is None else read_video(model, video, inputs.control_video)
    return model.conditions(video, image, control)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(
            f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}."
        ) from error


def image_size(path: Path) -> tuple[int, int]:
    """(width, height) when upright. Most formats tell it without being decoded."""
    with _opened(path) as file:
        is_on_its_side = False
        with suppress(OSError, SyntaxError):  # `read_image` reports damaged pixels
            if file.format == "TIFF":  # Pillow turns these by itself
                file.load()
            is_on_its_side = file.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (file.height, file.width) if is_on_its_side else file.size


def read_image(path: Path) -> Image.Image:
    """Upright, in sRGB, with white behind what is transparent."""
    with _opened(path) as file:
        image, profile = ImageOps.exif_transpose(file), file.info.get("icc_profile")
    if image.mode.startswith("I;16"):  # Pillow clips 16-bit grey instead of scaling it
        image = image.convert("I").point(lambda value: value / 257)
    image = to_srgb(image, profile, path)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def video_shape(model: Model, video: Video, path: Path) -> tuple[int, int]:
    """(width, height) of the model's size that is nearest in shape to the file's."""
    sizes = make_buckets(video.size[:2], model.geometry.multiples[1:])
    _, height, width, _ = _decoded(path, ClipFormat(sizes, 1, video.rate)).frames.shape
    return width, height


def _decoded(path: Path, wanted: ClipFormat) -> Decoded:
    try:
        return decode_clip(path, wanted)
    except UnusableClip as error:
        raise UserError(f"cannot use the video {path}: {error}.") from error


def read_video(model: Model, video: Video, path: Path) -> Pictures:
    (height, width, num_frames), fps = video.size, video.rate
    clip = _decoded(path, ClipFormat(((height, width),), num_frames, fps))
    if clip.fps != fps:
        warnings.warn(
            f"{path} is at {clip.fps:.4g} fps, and too slow or too short to resample to {fps:g} fps. It is "
            f"taken frame by frame, so its motion lasts {clip.fps / fps:.2g} times as long. "
            f"Give --fps {clip.fps:.4g} to keep its speed.",
            stacklevel=2,
        )
    if clip.available > num_frames:
        most = _most_frames(model, video, clip.available)
        advice = f" --num-frames {most} keeps the most." if most > num_frames else ""
        warnings.warn(
            f"{path} has {clip.available} frames at {clip.fps:.4g} fps, and the last "
            f"{clip.available - num_frames} are left out.{advice}",
            stacklevel=2,
        )
    if clip.had_sound:
        warnings.warn(f"{path} has sound, and the new video will have none.", stacklevel=2)
    return [Image.fromarray(frame) for frame in clip.frames]


def _most_frames(model: Model, video: Video, available: int) -> int:
    """The longest video, of up to `available` frames, that the model can make at its size."""
    height, width, num_frames = video.size
    for count in range(min(available, LIMITS["num_frames"]), num_frames, -1):
        with suppress(UserError):
            model.geometry.check(height, width, count)
            return count
    return num_frames

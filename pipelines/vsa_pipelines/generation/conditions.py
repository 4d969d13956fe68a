"""The image, video or control video that a model starts from."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusers.pipelines.hunyuan_video1_5.image_processor import HunyuanVideo15ImageProcessor
from PIL import ExifTags, Image, ImageOps

from vsa_pipelines.console import UserError
from vsa_pipelines.data.decode import ClipFormat, Decoded, UnusableClip, decode_clip, make_buckets
from vsa_pipelines.data.pictures import to_srgb
from vsa_pipelines.model.choosing import Model
from vsa_pipelines.model.defaults import LIMITS
from vsa_pipelines.model.kinds import HUNYUAN_15_IMAGE, WAN_VACE

_UNKNOWN = (128, 128, 128)  # VACE's filler for the frames that it is to make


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


def check_conditions(model: Model, has_image: bool, control_video: Path | None) -> None:
    name = model.source.name
    if control_video is not None and model.kind != WAN_VACE:
        raise UserError(f"--control-video needs a Wan VACE model, and {name} is a {model.kind.class_name}.")
    if model.kind.image == "required" and not has_image:
        raise UserError(f"{name} makes video from an image. Give one with --image.")


def conditions(model: Model, image: Image.Image | None, control_video: Path | None) -> dict[str, Any]:
    """The keywords that hand these to the model's pipeline."""
    height, width, _ = model.size
    if image is not None:  # the pipeline would stretch it
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    if model.kind == WAN_VACE:
        return _vace_conditions(model, image, control_video)
    return {} if image is None else {"image": image}


def shaped_like(model: Model, width: int, height: int) -> Model:
    """With the shape of a picture, at the model's usual area, if the model has more than one size."""
    source, config = model.source, model.source.transformer.config
    if config.get("use_learned_positional_embeddings"):  # CogVideoX 5B I2V
        return model
    if model.kind == HUNYUAN_15_IMAGE:  # its pipeline takes no size, and chooses this one
        sizes = HunyuanVideo15ImageProcessor(vae_scale_factor=source.geometry().compression[1])
        height, width = map(int, sizes.calculate_default_height_width(height, width, config.target_size))
    else:
        height, width = source.geometry().size_like(width / height, model.size[0] * model.size[1])
    return replace(model, settings=replace(model.settings, height=height, width=width))


def video_shape(model: Model, path: Path) -> tuple[int, int]:
    """(width, height) of the model's size that is nearest in shape to this video."""
    sizes = make_buckets(model.size[:2], model.source.geometry().multiples[1:])
    _, height, width, _ = _decoded(path, ClipFormat(sizes, 1, model.fps)).frames.shape
    return width, height


def _vace_conditions(model: Model, image: Image.Image | None, control_video: Path | None) -> dict[str, Any]:
    if image is None and control_video is None:
        return {}
    height, width, num_frames = model.size
    if control_video is None:
        video = [Image.new("RGB", (width, height), _UNKNOWN)] * num_frames
    else:
        video = read_video(model, control_video)
    mask = [Image.new("L", (width, height), "white")] * num_frames  # white is generated, black is kept
    if image is not None:
        video[0], mask[0] = image, Image.new("L", (width, height), "black")
    return {"video": video, "mask": mask}


def _decoded(path: Path, wanted: ClipFormat) -> Decoded:
    try:
        return decode_clip(path, wanted)
    except UnusableClip as error:
        raise UserError(f"cannot use the video {path}: {error}.") from error


def read_video(model: Model, path: Path) -> list[Image.Image]:
    height, width, num_frames = model.size
    clip = _decoded(path, ClipFormat(((height, width),), num_frames, model.fps))
    if clip.fps != model.fps:
        warnings.warn(
            f"{path} is at {clip.fps:.4g} fps, and too slow or too short to resample to {model.fps:g} fps. It is "
            f"taken frame by frame, so its motion lasts {clip.fps / model.fps:.2g} times as long. "
            f"Give --fps {clip.fps:.4g} to keep its speed.",
            stacklevel=2,
        )
    if clip.available > num_frames:
        most = _most_frames(model, clip.available)
        advice = f" --num-frames {most} keeps the most." if most > num_frames else ""
        warnings.warn(
            f"{path} has {clip.available} frames at {clip.fps:.4g} fps, and the last "
            f"{clip.available - num_frames} are left out.{advice}",
            stacklevel=2,
        )
    if clip.had_sound:
        warnings.warn(f"{path} has sound, and the new video will have none.", stacklevel=2)
    return [Image.fromarray(frame) for frame in clip.frames]


def _most_frames(model: Model, available: int) -> int:
    """The longest video, of up to `available` frames, that the model can make at its size."""
    (height, width, num_frames), geometry = model.size, model.source.geometry()
    for count in range(min(available, LIMITS["num_frames"]), num_frames, -1):
        with suppress(UserError):
            geometry.check(height, width, count)
            return count
    return num_frames


def padded_to_patches(model: Model, frames: list[Image.Image]) -> list[Image.Image]:
    """CogVideoX 1.5 redraws only whole patches of latent frames, so the first frame is repeated to fill one."""
    geometry = model.source.geometry()
    if geometry.patch[0] == 1:
        return frames
    return frames[:1] * (-len(frames) % (geometry.compression[0] * geometry.patch[0])) + frames

"""The image or control video that a Wan model starts from."""

import warnings
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from vsa_pipelines.console import UserError
from vsa_pipelines.data.decode import ClipFormat, UnusableClip, decode_clip
from vsa_pipelines.model.kinds import WAN_IMAGE, WAN_VACE
from vsa_pipelines.model.loading import Model

_UNKNOWN = (128, 128, 128)  # VACE's filler for the frames that it is to make


def read_image(path: Path) -> Image.Image:
    """Upright, in RGB, with white behind what is transparent."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(
            f"cannot read {path} as an image: {getattr(error, 'strerror', None) or error}."
        ) from error
    if image.mode.startswith("I;16"):  # Pillow clips 16-bit grey instead of scaling it
        image = image.convert("I").point(lambda value: value / 257)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def conditions(model: Model, image: Image.Image | None, control_video: Path | None) -> dict[str, Any]:
    """The keywords that hand these to the model's pipeline."""
    name, (height, width, _) = model.source.name, model.size
    if control_video is not None and model.kind != WAN_VACE:
        raise UserError(f"--control-video needs a Wan VACE model, and {name} is a {model.kind.class_name}.")
    if image is not None:  # the pipeline would stretch it
        image = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    if model.kind == WAN_VACE:
        return _vace_conditions(model, image, control_video)
    if model.kind == WAN_IMAGE and image is None:
        raise UserError(f"{name} makes video from an image. Give one with --image.")
    if model.kind != WAN_IMAGE and image is not None:
        raise UserError(
            f"--image needs a Wan I2V, TI2V or VACE model, and {name} makes video from text alone."
        )
    return {} if image is None else {"image": image}


def _vace_conditions(model: Model, image: Image.Image | None, control_video: Path | None) -> dict[str, Any]:
    if image is None and control_video is None:
        return {}
    height, width, num_frames = model.size
    if control_video is None:
        video = [Image.new("RGB", (width, height), _UNKNOWN)] * num_frames
    else:
        video = _read_video(model, control_video)
    mask = [Image.new("L", (width, height), "white")] * num_frames  # white is generated, black is kept
    if image is not None:
        video[0], mask[0] = image, Image.new("L", (width, height), "black")
    return {"video": video, "mask": mask}


def _read_video(model: Model, path: Path) -> list[Image.Image]:
    height, width, num_frames = model.size
    try:
        clip = decode_clip(path, ClipFormat(((height, width),), num_frames, model.fps))
    except UnusableClip as error:
        raise UserError(f"cannot use {path} as the control video: {error}.") from error
    if clip.fps != model.fps:
        warnings.warn(
            f"{path} is at {clip.fps:.4g} fps, and too slow or too short to resample to {model.fps:g} fps. It is "
            f"taken frame by frame, so its motion lasts {clip.fps / model.fps:.2g} times as long. "
            f"Give --fps {clip.fps:.4g} to keep its speed.",
            stacklevel=2,
        )
    return [Image.fromarray(frame) for frame in clip.frames]

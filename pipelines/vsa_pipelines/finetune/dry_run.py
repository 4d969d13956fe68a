"""`--dry-run`: which clips would be trained on, with which captions. No weights are loaded."""

import json

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import Clip
from vsa_pipelines.data.decode import ClipFormat, decode_clips
from vsa_pipelines.request import Request

_THUMBNAIL = ((64, 64),)
_FPS = 16  # Wan's


def dry_run(clips: list[Clip], request: Request, buckets: bool) -> None:
    """Print one JSON line for each usable clip. Without a model, no size or length is assumed."""
    model, wanted = request.weights.model, request.video
    if model is None:
        strict = wanted.fps is not None
        clip_format = ClipFormat(_THUMBNAIL, wanted.num_frames or 1, wanted.fps or _FPS, strict)
    else:
        from vsa_pipelines.finetune.base_model import BaseModel  # imports torch and diffusers

        clip_format = BaseModel(request, buckets).clip_format

    if videos := [clip.video for clip in clips if clip.video]:
        shapes = {index: clip.frames.shape for index, clip in decode_clips(videos, clip_format, say)}
    else:
        shapes = dict.fromkeys(range(len(clips)), (clip_format.num_frames, *clip_format.buckets[0]))
    if not shapes:
        raise UserError(f"no usable clip: all {len(clips)} were skipped, for the reasons above.")
    for index, shape in shapes.items():
        clip = clips[index]
        line: dict[str, object] = {"video": clip.video and str(clip.video), "caption": clip.captions[0]}
        if len(clip.captions) > 1:
            line["captions"] = clip.captions
        if model is not None:
            line.update(zip(("num_frames", "height", "width"), shape, strict=False))
        print(json.dumps(line))
    say(f"{len(shapes)} usable {'clips' if videos else 'prompts'}")

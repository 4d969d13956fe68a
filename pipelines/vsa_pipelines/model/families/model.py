"""What the commands need to know of a family of models. Each family overrides what differs for it.

Released models do not store their settings. One is recognised by its transformer's shape, which survives renaming and
fine-tuning, and by its name only where two share a shape. A value with no source beside it is diffusers' default.
"""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import diffusers
import torch
from PIL import Image

from vsa_backend._internal import Grid
from vsa_backend.models._internal import recorded_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.model.families.training import Training
from vsa_pipelines.model.geometry import Geometry
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.presets import read_defaults, write_defaults
from vsa_pipelines.request import Request, Video

Pipelines = Mapping[str, Literal["refused", "optional", "required"]]  # by class: whether it takes an image
Pictures = list[Image.Image]

# The authors of Wan and LTX always steer away from a list of faults. This one is in our own words.
NEGATIVE_PROMPT = (
    "washed-out or garish colours, blown highlights, blur, compression artefacts, captions, watermark, "
    "a frozen picture, a painting, cluttered background, malformed hands or faces, extra limbs, motion in reverse"
)
AT_720P = Video(height=720, width=1280)
_EULER_SCHEDULERS = {"FlowMatchEulerDiscreteScheduler", "EDMEulerScheduler", "MiniMaxH3Scheduler"}


class Model(ModelSource):
    pipelines: ClassVar[Pipelines]
    usual: ClassVar[Video]  # for a model that `release_settings` does not recognise
    other_names: ClassVar[Mapping[str, str]] = {}  # of those pipelines, in a model's index
    split_across_gpus: ClassVar[tuple[str, ...]] = ()  # the pipelines that torchrun can split
    distilled_samplers: ClassVar[Mapping[str, int]] = {}  # with their steps, which are fixed and unguided
    takes_negative_prompt: ClassVar[bool] = True
    size_multiple: ClassVar[int] = 16  # what the pipeline itself demands of height and width
    latent_frame_step: ClassVar[int] = 1  # the latent frames after the first come in groups of this many

    @property
    def own_name(self) -> str:
        """In lower case, without the folders above it. The Hub's cache has models--OWNER--NAME/snapshots/COMMIT."""
        folder = Path(os.path.normpath(self.folder))
        return (folder.parents[1].name if folder.parent.name == "snapshots" else folder.name).lower()

    def starting_from(self, image: bool, video: bool) -> Self:
        """This model with the pipeline class that takes an image, a video, or text alone."""
        pipeline = self.pipeline_from_image() if image else self.pipeline
        if image and self.pipelines[pipeline] == "refused":
            raise UserError(
                f"{self.name} makes video from text alone. For --image, use the family's image-to-video release."
            )
        if video and not (pipeline := self.pipeline_from_video() or ""):
            raise UserError(
                f"--video needs a text-to-video Wan 2.1 or CogVideoX, and {self.name} is neither."
            )
        return self if pipeline == self.pipeline else replace(self, pipeline=pipeline)

    def pipeline_from_image(self) -> str:
        """The one that takes an image with the same weights, if there is another."""
        return self.pipeline

    def pipeline_from_video(self) -> str | None:
        """The one that redraws a video with the same weights."""
        return None

    @property
    def needs_image(self) -> bool:
        return self.pipelines.get(self.pipeline) == "required"

    def defaults(self) -> Request:
        """The authors' settings, overridden by the file beside the model."""
        stored = read_defaults(self.folder)
        video = reduce(Video.overridden_by, self.release_settings(), self.usual)
        video = self.for_sampler(video, stored.video.sampler)
        # A model that was saved after apply_vsa restores its own sparsity or tolerance.
        sparsity = None if recorded_settings(self.transformer) else self.trained_sparsity()
        return Request.of(**video.stated(), sparsity=sparsity).overridden_by(stored)

    def save_defaults(self, folder: Path, video: Video) -> None:
        """Beside a saved pipeline. Its sparsity is in its transformer's config."""
        write_defaults(folder, Request(video=video))

    def release_settings(self) -> Iterator[Video]:
        """Where this release differs from the `usual`."""
        return iter(())

    def trained_sparsity(self) -> float | None:
        return None

    def check(self, video: Video) -> None:
        """Raise for what the pipeline would refuse or ignore only after loading."""
        if video.guidance_2 is not None and self.index.get("boundary_ratio") is None:
            raise UserError(f"guidance_2 is for a second expert, and {self.name} has none. Leave it out.")

    def check_release(self, from_image: bool) -> None:
        """Raise if this release cannot run here, whatever the video's settings."""

    @cached_property
    def geometry(self) -> Geometry:
        config, (frames, pixels) = self.transformer.config, self.compression(self.skeletons["vae"])
        patch = config.patch_size
        depth, rows, columns = (config.patch_size_t or 1, patch, patch) if isinstance(patch, int) else patch
        height, width = (math.lcm(pixels * side, self.size_multiple) for side in (rows, columns))
        return Geometry(
            compression=(frames, pixels, pixels),
            patch=(depth, rows, columns),
            multiples=(frames * self.latent_frame_step, height, width),
            longest_axis=config.get("rope_max_seq_len"),
        )

    def compression(self, vae: Any) -> tuple[int, int]:
        """Frames and pixels to a latent."""
        stated = vae if "spatial_compression_ratio" in vars(vae) else vae.config  # LTX computes them
        return stated.temporal_compression_ratio, stated.spatial_compression_ratio

    def grid(self, video: Video) -> Grid:
        return self.geometry.grid(*video.size)

    def shaped_like(self, picture: tuple[int, int], video: Video, is_given: bool) -> tuple[int, int]:
        """(height, width) for a video that starts from a picture of this (width, height), unless a size `is_given`."""
        height, width, _ = video.size
        return (
            (height, width) if is_given else self.geometry.size_like(picture[0] / picture[1], height * width)
        )

    def authors_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def dtype_of(self, part: str, dtype: torch.dtype) -> torch.dtype:
        """That part's dtype, when the transformer is in `dtype`."""
        return dtype

    @property
    def samplers(self) -> tuple[str, ...]:
        """Those that take any number of steps. Here "euler" is the model's own scheduler, if that is one."""
        has_euler = not _EULER_SCHEDULERS.isdisjoint(self.parts.get("scheduler", ()))
        is_plain_euler = has_euler and not self.scheduler_config.get("stochastic_sampling")
        return ("model", "euler") if is_plain_euler else ("model",)

    def for_sampler(self, defaults: Video, sampler: str | None) -> Video:
        """The defaults when `sampler` takes the place of their own."""
        return defaults

    def scheduler(self, video: Video) -> Any:
        return self._scheduler_with({} if video.flow_shift is None else self._with_shift(video.flow_shift))

    def _scheduler_with(self, changes: Mapping[str, Any]) -> Any:
        name = self.parts["scheduler"][1]
        if not hasattr(diffusers, name):
            raise UserError(f"the scheduler of {self.name} is a {name}, which is not in diffusers.")
        return getattr(diffusers, name).from_config({**self.scheduler_config, **changes})

    def _with_shift(self, shift: float) -> dict[str, Any]:
        config = self.scheduler_config
        # Dynamic shifting would work the shift out from the video's size.
        fixed = {"use_dynamic_shifting": False} if "use_dynamic_shifting" in config else {}
        if config.get("use_flow_sigmas"):
            return fixed | {"flow_shift": shift}
        if "shift" in config and self.recipe is None:
            return fixed | {"shift": shift}
        raise UserError(
            f"the schedule of {self.name} ({self.parts['scheduler'][1]}) has no shift to set. Leave out --flow-shift."
        )

    def from_pretrained(
        self, pipeline_class: Any, folder: Path, dtype: torch.dtype, loaded: dict[str, Any]
    ) -> Any:
        dtypes = {part: self.dtype_of(part, dtype) for part in self.skeletons}
        unused = dict.fromkeys(self.parts.keys() & self.unused_parts)
        return pipeline_class.from_pretrained(
            str(folder), dtype=dtypes, use_safetensors=True, **loaded | unused
        )

    def conditions(self, video: Video, image: Image.Image | None, control: Pictures | None) -> dict[str, Any]:
        """The keywords that hand the pipeline a first frame and a control video."""
        return {} if image is None else {"image": image}

    @property
    def takes_control_video(self) -> bool:
        return False

    def call_arguments(
        self, pipe: Any, video: Video, arguments: dict[str, Any], given: Any
    ) -> dict[str, Any]:
        """Changes to a call's `arguments`, which are the video's settings overridden by those `given`."""
        return {}

    def is_guided(self, video: Video) -> bool:
        is_above_1 = video.guidance is None or max(video.guidance, video.guidance_2 or 0) > 1
        return self.takes_negative_prompt and is_above_1

    def passes_a_step(self, video: Video) -> int:
        return 2 if self.is_guided(video) else 1

    def outputs(self, pipe: Any, result: Any) -> tuple[Any, list[tuple[Any, int]]]:
        """The frames of a call's first video, and any sound with its rate."""
        return result.frames[0], []

    def training(self) -> Training:
        raise UserError(
            f"{self.name} is a {self.pipeline}. Fine-tuning takes Wan text-to-video and image-to-video, "
            "and HunyuanVideo 1.5 text-to-video."
        )


def check_steps(sampler: str, fixed: int, steps: int | None) -> None:
    if steps != fixed:
        raise UserError(
            f"the {sampler} sampler takes exactly {fixed} steps, got {steps}. Leave the steps out, "
            "or choose the sampler 'model'."
        )

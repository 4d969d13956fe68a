"""MiniMax H3 and FastH3, which exist only as a modular pipeline."""

import importlib.util
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError, safe_open

from vsa_backend.models._internal import GATES, fasth3, recorded_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.files import write_json
from vsa_pipelines.model.families.model import Model, Pipelines
from vsa_pipelines.model.geometry import Geometry
from vsa_pipelines.presets import DEFAULTS_FILE, read_defaults
from vsa_pipelines.request import Video
from vsa_pipelines.text import read_json_object

FPS = 24
SHORTEST, LONGEST = 5, 15  # seconds


class H3(Model):
    pipelines: ClassVar[Pipelines] = {"MiniMaxH3ModularPipeline": "optional"}
    usual = Video(height=768, width=1344, num_frames=124, fps=FPS, steps=49)
    takes_negative_prompt = False
    unused_parts = ("transformer_ref",)

    def release_settings(self) -> Iterator[Video]:
        if self.recipe is not None:
            yield Video(steps=len(self.recipe.timesteps))

    def save_defaults(self, folder: Path, video: Video) -> None:
        super().save_defaults(folder, video)
        if self.recipe is not None:  # it alone has FastH3's noise levels
            write_json(folder / fasth3.RECIPE_FILE, read_json_object(self.folder / fasth3.RECIPE_FILE))

    def check(self, video: Video) -> None:
        super().check(video)
        if video.fps != FPS:
            raise UserError(
                f"MiniMax H3 makes {FPS} frames a second, in time with its sound. Leave out --fps."
            )
        if not SHORTEST * FPS <= video.size[2] <= LONGEST * FPS:
            raise UserError(
                f"MiniMax H3 makes {SHORTEST} to {LONGEST} seconds, so --num-frames must be from {SHORTEST * FPS} "
                f"to {LONGEST * FPS}, got {video.num_frames}."
            )
        if video.guidance not in (None, 1):
            warnings.warn("--guidance has no effect: MiniMax H3 has its guidance built in.", stacklevel=2)

    def check_release(self, from_image: bool) -> None:
        needs_torchvision = "Qwen3VLProcessor" in self.parts.get("processor", ())
        if needs_torchvision and not importlib.util.find_spec("torchvision"):
            raise UserError(
                "MiniMax H3's text encoder needs torchvision. Install the build that matches your PyTorch: "
                "pip install torchvision"
            )
        if self.recipe or "fasth3" in Path(self.absolute_name).name.lower() or self._has_gates():
            self._check_fasth3(from_image)

    def _check_fasth3(self, from_image: bool) -> None:
        """Its weights have H3's shape, and only its recipe tells how to sample them."""
        if from_image:
            warnings.warn(
                "FastH3 was distilled on text alone, so it may not follow --image. MiniMax H3 itself does.",
                stacklevel=2,
            )
        stated, recorded = read_defaults(self.folder).stated(), recorded_settings(self.transformer)
        if self.recipe is None and not ("steps" in stated and "sparsity" in stated | recorded):
            fault = (
                f"{self.name} looks like FastH3, but has no {fasth3.RECIPE_FILE} to give its steps and sparsity. "
                f"Copy that file from the release, or state both in {DEFAULTS_FILE}."
            )
            if not recorded:  # one saved after apply_vsa may be H3 with the user's own gates
                raise UserError(fault)
            warnings.warn(fault, stacklevel=2)

    def _has_gates(self) -> bool:
        """A damaged file is left for loading to report."""
        for path in (self.folder / "transformer").glob("*.safetensors"):
            with suppress(SafetensorError, OSError), safe_open(path, "pt", backend="pread") as file:
                if any(GATES.attribute in name for name in file.keys()):  # noqa: SIM118
                    return True
        return False

    def compression(self, vae: Any) -> tuple[int, int]:
        return vae.config.clip_length, super().compression(vae)[1]

    @cached_property
    def geometry(self) -> Geometry:
        """17n + 5 frames make 5n + 2 latent frames."""
        latents = self.skeletons["vae"].tokens_chunk_size
        return replace(super().geometry, first_frames=latents, first_latents=2, chunk_latents=latents)

    def weights_folder(self, without: Collection[str] = ()) -> Path:
        return self.folder_with([part for part in self.used_parts if part not in without])

    def from_pretrained(
        self, pipeline_class: Any, folder: Path, dtype: torch.dtype, loaded: dict[str, Any]
    ) -> Any:
        """Each other part is loaded from `folder` by itself, since `load_components` only logs a part that fails."""
        pipe, parts = pipeline_class.from_pretrained(str(folder), trust_remote_code=False), dict(loaded)
        for name in pipe.pretrained_component_names:
            if name in self.unused_parts or name in loaded:
                continue
            if name not in self.parts:
                raise UserError(f"{self.name} lists no {name}, which MiniMax H3 needs.")
            weights = {"dtype": dtype, "use_safetensors": True} if name in self.skeletons else {}
            location = {"pretrained_model_name_or_path": str(folder), "subfolder": name}
            parts[name] = pipe.get_component_spec(name).load(**location, **weights)
        pipe.update_components(**parts)
        return pipe

    def call_arguments(
        self, pipe: Any, video: Video, arguments: dict[str, Any], given: Any
    ) -> dict[str, Any]:
        """Its pipeline counts the noise levels, with the last zero."""
        size = dict(zip(("height", "width", "num_frames"), video.size, strict=True))
        return size | {"num_inference_steps": (video.steps or 0) + 1} | given

    def outputs(self, pipe: Any, result: Any) -> tuple[Any, list[tuple[Any, int]]]:
        return result.videos[0], [(result.audio[0], result.sampling_rate)]

"""A model, in a folder or on the Hugging Face Hub, as far as its configs describe it. No weights are read."""

import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import diffusers
import huggingface_hub
import torch
import transformers

from vsa_backend._internal import Grid
from vsa_backend.models._internal import family_of, fasth3, from_hub, recorded_settings
from vsa_pipelines import demo
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.model.defaults import DEFAULTS_FILE, MOST_PIXELS, Defaults, read_defaults
from vsa_pipelines.model.kinds import H3, KINDS, known_defaults, sampling_defaults
from vsa_pipelines.model.tokenizers import load_tokenizer
from vsa_pipelines.text import read_json_object


@dataclass(frozen=True)
class Geometry:
    compression: Grid  # frames to a chunk of latent frames, and pixels to a latent
    patch: Grid  # latents to a token
    multiples: Grid  # of (num_frames - first_frames, height, width)
    longest_axis: int | None = None  # in tokens, where the rotary tables end
    first_frames: int = 1  # these come before the chunks, and make `first_latents` latent frames
    first_latents: int = 1
    chunk_latents: int = 1

    def grid(self, height: int, width: int, num_frames: int) -> Grid:
        chunks = (num_frames - self.first_frames) // self.compression[0]
        latent_frames = self.first_latents + chunks * self.chunk_latents
        return (
            math.ceil(latent_frames / self.patch[0]),
            height // (self.compression[1] * self.patch[1]),
            width // (self.compression[2] * self.patch[2]),
        )

    def check(self, height: int, width: int, num_frames: int) -> None:
        """Raise unless the model makes exactly this size: pipelines round, with only a log line."""
        sizes = (
            ("--num-frames", num_frames, self.first_frames),
            ("--height", height, 0),
            ("--width", width, 0),
        )
        faults = [
            _fault(option, size, multiple, offset)
            for (option, size, offset), multiple in zip(sizes, self.multiples, strict=True)
            if (size - offset) % multiple
        ]
        if faults:
            raise UserError(" ".join(faults))
        if (pixels := height * width * num_frames) > MOST_PIXELS:
            raise UserError(
                f"this video has {pixels:,} pixels, and the limit is {MOST_PIXELS:,}. "
                "Choose a smaller --height, --width or --num-frames."
            )
        for (option, size, _), tokens in zip(sizes, self.grid(height, width, num_frames), strict=True):
            if self.longest_axis is not None and tokens > self.longest_axis:
                raise UserError(
                    f"{option} {size} is {tokens} tokens, and this model has positions for "
                    f"{self.longest_axis}. Choose a smaller value."
                )

    def size_like(self, aspect: float, area: int) -> tuple[int, int]:
        """The valid (height, width) nearest to `area` pixels with width / height = `aspect`."""
        _, rows, columns = self.multiples
        height = math.sqrt(area / aspect)
        return max(1, round(height / rows)) * rows, max(1, round(height * aspect / columns)) * columns


def _fault(option: str, size: int, multiple: int, offset: int) -> str:
    below = size - (size - offset) % multiple
    nearest = " or ".join(str(valid) for valid in (below, below + multiple) if valid > 0)
    rule = f"a multiple of {multiple}" + (f", plus {offset}" if offset else "")
    return f"{option} {size} does not suit this model, which needs {rule}: use {nearest}."


DEMO_NAME = "demo"
EXPERTS = {"high": "transformer", "low": "transformer_2"}  # Wan 2.2's, by their range of noise
INDEX_FILE = "model_index.json"
MODULAR_INDEX_FILE = "modular_model_index.json"
_CONFIG_FILES = (
    INDEX_FILE,
    MODULAR_INDEX_FILE,
    DEFAULTS_FILE,
    fasth3.RECIPE_FILE,
    "*/config.json",
    "*/scheduler_config.json",
)
_HAS_WEIGHTS = re.compile("transformer|.*vae|.*encoder|connectors|vocoder")


class ModelConfigs:
    """Any diffusers pipeline, whether or not the commands can run it."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        """`model` is a folder, else a Hub ID. The string "demo" is the built-in model, unlike "./demo"."""
        self.name = os.fspath(model)
        folder = demo.MODEL if model == DEMO_NAME else Path(model).expanduser()
        self.on_hub, self.revision = not folder.exists(), revision
        if revision is not None and not self.on_hub:
            raise UserError(f"--revision is for a Hub ID, and {self.name} is a folder.")
        with as_user_error():
            fasth3.check_release_name(folder.name)
            self.folder = self._fetch(_CONFIG_FILES) if self.on_hub else folder.absolute()
            self.index = _read_index(self.folder, self.name)
            file = self.folder / fasth3.RECIPE_FILE
            has_recipe = fasth3.may_have_recipe(str(self.index.get("_class_name"))) and file.is_file()
            self.recipe = fasth3.read_recipe(file) if has_recipe else None

    @property
    def absolute_name(self) -> str:
        """The Hub ID or the full path, which finds the model from any working directory."""
        return self.name if self.on_hub or self.name == DEMO_NAME else str(self.folder)

    @property
    def parts(self) -> dict[str, list[Any]]:
        """Each part's library and class."""
        listed = {part: entry[:2] for part, entry in self.index.items() if isinstance(entry, list)}
        return {part: entry for part, entry in listed.items() if len(entry) == 2 and entry[0] is not None}

    @property
    def weighted_parts(self) -> list[str]:
        return [part for part in self.parts if _HAS_WEIGHTS.match(part)]

    def skeleton(self, part: str) -> Any:
        """Built on the meta device: its full config and shapes, and no memory."""
        return _skeleton(self.folder / part, *self.parts[part])

    def _fetch(self, patterns: Sequence[str]) -> Path:
        """The Hub's folder for this model, with at least these files in it."""
        if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name):
            raise UserError(f"there is no folder {self.name}, and a Hub ID has the form OWNER/NAME.")
        return self._download(huggingface_hub.snapshot_download, allow_patterns=list(patterns))

    def _download(self, download: Callable[..., Any], **options: Any) -> Path:
        try:
            return Path(from_hub(partial(download, self.name, revision=self.revision, **options)))
        except FileNotFoundError as error:
            raise UserError(
                f"there is no folder {self.name}, and the Hugging Face Hub did not supply that model. "
                "Check the spelling and the connection; a gated model needs `hf auth login`. "
                f"The Hub's client said: {error}"
            ) from error


class ModelSource(ModelConfigs):
    """A pipeline that the commands can run."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        super().__init__(model, revision)
        if str(class_name := self.index.get("_class_name")) not in KINDS:
            raise UserError(
                f"{self.name} is a {class_name}, and the pipelines that can be run are {', '.join(KINDS)}. "
                "`vsa info --model` says whether apply_vsa takes it in Python."
            )
        self.kind = KINDS[self.index["_class_name"]]

    @property
    def used_parts(self) -> list[str]:
        return [part for part in self.parts if part not in self.kind.unused_parts]

    @property
    def left_out(self) -> dict[str, None]:
        """The keywords that make diffusers skip the unused parts."""
        return dict.fromkeys(self.parts.keys() & self.kind.unused_parts)

    def weights_folder(self, without: Collection[str] = ()) -> Path:
        """The folder with everything in it but these parts, downloaded if need be."""
        if not self.on_hub:
            return self.folder
        if self.kind == H3:  # a modular pipeline has no download of its own
            return self._fetch([f"{part}/*" for part in self.used_parts if part not in without])
        skipped = self.left_out | dict.fromkeys(without)
        pipeline_class = getattr(diffusers, self.kind.class_name)
        return self._download(pipeline_class.download, use_safetensors=True, **skipped)

    def bytes_without(self, folder: Path, parts: Collection[str]) -> int:
        """The size of the other parts' files in `folder`, which is from `weights_folder`."""
        files = (file for part in self.used_parts if part not in parts for file in (folder / part).iterdir())
        return sum(file.stat().st_size for file in files)

    def tokenizers(self) -> dict[str, Any]:
        """They are small, so they are fetched and loaded before the weights."""
        parts = [part for part in self.used_parts if part.startswith("tokenizer")]
        folder = self._fetch([f"{part}/*" for part in parts]) if self.on_hub else self.folder
        return {part: load_tokenizer(folder / part, self.parts[part][1]) for part in parts}

    @cached_property
    def skeletons(self) -> dict[str, Any]:
        """Of each part that has weights."""
        parts = {part: self.skeleton(part) for part in self.weighted_parts if part in self.used_parts}
        if "vae" not in parts or not {"transformer", "transformer_2"} & set(parts):
            raise UserError(f"{self.name}: {INDEX_FILE} must list a transformer and a vae.")
        return parts

    @property
    def transformer(self) -> Any:
        return self.skeletons["transformer" if "transformer" in self.skeletons else "transformer_2"]

    @property
    def layers(self) -> int:
        """How many video attention layers a transformer has."""
        return len(family_of(self.transformer).layers(self.transformer))

    def defaults(self) -> Defaults:
        """The table's settings for this model, overridden by the file beside it."""
        known = known_defaults(self._own_name(), self.index, self.transformer.config)
        if recorded_settings(
            self.transformer
        ):  # saved after apply_vsa, which restores its sparsity or tolerance
            known = replace(known, sparsity=None)
        if self.recipe is not None:
            known = replace(known, steps=len(self.recipe.timesteps))
        return known.overridden_by(read_defaults(self.folder))

    def sampling_defaults(self) -> Defaults:
        return sampling_defaults(self._own_name(), self.index, self.transformer.config)

    @property
    def transformer_parts(self) -> tuple[str, ...]:
        return tuple(part for part in self.skeletons if part.startswith("transformer"))

    def geometry(self) -> Geometry:
        config = self.transformer.config
        vae, start = self.skeletons["vae"], {}
        frames, pixels = _compression(vae)
        if self.kind == H3:  # 17n + 5 frames make 5n + 2 latent frames
            frames, latents = vae.config.clip_length, vae.tokens_chunk_size
            start = {"first_frames": latents, "first_latents": 2, "chunk_latents": latents}
        patch = config.patch_size
        depth, rows, columns = (config.patch_size_t or 1, patch, patch) if isinstance(patch, int) else patch
        return Geometry(
            compression=(frames, pixels, pixels),
            patch=(depth, rows, columns),
            multiples=(
                frames * self.kind.latent_frame_step,
                math.lcm(pixels * rows, self.kind.size_multiple),
                math.lcm(pixels * columns, self.kind.size_multiple),
            ),
            longest_axis=config.get("rope_max_seq_len"),
            **start,
        )

    def _own_name(self) -> str:
        """Without the folders above it, except in the Hub's cache: models--OWNER--NAME/snapshots/COMMIT."""
        folder = Path(os.path.normpath(self.folder))
        return folder.parents[1].name if folder.parent.name == "snapshots" else folder.name


def _read_index(folder: Path, name: str) -> dict[str, Any]:
    """A release may have both an ordinary and a modular index. One that the commands can run is preferred."""
    files = [folder / file for file in (INDEX_FILE, MODULAR_INDEX_FILE) if (folder / file).is_file()]
    if not files:
        raise UserError(
            f"{name} is not a diffusers pipeline: it has no {INDEX_FILE}. Use the model's diffusers release, "
            "such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers. What `vsa finetune` wrote goes to --adapter."
        )
    indexes = [read_json_object(file) for file in files]
    return next((index for index in indexes if str(index.get("_class_name")) in KINDS), indexes[-1])


def _skeleton(folder: Path, library: str, class_name: str) -> Any:
    module = {"diffusers": diffusers, "transformers": transformers}.get(library)
    if module is None and (of_a_pipeline := getattr(diffusers.pipelines, library, None)):  # LTX-2's vocoder
        module = diffusers if hasattr(diffusers, class_name) else of_a_pipeline
    part_class = getattr(module, class_name, None)
    if part_class is None:
        raise UserError(f"{folder} is a {library}.{class_name}, which is not in diffusers or transformers.")
    config = read_json_object(folder / "config.json")
    with torch.device("meta"):
        if library != "transformers":
            return part_class.from_config(config)
        return part_class(part_class.config_class.from_dict(config))


def _compression(vae: Any) -> tuple[int, int]:
    """Frames and pixels to a latent, which each family's VAE states in its own way."""
    config = vae.config
    if "scale_factor_spatial" in config:  # Wan
        return config.scale_factor_temporal, config.scale_factor_spatial
    if isinstance(vae, diffusers.AutoencoderKLCogVideoX):
        return int(config.temporal_compression_ratio), 2 ** (len(config.block_out_channels) - 1)
    stated = vae if "spatial_compression_ratio" in vars(vae) else config  # LTX computes them
    return stated.temporal_compression_ratio, stated.spatial_compression_ratio

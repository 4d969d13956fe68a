"""A model, in a folder or on the Hugging Face Hub, as far as its configs describe it. No weights are read."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import diffusers
import huggingface_hub
import torch
import transformers

from vsa_backend.models._internal import family_of, fasth3, from_hub
from vsa_pipelines import demo
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.presets import DEFAULTS_FILE
from vsa_pipelines.text import read_json_object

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


@dataclass(frozen=True, eq=False)
class ModelSource:
    """Any diffusers pipeline. One that the commands can run is a `families.Model`."""

    unused_parts: ClassVar[tuple[str, ...]] = ()  # neither downloaded nor loaded

    name: str
    revision: str | None
    on_hub: bool
    folder: Path  # of a Hub model, it may hold only the configs
    index: Mapping[str, Any]
    pipeline: str  # the class that runs it
    recipe: fasth3.Recipe | None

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
    def used_parts(self) -> list[str]:
        return [part for part in self.parts if part not in self.unused_parts]

    @property
    def weighted_parts(self) -> list[str]:
        return [part for part in self.used_parts if _HAS_WEIGHTS.match(part)]

    @property
    def transformer_parts(self) -> tuple[str, ...]:
        return tuple(part for part in self.skeletons if part.startswith("transformer"))

    def skeleton(self, part: str) -> Any:
        """Built on the meta device: its full config and shapes, and no memory."""
        return _skeleton(self.folder / part, *self.parts[part])

    @cached_property
    def skeletons(self) -> dict[str, Any]:
        """Of each part that has weights."""
        parts = {part: self.skeleton(part) for part in self.weighted_parts}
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

    @cached_property
    def scheduler_config(self) -> dict[str, Any]:
        return read_json_object(self.folder / "scheduler" / "scheduler_config.json")

    def folder_with(self, parts: Collection[str]) -> Path:
        """The model's folder, with these parts downloaded if need be."""
        return (
            _snapshot(self.name, self.revision, [f"{part}/*" for part in parts])
            if self.on_hub
            else self.folder
        )

    def weights_folder(self, without: Collection[str] = ()) -> Path:
        """The folder with everything in it but these parts. diffusers passes over other formats of the weights."""
        if not self.on_hub:
            return self.folder
        skipped = dict.fromkeys(self.parts.keys() & {*self.unused_parts, *without})
        download = getattr(diffusers, self.pipeline).download
        return _download(
            self.name, partial(download, revision=self.revision, use_safetensors=True, **skipped)
        )

    def bytes_without(self, folder: Path, parts: Collection[str]) -> int:
        """The size of the other parts' files in `folder`, which is from `weights_folder`."""
        files = (file for part in self.used_parts if part not in parts for file in (folder / part).iterdir())
        return sum(file.stat().st_size for file in files)


def read_source(
    model: str | os.PathLike[str], revision: str | None, runnable: Collection[str]
) -> ModelSource:
    """`model` is a folder, else a Hub ID. The string "demo" is the built-in model, unlike "./demo"."""
    name, folder = os.fspath(model), demo.MODEL if model == DEMO_NAME else Path(model).expanduser()
    on_hub = not folder.exists()
    if revision is not None and not on_hub:
        raise UserError(f"--revision is for a Hub ID, and {name} is a folder.")
    with as_user_error():
        fasth3.check_release_name(folder.name)
        folder = _snapshot(name, revision, _CONFIG_FILES) if on_hub else folder.absolute()
        index = _read_index(folder, name, runnable)
        pipeline, file = str(index.get("_class_name")), folder / fasth3.RECIPE_FILE
        recipe = fasth3.read_recipe(file) if fasth3.may_have_recipe(pipeline) and file.is_file() else None
    return ModelSource(name, revision, on_hub, folder, index, pipeline, recipe)


def _snapshot(name: str, revision: str | None, patterns: Collection[str]) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise UserError(f"there is no folder {name}, and a Hub ID has the form OWNER/NAME.")
    download = partial(huggingface_hub.snapshot_download, revision=revision, allow_patterns=list(patterns))
    return _download(name, download)


def _download(name: str, download: Callable[..., Any]) -> Path:
    try:
        return Path(from_hub(partial(download, name)))
    except FileNotFoundError as error:
        raise UserError(
            f"there is no folder {name}, and the Hugging Face Hub did not supply that model. "
            "Check the spelling and the connection; a gated model needs `hf auth login`. "
            f"The Hub's client said: {error}"
        ) from error


def _read_index(folder: Path, name: str, runnable: Collection[str]) -> dict[str, Any]:
    """A release may have both an ordinary and a modular index. One that the commands can run is preferred."""
    files = [folder / file for file in (INDEX_FILE, MODULAR_INDEX_FILE) if (folder / file).is_file()]
    if not files:
        raise UserError(
            f"{name} is not a diffusers pipeline: it has no {INDEX_FILE}. Use the model's diffusers release, "
            "such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers. What `vsa finetune` wrote goes to --adapter."
        )
    indexes = [read_json_object(file) for file in files]
    return next((index for index in indexes if str(index.get("_class_name")) in runnable), indexes[-1])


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

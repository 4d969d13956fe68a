"""A transformer from a single file."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import GGUFQuantizationConfig

from vsa_backend.models._internal import GATES
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.weights import DOES_NOT_FIT, WeightFile, find_file


def find_transformers(texts: Sequence[str], source: ModelSource) -> dict[str, WeightFile]:
    """By part, from [high=|low=]FILE."""
    found: dict[str, WeightFile] = {}
    for file in (find_file(text, source, (".safetensors", ".gguf")) for text in texts):
        part, *others = file.parts
        if others or part in found:
            raise UserError(
                "give one --transformer for each transformer. Wan 2.2's two are named as high=FILE and low=FILE."
            )
        if file.scale != 1:
            raise UserError(f"--transformer takes no scale, got {file.text}.")
        if not hasattr(source.skeletons[part], "from_single_file"):
            raise UserError(
                f"diffusers cannot read a {type(source.skeletons[part]).__name__} from a single file."
            )
        found[part] = file
    return found


def load_transformer(file: WeightFile, source: ModelSource, dtype: torch.dtype) -> Any:
    """With the model's own config. GGUF weights stay quantised."""
    (part,) = file.parts
    quantised = (
        {"quantization_config": GGUFQuantizationConfig(compute_dtype=dtype)}
        if file.path.suffix == ".gguf"
        else {}
    )
    try:
        transformer = type(source.skeletons[part]).from_single_file(
            str(file.path), config=str(source.folder), subfolder=part, dtype=dtype, **quantised
        )
    except DOES_NOT_FIT as error:
        raise UserError(f"cannot load {file.text} as the transformer of {source.name}: {error}") from error
    if missing := [name for name, weight in transformer.named_parameters() if weight.is_meta]:
        raise UserError(f"{file.text} is not a transformer of {source.name}: it lacks {missing[0]}.")
    if _has_gates(file.path):
        warnings.warn(
            f"{file.text} has VSA gates, which are not read from a single file, so it runs as stock weights. "
            "To use them, give the model's diffusers release alone.",
            stacklevel=2,
        )
    return transformer


def _has_gates(path: Path) -> bool:
    """Both formats list their tensors' names at the start."""
    with path.open("rb") as file:
        return GATES.attribute.encode() in file.read(2**20)

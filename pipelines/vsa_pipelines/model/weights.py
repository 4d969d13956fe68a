"""The LoRAs and single-file transformers that the user adds to a model."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from diffusers import GGUFQuantizationConfig
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError

from vsa_backend.models._internal import GATES
from vsa_pipelines.console import UserError
from vsa_pipelines.model.source import EXPERTS, ModelSource

_PARTS_OF_TEXT = re.compile(
    r"(?:(?P<expert>high|low)=)?(?P<name>.+?)(?::(?P<scale>[-+]?(?:\d+\.?\d*|\.\d+)))?", re.DOTALL
)
_ON_HUB = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(?:/(?P<file>.+))?")
# What diffusers and peft raise on weights that do not fit.
_DOES_NOT_FIT = (OSError, ValueError, KeyError, IndexError, RuntimeError, SafetensorError)


@dataclass(frozen=True)
class WeightFile:
    text: str  # as the user gave it
    path: Path
    parts: tuple[str, ...]  # the transformers that it is for
    scale: float


def find_lora(text: str, source: ModelSource) -> WeightFile:
    """From [high=|low=]PATH_OR_ID[:SCALE]. With no expert named, it is for both."""
    return _find(text, source, (".safetensors",))


def find_transformers(texts: Sequence[str], source: ModelSource) -> dict[str, WeightFile]:
    """By part, from [high=|low=]FILE."""
    found: dict[str, WeightFile] = {}
    for file in (_find(text, source, (".safetensors", ".gguf")) for text in texts):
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


def _find(text: str, source: ModelSource, suffixes: tuple[str, ...]) -> WeightFile:
    match = None if Path(text).expanduser().is_file() else _PARTS_OF_TEXT.fullmatch(text)
    expert, name, scale = match.groups() if match else (None, text, None)
    parts = source.transformer_parts
    if expert is not None:
        if len(parts) == 1:
            raise UserError(
                f"{expert}= names one of Wan 2.2's two experts, and {source.name} has one transformer."
            )
        parts = (EXPERTS[expert],)
    return WeightFile(text, _locate(name, suffixes), parts, 1.0 if scale is None else float(scale))


def _locate(name: str, suffixes: tuple[str, ...]) -> Path:
    """A file, a folder or Hub repository with one such file, or OWNER/NAME/FILE on the Hub."""
    path = Path(name).expanduser()
    if name and path.exists():
        files = [file.name for file in path.iterdir()] if path.is_dir() else [path.name]
        return (path if path.is_dir() else path.parent) / _only_file(name, files, suffixes)
    on_hub = _ON_HUB.fullmatch(name)
    if on_hub is None or (on_hub["file"] is None and name.endswith(suffixes)):
        raise UserError(f"there is no file {name}. One on the Hugging Face Hub is named OWNER/NAME/FILE.")
    try:
        files = [on_hub["file"]] if on_hub["file"] else huggingface_hub.list_repo_files(on_hub["repository"])
        return Path(huggingface_hub.hf_hub_download(on_hub["repository"], _only_file(name, files, suffixes)))
    except (OSError, HFValidationError) as error:
        raise UserError(
            f"there is no file {name}, and the Hugging Face Hub did not supply it: {str(error).strip().splitlines()[0]}"
        ) from error


def _only_file(name: str, files: Sequence[str], suffixes: tuple[str, ...]) -> str:
    fitting = sorted(file for file in files if file.endswith(suffixes))
    if not fitting:
        raise UserError(
            f"{name} has no {' or '.join(suffixes)} weights. Other formats can run code, and are not read."
        )
    if len(fitting) > 1:
        raise UserError(f"{name} has {len(fitting)} files of weights. Name one, such as {name}/{fitting[0]}.")
    return fitting[0]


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
    except _DOES_NOT_FIT as error:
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


def load_loras(pipe: Any, loras: Sequence[WeightFile]) -> None:
    """In any layout that the pipeline's loader reads. They are named lora_1, lora_2 and so on."""
    scales: dict[str, dict[str, float]] = {}
    for number, lora in enumerate(loras, 1):
        for part in lora.parts:
            _load_lora(pipe, part, lora, f"lora_{number}")
            scales.setdefault(part, {})[f"lora_{number}"] = lora.scale
    for part, by_name in scales.items():
        getattr(pipe, part).set_adapters(list(by_name), list(by_name.values()))


def _load_lora(pipe: Any, part: str, lora: WeightFile, name: str) -> None:
    transformer = getattr(pipe, part)
    options: dict[str, Any] = {"weight_name": lora.path.name, "adapter_name": name, "use_safetensors": True}
    try:
        if not hasattr(pipe, "load_lora_weights"):  # HunyuanVideo 1.5 and Cosmos
            transformer.load_lora_adapter(str(lora.path.parent), prefix="transformer", **options)
        elif part == "transformer_2":
            pipe.load_lora_weights(str(lora.path.parent), load_into_transformer_2=True, **options)
        else:
            pipe.load_lora_weights(str(lora.path.parent), **options)
    except _DOES_NOT_FIT as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"cannot load {lora.text} as a LoRA of this model: {reason}") from error
    if name not in getattr(transformer, "peft_config", {}):
        raise UserError(f"{lora.text} has no LoRA weights for this model's transformer.")

"""An adapter on disk: `vsa_adapter.json`, and the safetensors file with the gates, indexers and LoRA that it names."""

import hashlib
import json
import math
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vsa_backend.config import FORMAT_VERSIONS, checked_settings, format_version_for
from vsa_backend.models.families import supported_class, video_layers
from vsa_backend.models.weights.checkpoints import FoundWeights, download, is_hub_id
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.indexer import INDEXERS
from vsa_backend.models.weights.lora import Lora, check_lora_fits, extract_lora, is_lora_weight
from vsa_backend.models.weights.modules import check_shapes, head_shape

MANIFEST = "vsa_adapter.json"
# The user's files that it was trained on. They make it version 3, since an earlier release would run without them.
TRAINED_ON, VERSION_WITH_FILES = "trained_on", 3
_WEIGHTS_PREFIX = "vsa_adapter-"
WEIGHTS_PATTERN = f"{_WEIGHTS_PREFIX}{'[0-9a-f]' * 12}.safetensors"


class Fitted(NamedTuple):
    """An adapter's part for one transformer, checked against it."""

    transformer: Any
    settings: dict[str, Any]
    found: FoundWeights | None
    lora: Lora | None

    @property
    def uses_gates(self) -> bool:
        return self.settings["mode"] == "vsa"

    @property
    def is_trained_for_every_step(self) -> bool:
        """Whether it has a LoRA, one sparsity and no dense step, as what is distilled for a few steps has."""
        is_fixed = isinstance(self.settings.get("sparsity"), float)
        return self.lora is not None and is_fixed and self.settings.get("dense_fraction") == 0


def locate_adapter(name: str | os.PathLike[str]) -> Path:
    """A folder, else a Hub id, whose adapter is downloaded."""
    folder = Path(name).expanduser()
    if folder.exists() or not isinstance(name, str) or not is_hub_id(name):
        return folder
    return download(name, [WEIGHTS_PATTERN, "vsa_*.json"])


def write_adapter(
    folder: Path, transformers: Mapping[str, Any], settings: Mapping[str, dict[str, Any]], only_ours: bool
) -> None:
    """Both mappings are by component. `only_ours` leaves out every LoRA but an adapter's.

    Under FSDP every rank must call this, and rank 0 writes.
    """
    entries: dict[str, Any] = {}
    weights: dict[str, Tensor] = {}
    for component, transformer in transformers.items():
        entries[component], own_weights = _describe(transformer, settings[component], only_ours)
        weights |= {f"{component}.{name}": weight for name, weight in own_weights.items()}
    sharded = any(hasattr(weight, "full_tensor") for weight in weights.values())
    weights = {name: _whole(name, weight) for name, weight in weights.items()}
    if not sharded or torch.distributed.get_rank() == 0:
        version = max(map(format_version_for, settings.values()))
        _write_files(folder, version, entries, weights)


def read_adapter(folder: Path, transformers: dict[str, Any]) -> list[Fitted]:
    """Raises, naming the difference, unless the adapter fits every transformer."""
    manifest, weights = _read_files(folder)
    parts = []
    for component, transformer in _pair_up(manifest.get("transformers"), transformers, folder).items():
        prefix = f"{component}."
        own_weights = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
        parts.append(_fit(transformer, manifest["transformers"][component], own_weights, folder))
    return parts


def _write_files(folder: Path, version: int, entries: Mapping[str, Any], weights: dict[str, Tensor]) -> None:
    """Other files in the folder are left alone.

    The weights are named after their content and the manifest is renamed last, so a save that is cut short
    at any point leaves the earlier adapter whole.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".vsa_adapter-") as scratch:
        weights_draft, manifest_draft = Path(scratch, "weights"), Path(scratch, "manifest")
        try:
            save_file(weights, weights_draft)
        except SafetensorError as error:
            raise OSError(f"Cannot write the adapter to {folder}: {error}") from error
        checksum = _checksum(weights_draft)
        name = _weights_name(checksum)
        manifest = {"format_version": version, "weights": name, "sha256": checksum, "transformers": entries}
        manifest_draft.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        weights_draft.chmod(manifest_draft.stat().st_mode)  # safetensors ignores the umask
        weights_draft.replace(folder / name)
        manifest_draft.replace(folder / MANIFEST)
    for earlier in folder.glob(WEIGHTS_PATTERN):
        if earlier.name != name:
            earlier.unlink()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _weights_name(checksum: str) -> str:
    return f"{_WEIGHTS_PREFIX}{checksum[:12]}.safetensors"


def _check_intact(path: Path, recorded: str | None) -> None:
    """An adapter of the first release records no checksum, but its weights are named after theirs."""
    checksum = _checksum(path)
    if recorded not in (None, checksum):
        raise ValueError(
            f"{path} is damaged: its checksum is not the one in {MANIFEST}. Copy or download it again"
        )
    if recorded is None and path.match(WEIGHTS_PATTERN) and path.name != _weights_name(checksum):
        warnings.warn(f"{path} has changed since it was saved, and may be damaged.", stacklevel=5)


def trained_on(folder: Path) -> dict[str, list[dict[str, Any]]]:
    """Under "transformer" and "lora": each file's `name` and `fingerprint`, and any `expert` and `scale`."""
    manifest = _read_manifest(folder)
    if manifest["format_version"] != VERSION_WITH_FILES:
        return {}
    try:
        return {
            option: [file | {key: str(file[key]) for key in ("name", "fingerprint")} for file in files]
            for option, files in manifest[TRAINED_ON].items()
        }
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{folder / MANIFEST} is damaged: format version {VERSION_WITH_FILES} lists files under {TRAINED_ON}"
        ) from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a VSA adapter: it has no {MANIFEST}")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error

    version = manifest.get("format_version") if isinstance(manifest, dict) else None
    if version not in (*FORMAT_VERSIONS, VERSION_WITH_FILES):
        raise ValueError(
            f"{path} has format version {version!r}, and this vsa-backend reads up to version "
            f"{VERSION_WITH_FILES}. If the adapter is newer, upgrade vsa-backend"
        )
    return manifest


def _read_files(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    manifest, path = _read_manifest(folder), folder / MANIFEST
    name = manifest.get("weights")
    if not isinstance(name, str) or Path(name).name != name or not (folder / name).is_file():
        raise FileNotFoundError(f"{path} names the weights {name!r}, and there is no such file beside it")
    try:
        weights = load_file(folder / name)
    except SafetensorError as error:
        raise ValueError(f"{folder / name} is not a readable safetensors file: {error}") from error
    _check_intact(folder / name, manifest.get("sha256"))
    return manifest, weights


def _describe(
    transformer: Any, settings: dict[str, Any], only_ours: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A transformer's entry in the manifest, and its weights."""
    entry: dict[str, Any] = {"model": _identity(transformer), "settings": settings}
    entry["in_channels"] = transformer.config.get("in_channels")
    weights: dict[str, Tensor] = {**GATES.parameters(transformer), **INDEXERS.parameters(transformer)}
    if any(map(INDEXERS.owns, weights)):
        entry["indexers"] = True
    lora = extract_lora(transformer, only_ours)
    if lora is not None:
        entry["lora"] = {"rank": lora.rank, "alpha": lora.alpha, "other_alphas": lora.other_alphas}
        weights.update(lora.weights)
    return entry, weights


def _identity(transformer: Any) -> dict[str, Any]:
    layers = list(video_layers(transformer).values())
    heads, head_dim = head_shape(layers[0])
    return {
        "class": supported_class(transformer).__name__,
        "layers": len(layers),
        "heads": heads,
        "head_dim": head_dim,
    }


def _whole(name: str, weight: Any) -> Tensor:
    if weight.is_meta:
        raise RuntimeError(f"{name} is offloaded: call save_vsa before enable_sequential_cpu_offload")
    weight = weight.detach()
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).cpu().contiguous()


def _pair_up(entries: Any, transformers: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The model's transformers under the names that the adapter has for them."""
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise ValueError(f"{folder / MANIFEST} is damaged: it describes no transformers")
    if len(entries) == len(transformers) == 1:
        return dict(zip(entries, transformers.values(), strict=True))
    if entries.keys() != transformers.keys():
        raise ValueError(
            f"The adapter {folder} is for {' and '.join(entries)}, but the model has "
            f"{' and '.join(transformers)}. For one transformer of two, call load_vsa(pipe.transformer, ...)"
        )
    return transformers


def _fit(transformer: Any, entry: dict[str, Any], weights: dict[str, Tensor], folder: Path) -> Fitted:
    source = f"The adapter {folder}"
    lora_weights = {name: weight for name, weight in weights.items() if is_lora_weight(name)}
    indexer_weights = {name: weight for name, weight in weights.items() if INDEXERS.owns(name)}
    gate_weights = {
        name: weights[name] for name in weights.keys() - lora_weights.keys() - indexer_weights.keys()
    }
    try:
        identity = dict(entry["model"])
        settings = _read_settings(entry["settings"])
        lora = _read_lora(entry["lora"], lora_weights) if lora_weights or "lora" in entry else None
    except KeyError as error:
        raise ValueError(f"{folder / MANIFEST} is damaged: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder / MANIFEST} is damaged: {error}") from error

    for key, here in _identity(transformer).items():
        if identity.get(key) != here:
            raise ValueError(
                f"{source} does not fit this model: {key} is {identity.get(key)} there, and {here} here"
            )
    channels = transformer.config.get("in_channels")
    if entry.get("in_channels", channels) != channels:
        warnings.warn(
            f"{source} was made for a model with {entry['in_channels']} input channels, and this one has {channels}, "
            "as text-to-video and image-to-video models differ. It fits, but may work badly.",
            stacklevel=4,
        )
    found = {}
    expected = {GATES: settings["mode"] == "vsa", INDEXERS: entry.get("indexers")}
    for kind, own_weights in (GATES, gate_weights), (INDEXERS, indexer_weights):
        if own_weights or expected[kind]:
            check_shapes(own_weights, kind.shapes(transformer), source)
            found[kind] = own_weights
    if lora is not None:
        check_lora_fits(transformer, lora, source)
    return Fitted(transformer, settings, FoundWeights(folder, found) if found else None, lora)


def _read_settings(record: dict[str, Any]) -> dict[str, Any]:
    settings = checked_settings(**record)
    budget = "tolerance" if "tolerance" in settings else "sparsity"
    for name in (budget, "mode", "dense_layers"):  # a default may not suit the trained weights
        if name not in settings:
            raise KeyError(name)
    settings.pop("backend", None)  # it belongs to the machine
    return settings


def _read_lora(record: dict[str, Any], weights: dict[str, Tensor]) -> Lora:
    other_alphas = {name: float(alpha) for name, alpha in dict(record["other_alphas"]).items()}
    lora = Lora(float(record["alpha"]), other_alphas, weights)
    if not all(map(math.isfinite, [lora.alpha, *other_alphas.values()])):
        raise ValueError("a LoRA's alpha must be a finite number")
    if not lora.ranks or lora.rank != record["rank"]:
        raise ValueError(f"the weights hold no LoRA of rank {record['rank']}")
    return lora

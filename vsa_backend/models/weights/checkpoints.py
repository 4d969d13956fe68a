"""The gates, indexers and settings in a model's checkpoint, which stock `from_pretrained` leaves behind."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.file_download import repo_folder_name
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vsa_backend.config import (
    FORMAT_VERSIONS,
    Settings,
    checked_settings,
    format_version_for,
    merged_settings,
    stored_settings,
)
from vsa_backend.models.compat import loaded_from, remove_from_config
from vsa_backend.models.families import COMPONENTS, family_of, supported_class
from vsa_backend.models.weights import fasth3
from vsa_backend.models.weights.gates import GATES
from vsa_backend.models.weights.hub import from_hub
from vsa_backend.models.weights.indexer import INDEXERS
from vsa_backend.models.weights.modules import LayerModules, base_layer, check_accepts_weights, check_shapes
from vsa_backend.releases import release_sparsity

# diffusers saves and loads config keys that start with an underscore, and complains about none of them.
_CONFIG_KEY = "_vsa"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_BESIDE_FP8 = re.compile(r"\.(weight_scale|scale_weight|input_scale|scale_input|comfy_quant)$")
_SAME_WEIGHTS = 2**-8  # relative L2: rounding to bfloat16 stays below it


@dataclass(frozen=True)
class FoundWeights:
    source: Path
    weights: dict[LayerModules, dict[str, Tensor]]  # only of the kinds that were found

    @property
    def settings(self) -> dict[str, Any]:
        """What the name of a FastVideo release says about it."""
        sparsity = release_sparsity(self.source.absolute().as_posix())
        return checked_settings(mode="grouped") if sparsity == 0 else checked_settings(sparsity=sparsity)


def find_weights(transformer: Any) -> FoundWeights | None:
    """Any gates and indexers of the checkpoint that the transformer was loaded from. Downloads nothing."""
    origin = loaded_from(transformer)
    if not origin:
        return None
    roots = [Path(origin)] if Path(origin).exists() else _cached_snapshots(str(origin))
    sources = [source for root in roots for source in _sources_under(root)]
    if not sources:
        warnings.warn(
            f"Found no safetensors weights at {origin}, where this model was loaded from, so any VSA gates "
            "in its checkpoint stay unused. If it has some, pass apply_vsa(..., checkpoint=PATH).",
            stacklevel=4,
        )
        return None
    if not any(source.has_ours for source in sources):
        return None

    check_accepts_weights(transformer)
    nearest = min(sources, key=lambda source: source.distance(transformer))
    if nearest.distance(transformer) <= _SAME_WEIGHTS:
        return nearest.read_weights(transformer) if nearest.has_ours else None
    warnings.warn(
        f"{origin} holds VSA gates or indexers, but this model's weights are not that checkpoint's, so they "
        "stay unused. To use them all the same, pass apply_vsa(..., checkpoint=PATH).",
        stacklevel=4,
    )
    return None


def read_weights(transformer: Any, checkpoint: str | os.PathLike[str], component: str | None) -> FoundWeights:
    """From a file, a folder or a Hub id. `component` names the subfolder that it must be, if it matters."""
    root = Path(checkpoint).expanduser()
    if not root.exists():
        patterns = ["diffusion_pytorch_model*.safetensors", f"{COMPONENTS[0]}*/*.safetensors"]
        root = download(str(checkpoint), patterns)
    sources = [source for source in _sources_under(root) if source.has_ours]
    sources = [source for source in sources if component in (None, source.path.name)]
    if not sources:
        where = checkpoint if component is None else Path(checkpoint, component)
        raise ValueError(
            f"{where} holds no VSA gates: no safetensors file there has {GATES.attribute} weights"
        )
    return min(sources, key=lambda source: source.distance(transformer)).read_weights(transformer)


def find_recipe(
    transformer: Any, checkpoint: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> fasth3.Recipe | None:
    """FastH3's, from `checkpoint` or where the transformer was loaded from. Only a stated sparsity can replace it."""
    origin = os.fspath(checkpoint or loaded_from(transformer) or "")
    if not origin or not fasth3.may_have_recipe(supported_class(transformer).__name__):
        return None
    path = Path(origin).expanduser().absolute()
    folder = path.parent if path.is_file() else path
    folder = folder.parent if folder.name in COMPONENTS else folder
    fasth3.check_release_name(folder.name)
    named_fasth3 = "fasth3" in folder.name.lower()
    if named_fasth3 and not path.exists() and _HUB_ID.fullmatch(origin):
        folder = download(origin, [fasth3.RECIPE_FILE])  # diffusers fetches only the components
    if (folder / fasth3.RECIPE_FILE).is_file():
        return fasth3.read_recipe(folder / fasth3.RECIPE_FILE)
    if named_fasth3 and "sparsity" not in {*given, *recorded_settings(transformer)}:
        raise ValueError(
            f"{origin} has no {fasth3.RECIPE_FILE}, which gives the schedule and sparsity that it was trained "
            "with. Copy that file from the release, or pass sparsity and set the schedule yourself"
        )
    return None


def recorded_settings(transformer: Any) -> dict[str, Any]:
    """What `record_settings` put in the config of the model that was saved."""
    record = dict(transformer.config.get(_CONFIG_KEY) or {"format_version": 1})
    version = record.pop("format_version", None)
    if version not in FORMAT_VERSIONS:
        raise ValueError(
            f"This model's config holds VSA settings of format version {version}, and this vsa-backend reads "
            f"up to version {FORMAT_VERSIONS[-1]}: upgrade vsa-backend"
        )
    return checked_settings(**record)


def record_settings(transformer: Any, given: Mapping[str, Any], settings: Settings) -> None:
    """Put the settings that were asked for, and the sparsity, where `save_pretrained` will write them."""
    record = stored_settings(merged_settings(given, {"sparsity": settings.sparsity}))
    for of_the_machine in "backend", "precision":
        record.pop(of_the_machine, None)
    if record.get("mode") in ("auto", "vsa"):  # `vsa` must follow from gates that are really found on loading
        del record["mode"]
    transformer.register_to_config(**{_CONFIG_KEY: {"format_version": format_version_for(record), **record}})


def forget_settings(transformer: Any) -> None:
    remove_from_config(transformer, _CONFIG_KEY)


class _Source:
    """One transformer's safetensors. Every file's header is read, since a shard index may be missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        files = [path] if path.is_file() else path.glob("*.safetensors")
        # Later files win, so "model.safetensors" goes after variants such as "model.fp16.safetensors".
        files = sorted(files, key=lambda file: (-len(file.suffixes), file.name))
        self.files = {key: file for file in files for key in _keys(file)}
        self.has_ours = any(kind.owns(key) for key in self.files for kind in (GATES, INDEXERS))

    def read(self, key: str) -> Tensor:
        """An FP8 weight is multiplied by the scale beside it, which is for the tensor or for each row."""
        with safe_open(self.files[key], "pt") as file:
            tensor = file.get_tensor(key)
        for scale in f"{key}_scale", key.removesuffix("weight") + "scale_weight":
            if scale in self.files:
                return tensor.float() * self.read(scale).float().reshape(-1, 1)
        return tensor

    def read_weights(self, transformer: Any) -> FoundWeights:
        # FastVideo keeps a gate on the block, and we on the block's attention.
        on_block = re.compile(rf"(\.\d+)\.(?={GATES.attribute})")
        on_attention = rf"\1.{family_of(transformer).attention}."
        keys = {on_block.sub(on_attention, key): key for key in self.files if not _BESIDE_FP8.search(key)}
        found = {}
        for kind in GATES, INDEXERS:
            if weights := {name: self.read(key) for name, key in keys.items() if kind.owns(name)}:
                check_shapes(weights, kind.shapes(transformer), self.path)
                found[kind] = weights
        return FoundWeights(self.path, found)

    def distance(self, transformer: Any) -> float:
        """Relative L2 between the output projection here and in the model; its bias, if that is quantised."""
        output = family_of(transformer).output
        for kind, loaded in base_layer(transformer.get_submodule(output)).named_parameters():
            key = f"{output}.{kind}"
            plain = type(loaded.data) is Tensor and not loaded.is_meta  # torchao's weights are a subclass
            comparable = plain and loaded.is_floating_point() and loaded.itemsize > 1
            if comparable and key in self.files:
                stored = self.read(key).float()
                if stored.shape == loaded.shape:
                    error = stored - loaded.detach().float().cpu()
                    return float(error.norm() / stored.norm().clamp_min(1e-30))
        return math.inf


def _keys(path: Path) -> list[str]:
    if path.suffix.lower() == ".gguf":
        raise ValueError(
            f"{path} is a GGUF file, and gates are read from safetensors only: give such a release"
        )
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        raise ValueError(f"{path} is not a readable safetensors file: {error}") from error


def _sources_under(root: Path) -> list[_Source]:
    """A loaded model remembers its repository or folder, but not which subfolder it came from."""
    subfolders = sorted(path for path in root.glob(f"{COMPONENTS[0]}*") if path.is_dir())
    return [source for source in map(_Source, [root, *subfolders]) if source.files]


def _cached_snapshots(repo_id: str) -> list[Path]:
    """Every revision in the Hub cache: a loaded model does not remember its own."""
    if not _HUB_ID.fullmatch(repo_id):  # a local folder that has moved
        return []
    folder = Path(
        huggingface_hub.constants.HF_HUB_CACHE, repo_folder_name(repo_id=repo_id, repo_type="model")
    )
    return sorted(folder.glob("snapshots/*"))


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and not name.endswith(".safetensors")


def download(repo_id: str, patterns: list[str]) -> Path:
    if not is_hub_id(repo_id):
        raise FileNotFoundError(f"The checkpoint {repo_id} does not exist")
    try:
        return Path(from_hub(partial(huggingface_hub.snapshot_download, repo_id, allow_patterns=patterns)))
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{repo_id} is neither a local path nor a Hub repository within reach: {error}"
        ) from error

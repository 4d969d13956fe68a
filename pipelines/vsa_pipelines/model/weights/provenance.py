"""Which model a result was made from, said in a way that can be shared. Imports nothing heavy.

A local model goes by its own name and a fingerprint. Only the run's record, which is not shared, says where it lies.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from vsa_pipelines.console import UserError
from vsa_pipelines.files import fingerprint
from vsa_pipelines.text import read_json_object

if TYPE_CHECKING:
    from vsa_pipelines.model.source import ModelSource

RUN_FILE = "vsa_run.json"
MODEL_FOLDERS = "model_folders"  # in that file, by fingerprint: where a local model or a file lies
BASE_MODEL, BASE_FINGERPRINT = "base_model", "base_model_fingerprint"  # in a manifest or a checkpoint's state

LOADED_SUFFIXES = (".safetensors", ".json", ".txt", ".model", ".jinja")
IN_HUB_CACHE = re.compile(r"/models--(?P<id>[^/]+)/snapshots/(?P<commit>[^/]+)(?P<file>/.+)?$")


def own_name(path: str | os.PathLike[str]) -> str:
    """Without the folders above it. In the Hub's cache, it is OWNER/NAME or OWNER/NAME/FILE."""
    whole = Path(os.path.normpath(Path(path).absolute()))  # a link keeps its own name
    if cached := IN_HUB_CACHE.search(whole.as_posix()):
        return cached["id"].replace("--", "/") + (cached["file"] or "")
    return whole.name


def parts_fingerprint(parts: Iterable[Path]) -> str:
    """Of these folders of a pipeline. A pickled twin of the weights is never loaded, and is slow to read."""
    files = (file for part in parts for file in sorted(part.glob("[!.]*")) if file.suffix in LOADED_SUFFIXES)
    listed = [(file.parent.name, file.name, fingerprint(file)) for file in files]
    return hashlib.sha256(ascii(listed).encode()).hexdigest()[:32]


def model_fingerprint(folder: Path, without: Collection[str] = ()) -> str:
    """Of the parts that trained weights depend on."""
    parts = "transformer", "transformer_2", "vae"
    return parts_fingerprint(folder / part for part in parts if part not in without)


def shareable(source: "ModelSource") -> dict[str, str]:
    """The entries that name the model in a file made for sharing."""
    if not Path(source.absolute_name).is_absolute():  # a Hub ID, or the demo model
        return {BASE_MODEL: source.name}
    return {BASE_MODEL: own_name(source.folder), BASE_FINGERPRINT: model_fingerprint(source.folder)}


def recorded_place(adapter: Path, wanted: str) -> str | None:
    """Where what has the fingerprint `wanted` lay in training, if `adapter` is the result or a checkpoint of a run."""
    runs = adapter, adapter.resolve().parent.parent
    for record in filter(Path.is_file, (run / RUN_FILE for run in runs)):
        places = read_json_object(record).get(MODEL_FOLDERS)
        if isinstance(places, dict) and isinstance(place := places.get(wanted), str):
            return place
    return None


def local_model(adapter: Path, name: str, wanted: str) -> str:
    """The folder of the model with the fingerprint `wanted`."""
    if (folder := recorded_place(adapter, wanted)) is None:
        raise UserError(
            f"{adapter} was trained on a local model called {name} (fingerprint {wanted}). "
            "Give that model with --model."
        )
    if model_fingerprint(Path(folder)) != wanted:
        raise UserError(
            f"{folder} has changed or is gone since {adapter} was trained on it. "
            "If it has moved, give it with --model."
        )
    return folder

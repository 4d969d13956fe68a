"""The files that a job reads, as names and fingerprints that can be shared: none holds a local folder."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from vsa_pipelines import demo
from vsa_pipelines.files import fingerprint
from vsa_pipelines.generation.job import Job
from vsa_pipelines.model.choosing import Model
from vsa_pipelines.model.presets import FAST
from vsa_pipelines.model.source import DEMO_NAME, INDEX_FILE, MODULAR_INDEX_FILE, ModelSource
from vsa_pipelines.model.weights import WeightFile

MEDIA = ("image", "video", "control_video")

_IN_HUB_CACHE = re.compile(r"/models--(?P<id>[^/]+)/snapshots/(?P<commit>[^/]+)(?P<file>/.+)?$")
# A folder may also hold samples, checkpoints and other formats of its weights, which no video depends on.
_READ_FROM_A_PART = (".safetensors", ".json", ".txt", ".model", ".jinja")
_READ_FROM_AN_ADAPTER = ("*.safetensors", "vsa_adapter.json", "state.json")


class Inputs:
    """Of the jobs of one run, which share their weights. Each file is read once."""

    def __init__(self) -> None:
        self._fingerprint: Callable[[Path], str] = cache(fingerprint)
        self._weights: dict[ModelSource, dict[str, Any]] = {}

    def described(self, job: Job) -> dict[str, Any]:
        if (source := job.model.source) not in self._weights:
            self._weights[source] = self._described_weights(job.model)
        return self._weights[source] | {name: self._file(path) for name, path in _single_files(job).items()}

    def _described_weights(self, model: Model) -> dict[str, Any]:
        described: dict[str, Any] = {"model": self._model(model)}
        if model.adapter is not None:
            described["adapter"] = self._folder(model.adapter, _adapter_files(model))
        transformers = [file for _, file in sorted(model.transformers.items())]
        for option, files in ("lora", model.loras), ("transformer", transformers):
            if files:
                described[option] = [self._weight_file(file) for file in files]
        return described

    def _model(self, model: Model) -> dict[str, Any]:
        source = model.source
        if source.on_hub or _IN_HUB_CACHE.search(
            source.folder.as_posix()
        ):  # the folder is named for its commit
            name = source.name if source.on_hub else own_name(source.folder)
            return {"name": name, "fingerprint": source.folder.name}
        described = self._folder(source.folder, _model_files(model))
        return described | {"name": DEMO_NAME} if source.folder == demo.MODEL else described

    def _weight_file(self, file: WeightFile) -> dict[str, Any]:
        described = self._file(file.path)
        if len(file.experts) == 1:
            described["expert"] = file.experts[0]
        return described if file.scale == 1 else described | {"scale": file.scale}

    def _file(self, path: Path) -> dict[str, Any]:
        return {"name": own_name(path), "fingerprint": self._fingerprint(path)}

    def _folder(self, folder: Path, files: Iterable[Path]) -> dict[str, Any]:
        listed = sorted((file.relative_to(folder).as_posix(), self._fingerprint(file)) for file in files)
        digest = hashlib.blake2b(ascii(listed).encode(), digest_size=16)
        return {"name": own_name(folder), "fingerprint": digest.hexdigest()}


def own_name(path: str | os.PathLike[str]) -> str:
    """Without the folders above it. In the Hub's cache, it is OWNER/NAME or OWNER/NAME/FILE."""
    whole = Path(os.path.normpath(Path(path).absolute()))  # a link keeps its own name
    if cached := _IN_HUB_CACHE.search(whole.as_posix()):
        return cached["id"].replace("--", "/") + (cached["file"] or "")
    return whole.name


def as_option(described: Any) -> Any:
    """The value of the option that names this input, or each of a list."""
    if isinstance(described, list):
        return [as_option(each) for each in described]
    expert = f"{described['expert']}=" if "expert" in described else ""
    scale = f":{described['scale']}" if "scale" in described else ""
    return expert + described["name"] + scale


def files_read(job: Job) -> list[Path]:
    model = job.model
    weights = [file.path for file in (*model.loras, *model.transformers.values())]
    return [*_model_files(model), *_adapter_files(model), *weights, *_single_files(job).values()]


def _single_files(job: Job) -> dict[str, Path]:
    files = {name: Path(job.options[name]) for name in MEDIA if job.options[name] is not None}
    if job.preset.name is not None and job.preset.name != FAST.name:
        files["preset"] = Path(job.preset.name).expanduser()
    return files


def _model_files(model: Model) -> list[Path]:
    folder = model.source.folder
    files = [folder / INDEX_FILE, folder / MODULAR_INDEX_FILE]
    for part in model.source.used_parts:
        files += (folder / part).glob("config.json" if part in model.transformers else "[!.]*")
    return [file for file in files if file.suffix in _READ_FROM_A_PART and file.is_file()]


def _adapter_files(model: Model) -> list[Path]:
    if model.adapter is None:
        return []
    files = (file for pattern in _READ_FROM_AN_ADAPTER for file in model.adapter.glob(pattern))
    return [file for file in files if not file.name.startswith(".")]

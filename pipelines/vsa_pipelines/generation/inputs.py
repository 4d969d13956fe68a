"""The files that a job reads, as names and fingerprints that can be shared: none holds a local folder."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

from vsa_pipelines import demo
from vsa_pipelines.files import fingerprint
from vsa_pipelines.model.resolve import Job
from vsa_pipelines.model.source import DEMO_NAME, INDEX_FILE, MODULAR_INDEX_FILE, ModelSource
from vsa_pipelines.model.weights.provenance import IN_HUB_CACHE, LOADED_SUFFIXES, own_name
from vsa_pipelines.model.weights.user_files import describe
from vsa_pipelines.presets import DEFAULTS_FILE

MEDIA = ("image", "video", "control_video")

# Its folder may also hold samples and checkpoints, which no video depends on.
_READ_FROM_AN_ADAPTER = ("*.safetensors", "vsa_adapter.json", "state.json")


class Fingerprints:
    """Of the jobs of one run, which share their weights. Each file is read once."""

    def __init__(self) -> None:
        self._fingerprint: Callable[[Path], str] = cache(fingerprint)
        self._weights: dict[ModelSource, dict[str, Any]] = {}

    def described(self, job: Job) -> dict[str, Any]:
        """By option: the `name` and `fingerprint` of what the job reads. JSON can hold it.

        `lora` and `transformer` are lists, whose items also have an `expert` and a `scale` where those were given.
        """
        if (source := job.model) not in self._weights:
            self._weights[source] = self._described_weights(job)
        return self._weights[source] | {name: self._file(path) for name, path in _single_files(job).items()}

    def _described_weights(self, job: Job) -> dict[str, Any]:
        described: dict[str, Any] = {"model": self._model(job)}
        if job.adapter is not None:
            described["adapter"] = self._folder(job.adapter, _adapter_files(job))
        for option, files in job.files.by_option.items():
            described[option] = [describe(file, self._fingerprint) for file in files]
        return described

    def _model(self, job: Job) -> dict[str, Any]:
        source = job.model
        if source.on_hub or IN_HUB_CACHE.search(source.folder.as_posix()):  # named for its commit
            name = source.name if source.on_hub else own_name(source.folder)
            return {"name": name, "fingerprint": source.folder.name}
        described = self._folder(source.folder, _model_files(job))
        return described | {"name": DEMO_NAME} if source.folder == demo.MODEL else described

    def _file(self, path: Path) -> dict[str, Any]:
        return {"name": own_name(path), "fingerprint": self._fingerprint(path)}

    def _folder(self, folder: Path, files: Iterable[Path]) -> dict[str, Any]:
        listed = sorted((file.relative_to(folder).as_posix(), self._fingerprint(file)) for file in files)
        digest = hashlib.blake2b(ascii(listed).encode(), digest_size=16)
        return {"name": own_name(folder), "fingerprint": digest.hexdigest()}


def files_read(job: Job) -> list[Path]:
    defaults = [folder / DEFAULTS_FILE for folder in (job.model.folder, job.adapter) if folder]
    weights = [file.path for file in (*job.files.loras, *job.files.transformers.values())]
    return [*_model_files(job), *_adapter_files(job), *defaults, *weights, *_single_files(job).values()]


def _single_files(job: Job) -> dict[str, Path]:
    files = {name: Path(path) for name, path in job.options.inputs.stated().items() if name in MEDIA}
    if job.preset.name is not None and not job.preset.is_fast:
        files["preset"] = Path(job.preset.name).expanduser()
    return files


def _model_files(job: Job) -> list[Path]:
    folder = job.model.folder
    files = [folder / INDEX_FILE, folder / MODULAR_INDEX_FILE]
    for part in job.model.used_parts:
        files += (folder / part).glob("config.json" if part in job.files.transformers else "[!.]*")
    return [file for file in files if file.suffix in LOADED_SUFFIXES and file.is_file()]


def _adapter_files(job: Job) -> list[Path]:
    if job.adapter is None:
        return []
    files = (file for pattern in _READ_FROM_AN_ADAPTER for file in job.adapter.glob(pattern))
    return [file for file in files if not file.name.startswith(".")]

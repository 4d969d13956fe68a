"""Reading the caches and checkpoints of releases up to 0.3, which told files apart in ways of their own."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vsa_pipelines.data.dataset import Cache, Dataset, digest
from vsa_pipelines.files import checksum, write_json
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.text import read_json_object

_ADOPTED_FILE = "vsa_earlier_keys.json"
_FORMAT_VERSION = 1


def stamp(path: Path, dated: bool = True) -> Any:
    """What stood for a file, or for each in a folder: its size, first megabyte and date."""
    if path.is_dir():
        return {child.name: stamp(child, dated) for child in sorted(path.iterdir()) if child.is_file()}
    status = path.stat()
    with path.open("rb") as file:
        start = hashlib.sha256(file.read(2**20)).hexdigest()
    return status.st_size, start, status.st_mtime_ns if dated else None


class EarlierEntries:
    """The cache's entries whose keys were made from stamps.

    Each is tied to the content that first finds it. From then on it serves copies too, and never a file that
    changed under the same stamp. It keeps its name, since a run of an earlier release may be reading it.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache, self._file = cache, cache.folder / _ADOPTED_FILE
        content = read_json_object(self._file) if self._file.is_file() else {}
        self._adopted = content["keys"] if content.get("format_version") == _FORMAT_VERSION else {}
        self._taken = set(self._adopted.values())
        self._saved = dict(self._adopted)

    def find(self, key: str, earlier_key: Callable[[], str | None]) -> str:
        """The key of an earlier entry with the same content, if there is none under `key`. Otherwise `key`."""
        if self._cache.shape(key):
            return key
        if key not in self._adopted:
            found = earlier_key()
            if found and found not in self._taken and self._cache.shape(found):
                self._adopted[key] = found
                self._taken.add(found)
        return self._adopted.get(key, key)

    def save(self) -> None:
        if self._adopted != self._saved:
            with suppress(OSError):  # a cache that cannot be written to is still read
                write_json(self._file, {"format_version": _FORMAT_VERSION, "keys": self._adopted})
            self._saved = dict(self._adopted)


def is_same_model(recipe: dict[str, Any], base: BaseModel) -> bool:
    """By the digests that earlier releases recorded, and so False for one of today. The first has no "weights"."""
    folders = [base.folder / part for part in base.parts_named("transformer", "vae")]
    if recipe.get("model") != digest(stamp(folders[0], dated=False)):
        return False
    files = [file for folder in folders for file in sorted(folder.glob("*.safetensors"))]
    return "weights" not in recipe or recipe["weights"] == digest(list(map(checksum, files)))


def has_same_clips(recipe: dict[str, Any], dataset: Dataset) -> bool:
    """The first release has no "clips"."""
    videos = [example.video for example in dataset.examples]
    return "clips" not in recipe or recipe["clips"] == digest([video and checksum(video) for video in videos])

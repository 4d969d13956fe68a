"""The cache of latents and text embeddings, and the order in which its clips are trained on."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from vsa_pipelines.console import UserError
from vsa_pipelines.files import atomic_path

FORMAT_VERSION = 1

_METADATA = {"format": "vsa-cache", "format_version": str(FORMAT_VERSION)}
_HASHED_BYTES = 1 << 20
_HELD_BYTES = 1 << 29  # kept in memory, so that a small data set is read from disk only once


def fingerprint(path: Path, dated: bool = True) -> Any:
    """The size, first megabyte and date of a file, or of each in a folder. Undated, it survives a copy."""
    if path.is_dir():
        return {child.name: fingerprint(child, dated) for child in sorted(path.iterdir()) if child.is_file()}
    status = path.stat()
    with path.open("rb") as file:
        start = hashlib.sha256(file.read(_HASHED_BYTES)).hexdigest()
    return status.st_size, start, status.st_mtime_ns if dated else None


def digest(*ingredients: Any) -> str:
    return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = 0

    def shape(self, key: str) -> tuple[int, ...] | None:
        """The shape stored under `key`, or None if the entry is missing, damaged or of another version."""
        try:
            with safe_open(self._path(key), "pt") as entry:
                return tuple(entry.get_slice("value").get_shape()) if entry.metadata() == _METADATA else None
        except (FileNotFoundError, SafetensorError):
            return None

    def read(self, key: str) -> torch.Tensor:
        if key in self._held:
            return self._held[key]
        with safe_open(self._path(key), "pt") as entry:
            value = entry.get_tensor("value").clone()  # a copy, which lets go of the mapped file
        if self._held_bytes + value.nbytes <= _HELD_BYTES:
            self._held[key] = value
            self._held_bytes += value.nbytes
        return value

    def write(self, key: str, value: torch.Tensor) -> None:
        with atomic_path(self._path(key)) as partial:
            partial.write_bytes(save({"value": value.cpu().contiguous()}, _METADATA))

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"


def check_free_space(folder: Path, needed: int, purpose: str, fix: str) -> None:
    existing = next(parent for parent in (folder, *folder.absolute().parents) if parent.exists())
    free = shutil.disk_usage(existing).free
    if free < needed:
        raise UserError(
            f"{folder} has {free / 1e6:,.0f} MB free, and {purpose} {needed / 1e6:,.0f} MB. {fix}"
        )


@dataclass(frozen=True)
class Example:
    latents: str  # its key in the cache
    shape: tuple[int, ...]  # [channels, frames, height, width]
    captions: tuple[str, ...]


@dataclass(frozen=True)
class Texts:
    cache: Cache
    keys: dict[str, str]  # by caption
    length: int

    def embedding(self, caption: str) -> torch.Tensor:
        """[length, dim], padded with zeros as Wan's pipeline pads it."""
        rows = self.cache.read(self.keys[caption])
        return torch.nn.functional.pad(rows, (0, 0, 0, self.length - len(rows)))


@dataclass(frozen=True)
class Dataset:
    """Holds only keys: tensors are read when a batch needs them."""

    cache: Cache
    examples: list[Example]
    texts: Texts


def example_order(examples: Sequence[Example], batch_size: int, seed: int) -> Iterator[list[Example]]:
    """Batches of one shape each, without end.

    Shapes take turns in proportion to their clips, so a rare shape's clips are seen as often as any other.
    """
    buckets: dict[tuple[int, ...], list[Example]] = {}
    for example in examples:
        buckets.setdefault(example.shape, []).append(example)
    random = np.random.default_rng(seed)
    streams = {shape: _shuffled_passes(bucket, random) for shape, bucket in buckets.items()}
    for turn in _shuffled_passes(examples, random):
        yield list(itertools.islice(streams[turn.shape], batch_size))


def _shuffled_passes(examples: Sequence[Example], random: np.random.Generator) -> Iterator[Example]:
    while True:
        yield from (examples[index] for index in random.permutation(len(examples)))

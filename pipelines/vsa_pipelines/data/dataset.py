"""The cache of latents and text embeddings, and the order in which its clips are trained on."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save

from vsa_pipelines.files import atomic_path

FORMAT_VERSION = 1

_METADATA = {"format": "vsa-cache", "format_version": str(FORMAT_VERSION)}
_HELD_BYTES = 1 << 29  # kept in memory, so that a small data set is read from disk only once

Entry = dict[str, torch.Tensor]


def digest(*ingredients: Any) -> str:
    return hashlib.sha256(json.dumps(ingredients, sort_keys=True).encode()).hexdigest()[:32]


def _checksum(entry: Entry) -> str:
    total = hashlib.sha256()
    for name in sorted(entry):
        total.update(entry[name].flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


class Cache:
    """An entry is a tensor called "value", and any others that a family keeps with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the entries that were found whole
        self._held: dict[str, Entry] = {}
        self._held_bytes = 0

    def shape(self, key: str) -> tuple[int, ...] | None:
        """That of the value under `key`, or None if the entry is missing, damaged or of another version."""
        if key not in self._shapes:
            try:
                with safe_open(self._path(key), "numpy") as file:
                    metadata = file.metadata() or {}
                entry = load(self._path(key).read_bytes())
            except (FileNotFoundError, SafetensorError):
                return None
            recorded = metadata.pop("sha256", None)  # the first release has none
            if metadata != _METADATA or recorded not in (None, _checksum(entry)):
                return None
            self._shapes[key] = tuple(entry["value"].shape)
        return self._shapes[key]

    def is_from_first_release(self, key: str) -> bool:
        with safe_open(self._path(key), "numpy") as file:
            return "sha256" not in file.metadata()

    def read(self, key: str) -> Entry:
        if key in self._held:
            return self._held[key]
        entry = load(self._path(key).read_bytes())  # safe_open would turn a Ctrl-C into another error
        size = sum(tensor.nbytes for tensor in entry.values())
        if self._held_bytes + size <= _HELD_BYTES:
            self._held[key] = entry
            self._held_bytes += size
        return entry

    def write(self, key: str, entry: Entry) -> None:
        entry = {name: tensor.cpu().contiguous() for name, tensor in entry.items()}
        with atomic_path(self._path(key)) as partial:
            partial.write_bytes(save(entry, _METADATA | {"sha256": _checksum(entry)}))
        self._shapes[key] = tuple(entry["value"].shape)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"


@dataclass(frozen=True)
class Example:
    latents: str  # its key in the cache
    shape: tuple[int, ...]  # [channels, frames, height, width]
    captions: tuple[str, ...]
    video: Path | None = None  # None for one of the model's own samples
    fingerprint: str | None = None  # of the video


@dataclass(frozen=True)
class Texts:
    cache: Cache
    keys: dict[str, str]  # by caption

    def entries(self, captions: Sequence[str]) -> list[Entry]:
        return [self.cache.read(self.keys[caption]) for caption in captions]


@dataclass(frozen=True)
class Dataset:
    """Holds only keys: tensors are read when a batch needs them."""

    cache: Cache
    examples: list[Example]
    texts: Texts
    validation: Sequence[Example] = ()

    def holding_out(self, count: int, seed: int, by_prompt: bool) -> "Dataset":
        """With that many of the examples moved to validation, or all the examples of that many prompts."""
        units = self.units(by_prompt)
        chosen = np.random.default_rng([seed, 0]).choice(len(units), count, replace=False)
        held = {index for unit in chosen for index in units[unit]}
        kept = [example for index, example in enumerate(self.examples) if index not in held]
        return replace(
            self, examples=kept, validation=[*self.validation, *(self.examples[i] for i in sorted(held))]
        )

    def units(self, by_prompt: bool) -> list[list[int]]:
        """The places of the examples that are held out together."""
        units: dict[object, list[int]] = {}
        for index, example in enumerate(self.examples):
            units.setdefault(example.captions if by_prompt else index, []).append(index)
        return list(units.values())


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

"""Requests that are stored: a model's `vsa_defaults.json`, a preset's file, and `fast`."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vsa_backend._internal import stored_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.files import write_json
from vsa_pipelines.request import PART_OF, Request, Video
from vsa_pipelines.text import read_json_object

DEFAULTS_FILE = "vsa_defaults.json"
DEFAULTS_VERSION, PRESET_VERSION = 1, 2
_DEFAULTS_KEYS = (*vars(Video()), "sparsity")
# What depends on the machine is not stored.
PRESET_KEYS = tuple(
    name
    for name, part in PART_OF.items()
    if part in ("video", "attention", "speedups") and name not in ("backend", "offload")
)


@dataclass(frozen=True)
class Preset:
    """Unlike an option, a part of a preset that cannot work here is left out."""

    name: str | None = None  # "fast", or its file
    request: Request = field(default_factory=Request)
    is_fast: bool = False  # `fast` also leaves out what would gain nothing, on this machine or in one call


FAST = Preset(
    "fast",
    Request.of(
        sparsity="0.625:0.9375",
        dense_layers=2,
        precision="int8",
        quantize="fp8",
        decode="fast",
        fuse="on",
        compile="on",
        cache="taylor:3",
    ),
    is_fast=True,
)
DENSE = Request.of(sparsity=0, dense_fraction=0, dense_layers=0)


def read_preset(name: str | os.PathLike[str] | None) -> Preset:
    if name is None:
        return Preset()
    if name == FAST.name:
        return FAST
    if not (path := Path(name).expanduser()).is_file():
        raise UserError(
            f"a preset is fast or a file, such as `vsa tune` writes, and there is no file {name}."
        )
    return Preset(os.fspath(name), _read(path, PRESET_KEYS))


def read_defaults(folder: Path) -> Request:
    """Without the file, nothing is stated."""
    if not (path := folder / DEFAULTS_FILE).exists():
        return Request()
    defaults = _read(path, _DEFAULTS_KEYS)
    if not isinstance(defaults.attention.sparsity, float | None):
        raise UserError(f"{path}: sparsity must be one number. Put a ramp or a list in a preset.")
    return defaults


def _read(path: Path, keys: Collection[str]) -> Request:
    content = {name: _whole_as_int(value) for name, value in read_json_object(path).items()}
    version = content.pop("format_version", DEFAULTS_VERSION)
    if str(version) == str(PRESET_VERSION) and keys != PRESET_KEYS:
        raise UserError(
            f"{path} has format version 2, which is a preset's. Move it, and give it with --preset."
        )
    if str(version) not in map(str, (DEFAULTS_VERSION, PRESET_VERSION)):
        raise UserError(
            f"{path} has format version {version!r}, and this release reads {DEFAULTS_VERSION} and "
            f"{PRESET_VERSION}. Upgrade vsa-backend."
        )
    if unknown := [name for name in content if name not in keys]:
        raise UserError(f"{path}: unknown setting {unknown[0]!r}. The settings are {', '.join(keys)}.")
    try:
        return Request.of(**content)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: {error}") from error


def _whole_as_int(value: Any) -> Any:
    """JSON has one kind of number, so 480.0 is 480."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def write_defaults(folder: Path, defaults: Request) -> None:
    write_json(folder / DEFAULTS_FILE, {"format_version": DEFAULTS_VERSION, **defaults.stated()})


def write_preset(path: Path, request: Request) -> None:
    write_json(path, {"format_version": PRESET_VERSION, **stored_settings(request.stated())})

"""Presets: `fast`, and files that add the attention's settings and the speed-ups to a `vsa_defaults.json`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vsa_backend import Ramp
from vsa_backend._internal import checked_settings, stored_settings
from vsa_pipelines.console import UserError
from vsa_pipelines.files import write_json
from vsa_pipelines.model.caching import Cache
from vsa_pipelines.model.defaults import PRESET_VERSION, SPEEDUP_CHOICES, Defaults, read_settings

ATTENTION = ("sparsity", "tolerance", "mode", "dense_fraction", "dense_layers", "precision")
SPEEDUPS = ("cache", *SPEEDUP_CHOICES)
DENSE: Mapping[str, Any] = {"sparsity": 0, "dense_fraction": 0, "dense_layers": 0}
OFF = ("none", "native", "off")


@dataclass(frozen=True)
class Preset:
    name: str | None = None
    video: Defaults = field(default_factory=Defaults)
    attention: Mapping[str, Any] = field(default_factory=dict)  # keywords of `apply_vsa`
    speedups: Mapping[str, str] = field(default_factory=dict)  # as the options of those names
    # More keywords, unless the weights have gates: those keep the sparsity that they were trained for.
    without_gates: Mapping[str, Any] = field(default_factory=dict)


FAST = Preset(
    "fast",
    attention={"precision": "int8"},
    speedups={"cache": "taylor:3", "quantize": "fp8", "decode": "fast", "compile": "on"},
    without_gates={"sparsity": Ramp(0.625, 0.9375), "dense_layers": 2},
)


def checked_speedups(values: Mapping[str, Any]) -> dict[str, str]:
    """None leaves one open."""
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        if name == "cache" and value != "none":
            Cache.parse(value)
        elif name != "cache" and value not in SPEEDUP_CHOICES[name]:
            raise UserError(f"{name} must be {' or '.join(map(repr, SPEEDUP_CHOICES[name]))}, got {value!r}.")
    return given


def read_preset(name: str | os.PathLike[str] | None) -> Preset:
    if name is None:
        return Preset()
    if name == FAST.name:
        return FAST
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"a preset is fast or a file, such as `vsa tune` writes, and there is no file {name}."
        )
    content = read_settings(path, extra=(*ATTENTION, *SPEEDUPS))
    try:
        attention = checked_settings(**{key: content.pop(key, None) for key in ATTENTION})
        speedups = checked_speedups({key: content.pop(key, None) for key in SPEEDUPS})
        return Preset(os.fspath(name), Defaults(**content), attention, speedups)
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}: {error}") from error


def as_options(settings: Mapping[str, Any]) -> str:
    """As a command line has them, less those that are off."""
    return " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in settings.items()
        if value is not None and value not in OFF
    )


def preset_content(preset: Preset) -> dict[str, Any]:
    return preset.video.stated() | stored_settings(preset.attention) | dict(preset.speedups)


def write_preset(path: Path, preset: Preset) -> None:
    write_json(path, {"format_version": PRESET_VERSION, **preset_content(preset)})

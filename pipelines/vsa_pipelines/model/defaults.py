"""The settings of a video, and `vsa_defaults.json`, which stores them. Imports nothing heavy."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.files import write_json
from vsa_pipelines.text import read_json_object

DTYPES = ("bfloat16", "float16", "float32")
OFFLOADS = ("auto", "none", "model", "group", "sequential")
SAMPLERS = ("model", "fastwan", "ltx2-distilled")
SPEEDUP_CHOICES = {"quantize": ("fp8", "none"), "decode": ("fast", "native"), "compile": ("on", "off")}

# Well above what any model makes. 4K for 20 seconds is 4e9 pixels.
LIMITS = {"height": 4096, "width": 4096, "num_frames": 10_001, "steps": 10_000, "text_length": 32_768}
MOST_PIXELS = 5 * 10**9

DEFAULTS_FILE = "vsa_defaults.json"
FORMAT_VERSION = 1
PRESET_VERSION = 2  # adds the keys of presets.py


@dataclass(frozen=True)
class Defaults:
    """None means that this source does not say."""

    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    steps: int | None = None
    guidance: float | None = None
    text_length: int | None = None  # prompts are padded to this many tokens, which changes Wan's output
    negative_prompt: str | None = None
    sparsity: float | None = None
    sampler: str | None = None
    guidance_2: float | None = None  # for `transformer_2`, where it differs from `guidance`
    flow_shift: float | None = None  # in place of the scheduler's own

    def __post_init__(self) -> None:
        for name, value in self.stated().items():
            if expected := _expected_instead(name, value):
                raise UserError(f"{name} must be {expected}, got {value!r}.")
        if self.negative_prompt:  # cleaned as prompts and captions are
            object.__setattr__(self, "negative_prompt", "".join(clean_captions(self.negative_prompt)))

    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def overridden_by(self, other: "Defaults") -> "Defaults":
        """A new `guidance` holds for both transformers, unless it comes with a `guidance_2`."""
        base = self if other.guidance is None else replace(self, guidance_2=None)
        return replace(base, **other.stated())


def _expected_instead(name: str, value: Any) -> str | None:
    """What the setting `name` must be, if `value` is not that."""
    number = type(value) in (int, float) and math.isfinite(value)
    match name:
        case "negative_prompt":
            valid, expected = isinstance(value, str), "text"
        case "sampler":
            valid, expected = value in SAMPLERS, " or ".join(map(repr, SAMPLERS))
        case "sparsity":
            valid = number and 0 <= value < 1
            expected = "the share of tiles dropped, at least 0 and below 1 (0.9 drops 90%)"
        case "guidance" | "guidance_2":
            valid, expected = number and value >= 0, "a number, 0 or more"
        case "fps" | "flow_shift":
            valid, expected = number and 0.01 <= value <= 1000, "a number from 0.01 to 1000"
        case _ if type(value) is int and value > LIMITS[name]:
            valid, expected = False, f"at most {LIMITS[name]:,}"
        case _:
            valid, expected = type(value) is int and value > 0, "a whole number above 0"
    return None if valid else expected


def given_as_options(args: object, names: Iterable[str]) -> Defaults:
    """These settings of a parsed command line. An error names the option."""
    try:
        return Defaults(**{name: getattr(args, name) for name in names})
    except UserError as error:
        raise UserError(f"--{error}".replace("_", "-", 1)) from error


def read_defaults(folder: Path) -> Defaults:
    """What `folder` records. Without the file, nothing is stated."""
    path = folder / DEFAULTS_FILE
    if not path.exists():
        return Defaults()
    content = read_settings(path)
    try:
        return Defaults(**content)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error


def read_settings(path: Path, extra: Sequence[str] = ()) -> dict[str, Any]:
    """With the names checked, and not the values. A preset has `extra` names."""
    content = {name: _whole_as_int(value) for name, value in read_json_object(path).items()}
    version = content.pop("format_version", FORMAT_VERSION)
    if str(version) == str(PRESET_VERSION) and not extra:
        raise UserError(
            f"{path} has format version 2, which is a preset's. Move it, and give it with --preset."
        )
    if str(version) not in map(str, (FORMAT_VERSION, PRESET_VERSION)):
        raise UserError(
            f"{path} has format version {version!r}, and this release reads {FORMAT_VERSION} and "
            f"{PRESET_VERSION}. Upgrade vsa-backend."
        )
    known = dict.fromkeys([*(field.name for field in fields(Defaults)), *extra])
    if unknown := [name for name in content if name not in known]:
        raise UserError(f"{path}: unknown setting {unknown[0]!r}. The settings are {', '.join(known)}.")
    return content


def _whole_as_int(value: Any) -> Any:
    """JSON has one kind of number, so 480.0 is 480."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def write_defaults(folder: Path, defaults: Defaults) -> None:
    write_json(folder / DEFAULTS_FILE, {"format_version": FORMAT_VERSION, **defaults.stated()})

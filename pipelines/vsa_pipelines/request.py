"""What is asked for, in one form from the command line to the sampler. Imports nothing heavy.

None leaves a value open. So a command line, a preset, a table's row and a model's defaults are all partial requests,
and precedence is only the order in which they override each other.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.data.clips import clean_captions

if TYPE_CHECKING:
    from vsa_backend import Ramp

DTYPES = ("bfloat16", "float16", "float32")
OFFLOADS = ("auto", "none", "model", "group", "sequential")
SAMPLERS = ("model", "euler", "fastwan", "ltx2-distilled")
SEEDS = 2**64
STRENGTH = 0.8  # diffusers' default

# Well above what any model makes.
LIMITS = {"height": 4096, "width": 4096, "num_frames": 10_001, "steps": 10_000, "text_length": 32_768}


@dataclass(frozen=True)
class _Part:
    def stated(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def overridden_by(self, other: Self) -> Self:
        changes = other.stated()
        return replace(self, **self._displaced_by(changes) | changes) if changes else self

    def _displaced_by(self, changes: Mapping[str, Any]) -> dict[str, None]:
        """The values that `changes` drops without naming them, as a tolerance drops a sparsity."""
        return {}


@dataclass(frozen=True)
class Weights(_Part):
    """The model and the files that go with it, each named as the user wrote it."""

    model: str | Path | None = None
    revision: str | None = None
    adapter: str | Path | None = None
    lora: tuple[str, ...] | None = None
    transformer: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Video(_Part):
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    steps: int | None = None
    guidance: float | None = None
    text_length: int | None = None  # prompts are padded to this many tokens, which changes Wan's output
    negative_prompt: str | None = None
    sampler: str | None = None
    guidance_2: float | None = None  # for `transformer_2`, where it differs from `guidance`
    flow_shift: float | None = None  # in place of the scheduler's own

    def __post_init__(self) -> None:
        for name, value in self.stated().items():
            if expected := _expected_instead(name, value):
                raise UserError(f"{name} must be {expected}, got {value!r}.")
        if self.negative_prompt:  # cleaned as prompts and captions are
            object.__setattr__(self, "negative_prompt", "".join(clean_captions(self.negative_prompt)))

    def _displaced_by(self, changes: Mapping[str, Any]) -> dict[str, None]:
        return {"guidance_2": None} if "guidance" in changes else {}

    @property
    def size(self) -> tuple[int, int, int]:
        """(height, width, num_frames), which every model has defaults for."""
        assert self.height and self.width and self.num_frames
        return self.height, self.width, self.num_frames

    @property
    def rate(self) -> float:
        """`fps`, which every model has a default for."""
        assert self.fps
        return self.fps


def _expected_instead(name: str, value: Any) -> str | None:
    """What the video's setting `name` must be, if `value` is not that."""
    number = type(value) in (int, float) and math.isfinite(value)
    match name:
        case "negative_prompt":
            valid, expected = isinstance(value, str), "text"
        case "sampler":
            valid, expected = value in SAMPLERS, " or ".join(map(repr, SAMPLERS))
        case "guidance" | "guidance_2":
            valid, expected = number and value >= 0, "a number, 0 or more"
        case "fps" | "flow_shift":
            valid, expected = number and 0.01 <= value <= 1000, "a number from 0.01 to 1000"
        case _ if type(value) is int and value > LIMITS[name]:
            valid, expected = False, f"at most {LIMITS[name]:,}"
        case _:
            valid, expected = type(value) is int and value > 0, "a whole number above 0"
    return None if valid else expected


@dataclass(frozen=True)
class Attention(_Part):
    """The settings of `apply_vsa`, which checks them and reads a ramp from its text."""

    sparsity: "float | tuple[float, ...] | Ramp | None" = None
    tolerance: "float | Ramp | None" = None
    mode: str | None = None
    dense_fraction: float | None = None
    dense_layers: int | None = None
    precision: str | None = None
    backend: str | None = None

    def __post_init__(self) -> None:
        if stated := self.stated():
            from vsa_backend._internal import checked_settings  # imports torch

            with as_user_error():
                vars(self).update(checked_settings(**stated))

    def _displaced_by(self, changes: Mapping[str, Any]) -> dict[str, None]:
        either = dict.fromkeys(("sparsity", "tolerance"))
        return either if changes.keys() & either.keys() else {}


@dataclass(frozen=True)
class Speedups(_Part):
    """Each is read by the file of its name in speedups/. They are chosen and applied in this order."""

    quantize: str | None = None
    decode: str | None = None
    offload: str | None = None
    fuse: str | None = None
    compile: str | None = None
    cache: str | None = None


@dataclass(frozen=True)
class Machine(_Part):
    device: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.dtype not in (None, *DTYPES):
            raise UserError(f"dtype must be one of {', '.join(DTYPES)}, got {self.dtype!r}.")


@dataclass(frozen=True)
class Inputs(_Part):
    """What a video starts from, besides its prompt."""

    seed: int | None = None
    image: Path | None = None
    video: Path | None = None
    strength: float | None = None
    control_video: Path | None = None

    def __post_init__(self) -> None:
        if not 0 <= (self.seed or 0) < SEEDS:
            raise UserError(f"seed must be from 0 to 2**64 - 1, got {self.seed}.")
        if self.strength is not None and not (self.video and 0 < self.strength <= 1):
            raise UserError(f"strength goes with --video, and is above 0 and at most 1, got {self.strength}.")
        if self.video and self.image:
            raise UserError("give --image or --video, not both.")


@dataclass(frozen=True)
class Request:
    weights: Weights = Weights()
    video: Video = Video()
    attention: Attention = Attention()
    speedups: Speedups = Speedups()
    machine: Machine = Machine()
    inputs: Inputs = Inputs()

    @classmethod
    def of(cls, **values: Any) -> Self:
        """From values under the names that the options have."""
        by_part: dict[str, dict[str, Any]] = {}
        for name, value in values.items():
            if name not in PART_OF:
                raise UserError(f"there is no setting called {name}.")
            by_part.setdefault(PART_OF[name], {})[name] = value
        return cls(**{part: replace(getattr(cls, part), **own) for part, own in by_part.items()})

    def stated(self) -> dict[str, Any]:
        """The inverse of `of`."""
        return {name: value for part in vars(self).values() for name, value in part.stated().items()}

    def overridden_by(self, other: Self) -> Self:
        parts = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(mine.overridden_by(theirs) for mine, theirs in parts))

    def with_values(self, **values: Any) -> Self:
        return self.overridden_by(self.of(**values))

    def without(self, *names: str) -> Self:
        return self.of(**self.stated() | dict.fromkeys(names))


PART_OF = {name: part.name for part in fields(Request) for name in vars(part.default)}


def as_options(values: Mapping[str, Any]) -> str:
    """As a command line has them."""
    return " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for name, value in values.items()
        if value is not None
    )

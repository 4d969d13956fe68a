"""A model's settings, and what they make each layer do at each step. Nothing here needs diffusers."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch.fx.experimental.sym_node import DynamicInt

from vsa_backend.attention import MODES
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, DENSE, Budget, budget_of, check_sparsity, in_millionths

# Weights that never saw sparse attention need the first steps and the first layer dense.
STOCK_DENSE_FRACTION = 0.2
STOCK_DENSE_LAYERS = 1

FORMAT_VERSIONS = (1, 2)  # of the files that hold settings
_EITHER = frozenset({"sparsity", "tolerance"})


class Step(NamedTuple):
    """A place in a denoising loop."""

    number: int  # from 0
    total: int


@dataclass(frozen=True)
class Ramp:
    """A sparsity or a tolerance that moves from `first`, at a pipeline's first step, to `last` at its last.

    Each step multiplies the tolerance, or the share of tiles kept, by the same factor. Where there are no steps, as
    in training or in a bare transformer, it is `last`. Files and command lines write it as "0.6:0.95".
    """

    first: float
    last: float

    def __str__(self) -> str:
        return f"{self.first}:{self.last}"


@dataclass(frozen=True)
class Settings:
    """What the user asked for, with the defaults filled in."""

    sparsity: float | tuple[float, ...] | Ramp | None  # None with a tolerance
    mode: str
    dense_fraction: float
    dense_layers: int
    backend: str
    precision: str = "native"
    tolerance: float | Ramp | None = None

    @property
    def has_ramp(self) -> bool:
        return isinstance(self.sparsity, Ramp) or isinstance(self.tolerance, Ramp)

    @property
    def has_fixed_sparsity(self) -> bool:
        return self.tolerance is None and not self.has_ramp

    def dense_steps(self, steps: int) -> int:
        """ceil(dense_fraction * steps), exact on the decimal as written."""
        return math.ceil(Fraction(str(self.dense_fraction)) * steps)

    def is_dense_step(self, step: Step | None) -> bool:
        return step is not None and step.number < self.dense_steps(step.total)

    def check_layers(self, layers: int) -> None:
        if isinstance(self.sparsity, tuple) and len(self.sparsity) != layers:
            raise ValueError(
                f"sparsity has {len(self.sparsity)} values, but the transformer has {layers} video attention "
                "layers: give one number, or one for each layer"
            )


def budget_for(settings: Settings, layer: int, step: Step | None) -> Budget:
    """What a layer, counted from 0, does at a step. There is no step in training, or outside a pipeline's loop."""
    if layer < settings.dense_layers or settings.is_dense_step(step):
        return DENSE
    sparsity, tolerance = settings.sparsity, settings.tolerance
    if isinstance(tolerance, Ramp):
        return Budget(0, 1, _millionths_at(step, tolerance.first, tolerance.last))
    if isinstance(sparsity, Ramp):
        return Budget(_millionths_at(step, 1 - sparsity.first, 1 - sparsity.last), 10**6)
    return budget_of(sparsity[layer] if isinstance(sparsity, tuple) else sparsity, tolerance)


def _millionths_at(step: Step | None, first: float, last: float) -> int:
    """torch.compile takes a `DynamicInt` as a symbol from the first call, so one graph serves every step."""
    progress = 1 if step is None else min(step.number / max(step.total - 1, 1), 1)
    millionths = max(round(1e6 * first * (last / first) ** progress), 1)
    return millionths if step is None else DynamicInt(millionths)


def checked_settings(**values: Any) -> dict[str, Any]:
    """The settings that a user or a file gave, as plain Python values. None leaves one open."""
    unknown = values.keys() - _READERS.keys()
    if unknown:
        raise ValueError(f"unknown settings {sorted(unknown)}: the settings are {', '.join(_READERS)}")
    given = {name: _READERS[name](value) for name, value in values.items() if value is not None}
    if given.keys() >= _EITHER:
        raise ValueError("a tolerance chooses each head's sparsity: give a sparsity or a tolerance, not both")
    check_tolerance_suits(given.get("mode", "auto"), given.get("tolerance"))
    return given


def merged_settings(*sources: Mapping[str, Any]) -> dict[str, Any]:
    """Later sources win, and their sparsity or tolerance replaces both. None leaves a setting open."""
    merged: dict[str, Any] = {}
    for source in sources:
        given = {name: value for name, value in source.items() if value is not None}
        replaced = _EITHER if given.keys() & _EITHER else ()
        merged = {name: value for name, value in merged.items() if name not in replaced} | given
    return merged


def stored_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON can hold them, and `checked_settings` reads them back."""
    return {name: str(value) if isinstance(value, Ramp) else value for name, value in settings.items()}


def format_version_for(stored: Mapping[str, Any]) -> int:
    """Version 2 adds tolerances and ramps. Settings with neither stay readable by releases that know only 1."""
    return 2 if stored.get("tolerance") or isinstance(stored.get("sparsity"), str) else 1


def resolve_settings(given: Mapping[str, Any], *, gated: bool, indexed: bool, stepped: bool) -> Settings:
    """Fill in the defaults for a model with or without gates and indexers, in a pipeline (`stepped`) or bare."""
    mode = resolve_mode(given.get("mode", "auto"), gated=gated, indexed=indexed)
    check_tolerance_suits(mode, given.get("tolerance"))
    dense_fraction, dense_layers = (0.0, 0) if mode == "vsa" else (STOCK_DENSE_FRACTION, STOCK_DENSE_LAYERS)
    sparsity = None if "tolerance" in given else DEFAULT_SPARSITY
    settings = replace(
        Settings(sparsity, mode, dense_fraction, dense_layers, "auto"), **{**given, "mode": mode}
    )
    has_dense_steps = stepped and (settings.has_fixed_sparsity or "dense_fraction" in given)
    return settings if has_dense_steps else replace(settings, dense_fraction=0.0)


def check_tolerance_suits(mode: str, tolerance: float | Ramp | None) -> None:
    if tolerance is not None and mode not in ("auto", "grouped"):
        raise ValueError(
            f"a tolerance needs mode 'grouped', and the mode is {mode!r}. Give that mode a sparsity, or ask for "
            "'grouped', which ignores any gates and indexers"
        )


def resolve_mode(mode: str, *, gated: bool, indexed: bool) -> str:
    if mode != "auto":
        return mode
    return "vsa" if gated else "pooled" if indexed else "grouped"  # an indexer was trained on cubes


def read_mode(value: Any) -> str:
    if value not in ("auto", *MODES):
        raise ValueError(f"mode must be one of auto, {', '.join(MODES)}, got {value!r}")
    return value


def read_sparsity(value: Any) -> float:
    check_sparsity(value)
    return _as_written(value)


def _read_tolerance(value: Any) -> float:
    in_millionths(value)
    return _as_written(value)


def _read_sparsities(value: Any) -> float | tuple[float, ...] | Ramp:
    if isinstance(value, Iterable) and not isinstance(value, str | dict):
        return tuple(read_sparsity(item) for item in value)
    return _read_number_or_ramp(read_sparsity, value)


def _read_number_or_ramp(read: Callable[[Any], float], value: Any) -> float | Ramp:
    if isinstance(value, str) and ":" in value:
        try:
            value = Ramp(*map(float, value.split(":", 1)))
        except ValueError as error:
            raise ValueError(f"a ramp is two numbers, as in 0.6:0.95, got {value!r}") from error
    return Ramp(read(value.first), read(value.last)) if isinstance(value, Ramp) else read(value)


def _read_dense_fraction(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"dense_fraction is the share of steps kept dense, from 0 to 1, got {value!r}")
    return _as_written(value)


def _read_dense_layers(value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
        raise ValueError(f"dense_layers is the number of first layers kept dense, 0 or more, got {value!r}")
    return int(value)


def _as_written(value: Real) -> float:
    """numpy.float32(0.9) as 0.9, not 0.89999998."""
    return float(Fraction(str(value)))


_READERS: dict[str, Any] = {
    "sparsity": _read_sparsities,
    "tolerance": partial(_read_number_or_ramp, _read_tolerance),
    "mode": read_mode,
    "dense_fraction": _read_dense_fraction,
    "dense_layers": _read_dense_layers,
    "backend": str,
    "precision": read_precision,
}

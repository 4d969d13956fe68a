"""A model's settings, and what they make each layer do at each step. Nothing here needs diffusers."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NamedTuple

from vsa_backend.attention import MODES
from vsa_backend.precision import read_precision
from vsa_backend.selection import DEFAULT_SPARSITY, DENSE, Budget, budget_of, check_sparsity

# Weights that never saw sparse attention need the first steps and the first layer dense.
STOCK_DENSE_FRACTION = 0.2
STOCK_DENSE_LAYERS = 1


class Step(NamedTuple):
    """A place in a denoising loop."""

    number: int  # from 0
    total: int


@dataclass(frozen=True)
class Settings:
    """What the user asked for, with the defaults filled in."""

    sparsity: float | tuple[float, ...]
    mode: str
    dense_fraction: float
    dense_layers: int
    backend: str
    precision: str = "native"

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
    return budget_of(settings.sparsity[layer] if isinstance(settings.sparsity, tuple) else settings.sparsity)


def checked_settings(**values: Any) -> dict[str, Any]:
    """The settings that a user or a file gave, as plain Python values. None leaves one open."""
    unknown = values.keys() - _READERS.keys()
    if unknown:
        raise ValueError(f"unknown settings {sorted(unknown)}: the settings are {', '.join(_READERS)}")
    return {name: _READERS[name](value) for name, value in values.items() if value is not None}


def resolve_settings(given: Mapping[str, Any], *, gated: bool, indexed: bool, stepped: bool) -> Settings:
    """Fill in the defaults for a model with or without gates and indexers, in a pipeline (`stepped`) or bare."""
    mode = resolve_mode(given.get("mode", "auto"), gated=gated, indexed=indexed)
    dense_fraction, dense_layers = (0.0, 0) if mode == "vsa" else (STOCK_DENSE_FRACTION, STOCK_DENSE_LAYERS)
    settings = replace(
        Settings(DEFAULT_SPARSITY, mode, dense_fraction, dense_layers, "auto"), **{**given, "mode": mode}
    )
    return settings if stepped else replace(settings, dense_fraction=0.0)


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


def _read_sparsities(value: Any) -> float | tuple[float, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str | dict):
        return tuple(read_sparsity(item) for item in value)
    return read_sparsity(value)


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
    "mode": read_mode,
    "dense_fraction": _read_dense_fraction,
    "dense_layers": _read_dense_layers,
    "backend": str,
    "precision": read_precision,
}

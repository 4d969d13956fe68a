"""What every speed-up can do, and what it may know of a pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch

from vsa_backend.models._internal import COMPONENTS, family_of, head_shape
from vsa_pipelines.console import UserError
from vsa_pipelines.request import Speedups


@dataclass(frozen=True)
class Target:
    """A pipeline on a machine. Before loading, its parts are on the meta device, and give the same answers."""

    pipeline: type
    parts: Mapping[str, Any]
    device: torch.device
    sizes: Mapping[str, int]  # each part's bytes
    formats: frozenset[str]  # of weights that are quantised already: "FP8", "GGUF" or "ComfyUI"
    tokens: int  # of the largest video to expect
    offloading: str = "none"  # that the pipeline has already
    options: Speedups = field(default_factory=Speedups)  # that the user gave
    earlier: Mapping[str, "Speedup"] = field(default_factory=dict)  # that it has already
    chosen: Mapping[str, "Speedup"] = field(default_factory=dict)  # so far

    @property
    def transformers(self) -> dict[str, Any]:
        return {name: part for name, part in self.parts.items() if name in COMPONENTS}

    @property
    def offload(self) -> str:
        """That which it will have."""
        return str(self.chosen.get("offload", self.offloading))


@dataclass(frozen=True)
class Speedup(ABC):
    values: ClassVar[tuple[str, ...]]
    off: ClassVar[str | None]  # the value that asks for none
    changes_video: ClassVar[bool] = True  # by more than rounding
    can_be_removed: ClassVar[bool] = True
    alternative: ClassVar[str | None] = None  # does the same job. If that is chosen, this one is not missed

    value: str
    adapts: bool = False  # `fast` chose it, so a call that would gain nothing does without it

    @classmethod
    def parse(cls, name: str, text: object) -> Self:
        if text not in cls.values:
            raise UserError(f"{name} must be {' or '.join(map(repr, cls.values))}, got {text!r}.")
        return cls(str(text))

    def __str__(self) -> str:
        return self.value

    def settled(self, target: Target) -> Self:
        """With what was left to us filled in."""
        return self

    def obstacle(self, target: Target) -> str | None:
        """Why it cannot work there, if it cannot."""
        return None

    def why_no_gain(self, target: Target) -> str | None:
        return None if target.device.type == "cuda" else "it saves time only on a GPU"

    def acts_in(self, steps: int) -> bool:
        """Whether a call of so many steps uses it."""
        return True

    @abstractmethod
    def apply(self, pipe: Any, target: Target) -> str | None:
        """After `apply_vsa`, while no offloading is set up. Returns what it had to leave as it was, if anything."""

    def remove(self, pipe: Any) -> None:  # noqa: B027
        """Undo `apply`, so that it can be applied again."""


def blocks_of(transformer: Any) -> list[Any]:
    names = family_of(transformer).blocks
    lists = (names,) if isinstance(names, str) else names
    return [block for name in lists for block in getattr(transformer, name)]


def attention_width(transformer: Any) -> int:
    heads, head_dim = head_shape(next(iter(family_of(transformer).layers(transformer).values())))
    return heads * head_dim

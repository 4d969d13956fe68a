"""What one forward pass runs with, and how it reaches the layers.

A plan rides behind the rotary tables, the one argument that every block hands to its attention. So a
checkpointed block is recomputed with the plan of its own forward, whatever has run or changed since.
"""

from typing import Any, NamedTuple

from vsa_backend.models.families.family import Rotary
from vsa_backend.tiles import Shape


class Plan(NamedTuple):
    """A named tuple, because FSDP, the offload hooks and torch.compile all pass those on intact."""

    grid: Shape
    kept: tuple[int, ...]  # tiles, for each layer; compiled blocks take changing integers, but not floats
    mode: str
    backend: str
    dense_step: bool
    baseline: bool


def attach_plan(rotary: Rotary | None, plan: Plan) -> tuple[Any, ...]:
    return (plan,) if rotary is None else (*rotary, plan)


def detach_plan(carrier: Any) -> tuple[Rotary | None, Plan | None]:
    if isinstance(carrier, tuple) and isinstance(carrier[-1], Plan):
        return carrier[:-1] or None, carrier[-1]
    return carrier, None

"""Letting each call of a pipeline adapt its settings, and asking what a call will do, or did."""

from collections.abc import Iterable
from typing import Any

import torch

from vsa_backend.adapting import ADAPTABLE
from vsa_backend.config import Settings
from vsa_backend.models.families import transformers_of
from vsa_backend.models.patch import Patch, require_patch


def adapt_to_calls(pipe: Any, names: Iterable[str]) -> None:
    """Let each call adapt these settings too (see adapting.py), until `apply_vsa` or `load_vsa` states them."""
    names = set(names)
    if unknown := names - set(ADAPTABLE):
        raise ValueError(f"a call can adapt {', '.join(ADAPTABLE)}, and not {', '.join(sorted(unknown))}")
    for patch in _patches(pipe):
        patch.adapting = tuple(sorted(names.union(patch.adapting)))


def settings_in_call(pipe: Any, steps: int, tokens: int, device: torch.device | str) -> Settings:
    """What such a call runs with, as values with which `apply_vsa` gives the same video."""
    return _patches(pipe)[0].settings_in_call(steps, tokens, torch.device(device))


def describe_call(pipe: Any) -> str:
    """The line that this thread's latest call wrote to the log."""
    call = _patches(pipe)[0].thread.running.latest_call
    if call is None:
        raise ValueError("This thread has not called the pipeline since apply_vsa")
    return str(call.report)


def _patches(pipe: Any) -> list[Patch]:
    return [require_patch(transformer) for transformer in transformers_of(pipe).values()]

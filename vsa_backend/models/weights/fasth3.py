"""The schedule and sparsity that a FastH3 checkpoint states in FastVideo's `fastvideo_inference.json`."""

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from vsa_backend.config import read_sparsity
from vsa_backend.models.methods import unwrap_method, wrap_method
from vsa_backend.tiles import TILE_TOKENS

RECIPE_FILE = "fastvideo_inference.json"
_SCHEMA = "fasth3-inference-contract-v1"
_SHIFT_KEYS = {"scheduler": "video_scheduler_shift", "audio_scheduler": "audio_scheduler_shift"}
_REFUSED_NAMES = re.compile(r"FastH3[^/]*Omni|FastPAN2", re.IGNORECASE)
_REFUSAL = (
    "{} is not supported: FastH3 Omni and FastPAN2 were trained with 4x4x8 tiles, and have output heads that "
    "diffusers lacks. Use FastH3's 4-step or 8-step text-to-video release"
)


@dataclass(frozen=True)
class Recipe:
    timesteps: tuple[int, ...]  # out of 1,000, before the shift
    shifts: dict[str, float]  # by scheduler, for those that the file states
    sparsity: float | None


def may_have_recipe(class_name: str) -> bool:
    """For the class of a transformer or a pipeline. A file of that name beside another model is not ours to read."""
    return class_name.startswith(("MiniMaxH3", "PAN2"))


def check_release_name(name: str) -> None:
    if _REFUSED_NAMES.search(name):
        raise ValueError(_REFUSAL.format(name))


def read_recipe(path: Path) -> Recipe:
    try:
        record = json.loads(path.read_bytes())
        if record["schema_version"] != _SCHEMA:
            raise ValueError(f"its schema is {record['schema_version']!r}, not {_SCHEMA!r}")
        if "pdd_steps" not in record and record.get("vsa_tile_size", TILE_TOKENS) == TILE_TOKENS:
            return _recipe(record)
    except KeyError as error:
        raise ValueError(f"{path} is not a FastH3 recipe: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a FastH3 recipe: {error}") from error
    raise ValueError(_REFUSAL.format(path.parent))


def _recipe(record: dict[str, Any]) -> Recipe:
    timesteps = tuple(record["dmd_denoising_steps"])
    if not timesteps or list(timesteps) != sorted(
        {step for step in timesteps if 0 < step <= 1000}, reverse=True
    ):
        raise ValueError(f"dmd_denoising_steps must fall from at most 1000 to above 0, got {list(timesteps)}")
    shifts = {name: float(record[key]) for name, key in _SHIFT_KEYS.items() if key in record}
    if not all(shift > 0 for shift in shifts.values()):
        raise ValueError("a scheduler's shift must be above 0")
    sparsity = record.get("vsa_sparsity")
    return Recipe(timesteps, shifts, None if sparsity is None else read_sparsity(sparsity))


def use_schedule(pipe: Any, recipe: Recipe) -> None:
    for name, scheduler in _schedulers(pipe).items():
        wrap_method(
            scheduler, "set_timesteps", partial(_set_timesteps, recipe.timesteps, recipe.shifts.get(name))
        )


def forget_schedule(pipe: Any) -> None:
    for scheduler in _schedulers(pipe).values():
        unwrap_method(scheduler, "set_timesteps")


def _schedulers(pipe: Any) -> dict[str, Any]:
    return {name: getattr(pipe, name) for name in _SHIFT_KEYS if getattr(pipe, name, None) is not None}


def _set_timesteps(
    trained: tuple[int, ...],
    shift: float | None,
    scheduler: Any,
    set_timesteps: Callable[..., None],
    num_inference_steps: int | None = None,
    device: Any = None,
    sigmas: Any = None,
) -> None:
    """H3's pipeline counts the noise levels, the last zero among them: one more than the forwards."""
    set_timesteps(num_inference_steps, device, sigmas)
    if num_inference_steps != len(trained) + 1:
        warnings.warn(
            f"This FastH3 was trained for num_inference_steps={len(trained) + 1}, which is {len(trained)} forwards. "
            f"With {num_inference_steps}, the scheduler's own schedule is used.",
            stacklevel=1,
        )
        return
    shift = shift or scheduler.shift
    levels = [shift * step / (1000 + (shift - 1) * step) for step in (*trained, 0)]
    unshifted = type(scheduler).from_config(scheduler.config, shift_provided_sigmas=False)
    unshifted.set_timesteps(device=device, sigmas=levels)
    scheduler.sigmas, scheduler.timesteps = unshifted.sigmas, unshifted.timesteps

"""Letting each call of a pipeline adapt its settings, preparing for a call, and asking what it will do, or did."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from vsa_backend.adapting import ADAPTABLE, for_steps, is_short
from vsa_backend.config import Settings, checked_settings, resolve_settings
from vsa_backend.models.families import family_of, transformers_of
from vsa_backend.models.patch import Patch, patch_of, require_patch
from vsa_backend.models.weights.modules import compute_dtype, head_shape
from vsa_backend.rehearsal import Workload, compile_attention_ahead
from vsa_backend.tiles import TILE_TOKENS, Grid, Tiling


def adapt_to_calls(pipe: Any, names: Iterable[str]) -> None:
    """Let each call adapt these settings too (see adapting.py), until `apply_vsa` or `load_vsa` states them."""
    names = set(names)
    if unknown := names - set(ADAPTABLE):
        raise ValueError(f"a call can adapt {', '.join(ADAPTABLE)}, and not {', '.join(sorted(unknown))}")
    for patch in _patches(pipe):
        patch.adapting = tuple(sorted(names.union(patch.adapting)))


def keeps_its_sparsity(pipe: Any) -> bool:
    """Whether its weights were trained for the sparsity that it has: gates, or a LoRA for a few sparse steps."""
    patches = _patches(pipe)
    return patches[0].settings.mode == "vsa" or any(patch.is_trained_for_every_step for patch in patches)


def settings_in_call(pipe: Any, steps: int, tokens: int, device: torch.device | str) -> Settings:
    """What such a call runs with, as values with which `apply_vsa` gives the same video."""
    return _patches(pipe)[0].settings_in_call(steps, tokens, torch.device(device))


def compile_ahead(
    transformer: Any,
    steps: int,
    grid: Grid,
    device: torch.device,
    *,
    dtype: torch.dtype | None = None,
    expected: Mapping[str, Any] | None = None,
) -> None:
    """Start compiling the kernels of such a call's attention, in the background. A wrong guess changes no result.

    Args:
        transformer: after `apply_vsa`. Or else a skeleton of stock weights, with the `dtype` and the settings that
            are `expected` once they are loaded.
    """
    family, tokens = family_of(transformer), math.prod(grid)
    if (patch := patch_of(transformer)) is not None:
        settings = patch.settings_in_call(steps, tokens, device)
    elif is_short(tokens, device):  # it will probably run dense
        return
    else:
        given = checked_settings(**expected or {})
        settings = resolve_settings(given, gated=False, indexed=False, stepped=True)
        settings = for_steps(settings, set(ADAPTABLE) - given.keys(), steps)
    layers = list(family.layers(transformer).values())
    try:
        (heads, head_dim), dtype = head_shape(layers[0]), dtype or compute_dtype(layers[0])
    except (TypeError, AttributeError):  # the layers of a user's own family need not state them
        return
    tiling = Tiling(grid, TILE_TOKENS if family.text else 0, family.text == "first")
    compile_attention_ahead(Workload(settings, steps, len(layers), tiling, heads, head_dim, dtype), device)


def describe_call(pipe: Any) -> str:
    """The line that this thread's latest call wrote to the log."""
    call = _patches(pipe)[0].thread.running.latest_call
    if call is None:
        raise ValueError("This thread has not called the pipeline since apply_vsa")
    return str(call.report)


def _patches(pipe: Any) -> list[Patch]:
    return [require_patch(transformer) for transformer in transformers_of(pipe).values()]

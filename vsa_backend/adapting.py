"""What one call changes in a model's settings: those that a preset left to it, and those that its GPU cannot run."""

from collections.abc import Collection
from dataclasses import replace

import torch

from vsa_backend.attention import DENSE_WINS_BELOW
from vsa_backend.config import Settings

ADAPTABLE = ("sparsity", "precision", "dense_fraction")
FEW_STEPS = 12
ONE_DENSE_STEP = 0.01  # a `dense_fraction`, which is rounded up


def for_steps(settings: Settings, adapting: Collection[str], steps: int) -> Settings:
    """A call of few steps has one dense step."""
    has_one_dense_step = "dense_fraction" in adapting and steps < FEW_STEPS
    return replace(settings, dense_fraction=ONE_DENSE_STEP) if has_one_dense_step else settings


def is_short(tokens: int, device: torch.device) -> bool:
    """Whether stock attention is the fastest for such a video, so that it gives up the settings that adapt."""
    return device.type == "cuda" and tokens < DENSE_WINS_BELOW["grouped"]


def giving_up(settings: Settings, names: Collection[str]) -> Settings:
    """Dense if `names` has "sparsity", and native if it has "precision"."""
    if "sparsity" in names:
        settings = replace(settings, sparsity=0.0, tolerance=None, dense_fraction=0.0, dense_layers=0)
    return replace(settings, precision="native") if "precision" in names else settings

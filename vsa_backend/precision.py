"""The precision of sums, and what both backends share of INT8 attention (docs/design.md has the scheme)."""

import torch

PRECISIONS = ("native", "int8")

INT8_MAX, FP8_MAX = 127, 448
V_SCALED_MAX = FP8_MAX // 2  # a channel's largest value is scaled to this, as centring can double it
# A row's largest weight is 2^HEADROOM, not 1, so that small weights stay above the least value of fp8.
HEADROOM = 8
SMALLEST_RANGE = 1e-12  # keeps the scale of an all-zero tile or channel above zero
MEAN_SAMPLES = 256  # any centre gives the same attention, so the mean of a few video tokens is enough


def read_precision(value: object) -> str:
    if value not in PRECISIONS:
        raise ValueError(f"precision must be 'int8', or 'native' for the inputs' dtype, got {value!r}")
    return str(value)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums are fp32, or float64 for callers who bring it."""
    return torch.promote_types(dtype, torch.float32)

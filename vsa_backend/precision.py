"""What both backends share of attention in eight bits (docs/design.md explains the scheme)."""

import torch
from torch import Tensor

from vsa_backend.tiles import Tiling

PRECISIONS = ("native", "int8")

INT8_MAX, FP8_MAX = 127, 448
# A row's largest weight is 2^HEADROOM, not 1, so that small weights stay above the least value of fp8.
HEADROOM = 8
SMALLEST_RANGE = 1e-12  # keeps the scale of an all-zero tile or channel above zero
MEAN_SAMPLES = 256


def read_precision(value: object) -> str:
    if value not in PRECISIONS:
        raise ValueError(f"precision must be 'int8', or 'native' for the inputs' dtype, got {value!r}")
    return str(value)


def sample_mean(x: Tensor, tiling: Tiling) -> Tensor:
    """[batch, heads, dim] in fp32. Any centre gives the same attention, so a few video tokens are enough."""
    step = max(1, tiling.video_tokens // MEAN_SAMPLES)
    return x[:, tiling.video][:, ::step].mean(1, dtype=torch.float32).contiguous()

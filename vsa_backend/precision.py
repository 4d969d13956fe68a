"""The precision of sums, and what both backends share of INT8 attention (docs/design.md has the scheme)."""

import torch

PRECISIONS = ("native", "int8")

INT8_MAX, FP8_MAX = 127, 448
# A row's largest weight is 2^HEADROOM, not 1, so that small weights stay above the least value of fp8.
HEADROOM = 8
# The direct softmax writes a weight x as the E5M2 code 4 (log2 x + 15), rounded. Code 124 is infinity.
CODES_AN_OCTAVE, CODE_OF_ONE, CODE_OF_INFINITY = 4, 60, 124
# It puts a row's largest sampled weight at 2^this. Of E5M2's octaves, that leaves 14 above and 17 below.
DIRECT_HEADROOM = 2
# Queries whose logits on their own tile span more octaves than this, on average, may well overflow, and run online.
WIDEST_SPAN = 20
# Hopper's FP8 products truncate their running sum. Rows with more tiles than this, and dense ones, are summed in
# fp32, and always run the online softmax.
LONG_ROW = 256
SHORT_ROW = 32  # rows with fewer tiles run online too: they would not repay the sampling
SMALLEST_RANGE = 1e-12  # keeps the scale of an all-zero tile or channel above zero
MEAN_SAMPLES = 256  # any centre gives the same attention, so the mean of a few video tokens is enough


def read_precision(value: object) -> str:
    if value not in PRECISIONS:
        raise ValueError(f"precision must be 'int8', or 'native' for the inputs' dtype, got {value!r}")
    return str(value)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Sums are fp32, or float64 for callers who bring it."""
    return torch.promote_types(dtype, torch.float32)

"""What both backends share of choosing pairs of tiles in `grouped` mode (docs/design.md explains the method)."""

from typing import NamedTuple

from torch import Tensor

PROBES = 32  # sampled tokens of the other side, on which the spread of a tile's logits is measured
TEMPER = 4  # a row's scores are divided by sqrt(1 + its queries' spread^2 / TEMPER)
# A key tile's least weight, over the head's mean, so that tiles with no spread still rank by their score.
LEAST_WEIGHT = 2**-10

# Rows get their lengths from a histogram of the ranks. Its bins lie evenly in log2, from TOP down.
BINS, BINS_AN_OCTAVE, TOP = 128, 4, 8

# For a tolerance, groups of 64 queries are attended exactly. Each group takes its own run of the channels of v.
SAMPLE_GROUPS, SAMPLE_CHANNELS = 8, 16
SAMPLES = 64 * SAMPLE_GROUPS


class Spreads(NamedTuple):
    """How far a tile's tokens lie from its mean, as an RMS, in fp32."""

    each_query: Tensor  # [batch, heads, video tiles, 64]: in logits, and 0 for padding
    q: Tensor  # [batch, heads, video tiles], as are the next two: in logits
    k: Tensor  # in logits
    v: Tensor


class Ranks(NamedTuple):
    pairs: Tensor  # [batch, heads, query tiles, key tiles]: comparable within a row
    histogram: Tensor  # int32 [batch, heads, query tiles, BINS]: how many of a row's pairs are in this bin or a better


def longest_row(top_k: int, tiles: int) -> int:
    """Rows keep from 0.5 to 1.5 times `top_k`. Longer ones gain next to nothing, and would stall the GPU."""
    return min(top_k + (top_k + 1) // 2, tiles)

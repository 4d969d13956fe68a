"""What both backends share of grouping tokens by content (docs/design.md explains the method)."""

# Each token gets this many features from its key, and as many from its query.
DIRECTIONS = 16
# The directions come from the logits between this many queries and keys, by subspace iteration.
LOGIT_SAMPLES = 256
SUBSPACE_ROUNDS = 2

# A group's cut is chosen on this many of its tokens: along their principal axis, then improved by balanced 2-means.
CUT_SAMPLES = 128
SQUARINGS = 3  # of the covariance, which makes eight rounds of power iteration
TWO_MEANS_ROUNDS = 4

# Sample i lies frac(i / golden ratio) of the way into its stratum, so that no row width aliases with the samples.
JITTER, JITTER_RANGE = 40503, 2**16


def halving_levels(tiles: int) -> range:
    """At level l, group g of 2^l holds the tiles from g * tiles >> l on. The last level leaves single tiles."""
    return range((tiles - 1).bit_length())

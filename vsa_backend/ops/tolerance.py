"""The fewest tiles with which each head holds a tolerance. Nothing here waits for the GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops.backend import implementation
from vsa_backend.precision import working_dtype
from vsa_backend.problem import SparseProblem
from vsa_backend.ranking import SAMPLE_GROUPS, SAMPLES, Ranks, Spreads
from vsa_backend.tiles import TILE_TOKENS

RUNGS, LEAST_SHARE = 16, 1 / 64  # the error is found at this many shares of the tiles, from all down to this

# Where attention is sharp, most of the error falls on a few queries that lie far from their tile's mean. So a query's
# chance of being sampled is this power of that distance, but for a tenth of the samples, which are spread evenly.
POWER = 6
MARGIN = 1.7  # standard errors added to the estimate, since a sample misses those few more often than not

# Distances from a head's mean key, over their average. A head has outliers if a key lies beyond OUTLYING. All keys
# beyond FAR then count: with only the farthest kept, the sample would see less error, and miss that of the others.
OUTLYING, FAR = 3, 2


def rank_outliers_first(pairs: Tensor, problem: SparseProblem) -> Tensor:
    """Put the key tiles that hold an outlier at the top of every row. Returns how many they are, int32 [batch, heads].

    An outlier can take all the weight of one query, though the mean query of that tile gives it none. A few such
    queries then have most of the head's error, and neither the ranks nor a sample would find them.
    """
    assert problem.k_mean is not None
    offsets = problem.keys.video_of(problem.k) - problem.k_mean.mean(1, keepdim=True)
    distances = offsets.transpose(1, 2).norm(dim=3, dtype=working_dtype(offsets.dtype))
    farthest = F.max_pool1d(distances, TILE_TOKENS, ceil_mode=True) / distances.mean(2, keepdim=True)
    has_outlier = (farthest > FAR) & (farthest.amax(2, keepdim=True) > OUTLYING)
    # Just above any real rank, and not inf: the kernels look for a row's threshold in a fixed range below its best.
    pairs.masked_fill_(has_outlier[:, :, None], math.log2(pairs.shape[3]) + 1)
    return has_outlier.sum(2, dtype=torch.int32)


def lengths_within(
    tolerance: float,
    problem: SparseProblem,
    ranks: Ranks,
    spreads: Spreads,
    outlier_tiles: Tensor,
    backend: str,
) -> Tensor:
    """int32 [batch, heads, query tiles]: the rows' lengths, from the error of sampled queries on a ladder of shares.

    Every row keeps the `outlier_tiles` that `rank_outliers_first` counted, on top of its share.
    """
    stages, (batch, heads, _, tiles) = implementation(backend), ranks.pairs.shape

    def row_lengths(top_k: Tensor) -> Tensor:
        return (stages.row_lengths(ranks, top_k) + outlier_tiles[..., None, None]).clamp_(max=tiles)

    ladder = torch.logspace(0, math.log2(LEAST_SHARE), RUNGS, base=2, device=ranks.pairs.device)
    ladder = ladder.mul_(tiles).ceil_().int().expand(batch, heads, -1)
    places, chances = _sample(spreads.each_query, problem.queries.video_tokens)
    squares = stages.sample_errors(problem, ranks.pairs, row_lengths(ladder), places) / chances[:, :, None]
    sums = squares.sum(3)
    bounds = sums.add(squares.norm(dim=3), alpha=MARGIN)
    errors = (bounds[..., 1:] / sums[..., :1].clamp(min=1e-30)).sqrt_().nan_to_num_(math.inf)
    # A sample's error falls in jumps where the head's falls smoothly, so each rung is averaged with its neighbours.
    padded = torch.cat([torch.zeros_like(errors[..., :1]), errors, errors[..., -1:]], 2)
    errors = F.avg_pool1d(padded, 3, stride=1)

    # Going down the ladder, each step is taken as far as its error, as a straight line, stays within the tolerance.
    errors = F.pad(errors.cummax(2).values, (1, 0))
    taken = ((tolerance - errors[..., :-1]) / errors.diff()).nan_to_num_(0).clamp_(0, 1)
    top_k = (tiles + (taken * ladder.diff()).sum(2, keepdim=True)).ceil_().int()
    return row_lengths(top_k)[:, :, 0]


def _sample(distances: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """[batch, heads, SAMPLES]: places in the video's order, group by group, and their relative chances.

    The places lie at even steps of the summed chances. These are integers, so that every run sums them alike.
    """
    chances = (distances / distances.amax((2, 3), keepdim=True)).nan_to_num_(0).pow_(POWER).mul_(2**30).long()
    chances += chances.sum((2, 3), keepdim=True) // (9 * tokens) + 1
    within = chances.cumsum(3)  # two short scans are quicker than a long one
    totals = within[..., -1:]
    summed = (within + (totals.cumsum(2) - totals)).flatten(2)
    steps = torch.arange(1, 2 * SAMPLES, 2, device=distances.device).view(-1, SAMPLE_GROUPS).T.flatten()
    total = summed[..., tokens - 1, None]
    places = torch.searchsorted(summed, total * steps // (2 * SAMPLES), right=True)
    return places, chances.flatten(2).gather(2, places) * (tokens / total)

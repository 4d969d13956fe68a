"""The fewest tiles with which each head holds a tolerance. Nothing here waits for the GPU."""

import math

import torch
from torch import Tensor

from vsa_backend.ops.backend import implementation
from vsa_backend.problem import SparseProblem
from vsa_backend.ranking import LEAST_SHARE, RUNGS, Ranks


def top_k_within(tolerance: float, problem: SparseProblem, ranks: Ranks, backend: str) -> Tensor:
    """int32 [batch, heads, 1]: each head's mean row, from the error of sampled queries on a ladder of shares."""
    stages, (batch, heads, _, tiles) = implementation(backend), ranks.pairs.shape
    ladder = torch.logspace(0, math.log2(LEAST_SHARE), RUNGS, base=2, device=ranks.pairs.device)
    ladder = ladder.mul_(tiles).ceil_().int().expand(batch, heads, -1)
    squares = stages.sample_errors(problem, ranks.pairs, stages.row_lengths(ranks, ladder))
    errors = (squares[..., 1:] / squares[..., :1].clamp(min=1e-30)).sqrt_().nan_to_num_(math.inf)

    # Going down the ladder, each step is taken as far as its error, as a straight line, stays within the tolerance.
    errors = torch.nn.functional.pad(errors.cummax(2).values, (1, 0))
    taken = ((tolerance - errors[..., :-1]) / errors.diff()).nan_to_num_(0).clamp_(0, 1)
    return (tiles + (taken * ladder.diff()).sum(2, keepdim=True)).ceil_().int()

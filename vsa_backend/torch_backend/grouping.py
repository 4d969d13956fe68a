"""Grouping tokens by content: a few features for each token, then halving until the groups are tiles."""

import torch
from torch import Tensor

from vsa_backend.grouping import (
    CUT_SAMPLES,
    DIRECTIONS,
    JITTER,
    JITTER_RANGE,
    LOGIT_SAMPLES,
    SQUARINGS,
    SUBSPACE_ROUNDS,
    TWO_MEANS_ROUNDS,
    halving_levels,
)
from vsa_backend.precision import working_dtype
from vsa_backend.tiles import TILE_TOKENS, ceil_div


def group_tokens(q: Tensor, k: Tensor, side: str) -> Tensor:
    """int32 [batch, heads, tokens]: an order for the "queries", for the "keys", or one for "both"."""
    batch, tokens, heads, _ = (k if side == "keys" else q).shape
    order = q.new_empty((batch, heads, tokens), dtype=torch.int32)
    # A head at a time: batched products round differently for each batch size, and that would change the order.
    for sample in range(batch):
        for head in range(heads):
            own_q, own_k = (x[sample, :, head].to(working_dtype(x.dtype)).contiguous() for x in (q, k))
            order[sample, head] = _halve(_features(own_q, own_k, side))
    return order


def sample_places(length: Tensor | int, count: int, device: torch.device) -> Tensor:
    """One position in each of `count` equal strata."""
    stratum = torch.arange(count, device=device)
    offset = stratum * JITTER_RANGE + stratum * JITTER % JITTER_RANGE
    return offset * length // (count * JITTER_RANGE)


def _orthonormal(columns: Tensor) -> Tensor:
    """Modified Gram-Schmidt, in place. Past the matrix's rank a column is rounding noise, and becomes zero."""
    noise = 1e-5 * columns.norm(dim=0)
    for done, column in enumerate(columns.T, 1):
        length = column.norm()
        column *= torch.where(length > noise[done - 1], 1 / length, 0)
        columns[:, done:] -= column.outer(column @ columns[:, done:])
    return columns


def _features(q: Tensor, k: Tensor, side: str) -> Tensor:
    """[tokens, features]: each token's logits as a key and as a query, along the sampled logits' singular vectors."""
    sampled = sample_places(len(k), LOGIT_SAMPLES, q.device)
    k = k - k[sampled].mean(0)  # what all keys share changes no softmax
    queries, keys = q[sample_places(len(q), LOGIT_SAMPLES, q.device)], k[sampled]
    key_directions = q[sample_places(len(q), DIRECTIONS, q.device)].T
    for _ in range(SUBSPACE_ROUNDS):
        query_directions = keys.T @ _orthonormal(keys @ key_directions)
        key_directions = queries.T @ _orthonormal(queries @ query_directions)
    as_key, as_query = k @ key_directions, q @ query_directions
    return as_key if side == "keys" else as_query if side == "queries" else torch.cat([as_key, as_query], 1)


def _cut_directions(samples: Tensor, first_half: Tensor) -> Tensor:
    """For each group's samples, the normal of a plane that has `first_half` of them on its positive side."""
    samples = samples - samples.mean(1, keepdim=True)
    power = samples.mT @ samples
    for _ in range(SQUARINGS):
        power = power / (power.amax((1, 2), keepdim=True) + 1e-30)
        power = power @ power
    direction = power.take_along_dim(power.norm(dim=2, keepdim=True).argmax(1, keepdim=True), 1)
    for _ in range(TWO_MEANS_ROUNDS):
        rank = (direction @ samples.mT).argsort(descending=True, stable=True).argsort()
        # The samples sum to zero, so one half's sum points along the difference of the halves' means.
        direction = (rank < first_half[:, None, None]).to(samples.dtype) @ samples
    return direction[:, 0]


def _halve(features: Tensor) -> Tensor:
    """Cut all the groups of a level at once, by sorting on the group and then on the score."""
    tokens, device = len(features), features.device
    tiles, order = ceil_div(tokens, TILE_TOKENS), torch.arange(tokens, device=device)
    position = order
    for level in halving_levels(tiles):
        halves = 2 << level
        bounds = (torch.arange(halves + 1, device=device) * tiles // halves * TILE_TOKENS).clamp_(max=tokens)
        starts, sizes = bounds[:-1:2], bounds[::2].diff()
        sampled = starts[:, None] + sample_places(sizes[:, None], CUT_SAMPLES, device)
        directions = _cut_directions(features[order[sampled]], bounds.diff()[::2] * CUT_SAMPLES // sizes)
        half = torch.bucketize(position, bounds, right=True) - 1
        by_score = (features[order] * directions[half // 2]).sum(1).argsort(descending=True, stable=True)
        ranked = by_score[(half // 2)[by_score].argsort(stable=True)]
        order = order[half[ranked.argsort()].argsort(stable=True)]  # each half keeps its earlier order
    return order

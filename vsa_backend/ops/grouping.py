"""Grouping: an order of each head's tokens in which every run of 64 is alike."""

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, without_autocast, working_dtype
from vsa_backend.ops.checks import check_alike
from vsa_backend.tiles import (
    CUT_SAMPLES,
    DIRECTIONS,
    JITTER,
    JITTER_RANGE,
    LOGIT_SAMPLES,
    SQUARINGS,
    SUBSPACE_ROUNDS,
    TILE_TOKENS,
    TWO_MEANS_ROUNDS,
    Tiling,
    ceil_div,
    halving_levels,
)


def group_tokens(q: Tensor, k: Tensor, *, backend: str = "auto") -> Tensor:
    """The order that `grouped` mode cuts into tiles: each run of 64 holds tokens with like queries and like keys.

    A head's order depends on its own q and k alone, and is the same on every call. It has no gradient. The two
    backends round differently, so they give different orders of the same quality.

    Args:
        q, k: [batch, tokens, heads, head_dim], video tokens only.

    Returns:
        int32 [batch, heads, tokens]. Each row is a permutation, and tile j holds `row[64 * j : 64 * j + 64]`.

    Raises:
        ValueError: if q and k differ in shape, dtype or device.

    Example:
        >>> q, k = torch.randn(2, 1, 200, 2, 64)
        >>> group_tokens(q, k)[0, 0].sort().values.tolist() == list(range(200))
        True
    """
    check_alike(q=q, k=k)
    return _group(q.detach(), k.detach(), choose_backend(backend, q.device, q.dtype, q.shape[-1]))


def order_of(q: Tensor, k: Tensor, tiling: Tiling, backend: str) -> Tensor:
    """The order of all tokens: the video is grouped, and any text stays where it is."""
    order = _group(q.detach()[:, tiling.video], k.detach()[:, tiling.video], backend)
    if not tiling.text_tokens:
        return order
    text = torch.arange(tiling.text.start, tiling.text.stop, dtype=order.dtype, device=order.device)
    parts = order + tiling.video.start, text.expand(*order.shape[:2], -1)
    return torch.cat(parts[::-1] if tiling.text_first else parts, -1)


def _video_order(q: Tensor, k: Tensor, backend: str) -> Tensor:
    if backend == "triton":
        from vsa_backend.kernels.tiling import grouping as kernels

        return kernels.group_tokens(q, k)
    batch, tokens, heads, _ = q.shape
    order = q.new_empty((batch, heads, tokens), dtype=torch.int32)
    # A head at a time: batched products round differently for each batch size, and that would change the order.
    with without_autocast(q.device):
        for sample in range(batch):
            for head in range(heads):
                own = (x[sample, :, head].to(working_dtype(x.dtype)).contiguous() for x in (q, k))
                order[sample, head] = _halve(_features(*own))
    return order


_group = torch.library.custom_op("vsa::group_tokens", _video_order, mutates_args=())


@_group.register_fake
def _(q: Tensor, k: Tensor, backend: str) -> Tensor:
    batch, tokens, heads, _ = q.shape
    return q.new_empty((batch, heads, tokens), dtype=torch.int32)


def _sample(length: Tensor | int, count: int, device: torch.device) -> Tensor:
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


def _features(q: Tensor, k: Tensor) -> Tensor:
    """[tokens, features]: each token's logits as a key and as a query, along the sampled logits' singular vectors."""
    sampled = _sample(len(q), LOGIT_SAMPLES, q.device)
    k = k - k[sampled].mean(0)  # what all keys share changes no softmax
    queries, keys = q[sampled], k[sampled]
    key_directions = q[_sample(len(q), DIRECTIONS, q.device)].T
    for _ in range(SUBSPACE_ROUNDS):
        query_directions = keys.T @ _orthonormal(keys @ key_directions)
        key_directions = queries.T @ _orthonormal(queries @ query_directions)
    return torch.cat([k @ key_directions, q @ query_directions], 1)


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
        sampled = starts[:, None] + _sample(sizes[:, None], CUT_SAMPLES, device)
        directions = _cut_directions(features[order[sampled]], bounds.diff()[::2] * CUT_SAMPLES // sizes)
        half = torch.bucketize(position, bounds, right=True) - 1
        by_score = (features[order] * directions[half // 2]).sum(1).argsort(descending=True, stable=True)
        ranked = by_score[(half // 2)[by_score].argsort(stable=True)]
        order = order[half[ranked.argsort()].argsort(stable=True)]  # each half keeps its earlier order
    return order

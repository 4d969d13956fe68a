"""Grouping tokens by content: a few features for each token, then one launch for each level of halving."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend import grouping as sizes
from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    gather,
    head_start,
    run_of_tokens,
    sample_places,
    strided,
)
from vsa_backend.kernels.launch import LARGE, LARGE_GROUP, SMALL, launch
from vsa_backend.kernels.topk import find_threshold, pass_threshold
from vsa_backend.tiles import TILE_TOKENS, ceil_div

DIRECTIONS = tl.constexpr(sizes.DIRECTIONS)
LOGIT_SAMPLES = tl.constexpr(sizes.LOGIT_SAMPLES)
SUBSPACE_ROUNDS = tl.constexpr(sizes.SUBSPACE_ROUNDS)
CUT_SAMPLES = tl.constexpr(sizes.CUT_SAMPLES)
SQUARINGS = tl.constexpr(sizes.SQUARINGS)
TWO_MEANS_ROUNDS = tl.constexpr(sizes.TWO_MEANS_ROUNDS)
# Programs that keep a GPU busy. A level with fewer groups than this splits each group's scoring among several.
FULL_GPU = 128


@triton.jit
def _orthonormal(columns: tl.tensor) -> tl.tensor:
    """Modified Gram-Schmidt."""
    index = tl.arange(0, DIRECTIONS)[None, :]
    for done in range(DIRECTIONS):
        column = tl.sum(tl.where(index == done, columns, 0.0), 1, keep_dims=True)
        products = tl.sum(column * columns, 0, keep_dims=True)
        inverse = 1 / (tl.sum(tl.where(index == done, products, 0.0)) + 1e-30)
        later = tl.where(index > done, columns - column * (products * inverse), columns)
        columns = tl.where(index == done, column * tl.sqrt(inverse), later)
    return columns


@triton.jit
def _basis_at(bases: tl.tensor, head: tl.tensor, side: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Pointers to the directions [DIM, DIRECTIONS] and the mean [DIM] of a head's keys (0) or queries (1)."""
    first = bases + (head * 2 + side) * (DIRECTIONS + 1) * DIM + tl.arange(0, DIM)
    return first[:, None] + tl.arange(0, DIRECTIONS)[None, :] * DIM, first + DIRECTIONS * DIM


@triton.jit(do_not_specialize=["queries", "keys"])
def _find_bases(
    q: Strided, k: Strided, bases: tl.tensor, queries: tl.tensor, keys: tl.tensor, DIM: tl.constexpr
) -> None:
    """Subspace iteration on the sampled logits, which are never formed: each half round multiplies by k or by q."""
    place = Place(tl.program_id(1), tl.program_id(0))
    head = head_start(place, tl.num_programs(0), 1)
    directions = gather(q, place, sample_places(queries, DIRECTIONS), DIM).T
    for _ in range(SUBSPACE_ROUNDS):
        for side in tl.static_range(2):
            rows = gather(
                q if side else k, place, sample_places(queries if side else keys, LOGIT_SAMPLES), DIM
            )
            mean = tl.sum(rows.to(tl.float32), 0) / LOGIT_SAMPLES
            tl.store(_basis_at(bases, head, side, DIM)[1], mean)
            if side == 0:  # what all keys share changes no softmax
                rows = (rows - mean[None, :]).to(rows.dtype)
            singular_vectors = _orthonormal(tl.dot(rows, directions)).to(rows.dtype)
            directions = (tl.dot(rows.T, singular_vectors) * LOGIT_SAMPLES**-0.5).to(rows.dtype)
            tl.store(_basis_at(bases, head, 1 - side, DIM)[0], directions)


@triton.jit(do_not_specialize=["heads", "length"])
def _project(
    q: Strided,
    k: Strided,
    bases: tl.tensor,
    features: tl.tensor,
    order: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    FIRST_SIDE: tl.constexpr,
    SIDES: tl.constexpr,
) -> None:
    """The features of 64 tokens as keys (side 0) and as queries, in units of logits. Also starts their order."""
    # Heads run fastest, so that programs in flight read neighbouring memory.
    place = Place(tl.program_id(1), tl.program_id(0) % heads)
    tokens = run_of_tokens(tl.program_id(0) // heads * TILE, length)
    at = head_start(place, heads, length) + tokens
    tl.store(order + at, tokens, mask=tokens >= 0)
    for side in tl.static_range(FIRST_SIDE, FIRST_SIDE + SIDES):
        rows = gather(q if side else k, place, tokens, DIM)
        directions, mean = _basis_at(bases, head_start(place, heads, 1), side, DIM)
        centred = (rows - tl.load(mean)[None, :]).to(rows.dtype)
        projected = tl.dot(centred, tl.load(directions).to(rows.dtype)) * DIM**-0.5
        columns = (side - FIRST_SIDE) * DIRECTIONS + tl.arange(0, DIRECTIONS)
        tl.store(
            features + at[:, None] * (SIDES * DIRECTIONS) + columns, projected, mask=tokens[:, None] >= 0
        )


@triton.jit
def _read_features(features: tl.tensor, tokens: tl.tensor, FEATURES: tl.constexpr) -> tl.tensor:
    return tl.load(features + tokens[:, None] * FEATURES + tl.arange(0, FEATURES)).to(tl.float32)


@triton.jit
def _cut_direction(samples: tl.tensor, first_half: tl.tensor) -> tl.tensor:
    """[1, features]: the normal of a plane that has `first_half` of the samples on its positive side."""
    samples -= tl.sum(samples, 0, keep_dims=True) / CUT_SAMPLES
    power = tl.dot(samples.T, samples)
    for _ in tl.static_range(SQUARINGS):
        power *= 1 / (tl.max(power) + 1e-30)
        power = tl.dot(power, power)
    lengths = tl.sum(power * power, 1)
    longest = tl.argmax(tl.where(lengths > 0, lengths, 0.0), 0)  # the interpreter's argmax raises on NaN
    direction = tl.sum(
        tl.where(tl.arange(0, samples.shape[1])[:, None] == longest, power, 0.0), 0, keep_dims=True
    )
    for _ in range(TWO_MEANS_ROUNDS):
        scores = tl.sum(samples * direction, 1)
        # Counted in floats, which takes a GPU fewer instructions than in integers.
        rank = tl.sum(tl.where(scores[None, :] > scores[:, None], 1.0, 0.0), 1, keep_dims=True)
        # The samples sum to zero, so one half's sum points along the difference of the halves' means.
        direction = tl.sum(tl.where(rank < first_half, samples, 0.0), 0, keep_dims=True)
    return direction


@triton.jit
def _half_start(half: tl.tensor, length: tl.tensor) -> tl.tensor:
    tile = half.to(tl.int64) * tl.cdiv(length, TILE) // (2 * tl.num_programs(0))
    return tl.minimum(tile.to(tl.int32) * TILE, length)


@triton.jit
def _is_last(arrivals: tl.tensor, group: tl.tensor, shares: tl.tensor) -> tl.tensor:
    """Whether the group's other programs have got this far. What they stored can then be read.

    `arrivals` has a counter for each group. A level of n groups uses those from n to 2n, so no two levels share one.
    """
    groups = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2) // shares
    return tl.atomic_add(arrivals + groups + group, 1) == shares - 1


@triton.jit(do_not_specialize=["length", "shares"])
def _halve(
    features: tl.tensor,
    order: tl.tensor,
    scores: tl.tensor,
    earlier_order: tl.tensor,
    arrivals: tl.tensor,
    length: tl.tensor,
    shares: tl.tensor,
    FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Move the tokens of one group that score highest to its first half. `scores` and `earlier_order` are scratch.

    Each of `shares` programs finds the same direction and scores its share of the tokens. The last to finish goes on.
    """
    half = 2 * tl.program_id(0)
    start = _half_start(half, length)
    first_half, size = _half_start(half + 1, length) - start, _half_start(half + 2, length) - start
    if first_half == 0 or first_half == size:  # a single tile
        return
    place = Place(tl.program_id(2) // shares, tl.program_id(1))
    head = head_start(place, tl.num_programs(1), length)
    features += head * FEATURES
    order, scores, earlier_order = order + head + start, scores + head + start, earlier_order + head + start

    samples = _read_features(features, tl.load(order + sample_places(size, CUT_SAMPLES)), FEATURES)
    direction = _cut_direction(samples, (first_half.to(tl.int64) * CUT_SAMPLES // size).to(tl.int32))
    for first_row in tl.range(tl.program_id(2) % shares * ROWS, size, shares * ROWS, num_stages=STAGES):
        row = first_row + tl.arange(0, ROWS)
        token = tl.load(order + row, mask=row < size, other=0)
        tl.store(
            scores + row, tl.sum(_read_features(features, token, FEATURES) * direction, 1), mask=row < size
        )
        tl.store(earlier_order + row, token, mask=row < size)
    tl.debug_barrier()
    group = head_start(place, tl.num_programs(1), tl.num_programs(0)) + tl.program_id(0)
    if shares > 1:  # noqa: SIM102 (Triton would evaluate both sides of an `and`)
        if not _is_last(arrivals, group, shares):
            return

    threshold, ties = find_threshold(scores, size, first_half, BLOCK)
    moved = 0
    for first in range(0, size, BLOCK):
        at = first + tl.arange(0, BLOCK)
        high, ties = pass_threshold(scores, at, size, threshold, ties)
        high_so_far = moved + tl.cumsum(high.to(tl.int32))
        position = tl.where(high, high_so_far - 1, first_half + at - high_so_far)
        tl.store(order + position, tl.load(earlier_order + at, mask=at < size), mask=at < size)
        moved += tl.sum(high.to(tl.int32))


def group_tokens(q: Tensor, k: Tensor, side: str) -> Tensor:
    batch, length, heads, dim = (k if side == "keys" else q).shape
    tiles, inputs, sides = ceil_div(length, TILE_TOKENS), (strided(q), strided(k)), 2 if side == "both" else 1
    bases = q.new_empty((batch, heads, 2, DIRECTIONS.value + 1, dim), dtype=torch.float32)
    features = q.new_empty((batch, heads, length, sides * DIRECTIONS.value))
    order = q.new_empty((batch, heads, length), dtype=torch.int32)
    launch(_find_bases, (heads, batch), q.device, *inputs, bases, q.shape[1], k.shape[1], dim)
    launch(
        _project, (tiles * heads, batch), q.device, *inputs, bases, features, order, heads, length, dim,
        FIRST_SIDE=int(side == "queries"), SIDES=sides,
    )  # fmt: skip
    scratch = torch.empty_like(order, dtype=torch.float32), torch.empty_like(order), order.new_zeros(FULL_GPU)
    for level in sizes.halving_levels(tiles):
        is_large = length >> level > LARGE_GROUP
        shares = max(FULL_GPU // (batch * heads << level), 1) if is_large else 1
        launch(
            _halve, (1 << level, heads, batch * shares), q.device,
            features, order, *scratch, length, shares, features.shape[3], **LARGE if is_large else SMALL,
        )  # fmt: skip
    return order

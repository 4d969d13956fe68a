"""Exact top-k of rows of any length, by a search for the k-th score."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch

BLOCK = tl.constexpr(256)
SIGN_BIT = tl.constexpr(-(2**31))
# An interpolation stays this share of the range from both ends, or a long tail would slow it down.
MARGIN = tl.constexpr(0.2)
MOST_INTERPOLATIONS = tl.constexpr(20)


@triton.jit
def _key_of(score: tl.tensor) -> tl.tensor:
    """An int32 for each float, in the same order and with no gaps."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    return tl.where(key < 0, tl.abs(key) | SIGN_BIT, key).to(tl.float32, bitcast=True)


@triton.jit
def _read_scores(row: tl.tensor, at: tl.tensor, length: tl.tensor) -> tl.tensor:
    """NaN counts as -inf, and so does what lies past the row."""
    scores = tl.load(row + at, mask=at < length, other=-float("inf"))
    return tl.where(scores == scores, scores, -float("inf"))


@triton.jit
def _extremes(row: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    least, largest = tl.full([BLOCK], float("inf"), tl.float32), tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, length, BLOCK):
        scores = _read_scores(row, tl.minimum(start + tl.arange(0, BLOCK), length - 1), length)
        least, largest = tl.minimum(least, scores), tl.maximum(largest, scores)
    return tl.min(least), tl.max(largest)


@triton.jit
def _count_reaching(
    row: tl.tensor, length: tl.tensor, threshold: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        counts += (tl.load(row + at, mask=at < length, other=float("nan")) >= threshold).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def find_threshold(row: tl.tensor, length: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A score that at least k reach and at most k exceed, and how many of those equal to it may be among the k best.

    It narrows a range of keys, where at least k scores reach the low end and fewer the high one. Interpolating
    between those counts usually takes under ten passes. Where it fails, as with infinite scores, the range is halved.
    """
    least, largest = _extremes(row, length, BLOCK)
    low, high = _key_of(least), _key_of(largest) + 1
    passes = tl.full([], 0, tl.int32)
    reach_low, reach_high = (passes + length).to(tl.int32), passes
    while (reach_low != k) & (low + 1 < high):
        share = tl.clamp((reach_low - k).to(tl.float32) / (reach_low - reach_high), MARGIN, 1 - MARGIN)
        trial = _key_of(_score_of(low) * (1 - share) + _score_of(high) * share)
        is_useful = (low < trial) & (trial < high) & (passes < MOST_INTERPOLATIONS)
        trial = tl.where(is_useful, trial, ((low.to(tl.int64) + high) >> 1).to(tl.int32))
        reached = _count_reaching(row, length, _score_of(trial), BLOCK)
        if reached >= k:
            low, reach_low = trial, reached
        else:
            high, reach_high = trial, reached
        passes += 1
    return _score_of(low), k - reach_high


@triton.jit
def pass_threshold(
    row: tl.tensor, at: tl.tensor, length: tl.tensor, threshold: tl.tensor, ties: tl.tensor
) -> tl.tuple:
    """Which scores of the next block are among the k best, and how many ties are left. They go to the lower index."""
    score = _read_scores(row, at, length)
    tied = (at < length) & (score == threshold)
    kept = (score > threshold) | (tied & (tl.cumsum(tied.to(tl.int32)) <= ties))
    return kept, ties - tl.sum(tied.to(tl.int32))


@triton.jit
def write_top_k(
    row: tl.tensor, length: tl.tensor, k: tl.tensor, indices: tl.tensor, hide_in: tl.tensor = None
) -> None:
    """Write where the k best of `length` scores lie, in ascending order, and -inf in those places of `hide_in`."""
    threshold, ties = find_threshold(row, length, k, BLOCK)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        kept, ties = pass_threshold(row, at, length, threshold, ties)
        tl.store(indices + tl.cumsum(kept.to(tl.int32)) - 1, at, mask=kept)
        if hide_in is not None:
            tl.store(hide_in + at, -float("inf"), mask=kept)
        indices += tl.sum(kept.to(tl.int32))


@triton.jit(do_not_specialize=["length", "k"])
def _top_k(scores: tl.tensor, indices: tl.tensor, length: tl.tensor, k: tl.tensor) -> None:
    row = tl.program_id(0).to(tl.int64)
    write_top_k(scores + row * length, length, k, indices + row * k)


def top_k(scores: Tensor, k: int) -> Tensor:
    indices = scores.new_empty((*scores.shape[:-1], k), dtype=torch.int32)
    launch(_top_k, (indices.numel() // k,), scores.device, scores.contiguous(), indices, scores.shape[-1], k)
    return indices

"""Exact top-k of rows of any length, by bisection on the bits of the k-th score."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch

BLOCK = tl.constexpr(256)
LOWEST_KEY = tl.constexpr(-(2**31))
MINUS_INFINITY_KEY = tl.constexpr(-0x7F800000)


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    """The float that an int32 key stands for. Keys are ordered as their floats are."""
    key = tl.maximum(key, MINUS_INFINITY_KEY)
    return tl.where(key < 0, tl.abs(key) | LOWEST_KEY, key).to(tl.float32, bitcast=True)


@triton.jit
def _count_above(
    row: tl.tensor, length: tl.tensor, threshold: tl.tensor, OR_EQUAL: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        scores = tl.load(row + at, mask=at < length, other=float("nan"))
        counts += (scores >= threshold if OR_EQUAL else scores > threshold).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def find_threshold(row: tl.tensor, length: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """A score that at least k reach and at most k exceed, and how many of those equal to it are among the k best.

    It finds the sign first, then one bit at a time.
    """
    reached = _count_above(row, length, 0.0, True, BLOCK)
    key = tl.where(reached >= k, 0, LOWEST_KEY).to(tl.int32)
    bit = tl.full([], 1 << 30, tl.int32)
    while (bit > 0) & (reached != k):
        reached = _count_above(row, length, _score_of(key | bit), True, BLOCK)
        key = tl.where(reached >= k, key | bit, key)
        bit >>= 1
    threshold = _score_of(key)
    return threshold, k - _count_above(row, length, threshold, False, BLOCK)


@triton.jit
def pass_threshold(
    row: tl.tensor, at: tl.tensor, length: tl.tensor, threshold: tl.tensor, ties: tl.tensor
) -> tl.tuple:
    """Which scores of the next block are among the k best, and how many ties are left. They go to the lower index."""
    score = tl.load(row + at, mask=at < length, other=-float("inf"))
    tied = (at < length) & (tl.where(score == score, score, -float("inf")) == threshold)  # NaN counts as -inf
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

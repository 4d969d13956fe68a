"""The indexer's scores, their top-k and the softmax over the kept ones, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.topk import BLOCK, write_top_k
from vsa_backend.tiles import ceil_div

QUERIES, KEYS = tl.constexpr(16), tl.constexpr(32)  # of one matrix product

# Each program reuses a buffer of QUERIES rows of scores, so this bounds the scores that exist at once.
MOST_PROGRAMS = 256


@triton.jit
def _score(
    inputs: tl.tuple,
    rows: tl.tensor,
    valid: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scores: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Write the scores of some queries against the keys from `start` to `end`."""
    q, k, weights = inputs
    channel = tl.arange(0, PADDED_DIM)[None, :]
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        keys = tl.load(
            k + key[:, None] * DIM + channel, mask=(key[:, None] < end) & (channel < DIM), other=0.0
        )
        total = tl.zeros([QUERIES, KEYS], tl.float32)
        for head in range(heads):
            at = rows[:, None] * heads + head
            queries = tl.load(q + at * DIM + channel, mask=valid[:, None] & (channel < DIM), other=0.0)
            products = tl.dot(queries, keys.T, input_precision="tf32x3")
            total += tl.load(weights + at, mask=valid[:, None], other=0.0) * tl.maximum(products, 0.0)
        tl.store(scores + key[None, :], total * DIM**-0.5, mask=key[None, :] < end)


@triton.jit
def _softmax_of_kept(
    scores: tl.tensor, count: tl.tensor, start: tl.tensor, indices: tl.tensor, probabilities: tl.tensor
) -> None:
    """Also makes the indices count from the first key, not from the row's `start`."""
    row_max, row_sum = -1e30, 0.0
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        kept = tl.load(scores + tl.load(indices + at, mask=at < count), mask=at < count, other=-float("inf"))
        new_max = tl.maximum(row_max, tl.max(kept))
        row_max, row_sum = new_max, row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(kept - new_max))
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        index = tl.load(indices + at, mask=at < count)
        kept = tl.load(scores + index, mask=at < count)
        tl.store(probabilities + at, tl.exp(kept - row_max) / row_sum, mask=at < count)
        tl.store(indices + at, start + index, mask=at < count)


@triton.jit(do_not_specialize=["batch", "queries", "keys", "heads", "kept"])
def _index(
    q: tl.tensor,
    k: tl.tensor,
    weights: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    buffer: tl.tensor,
    indices: tl.tensor,
    probabilities: tl.tensor,
    batch: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    kept: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    buffer += tl.program_id(0).to(tl.int64) * QUERIES * keys
    slot, blocks = tl.arange(0, QUERIES), tl.cdiv(queries, QUERIES)
    for block in range(tl.program_id(0), batch * blocks, tl.num_programs(0)):
        sample, first = (block // blocks).to(tl.int64), block % blocks * QUERIES
        count = tl.minimum(QUERIES, queries - first)
        # Ranges never move backwards, so these two span the block's.
        start, end = tl.load(starts + first), tl.load(ends + first + count - 1)
        inputs, rows = (q, k + sample * keys * DIM, weights), sample * queries + first + slot
        _score(inputs, rows, slot < count, start, end, buffer + slot[:, None] * keys, heads, DIM, PADDED_DIM)
        tl.debug_barrier()
        for query in range(count):
            start, end = tl.load(starts + first + query), tl.load(ends + first + query)
            scores, output = buffer + query * keys + start, (sample * queries + first + query) * kept
            write_top_k(scores, end - start, tl.minimum(kept, end - start), indices + output)
            tl.debug_barrier()
            _softmax_of_kept(
                scores, tl.minimum(kept, end - start), start, indices + output, probabilities + output
            )
        tl.debug_barrier()


def indexer_topk(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, kept: int
) -> tuple[Tensor, Tensor]:
    batch, queries, heads, dim = q.shape
    programs = min(batch * ceil_div(queries, QUERIES.value), MOST_PROGRAMS)
    buffer = q.new_empty((programs, QUERIES.value, k.shape[1]), dtype=torch.float32)
    indices = starts.new_full((batch, queries, kept), -1)
    probabilities = buffer.new_zeros(batch, queries, kept)
    launch(
        _index, (programs,), q.device,
        q.contiguous(), k.contiguous(), weights.contiguous(), starts, ends, buffer, indices, probabilities,
        batch, queries, k.shape[1], heads, kept, dim, max(triton.next_power_of_2(dim), 16),
    )  # fmt: skip
    return indices, probabilities

"""The softmax of one program's queries over all their keys, a step at a time.

Subtracting each query's highest logit, and rescaling the sums whenever it rises, is a third of a step's
instructions. It only keeps the weights in range, and bf16 has the range of fp32. So a program with moderate
logits takes their powers directly, and one with extreme logits runs the online softmax. The two differ in
rounding alone.
"""

import torch
import triton
import triton.language as tl

from vsa_backend.kernels.products import LOG2_E, in_registers, logits
from vsa_backend.kernels.queries import Bundle
from vsa_backend.kernels.sweep import Keys, sweep_pooled, sweep_tokens
from vsa_backend.kernels.table import through_order
from vsa_backend.kernels.tensors import TILE, Strided, gather

# Direct sums are trusted from 2^-reach to 2^reach, which leaves room to multiply by v. fp16 has too little.
REACH = {torch.bfloat16: 96, torch.float16: 0}
SAMPLES = tl.constexpr(8)
ONES = tl.constexpr(16)  # columns of ones that sum the weights: the fewest that a product takes


@triton.jit
def _direct_step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Weights are summed as rounded, so that a key which takes all the weight gives exactly its value."""
    totals, values = state
    products, scale, shift = logits(q, k, bias)
    weights = tl.exp2(products * scale + shift).to(v.dtype)
    return tl.dot(weights, tl.full([TILE, ONES], 1, v.dtype), totals), tl.dot(weights, v, values)


@triton.jit
def online_start(DIM: tl.constexpr) -> tl.tuple:
    """A finite first peak keeps a step with no visible key from computing inf - inf."""
    peak = tl.full([TILE, 1], -1e30, tl.float32)
    return peak, tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, DIM], tl.float32)


@triton.jit
def online_step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    peak, total, values = state
    products, scale, shift = logits(q, k, bias)
    new_peak = tl.maximum(peak, tl.max(products, 1, keep_dims=True) * scale + shift)
    weights = tl.exp2(products * scale - (new_peak - shift))
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1, keep_dims=True)
    return new_peak, total, tl.dot(weights.to(v.dtype), v, values * decay)


@triton.jit
def softmax_sums(
    q: Strided,
    order: tl.tensor,
    keys: Keys,
    bundle: Bundle,
    DIM: tl.constexpr,
    ORDER: tl.constexpr,
    REACH: tl.constexpr,
) -> tl.tuple:
    """For each query: what was subtracted from its logits, the sum of its weights, and that of its weighted values.

    Last comes the base-2 log of the denominator without the pooled keys.
    """
    # A few of the head's queries, each with its own key, foretell most extreme logits. So few programs run both ways.
    sampled = tl.arange(0, SAMPLES) * (keys.length // SAMPLES)
    sample_q = gather(q, bundle.place, through_order(order, bundle.place, sampled, keys.length), DIM)
    sample_k = gather(keys.pair.first, bundle.place, sampled, DIM)
    tokens = through_order(order, bundle.place, bundle.tokens, keys.length)
    own = in_registers(gather(q, bundle.place, tokens, DIM))
    sample = tl.sum(sample_q.to(tl.float32) * sample_k, 1) * (LOG2_E * DIM**-0.5)

    peak, total = tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, 1], tl.float32)
    values, kept_lse = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, 1], tl.float32)
    if REACH > 0 and tl.max(tl.abs(sample)) < REACH / 3:
        state = tl.zeros([TILE, ONES], tl.float32), values
        state = sweep_tokens(_direct_step, state, own, keys, bundle, DIM, ORDER)
        kept_lse = tl.log2(tl.max(state[0], 1, keep_dims=True))
        totals, values = sweep_pooled(_direct_step, state, own, keys, bundle, DIM)
        total = tl.max(totals, 1, keep_dims=True)
    if REACH == 0 or tl.min(((total > 2.0**-REACH) & (total < 2.0**REACH)).to(tl.int32)) == 0:
        online = sweep_tokens(online_step, online_start(DIM), own, keys, bundle, DIM, ORDER)
        kept_lse = online[0] + tl.log2(online[1])
        peak, total, values = sweep_pooled(online_step, online, own, keys, bundle, DIM)
    return peak, total, values, kept_lse

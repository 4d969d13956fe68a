"""The forward's sums over a bundle's keys: a direct, an online and an INT8 softmax.

Subtracting each row's maximum, and rescaling the sums whenever it rises, is a third of a step's instructions. It only
keeps the weights in range, and bf16 has the range of fp32. So a program with moderate logits runs a *direct* softmax,
with no maximum, and one with extreme logits runs the online softmax. The two differ in rounding alone.
"""

import torch
import triton
import triton.language as tl

from vsa_backend import precision
from vsa_backend.kernels.addressing import TILE, Strided, gather, through_order
from vsa_backend.kernels.attention.loop import (
    LOG2_E,
    Bundle,
    Keys,
    in_registers,
    logits,
    sweep_pooled,
    sweep_tokens,
)
from vsa_backend.kernels.tiling.quantise import Quantised, as_int8, head_channels, operand_order, rotated

# Direct sums are trusted from 2^-limit to 2^limit, which leaves room to multiply by v. fp16 has too little range.
DIRECT_LIMIT = {torch.bfloat16: 96, torch.float16: 0}
SAMPLES = tl.constexpr(8)
HEADROOM = tl.constexpr(precision.HEADROOM)
ONES = tl.constexpr(16)  # columns of ones that sum the weights: the fewest that a product takes


@triton.jit
def _direct_step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Weights are summed as rounded, so that a key which takes all the weight gives exactly its value."""
    row_sums, acc = state
    products, scale, shift = logits(q, k, bias)
    weights = tl.exp2(products * scale + shift).to(v.dtype)
    return tl.dot(weights, tl.full([TILE, ONES], 1, v.dtype), row_sums), tl.dot(weights, v, acc)


@triton.jit
def online_start(DIM: tl.constexpr) -> tl.tuple:
    """A finite first row max keeps a step with no visible key from computing inf - inf."""
    row_max = tl.full([TILE, 1], -1e30, tl.float32)
    return row_max, tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, DIM], tl.float32)


@triton.jit
def _online_weights(
    state: tl.tuple, products: tl.tensor, scale: tl.tensor, shift: tl.tensor, HEADROOM: tl.constexpr
) -> tl.tuple:
    """The new row max and row sum, the weights, and the decay of earlier sums. The largest weight is 2^HEADROOM."""
    row_max, row_sum, _ = state
    new_max = tl.maximum(
        row_max, tl.max(products, 1, keep_dims=True).to(tl.float32) * scale + (shift - HEADROOM)
    )
    weights = tl.exp2(products.to(tl.float32) * scale - (new_max - shift))
    decay = tl.exp2(row_max - new_max)
    return new_max, row_sum * decay + tl.sum(weights, 1, keep_dims=True), weights, decay


@triton.jit
def online_step(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    products, scale, shift = logits(q, k, bias)
    row_max, row_sum, weights, decay = _online_weights(state, products, scale, shift, 0)
    return row_max, row_sum, tl.dot(weights.to(v.dtype), v, state[2] * decay)


@triton.jit
def _int8_weights(state: tl.tuple, queries: tl.tuple, keys: tl.tuple, bias: tl.tensor) -> tl.tuple:
    """`queries` and `keys` are integers and their scales. Quarters of several tiles have a row of scales."""
    products = tl.dot(queries[0], keys[0].T)
    scale, shift = queries[1] * keys[1], bias * (LOG2_E * keys[0].shape[1] ** -0.5)
    if bias.shape[1] > 1:
        products, scale, shift = products * scale + shift, 1.0, 0.0
    return _online_weights(state, products, scale, shift, HEADROOM)


@triton.jit
def _truncating_step(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Sums the steps in the tensor cores, which takes fewer registers. For FP8 they keep about 14 bits."""
    row_max, row_sum, weights, decay = _int8_weights(state, queries, keys, bias)
    return row_max, row_sum, tl.dot(operand_order(weights, v.dtype), v, state[2] * decay)


@triton.jit
def _int8_step(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Sums the steps in fp32. The compiler would move a plain + into the tensor cores."""
    row_max, row_sum, weights, decay = _int8_weights(state, queries, keys, bias)
    return row_max, row_sum, tl.fma(state[2], decay, tl.dot(operand_order(weights, v.dtype), v))


@triton.jit
def int8_sums(
    q: Strided,
    order: tl.tensor,
    keys: Keys,
    copy: Quantised,
    bundle: Bundle,
    DIM: tl.constexpr,
    TRUNCATES: tl.constexpr,
) -> tl.tuple:
    """As `softmax_sums`. Keys are centred, so the row max and the log of the denominator are shifted by q.k_centre."""
    STEP: tl.constexpr = _truncating_step if TRUNCATES else _int8_step
    place = bundle.place
    rotated_q = rotated(
        gather(q, place, through_order(order, place, bundle.tokens, bundle.extent.tokens), DIM), copy
    )
    integers, scale = as_int8(rotated_q, tl.max(tl.abs(rotated_q), 1, keep_dims=True))
    queries = integers, scale * (LOG2_E * DIM**-1.5)  # the two rotations multiply a product by DIM
    state = sweep_tokens(STEP, online_start(DIM), queries, keys, bundle, DIM, 0)
    kept_lse = state[0] + tl.log2(state[1])
    row_max, row_sum, acc = sweep_pooled(STEP, state, queries, keys, bundle, DIM)
    acc = acc * head_channels(copy.v_scale, place, DIM) + row_sum * head_channels(copy.v_centre, place, DIM)
    return row_max, row_sum, acc, kept_lse


@triton.jit
def softmax_sums(
    q: Strided,
    order: tl.tensor,
    keys: Keys,
    bundle: Bundle,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    DIRECT_LIMIT: tl.constexpr,
) -> tl.tuple:
    """For each query: the row max (0 in the direct softmax), the row sum and the accumulator.

    Last comes the base-2 log of the denominator without the pooled keys.
    """
    # A few of the head's queries, each with its own key, predict most extreme logits, so few programs run both forms.
    sampled, length = tl.arange(0, SAMPLES), bundle.extent.tokens
    sample_q = gather(
        q, bundle.place, through_order(order, bundle.place, sampled * (length // SAMPLES), length), DIM
    )
    sample_k = gather(keys.pair.first, bundle.place, sampled * (keys.extent.tokens // SAMPLES), DIM)
    tokens = through_order(order, bundle.place, bundle.tokens, bundle.extent.tokens)
    own = in_registers(gather(q, bundle.place, tokens, DIM))
    sample = tl.sum(sample_q.to(tl.float32) * sample_k, 1) * (LOG2_E * DIM**-0.5)

    row_max, row_sum = tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, 1], tl.float32)
    acc, kept_lse = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, 1], tl.float32)
    if DIRECT_LIMIT > 0 and tl.max(tl.abs(sample)) < DIRECT_LIMIT / 3:
        state = tl.zeros([TILE, ONES], tl.float32), acc
        state = sweep_tokens(_direct_step, state, own, keys, bundle, DIM, CAUSAL)
        kept_lse = tl.log2(tl.max(state[0], 1, keep_dims=True))
        row_sums, acc = sweep_pooled(_direct_step, state, own, keys, bundle, DIM)
        row_sum = tl.max(row_sums, 1, keep_dims=True)
    if (
        DIRECT_LIMIT == 0
        or tl.min(((row_sum > 2.0**-DIRECT_LIMIT) & (row_sum < 2.0**DIRECT_LIMIT)).to(tl.int32)) == 0
    ):
        online = sweep_tokens(online_step, online_start(DIM), own, keys, bundle, DIM, CAUSAL)
        kept_lse = online[0] + tl.log2(online[1])
        row_max, row_sum, acc = sweep_pooled(online_step, online, own, keys, bundle, DIM)
    return row_max, row_sum, acc, kept_lse

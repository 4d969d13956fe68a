"""The forward's sums over a bundle's keys: a direct and an online softmax, each in 16 bits and in INT8.

Subtracting each row's maximum, and rescaling the sums whenever it rises, is a third of a step's instructions. It only
keeps the weights in range, and bf16 has the range of fp32. So a program with moderate logits runs a *direct* softmax,
with no maximum, and one with extreme logits runs the online softmax. The two differ in rounding alone.

In INT8 the direct softmax has E5M2 weights. They span 30 octaves, which is enough given one offset for each query.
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
    read_tile,
    sweep_pooled,
    sweep_tokens,
)
from vsa_backend.kernels.attention.schedule import MEMBER_BITS, read_span
from vsa_backend.kernels.tiling.quantise import (
    FP8_MAX,
    ROUNDER,
    V_CENTRE,
    V_RANGE,
    Quantised,
    as_int8,
    head_channels,
    operand_order,
    rotated,
)

# Direct sums are trusted from 2^-limit to 2^limit, which leaves room to multiply by v. fp16 has too little range.
DIRECT_LIMIT = {torch.bfloat16: 96, torch.float16: 0}
SAMPLES = tl.constexpr(8)
HEADROOM = tl.constexpr(precision.HEADROOM)
ONES = tl.constexpr(16)  # columns of ones that sum the weights: the fewest that a product takes
CODES_AN_OCTAVE, CODE_OF_ONE, CODE_OF_INFINITY = map(
    tl.constexpr, (precision.CODES_AN_OCTAVE, precision.CODE_OF_ONE, precision.CODE_OF_INFINITY)
)
DIRECT_HEADROOM, WIDEST_SPAN = tl.constexpr(precision.DIRECT_HEADROOM), tl.constexpr(precision.WIDEST_SPAN)
SAMPLED_TILES = tl.constexpr(2)  # of the kept ones, for the offset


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
def _raised_max(
    row_max: tl.tensor, products: tl.tensor, scale: tl.tensor, shift: tl.tensor, HEADROOM: tl.constexpr
) -> tl.tensor:
    return tl.maximum(
        row_max, tl.max(products, 1, keep_dims=True).to(tl.float32) * scale + (shift - HEADROOM)
    )


@triton.jit
def _weights_under(row_max: tl.tensor, products: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.exp2(products.to(tl.float32) * scale - (row_max - shift))


@triton.jit
def _online_weights(
    state: tl.tuple, products: tl.tensor, scale: tl.tensor, shift: tl.tensor, HEADROOM: tl.constexpr
) -> tl.tuple:
    """The new row max and row sum, the weights, and the decay of earlier sums. The largest weight is 2^HEADROOM."""
    row_max, row_sum, _ = state
    new_max = _raised_max(row_max, products, scale, shift, HEADROOM)
    weights = _weights_under(new_max, products, scale, shift)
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
def _int8_logits(queries: tl.tuple, keys: tl.tuple, bias: tl.tensor) -> tl.tuple:
    """As `logits`, of integers and their scales. Quarters of several tiles have a row of scales."""
    return tl.dot(queries[0], keys[0].T), queries[1] * keys[1], bias * (LOG2_E * keys[0].shape[1] ** -0.5)


@triton.jit
def _int8_weights(state: tl.tuple, queries: tl.tuple, keys: tl.tuple, bias: tl.tensor) -> tl.tuple:
    products, scale, shift = _int8_logits(queries, keys, bias)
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
def _double_int8_step(state: tl.tuple, queries: tl.tuple, rows: tl.tuple, biases: tl.tuple) -> tl.tuple:
    """`_int8_step` for two whole tiles, which rescales the sums only once."""
    row_max, row_sum, acc = state
    keys_a, v_a = rows[0]
    keys_b, v_b = rows[1]
    a, b = _int8_logits(queries, keys_a, biases[0]), _int8_logits(queries, keys_b, biases[1])
    new_max = _raised_max(_raised_max(row_max, *a, HEADROOM), *b, HEADROOM)
    weights_a, weights_b = _weights_under(new_max, *a), _weights_under(new_max, *b)
    decay = tl.exp2(row_max - new_max)
    row_sum = row_sum * decay + tl.sum(weights_a + weights_b, 1, keep_dims=True)
    operand_a, operand_b = operand_order(weights_a, v_a.dtype), operand_order(weights_b, v_b.dtype)
    return new_max, row_sum, tl.fma(acc, decay, tl.dot(operand_b, v_b, tl.dot(operand_a, v_a)))


@triton.jit
def _e5m2_weights(products: tl.tensor, scale: tl.tensor, shift: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """About 2^(logit - offset), as an operand. A float's code is nearly its logarithm, so no exp2 is needed.

    A GPU clamps a multiply-add to [0, 1] for free, and takes NaN to 0. So this finds how far each code lies below
    that of infinity, as a share of all codes: a weight that is too large or NaN is then infinite, and shows in the sum.
    """
    OCTAVE: tl.constexpr = CODES_AN_OCTAVE / CODE_OF_INFINITY
    at_zero = offset * OCTAVE + (1 - CODE_OF_ONE / CODE_OF_INFINITY)
    below = products.to(tl.float32) * (scale * -OCTAVE) + (shift * -OCTAVE + at_zero)
    codes = tl.minimum(tl.maximum(below, 0.0), 1.0) * -CODE_OF_INFINITY + (CODE_OF_INFINITY + ROUNDER)
    return operand_order(codes.to(tl.int32, bitcast=True), tl.int8).to(tl.float8e5, bitcast=True)


@triton.jit
def _direct_int8_step(
    state: tl.tuple, own: tl.tuple, keys: tl.tuple, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """The tensor cores would truncate the row sums, so each step's are added in fp32, a step late to avoid a wait."""
    earlier_sums, last_sums, acc = state
    queries, offset, ones = own
    products, scale, shift = _int8_logits(queries, keys, bias)
    weights = _e5m2_weights(products, scale, shift, offset)
    return earlier_sums + last_sums, tl.dot(weights, ones), tl.dot(weights, v, acc)


@triton.jit
def _logit_range(
    queries: tl.tuple, keys: Keys, bundle: Bundle, tile: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """Each query's least and largest logit on one tile of keys."""
    products, scale, _ = _int8_logits(queries, read_tile(keys.pair, bundle.place, tile, None, DIM)[0], 0.0)
    return tl.min(products, 1, keep_dims=True) * scale, tl.max(products, 1, keep_dims=True) * scale


@triton.jit
def _own_range(queries: tl.tuple, keys: Keys, bundle: Bundle, DIM: tl.constexpr) -> tl.tuple:
    """`_logit_range` on the key tiles that have the bundle's own numbers. A query's best keys are often there."""
    least, largest = tl.full([TILE, 1], 1e30, tl.float32), tl.full([TILE, 1], -1e30, tl.float32)
    # Keep this loop and `_find_offset`'s pipelined: with one stage, ptxas 12.8 loses the keys' address at head_dim 64.
    for tile in range(bundle.tile, bundle.tile + bundle.size):
        low, high = _logit_range(queries, keys, bundle, tl.minimum(tile, keys.extent.tiles - 1), DIM)
        least, largest = tl.minimum(least, low), tl.maximum(largest, high)
    return least, largest


@triton.jit
def _find_offset(
    queries: tl.tuple, largest: tl.tensor, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tensor:
    """From each query's `largest` logit so far, and those on a few of the kept tiles."""
    entries, wholes = read_span(keys.plan, bundle.row, 0)
    for sample in range(tl.minimum(wholes, SAMPLED_TILES)):
        tile = tl.load(entries + sample * wholes // SAMPLED_TILES) >> MEMBER_BITS
        largest = tl.maximum(largest, _logit_range(queries, keys, bundle, tile, DIM)[1])
    return largest - DIRECT_HEADROOM


@triton.jit
def _one_column(sums: tl.tensor) -> tl.tensor:
    """Of equal columns. Each thread reads only one of its four, so the compiler drops the other three from the loop."""
    halves = sums.reshape(TILE, 2, 4, 2).permute(0, 2, 1, 3)
    return tl.max(tl.split(tl.split(halves)[0])[0], 1, keep_dims=True)


@triton.jit
def _direct_int8_sums(
    queries: tl.tuple, offset: tl.tensor, keys: Keys, bundle: Bundle, DIM: tl.constexpr
) -> tl.tuple:
    # Triton must not see that these ones are constant, or it would write them to shared memory in every step.
    always = tl.arange(0, TILE)[None, :] < bundle.size * TILE
    ones = tl.where(always, tl.full([ONES, TILE], 1, tl.float32), 0.0)
    own = queries, offset, ones.to(tl.float8e4nv).T
    no_sums = tl.zeros([TILE, ONES], tl.float32)
    state = no_sums, no_sums, tl.zeros([TILE, DIM], tl.float32)
    state = sweep_tokens(_direct_int8_step, state, own, keys, bundle, DIM, 0)
    kept_lse = offset + tl.log2(_one_column(state[0] + state[1]))
    state = sweep_pooled(_direct_int8_step, state, own, keys, bundle, DIM)
    return offset, _one_column(state[0] + state[1]), state[2], kept_lse


@triton.jit
def _online_sums(
    STEP: tl.constexpr,
    own: tl.tuple,
    keys: Keys,
    bundle: Bundle,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    DOUBLE_STEP: tl.constexpr = None,
) -> tl.tuple:
    state = sweep_tokens(STEP, online_start(DIM), own, keys, bundle, DIM, CAUSAL, DOUBLE_STEP)
    kept_lse = state[0] + tl.log2(state[1])
    row_max, row_sum, acc = sweep_pooled(STEP, state, own, keys, bundle, DIM)
    return row_max, row_sum, acc, kept_lse


@triton.jit
def _no_sums(DIM: tl.constexpr) -> tl.tuple:
    column = tl.zeros([TILE, 1], tl.float32)
    return column, column, tl.zeros([TILE, DIM], tl.float32), column


@triton.jit
def _any_outside(row_sum: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    """NaN is outside too."""
    return tl.min(((row_sum > least) & (row_sum < most)).to(tl.int32)) == 0


@triton.jit
def int8_sums(
    q: Strided,
    order: tl.tensor,
    keys: Keys,
    copy: Quantised,
    bundle: Bundle,
    DIM: tl.constexpr,
    TRUNCATES: tl.constexpr,
    TRIES_DIRECT: tl.constexpr,
    DOUBLES: tl.constexpr,
) -> tl.tuple:
    """As `softmax_sums`. Keys are centred, so the row max and the log of the denominator are shifted by q.k_centre."""
    place = bundle.place
    rotated_q = rotated(
        gather(q, place, through_order(order, place, bundle.tokens, bundle.extent.tokens), DIM), copy
    )
    integers, scale = as_int8(rotated_q, tl.max(tl.abs(rotated_q), 1, keep_dims=True))
    queries = integers, scale * (LOG2_E * DIM**-1.5)  # the two rotations multiply a product by DIM
    STEP: tl.constexpr = _truncating_step if TRUNCATES else _int8_step
    DOUBLE_STEP: tl.constexpr = _double_int8_step if DOUBLES else None
    row_max, row_sum, acc, kept_lse = _no_sums(DIM)
    if TRIES_DIRECT:
        least, largest = _own_range(queries, keys, bundle, DIM)
        if tl.sum(largest - least) < WIDEST_SPAN * TILE:
            offset = _find_offset(queries, largest, keys, bundle, DIM)
            row_max, row_sum, acc, kept_lse = _direct_int8_sums(queries, offset, keys, bundle, DIM)
    # The sum is 0 if the logits' span was too wide, and small if a dropped key made the offset too high.
    if not TRIES_DIRECT or _any_outside(row_sum, 1.0, float("inf")):
        row_max, row_sum, acc, kept_lse = _online_sums(STEP, queries, keys, bundle, DIM, 0, DOUBLE_STEP)
    v_scale = head_channels(copy, V_RANGE, DIM) * (1 / FP8_MAX)
    acc = acc * v_scale + row_sum * head_channels(copy, V_CENTRE, DIM)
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

    row_max, row_sum, acc, kept_lse = _no_sums(DIM)
    if DIRECT_LIMIT > 0 and tl.max(tl.abs(sample)) < DIRECT_LIMIT / 3:
        state = tl.zeros([TILE, ONES], tl.float32), acc
        state = sweep_tokens(_direct_step, state, own, keys, bundle, DIM, CAUSAL)
        kept_lse = tl.log2(tl.max(state[0], 1, keep_dims=True))
        row_sums, acc = sweep_pooled(_direct_step, state, own, keys, bundle, DIM)
        row_sum = tl.max(row_sums, 1, keep_dims=True)
    if DIRECT_LIMIT == 0 or _any_outside(row_sum, 2.0**-DIRECT_LIMIT, 2.0**DIRECT_LIMIT):
        row_max, row_sum, acc, kept_lse = _online_sums(online_step, own, keys, bundle, DIM, CAUSAL)
    return row_max, row_sum, acc, kept_lse

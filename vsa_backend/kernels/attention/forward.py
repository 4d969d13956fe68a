"""Block-sparse flash attention, forward.

Subtracting each row's maximum, and rescaling the sums whenever it rises, is a third of a step's instructions. It only
keeps the weights in range, and bf16 has the range of fp32. So a program with moderate logits runs a *direct* softmax,
with no maximum, and one with extreme logits runs the online softmax. The two differ in rounding alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend import precision
from vsa_backend.kernels.addressing import (
    TILE,
    Strided,
    descriptor,
    gather,
    head_start,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.attention.corrections import read_slope
from vsa_backend.kernels.attention.loop import (
    LOG2_E,
    Bundle,
    Keys,
    Pair,
    find_bundle,
    in_registers,
    logits,
    sweep_pooled,
    sweep_tokens,
    tokens_again,
)
from vsa_backend.kernels.attention.pooled import Pooled, pooled_keys
from vsa_backend.kernels.attention.schedule import DenseSchedule, FullSchedule, Plan, Schedule, SparseSchedule
from vsa_backend.kernels.launch import eight_bit_options, launch
from vsa_backend.kernels.tiling.quantise import (
    Quantised,
    as_int8,
    head_channels,
    operand_order,
    quantise,
    rotated,
    tile_descriptor,
)
from vsa_backend.kernels.tiling.table import TileTable
from vsa_backend.problem import Corrections, SparseProblem
from vsa_backend.tiles import Tiling

# Direct sums are trusted from 2^-reach to 2^reach, which leaves room to multiply by v. fp16 has too little.
REACH = {torch.bfloat16: 96, torch.float16: 0}
SAMPLES = tl.constexpr(8)
HEADROOM = tl.constexpr(precision.HEADROOM)
# Hopper's fp8 products truncate their running sum to about 14 bits, which costs 3% over 500 steps.
LONG_ROW = 256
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
def _eight_bit_weights(state: tl.tuple, queries: tl.tuple, keys: tl.tuple, bias: tl.tensor) -> tl.tuple:
    """`queries` and `keys` are integers and their scales. Quarters of several tiles have a row of scales."""
    products, scale, shift = (
        tl.dot(queries[0], keys[0].T),
        queries[1] * keys[1],
        bias * (LOG2_E * keys[0].shape[1] ** -0.5),
    )
    if bias.shape[1] > 1:
        products, scale, shift = products * scale + shift, 1.0, 0.0
    return _online_weights(state, products, scale, shift, HEADROOM)


@triton.jit
def _eight_bit_step(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    row_max, row_sum, weights, decay = _eight_bit_weights(state, queries, keys, bias)
    return row_max, row_sum, tl.dot(operand_order(weights, v.dtype), v, state[2] * decay)


@triton.jit
def _long_eight_bit_step(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Sums the steps outside the tensor cores. The compiler would move a plain + back into them."""
    row_max, row_sum, weights, decay = _eight_bit_weights(state, queries, keys, bias)
    return row_max, row_sum, tl.fma(state[2], decay, tl.dot(operand_order(weights, v.dtype), v))


@triton.jit
def _eight_bit_sums(
    STEP: tl.constexpr,
    q: Strided,
    order: tl.tensor,
    keys: Keys,
    copy: Quantised,
    bundle: Bundle,
    DIM: tl.constexpr,
) -> tl.tuple:
    """As `softmax_sums`, but logits are less the one of k's centre."""
    place = bundle.place
    rotated_q = rotated(gather(q, place, through_order(order, place, bundle.tokens, keys.length), DIM), copy)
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
    REACH: tl.constexpr,
) -> tl.tuple:
    """For each query: the row max (0 in the direct softmax), the row sum and the accumulator.

    Last comes the base-2 log of the denominator without the pooled keys.
    """
    # A few of the head's queries, each with its own key, predict most extreme logits, so few programs run both forms.
    sampled = tl.arange(0, SAMPLES) * (keys.length // SAMPLES)
    sample_q = gather(q, bundle.place, through_order(order, bundle.place, sampled, keys.length), DIM)
    sample_k = gather(keys.pair.first, bundle.place, sampled, DIM)
    tokens = through_order(order, bundle.place, bundle.tokens, keys.length)
    own = in_registers(gather(q, bundle.place, tokens, DIM))
    sample = tl.sum(sample_q.to(tl.float32) * sample_k, 1) * (LOG2_E * DIM**-0.5)

    row_max, row_sum = tl.zeros([TILE, 1], tl.float32), tl.zeros([TILE, 1], tl.float32)
    acc, kept_lse = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, 1], tl.float32)
    if REACH > 0 and tl.max(tl.abs(sample)) < REACH / 3:
        state = tl.zeros([TILE, ONES], tl.float32), acc
        state = sweep_tokens(_direct_step, state, own, keys, bundle, DIM, CAUSAL)
        kept_lse = tl.log2(tl.max(state[0], 1, keep_dims=True))
        row_sums, acc = sweep_pooled(_direct_step, state, own, keys, bundle, DIM)
        row_sum = tl.max(row_sums, 1, keep_dims=True)
    if REACH == 0 or tl.min(((row_sum > 2.0**-REACH) & (row_sum < 2.0**REACH)).to(tl.int32)) == 0:
        online = sweep_tokens(online_step, online_start(DIM), own, keys, bundle, DIM, CAUSAL)
        kept_lse = online[0] + tl.log2(online[1])
        row_max, row_sum, acc = sweep_pooled(online_step, online, own, keys, bundle, DIM)
    return row_max, row_sum, acc, kept_lse


class Gated(NamedTuple):
    """The term gate * coarse. The gate has a row for each token, and `coarse` one for each video tile."""

    gate: Strided
    coarse: Strided


class Extras(NamedTuple):
    """What a mode adds to attention over the kept tiles."""

    gated: Gated | None = None
    pooled: Pooled | None = None
    pooled_k_desc: TensorDescriptor | None = None
    pooled_v_desc: TensorDescriptor | None = None
    video_tiles: int = 0
    corrections: Corrections | None = None


@triton.jit
def read_gated(
    gated: Gated, bundle: Bundle, tokens: tl.tensor, video_tiles: tl.tensor, DIM: tl.constexpr
) -> tl.tuple:
    """Each query's gate and coarse term, [64, DIM] in fp32. Both are zero for text."""
    is_video = bundle.tile < video_tiles
    gate = gather(gated.gate, bundle.place, tl.where(is_video, tokens, -1), DIM)
    coarse = gather(gated.coarse, bundle.place, tl.where(is_video, bundle.tile + bundle.members, -1), DIM)
    return gate.to(tl.float32), coarse.to(tl.float32)


@triton.jit(do_not_specialize=["video_tiles", "length", "frame_pitch", "row_pitch"])
def _forward(
    q: Strided,
    k: Strided,
    v: Strided,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    out: Strided,
    lse: tl.tensor,
    order: tl.tensor,
    gated: Gated,
    pooled: Pooled,
    pooled_k_desc: tl.tensor_descriptor,
    pooled_v_desc: tl.tensor_descriptor,
    video_tiles: tl.tensor,
    corrections: Corrections,
    queries: TileTable,
    plan: Plan,
    length: tl.tensor,
    frame_pitch: tl.tensor,
    row_pitch: tl.tensor,
    quantised: Quantised,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    REACH: tl.constexpr,
    LONG: tl.constexpr,
) -> None:
    bundle = find_bundle(queries, length)
    if bundle.size == 0:
        return
    pair = Pair(k, v, k_desc, v_desc, frame_pitch, row_pitch, quantised)
    keys = Keys(pair, plan, pooled, (pooled_k_desc, pooled_v_desc), corrections, video_tiles, length)
    if quantised is None:
        row_max, row_sum, acc, kept_lse = softmax_sums(q, order, keys, bundle, DIM, CAUSAL, REACH)
    else:
        STEP: tl.constexpr = _long_eight_bit_step if LONG else _eight_bit_step
        row_max, row_sum, acc, kept_lse = _eight_bit_sums(STEP, q, order, keys, quantised, bundle, DIM)

    tokens = tokens_again(bundle, queries)
    row_sum = tl.where(row_sum == 0, float("inf"), row_sum)  # with no key, output and gradients are zero
    result = acc * (1 / row_sum)
    if gated is not None:
        gate, coarse = read_gated(gated, bundle, tokens, video_tiles, DIM)
        result += gate * coarse
    sources, row_lse = through_order(order, bundle.place, tokens, length), row_max + tl.log2(row_sum)
    at = head_start(bundle.place, tl.num_programs(1), length) + tokens[:, None]
    if corrections is not None:
        dropped_weight = 1 - tl.exp2(kept_lse - row_lse)
        tl.store(corrections.dropped_weight + at, dropped_weight, mask=tokens[:, None] >= 0)
        own = gather(q, bundle.place, sources, DIM)
        weighted = (own * dropped_weight).to(own.dtype)
        result = tl.dot(weighted, read_slope(corrections.slope, bundle.place, DIM), result)
    scatter(out, bundle.place, sources, result)
    tl.store(lse + at, row_lse, mask=tokens[:, None] >= 0)


def launch_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    schedule: Schedule,
    extras: Extras,
    order: Tensor | None = None,
    out: Tensor | None = None,
    quantised: Quantised | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 log of each query's softmax denominator as [batch, heads, tokens].

    With an `order` [batch, heads, tokens], k, v and the denominators are in that order, and q and the output are not.
    """
    batch, length, heads, dim = q.shape
    out = q.new_empty(q.shape) if out is None else out
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    keys, values = strided(k), strided(v)
    is_long = quantised is not None and schedule.video_steps > LONG_ROW
    if quantised is None:
        descriptors = schedule.descriptor(keys), schedule.descriptor(values)
    else:
        descriptors = tile_descriptor(quantised.k), tile_descriptor(quantised.v)
    options = {} if quantised is None or is_long else eight_bit_options(q.device)
    # Dense attention may be causal, where a later token must not even change how an earlier one is rounded.
    reach = 0 if schedule.by_query is None else REACH[q.dtype]
    launch(
        _forward, (schedule.tiles(length), heads, batch), q.device,
        strided(q), keys, values, *descriptors, strided(out), lse, order,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch, quantised,
        DIM=dim, CAUSAL=-schedule.causal, REACH=reach, LONG=is_long, **options,
    )  # fmt: skip
    return out, lse


def prepare(problem: SparseProblem) -> tuple[SparseSchedule, Extras]:
    schedule = SparseSchedule(problem.tiling, problem.selection, problem.text_mask, problem.eight_bit)
    gated, pooled = None, pooled_keys(schedule, problem)
    if problem.gate is not None and problem.coarse is not None:
        gated = Gated(strided(problem.gate), strided(problem.coarse))
    pooled_desc = (
        (descriptor(pooled.k), descriptor(pooled.v)) if pooled and not problem.eight_bit else (None, None)
    )
    return schedule, Extras(gated, pooled, *pooled_desc, problem.tiling.video_tiles, problem.corrections)


def sparse(
    problem: SparseProblem, order: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    schedule, extras = prepare(problem)
    quantised = None
    if problem.eight_bit:
        quantised = quantise(
            problem.k, problem.v, extras.pooled and extras.pooled[:2], schedule.keys, problem.tiling
        )
    return launch_forward(problem.q, problem.k, problem.v, schedule, extras, order, out, quantised)


def dense_in_eight_bits(q: Tensor, k: Tensor, v: Tensor, text_mask: Tensor | None, tiling: Tiling) -> Tensor:
    schedule = FullSchedule(tiling, q, text_mask)
    return launch_forward(q, k, v, schedule, Extras(), quantised=quantise(k, v, None, schedule.keys, tiling))[
        0
    ]


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return launch_forward(q, k, v, DenseSchedule(causal), Extras())

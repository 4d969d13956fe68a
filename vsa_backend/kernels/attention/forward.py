"""Block-sparse flash attention, forward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend.kernels.addressing import (
    Strided,
    descriptor,
    gather,
    head_start,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.attention.corrections import read_slope
from vsa_backend.kernels.attention.loop import Bundle, Keys, Pair, find_bundle, tokens_again
from vsa_backend.kernels.attention.pooled import Pooled, pooled_keys
from vsa_backend.kernels.attention.schedule import DenseSchedule, FullSchedule, Plan, Schedule, SparseSchedule
from vsa_backend.kernels.attention.softmax import REACH, eight_bit_sums, softmax_sums
from vsa_backend.kernels.launch import HOPPER_EIGHT_BIT, is_hopper, launch
from vsa_backend.kernels.tiling.quantise import Quantised, quantise, tile_descriptor
from vsa_backend.kernels.tiling.table import TileTable
from vsa_backend.problem import Corrections, SparseProblem
from vsa_backend.tiles import Tiling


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
    TRUNCATES: tl.constexpr,
) -> None:
    bundle = find_bundle(queries, length)
    if bundle.size == 0:
        return
    pair = Pair(k, v, k_desc, v_desc, frame_pitch, row_pitch, quantised)
    keys = Keys(pair, plan, pooled, (pooled_k_desc, pooled_v_desc), corrections, video_tiles, length)
    if quantised is None:
        row_max, row_sum, acc, kept_lse = softmax_sums(q, order, keys, bundle, DIM, CAUSAL, REACH)
    else:
        row_max, row_sum, acc, kept_lse = eight_bit_sums(q, order, keys, quantised, bundle, DIM, TRUNCATES)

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
    if quantised is None:
        descriptors = schedule.descriptor(keys), schedule.descriptor(values)
    else:
        descriptors = tile_descriptor(quantised.k), tile_descriptor(quantised.v)
    truncates = quantised is not None and is_hopper(q.device) and not schedule.has_long_rows
    # Dense attention may be causal, where a later token must not even change how an earlier one is rounded.
    reach = 0 if schedule.by_query is None else REACH[q.dtype]
    launch(
        _forward, (schedule.tiles(length), heads, batch), q.device,
        strided(q), keys, values, *descriptors, strided(out), lse, order,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch, quantised,
        DIM=dim, CAUSAL=-schedule.causal, REACH=reach, TRUNCATES=truncates, **HOPPER_EIGHT_BIT if truncates else {},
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
        pooled = extras.pooled and (extras.pooled.k, extras.pooled.v)
        quantised = quantise(problem.k, problem.v, pooled, schedule.keys, problem.tiling)
    return launch_forward(problem.q, problem.k, problem.v, schedule, extras, order, out, quantised)


def dense_in_eight_bits(q: Tensor, k: Tensor, v: Tensor, text_mask: Tensor | None, tiling: Tiling) -> Tensor:
    schedule = FullSchedule(tiling, q, text_mask)
    quantised = quantise(k, v, None, schedule.keys, tiling)
    return launch_forward(q, k, v, schedule, Extras(), quantised=quantised)[0]


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    return launch_forward(q, k, v, DenseSchedule(causal), Extras())

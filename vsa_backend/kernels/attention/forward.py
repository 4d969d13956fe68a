"""Block-sparse flash attention, forward."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    Extent,
    Strided,
    gather,
    head_start,
    scatter,
    strided,
    through_order,
)
from vsa_backend.kernels.attention.corrections import first_order_term
from vsa_backend.kernels.attention.loop import LOG2_E, Keys, Pair, find_bundle, tokens_again
from vsa_backend.kernels.attention.operands import (
    SIZES,
    Operands,
    read_gated,
    shared_arguments,
    sparse_operands,
)
from vsa_backend.kernels.attention.schedule import Schedule, dense_schedule, forward_schedule, full_schedule
from vsa_backend.kernels.attention.softmax import DIRECT_LIMIT, int8_sums, softmax_sums
from vsa_backend.kernels.launch import HOPPER_INT8, is_hopper, launch
from vsa_backend.kernels.tiling.quantise import K_CENTRE, first_tile, head_channels, quantise
from vsa_backend.problem import Attended, SparseProblem
from vsa_backend.tiles import Tiling


@triton.jit(do_not_specialize=SIZES)
def _forward(
    x: Operands,
    out: Strided,
    lse: tl.tensor,
    term_weight: tl.tensor,
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    pooled_k_desc: tl.tensor_descriptor,
    pooled_v_desc: tl.tensor_descriptor,
    query_tokens: tl.tensor,
    query_video_tiles: tl.tensor,
    key_tokens: tl.tensor,
    key_tiles: tl.tensor,
    key_video_tiles: tl.tensor,
    frame_pitch: tl.tensor,
    row_pitch: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    DIRECT_LIMIT: tl.constexpr,
    TRUNCATES: tl.constexpr,
    TRIES_DIRECT: tl.constexpr,
    DOUBLES: tl.constexpr,
    RETURNS_LSE: tl.constexpr,
) -> None:
    bundle = find_bundle(x.query_table, query_tokens, query_video_tiles)
    if bundle.size == 0:
        return
    place = bundle.place
    pair = Pair(x.k, x.v, k_desc, v_desc, frame_pitch, row_pitch, x.quantised, first_tile(place, key_tiles))
    extent = Extent(key_tokens, key_tiles, key_video_tiles)
    keys = Keys(pair, x.plan, x.pooled, (pooled_k_desc, pooled_v_desc), x.kept, extent)
    if x.quantised is None:
        row_max, row_sum, acc, kept_lse = softmax_sums(x.q, x.order, keys, bundle, DIM, CAUSAL, DIRECT_LIMIT)
    else:
        row_max, row_sum, acc, kept_lse = int8_sums(
            x.q, x.order, keys, x.quantised, bundle, DIM, TRUNCATES, TRIES_DIRECT, DOUBLES
        )

    tokens = tokens_again(bundle, x.query_table)
    row_sum = tl.where(row_sum == 0, float("inf"), row_sum)  # with no key, output and gradients are zero
    result = acc * (1 / row_sum)
    if x.gated is not None:
        gate, coarse = read_gated(x.gated, bundle, tokens, DIM)
        result += gate * coarse
    sources, row_lse = through_order(x.order, place, tokens, query_tokens), row_max + tl.log2(row_sum)
    at = head_start(place, tl.num_programs(1), query_tokens) + tokens[:, None]
    if term_weight is not None:
        dropped_weight = 1 - tl.exp2(kept_lse - row_lse)
        term, factor = first_order_term(gather(x.q, place, sources, DIM), x.first_order, place)
        tl.store(term_weight + at, dropped_weight * factor, mask=tokens[:, None] >= 0)
        result += dropped_weight * term
    scatter(out, place, sources, result)
    if RETURNS_LSE and x.quantised is not None:  # its keys are centred
        q, centre = gather(x.q, place, sources, DIM), head_channels(x.quantised, K_CENTRE, DIM)
        row_lse += tl.sum(q.to(tl.float32) * centre, 1, keep_dims=True) * (LOG2_E * DIM**-0.5)
    tl.store(lse + at, row_lse, mask=tokens[:, None] >= 0)


def launch_forward(
    x: Operands, schedule: Schedule, out: Tensor | None = None, returns_lse: bool = False
) -> Attended:
    q = x.q.base
    batch, tokens, heads, _ = q.shape
    out = q.new_empty(q.shape) if out is None else out
    lse = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    term_weight = None if x.first_order is None else torch.empty_like(lse)
    is_hopper_int8 = x.quantised is not None and is_hopper(q.device)
    truncates = is_hopper_int8 and not schedule.has_long_rows
    doubles = is_hopper_int8 and not truncates  # with three programs at once there are too few registers
    # Dense attention may be causal, where a later token must not even change how an earlier one is rounded.
    limit = 0 if x.plan is None else DIRECT_LIMIT[q.dtype]
    launch(
        _forward, (schedule.queries.tiles, heads, batch), q.device, **shared_arguments(x, schedule),
        out=strided(out), lse=lse, term_weight=term_weight, DIRECT_LIMIT=limit, TRUNCATES=truncates,
        TRIES_DIRECT=truncates and schedule.tries_direct_int8, DOUBLES=doubles, RETURNS_LSE=returns_lse,
        **HOPPER_INT8 if truncates else {},
    )  # fmt: skip
    return Attended(out, lse, term_weight)


def sparse(problem: SparseProblem, out: Tensor | None = None) -> Attended:
    schedule = forward_schedule(problem)
    return launch_forward(sparse_operands(problem, schedule), schedule, out, problem.returns_lse)


def dense_int8(
    q: Tensor, k: Tensor, v: Tensor, text_mask: Tensor | None, text_tokens: int, text_first: bool
) -> Tensor:
    queries, keys = (Tiling((x.shape[1] - text_tokens,), text_tokens, text_first) for x in (q, k))
    schedule = full_schedule(queries, keys, q, text_mask)
    assert schedule.key_table is not None
    operands = Operands(strided(q), strided(k), strided(v), schedule.query_table, schedule.plan)
    operands = operands._replace(quantised=quantise(operands.k, operands.v, (), schedule.key_table, keys))
    return launch_forward(operands, schedule).out


def dense(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Attended:
    return launch_forward(Operands(strided(q), strided(k), strided(v)), dense_schedule(q, k, causal))

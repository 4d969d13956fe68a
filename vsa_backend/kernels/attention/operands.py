"""What the two query-major kernels, the forward and the gradient of q, both take."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import Strided, descriptor, gather, strided
from vsa_backend.kernels.attention.corrections import FirstOrder
from vsa_backend.kernels.attention.loop import Bundle
from vsa_backend.kernels.attention.pooled import Pooled, pooled_keys
from vsa_backend.kernels.attention.schedule import Plan, Schedule
from vsa_backend.kernels.tiling.quantise import Quantised, quantise, tile_descriptor
from vsa_backend.kernels.tiling.table import TileTable
from vsa_backend.problem import SparseProblem


class Gated(NamedTuple):
    """The term gate * coarse. The gate has a row for each token, and `coarse` one for each video tile."""

    gate: Strided
    coarse: Strided


class Operands(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    query_table: TileTable | None = None
    plan: Plan | None = None
    kept: Tensor | None = None
    order: Tensor | None = None
    gated: Gated | None = None
    pooled: Pooled | None = None
    first_order: FirstOrder | None = None
    quantised: Quantised | None = None


def sparse_operands(problem: SparseProblem, schedule: Schedule) -> Operands:
    k, v = strided(problem.k), strided(problem.v)
    gated, pooled, quantised = None, pooled_keys(schedule, problem), None
    if problem.gate is not None and problem.coarse is not None:
        gated = Gated(strided(problem.gate), strided(problem.coarse))
    if problem.int8 and schedule.key_table is not None:
        quantised = quantise(k, v, (pooled.k, pooled.v) if pooled else (), schedule.key_table, problem.keys)
    return Operands(
        q=strided(problem.q), k=k, v=v, query_table=schedule.query_table,
        plan=schedule.plan, kept=schedule.kept, order=problem.order, gated=gated, pooled=pooled,
        first_order=FirstOrder.of(problem), quantised=quantised,
    )  # fmt: skip


SIZES = (
    "query_tokens",
    "query_video_tiles",
    "key_tokens",
    "key_tiles",
    "key_video_tiles",
    "frame_pitch",
    "row_pitch",
)


def shared_arguments(x: Operands, schedule: Schedule) -> dict[str, Any]:
    """The operands, with the descriptors and `SIZES`, which Triton does not take inside a tuple."""
    queries, keys, (frame_pitch, row_pitch) = schedule.queries, schedule.keys, schedule.pitch
    pooled = x.pooled if x.quantised is None else None
    return {
        "x": x,
        "k_desc": schedule.descriptor(x.k) if x.quantised is None else tile_descriptor(x.quantised.k),
        "v_desc": schedule.descriptor(x.v) if x.quantised is None else tile_descriptor(x.quantised.v),
        "pooled_k_desc": pooled and descriptor(pooled.k),
        "pooled_v_desc": pooled and descriptor(pooled.v),
        "query_tokens": queries.tokens,
        "query_video_tiles": queries.video_tiles,
        "key_tokens": keys.tokens,
        "key_tiles": keys.tiles,
        "key_video_tiles": keys.video_tiles,
        "frame_pitch": frame_pitch,
        "row_pitch": row_pitch,
        "DIM": x.q.base.shape[-1],
        "CAUSAL": -schedule.causal,
    }


@triton.jit
def read_gated(gated: Gated, bundle: Bundle, tokens: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Each query's gate and coarse term, [64, DIM] in fp32. Both are zero for text."""
    is_video = bundle.tile < bundle.extent.video_tiles
    gate = gather(gated.gate, bundle.place, tl.where(is_video, tokens, -1), DIM)
    coarse = gather(gated.coarse, bundle.place, tl.where(is_video, bundle.tile + bundle.members, -1), DIM)
    return gate.to(tl.float32), coarse.to(tl.float32)

"""Block-sparse flash attention, forward."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend.kernels.corrections import read_slope
from vsa_backend.kernels.plan import Plan
from vsa_backend.kernels.pooled import Pooled
from vsa_backend.kernels.queries import Bundle, find_bundle, tokens_again
from vsa_backend.kernels.schedule import Schedule
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.softmax import REACH, softmax_sums
from vsa_backend.kernels.sweep import Keys, Pair
from vsa_backend.kernels.table import TileTable, through_order
from vsa_backend.kernels.tensors import Strided, gather, head_start, scatter, strided
from vsa_backend.problem import Corrections


class Gated(NamedTuple):
    """The term gate * coarse. The gate has a row for each token, and `coarse` one for each video tile."""

    gate: Strided
    coarse: Strided


class Extras(NamedTuple):
    """What a mode adds to attention over the kept tiles."""

    gated: Gated | None = None
    pooled: Pooled | None = None
    pooled_k_boxes: TensorDescriptor | None = None
    pooled_v_boxes: TensorDescriptor | None = None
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
def _attend(
    q: Strided,
    k: Strided,
    v: Strided,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    out: Strided,
    lse: tl.tensor,
    order: tl.tensor,
    gated: Gated,
    pooled: Pooled,
    pooled_k_boxes: tl.tensor_descriptor,
    pooled_v_boxes: tl.tensor_descriptor,
    video_tiles: tl.tensor,
    corrections: Corrections,
    queries: TileTable,
    plan: Plan,
    length: tl.tensor,
    frame_pitch: tl.tensor,
    row_pitch: tl.tensor,
    DIM: tl.constexpr,
    ORDER: tl.constexpr,
    REACH: tl.constexpr,
) -> None:
    bundle = find_bundle(queries, length)
    if bundle.size == 0:
        return
    pair = Pair(k, v, k_boxes, v_boxes, frame_pitch, row_pitch)
    keys = Keys(pair, plan, pooled, (pooled_k_boxes, pooled_v_boxes), corrections, video_tiles, length)
    peak, total, values, kept_lse = softmax_sums(q, order, keys, bundle, DIM, ORDER, REACH)

    tokens = tokens_again(bundle, queries)
    total = tl.where(total == 0, float("inf"), total)  # with no key to see, output and gradients are zero
    result = values * (1 / total)
    if gated is not None:
        gate, coarse = read_gated(gated, bundle, tokens, video_tiles, DIM)
        result += gate * coarse
    sources, row_lse = through_order(order, bundle.place, tokens, length), peak + tl.log2(total)
    at = head_start(bundle.place, tl.num_programs(1), length) + tokens[:, None]
    if corrections is not None:
        dropped = 1 - tl.exp2(kept_lse - row_lse)
        tl.store(corrections.dropped + at, dropped, mask=tokens[:, None] >= 0)
        own = gather(q, bundle.place, sources, DIM)
        result = tl.dot(
            (own * dropped).to(own.dtype), read_slope(corrections.slope, bundle.place, DIM), result
        )
    scatter(out, bundle.place, sources, result)
    tl.store(lse + at, row_lse, mask=tokens[:, None] >= 0)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    schedule: Schedule,
    extras: Extras,
    order: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the base-2 log of each query's softmax denominator as [batch, heads, tokens].

    With an `order` [batch, heads, tokens], k, v and the denominators are in that order, and q and the output are not.
    """
    batch, length, heads, dim = q.shape
    out = q.new_empty(q.shape) if out is None else out
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    keys, values = strided(k), strided(v)
    # Dense attention may be causal, where a later token must not even change how an earlier one is rounded.
    reach = 0 if schedule.by_query is None else REACH[q.dtype]
    launch(
        _attend, (schedule.tiles(length), heads, batch), q.device,
        strided(q), keys, values, schedule.boxes(keys), schedule.boxes(values), strided(out), lse, order,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch,
        DIM=dim, ORDER=-schedule.causal, REACH=reach,
    )  # fmt: skip
    return out, lse

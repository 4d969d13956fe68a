"""The query-major half of the backward: gradients of q, the gate and the coarse term."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.corrections import first_order_grads
from vsa_backend.kernels.forward import Extras, Gated, read_gated
from vsa_backend.kernels.plan import Plan
from vsa_backend.kernels.pooled import Pooled
from vsa_backend.kernels.products import in_registers, logits
from vsa_backend.kernels.queries import Bundle, find_bundle, tokens_again
from vsa_backend.kernels.schedule import Schedule
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.sweep import Keys, Pair, sweep_pooled, sweep_tokens
from vsa_backend.kernels.table import TileTable
from vsa_backend.kernels.tensors import TILE, Strided, channels_at, gather, head_start, scatter, strided
from vsa_backend.problem import Corrections


class Saved(NamedTuple):
    """What both halves of the backward read."""

    q: Strided
    k: Strided
    v: Strided
    grad: Strided  # of the output
    lse: Tensor  # fp32 [batch, heads, tokens], base 2
    lse_and_delta: Tensor  # [batch, heads, tokens, 2], from the query-major half; delta is grad . output
    pooled_lse_and_delta: Tensor  # for the pooled keys: the same tensor, unless their values have a slope


def saved_of(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, lse: Tensor, has_slope: bool = False) -> Saved:
    pairs = lse.new_empty(*lse.shape, 2)
    return Saved(
        strided(q),
        strided(k),
        strided(v),
        strided(grad),
        lse.contiguous(),
        pairs,
        torch.empty_like(pairs) if has_slope else pairs,
    )


@triton.jit
def weights_of(rows: tl.tensor, columns: tl.tensor, lse: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """The softmax weights again, from the denominators that the forward saved."""
    products, scale, shift = logits(rows, columns, bias)
    return tl.exp2(products * scale - (lse - shift))


@triton.jit
def _query_step(
    grad_q: tl.tensor, own: tl.tuple, k: tl.tensor, v: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tensor:
    q, grad, lse, delta = own
    grad_logits = weights_of(q, k, lse[:, None], bias) * (tl.dot(grad, v.T) - delta[:, None])
    return tl.dot(grad_logits.to(k.dtype), k, grad_q)


@triton.jit
def _store_tile_sums(sums: Strided, bundle: Bundle, rows: tl.tensor, video_tiles: tl.tensor) -> None:
    for member in range(bundle.size if bundle.tile < video_tiles else 0):
        total = tl.sum(tl.where(bundle.members[:, None] == member, rows, 0.0), 0, keep_dims=True)
        tl.store(channels_at(sums, bundle.place, bundle.tile + member, rows.shape[1]), total)


@triton.jit
def _store_pairs(pairs: tl.tensor, at: tl.tensor, lse: tl.tensor, delta: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pairs + 2 * at, lse, mask=mask)
    tl.store(pairs + 2 * at + 1, delta, mask=mask)


@triton.jit(do_not_specialize=["video_tiles", "length", "frame_pitch", "row_pitch"])
def _query_grads(
    saved: Saved,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    out: Strided,
    grad_q: Strided,
    grad_gated: Gated,
    grad_dropped: tl.tensor,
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
) -> None:
    bundle = find_bundle(queries, length)
    if bundle.size == 0:
        return
    place, tokens = bundle.place, bundle.tokens
    grad = gather(saved.grad, place, tokens, DIM)
    attended = gather(out, place, tokens, DIM).to(tl.float32)
    if gated is not None:
        gate, coarse = read_gated(gated, bundle, tokens, video_tiles, DIM)
        attended -= gate * coarse
        scatter(grad_gated.gate, place, tokens, grad * coarse)
        _store_tile_sums(grad_gated.coarse, bundle, grad * gate, video_tiles)
    delta = tl.sum(grad * attended, 1)
    at = head_start(place, tl.num_programs(1), length) + tokens
    lse = tl.load(saved.lse + at, mask=tokens >= 0, other=float("inf"))
    _store_pairs(saved.lse_and_delta, at, lse, delta, tokens >= 0)

    pooled_delta = delta
    if corrections is not None:
        # The slope adds the same amount to grad . v of all a query's pooled keys, which is as if delta were less.
        pooled_delta -= tl.load(grad_dropped + at, mask=tokens >= 0, other=0.0)
        _store_pairs(saved.pooled_lse_and_delta, at, lse, pooled_delta, tokens >= 0)

    q, grad = in_registers(gather(saved.q, place, tokens, DIM)), in_registers(grad)
    pair = Pair(saved.k, saved.v, k_boxes, v_boxes, frame_pitch, row_pitch)
    keys = Keys(pair, plan, pooled, (pooled_k_boxes, pooled_v_boxes), corrections, video_tiles, length)
    total = sweep_tokens(
        _query_step, tl.zeros([TILE, DIM], tl.float32), (q, grad, lse, delta), keys, bundle, DIM, ORDER
    )
    total = sweep_pooled(_query_step, total, (q, grad, lse, pooled_delta), keys, bundle, DIM) * DIM**-0.5
    tokens = tokens_again(bundle, queries)
    if corrections is not None:
        total += gather(grad_q, place, tokens, DIM)
    scatter(grad_q, place, tokens, total)


def query_grads(saved: Saved, out: Tensor, schedule: Schedule, extras: Extras) -> list[Tensor]:
    """The gradient of q and then, if there is a gate, those of the gate and the coarse term."""
    batch, length, heads, dim = out.shape
    like = [out, *(part.base for part in extras.gated or ())]
    grads = [x.new_empty(x.shape) for x in like]
    grad_q, *grad_gated = map(strided, grads)
    grad_dropped = extras.corrections and first_order_grads(saved.q, saved.grad, extras.corrections, grad_q)
    launch(
        _query_grads, (schedule.tiles(length), heads, batch), out.device,
        saved, schedule.boxes(saved.k), schedule.boxes(saved.v), strided(out),
        grad_q, Gated(*grad_gated) if grad_gated else None, grad_dropped,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch, DIM=dim, ORDER=-schedule.causal,
    )  # fmt: skip
    return grads

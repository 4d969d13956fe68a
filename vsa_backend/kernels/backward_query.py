"""The query-major half of the backward: gradients of q, the gate and the coarse term."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.forward import Extras, Gated, read_gated
from vsa_backend.kernels.plan import Plan
from vsa_backend.kernels.pooled import Pooled
from vsa_backend.kernels.products import in_registers, logits
from vsa_backend.kernels.queries import Bundle, find_bundle, tokens_again
from vsa_backend.kernels.schedule import Schedule
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.sweep import Keys, Pair, sweep_keys
from vsa_backend.kernels.table import TileTable
from vsa_backend.kernels.tensors import TILE, Strided, channels_at, gather, head_start, scatter, strided


class Saved(NamedTuple):
    """What both halves of the backward read."""

    q: Strided
    k: Strided
    v: Strided
    grad: Strided  # of the output
    lse: Tensor  # fp32 [batch, heads, tokens], base 2
    lse_and_delta: Tensor  # [batch, heads, tokens, 2], from the query-major half; delta is grad . output


def saved_of(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, lse: Tensor) -> Saved:
    return Saved(
        strided(q), strided(k), strided(v), strided(grad), lse.contiguous(), lse.new_empty(*lse.shape, 2)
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


@triton.jit(do_not_specialize=["video_tiles", "length", "frame_pitch", "row_pitch"])
def _query_grads(
    saved: Saved,
    k_boxes: tl.tensor_descriptor,
    v_boxes: tl.tensor_descriptor,
    out: Strided,
    grad_q: Strided,
    grad_gated: Gated,
    gated: Gated,
    pooled: Pooled,
    pooled_k_boxes: tl.tensor_descriptor,
    pooled_v_boxes: tl.tensor_descriptor,
    video_tiles: tl.tensor,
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
    tl.store(saved.lse_and_delta + 2 * at, lse, mask=tokens >= 0)
    tl.store(saved.lse_and_delta + 2 * at + 1, delta, mask=tokens >= 0)

    own = in_registers(gather(saved.q, place, tokens, DIM)), in_registers(grad), lse, delta
    pair = Pair(saved.k, saved.v, k_boxes, v_boxes, frame_pitch, row_pitch)
    keys = Keys(pair, plan, pooled, (pooled_k_boxes, pooled_v_boxes), video_tiles, length)
    total = sweep_keys(_query_step, tl.zeros([TILE, DIM], tl.float32), own, keys, bundle, DIM, ORDER)
    scatter(grad_q, place, tokens_again(bundle, queries), total * DIM**-0.5)


def query_grads(saved: Saved, out: Tensor, schedule: Schedule, extras: Extras) -> list[Tensor]:
    """The gradient of q and then, if there is a gate, those of the gate and the coarse term."""
    batch, length, heads, dim = out.shape
    like = [out, *(part.base for part in extras.gated or ())]
    grads = [x.new_empty(x.shape) for x in like]
    grad_q, *grad_gated = map(strided, grads)
    launch(
        _query_grads, (schedule.tiles(length), heads, batch), out.device,
        saved, schedule.boxes(saved.k), schedule.boxes(saved.v), strided(out),
        grad_q, Gated(*grad_gated) if grad_gated else None,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch, DIM=dim, ORDER=-schedule.causal,
    )  # fmt: skip
    return grads

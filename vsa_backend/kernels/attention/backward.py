"""Block-sparse flash attention, backward. Every sum has a fixed order, so the result repeats bit for bit.

A query-major kernel gives the gradients of q, the gate and the coarse term. Key-major kernels give those of k, v
and the pooled keys.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    TILE,
    Extent,
    Place,
    Strided,
    channels_at,
    gather,
    head_start,
    run_of_tokens,
    scatter,
    strided,
)
from vsa_backend.kernels.attention.corrections import first_order_grads, sum_outer_products
from vsa_backend.kernels.attention.loop import (
    LOG2_E,
    Bundle,
    Keys,
    Pair,
    find_bundle,
    in_registers,
    logits,
    sweep,
    sweep_dense,
    sweep_pooled,
    sweep_tokens,
    tokens_again,
)
from vsa_backend.kernels.attention.operands import (
    SIZES,
    Gated,
    Operands,
    read_gated,
    shared_arguments,
    sparse_operands,
)
from vsa_backend.kernels.attention.pooled import Pooled, pooled_bias, pooled_row
from vsa_backend.kernels.attention.schedule import Plan, Schedule, WorkList, dense_schedule, sparse_schedule
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import TileTable, tile_tokens
from vsa_backend.problem import Attended, Gradients, SparseProblem
from vsa_backend.tiles import TILE_TOKENS, ceil_div


class Saved(NamedTuple):
    """What both halves of the backward read."""

    q: Strided
    k: Strided
    v: Strided
    grad: Strided  # of the output
    lse: Tensor  # fp32 [batch, heads, tokens], base 2
    lse_and_delta: Tensor  # [batch, heads, tokens, 2], from the query-major half; delta is grad . output
    pooled_lse_and_delta: Tensor  # for the pooled keys: the same tensor, unless they have a first-order term


def saved_of(x: Operands, grad: Tensor, attended: Attended) -> Saved:
    pairs = attended.lse.new_empty(*attended.lse.shape, 2)
    pooled_pairs = pairs if attended.term_weight is None else torch.empty_like(pairs)
    return Saved(x.q, x.k, x.v, strided(grad), attended.lse.contiguous(), pairs, pooled_pairs)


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
def _store_tile_sums(sums: Strided, bundle: Bundle, rows: tl.tensor) -> None:
    for member in range(bundle.size if bundle.tile < bundle.extent.video_tiles else 0):
        total = tl.sum(tl.where(bundle.members[:, None] == member, rows, 0.0), 0, keep_dims=True)
        tl.store(channels_at(sums, bundle.place, bundle.tile + member, rows.shape[1]), total)


@triton.jit
def _store_pairs(pairs: tl.tensor, at: tl.tensor, lse: tl.tensor, delta: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pairs + 2 * at, lse, mask=mask)
    tl.store(pairs + 2 * at + 1, delta, mask=mask)


@triton.jit(do_not_specialize=SIZES)
def _query_grads(
    x: Operands,
    saved: Saved,
    out: Strided,
    grad_q: Strided,
    grad_gated: Gated,
    grad_dropped_weight: tl.tensor,
    grad_lse: tl.tensor,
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
) -> None:
    bundle = find_bundle(x.query_table, query_tokens, query_video_tiles)
    if bundle.size == 0:
        return
    place, tokens = bundle.place, bundle.tokens
    grad = gather(saved.grad, place, tokens, DIM)
    attended = gather(out, place, tokens, DIM).to(tl.float32)
    if x.gated is not None:
        gate, coarse = read_gated(x.gated, bundle, tokens, DIM)
        attended -= gate * coarse
        scatter(grad_gated.gate, place, tokens, grad * coarse)
        _store_tile_sums(grad_gated.coarse, bundle, grad * gate)
    delta = tl.sum(grad * attended, 1)
    at = head_start(place, tl.num_programs(1), query_tokens) + tokens
    lse = tl.load(saved.lse + at, mask=tokens >= 0, other=float("inf"))
    if grad_lse is not None:  # it reaches each logit in proportion to its weight, as delta does
        delta -= tl.load(grad_lse + at, mask=tokens >= 0, other=0.0) * LOG2_E
    _store_pairs(saved.lse_and_delta, at, lse, delta, tokens >= 0)

    pooled_delta = delta
    if grad_dropped_weight is not None:
        # The first-order term adds one amount to grad . v of all a query's pooled keys, which is as if delta were less.
        pooled_delta -= tl.load(grad_dropped_weight + at, mask=tokens >= 0, other=0.0)
        _store_pairs(saved.pooled_lse_and_delta, at, lse, pooled_delta, tokens >= 0)

    q, grad = in_registers(gather(x.q, place, tokens, DIM)), in_registers(grad)
    pair = Pair(x.k, x.v, k_desc, v_desc, frame_pitch, row_pitch, None, None)
    extent = Extent(key_tokens, key_tiles, key_video_tiles)
    keys = Keys(pair, x.plan, x.pooled, (pooled_k_desc, pooled_v_desc), x.kept, extent)
    total = sweep_tokens(
        _query_step, tl.zeros([TILE, DIM], tl.float32), (q, grad, lse, delta), keys, bundle, DIM, CAUSAL
    )
    total = sweep_pooled(_query_step, total, (q, grad, lse, pooled_delta), keys, bundle, DIM) * DIM**-0.5
    tokens = tokens_again(bundle, x.query_table)
    if grad_dropped_weight is not None:  # `first_order_grads` has written its part
        total += gather(grad_q, place, tokens, DIM)
    scatter(grad_q, place, tokens, total)


def query_grads(
    x: Operands, saved: Saved, attended: Attended, schedule: Schedule, grad_lse: Tensor | None
) -> dict[str, Tensor]:
    """The gradient of q and, if there is a gate, those of the gate and the coarse term."""
    batch, _, heads, _ = attended.out.shape
    given = {"q": x.q} | (x.gated._asdict() if x.gated else {})
    grads = {name: part.base.new_empty(part.base.shape) for name, part in given.items()}
    grad_q, grad_dropped_weight = strided(grads["q"]), None
    if x.first_order is not None and attended.term_weight is not None:
        grad_dropped_weight = first_order_grads(x.q, saved.grad, x.first_order, attended.term_weight, grad_q)
    launch(
        _query_grads, (schedule.queries.tiles, heads, batch), attended.out.device, **shared_arguments(x, schedule),
        saved=saved, out=strided(attended.out), grad_q=grad_q, grad_dropped_weight=grad_dropped_weight,
        grad_lse=None if grad_lse is None else grad_lse.contiguous(),
        grad_gated=x.gated and Gated(strided(grads["gate"]), strided(grads["coarse"])),
    )  # fmt: skip
    return grads


# Every query tile reads every pooled key. The query tiles are shared among this many programs to fill the GPU.
POOLED_SHARES = tl.constexpr(8)


@triton.jit
def _key_sums(
    state: tl.tuple, own: tl.tuple, q: tl.tensor, grad: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    """Keys are rows here and queries columns, so an overflow in a padding row reaches no real one.

    A padding query needs no mask: its q, gradient, lse and delta are all zero, so it adds zero to both sums.
    Returns the sums, and the gradient of the logits.
    """
    grad_k, grad_v = state
    k, v, lse_and_delta = own
    pairs = lse_and_delta + 2 * tokens[:, None] + tl.arange(0, 2)[None, :]
    lse, delta = tl.split(tl.load(pairs, mask=tokens[:, None] >= 0, other=0.0))
    weights = weights_of(k, q, lse[None, :], bias)
    grad_logits = weights * (tl.dot(v, grad.T) - delta[None, :])
    grad_v = tl.dot(weights.to(q.dtype), grad, grad_v)  # next to the other sum, so that the two overlap
    return (tl.dot(grad_logits.to(q.dtype), q, grad_k), grad_v), grad_logits


@triton.jit
def _key_step(
    state: tl.tuple, own: tl.tuple, q: tl.tensor, grad: tl.tensor, tokens: tl.tensor, bias: tl.tensor
) -> tl.tuple:
    return _key_sums(state, own, q, grad, tokens, bias)[0]


@triton.jit
def _locate(row: tl.tensor, heads: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    return Place(row // tiles // heads, row // tiles % heads), row % tiles


@triton.jit
def _split_at(splits: tl.tensor, split: tl.tensor, WHICH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to one piece's gradient of k (0) or v (1)."""
    first = splits + (split.to(tl.int64) * 2 + WHICH) * TILE * DIM
    return first + tl.arange(0, TILE)[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit(
    do_not_specialize=["rows", "heads", "tiles", "query_tokens", "key_tokens", "frame_pitch", "row_pitch"]
)
def _key_grads(
    saved: Saved,
    q_desc: tl.tensor_descriptor,
    grad_desc: tl.tensor_descriptor,
    grad_k: Strided,
    grad_v: Strided,
    splits: tl.tensor,
    keys: TileTable,
    plan: Plan,
    work: WorkList,
    rows: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    query_tokens: tl.tensor,
    key_tokens: tl.tensor,
    frame_pitch: tl.tensor,
    row_pitch: tl.tensor,
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = program if work is None else tl.load(work.rows + program)
    if row < 0:
        return
    place, tile = _locate(row, heads, tiles)
    tokens = run_of_tokens(tile * TILE, key_tokens) if keys is None else tile_tokens(keys, place.batch, tile)
    k, v = gather(saved.k, place, tokens, DIM), gather(saved.v, place, tokens, DIM)
    own = k, v, saved.lse_and_delta + 2 * head_start(place, heads, query_tokens)
    pair = Pair(saved.q, saved.grad, q_desc, grad_desc, frame_pitch, row_pitch, None, None)
    state = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    if plan is None:
        total_k, total_v = sweep_dense(_key_step, state, own, pair, place, tile, query_tokens, DIM, CAUSAL)
    else:
        total_k, total_v = sweep(_key_step, state, own, pair, place, plan, program, None, DIM)
    total_k *= DIM**-0.5
    if program < tl.num_programs(0) - rows:
        tl.store(_split_at(splits, program, 0, DIM), total_k)
        tl.store(_split_at(splits, program, 1, DIM), total_v)
    else:
        scatter(grad_k, place, tokens, total_k)
        scatter(grad_v, place, tokens, total_v)


@triton.jit(do_not_specialize=["heads", "tiles"])
def _add_splits(
    grads: tl.tuple,
    splits: tl.tensor,
    keys: TileTable,
    work: WorkList,
    heads: tl.tensor,
    tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first, end = tl.load(work.splits + 2 * row), tl.load(work.splits + 2 * row + 1)
    if first < end:
        place, tile = _locate(row, heads, tiles)
        tokens = tile_tokens(keys, place.batch, tile)
        for which in tl.static_range(2):
            total = gather(grads[which], place, tokens, DIM).to(tl.float32)
            for split in range(end - first):
                total += tl.load(_split_at(splits, first + split, which, DIM))
            scatter(grads[which], place, tokens, total)


def key_grads(saved: Saved, schedule: Schedule) -> dict[str, Tensor]:
    """The gradients of k and v. Rows of masked text are left unwritten."""
    k, tiles, (frame_pitch, row_pitch) = saved.k.base, schedule.keys.tiles, schedule.pitch
    batch, _, heads, dim = k.shape
    plan, work = schedule.by_key()
    rows = batch * heads * tiles
    programs = rows if work is None else work.rows.numel()
    grad_k, grad_v = strided(k.new_empty(k.shape)), strided(k.new_empty(k.shape))
    splits = k.new_empty((programs - rows, 2, TILE_TOKENS, dim), dtype=torch.float32)
    shared = {
        "splits": splits,
        "keys": schedule.key_table,
        "work": work,
        "heads": heads,
        "tiles": tiles,
        "DIM": dim,
    }
    launch(
        _key_grads, (programs,), k.device, **shared,
        saved=saved, q_desc=schedule.descriptor(saved.q), grad_desc=schedule.descriptor(saved.grad),
        grad_k=grad_k, grad_v=grad_v, plan=plan, rows=rows, query_tokens=schedule.queries.tokens,
        key_tokens=schedule.keys.tokens, frame_pitch=frame_pitch, row_pitch=row_pitch, CAUSAL=int(schedule.causal),
    )  # fmt: skip
    if programs > rows:
        launch(_add_splits, (rows,), k.device, **shared, grads=(grad_k, grad_v))
    return {"k": grad_k.base, "v": grad_v.base}


@triton.jit(do_not_specialize=["query_tiles", *SIZES])
def _pooled_key_grads(
    saved: Saved,
    pooled: Pooled,
    kept: tl.tensor,
    grad_keys: Strided,
    grad_values: Strided,
    grad_bias: tl.tensor,
    query_table: TileTable,
    query_tokens: tl.tensor,
    query_tiles: tl.tensor,
    query_video_tiles: tl.tensor,
    key_tiles: tl.tensor,
    key_video_tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One share of the gradients of 64 pooled keys. The outputs have a sample for each sample and share."""
    queries = Extent(query_tokens, query_tiles, query_video_tiles)
    keys = Extent(None, key_tiles, key_video_tiles)
    first, heads, share = tl.program_id(0) * TILE, tl.num_programs(2), tl.program_id(1) % POOLED_SHARES
    place = Place(tl.program_id(1) // POOLED_SHARES, tl.program_id(2))
    head, block = head_start(place, heads, 1), run_of_tokens(first, key_video_tiles)
    k, v = gather(pooled.k, place, block, DIM), gather(pooled.v, place, block, DIM)
    own = k, v, saved.pooled_lse_and_delta + 2 * head_start(place, heads, query_tokens)
    state = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    # Read one step ahead, as in `sweep`.
    upcoming_tokens = tile_tokens(query_table, place.batch, tl.minimum(share, query_tiles - 1))
    for tile in range(share, query_video_tiles, POOLED_SHARES):
        tokens = upcoming_tokens
        upcoming_tokens = tile_tokens(
            query_table, place.batch, tl.minimum(tile + POOLED_SHARES, query_tiles - 1)
        )
        row = pooled_row(pooled, kept, head, tile, 0, queries, keys)
        bias = tl.broadcast_to(pooled_bias(pooled, kept, row, first, DIM)[:, None], TILE, TILE)
        if grad_bias is not None:  # this bias has no bound, so a padding query's weight could overflow
            bias = tl.where(tokens[None, :] >= 0, bias, -float("inf"))
        q, grad = gather(saved.q, place, tokens, DIM), gather(saved.grad, place, tokens, DIM)
        state, grad_logits = _key_sums(state, own, q, grad, tokens, bias)
        if grad_bias is not None:
            at = (head * query_video_tiles + tile) * key_video_tiles + block
            tl.store(grad_bias + at, tl.sum(grad_logits, 1), mask=block >= 0)
    output = Place(tl.program_id(1), place.head)
    scatter(grad_keys, output, block, state[0] * DIM**-0.5)
    scatter(grad_values, output, block, state[1])


def pooled_key_grads(
    saved: Saved, pooled: Pooled, term_weight: Tensor | None, schedule: Schedule
) -> dict[str, Tensor]:
    """The gradients of the pooled keys and values, and of any corrections."""
    k, queries = pooled.k.base, schedule.queries
    batch, tiles, heads, dim = k.shape
    grads = {}
    if term_weight is not None:
        grads["bias"] = pooled.bias.new_empty((batch, heads, queries.video_tiles, tiles))
        grads["covariance"] = sum_outer_products(saved.q.base, saved.grad.base, weights=term_weight)
    shares = k.new_empty((2, batch * POOLED_SHARES.value, tiles, heads, dim), dtype=torch.float32)
    launch(
        _pooled_key_grads, (ceil_div(tiles, TILE_TOKENS), shares.shape[1], heads), k.device,
        saved=saved, pooled=pooled, kept=schedule.kept,
        grad_keys=strided(shares[0]), grad_values=strided(shares[1]),
        grad_bias=grads.get("bias"), query_table=schedule.query_table, query_tokens=queries.tokens,
        query_tiles=queries.tiles, query_video_tiles=queries.video_tiles, key_tiles=schedule.keys.tiles,
        key_video_tiles=tiles, DIM=dim,
    )  # fmt: skip
    grads["k_mean"], grads["v_mean"] = (x.to(k.dtype) for x in shares.unflatten(1, (batch, -1)).sum(2))
    return grads


def _backward(
    grad: Tensor, attended: Attended, x: Operands, schedule: Schedule, grad_lse: Tensor | None = None
) -> Gradients:
    saved = saved_of(x, grad, attended)
    grads = query_grads(x, saved, attended, schedule, grad_lse)
    if x.pooled is not None:
        grads |= pooled_key_grads(saved, x.pooled, attended.term_weight, schedule)
    return Gradients(**grads, **key_grads(saved, schedule))


def sparse_backward(
    grad: Tensor, attended: Attended, problem: SparseProblem, grad_lse: Tensor | None = None
) -> Gradients:
    schedule = sparse_schedule(problem)
    grads = _backward(grad, attended, sparse_operands(problem, schedule), schedule, grad_lse)
    if problem.text_mask is not None:
        for unwritten in grads.k, grads.v:
            unwritten[:, problem.keys.text].masked_fill_(~problem.text_mask[:, :, None, None], 0)
    return grads


def dense_backward(
    grad: Tensor, attended: Attended, q: Tensor, k: Tensor, v: Tensor, causal: bool = False
) -> Gradients:
    return _backward(
        grad, attended, Operands(strided(q), strided(k), strided(v)), dense_schedule(q, k, causal)
    )

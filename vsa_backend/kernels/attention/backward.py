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
from vsa_backend.kernels.attention.forward import Extras, Gated, prepare, read_gated
from vsa_backend.kernels.attention.loop import (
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
from vsa_backend.kernels.attention.pooled import Pooled, bias_row, pooled_bias
from vsa_backend.kernels.attention.reverse import kept_words
from vsa_backend.kernels.attention.schedule import DenseSchedule, Plan, Schedule, SparseSchedule, WorkList
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import TileTable, tile_tokens
from vsa_backend.problem import Corrections, SparseProblem
from vsa_backend.tiles import TILE_TOKENS, ceil_div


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
    k_desc: tl.tensor_descriptor,
    v_desc: tl.tensor_descriptor,
    out: Strided,
    grad_q: Strided,
    grad_gated: Gated,
    grad_dropped_weight: tl.tensor,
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
    DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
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
        pooled_delta -= tl.load(grad_dropped_weight + at, mask=tokens >= 0, other=0.0)
        _store_pairs(saved.pooled_lse_and_delta, at, lse, pooled_delta, tokens >= 0)

    q, grad = in_registers(gather(saved.q, place, tokens, DIM)), in_registers(grad)
    pair = Pair(saved.k, saved.v, k_desc, v_desc, frame_pitch, row_pitch, None)
    keys = Keys(pair, plan, pooled, (pooled_k_desc, pooled_v_desc), corrections, video_tiles, length)
    total = sweep_tokens(
        _query_step, tl.zeros([TILE, DIM], tl.float32), (q, grad, lse, delta), keys, bundle, DIM, CAUSAL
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
    grad_dropped_weight = extras.corrections and first_order_grads(
        saved.q, saved.grad, extras.corrections, grad_q
    )
    launch(
        _query_grads, (schedule.tiles(length), heads, batch), out.device,
        saved, schedule.descriptor(saved.k), schedule.descriptor(saved.v), strided(out),
        grad_q, Gated(*grad_gated) if grad_gated else None, grad_dropped_weight,
        *extras, schedule.queries, schedule.by_query, length, *schedule.pitch, DIM=dim, CAUSAL=-schedule.causal,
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


@triton.jit(do_not_specialize=["rows", "heads", "tiles", "length", "frame_pitch", "row_pitch"])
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
    length: tl.tensor,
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
    tokens = run_of_tokens(tile * TILE, length) if keys is None else tile_tokens(keys, place.batch, tile)
    k, v = gather(saved.k, place, tokens, DIM), gather(saved.v, place, tokens, DIM)
    own = k, v, saved.lse_and_delta + 2 * head_start(place, heads, length)
    pair = Pair(saved.q, saved.grad, q_desc, grad_desc, frame_pitch, row_pitch, None)
    state = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    if plan is None:
        total_k, total_v = sweep_dense(_key_step, state, own, pair, place, tile, length, DIM, CAUSAL)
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


def key_grads(saved: Saved, schedule: Schedule) -> list[Tensor]:
    """The gradients of k and v. Rows of masked text are left unwritten."""
    k = saved.k.base
    batch, length, heads, dim = k.shape
    plan, work = schedule.by_key()
    tiles = schedule.tiles(length)
    rows = batch * heads * tiles
    programs = rows if work is None else work.rows.numel()
    grads = [k.new_empty(k.shape), k.new_empty(k.shape)]
    outputs = tuple(map(strided, grads))
    splits = k.new_empty((programs - rows, 2, TILE_TOKENS, dim), dtype=torch.float32)
    launch(
        _key_grads, (programs,), k.device,
        saved, schedule.descriptor(saved.q), schedule.descriptor(saved.grad), *outputs, splits,
        schedule.keys, plan, work, rows, heads, tiles, length, *schedule.pitch, dim, int(schedule.causal),
    )  # fmt: skip
    if programs > rows:
        launch(_add_splits, (rows,), k.device, outputs, splits, schedule.keys, work, heads, tiles, dim)
    return grads


@triton.jit(do_not_specialize=["video_tiles", "tiles", "length"])
def _pooled_key_grads(
    saved: Saved,
    pooled: Pooled,
    grad_keys: Strided,
    grad_values: Strided,
    grad_bias: tl.tensor,
    queries: TileTable,
    video_tiles: tl.tensor,
    tiles: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """One share of the gradients of 64 pooled keys. The outputs have a sample for each sample and share."""
    first, heads = tl.program_id(0) * TILE, tl.num_programs(2)
    share, place = (
        tl.program_id(1) % POOLED_SHARES,
        Place(tl.program_id(1) // POOLED_SHARES, tl.program_id(2)),
    )
    head, block = head_start(place, heads, 1), run_of_tokens(first, video_tiles)
    k, v = gather(pooled.k, place, block, DIM), gather(pooled.v, place, block, DIM)
    own = k, v, saved.pooled_lse_and_delta + 2 * head_start(place, heads, length)
    state = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    upcoming_tokens = tile_tokens(queries, place.batch, tl.minimum(share, tiles - 1))  # as in `sweep`
    for tile in range(share, video_tiles, POOLED_SHARES):
        tokens = upcoming_tokens
        upcoming_tokens = tile_tokens(queries, place.batch, tl.minimum(tile + POOLED_SHARES, tiles - 1))
        words = kept_words(pooled.kept, head * tiles + tile, tiles)
        row = None if grad_bias is None else bias_row(head, tile, video_tiles)
        bias = tl.broadcast_to(pooled_bias(pooled, words, row, first)[:, None], TILE, TILE)
        if grad_bias is not None:  # this bias has no bound, so a padding query's weight could overflow
            bias = tl.where(tokens[None, :] >= 0, bias, -float("inf"))
        q, grad = gather(saved.q, place, tokens, DIM), gather(saved.grad, place, tokens, DIM)
        state, grad_logits = _key_sums(state, own, q, grad, tokens, bias)
        if grad_bias is not None:
            at = (head * video_tiles + tile) * video_tiles + block
            tl.store(grad_bias + at, tl.sum(grad_logits, 1), mask=block >= 0)
    output = Place(tl.program_id(1), place.head)
    scatter(grad_keys, output, block, state[0] * DIM**-0.5)
    scatter(grad_values, output, block, state[1])


def pooled_key_grads(
    saved: Saved, pooled: Pooled, corrections: Corrections | None, schedule: SparseSchedule
) -> list[Tensor]:
    """The gradients of the pooled keys and values and then, if there are corrections, of the bias and the slope."""
    k, tiling = pooled.k.base, schedule.tiling
    batch, video_tiles, heads, dim = k.shape
    shares = k.new_empty((2, batch * POOLED_SHARES.value, video_tiles, heads, dim), dtype=torch.float32)
    grad_bias = corrections.bias.new_empty(corrections.bias.shape) if corrections else None
    launch(
        _pooled_key_grads, (ceil_div(video_tiles, TILE_TOKENS), shares.shape[1], heads), k.device,
        saved, pooled, *map(strided, shares), grad_bias,
        schedule.queries, video_tiles, tiling.tiles, tiling.tokens, dim,
    )  # fmt: skip
    grads = [x.to(k.dtype) for x in shares.unflatten(1, (batch, -1)).sum(2)]
    if corrections and grad_bias is not None:
        grad_slope = sum_outer_products(saved.q.base, saved.grad.base, weights=corrections.dropped_weight)
        grads += [grad_bias, grad_slope]
    return grads


def sparse_backward(grad: Tensor, out: Tensor, lse: Tensor, problem: SparseProblem) -> list[Tensor]:
    schedule, extras = prepare(problem)
    saved = saved_of(problem.q, problem.k, problem.v, grad, lse, has_slope=problem.corrections is not None)
    grad_q, *gated_grads = query_grads(saved, out, schedule, extras)
    pooled = extras.pooled
    pooled_grads = pooled_key_grads(saved, pooled, extras.corrections, schedule) if pooled else []
    grad_k, grad_v = key_grads(saved, schedule)
    if problem.text_mask is not None:
        for unwritten in grad_k, grad_v:
            unwritten[:, problem.tiling.text].masked_fill_(~problem.text_mask[:, :, None, None], 0)
    return [grad_q, grad_k, grad_v, *gated_grads, *pooled_grads]


def dense_backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool = False
) -> list[Tensor]:
    saved, schedule = saved_of(q, k, v, grad, lse), DenseSchedule(causal)
    return [*query_grads(saved, out, schedule, Extras()), *key_grads(saved, schedule)]

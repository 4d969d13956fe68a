"""The key-major half of the backward: gradients of k, v and the pooled keys. Every sum has a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.backward_query import Saved, weights_of
from vsa_backend.kernels.corrections import sum_outer_products
from vsa_backend.kernels.lists import kept_words
from vsa_backend.kernels.plan import Plan
from vsa_backend.kernels.pooled import Pooled, bias_row, pooled_bias
from vsa_backend.kernels.schedule import Schedule, SparseSchedule
from vsa_backend.kernels.settings import launch
from vsa_backend.kernels.sweep import Pair, sweep, sweep_dense
from vsa_backend.kernels.table import TileTable, run_of_tokens, tile_tokens
from vsa_backend.kernels.tensors import TILE, Place, Strided, gather, head_start, scatter, strided
from vsa_backend.kernels.work import WorkList
from vsa_backend.problem import Corrections
from vsa_backend.tiles import TILE_TOKENS, ceil_div

# Every query tile reads every pooled key. The query tiles are shared among this many programs to fill the card.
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
def _spill_at(spills: tl.tensor, spill: tl.tensor, WHICH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to one piece's gradient of k (0) or v (1)."""
    first = spills + (spill.to(tl.int64) * 2 + WHICH) * TILE * DIM
    return first + tl.arange(0, TILE)[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit(do_not_specialize=["rows", "heads", "tiles", "length", "frame_pitch", "row_pitch"])
def _key_grads(
    saved: Saved,
    q_boxes: tl.tensor_descriptor,
    grad_boxes: tl.tensor_descriptor,
    grad_k: Strided,
    grad_v: Strided,
    spills: tl.tensor,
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
    ORDER: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = program if work is None else tl.load(work.rows + program)
    if row < 0:
        return
    place, tile = _locate(row, heads, tiles)
    tokens = run_of_tokens(tile * TILE, length) if keys is None else tile_tokens(keys, place.batch, tile)
    k, v = gather(saved.k, place, tokens, DIM), gather(saved.v, place, tokens, DIM)
    own = k, v, saved.lse_and_delta + 2 * head_start(place, heads, length)
    pair = Pair(saved.q, saved.grad, q_boxes, grad_boxes, frame_pitch, row_pitch)
    state = tl.zeros([TILE, DIM], tl.float32), tl.zeros([TILE, DIM], tl.float32)
    if plan is None:
        total_k, total_v = sweep_dense(_key_step, state, own, pair, place, tile, length, DIM, ORDER)
    else:
        total_k, total_v = sweep(_key_step, state, own, pair, place, plan, program, None, DIM)
    total_k *= DIM**-0.5
    if program < tl.num_programs(0) - rows:
        tl.store(_spill_at(spills, program, 0, DIM), total_k)
        tl.store(_spill_at(spills, program, 1, DIM), total_v)
    else:
        scatter(grad_k, place, tokens, total_k)
        scatter(grad_v, place, tokens, total_v)


@triton.jit(do_not_specialize=["heads", "tiles"])
def _add_spills(
    grads: tl.tuple,
    spills: tl.tensor,
    keys: TileTable,
    work: WorkList,
    heads: tl.tensor,
    tiles: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first, end = tl.load(work.spills + 2 * row), tl.load(work.spills + 2 * row + 1)
    if first < end:
        place, tile = _locate(row, heads, tiles)
        tokens = tile_tokens(keys, place.batch, tile)
        for which in tl.static_range(2):
            total = gather(grads[which], place, tokens, DIM).to(tl.float32)
            for spill in range(end - first):
                total += tl.load(_spill_at(spills, first + spill, which, DIM))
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
    spills = k.new_empty((programs - rows, 2, TILE_TOKENS, dim), dtype=torch.float32)
    launch(
        _key_grads, (programs,), k.device,
        saved, schedule.boxes(saved.q), schedule.boxes(saved.grad), *outputs, spills,
        schedule.keys, plan, work, rows, heads, tiles, length, *schedule.pitch, dim, int(schedule.causal),
    )  # fmt: skip
    if programs > rows:
        launch(_add_spills, (rows,), k.device, outputs, spills, schedule.keys, work, heads, tiles, dim)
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
        words = kept_words(pooled.kept, head_start(place, heads, tiles) + tile, tiles)
        row = None if grad_bias is None else bias_row(head, tile, video_tiles)
        bias = tl.broadcast_to(pooled_bias(pooled, words, row, first, DIM)[:, None], TILE, TILE)
        if grad_bias is not None:  # this bias has no bound, so a padding query's weight could overflow
            bias = tl.where(tokens[None, :] >= 0, bias, -float("inf"))
        q, grad = gather(saved.q, place, tokens, DIM), gather(saved.grad, place, tokens, DIM)
        state, grad_logits = _key_sums(state, own, q, grad, tokens, bias)
        if grad_bias is not None:
            tl.store(
                grad_bias + bias_row(head, tile, video_tiles)[0] + block,
                tl.sum(grad_logits, 1),
                mask=block >= 0,
            )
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
    grad_bias = torch.empty_like(corrections.bias) if corrections else None
    launch(
        _pooled_key_grads, (ceil_div(video_tiles, TILE_TOKENS), shares.shape[1], heads), k.device,
        saved, pooled, *map(strided, shares), grad_bias,
        schedule.queries, video_tiles, tiling.tiles, tiling.tokens, dim,
    )  # fmt: skip
    grads = [x.to(k.dtype) for x in shares.unflatten(1, (batch, -1)).sum(2)]
    if corrections and grad_bias is not None:
        grads += [grad_bias, sum_outer_products(saved.q.base, saved.grad.base, weights=corrections.dropped)]
    return grads

"""Counting, choosing, reversing and expanding tiles, against plain Python."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import oracle
from tests.ops.compare import assert_within, errors, kept_mask
from vsa_backend.ops import (
    Selection,
    block_mean,
    block_sparse_attention,
    reverse_index,
    token_table,
    topk_mask,
    topk_select,
)
from vsa_backend.selection import ReverseIndex, kept_tiles
from vsa_backend.tiles import Tiling

few = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
grids = st.tuples(*[st.integers(1, 9)] * 3)
NAN, INF = math.nan, math.inf


@given(st.integers(0, 999), st.integers(1, 10**5))
def test_kept_tiles_is_exact(thousandths, tiles):
    kept = kept_tiles(thousandths / 1000, tiles)
    assert (kept - 1) * 1000 < (1000 - thousandths) * tiles <= kept * 1000


def test_kept_tiles_where_floats_round_up():
    assert kept_tiles(0.95, 1440) == 72


@settings(few, max_examples=8)
@given(grid=grids)
def test_block_mean(run, grid):
    x, grad = run.randn(1, math.prod(grid), 1, 64), run.randn(1, Tiling(grid).tiles, 1, 64)
    got = errors(
        lambda x: block_mean(x, grid, backend=run.backend), lambda x: oracle.tile_means(x, grid), [x], grad
    )
    assert got[0] < 1e-6
    assert_within(got, run.tolerance)


def best(scores, k):
    order = sorted(range(len(scores)), key=lambda at: (INF if math.isnan(scores[at]) else -scores[at], at))
    return sorted(order[:k])


@pytest.mark.parametrize(
    ("scores", "k", "want"),
    [
        ([-1, 0, 0, 0, 2], 2, [1, 4]),
        ([7] * 8, 3, [0, 1, 2]),
        ([-INF, 1, -INF, -INF], 3, [0, 1, 2]),
        ([NAN, 1, NAN, -5], 3, [0, 1, 3]),
        ([NAN, NAN, NAN], 2, [0, 1]),
        ([-0.0, 0.0, INF, -1e-45], 2, [0, 2]),
    ],
)
def test_ties_and_special_scores(run, scores, k, want):
    scores = torch.tensor([scores], dtype=torch.float32, device=run.device)
    assert topk_select(scores, k, backend=run.backend).indices.tolist() == [want]
    assert topk_mask(scores, k, backend=run.backend)[0].nonzero().flatten().tolist() == want


@few
@given(
    scores=st.lists(st.floats(width=32) | st.integers(-2, 2).map(float), min_size=1, max_size=40),
    data=st.data(),
)
def test_top_k_of_any_floats(run, scores, data):
    k = data.draw(st.integers(1, len(scores)))
    selection = topk_select(torch.tensor(scores, device=run.device), k, backend=run.backend)
    assert selection.indices.tolist() == best(scores, k)
    assert selection.counts.item() == k


def test_five_thousand_tiles(run):
    scores = torch.randn(5000, 2).round(decimals=1).to(run.device).T  # many ties, and not contiguous
    for _ in range(2):
        assert topk_select(scores, 625, backend=run.backend).indices.tolist() == [
            best(row, 625) for row in scores.tolist()
        ]


@pytest.mark.parametrize("mode", ["vsa", "pooled"])
def test_tiles_are_chosen_by_their_score(run, mode):
    grid = (5, 6, 9)
    q, k = run.randn(2, 270, 1, 64, count=2)
    want = oracle.top_tiles(oracle.tile_scores(q, k, grid, mode), 5)
    assert torch.equal(kept_mask(q, k, k, grid, 5, mode, run.backend), want)


def test_scores_made_in_chunks():
    grid = (9, 16, 16)  # 48 tiles, and head_dim 2 makes a chunk 32 of them
    q, k = torch.randn(2, 2, math.prod(grid), 2, 2).double()
    assert torch.equal(
        kept_mask(q, k, k, grid, 7, "vsa", "torch"), oracle.top_tiles(oracle.tile_scores(q, k, grid), 7)
    )


@pytest.mark.parametrize("mode", ["vsa", "pooled"])
def test_the_kernel_scores_a_chunk_as_fp32_would(triton, mode):
    from vsa_backend.kernels import tile_scores

    grid = (2, 21, 47)  # 72 tiles
    q, k = triton.randn(2, math.prod(grid), 2, 64, count=2)
    q_mean, k_mean = (block_mean(x, grid, backend="torch") for x in (q, k))
    got = tile_scores(q_mean[:, 3:69], k_mean, Tiling(grid), mode == "pooled")
    assert oracle.relative_error(got, oracle.tile_scores(q, k, grid, mode)[:, :, 3:69]) < 1e-5


def random_selection(leading, query_tiles, key_tiles, device):
    """Rows of unequal length in no order, and the same as lists."""
    indices = torch.rand(*leading, query_tiles, key_tiles).argsort().int()
    counts = torch.randint(key_tiles + 1, indices.shape[:-1]).int()
    indices[torch.arange(key_tiles) >= counts[..., None]] = -1
    rows = [[tile for tile in row if tile >= 0] for row in indices.flatten(0, -2).tolist()]
    return Selection(indices.to(device), counts.to(device), key_tiles), rows


@pytest.mark.parametrize(
    ("heads", "query_tiles", "key_tiles"), [(1, 1, 1), (2, 35, 6), (1, 3, 260), (1, 260, 2)]
)
def test_reverse_index(run, heads, query_tiles, key_tiles):
    selection, rows = random_selection((heads,), query_tiles, key_tiles, run.device)
    offsets, indices = reverse_index(selection, backend=run.backend)
    want = [
        [query for query in range(query_tiles) if key in rows[head * query_tiles + query]]
        for head in range(heads)
        for key in range(key_tiles)
    ]
    *got, rest = indices.tensor_split(offsets[1:].tolist())
    assert offsets[0] == 0
    assert [row.tolist() for row in got] == want
    assert (rest == -1).all()


@few
@given(
    counts=st.lists(st.integers(0, 3) | st.integers(0, 200), min_size=1, max_size=30), slack=st.integers(1, 9)
)
def test_the_pieces_of_a_work_list_cover_each_row_once(triton, counts, slack):
    from vsa_backend.kernels.attention.schedule import PIECE, work_list

    offsets = torch.tensor([0, *counts], device=triton.device).cumsum(0)
    entries = torch.zeros(sum(counts) + slack, dtype=torch.int32, device=triton.device)
    work, pieces = work_list(ReverseIndex(offsets, entries))
    spans = [range(start, start + count) for start, count in zip(pieces.starts, pieces.counts, strict=True)]
    assert max(map(len, spans)) <= PIECE * math.ceil(len(entries) / len(counts))
    assert sum(map(len, spans)) == sum(counts)
    for row, (first, end) in enumerate(work.splits.tolist()):
        programs = [len(spans) - len(counts) + row, *range(first, end)]
        assert sorted(programs) == (work.rows == row).nonzero().flatten().tolist()
        assert [entry for program in programs for entry in spans[program]] == list(
            range(*offsets[row : row + 2])
        )


@few
@given(grid=grids | st.integers(1, 700), limited=st.booleans(), page_size=st.sampled_from([None, 1, 48]))
def test_token_table(run, grid, limited, page_size):
    if isinstance(grid, int):
        tile_of = [token // 64 for token in range(grid)]
    else:
        tile_of = oracle.membership(grid).argmax(0).tolist()
    selection, rows = random_selection((2,), 2, max(tile_of) + 1, run.device)
    limits = torch.randint(len(tile_of) + 1, (2, 2)) if limited else None
    pages = torch.randperm(2 * len(tile_of)).view(2, -1) if page_size else None

    positions, counts = token_table(
        selection, grid, causal_limit=limits, page_table=pages, page_size=page_size, backend=run.backend
    )

    for row, (kept, got) in enumerate(zip(rows, positions.flatten(0, 1).tolist(), strict=True)):
        end = limits.flatten()[row].item() if limited else len(tile_of)
        want = [token for tile in kept for token in range(end) if tile_of[token] == tile]
        if page_size:
            want = [
                pages[row // 2, token // page_size].item() * page_size + token % page_size for token in want
            ]
        assert got == want + [-1] * (len(got) - len(want))
        assert counts.flatten()[row] == len(want)


def test_attention_over_the_token_table_is_block_sparse_attention(run):
    grid = (5, 6, 7)
    q, k, v = run.randn(1, 210, 1, 64, count=3)
    selection = topk_select(torch.randn(1, 1, 8, 8, device=run.device), 3, backend=run.backend)
    positions, counts = token_table(selection, grid, backend=run.backend)
    want = torch.empty(210, 64, dtype=torch.float64, device=run.device)
    for tile in range(Tiling(grid).tiles):
        queries, keys = oracle.membership(grid)[tile].bool(), positions[0, 0, tile, : counts[0, 0, tile]]
        weights = (q[0, queries, 0].double() @ k[0, keys, 0].double().T / 8).softmax(-1)
        want[queries] = weights @ v[0, keys, 0].double()
    got = block_sparse_attention(q, k, v, grid, selection, backend=run.backend)
    assert oracle.relative_error(got[0, :, 0], want) < run.tolerance

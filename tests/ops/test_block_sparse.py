"""`block_sparse_attention` on selections that top-k would not make, and dense attention on the same kernels."""

import pytest
import torch

from tests import oracle
from tests.ops.compare import assert_within, errors
from vsa_backend.ops import Selection, block_sparse_attention, flash_attention


def selection_of(rows, device):
    width = max(map(len, rows))
    indices = torch.tensor(
        [[[row + [-1] * (width - len(row)) for row in rows]]], dtype=torch.int32, device=device
    )
    return Selection(indices, (indices >= 0).sum(-1).int())


def selection_errors(run, grid, rows):
    selection = selection_of(rows, run.device)
    inputs = run.randn(1, grid[0] * grid[1] * grid[2], 1, 64, count=4)
    return errors(
        lambda *qkv: block_sparse_attention(*qkv, grid, selection, backend=run.backend),
        lambda *qkv: oracle.attention(*qkv, grid, selection.to_mask()),
        inputs[:3],
        inputs[3],
    )


def test_unequal_rows_an_empty_one_and_a_tile_nobody_keeps(run):
    assert_within(selection_errors(run, (4, 6, 7), [[1], [3, 0, 1], [], [1, 3]]), run.tolerance)


def test_tiles_that_everybody_keeps_are_cut_into_pieces(run):
    """Twenty rows of two make a piece six entries long, so each hot tile is summed from four pieces."""
    assert_within(selection_errors(run, (5, 5, 18), [[0, 19]] * 20), run.tolerance)


def test_small_tiles_that_share_a_program_keep_their_own_lists(run, monkeypatch):
    """Five whole tiles, then five of 16 tokens. With few starts in a pass, the lists also start in mid-list."""
    if run.backend == "triton" and run.device == "cpu":  # a compiled kernel would keep the patched value
        monkeypatch.setattr("vsa_backend.kernels.attention.schedule.STARTS_PER_PASS", 3)
    rows = [[0, 5, 2]] * 5 + [[9, 0, 1], [1, 9], [], [2, 6, 0, 7, 8], [4, 5]]
    assert_within(selection_errors(run, (5, 4, 18), rows), run.tolerance)


def test_every_tile_kept_is_dense_attention(run):
    assert_within(selection_errors(run, (5, 5, 5), [list(range(8))] * 8), run.tolerance)


def test_entries_past_the_count_or_naming_no_tile_are_skipped(run):
    q, k, v = run.randn(1, 128, 1, 64, count=3)
    sloppy = selection_of([[1, 0], [99, 0]], run.device)
    sloppy.counts[0, 0] = torch.tensor([1, 5])
    clean = selection_of([[1], [0]], run.device)
    outputs = [
        block_sparse_attention(q, k, v, (4, 4, 8), one, backend=run.backend) for one in (sloppy, clean)
    ]
    assert oracle.relative_error(*outputs) < 1e-6


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("tokens", [5, 128, 213])
def test_flash_attention(run, tokens, causal):
    def reference(q, k, v):
        logits = torch.einsum("bihd,bjhd->bhij", q, k) / 8
        hidden = torch.ones_like(logits, dtype=torch.bool).triu(1) & causal
        return torch.einsum("bhij,bjhd->bihd", logits.masked_fill(hidden, -torch.inf).softmax(-1), v)

    *inputs, grad = run.randn(1 + (tokens == 5), tokens, 2, 64, count=4)
    got = errors(lambda *qkv: flash_attention(*qkv, causal, backend=run.backend), reference, inputs, grad)
    assert_within(got, run.tolerance)

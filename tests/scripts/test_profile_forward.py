"""What `scripts/profile_forward.py` counts and loads, on a selection small enough to count by eye."""

import pytest
import torch

from vsa_backend.problem import SparseProblem
from vsa_backend.selection import equal_rows
from vsa_backend.tiles import Tiling

profile = pytest.importorskip("profile_forward", reason="needs Triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DIM = 64


@pytest.mark.parametrize("pooled", [False, True])
def test_counts(pooled):
    """Two whole tiles, then two of 16 tokens, which share a program."""
    ones = torch.ones(1, 160, 1, DIM, dtype=torch.float16, device=DEVICE)
    kept = torch.tensor([[[[0, 1], [1, 3], [0, 2], [2, 3]]]], dtype=torch.int32, device=DEVICE)
    tiling, means = Tiling((5, 4, 8)), ones[:, :4] if pooled else None
    problem = SparseProblem(ones, ones, ones, tiling, tiling, equal_rows(kept), k_mean=means, v_mean=means)
    schedule = profile.sparse_schedule(problem)
    operands = profile.sparse_operands(problem, schedule)

    pairs = 64 * 128 + 64 * 80 + 16 * 80 + 16 * 32
    assert profile.keys_a_query(problem) == pytest.approx(pairs / 160 + 2 * pooled)
    assert profile.steps(operands, problem) == 3 * (2 + pooled)
    rows = profile.loads_alone(problem, profile.shared_arguments(operands, schedule)).flatten() / (2 * DIM)
    assert rows.tolist() == [128 + 4 * pooled, 80 + 4 * pooled, 96 + 4 * pooled, 0]

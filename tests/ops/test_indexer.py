"""The indexer's selection and the true tile mass, against their definitions in float64."""

import itertools
import math

import pytest
import torch

from tests import oracle
from vsa_backend.ops import indexer_topk
from vsa_backend.ops.mass import tile_mass


@pytest.mark.parametrize(
    ("keys", "offsets", "causal"),
    [(45, None, False), (19, None, True), (19, [0, 2, 2, 19], False), (19, [0, 17, 19], True)],
)
def test_indexer_topk(run, monkeypatch, keys, offsets, causal):
    monkeypatch.setattr("vsa_backend.ops.indexer._CHUNK_ELEMENTS", 1000)
    if run.backend == "triton":
        monkeypatch.setattr("vsa_backend.kernels.selection.indexer.MOST_PROGRAMS", 3)
    batch = 2 if keys == 45 else 1
    q, k, weights = run.randn(batch, 19, 3, 24), run.randn(batch, keys, 24), run.randn(batch, 19, 3)
    packing = None if offsets is None else torch.tensor(offsets, device=run.device)

    selection, probabilities = indexer_topk(
        q, k, weights, 4, offsets=packing, causal=causal, backend=run.backend
    )

    for sample, query in itertools.product(range(batch), range(19)):
        products = (q[sample, query].double() @ k[sample].double().T).clamp(min=0)
        scores = weights[sample, query].double() @ products / math.sqrt(24)
        start, end = next(span for span in itertools.pairwise(offsets or [0, keys]) if query < span[1])
        allowed = range(start, query + 1 if causal else end)
        want = sorted(sorted(allowed, key=scores.neg().tolist().__getitem__)[:4])
        padding = 4 - len(want)
        assert selection.indices[sample, query].tolist() == want + [-1] * padding
        assert selection.counts[sample, query] == len(want)
        assert probabilities[sample, query].tolist() == pytest.approx(
            scores[want].softmax(0).tolist() + [0] * padding, abs=1e-5
        )


def test_more_kept_than_there_are_keys(run):
    selection, probabilities = indexer_topk(
        run.randn(1, 1, 1, 8), run.randn(1, 2, 8), run.randn(1, 1, 1), 3, backend=run.backend
    )
    assert selection.indices.tolist() == [[[0, 1, -1]]]
    assert probabilities.sum().item() == pytest.approx(1)


def test_bad_offsets_are_named():
    q = torch.ones(1, 4, 1, 8)
    with pytest.raises(ValueError, match=r"rise from 0 to 4, got \[0, 3\]"):
        indexer_topk(q, q[:, :, 0], q[..., 0], 2, offsets=torch.tensor([0, 3]))


@pytest.mark.parametrize("text_tokens", [0, 5])
def test_tile_mass(run, text_tokens):
    grid = (4, 5, 6)
    q, k = run.randn(2, text_tokens + 120, 2, 64, count=2)
    mask = torch.arange(text_tokens, device=run.device) < torch.tensor([[2], [5]], device=run.device)
    text = {"text_tokens": text_tokens, "text_first": True, "text_mask": mask} if text_tokens else {}

    logits = torch.einsum("bihd,bjhd->bhij", q.double(), k.double()) / 8
    logits[..., :text_tokens].masked_fill_(~mask[:, None, None], -math.inf)
    member = oracle.membership(grid, run.device)
    want = (
        member / member.sum(1, keepdim=True) @ logits.softmax(-1)[..., text_tokens:, text_tokens:] @ member.T
    )
    assert oracle.relative_error(tile_mass(q, k, grid, **text, backend=run.backend), want) < 1e-5

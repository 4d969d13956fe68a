"""`coarse_segments`, `scale`, grouped-query heads, and integers of other types."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounter

from tests import FIXTURES, oracle
from tests.ops.compare import assert_within, errors, kept_mask
from vsa_backend import ops, video_sparse_attention

GRID, TOKENS = (4, 5, 6), 120  # 4 cubes


def test_matches_fastvideos_h3_backend(run):
    """The file holds the output of FastVideo's H3 backend in fp32, with masked SDPA as its kernel."""
    saved = load_file(FIXTURES / "fastvideo_h3.safetensors", device=run.device)
    q, k, v, gate = (saved[name].to(run.dtype) for name in ("q", "k", "v", "gate"))
    options = {"top_k": 3, "gate": gate, "text_tokens": 121, "text_first": True, "backend": run.backend}
    got = video_sparse_attention(q, k, v, (5, 6, 7), coarse_segments=(70, 42, 9), **options)
    assert oracle.relative_error(got, saved["out"]) < 1e-2


def segment_errors(inputs, segments, kept, text_first, backend):
    options = {"text_first": text_first, "coarse_segments": segments}

    def ours(q, k, v, gate):
        return video_sparse_attention(
            q, k, v, GRID, top_k=kept, gate=gate, text_tokens=sum(segments), backend=backend, **options
        )

    def reference(q, k, v, gate):
        return oracle.attention(q, k, v, GRID, kept, gate=gate, **options)

    return errors(ours, reference, inputs, torch.randn_like(inputs[0]))


def test_segments_have_the_oracles_gradients(run):
    inputs = run.randn(1, TOKENS + 75, 1, 64, count=4)
    assert_within(segment_errors(inputs, (66, 0, 9), 2, True, run.backend), run.tolerance)


@given(st.lists(st.integers(0, 130), max_size=4), st.integers(1, 4), st.booleans())
def test_any_segments(segments, kept, text_first):
    inputs = list(torch.randn(4, 2, TOKENS + sum(segments), 2, 8, dtype=torch.float64))
    assert_within(segment_errors(inputs, segments, kept, text_first, "torch"), 1e-9)


def test_segments_compile_to_one_graph():
    q, k, v, gate = torch.randn(4, 1, TOKENS + 75, 1, 8)
    op = partial(video_sparse_attention, top_k=2, gate=gate, text_tokens=75, coarse_segments=(66, 9))
    compiled = torch.compile(op, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q, k, v, GRID), op(q, k, v, GRID))


def test_a_segment_of_one_tile_needs_no_graph_of_its_own():
    def op(q, k, v, gate):
        text = q.shape[1] - TOKENS
        return video_sparse_attention(
            q, k, v, GRID, top_k=2, gate=gate, text_tokens=text, coarse_segments=(text,)
        )

    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, backend=(counter := CompileCounter()))
    for text in 75, 140, 9:
        compiled(*(torch.randn(1, TOKENS + text, 1, 8) for _ in range(4)))
    assert counter.frame_count == 2  # one for the first length, and one for all others


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coarse_segments": (3, 4)}, "sum to text_tokens=8"),
        ({"coarse_segments": (9, -1)}, "sum to text_tokens=8"),
        ({"gate": None}, "needs a gate"),
        ({"text_mask": torch.ones(1, 8).bool()}, "no text_mask"),
        ({"k": torch.zeros(1, 128, 2, 8)}, "2 heads of k and v must divide the 3 heads"),
    ],
)
def test_bad_options_are_named(change, message):
    tensors = dict.fromkeys(("q", "k", "v", "gate"), torch.zeros(1, 128, 3, 8))
    with pytest.raises(ValueError, match=message):
        video_sparse_attention(**tensors | {"grid": GRID, "text_tokens": 8, "coarse_segments": (8,)} | change)


@pytest.mark.parametrize("mode", ["vsa", "pooled", "grouped"])
def test_with_every_tile_kept_scale_and_shared_heads_are_pytorchs(mode):
    q, (k, v) = torch.randn(2, TOKENS, 6, 8), torch.randn(2, 2, TOKENS, 2, 8)
    want = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=0.9, enable_gqa=True)
    got = video_sparse_attention(q, k, v, GRID, sparsity=0, mode=mode, scale=0.9)
    torch.testing.assert_close(got, want.transpose(1, 2))


@pytest.mark.parametrize("mode", ["pooled", "grouped"])
def test_scale_and_shared_heads_have_the_oracles_gradients(run, mode):
    inputs = [run.randn(1, TOKENS, 2, 64), *run.randn(1, TOKENS, 1, 64, count=2)]
    order = ops.group_tokens(2 * inputs[0], inputs[1].repeat(1, 1, 2, 1), backend=run.backend)
    kept = kept_mask(
        2 * inputs[0],
        *(x.repeat(1, 1, 2, 1) for x in inputs[1:]),
        GRID,
        1,
        "grouped",
        run.backend,
        order=order,
    )

    def reference(q, k, v):  # 1/4 is twice the usual scale
        q, k, v = 2 * q, k.expand_as(q), v.expand_as(q)
        if mode == "grouped":
            return oracle.grouped_attention(q, k, v, order.long(), kept)
        return oracle.attention(q, k, v, GRID, 1, mode=mode)

    ours = partial(video_sparse_attention, grid=GRID, top_k=1, mode=mode, scale=1 / 4, backend=run.backend)
    assert_within(errors(ours, reference, inputs, torch.randn_like(inputs[0])), run.tolerance)


def test_top_k_may_be_a_numpy_integer():
    q = torch.randn(1, TOKENS, 1, 8)
    got, want = (video_sparse_attention(q, q, q, GRID, top_k=kept) for kept in (np.int64(2), 2))
    assert torch.equal(got, want)
    assert ops.topk_select(torch.tensor([[1.0, 3, 2]]), np.int64(1)).indices.tolist() == [[1]]


@pytest.mark.parametrize(
    ("limit", "count"), [(70, 6), (2**63 - 1, 36), (torch.tensor(2**63 - 1), 36), (-1, 0)]
)
def test_a_causal_limit_may_be_any_integer(run, limit, count):
    selection = ops.topk_select(torch.tensor([[0.0, 1.0]], device=run.device), 1, backend="torch")
    assert ops.token_table(selection, 100, causal_limit=limit, backend=run.backend)[1].tolist() == [count]

"""`group_tokens`, and `grouped` mode against the oracle given that order."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests import oracle
from tests.ops.compare import (
    assert_within,
    attention_errors,
    attention_pair,
    direct_and_online,
    errors,
    with_grads,
)
from tests.ops.conftest import Runner
from vsa_backend import video_sparse_attention
from vsa_backend.attention import prepared
from vsa_backend.ops import group_tokens
from vsa_backend.ops.stages import Inputs, selection_of
from vsa_backend.torch_backend.attention import sdpa


def grouped(run, **options):
    return partial(video_sparse_attention, mode="grouped", backend=run.backend, **{"top_k": 1} | options)


def is_permutation(order):
    return bool((order.sort().values == torch.arange(order.shape[-1], device=order.device)).all())


def clustered(run, clusters, dim=64):
    """Tokens around `clusters` points of a line, 64 each and shuffled, with each one's cluster."""
    labels = torch.randperm(clusters * 64) // 64
    x = (labels[:, None] - clusters / 2) * torch.randn(dim) / 2 + 0.02 * torch.randn(len(labels), dim)
    return x[None, :, None].to(run.device, run.dtype), labels.to(run.device)


@given(st.integers(1, 700), st.integers(1, 20), st.sampled_from([0.0, 1.0, 1e20]))
def test_the_order_is_a_permutation_on_the_torch_backend(tokens, dim, size):
    order = group_tokens(*torch.randn(2, 2, tokens, 2, dim) * size)
    assert (order.shape, order.dtype) == ((2, 2, tokens), torch.int32)
    assert is_permutation(order)


@pytest.mark.parametrize("side", ["keys", "queries"])
@pytest.mark.parametrize("clusters", [2, 7])
def test_tokens_that_are_alike_share_a_tile(run, clusters, side):
    x, labels = clustered(run, clusters)
    other = run.randn(*x.shape) / 100
    other[:, :, :, 0] = 0
    x, other = (x, x / 8 + other) if side == "keys" else (x / 8 + other, x)
    tiles = labels[group_tokens(other, x, backend=run.backend).long()].view(clusters, 64)
    assert (tiles == tiles[:, :1]).all()


def test_programs_that_share_a_group_give_the_order_of_one(triton, monkeypatch):
    tokens, programs = (40_000, 128) if triton.device == "cuda" else (600, 4)
    q, k = triton.randn(1, tokens, 1, 64, count=2)
    monkeypatch.setattr("vsa_backend.kernels.tiling.grouping.LARGE_GROUP", tokens // 4)
    monkeypatch.setattr("vsa_backend.kernels.tiling.grouping.FULL_GPU", 1)
    want = group_tokens(q, k, backend="triton")
    monkeypatch.setattr("vsa_backend.kernels.tiling.grouping.FULL_GPU", programs)
    assert torch.equal(group_tokens(q, k, backend="triton"), want)


def test_a_channel_that_no_query_reads_does_not_count(run):
    x, labels = clustered(run, 4)
    q, k = x.clone(), x.clone()
    q[..., 0], k[..., 0] = 0, 100 * run.randn(*x.shape[:3])
    k[..., 1], q[..., 1] = 0, 100 * run.randn(*x.shape[:3])
    tiles = labels[group_tokens(q, k, backend=run.backend).long()].view(4, 64)
    assert (tiles == tiles[:, :1]).all()


def test_it_is_far_closer_to_dense_than_cubes_on_scattered_content(run):
    x = 3 * run.randn(8, 64)[torch.randperm(512) // 64][None, :, None] / 4 + run.randn(1, 512, 1, 64) / 8
    v = run.randn(*x.shape)
    dense = sdpa(x.double(), x.double(), v.double())
    pooled = video_sparse_attention(x, x, v, (8, 8, 8), top_k=2, mode="pooled", backend=run.backend)
    assert (
        oracle.relative_error(grouped(run, top_k=2)(x, x, v), dense)
        < oracle.relative_error(pooled, dense) / 2
    )


@pytest.mark.parametrize("text", [None, "first", "last"])
@pytest.mark.parametrize("tokens", [1, 63, 65, pytest.param(4097, marks=pytest.mark.slow)])
def test_awkward_lengths_match_the_oracle(run, tokens, text):
    is_slow = tokens > 4000 and run.device == "cpu"
    if is_slow and text != "first":
        pytest.skip("one form of the longest is enough for a CPU")
    batch, text_tokens = 1 if is_slow else 2, 70 if text else 0
    inputs = run.randn(batch, tokens + text_tokens, 1, 64, count=3)
    keywords = {}
    if text:
        mask = torch.stack([torch.arange(70) % 9 > 0, torch.arange(70) < 3])[:batch].to(run.device)
        keywords = {"text_tokens": 70, "text_first": text == "first", "text_mask": mask}
        for x in inputs[1:]:
            (x[:, :70] if text == "first" else x[:, tokens:])[~mask] = 1e3
    assert is_permutation(group_tokens(*(x[:, :tokens] for x in inputs[:2]), backend=run.backend))
    ours, reference = attention_pair(inputs, None, 1, "grouped", run.backend, **keywords)
    if tokens + text_tokens == 1:  # the gradients of q and k are zero
        is_exact = (run.device, run.dtype) != ("cuda", torch.float32)  # PyTorch's own kernel rounds there
        torch.testing.assert_close(ours(*inputs), inputs[2], **{"rtol": 0, "atol": 0} if is_exact else {})
    else:
        assert_within(errors(ours, reference, inputs, torch.randn_like(inputs[0])), run.tolerance)


@given(st.integers(2, 400), st.integers(0, 70), st.booleans(), st.data())
def test_any_length_on_the_torch_backend(tokens, text_tokens, text_first, data):
    top_k = data.draw(st.integers(1, -(-tokens // 64)))
    inputs = [torch.randn(2, tokens + text_tokens, 2, 6).double() for _ in "qkv"]
    text = {"text_tokens": text_tokens, "text_first": text_first}
    assert_within(attention_errors(inputs, None, top_k, "grouped", "torch", **text), 1e-10)


def unequal_errors(run, queries, keys, top_k, dim=64, text_tokens=0, text_first=False):
    inputs = [run.randn(1, queries + text_tokens, 1, dim), *run.randn(1, keys + text_tokens, 1, dim, count=2)]
    text = {"text_tokens": text_tokens, "text_first": text_first}
    ready = prepared(Inputs(*inputs, mode="grouped", top_k=top_k, backend=run.backend, **text))
    start = text_tokens * text_first
    order, key_order = (
        x[..., start : start + n] - start for x, n in ((ready.order, queries), (ready.order_of_keys, keys))
    )
    kept = selection_of(ready).to_mask()
    assert kept.shape[2:] == (-(-queries // 64), -(-keys // 64))
    reference = partial(
        oracle.grouped_attention, order=order, key_order=key_order, kept=kept, text_first=text_first
    )
    return errors(grouped(run, top_k=top_k, **text), reference, inputs, torch.randn_like(inputs[0]))


@pytest.mark.parametrize(("queries", "keys", "dim", "text_tokens"), [(70, 260, 96, 0), (200, 70, 40, 5)])
def test_keys_of_another_length_and_heads_of_any_size(run, queries, keys, dim, text_tokens):
    assert_within(unequal_errors(run, queries, keys, 1, dim, text_tokens, text_first=True), run.tolerance)


@given(st.integers(1, 300), st.integers(2, 300), st.integers(0, 70), st.booleans(), st.data())
def test_any_two_lengths_on_the_torch_backend(queries, keys, text_tokens, text_first, data):
    run, top_k = Runner("torch", "cpu", torch.float64, 1e-10), data.draw(st.integers(1, -(-keys // 64)))
    assert_within(unequal_errors(run, queries, keys, top_k, 6, text_tokens, text_first), run.tolerance)


def test_each_side_of_two_lengths_is_grouped_by_its_own_content(run):
    (q, query_labels), (k, key_labels) = clustered(run, 2), clustered(run, 4)
    ready = prepared(Inputs(q, k, k, mode="grouped", top_k=1, backend=run.backend))
    for tiles in query_labels[ready.order.long()].view(2, 64), key_labels[ready.key_order.long()].view(4, 64):
        assert (tiles == tiles[:, :1]).all()


def test_a_grid_is_checked_and_changes_nothing(run):
    q, k, v = run.randn(1, 130, 1, 64, count=3)
    assert torch.equal(grouped(run)(q, k, v, (2, 5, 13)), grouped(run)(q, k, v))
    with pytest.raises(ValueError, match="has 120 tokens"):
        grouped(run)(q, k, v, (2, 5, 12))


@pytest.mark.parametrize("fault", ["equal keys", "zero queries", "rank one", "one large channel", "near 200"])
def test_degenerate_inputs(run, fault):
    q, k, v = run.randn(1, 130, 1, 64, count=3)
    if fault == "equal keys":
        k = k[:, :1].expand_as(k)
    elif fault == "zero queries":
        q.zero_()
    elif fault == "rank one":
        k = k[:, :1] * k[..., :1]
    elif fault == "one large channel":
        k[..., 5] *= 100
    else:
        k += 200
    assert is_permutation(group_tokens(q, k, backend=run.backend))
    results = with_grads(grouped(run), [q, k, v], v)
    assert all(x.isfinite().all() for x in results)
    if fault in ("equal keys", "zero queries"):
        assert (
            oracle.relative_error(results[0], v.double().mean(1, keepdim=True).expand_as(v))
            < 2 * run.tolerance
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_head_and_sample(run):
    """Token 0 is among those that the grouping samples, and token 3 is not."""
    q, k, v = run.randn(2, 300, 2, 64, count=3)
    want = grouped(run)(q, k, v)
    k[0, 0, 1, 7] = k[1, 3, 0, 7] = torch.nan
    assert is_permutation(group_tokens(q, k, backend=run.backend))
    got = grouped(run)(q, k, v)
    assert torch.equal(got[0, :, 0], want[0, :, 0])
    assert torch.equal(got[1, :, 1], want[1, :, 1])


def test_each_sample_and_head_is_as_alone_and_no_random_numbers_are_drawn(run):
    q, k, v = run.randn(2, 100, 2, 64, count=3)
    state = torch.get_rng_state()
    order, out = group_tokens(q, k, backend=run.backend), grouped(run)(q, k, v)
    assert torch.equal(torch.get_rng_state(), state)
    alone = [x[1:, :, 1:].clone() for x in (q, k, v)]
    assert torch.equal(group_tokens(*alone[:2], backend=run.backend), order[1:, 1:])
    assert oracle.relative_error(grouped(run)(*alone), out[1:, :, 1:]) < 1e-6


def test_checkpointing_gives_the_same_bits(run):
    *inputs, grad = run.randn(1, 100, 1, 64, count=4)
    again = with_grads(partial(checkpoint, grouped(run), use_reentrant=False), inputs, grad)
    assert all(map(torch.equal, with_grads(grouped(run), inputs, grad), again))


@pytest.mark.slow
def test_a_few_heads_at_a_time_give_the_same_bits(triton, monkeypatch):
    *inputs, grad = triton.randn(1 if triton.device == "cpu" else 2, 75, 3, 64, count=4)
    attention = grouped(triton, text_tokens=5, text_first=True)
    want = with_grads(attention, inputs, grad)
    monkeypatch.setattr("vsa_backend.ops.stages.TILES_A_PASS", 6 * len(grad))
    assert all(map(torch.equal, with_grads(attention, inputs, grad), want))


def test_error_is_within_twice_pytorchs_own_where_the_corrections_are_large(run):
    q, k, v, grad = run.randn(1, 300, 1, 128, count=4)
    inputs = q + 1.5 * q[:, :1], k, v + k
    ours, reference = attention_pair(inputs, None, 2, "grouped", run.backend)
    got, own = errors(ours, reference, inputs, grad), errors(reference, reference, inputs, grad)
    assert_within(got, run.tolerance)
    if run.dtype != torch.float32:
        assert_within([ours / theirs for ours, theirs in zip(got, own, strict=True)], 2)


@pytest.mark.parametrize(("side", "size"), [(1, 1000), (1, 10_000), (0, 1000)])
def test_one_huge_key_or_query_leaves_the_output_within_the_range_of_v(run, side, size):
    inputs = run.randn(1, 200, 1, 64, count=3)
    inputs[2] = inputs[2] + inputs[1]  # values that follow their keys make the first-order term large
    inputs[side][:, 3] *= size
    assert grouped(run)(*inputs).abs().max() < 1.5 * inputs[2].abs().max()


def test_a_shortened_first_order_term_has_the_oracles_gradients(run):
    q, k, v = run.randn(1, 130, 1, 64, count=3)
    inputs = [q * torch.linspace(1, 16, 130).to(q)[:, None, None], k, k + v / 4]
    assert_within(attention_errors(inputs, None, 1, "grouped", run.backend), 5 * run.tolerance)


def test_the_direct_softmax(triton, monkeypatch):
    q, k, v = triton.randn(1, 150, 1, 64, count=3)
    inputs = [q / 2, k, v + k]
    assert not torch.equal(*direct_and_online(grouped(triton), inputs, monkeypatch))
    assert_within(attention_errors(inputs, None, 1, "grouped", "triton"), triton.tolerance)


def test_pointer_path_on_views(triton, pointer_path):
    inputs = triton.randn(1, 150, 3, 2, 64).unbind(2)
    assert_within(attention_errors(inputs, None, 2, "grouped", "triton"), triton.tolerance)

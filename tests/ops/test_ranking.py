"""Which pairs of tiles `grouped` mode keeps, for a sparsity and for a tolerance."""

from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from tests import oracle
from tests.ops.compare import assert_within, errors, kept_mask, with_grads
from tests.ops.conftest import Runner
from vsa_backend import video_sparse_attention
from vsa_backend.attention import attend, prepared
from vsa_backend.error import error_and_share
from vsa_backend.ops import group_tokens
from vsa_backend.ops.backend import implementation
from vsa_backend.ops.stages import Inputs, selection_of
from vsa_backend.ranking import BINS, Ranks
from vsa_backend.torch_backend.attention import sdpa


def uneven(run, tokens, heads=1, batch=1):
    """Tokens along a curve. Along it the queries and values differ more and more, and later heads are sharper."""
    along = torch.linspace(0, 1, tokens)[:, None, None]
    curve = (along * 6 * torch.randn(batch, 1, heads, 64)).cos()
    q, k, v = torch.randn(3, batch, tokens, heads, 64)
    q = (curve + q * along) * torch.arange(1, heads + 1)[:, None]
    return [x.to(run.device, run.dtype) for x in (q, curve + k / 2, curve + v * (0.1 + 3 * along))]


def test_rows_keep_their_best_ranks_and_the_head_its_best_pairs(run):
    q, k, v = uneven(run, 700)
    order = group_tokens(q, k, backend="torch")
    kept = kept_mask(q, k, v, None, 4, "grouped", run.backend, order=order)[0, 0]
    ranks, lengths = oracle.grouped_ranks(q, k, v, order)[0, 0], kept.sum(-1)
    worst_kept, best_dropped = (
        ranks.masked_fill(~kept, torch.inf).amin(-1),
        ranks.masked_fill(kept, -torch.inf).amax(-1),
    )
    assert (lengths.sum(), lengths.min(), lengths.max()) == (4 * 11, 2, 6)
    assert (best_dropped <= worst_kept + 10 * run.tolerance).all()
    one_bin = 2**0.25
    assert (
        best_dropped[lengths < 6].max() - worst_kept[lengths > 2].min()
    ).exp() < one_bin + 10 * run.tolerance


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 40) | st.just(1100),
    tiles=st.integers(1, 50),
    bins=st.sampled_from([1, 3, BINS]),
    data=st.data(),
)
def test_rows_have_the_mean_length_whatever_their_ranks(run, rows, tiles, bins, data):
    top_k = data.draw(st.integers(1, tiles))
    places = torch.randint(bins, (1, 2, rows, tiles, 1)) + data.draw(st.sampled_from([0, BINS - bins]))
    ranks = Ranks(places[..., 0].to(run.device), (places <= torch.arange(BINS)).sum(3).int().to(run.device))
    choices = torch.tensor([[[top_k, tiles]] * 2], dtype=torch.int32, device=run.device)
    lengths = implementation(run.backend).row_lengths(ranks, choices)
    assert torch.equal(lengths.sum(3), rows * choices.long())
    assert top_k / 2 <= lengths[:, :, 0].min() <= lengths[:, :, 0].max() <= min(1.5 * top_k + 0.5, tiles)


def head_errors(got, want):
    return (got - want).norm(dim=(1, 3)) / want.norm(dim=(1, 3))


@pytest.mark.parametrize("tolerance", [0.01, 0.03])
def test_each_head_is_near_its_tolerance_with_its_own_share(tolerance):
    run = Runner("torch", "cpu", torch.float32, 0)
    inputs = Inputs(*uneven(run, 3000, heads=3), mode="grouped", tolerance=round(tolerance * 1e6))
    result = attend(inputs)
    true = head_errors(result.out, sdpa(*inputs[:3]))
    assert ((true > 0.6 * tolerance) & (true < 1.3 * tolerance)).all(), true
    assert result.lengths[0, 0].sum() != result.lengths[0, 2].sum()


@pytest.mark.parametrize("budget", [{"top_k": 2}, {"tolerance": 20_000}])
def test_the_measured_error_is_the_true_one_where_every_query_is_sampled(budget):
    inputs = Inputs(*uneven(Runner("torch", "cpu", torch.float32, 0), 512, heads=3), mode="grouped", **budget)
    result = attend(inputs)
    measured, shares = error_and_share(inputs, result)
    torch.testing.assert_close(measured, head_errors(result.out, sdpa(*inputs[:3])))
    torch.testing.assert_close(shares, selection_of(prepared(inputs)).to_mask().float().mean((2, 3)))


def test_a_tolerance_matches_the_oracle_with_masked_text_and_both_backends_keep_alike(run):
    inputs, mask = uneven(run, 20 + 300), (torch.arange(20) < 7).to(run.device)[None]
    for x in inputs[1:]:
        x[:, 7:20] = 1e3
    text = {"text_tokens": 20, "text_first": True, "text_mask": mask}
    ready = prepared(Inputs(*inputs, mode="grouped", tolerance=20_000, backend=run.backend, **text))
    kept = selection_of(ready).to_mask()
    assert 5 < kept.sum() < 25
    assert torch.equal(kept, selection_of(ready._replace(backend="torch")).to_mask())

    ours = partial(video_sparse_attention, mode="grouped", tolerance=0.02, backend=run.backend, **text)
    reference = partial(
        oracle.grouped_attention, order=ready.order[..., 20:] - 20, kept=kept, text_first=True, text_mask=mask
    )
    assert_within(errors(ours, reference, inputs, torch.randn_like(inputs[0])), run.tolerance)


@pytest.fixture
def quick(run):
    if (run.backend, run.device) == ("triton", "cpu"):
        pytest.skip("the interpreter takes seconds for each head's samples")
    return run


def test_a_head_that_no_share_satisfies_keeps_every_tile(quick):
    q, k, v = quick.randn(1, 300, 1, 64, count=3)
    assert kept_mask(q, k, v, None, 0, "grouped", quick.backend, tolerance=1000).all()


def test_a_tolerance_keeps_each_tiles_own_keys_though_they_rank_low(quick):
    q, k, v = uneven(quick, 900)
    for top_k, tolerance, keeps_them in (3, 0, False), (0, 100_000, True):
        kept = kept_mask(q, -k, v, None, top_k, "grouped", quick.backend, tolerance=tolerance)[0, 0]
        assert kept.sum() <= 3 * 15
        assert kept.diagonal().all() == keeps_them


def test_a_tolerance_holds_with_a_few_outlying_keys(quick):
    torch.manual_seed(3)
    q, k, v = uneven(quick, 3000, heads=3)
    k[:, 3::700] *= 8
    v[:, 3::700] *= 30
    out, lengths = attend(Inputs(q, k, v, mode="grouped", tolerance=30_000, backend=quick.backend))
    assert head_errors(out, sdpa(q.float(), k.float(), v.float())).max() < 0.03
    assert lengths.float().mean() < 8  # of 47


def test_a_tolerance_keeps_the_tiles_of_outliers_in_every_row_forward_and_backward(quick):
    inputs = q, k, _ = uneven(quick, 20 + 900)
    q[..., 0] = 0  # no query sees this channel, so the ranks take no notice of the outliers
    k[:, 500, :, 0] = 40
    k[:, 800, :, 0] = 16  # far enough to count only beside the other
    text = {"text_tokens": 20, "text_first": True}
    ready = prepared(Inputs(*inputs, mode="grouped", tolerance=100_000, backend=quick.backend, **text))
    kept, order = selection_of(ready).to_mask(), ready.order[..., 20:]
    their_tiles = order[0, 0].argsort()[[500 - 20, 800 - 20]] // 64
    assert set(kept[0, 0].all(0).nonzero().flatten().tolist()) == set(their_tiles.tolist())

    ours = partial(video_sparse_attention, mode="grouped", tolerance=0.1, backend=quick.backend, **text)
    reference = partial(oracle.grouped_attention, order=order - 20, kept=kept, text_first=True)
    assert_within(errors(ours, reference, inputs, torch.randn_like(q)), quick.tolerance)


def test_a_batch_with_a_tolerance_equals_its_samples_alone_and_a_nan_stays_in_its_own(quick):
    inputs = uneven(quick, 900, heads=2, batch=3)
    inputs[1][2, 5] = torch.nan
    attention = partial(video_sparse_attention, mode="grouped", tolerance=0.02, backend=quick.backend)
    assert oracle.relative_error(attention(*inputs)[1:2], attention(*(x[1:2] for x in inputs))) < 1e-6


def test_a_tolerance_with_checkpointing_compiling_and_int8(quick):
    inputs, attention = (
        uneven(quick, 500),
        partial(video_sparse_attention, mode="grouped", tolerance=0.02, backend=quick.backend),
    )
    want = with_grads(attention, inputs, inputs[2])
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for function in partial(checkpoint, attention, use_reentrant=False), compiled:
        assert all(map(torch.equal, with_grads(function, inputs, inputs[2]), want))
    assert 0.001 < oracle.relative_error(attention(*inputs, precision="int8"), want[0]) < 0.05

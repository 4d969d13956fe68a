"""Anyone's mask: `Selection.from_mask`, and `block_sparse_attention` with no grid."""

import math
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from tests import oracle
from tests.ops.compare import assert_within, errors, with_grads
from tests.ops.test_int8 import WITH_FP8
from vsa_backend.ops import Selection, block_mean, block_sparse_attention

X = torch.zeros(2, 130, 4, 8)
EYE = torch.eye(3).bool()


def for_tokens(mask, block, tokens):
    rows, columns = (torch.arange(length) // size for length, size in zip(tokens, block, strict=True))
    return mask[..., rows, :][..., columns]


def joined(out, lse):
    """As one tensor, so that one gradient reaches both. Nothing flows back from a query with no key."""
    return torch.cat([out.to(lse.dtype), lse.mT.nan_to_num(neginf=0)[..., None]], -1)


@st.composite
def calls(draw):
    """The shapes of q and k, the block, and a mask."""
    batch, key_heads, group = (draw(st.integers(1, 2)) for _ in range(3))
    tokens = draw(st.tuples(*[st.integers(1, 280)] * 2))
    block = draw(st.tuples(*[st.sampled_from([64, 128, 192])] * 2))
    heads = key_heads * group
    leading = draw(st.sampled_from([(), (heads,), (1, 1), (batch, 1), (1, heads), (batch, heads)]))
    blocks = [math.ceil(length / size) for length, size in zip(tokens, block, strict=True)]
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    mask = torch.rand(*leading, *blocks, generator=random) < 0.7
    return (batch, tokens[0], heads, 64), (batch, tokens[1], key_heads, 64), block, mask


@given(calls())
def test_a_selection_holds_the_tiles_of_its_mask(call):
    (_, queries, *_), (_, keys, *_), block, mask = call
    selection = Selection.from_mask(mask, block, (queries, keys))
    want = for_tokens(mask, block, (queries, keys))[..., ::64, ::64]
    assert torch.equal(selection.to_mask(), want) and torch.equal(selection.counts, want.sum(-1).int())
    assert torch.equal(selection.indices >= 0, torch.arange(want.shape[-1]) < selection.counts[..., None])


def test_values_and_gradients_are_those_of_masked_attention(run):
    is_interpreted = (run.backend, run.device) == ("triton", "cpu")

    @settings(
        max_examples=8 if is_interpreted else 60,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(calls(), st.sampled_from([None, 0.05, 0.25]), st.integers(0, 999))
    def check(call, scale, seed):
        torch.manual_seed(seed)
        q_shape, k_shape, block, mask = call
        tokens, mask = (q_shape[1], k_shape[1]), mask.to(run.device)
        options = {
            "selection": Selection.from_mask(mask, block, tokens),
            "scale": scale,
            "backend": run.backend,
        }
        ours = partial(block_sparse_attention, grid=None, return_lse=True, **options)
        exact = partial(oracle.masked_attention, mask=for_tokens(mask, block, tokens), scale=scale)
        inputs = run.randn(*q_shape), *run.randn(*k_shape, count=2)
        grad = run.randn(*q_shape[:3], 65).double()
        got = with_grads(lambda *x: joined(*ours(*x)), inputs, grad)
        # As in FlashAttention, delta = rowsum(dO * O) is taken from the rounded O. With very few keys, that alone
        # can take float64 past the tolerance. The log-sum-exp's gradient, the last channel, is subtracted from
        # delta, so shifting it gives the reference our delta.
        grad[..., -1] -= (grad * (got[0] - joined(*exact(*inputs))))[..., :-1].sum(-1)
        want = with_grads(lambda *x: joined(*exact(*x)), [x.double() for x in inputs], grad)
        assert_within(list(map(oracle.relative_error, got, want)), run.tolerance)

    check()


@pytest.mark.parametrize("precision", ["native", "int8"])
def test_the_log_sum_exp_is_true_and_a_row_with_no_tile_has_none(run, precision, monkeypatch):
    """INT8 centres the keys, and its direct softmax would sum weights that are 4% too large."""
    monkeypatch.setattr("vsa_backend.problem.SHORT_ROW", 0)
    q, (k, v) = run.randn(1, 130, 2, 64), run.randn(1, 200, 1, 64, count=2)
    mask = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]], device=run.device).bool()
    options = {"precision": precision, "backend": run.backend, "return_lse": True}
    out, lse = block_sparse_attention(q, k + 0.5, v, None, Selection.from_mask(mask), **options)
    want_out, want_lse = oracle.masked_attention(q, k + 0.5, v, for_tokens(mask, (64, 64), (130, 200)))
    assert not out[:, 64:128].any() and torch.equal(lse.isneginf(), want_lse.isneginf())
    assert oracle.relative_error(out, want_out) < (WITH_FP8 if precision == "int8" else run.tolerance)
    assert (lse - want_lse).nan_to_num().abs().mean() < 0.01


def test_the_log_sum_exp_alone_has_gradients(run):
    inputs, mask = run.randn(1, 130, 1, 64, count=3), EYE.to(run.device)
    ours = partial(
        block_sparse_attention, grid=None, selection=Selection.from_mask(mask), backend=run.backend
    )
    exact = partial(oracle.masked_attention, mask=for_tokens(mask, (64, 64), (130, 130)))
    found = errors(lambda *x: ours(*x, return_lse=True)[1], lambda *x: exact(*x)[1] + 0 * x[2].sum(), inputs)
    assert_within(found, run.tolerance)


@pytest.mark.parametrize("masks_text", [False, True])
def test_a_broadcast_mask_serves_cubes_with_text_and_pooled_keys(run, masks_text):
    grid, text_mask = (
        (5, 4, 9),
        torch.arange(5, device=run.device) < torch.tensor([[2], [5]], device=run.device),
    )
    mask, text = (
        torch.rand(2, 1, 6, 6, device=run.device) < 0.4,
        {"text_mask": text_mask if masks_text else None},
    )

    def ours(q, k, v):
        pooled = tuple(block_mean(x[:, :180], grid, backend="torch") for x in (k, v))
        options = {"pooled": pooled, "text_tokens": 5, "scale": 0.25, "backend": run.backend}
        return block_sparse_attention(q, k, v, grid, Selection.from_mask(mask), **options, **text)

    def exact(q, k, v):
        k, v = (x.expand_as(q) for x in (k, v))
        return oracle.attention(2 * q, k, v, grid, mask, mode="pooled", **text)

    inputs = run.randn(2, 185, 2, 64), *run.randn(2, 185, 1, 64, count=2)
    assert oracle.relative_error(ours(*inputs), exact(*inputs)) < run.tolerance


def test_broadcasting_copies_nothing(triton):
    from vsa_backend.kernels.attention.schedule import forward_schedule
    from vsa_backend.problem import SparseProblem
    from vsa_backend.tiles import Tiling

    selection = Selection.from_mask(EYE.to(triton.device).expand(2, 4, 3, 3))
    assert selection.counts.shape == (2, 4, 3) and selection.indices.untyped_storage().nbytes() == 4 * 3 * 3
    x = triton.randn(2, 192, 4, 64)
    plan = forward_schedule(SparseProblem(x, x, x, Tiling((192,)), Tiling((192,)), selection)).plan
    assert plan.entries.numel() == 3 * 3


def test_nothing_reads_a_value_on_the_host():
    """A fake tensor has none."""
    with FakeTensorMode():
        x, selection = torch.empty(1, 130, 2, 8), Selection.from_mask(torch.empty(2, 2).bool(), 128, 130)
        by_hand = Selection(selection.indices, selection.counts)
        assert block_sparse_attention(x, x, x, None, by_hand).shape == x.shape


@pytest.mark.parametrize("run", ["torch", pytest.param("triton-bf16", marks=pytest.mark.gpu)], indirect=True)
def test_compiles_to_one_graph_for_any_length(run):
    def layer(q, k, mask):
        selection = Selection.from_mask(mask, (128, 64), (q.shape[1], k.shape[1]))
        return joined(*block_sparse_attention(q, k, k, None, selection, scale=0.2, return_lse=True))

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys, blocks in (150, 140, (2, 3)), (300, 250, (3, 4)):
        inputs, grad = (run.randn(1, queries, 2, 64), run.randn(1, keys, 1, 64)), run.randn(1, queries, 2, 65)
        mask = torch.rand(blocks, device=run.device) < 0.6
        got, want = (with_grads(partial(each, mask=mask), inputs, grad) for each in (compiled, layer))
        assert_within(list(map(oracle.relative_error, got, want)), run.tolerance)


def lists(*rows):
    return Selection(torch.tensor(rows).int(), torch.full([len(rows)], len(rows[0])).int())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"selection": EYE}, "from_mask makes one"),
        ({"selection": Selection.from_mask(EYE.expand(3, 3, 3))}, r"here \(2, 4, 3\)"),
        ({"selection": Selection.from_mask(EYE[None, None, None])}, "may be 1, or left out"),
        ({"selection": Selection.from_mask(EYE.to("meta"))}, "on meta"),
        ({"selection": Selection.from_mask(EYE[:2, :2], 128)}, "are for 4 and 4. .*`tokens`"),
        ({"k": X[:, :64], "v": X[:, :64]}, "k has 1 tiles"),
        ({"k": X[:, :64], "v": X[:, :64], "grid": 130}, "k must be like q"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, "3 heads of k and v must divide"),
        ({"v": X[:, :64]}, "v must be like"),
        (dict.fromkeys("qkv", X.transpose(1, 2)), r"transpose\(1, 2\)"),
        ({"selection": lists([0], [1], [3])}, "neither a key tile nor -1"),
        ({"selection": lists([0], [-2], [2])}, "neither a key tile nor -1"),
        ({"selection": lists([0, -1], [1, 1], [2, 0]), "grid": 130}, "an index twice"),
        ({"precision": "fp8"}, "precision must be"),
        ({"precision": "int8", "q": X.clone().requires_grad_()}, "has no gradients"),
    ],
)
def test_a_wrong_call_is_named(change, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        block_sparse_attention(
            **{"q": X, "k": X, "v": X, "grid": None, "selection": Selection.from_mask(EYE)} | change
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((EYE.float(),), "bool tensor"),
        ((EYE[0],), r"\[..., query blocks, key blocks\]"),
        ((EYE, (64, 96)), "multiples of 64"),
        *[((EYE, bad), "block must be a positive integer") for bad in (0, 64.0, (64, 64, 64))],
        ((EYE, 128, (300, 400)), "need a mask of 3 x 4 blocks"),
    ],
)
def test_a_wrong_mask_is_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Selection.from_mask(*arguments)

"""`precision="int8"`, against the float64 oracle."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.compare import attention_pair, with_selector
from tests.oracle import relative_error
from vsa_backend import video_sparse_attention
from vsa_backend.torch_backend.quantise import hadamard

# On noise, fp8's three bits of mantissa cost about 0.035, and int8 alone about 0.012.
WITH_FP8, WITHOUT_FP8 = 0.05, 0.02
GRID, TOKENS = (5, 6, 9), 270  # two whole tiles, ten partial ones, and bundles
MODES = ["vsa", "pooled", "grouped"]


def error(inputs, mode, backend, grid=GRID, top_k=3, **text):
    _, reference = attention_pair(inputs, grid, top_k, mode, backend, **text)
    q, k, v, *gate = inputs
    got = video_sparse_attention(
        q,
        k,
        v,
        grid,
        top_k=top_k,
        gate=gate[0] if gate else None,
        mode=mode,
        backend=backend,
        precision="int8",
        **text,
    )
    assert got.dtype == q.dtype
    return relative_error(got, reference(*(x.double() for x in inputs)))


@pytest.mark.parametrize(("mode", "dim"), [("vsa", 128), ("pooled", 64), ("grouped", 64)])
def test_each_mode_is_rounded_and_close(run, mode, dim):
    inputs = run.randn(1, TOKENS, 2, dim, count=4 if mode == "vsa" else 3)
    assert 0.005 < error(inputs, mode, run.backend) < WITH_FP8


@pytest.mark.parametrize(
    ("mode", "top_k", "text_first"), [("vsa", 3, True), ("grouped", 2, False), ("grouped", 5, True)]
)
def test_masked_text_sets_no_scale(run, mode, top_k, text_first):
    """With 5 tiles kept this is dense attention."""
    inputs, mask = run.randn(2, TOKENS + 20, 1, 64, count=3), torch.arange(20) < torch.tensor([[7], [20]])
    hidden = slice(7, 20) if text_first else slice(TOKENS + 7, None)
    for x in inputs[1:]:
        x[0, hidden] = 30_000
    text = {"text_tokens": 20, "text_first": text_first, "text_mask": mask.to(run.device)}
    assert error(inputs, mode, run.backend, top_k=top_k, **text) < WITH_FP8


@pytest.mark.parametrize("budget", [{"top_k": 2}, {"sparsity": 0}])
def test_keys_of_another_length_with_padded_heads(run, budget):
    q, (k, v) = run.randn(1, 70, 1, 48), run.randn(1, TOKENS, 1, 48, count=2)
    attention = partial(video_sparse_attention, q, k, v, mode="grouped", backend=run.backend, **budget)
    assert 0.005 < relative_error(attention(precision="int8"), attention()) < WITH_FP8


def test_a_gpu_without_fp8_keeps_weights_and_values_in_16_bits(triton, pointer_path):
    assert 0.005 < error(triton.randn(1, TOKENS, 1, 64, count=3), "pooled", "triton") < WITHOUT_FP8


def test_fp8_without_tma(triton, monkeypatch):
    if triton.device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    monkeypatch.setattr("vsa_backend.kernels.launch.architecture", lambda device: 89)
    assert WITHOUT_FP8 < error(triton.randn(1, TOKENS, 1, 64, count=3), "vsa", "triton") < WITH_FP8


def test_offsets_and_a_large_channel_cost_little(run):
    """Without the means removed or the rotation, each would take most of INT8's range."""
    q, k, v = run.randn(1, TOKENS, 1, 64, count=3)
    k[..., 5] *= 8
    q[..., 5] /= 8
    v[..., 9] *= 1000
    k, v = k + 20, v + 50
    _, reference = attention_pair([q, k, v], GRID, 3, "vsa", run.backend)
    got = video_sparse_attention(q, k, v, GRID, top_k=3, backend=run.backend, precision="int8") - 50
    want = reference(q.double(), k.double(), v.double()) - 50
    allowed = 0.06 if run.dtype != torch.bfloat16 else 0.3  # bf16 rounds an output near 50 to a quarter
    assert relative_error(got[..., :9], want[..., :9]) < allowed


@pytest.mark.parametrize(("mode", "top_k"), [("vsa", 11), ("grouped", 3)])
def test_values_that_no_sample_foretells_are_not_clipped(run, mode, top_k):
    """Tokens 19 and 38 are not among those sampled. In one head they are huge, and alone in using a channel."""
    q, k, v = run.randn(1, TOKENS, 2, 64, count=3)
    v[:, :, 1, 0] = 0
    v[:, [19, 38], 1, :2] = v.new_tensor([[1, 5000], [2, 2000]])
    _, reference = attention_pair([q, k, v], GRID, top_k, mode, run.backend)
    got = video_sparse_attention(q, k, v, GRID, top_k=top_k, mode=mode, backend=run.backend, precision="int8")
    want = reference(q.double(), k.double(), v.double())
    for channels in 0, 1, slice(2, None):
        assert relative_error(got[..., 1, channels], want[..., 1, channels]) < 2 * WITH_FP8


@pytest.mark.parametrize("mode", ["pooled", "grouped"])
def test_equal_keys_give_the_mean_of_v_and_zeros_stay_finite(run, mode):
    q, v = run.randn(1, TOKENS, 1, 64, count=2)
    options = {"top_k": 2, "mode": mode, "backend": run.backend, "precision": "int8"}
    got = video_sparse_attention(q, torch.ones_like(q), v + 1, GRID, **options)
    assert relative_error(got, (v + 1).mean(1, keepdim=True).expand_as(v)) < 0.01
    assert not video_sparse_attention(0 * q, 0 * q, 0 * v, GRID, **options).any()


def test_the_separate_stages_round_too(triton):
    q, k, v = triton.randn(1, TOKENS, 1, 64, count=3)
    options = {"grid": GRID, "top_k": 3, "mode": "vsa", "backend": "triton"}
    want = video_sparse_attention(q, k, v, precision="int8", **options)
    assert torch.equal(with_selector(q, k, v, int8=True, **options), want)


@given(
    st.tuples(*[st.integers(1, 9)] * 3),
    st.sampled_from(MODES),
    st.sampled_from([16, 24, 40]),
    st.integers(0, 70),
)
def test_any_grid_and_head_size(grid, mode, dim, text_tokens):
    inputs = list(torch.randn(3, 1, torch.Size(grid).numel() + text_tokens, 2, dim))
    assert error(inputs, mode, "torch", grid, top_k=1, text_tokens=text_tokens) < WITH_FP8


def test_the_rotation_spreads_a_channel_evenly():
    rotation = hadamard(64, torch.zeros(()))
    torch.testing.assert_close(rotation @ rotation, torch.eye(64))
    torch.testing.assert_close(rotation.abs(), torch.full((64, 64), 1 / 8))


def test_gradients_and_unknown_precisions_are_refused():
    q, k, v = torch.randn(3, 1, TOKENS, 1, 16)
    with pytest.raises(ValueError, match="'int8', or 'native'"):
        video_sparse_attention(q, k, v, GRID, precision="fp8")
    with pytest.raises(RuntimeError, match="no gradients"):
        video_sparse_attention(q, k, v.requires_grad_(), GRID, precision="int8")
    with torch.no_grad():
        assert video_sparse_attention(q, k, v, GRID, precision="int8").shape == q.shape


@pytest.mark.parametrize("sparsity", [0, 0.7])
def test_it_compiles_whole(sparsity):
    def attend(q, k, v):
        return video_sparse_attention(q, k, v, mode="grouped", sparsity=sparsity, precision="int8")

    inputs = torch.randn(3, 1, TOKENS, 1, 16)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend="aot_eager")(*inputs), attend(*inputs))


@pytest.mark.parametrize("mode", ["pooled", "grouped"])
def test_pooled_keys_fill_more_than_one_step(run, mode):
    if run.backend == "triton" and run.device == "cpu" and mode == "grouped":
        pytest.skip("too slow for the interpreter")
    grid = (1, 1, 4 * 65) if mode == "pooled" else (1, 65, 64)  # 65 tiles
    assert error(run.randn(1, torch.Size(grid).numel(), 1, 64, count=3), mode, run.backend, grid) < WITH_FP8


@pytest.mark.parametrize(("mode", "top_k"), [("vsa", 5), ("grouped", 3)])
def test_long_rows_keep_e4m3(run, monkeypatch, mode, top_k):
    """On Hopper they take two whole tiles a step. These rows have odd and even numbers of them, or none."""
    monkeypatch.setattr("vsa_backend.problem.LONG_ROW", 0)
    assert error(run.randn(1, TOKENS, 1, 64, count=3), mode, run.backend, top_k=top_k) < WITH_FP8


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [300, 512])
def test_long_rows_lose_nothing_in_their_sums(triton, top_k):
    """Values that follow their keys add up, which is what a truncated sum gets wrong."""
    field = triton.randn(1, 32, 1, 1, 128).expand(-1, -1, 1024, -1, -1).flatten(1, 2)
    q, k = ((x + field) / 2**0.5 for x in triton.randn(1, 32 * 1024, 1, 128, count=2))
    attend = partial(video_sparse_attention, q, k, k.flip(3), mode="grouped", top_k=top_k)
    assert relative_error(attend(precision="int8"), attend()) < 0.015

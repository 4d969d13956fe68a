"""`video_sparse_attention` against the oracle: outputs and gradients."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils.checkpoint import checkpoint

from tests import FIXTURES, oracle
from tests.ops.compare import (
    assert_within,
    attention_errors,
    attention_pair,
    direct_and_online,
    errors,
    with_grads,
    with_selector,
)
from vsa_backend import video_sparse_attention
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.attention import sdpa

modes = pytest.mark.parametrize("mode", ["vsa", "pooled"])


def inputs_for(run, grid, mode, batch=1, heads=1, dim=64, text_tokens=0):
    return run.randn(batch, math.prod(grid) + text_tokens, heads, dim, count=4 if mode == "vsa" else 3)


def test_matches_fastvideo(run):
    """The file holds inputs and results of fastvideo-kernel 0.3.2's CUDA kernel on an H100."""
    saved = load_file(FIXTURES / "fastvideo_ragged.safetensors", device=run.device)

    def ours(q, k, v, gate):
        return video_sparse_attention(q, k, v, (5, 6, 7), top_k=3, gate=gate, backend=run.backend)

    got = with_grads(ours, [saved[name].to(run.dtype) for name in ("q", "k", "v", "gate")], saved["grad_out"])
    want = [saved[name] for name in ("out", "grad_q", "grad_k", "grad_v", "grad_gate")]
    assert_within(list(map(oracle.relative_error, got, want)), 1e-2)


@modes
@pytest.mark.parametrize(("batch", "heads", "dim"), [(2, 2, 64), (1, 1, 128)])
def test_error_is_within_twice_pytorchs_own(run, mode, batch, heads, dim):
    grid = (5, 4, 11)
    inputs = inputs_for(run, grid, mode, batch, heads, dim)
    ours, reference = attention_pair(inputs, grid, 3, mode, run.backend)
    grad = torch.randn_like(inputs[0])
    got, own = errors(ours, reference, inputs, grad), errors(reference, reference, inputs, grad)
    assert_within(got, run.tolerance)
    if run.dtype != torch.float32:
        assert_within([ours / theirs for ours, theirs in zip(got, own, strict=True)], 2)


@modes
def test_pointer_path(triton, pointer_path, mode):
    grid = (4, 5, 9)
    assert_within(attention_errors(inputs_for(triton, grid, mode), grid, 3, mode, "triton"), triton.tolerance)


@modes
def test_awkward_grids_in_one_process(run, mode):
    for grid in [(3, 5, 7), (4, 4, 12), (4, 12, 4)]:
        assert_within(
            attention_errors(inputs_for(run, grid, mode), grid, 2, mode, run.backend), run.tolerance
        )


@modes
@pytest.mark.slow
def test_one_frame_with_more_tiles_than_a_step_holds(run, mode):
    grid = (1, 18, 50)  # 65 tiles
    inputs = inputs_for(run, grid, mode)
    ours, reference = attention_pair(inputs, grid, 4, mode, run.backend)
    if run.backend == "triton" and run.device == "cpu" and mode == "vsa":  # the interpreter is slow
        assert oracle.relative_error(ours(*inputs), reference(*(x.double() for x in inputs))) < run.tolerance
    else:
        assert_within(errors(ours, reference, inputs, torch.randn_like(inputs[0])), run.tolerance)


def test_one_token(run):
    q, k, v, gate = inputs_for(run, (1, 1, 1), "vsa")
    out = video_sparse_attention(q, k, v, (1, 1, 1), gate=gate, backend=run.backend)
    assert oracle.relative_error(out, v.double() * (1 + gate.double())) < run.tolerance


@given(st.tuples(*[st.integers(1, 9)] * 3), st.sampled_from(["vsa", "pooled"]), st.data())
def test_any_grid_on_the_torch_backend(grid, mode, data):
    top_k = data.draw(st.integers(1, Tiling(grid).video_tiles))
    inputs = [torch.randn(2, math.prod(grid) + 2, 2, 6).double() for _ in range(4 if mode == "vsa" else 3)]
    text = {"text_tokens": 2, "text_first": data.draw(st.booleans())}
    assert_within(attention_errors(inputs, grid, top_k, mode, "torch", **text), 1e-10)


@modes
def test_sparsity_zero_is_sdpa(run, mode):
    q, k, v = inputs_for(run, (5, 5, 5), "pooled")
    out = video_sparse_attention(q, k, v, (5, 5, 5), sparsity=0, mode=mode, backend=run.backend)
    assert torch.equal(out, sdpa(q, k, v))


def test_sparsity_zero_still_adds_the_coarse_term(run):
    inputs = inputs_for(run, (5, 5, 5), "vsa")
    assert_within(attention_errors(inputs, (5, 5, 5), 8, "vsa", run.backend), run.tolerance)


@modes
def test_padding_takes_no_weight(run, mode):
    zeros = torch.zeros(1, 125, 1, 64, device=run.device, dtype=run.dtype)
    ones = zeros + 1
    gate = ones if mode == "vsa" else None
    out = video_sparse_attention(
        zeros, zeros, ones, (5, 5, 5), top_k=3, gate=gate, mode=mode, backend=run.backend
    )
    want = ones if gate is None else 2 * ones
    torch.testing.assert_close(out, want, rtol=0, atol=1e-6 if run.dtype == torch.float32 else 0)


@modes
def test_very_negative_logits(run, mode):
    """A padded key, at logit 0, would outweigh every real one by e^128."""
    grid = (5, 6, 7)
    inputs = inputs_for(run, grid, mode)
    inputs[:2] = torch.full_like(inputs[0], 4), torch.full_like(inputs[0], -4)
    ours, reference = attention_pair(inputs, grid, 3, mode, run.backend)
    grad = torch.randn_like(inputs[0])
    got, want = with_grads(ours, inputs, grad), with_grads(reference, [x.double() for x in inputs], grad)
    # All keys are alike, so q's true gradient is zero: hold it to the scale of k's.
    assert got.pop(1).double().norm() <= run.tolerance * want[2].norm()
    want.pop(1)
    assert_within(list(map(oracle.relative_error, got, want)), max(run.tolerance, 1e-4))


@modes
def test_big_logits(run, mode):
    grid = (8, 8, 8)
    inputs = inputs_for(run, grid, mode)
    inputs[:2] = 16 * inputs[0], 16 * inputs[1]
    assert_within(attention_errors(inputs, grid, 3, mode, run.backend), 5e-2)


@modes
@pytest.mark.parametrize(
    ("queries", "keys", "size", "all_online"),
    [
        (0, 0, 0, False),
        (slice(None), slice(None), 64, True),
        (slice(None), 1, 64, True),
        (1, slice(None), -64, False),
    ],
    ids=["moderate", "all high", "one high key", "one low query"],
)
def test_logits_within_and_beyond_the_direct_softmax(
    triton, monkeypatch, mode, queries, keys, size, all_online
):
    """Token 1 is not among those sampled, so the programs that meet it have to start again."""
    grid = (4, 5, 9)
    q, k, *_ = inputs = inputs_for(triton, grid, mode)
    q[..., 0] = k[..., 0] = 0
    q[:, queries, :, 0], k[:, keys, :, 0] = size, 16
    ours, reference = attention_pair(inputs, grid, 3, mode, "triton")
    got, online = direct_and_online(ours, inputs, monkeypatch)
    assert oracle.relative_error(got, reference(*(x.double() for x in inputs))) < triton.tolerance
    assert torch.equal(got, online) == all_online


@pytest.mark.parametrize("layout", ["fused", "heads first", "sliced channels", "shared by the batch"])
def test_any_strides(run, layout):
    grid = (4, 4, 9)
    if layout == "fused":
        inputs = run.randn(2, 144, 4, 2, 64).unbind(2)
    elif layout == "heads first":
        inputs = [x.transpose(1, 2) for x in run.randn(2, 2, 144, 64, count=4)]
    elif layout == "sliced channels":
        inputs = [x[..., 1::2] for x in run.randn(2, 144, 2, 128, count=4)]
    else:
        inputs = [x.expand(2, -1, -1, -1) for x in run.randn(1, 144, 2, 64, count=4)]
    broadcast_grad = inputs[0].new_ones(()).expand(inputs[0].shape)  # as `out.sum().backward()` gives
    assert_within(
        errors(*attention_pair(inputs, grid, 2, "vsa", run.backend), inputs, broadcast_grad), run.tolerance
    )


@pytest.mark.parametrize(("mode", "text_first"), [("vsa", False), ("pooled", True)])
def test_joint_text_masked_per_sample(run, mode, text_first):
    grid, text_tokens = (4, 4, 9), 70
    inputs = inputs_for(run, grid, mode, batch=2, text_tokens=text_tokens)
    mask = torch.stack([torch.arange(text_tokens) < 3, torch.arange(text_tokens) % 9 > 0]).to(run.device)
    text = Tiling(grid, text_tokens, text_first).text
    for x in inputs[1:3]:
        x[:, text][~mask] = 1e3
    keywords = {"text_tokens": text_tokens, "text_first": text_first, "text_mask": mask}
    for top_k in 1, 3:
        assert_within(attention_errors(inputs, grid, top_k, mode, run.backend, **keywords), run.tolerance)


def test_joint_text_unmasked(run):
    inputs = inputs_for(run, (4, 4, 9), "pooled", batch=2, text_tokens=64)
    assert_within(
        attention_errors(inputs, (4, 4, 9), 1, "pooled", run.backend, text_tokens=64), run.tolerance
    )


def test_autocast_casts_as_sdpa_does(run):
    dtype = torch.bfloat16 if run.dtype == torch.float32 else run.dtype
    inputs = [x.float() for x in inputs_for(run, (4, 4, 9), "vsa")]
    ours, _ = attention_pair([x.to(dtype) for x in inputs], (4, 4, 9), 2, "vsa", run.backend)
    with torch.autocast(run.device, dtype):
        out = ours(*inputs)
    assert out.dtype == dtype
    assert torch.equal(out, ours(*(x.to(dtype) for x in inputs)))


def test_the_default_dtype_changes_nothing(run):
    inputs = inputs_for(run, (4, 5, 7), "pooled")
    ours, _ = attention_pair(inputs, (4, 5, 7), 2, "pooled", run.backend)
    want = ours(*inputs)
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert torch.equal(ours(*inputs), want)
    finally:
        torch.set_default_dtype(torch.float32)


def test_checkpointing_with_two_grids_before_one_backward(run):
    def layer(x, grid, sparsity, mode):
        gate = x if mode == "vsa" else None
        return video_sparse_attention(
            x, x, x, grid, sparsity=sparsity, gate=gate, mode=mode, backend=run.backend
        )

    def model(x, call):
        return call(layer, x, (4, 4, 9), 0.5, "vsa") + call(layer, x, (9, 4, 4), 0.7, "pooled")

    x, grad = run.randn(1, 144, 1, 64, count=2)
    with torch.inference_mode():  # nothing made here may be reused in training
        layer(x, (4, 4, 9), 0.5, "vsa")
    plain = with_grads(lambda x: model(x, lambda f, *args: f(*args)), [x], grad)
    again = with_grads(lambda x: model(x, lambda *args: checkpoint(*args, use_reentrant=False)), [x], grad)
    assert all(map(torch.equal, plain, again))


@pytest.mark.parametrize(("mode", "tensors"), [("vsa", 3), ("vsa", 4), ("pooled", 3)])
def test_a_selection_made_outside_the_op_gives_the_same(triton, mode, tensors):
    *inputs, grad = triton.randn(2, 5 * 4 * 6 + 9, 1, 64, count=tensors + 1)
    options = {
        "grid": (5, 4, 6),
        "top_k": 2,
        "mode": mode,
        "backend": "triton",
        "text_tokens": 9,
        "text_first": True,
    }
    fused = with_grads(
        lambda q, k, v, gate=None: video_sparse_attention(q, k, v, gate=gate, **options), inputs, grad
    )
    staged = with_grads(partial(with_selector, **options), inputs, grad)
    assert torch.equal(fused[0], staged[0])
    assert_within(list(map(oracle.relative_error, fused, staged)), triton.tolerance)


@pytest.mark.parametrize(("mode", "tensors"), [("vsa", 4), ("pooled", 3)])
def test_small_tiles_share_a_program_in_twos_threes_and_fours(triton, mode, tensors):
    grid = (2, 6, 27)  # seven tiles of 32 tokens in a row, and seven of 16
    inputs = triton.randn(1, math.prod(grid), 1 if triton.device == "cpu" else 2, 64, count=tensors)
    assert_within(attention_errors(inputs, grid, 5, mode, "triton"), triton.tolerance)

"""What only a real GPU can show: sizes, memory, repeatability and synchronisation."""

import math
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests import oracle
from tests.ops.compare import assert_within, attention_errors, with_grads
from vsa_backend import video_sparse_attention
from vsa_backend.ops import block_mean, rms_norm
from vsa_backend.torch_backend.attention import sdpa

pytestmark = pytest.mark.gpu
modes = pytest.mark.parametrize("mode", ["vsa", "grouped", "pooled"])
budgets = pytest.mark.parametrize("mode", ["vsa", "grouped", "pooled", "tolerance"])


def randn(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.randn(shape, device=device, dtype=dtype)


def layer(q, k, v, gate=None, *, grid, mode=None):
    if mode == "tolerance":
        return video_sparse_attention(q, k, v, mode="grouped", tolerance=0.3)
    mode = mode or ("pooled" if gate is None else "vsa")
    return video_sparse_attention(q, k, v, grid, gate=gate, mode=mode)


def inputs_for(grid, mode, heads=2, dim=128, **keywords):
    return [randn(1, math.prod(grid), heads, dim, **keywords) for _ in range(4 if mode == "vsa" else 3)]


def extra_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@modes
@pytest.mark.parametrize("top_k", [40, 280])
def test_hundreds_of_ragged_tiles(mode, top_k):
    grid = (9, 26, 55)  # 294 tiles of eight shapes
    top_k = min(top_k, 200) if mode == "grouped" else top_k  # of 202
    assert_within(attention_errors(inputs_for(grid, mode, heads=1), grid, top_k, mode, "triton"), 1e-2)


@budgets
def test_two_runs_give_identical_bits(mode):
    grid = (21, 30, 52)
    inputs = inputs_for(grid, mode)
    inputs[0] += 0.5
    inputs[1][:, :400] += 0.5  # so that some key tiles are hot
    first, second = (with_grads(partial(layer, grid=grid, mode=mode), inputs, inputs[2]) for _ in range(2))
    assert all(map(torch.equal, first, second))


@budgets
def test_no_host_synchronisation(mode):
    inputs = inputs_for((5, 9, 13), mode)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_grads(partial(layer, grid=(5, 9, 13), mode=mode), inputs, inputs[2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)


def test_a_new_resolution_compiles_nothing(monkeypatch):
    import triton

    def step(grid):
        for mode in "vsa", "grouped", "pooled", "tolerance":
            inputs = inputs_for(grid, mode)
            with_grads(partial(layer, grid=grid, mode=mode), inputs, inputs[2])

    step((5, 21, 23))  # enough tokens for both forms of the halving kernel
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
    )
    for grid in (16, 16, 16), (1, 30, 52), (21, 45, 80):
        step(grid)
    assert compiled == []


def test_offsets_past_two_to_the_31():
    """The last head of a fused projection equals the same head copied out."""
    grid = (41, 45, 80)
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB")
    q, k, v = randn(1, math.prod(grid), 3, 40, 128).unbind(2)
    assert q.stride(1) * q.shape[1] > 2**31
    whole = with_grads(partial(layer, grid=grid), [q, k, v, v], q)
    alone = with_grads(partial(layer, grid=grid), [x[:, :, -1:].clone() for x in (q, k, v, v)], q[:, :, -1:])
    for got, want in zip(whole, alone, strict=True):
        assert oracle.relative_error(got[:, -4000:, -1:], want[:, -4000:]) < 1e-2
    grouped = partial(layer, grid=grid, mode="grouped")
    alone = with_grads(grouped, [x[:, :, -1:].clone() for x in (q, k, v)], q[:, :, -1:])
    for got, want in zip(with_grads(grouped, [q, k, v], q), alone, strict=True):
        assert oracle.relative_error(got[:, -4000:, -1:], want[:, -4000:]) < 1e-2
    weight = randn(128)
    assert torch.equal(rms_norm(v, weight)[:, -9:], rms_norm(v[:, -9:].clone(), weight))
    assert torch.equal(block_mean(v, grid)[:, :, -1:], block_mean(v[:, :, -1:].clone(), grid))


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.bfloat16, 96)])
def test_inputs_beyond_the_kernels_are_right_with_a_warning(dtype, dim):
    with pytest.warns(UserWarning, match="slower torch backend"):
        got = attention_errors(
            inputs_for((5, 6, 7), "vsa", dim=dim, dtype=dtype), (5, 6, 7), 3, "vsa", "auto"
        )
    assert_within(got, 1e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    inputs = inputs_for((5, 6, 7), "vsa", device="cuda:1")
    assert_within(attention_errors(inputs, (5, 6, 7), 3, "vsa", "triton"), 1e-2)


def test_overhead_over_dense_is_flat_in_depth_under_checkpointing():
    grid = (13, 30, 45)

    def peak(attention, layers):
        def step():
            x = randn(1, math.prod(grid), 2, 128).requires_grad_()
            for _ in range(layers):
                x = checkpoint(attention, x, x, x, use_reentrant=False)
            x.sum().backward()

        step()
        return extra_bytes(step)

    shallow, deep = (peak(partial(layer, grid=grid), layers) - peak(sdpa, layers) for layers in (2, 8))
    assert deep <= shallow + 2**21  # the allocator rounds to 2 MiB


def test_the_torch_backend_needs_memory_linear_in_tokens():
    def peak(frames):
        inputs = inputs_for((frames, 32, 32), "pooled")
        attention = partial(video_sparse_attention, grid=(frames, 32, 32), backend="torch")
        return extra_bytes(lambda: with_grads(attention, inputs, inputs[2]))

    peak(4)
    assert peak(64) <= 4.4 * peak(16)

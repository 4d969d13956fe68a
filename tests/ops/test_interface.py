"""Errors, the choice of backend, and the contracts of custom ops."""

import math
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests import ROOT, oracle
from tests.ops.compare import assert_within, with_grads, with_selector
from vsa_backend import ops, video_sparse_attention
from vsa_backend.ops import backend
from vsa_backend.ops.mass import tile_mass

GRID = (4, 4, 5)
X = torch.zeros(1, 80, 2, 8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[({"sparsity": bad}, "share of tiles dropped") for bad in (90, -0.1, 1, math.nan, "0.5")],
        ({"sparsity": 0.5, "top_k": 1}, "not both"),
        *[({"top_k": bad}, "top_k must be an integer from 1 to .* 2") for bad in (0, 3, 1.0)],
        ({"grid": (4, 4, 4)}, r"grid \(4, 4, 4\) has 64 tokens, but .* has 80"),
        *[({"grid": bad}, "three positive integers") for bad in (80, (8, 10), (-4, -4, 5), (4.0, 4, 5))],
        ({"mode": "sparse"}, "'vsa' or 'pooled'"),
        ({"mode": "pooled", "gate": X}, "takes no gate"),
        ({"mode": "grouped", "gate": X}, "takes no gate"),
        ({"grid": None}, "mode='vsa' needs grid="),
        ({"grid": None, "mode": "grouped", "text_tokens": 80}, "leaves no video"),
        (
            dict.fromkeys("qkv", torch.zeros(1, 12, 2048, 8)) | {"grid": None, "mode": "grouped"},
            r"transpose\(1, 2\)",
        ),
        ({"tolerance": 0.1}, "needs mode='grouped'"),
        *[
            ({"mode": "grouped", "tolerance": 0.1, name: 1}, "without sparsity")
            for name in ("sparsity", "top_k")
        ],
        *[
            ({"mode": "grouped", "tolerance": bad}, "relative error, from")
            for bad in (0, 5, math.nan, "0.1", True)
        ],
        ({"backend": "cuda"}, "'auto', 'triton' or 'torch'"),
        ({"q": X[0]}, r"\[batch, tokens, heads, head_dim\]"),
        ({"v": X.half()}, "v must be like q"),
        ({"gate": X[..., :1]}, "gate must be like q"),
        ({"grid": (4, 4, 4), "text_tokens": 16, "text_mask": torch.ones(1, 80).bool()}, "text_mask must be"),
        ({"grid": (4, 4, 4), "text_tokens": 16, "text_mask": torch.ones(1, 16)}, "text_mask must be bool"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        video_sparse_attention(**{"q": X, "k": X, "v": X, "grid": GRID} | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.Selection(torch.zeros(2, 1).long(), torch.ones(2).int()), "int32"),
        (lambda: ops.Selection(torch.zeros(2, 1).int(), torch.ones(3).int()), "one number for each row"),
        (
            lambda: ops.block_sparse_attention(X, X, X, GRID, ops.topk_select(torch.ones(1, 2, 3, 3), 1)),
            "counts",
        ),
        (
            lambda: ops.block_sparse_attention(X, X, X, GRID, ops.topk_select(torch.ones(1, 2, 2, 3), 1)),
            "2 tiles",
        ),
        (lambda: ops.rms_norm(X, torch.ones(5)), r"\(16,\) to normalise across heads"),
        (lambda: ops.rope(X, torch.ones(70, 8), torch.ones(70, 8)), "70 rows"),
        (lambda: ops.rope(X, torch.ones(80, 4), torch.ones(80, 4)), "cos and sin must be"),
        (lambda: ops.token_table(ops.topk_select(torch.ones(1, 2), 1), 100, page_size=4), "go together"),
    ],
)
def test_bad_arguments_to_stages_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("dtype", "dim", "reason"), [(torch.float32, 64, "float32"), (torch.float16, 96, "has 96")]
)
def test_what_the_kernels_do_not_cover_warns_once_or_raises(monkeypatch, dtype, dim, reason):
    monkeypatch.setattr(backend, "device_obstacle", lambda device: None)
    gpu = torch.device("cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        assert [backend.choose_backend("auto", gpu, dtype, dim) for _ in range(3)] == ["torch"] * 3
    assert len(caught) == 1
    assert reason in str(caught[0].message)
    with pytest.raises(RuntimeError, match=reason):
        backend.choose_backend("triton", gpu, dtype, dim)


def test_the_op_needs_neither_triton_nor_diffusers():
    program = """
import sys
sys.modules["triton"] = None
import torch
from vsa_backend import video_sparse_attention
x = torch.randn(1, 80, 1, 64).half()
assert video_sparse_attention(x, x, x, (4, 4, 5)).isfinite().all() and "diffusers" not in sys.modules
video_sparse_attention(x, x, x, (4, 4, 5), backend="triton")
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=environment)
    assert "Triton is not installed" in result.stderr.splitlines()[-1]


class NoGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


def test_an_output_that_gets_no_gradient_passes_none_on(run):
    def layer(x):
        return NoGradient.apply(video_sparse_attention(x, x, x, (1, 2, 5), top_k=1, backend=run.backend)) + x

    x, grad = run.randn(1, 10, 1, 64, count=2)
    assert torch.equal(with_grads(layer, [x], grad)[1], grad)


class Calls(TorchDispatchMode):
    """Records each call of one of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "vsa":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.slow
def test_opcheck_on_every_call_of_a_training_step(run):
    def layer(x, weight):
        q = ops.rms_norm(x, weight, rotary=(cos, cos), backend=run.backend)
        gated = video_sparse_attention(q, x, x, (1, 2, 5), top_k=1, gate=x, backend=run.backend)
        dropped = video_sparse_attention(gated, x, x, (1, 2, 5), top_k=1, backend=run.backend)
        pooled = video_sparse_attention(dropped, x, x, (1, 2, 5), top_k=1, mode="pooled", backend=run.backend)
        dense = video_sparse_attention(pooled, x, x, (1, 2, 5), top_k=2, gate=x, backend=run.backend)
        return with_selector(dense, x, x, x, grid=(1, 2, 5), top_k=1, mode="vsa", backend=run.backend)

    x, cos = run.randn(1, 10, 1, 64), run.randn(10, 64)
    with Calls() as recorded:
        with_grads(layer, [x, run.randn(64)], x)
        selection = ops.topk_select(run.randn(1, 2, 2), 1, backend=run.backend)
        ops.reverse_index(selection, backend=run.backend)
        ops.token_table(selection, 100, backend=run.backend)
        ops.indexer_topk(x[:, :2], x[:, :, 0], x[:, :2, :, 0], 2, backend=run.backend)
        tile_mass(x, x, (1, 2, 5), backend=run.backend)
        video_sparse_attention(x, x, x, mode="grouped", precision="int8", backend=run.backend)
        long = run.randn(1, 70, 1, 64)
        with_grads(
            partial(video_sparse_attention, top_k=1, mode="grouped", backend=run.backend), [long] * 3, long
        )

    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("vsa::")}
    names.discard("vsa::admit_sparse_call")  # `sparse_sdpa` registers it, and its tests compile it
    only_kernels = {name for name in names if "flash" in name and run.backend == "torch"}
    assert {op.name() for op, _ in recorded.calls} == names - only_kernels
    distinct = {
        (op, tuple(arg if isinstance(arg, bool) else arg is None for arg in args)): args
        for op, args in recorded.calls
    }
    # Both backends share an op's registration, so the slow interpreter need only show that its results have the
    # shapes of the fake ones, and change no input.
    is_interpreted = (run.backend, run.device) == ("triton", "cpu")
    checks = {"test_utils": ("test_schema", "test_faketensor")} if is_interpreted else {}
    for (op, _), args in distinct.items():
        differentiable = not any(
            word in op.name() for word in ("backward", "select", "top", "mass", "group_", "eight")
        )

        def leaf(tensor, differentiable=differentiable):
            is_table = tensor.shape == (1, 10, 1, 64) and tensor.data_ptr() == cos.data_ptr()
            return (
                tensor.detach()
                .clone()
                .requires_grad_(differentiable and tensor.is_floating_point() and not is_table)
            )

        torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, args), **checks)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_compiles_to_one_graph(run, mode, dynamic):
    if (run.backend, run.device) == ("triton", "cpu") and not dynamic:
        pytest.skip("both backends trace alike, so one form is enough for the interpreter")

    def layer(x, sparsity):
        grid, q = x.shape[1:4], x.flatten(1, 3)
        options = {"grid": grid, "gate": q} if mode == "vsa" else {"text_tokens": 3}
        return video_sparse_attention(q, q, q, sparsity=sparsity, mode=mode, backend=run.backend, **options)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for grid, sparsity in ((3, 4, 7), 0.7), ((4, 3, 11), 0.5):
        x = run.randn(1, *grid, 1, 64)
        got, want = (
            with_grads(partial(f, sparsity=sparsity), [x], x.flatten(1, 3)) for f in (compiled, layer)
        )
        assert_within(
            list(map(oracle.relative_error, got, want)), 1e-6 if run.backend == "torch" else run.tolerance
        )


@pytest.mark.parametrize(
    ("machine", "advice"),
    [("whole", None), ("no compiler", "needs a C compiler"), ("no Python.h", "python3-dev")],
)
def test_whether_triton_can_build_is_decided_by_building(machine, advice, tmp_path, monkeypatch):
    """There is no gcc on the PATH. Any compiler that Triton uses counts, as triton-windows' own would."""
    build = pytest.importorskip("triton.runtime.build")
    compiler = tmp_path / "cc"
    script = "exit 1" if machine == "no Python.h" else f'PATH="{os.environ["PATH"]}" exec cc "$@"'
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    for name, value in {"PATH": "", "TRITON_CACHE_DIR": tmp_path / "cache", "CC": compiler}.items():
        monkeypatch.setenv(name, str(value))
    if machine == "no compiler":
        monkeypatch.delenv("CC")
    if hasattr(build, "_find_compiler"):  # newer Tritons remember the compiler
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    assert str(advice) in str(backend.build_obstacle())

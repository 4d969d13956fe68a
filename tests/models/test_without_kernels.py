"""On a GPU where the kernels cannot run, nothing is slower than stock. The CPU plays that GPU."""

import runpy
import subprocess
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests import ROOT
from tests.comfyui import test_node
from tests.models import cases, intercepted_cases
from tests.models.cases import make, run
from tests.models.outside import MyTransformer
from tests.tiny import tiny_wan_pipeline
from vsa_backend import Family, _internal, apply_vsa, register_family, sparse_sdpa
from vsa_backend.models import families, measure_error, settings_of
from vsa_backend.ops import backend

DENSE = "Attention stays dense"


@contextmanager
def without_kernels(*expected):
    """Inside, the warnings must be these, once each."""
    with (
        mock.patch.object(backend, "is_gpu", lambda device: True, create=True),
        mock.patch.object(backend, "device_obstacle", lambda device: "install this"),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        warnings.filterwarnings("ignore", "This video has fewer|VSAAttnProcessor on its own|In CPU autocast")
        yield
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(messages) == len(expected), messages
    assert all(text in said and "install this" in said for text, said in zip(expected, messages, strict=True))


@pytest.mark.parametrize("case", [*cases.FAMILIES, "chronoedit", "mochi", "ltx-2"])
def test_stock_weights_give_stock_bits(case):
    model, inputs = make(case) if case in cases.CASES else intercepted_cases.make(case)
    stock = run(model, inputs)
    with without_kernels(DENSE):
        apply_vsa(model, precision="int8")
        assert torch.equal(run(model, inputs), stock)


def test_a_pipeline_warns_once_and_keeps_its_settings_and_the_torch_backend_is_sparse(sparse_calls):
    pipe = tiny_wan_pipeline()
    stock = cases.generate(pipe, 2)
    apply_vsa(pipe, mode="pooled", sparsity=0.7)
    settings, config = settings_of(pipe), dict(pipe.transformer.config)
    with without_kernels(DENSE):
        apply_vsa(pipe)
        assert torch.equal(cases.generate(pipe, 2), stock)
        with measure_error(pipe) as rows:
            cases.generate(pipe, 2)
    assert [row.share_kept for row in rows] == [1] * 4
    assert (settings_of(pipe), dict(pipe.transformer.config), sparse_calls) == (settings, config, [])
    with without_kernels():
        apply_vsa(pipe, backend="torch")
        cases.generate(pipe, 2)
    assert sparse_calls


def test_a_model_that_was_asked_to_be_dense_gets_no_warning():
    model, inputs = make()
    apply_vsa(model, sparsity=0)
    with without_kernels():
        run(model, inputs)


@pytest.mark.parametrize("mode", ["auto", "vsa"])
def test_the_processor_alone_is_stock_without_gates(mode):
    model, inputs = make()
    stock = run(model, inputs)
    cases.set_bare_processor(model, mode=mode)
    with without_kernels(DENSE):
        assert torch.equal(run(model, inputs), stock)


def test_a_layer_that_does_not_state_its_head_size_is_dense(monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    members = {"name": "Mine", "blocks": "layers", "attention": "self_attn", "text": "first"}
    register_family(MyTransformer, type("Mine", (Family,), members)())
    model, inputs = MyTransformer(), (torch.randn(1, 16, *cases.GRID), torch.randn(1, 7, 16))
    for block in model.layers:
        del block.self_attn.heads
    stock = model(*inputs)
    apply_vsa(model)
    with without_kernels(DENSE):
        torch.testing.assert_close(model(*inputs), stock)


def test_gated_weights_keep_their_attention_without_simulated_int8():
    model, inputs = make()
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    want = run(model, inputs)
    apply_vsa(model, precision="int8")
    with without_kernels("much slower than dense attention"):
        assert torch.equal(run(model, inputs), want)


def test_a_compiled_model_is_dense_and_warns():
    model, inputs = make()
    stock = run(model, inputs)
    apply_vsa(model)
    torch.compiler.reset()
    with without_kernels(DENSE):
        got = run(torch.compile(model, backend="eager", fullgraph=True), inputs)
    torch.compiler.reset()
    torch.testing.assert_close(got, stock)


def test_sparse_sdpa_and_the_node_leave_the_call_to_stock():
    x = torch.randn(3, 1, 1, 256, 8)
    attention = sparse_sdpa(min_tokens=1, precision="int8")(F.scaled_dot_product_attention)
    with without_kernels(DENSE):
        assert all(torch.equal(attention(*x), F.scaled_dot_product_attention(*x)) for _ in range(2))
    options = test_node.forward_options(test_node.patched(), block_index=1)
    with without_kernels(DENSE):
        assert [test_node.call(options) for _ in range(2)] == [test_node.DENSE] * 2


@pytest.mark.parametrize(
    ("backend_name", "mode", "device", "dtype", "head_dim", "reason"),
    [
        ("auto", "grouped", "cuda", torch.float16, 96, None),
        ("auto", "pooled", "cuda", torch.float16, 96, "has 96"),
        ("auto", "grouped", "cuda", torch.float16, 256, "has 256"),
        ("auto", "grouped", "cuda", torch.float32, 64, "float32"),
        ("auto", "vsa", "cuda", torch.float32, 64, None),
        ("torch", "grouped", "cuda", torch.float32, 64, None),
        ("auto", "grouped", "cpu", torch.float32, 64, None),
    ],
)
def test_which_inputs_run_dense_on_a_good_gpu(
    backend_name, mode, device, dtype, head_dim, reason, monkeypatch
):
    monkeypatch.setattr(backend, "device_obstacle", lambda device: None)
    got = _internal.dense_reason(backend_name, mode, torch.device(device), dtype, head_dim)
    assert got is None if reason is None else reason in got


@pytest.mark.parametrize(
    ("device", "hip", "capability", "reason"),
    [("mps", None, None, "is mps"), ("cuda", "7.0", None, "ROCm"), ("cuda", None, (7, 5), "Ampere")],
)
def test_a_gpu_that_triton_would_not_help_is_not_told_to_install_it(
    device, hip, capability, reason, monkeypatch
):
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "RTX 2080")
    assert reason in backend.device_obstacle.__wrapped__(torch.device(device))


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (None, "pip install triton-windows"),
        (ImportError("DLL load failed"), "pip install triton-windows"),
        (RuntimeError("Failed to find C compiler"), "Build Tools"),
        (subprocess.CalledProcessError(1, "cc"), "include and libs"),
    ],
)
def test_windows_is_told_its_own_steps(failure, advice):
    build = mock.Mock(compile_module_from_src=mock.Mock(side_effect=failure))
    with (
        mock.patch.dict(sys.modules, {"triton.runtime.build": build}),
        mock.patch.object(backend, "find_spec", lambda name: failure),
        mock.patch.object(sys, "platform", "win32"),
    ):
        assert advice in backend.build_obstacle()


def test_every_module_loads_on_a_torch_without_distributed(monkeypatch):
    """Such a build has the package `torch.distributed`, but none of the modules in it can be imported."""
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    for name in [name for name in sys.modules if name.startswith("torch.distributed.")]:
        monkeypatch.setitem(sys.modules, name, None)
    files = [file for file in (ROOT / "vsa_backend").rglob("*.py") if b"distributed" in file.read_bytes()]
    assert [runpy.run_path(file) for file in files]
    model, inputs = make()
    apply_vsa(model)
    assert run(model, inputs).isfinite().all()

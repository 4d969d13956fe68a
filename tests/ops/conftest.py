from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec

import pytest
import torch


@dataclass(frozen=True)
class Runner:
    """One way to run the ops, with the relative L2 error that its dtype allows."""

    backend: str
    device: str
    dtype: torch.dtype
    tolerance: float

    def randn(self, *shape, count=None):
        if count is None:
            return torch.randn(shape).to(self.device, self.dtype)
        return [self.randn(*shape) for _ in range(count)]


@pytest.fixture(scope="package", autouse=True)
def lighter_interpreter():
    """Half of the interpreter's time goes to overflow checks that only debug mode reads, and to remaking types."""
    if torch.cuda.is_available() or find_spec("triton") is None:
        yield
        return
    from triton.language import block_type, uint64
    from triton.runtime import interpreter

    builder, numpy_dtype, blocks = interpreter.interpreter_builder, cache(interpreter._get_np_dtype), {}

    def block_of(scalar, shape):
        key = scalar.name, *shape
        return blocks.get(key) or blocks.setdefault(key, block_type(scalar, shape))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(builder, "get_block_ty", block_of)
        patch.setattr(block_type, "with_element_ty", lambda block, scalar: block_of(scalar, block.shape))
        patch.setattr(
            interpreter, "_get_np_dtype", lambda x: numpy_dtype(uint64 if x.scalar.is_ptr() else x.scalar)
        )
        yield


def _triton_runner(dtype=torch.float16):
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"  # the interpreter runs on the CPU
    return Runner("triton", device, dtype, 2e-3 if dtype == torch.float16 else 1e-2)


@pytest.fixture
def poisoned():
    """New tensors start as NaN, or as the largest integer, so that an element left unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["torch", "triton", pytest.param("triton-bf16", marks=pytest.mark.gpu)])
def run(request, poisoned):
    if request.param == "torch":
        return Runner("torch", "cuda" if torch.cuda.is_available() else "cpu", torch.float32, 1e-5)
    return _triton_runner(torch.bfloat16 if request.param == "triton-bf16" else torch.float16)


@pytest.fixture
def triton(poisoned):
    return _triton_runner(torch.bfloat16 if torch.cuda.is_available() else torch.float16)


@pytest.fixture
def pointer_path(monkeypatch):
    """Launch as on an A100, which has no TMA."""
    monkeypatch.setattr("vsa_backend.kernels.launch.architecture", lambda device: 80)

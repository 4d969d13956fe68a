from dataclasses import dataclass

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

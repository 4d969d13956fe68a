import pytest
import torch
import torch.nn.functional as F

from tests.oracle import relative_error
from vsa_backend.ops.fused_pixels import add_norm_silu


@pytest.mark.parametrize("channels", [3, 96, 192])
@pytest.mark.parametrize("steps", ["norm", "total", "total norm", "residual total", "residual total norm"])
def test_each_step_is_done_only_if_asked_for(run, channels, steps):
    x, residual = run.randn(2, 3, 3, channels, count=2)  # 18 pixels: the last program is not full
    bias, gamma = (vector.float() for vector in run.randn(channels, count=2))
    x[0, 0, 0], residual[0, 0, 0] = -bias, 0  # a sum of zero has no norm to divide by
    before, window = x.clone(), x.new_full((4, *x.shape[1:]), 7)
    summed = x.double() + bias + (residual if "residual" in steps else 0)

    add_norm_silu(
        x, bias, residual if "residual" in steps else None, total=x if "total" in steps else None,
        backend=run.backend, **{"gamma": gamma, "activated": window[1:3]} if "norm" in steps else {},
    )  # fmt: skip

    assert relative_error(x, summed if "total" in steps else before) <= run.tolerance
    assert (window[::3] == 7).all()
    if "norm" in steps:
        expected = F.silu(F.rms_norm(summed, [channels], gamma.double(), 1e-30))
        assert relative_error(window[1:3], expected) <= run.tolerance


@pytest.mark.gpu
def test_offsets_past_32_bits():
    x = torch.ones(2**31 // 96 + 32, 96, dtype=torch.bfloat16, device="cuda")
    add_norm_silu(x, torch.ones(96, device="cuda"), total=x)
    assert x.aminmax() == (2, 2)

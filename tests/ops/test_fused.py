"""The work between the products of Wan's block and decoder, against PyTorch's own functions in float64."""

import pytest
import torch
from torch.nn import functional

from tests.oracle import relative_error
from vsa_backend.ops import fused

BOTH = fused.Forms(wide=True, rounded=True)


@pytest.fixture(autouse=True)
def on_the_runners_backend(run, monkeypatch):
    monkeypatch.setattr(fused, "has_kernels", lambda x: run.backend == "triton")


def supported(forms, run):
    has_fp8 = run.device == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
    return forms if has_fp8 else fused.WIDE


def assert_rows(rows, want, forms, run):
    assert rows.wide.shape[:-1] == want.shape[:-1]
    if forms.wide:
        assert relative_error(rows.wide, want) < run.tolerance
    if not forms.rounded:
        assert rows.rounded.numel() == 0
        return
    want = want.flatten(0, -2)
    largest = want.abs().amax(1, keepdim=True)
    assert relative_error(rows.scales, largest / 448) < run.tolerance
    # E4M3 has three bits of mantissa, and its least step is 2^-9.
    half_step = torch.maximum(want.abs() / 16, largest / 448 / 1024)
    assert ((rows.rounded.double() * rows.scales - want).abs() <= 1.01 * half_step).all()


@pytest.mark.parametrize(
    ("rows", "columns", "has_bias", "rank"),
    [(17, 48, True, 0), (1, 1040, False, 0), (130, 144, True, 40), (3, 16, False, 1)],
)
def test_scale_product(run, rows, columns, has_bias, rank):
    x, bias = run.randn(rows, columns), run.randn(columns) if has_bias else None
    row_scales, column_scales = run.randn(rows, 1).float(), run.randn(columns, 1).float()
    want = row_scales.double() * x.double() * column_scales.double().T + (bias.double() if has_bias else 0)
    update = None
    if rank:
        update = fused.Update(run.randn(rows, 3 + rank)[:, 3:], run.randn(rank, columns).T, 0.25)
        want += update.low_rank.double() @ update.up.double().T / 4
    got = fused.scale_product(x, row_scales, column_scales, bias, update)
    assert relative_error(got, want) < run.tolerance


@pytest.mark.parametrize(
    ("gate", "adds", "keep", "shift", "forms", "timesteps"),
    [
        (None, False, False, 0, fused.ROUNDED, (2, 1)),
        (2, False, False, None, BOTH, (1, 1)),
        (2, True, True, 3, fused.WIDE, (2, 3)),
        (None, True, True, 3, fused.WIDE, (1, 1)),
        (5, False, True, None, fused.Forms(), (1, 3)),
    ],
)
def test_add_and_norm(run, gate, adds, keep, shift, forms, timesteps):
    forms = supported(forms, run) if any(forms) else forms
    x, y, z = (each.mT + 1 for each in run.randn(2, 96, 3, count=3))  # strided, as VACE's tokens are
    table, (weight, bias) = run.randn(1, 6, 96).float(), run.randn(2, 96).float()
    timestep = run.randn(*timesteps, 6, 96).expand(2, 3, -1, -1)
    vectors = fused.Vectors(table, timestep, weight, bias)
    terms = fused.Sum(x, None if gate is None else y, gate or 0, z if adds else None)
    total, rows = fused.add_and_norm(terms, vectors, fused.Norm(forms, 0.1, shift), keep=keep)

    modulations = (table.double() + timestep).unbind(2)
    want = x.double() + (0 if gate is None else y * modulations[gate]) + adds * z
    assert relative_error(total.x, want) < run.tolerance if keep else total is terms
    scale, offset = (weight, bias) if shift is None else (1 + modulations[shift + 1], modulations[shift])
    assert_rows(rows, functional.layer_norm(want, (96,), eps=0.1) * scale + offset, forms, run)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize(("forms", "in_place"), [(BOTH, False), (fused.WIDE, True), (fused.ROUNDED, True)])
def test_gelu(run, forms, in_place):
    forms = supported(forms, run)
    x = run.randn(2, 2, 600) * 2  # three pieces, of which the last is partial
    x[0, 0, -2:] = torch.tensor([-6e4, 30])
    before = x.clone()
    rows = fused.gelu(x, forms, in_place=in_place)
    assert_rows(rows, functional.gelu(before.double(), approximate="tanh"), forms, run)
    assert rows.wide is x if in_place and forms.wide else torch.equal(x, before)


def test_each_row_is_rounded_on_its_own_scale(run):
    forms = supported(BOTH, run)
    x = run.randn(1, 600, 4).mT * torch.tensor([0, 1e-3, 1, 1e3]).to(run.device, run.dtype)[:, None]
    rows = fused.as_rows(x, forms)
    assert rows.wide is x
    assert_rows(rows, x.double(), forms, run)


@pytest.mark.gpu
def test_rows_past_the_reach_of_32_bit_offsets(run):
    if run.backend != "triton":
        pytest.skip("only the kernels compute offsets")
    x = run.randn(1, 1, 1536).repeat(1, 2**31 // 1536 + 2, 1)
    x[0, -1] *= 2
    table = torch.zeros(1, 6, 1536, device=x.device)
    want = x[:, -1:].double() * 2
    vectors = fused.Vectors(table, table.expand(*x.shape[:2], -1, -1))
    x = fused.add_and_norm(fused.Sum(x, plain=x), vectors)[0].x
    got = fused.gelu(x, fused.WIDE, in_place=True).wide[:, -1:]
    assert relative_error(got, functional.gelu(want, approximate="tanh")) < run.tolerance


@pytest.mark.parametrize("channels", [3, 96, 192])
@pytest.mark.parametrize("steps", ["norm", "total", "total norm", "residual total", "residual total norm"])
def test_each_of_the_decoders_steps_is_done_only_if_asked_for(run, channels, steps):
    x, residual = run.randn(2, 3, 3, channels, count=2)  # 18 pixels: the last program is not full
    bias, gamma = (vector.float() for vector in run.randn(channels, count=2))
    x[0, 0, 0], residual[0, 0, 0] = -bias, 0  # a sum of zero has no norm to divide by
    before, window = x.clone(), x.new_full((4, *x.shape[1:]), 7)
    summed = x.double() + bias + (residual if "residual" in steps else 0)

    fused.add_norm_silu(
        x, bias, residual if "residual" in steps else None, total=x if "total" in steps else None,
        **{"gamma": gamma, "activated": window[1:3]} if "norm" in steps else {},
    )  # fmt: skip

    assert relative_error(x, summed if "total" in steps else before) <= run.tolerance
    assert (window[::3] == 7).all()
    if "norm" in steps:
        expected = functional.silu(functional.rms_norm(summed, [channels], gamma.double(), 1e-30))
        assert relative_error(window[1:3], expected) <= run.tolerance


@pytest.mark.gpu
def test_the_decoders_offsets_pass_32_bits(monkeypatch):
    monkeypatch.undo()
    x = torch.ones(2**31 // 96 + 32, 96, dtype=torch.bfloat16, device="cuda")
    fused.add_norm_silu(x, torch.ones(96, device="cuda"), total=x)
    assert x.aminmax() == (2, 2)

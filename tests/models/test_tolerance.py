"""Tolerances and ramps in a model, and `measure_error`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import FIXTURES
from tests.models import cases
from tests.models.cases import generate, make, run
from tests.tiny import tiny_wan_pipeline
from vsa_backend import Ramp, VSAAttnProcessor, apply_vsa, load_vsa, save_vsa
from vsa_backend.config import Settings, Step, budget_for
from vsa_backend.models import layer, measure_error, settings_of


def test_a_sparsity_and_a_tolerance_replace_each_other_and_only_a_fixed_sparsity_brings_dense_steps():
    pipe = tiny_wan_pipeline()
    for given_now, want in [
        ({"tolerance": 0.1}, (None, 0.1, 0)),
        ({"dense_layers": 0}, (None, 0.1, 0)),
        ({"sparsity": 0.5}, (0.5, None, 0.2)),
        ({"sparsity": Ramp(0.5, 0.9)}, (Ramp(0.5, 0.9), None, 0)),
        ({"tolerance": "0.02:0.1", "dense_fraction": 0.4}, (None, Ramp(0.02, 0.1), 0.4)),
    ]:
        apply_vsa(pipe, **given_now)
        found = settings_of(pipe)
        assert (found.sparsity, found.tolerance, found.dense_fraction) == want


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(10, 900), st.integers(10, 900), st.integers(2, 50))
def test_a_ramp_joins_its_ends_by_equal_factors(first, last, steps):
    def budgets(sparsity, tolerance):
        chosen = Settings(sparsity, "grouped", 0, 0, "auto", tolerance=tolerance)
        return [budget_for(chosen, 0, Step(number, steps)) for number in range(steps)]

    tolerances = [budget.tolerance for budget in budgets(None, Ramp(first / 1000, last / 1000))]
    kept = [budget.top_k(10**6) for budget in budgets(Ramp(1 - first / 1000, 1 - last / 1000), None)]
    for values in tolerances, kept:
        assert (values[0], values[-1]) == (first * 1000, last * 1000)
        factors = [after / before for before, after in itertools.pairwise(values)]
        assert max(factors) == pytest.approx(min(factors), rel=1e-3)


def test_a_ramp_runs_through_both_experts_and_stays_at_its_end_outside_the_loop():
    pipe = tiny_wan_pipeline(boundary_ratio=0.95)
    apply_vsa(pipe, sparsity=Ramp(0.75, 0), mode="pooled")
    with measure_error(pipe) as rows:
        generate(pipe, steps=3)
        with pytest.warns(UserWarning, match="stays at its last value"):
            run(pipe.transformer, cases.inputs_for("wan", pipe.transformer))
    assert (pipe.scheduler.timesteps >= 950).sum() == 1
    assert [(row.step, row.layer) for row in rows] == list(itertools.product([0, 1, 2, None], [0, 1]))
    assert [row.share_kept for row in rows] == [1, 0.25, 1, 0.5, 1, 1, 1, 1]


@pytest.mark.parametrize("precision", ["native", "int8"])
def test_the_measured_error_is_that_of_the_layers_output_with_joint_text(monkeypatch, precision):
    """The video has fewer tokens than the sample, so the measure should be close to the whole error."""
    errors, attend = [], layer.attend

    def spy(x, **options):
        result = attend(x, **options)
        q, k, v = (y.double().transpose(1, 2) for y in (x.q, x.k, x.v))
        exact = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)[:, x.text_tokens :]
        errors.append((result.out[:, x.text_tokens :] - exact).norm(dim=(1, 3)) / exact.norm(dim=(1, 3)))
        return result

    monkeypatch.setattr(layer, "attend", spy)
    model, inputs = make("cogvideox-5b", num_layers=1, batch=2)
    shares = []
    for tolerance in (0.15, 0.4):
        apply_vsa(model, tolerance=tolerance, dense_layers=0, precision=precision)
        with measure_error(model) as rows:
            run(model, inputs)
        (row,), want = rows, errors.pop()
        assert (row.error, row.worst_error) == pytest.approx(
            (want.mean().item(), want.max().item()), rel=0.05
        )
        assert row.worst_head == want.amax(0).argmax()
        assert row.worst_error < 2 * tolerance
        shares.append(row.share_kept)
    assert 1 > shares[0] > shares[1]


def test_measuring_needs_apply_vsa_and_does_not_nest():
    model, _ = make()
    with pytest.raises(ValueError, match="call apply_vsa"), measure_error(model):
        pass
    apply_vsa(model)
    with measure_error(model), pytest.raises(ValueError, match="already measuring"), measure_error(model):
        pass


def test_a_processor_takes_a_tolerance_and_no_ramp():
    (model, inputs), (applied, _) = make(num_layers=1), make(num_layers=1)
    cases.set_bare_processor(model, tolerance=0.1)
    apply_vsa(applied, tolerance=0.1, dense_layers=0)
    assert torch.equal(run(model, inputs), run(applied, inputs))
    apply_vsa(model)
    assert settings_of(model).tolerance == 0.1
    with pytest.raises(ValueError, match="give it to apply_vsa"):
        VSAAttnProcessor(sparsity=Ramp(0.5, 0.9))
    with pytest.raises(ValueError, match="needs mode 'grouped'"):
        VSAAttnProcessor(tolerance=0.1, mode="pooled")


@pytest.mark.parametrize(
    ("chosen", "version"),
    [({"tolerance": 0.1}, 2), ({"sparsity": Ramp(0.6, 0.95)}, 2), ({"sparsity": 0.6}, 1)],
)
def test_saved_models_and_adapters_keep_them(tmp_path, chosen, version):
    (model, _), (adapted, _) = make(), make()
    apply_vsa(model, **chosen)
    model.save_pretrained(tmp_path)
    save_vsa(model, tmp_path)
    loaded = WanTransformer3DModel.from_pretrained(tmp_path)
    apply_vsa(loaded)
    apply_vsa(adapted, tolerance=0.5)
    load_vsa(adapted, tmp_path)
    assert settings_of(loaded) == settings_of(adapted) == settings_of(model)
    for name in "config.json", "vsa_adapter.json":
        assert f'"format_version": {version}' in (tmp_path / name).read_text()


def test_an_adapter_of_format_version_2_loads():
    model, _ = make()
    load_vsa(model, FIXTURES / "adapter_v2")
    assert settings_of(model) == Settings(None, "grouped", 0, 1, "auto", tolerance=Ramp(0.02, 0.1))

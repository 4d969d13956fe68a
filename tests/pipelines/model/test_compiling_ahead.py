"""The attention whose kernels are compiled in the background is that of the call to come."""

import pytest

from vsa_backend.models import calls, settings_of
from vsa_pipelines import apply_preset, demo, load_pipeline
from vsa_pipelines.model import load


@pytest.fixture
def workloads(monkeypatch):
    found = []
    monkeypatch.setattr(calls, "compile_attention_ahead", lambda workload, device: found.append(workload))
    return found


def test_stock_weights_are_foreseen_before_they_load(workloads, monkeypatch):
    load_part, seen_by_then = load.load_part, []
    monkeypatch.setattr(load, "load_part", lambda *x: seen_by_then.append(len(workloads)) or load_part(*x))
    pipe = load_pipeline("demo", device="cpu", sparsity="0.5:0.9", precision="int8", dense_fraction=0.5)
    before, after = workloads
    assert seen_by_then == [1]
    assert before == after
    assert (after.settings, after.layers) == (settings_of(pipe), len(pipe.transformer.blocks))


def test_an_adapter_is_waited_for(workloads):
    load_pipeline("demo", adapter=demo.ADAPTER, device="cpu")
    assert [workload.settings.mode for workload in workloads] == ["vsa"]


def test_apply_preset_prepares_for_its_settings(workloads):
    pipe = load_pipeline("demo", device="cpu")
    applied = apply_preset(pipe, None, precision="int8", device="cpu")
    assert workloads[-1].settings == applied.attention != workloads[0].settings

"""Processors and transformers that the user brings, before `apply_vsa` or after it."""

import warnings

import pytest
import torch
from torch import nn

from tests.models import cases, intercepted_cases
from tests.models.cases import make, run
from tests.tiny import tiny_wan_pipeline, tiny_wan_transformer
from vsa_backend import VSAAttnProcessor, apply_vsa, remove_vsa
from vsa_backend.models import dense_baseline
from vsa_backend.models.families import video_layers


def last_layer(model):
    return list(video_layers(model).items())[-1]


def scaling(*bases):
    class Scaling(*bases):
        strength, calls = 1.0, 0

        def __call__(self, *args, **keywords):
            self.calls += 1
            return self.strength * super().__call__(*args, **keywords)

    return Scaling()


@pytest.mark.parametrize("case", [*cases.FAMILIES, "wan-vace"])
def test_a_fused_family_refuses_a_processor_whose_work_it_would_drop(case):
    model, _ = make(case)
    name, attn = last_layer(model)
    for own in scaling(type(attn.processor)), scaling(VSAAttnProcessor):
        attn.processor = own
        with pytest.raises(ValueError, match=f"{name} has its own processor, Scaling"):
            apply_vsa(model)
        assert attn.processor is own


def test_another_family_runs_the_users_very_processor_sparse_and_dense(sparse_calls):
    model, inputs = intercepted_cases.make("chronoedit")
    _, attn = last_layer(model)
    attn.processor = own = scaling(type(attn.processor))
    own.strength = 3.0
    want = run(model, inputs)

    own.strength, own.calls = 1.0, 0
    apply_vsa(model, sparsity=0)
    own.strength = 3.0
    torch.testing.assert_close(run(model, inputs), want)
    apply_vsa(model, sparsity=0.7)
    with dense_baseline(model):
        assert torch.equal(run(model, inputs), want)
    run(model, inputs)
    assert (own.calls, len(sparse_calls)) == (3, 1)
    remove_vsa(model)
    assert attn.processor is own


def test_a_processor_with_weights_is_refused_as_they_would_leave_the_model():
    model, _ = intercepted_cases.make("chronoedit")
    name, attn = last_layer(model)
    attn.set_processor(scaling(type(attn.processor), nn.Module))
    with pytest.raises(ValueError, match=f"{name} has its own processor, Scaling"):
        apply_vsa(model)


@pytest.mark.parametrize(
    "build", [make, lambda: intercepted_cases.make("chronoedit")], ids=["fused", "stock"]
)
def test_a_processor_set_afterwards_is_named_each_time_and_the_advice_works(build):
    model, inputs = build()
    name, attn = last_layer(model)
    stock = attn.processor
    apply_vsa(model, sparsity=0.7)
    sparse = run(model, inputs)
    for _ in range(2):
        attn.set_processor(stock)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "VSAAttnProcessor on its own")
            with pytest.warns(UserWarning, match=f"{name} .*not sparse.*{type(stock).__name__}.*apply_vsa"):
                run(model, inputs)
        apply_vsa(model)
        assert torch.equal(run(model, inputs), sparse)


@pytest.mark.parametrize("name", ["transformer", "transformer_2"])
def test_a_transformer_set_afterwards_is_named_and_the_advice_works(name):
    pipe = tiny_wan_pipeline(boundary_ratio=0.8)
    apply_vsa(pipe)
    setattr(pipe, name, tiny_wan_transformer())
    with pytest.warns(UserWarning, match=rf"pipe\.{name} is not sparse.*apply_vsa\(pipe"):
        cases.generate(pipe, 1)
    apply_vsa(pipe)
    cases.generate(pipe, 1)


def test_a_compiled_model_names_a_processor_set_afterwards_too():
    model, inputs = make(num_layers=1)
    stock = model.attn_processors
    apply_vsa(model)
    model.set_attn_processor(stock)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="blocks.0.attn1 of Wan is not sparse"):
        run(torch.compile(model, backend="eager", fullgraph=True), inputs)

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

from tests.models import cases, intercepted_cases
from tests.models.cases import GRID, flat, gradients, inputs_for, loss, make, run
from tests.models.reference import oracle_attention
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import Ramp, apply_vsa, remove_vsa
from vsa_backend.config import Settings, Step, budget_for
from vsa_backend.models import dense_baseline, gate_parameters, settings_of


def test_defaults_follow_the_mode_and_earlier_choices_stay():
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe)
    assert settings_of(pipe) == Settings(0.875, "grouped", 0.2, 1, "auto")
    apply_vsa(pipe, mode="vsa", backend="torch")
    assert settings_of(pipe) == Settings(0.875, "vsa", 0, 0, "torch")
    apply_vsa(pipe, dense_fraction=0.5)
    apply_vsa(pipe.transformer, sparsity=np.float32(0.9), mode="pooled")
    assert settings_of(pipe) == Settings(0.9, "pooled", 0.5, 1, "torch")


@pytest.mark.parametrize(
    ("step", "top_ks"),
    [(Step(6, 25), [1440, 1440, 1440]), (Step(7, 25), [1440, 72, 720]), (None, [1440, 72, 720])],
)
def test_what_each_layer_keeps_at_a_step(step, top_ks):
    """In floats, 0.28 of 25 steps would be 8, and 0.95 of 1,440 tiles would leave 73."""
    settings = Settings((0.9, 0.95, 0.5), "pooled", 0.28, 1, "auto")
    assert [budget_for(settings, layer, step).top_k(1440) for layer in range(3)] == top_ks


def test_a_bare_transformer_has_no_steps():
    model, _ = make()
    with pytest.raises(ValueError, match="needs a pipeline"):
        apply_vsa(model, dense_fraction=0.2)
    apply_vsa(model, dense_fraction=0)
    assert settings_of(model).dense_fraction == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "sparse"}, "mode must be one of"),
        ({"backend": "cuda"}, "backend must be"),
        ({"dense_fraction": 20}, "share of steps"),
        ({"dense_layers": -1}, "0 or more"),
        ({"dense_layers": 0.5}, "number of first layers"),
        ({"sparsity": [0.5] * 3}, "3 values, but the transformer has 2"),
        ({"sparsity": [0.5, 50]}, "share of tiles dropped"),
        ({"sparsity": Ramp(0.5, 1)}, "share of tiles dropped"),
        ({"sparsity": "0.5:0.6:0.7"}, "a ramp is two numbers"),
        ({"tolerance": Ramp(0, 0.1)}, "a head's relative error"),
        ({"tolerance": 0.1, "sparsity": 0.5}, "not both"),
        ({"tolerance": 0.1}, "needs mode 'grouped'"),
    ],
)
def test_a_bad_setting_changes_nothing(options, message):
    model, _ = make()
    with pytest.raises(ValueError, match=message):
        apply_vsa(model, **{"mode": "vsa"} | options)
    assert not gate_parameters(model)
    with pytest.raises(ValueError, match="call apply_vsa"):
        settings_of(model)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"sparsity": 0.7}, [12, 4, 4]), ({"sparsity": [0.5, 0, 0.9], "dense_layers": 0}, [6, 12, 2])],
)
def test_dense_layers_and_a_sparsity_per_layer(options, kept):
    (model, inputs), (stock, _) = make(num_layers=3), make(num_layers=3)
    apply_vsa(model, mode="pooled", **options)
    with oracle_attention(stock, GRID, kept, "pooled"):
        want = run(stock, inputs)
    assert relative_error(run(model, inputs), want) < 1e-5


def test_patching_twice_leaves_another_model_alone_and_comes_off_whole():
    pipe, (other, inputs) = tiny_wan_pipeline(), make()
    model, other_before = pipe.transformer, run(other, inputs)
    before, processors, config = cases.generate(pipe), model.attn_processors, dict(model.config)
    keys = model.state_dict().keys()

    apply_vsa(pipe)
    apply_vsa(pipe, mode="vsa")
    assert not torch.equal(cases.generate(pipe), before)
    assert torch.equal(run(other, inputs), other_before)

    remove_vsa(pipe)
    assert torch.equal(cases.generate(pipe), before)
    assert (model.attn_processors, dict(model.config), model.state_dict().keys()) == (
        processors,
        config,
        keys,
    )
    assert "progress_bar" not in vars(pipe)
    assert not model.rope._forward_hooks


def test_gates_start_at_zero_and_draw_no_random_numbers():
    model, _ = make(dtype=torch.bfloat16)
    state = torch.get_rng_state()
    with torch.inference_mode():
        apply_vsa(model, mode="vsa")
    gates = gate_parameters(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(gates) == 4 and gates.keys() < model.state_dict().keys()
    assert all(
        gate.dtype == torch.bfloat16 and not gate.any() and not gate.is_inference() for gate in gates.values()
    )


@pytest.mark.parametrize("mode", ["grouped", "pooled"])
def test_stock_modes_ignore_gates_and_keep_them_and_removal_warns(mode):
    (model, inputs), (ungated, _) = make(), make()
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    gated = run(model, inputs)

    apply_vsa(model, mode=mode)
    apply_vsa(ungated, mode=mode)
    assert torch.equal(run(model, inputs), run(ungated, inputs))
    apply_vsa(model, mode="auto")
    assert torch.equal(run(model, inputs), gated)

    with pytest.warns(UserWarning, match="deleted the trained gates"):
        remove_vsa(model)
    assert not gate_parameters(model)


def test_a_second_transformer_gets_gates_of_its_own():
    pipe = tiny_wan_pipeline(boundary_ratio=0.8)
    apply_vsa(pipe, mode="vsa")
    cases.train_gates(pipe.transformer_2)
    assert flat(gate_parameters(pipe.transformer_2)).any()
    assert not flat(gate_parameters(pipe.transformer)).any()

    pipe.transformer = None
    apply_vsa(pipe, sparsity=0.5)
    assert settings_of(pipe.transformer_2).sparsity == 0.5


def test_processors_set_by_hand_before_and_after():
    (model, inputs), (applied, _) = make(), make()
    stock = run(model, inputs)
    cases.set_bare_processor(model, sparsity=0.5)
    apply_vsa(model)
    assert settings_of(model).sparsity == 0.5

    cases.set_bare_processor(model, sparsity=0.7)
    apply_vsa(applied, sparsity=0.7, dense_layers=0)
    assert torch.equal(run(model, inputs), run(applied, inputs))

    model.set_attn_processor(WanAttnProcessor())
    with pytest.warns(UserWarning, match="and 1 more layers of Wan is not sparse"):
        assert torch.equal(run(model, inputs), stock)
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    assert torch.equal(run(model, inputs), run(applied, inputs))


def test_a_layer_stays_sparse_when_another_gets_its_stock_processor_back():
    model, inputs = make()
    apply_vsa(model, sparsity=0.7)
    want = run(model, inputs)
    model.blocks[0].attn1.set_processor(WanAttnProcessor())
    with pytest.warns(UserWarning, match="is not sparse"), pytest.warns(UserWarning, match="on its own"):
        assert relative_error(run(model, inputs), want) < 1e-5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_independent(clone):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, sparsity=0.7)
    twin, want = clone(pipe), cases.generate(pipe)
    remove_vsa(pipe)
    assert torch.equal(cases.generate(twin), want)


@pytest.mark.parametrize("case", ["wan", "cogvideox-2b"])
def test_checkpointing_recomputes_each_forward_with_its_own_grid_and_settings(case):
    def train(checkpointing):
        model, inputs = make(case, grid=(2, 6, 9))
        apply_vsa(model, mode="vsa", sparsity=0.7)
        cases.train_gates(model)
        cases.add_trained_lora(model)
        model.requires_grad_()
        if checkpointing:
            model.enable_gradient_checkpointing()
        total = loss(model, inputs)
        apply_vsa(model, sparsity=0.4, dense_layers=1)
        total += loss(model, inputs_for(case, model, (2, 9, 6)))
        with dense_baseline(model):
            run(model, inputs)
        apply_vsa(model, sparsity=[0.1, 0.9], mode="pooled")
        total.backward()
        return flat(gradients(model))

    assert relative_error(train(checkpointing=True), train(checkpointing=False)) < 1e-6


def test_the_dense_baseline_has_no_gates_and_no_lora_and_ends_on_an_error():
    model, inputs = make()
    stock = run(model, inputs)
    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    cases.add_trained_lora(model)
    tuned, trainable = run(model, inputs), [parameter.requires_grad for parameter in model.parameters()]
    with pytest.raises(KeyError), dense_baseline(model):
        assert torch.equal(run(model, inputs), stock)
        raise KeyError
    assert torch.equal(run(model, inputs), tuned)
    assert [parameter.requires_grad for parameter in model.parameters()] == trainable


@pytest.mark.parametrize(
    "build", [make, lambda: intercepted_cases.make("chronoedit")], ids=["fused", "stock"]
)
def test_the_dense_baseline_leaves_other_threads_sparse(build):
    model, inputs = build()
    stock = run(model, inputs)
    apply_vsa(model, sparsity=0.7)
    sparse = run(model, inputs)
    with dense_baseline(model), ThreadPoolExecutor(1) as another_thread:
        assert torch.equal(run(model, inputs), stock)
        assert torch.equal(another_thread.submit(run, model, inputs).result(), sparse)
    assert not torch.equal(sparse, stock)


def test_the_dense_baseline_refuses_a_bare_processor():
    model, _ = make()
    cases.set_bare_processor(model)
    with pytest.raises(ValueError, match="use apply_vsa"), dense_baseline(model):
        pass

"""An adapter's LoRA, beside what users do with diffusers' LoRA methods."""

import warnings

import pytest
import torch
from diffusers import WanPipeline
from peft import get_peft_model_state_dict

from tests.models import cases
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, load_vsa, remove_vsa, save_vsa

pytestmark = pytest.mark.filterwarnings("ignore:Already found a `peft_config`")


@pytest.fixture
def adapter(tmp_path):
    model = tiny_wan_pipeline().transformer
    apply_vsa(model, mode="vsa", sparsity=0.7)
    cases.train_gates(model)
    cases.add_trained_lora(model)
    save_vsa(model, tmp_path / "adapter")
    zeros = {name: torch.zeros_like(weight) for name, weight in get_peft_model_state_dict(model).items()}
    WanPipeline.save_lora_weights(tmp_path / "zeros", zeros)
    return tmp_path / "adapter"


@pytest.fixture
def pipe(adapter):
    pipe = tiny_wan_pipeline()
    load_vsa(pipe, adapter)
    return pipe


def video(pipe):
    return cases.generate(pipe, steps=2, guidance_scale=1)


def test_another_lora_leaves_the_adapters_active_in_either_order(pipe, adapter):
    want, other = video(pipe), tiny_wan_pipeline()
    for either in pipe, other:
        either.load_lora_weights(adapter.parent / "zeros", adapter_name="zeros")
    load_vsa(other, adapter)
    assert torch.equal(video(pipe), want)
    assert torch.equal(video(other), want)


@pytest.mark.parametrize(
    "take_away",
    [WanPipeline.unload_lora_weights, WanPipeline.disable_lora, lambda pipe: pipe.delete_adapters("vsa")],
)
def test_gates_left_without_their_lora_get_one_warning_that_names_the_fix(pipe, adapter, take_away):
    want = video(pipe)
    with pytest.warns(UserWarning, match="Call load_vsa again") as said:
        take_away(pipe)
    assert sum("load_vsa" in str(warning.message) for warning in said) == 1
    assert not torch.equal(video(pipe), want)
    load_vsa(pipe, adapter)
    assert torch.equal(video(pipe), want)


def test_after_remove_vsa_the_lora_is_the_users(pipe):
    with pytest.warns(UserWarning, match="deleted the trained gates"):
        remove_vsa(pipe)
    with warnings.catch_warnings(action="error"):
        pipe.disable_lora()


@pytest.mark.parametrize("unload", [False, True])
def test_a_fused_lora_is_not_added_twice(pipe, adapter, unload):
    want = video(pipe)
    pipe.fuse_lora()
    if unload:
        pipe.unload_lora_weights()
    with pytest.raises(RuntimeError, match="already fused"):
        load_vsa(pipe, adapter)
    torch.testing.assert_close(video(pipe), want, atol=1e-4, rtol=1e-4)


def test_each_expert_may_have_its_own_lora(tmp_path):
    pipe, fresh = (tiny_wan_pipeline(boundary_ratio=0.95) for _ in range(2))
    apply_vsa(pipe, mode="vsa")
    cases.add_trained_lora(pipe.transformer, "high")
    cases.add_trained_lora(pipe.transformer_2, "low", r=2)
    for expert in pipe.transformer, pipe.transformer_2:
        expert.set_adapters(["high", "low"])
    save_vsa(pipe, tmp_path)
    load_vsa(fresh, tmp_path)
    assert torch.equal(video(fresh), video(pipe))

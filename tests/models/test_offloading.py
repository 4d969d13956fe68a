"""Lifting a user's offloading, and setting it up again."""

import pytest
import torch
from accelerate import cpu_offload, disk_offload, dispatch_model
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import HookRegistry, ModelHook

from tests.models.cases import generate
from tests.tiny import tiny_wan_pipeline
from vsa_backend.models._internal import execution_device, offloading_lifted, offloading_of

WAYS = {
    "none": lambda pipe, device: pipe.to(device),
    "model": lambda pipe, device: pipe.enable_model_cpu_offload(device=device),
    "sequential": lambda pipe, device: offload_layers(pipe, device),
    "group of blocks": lambda pipe, device: offload_groups(pipe, device, num_blocks_per_group=1),
    "group of leaves": lambda pipe, device: offload_groups(pipe, device, offload_type="leaf_level"),
}


def offload_layers(pipe, device):
    if device == "cuda":
        pipe.enable_sequential_cpu_offload()
    else:  # the pipeline's method would name the device "cpu:0", on which accelerate fails
        for model in (pipe.text_encoder, pipe.transformer, pipe.vae):
            cpu_offload(model, torch.device("cpu"), offload_buffers=model is pipe.transformer)


def offload_groups(pipe, device, **options):
    pipe.enable_group_offload(torch.device(device), use_stream=device == "cuda", **options)


class Counting(ModelHook):
    """Replaces the forward, as a cache does."""

    passes = 0

    def new_forward(self, module, *args, **kwargs):
        self.passes += 1
        return self.fn_ref.original_forward(*args, **kwargs)


def counted(transformer, name):
    HookRegistry.check_if_exists_or_initialize(transformer).register_hook(hook := Counting(), name)
    return hook


def latents(pipe):
    return generate(pipe, steps=1, guidance_scale=1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", WAYS)
def test_what_is_changed_inside_lasts_and_is_offloaded(way, device):
    pipe, kind = tiny_wan_pipeline(), way.split()[0]
    WAYS[way](pipe, device)
    expected = latents(pipe)
    hooks = [counted(pipe.transformer, "the user's")] if kind == "group" else []
    with pytest.raises(KeyError), offloading_lifted(pipe):
        assert offloading_of(pipe) == "none"
        assert not any(
            weight.is_meta for model in (pipe.transformer, pipe.vae) for weight in model.parameters()
        )
        attn = pipe.transformer.blocks[0].attn1
        linear = torch.nn.Linear(
            attn.to_q.in_features, attn.to_q.out_features, device=attn.to_q.weight.device
        )
        linear.load_state_dict(attn.to_q.state_dict())
        attn.to_q = linear
        hooks.append(counted(pipe.transformer, "ours"))
        raise KeyError
    for _ in range(2):
        assert offloading_of(pipe) == offloading_of(pipe.transformer) == kind
        assert execution_device(pipe).type == execution_device(pipe.transformer).type == device
        assert torch.equal(latents(pipe), expected)
    assert {hook.passes for hook in hooks} == {2}
    assert linear.weight.device.type == {"none": device, "sequential": "meta"}.get(kind, "cpu")


@pytest.mark.parametrize("way", ["disk", "device_map", "blocks on disk"])
def test_offloading_that_cannot_be_lifted_is_left_as_it_is(way, tmp_path):
    pipe = tiny_wan_pipeline()
    pipe.enable_model_cpu_offload(device="cpu")
    remove_hook_from_module(pipe.vae)
    if way == "disk":
        disk_offload(pipe.vae, tmp_path, torch.device("cpu"))
    elif way == "device_map":
        dispatch_model(pipe.vae, {"": "cpu"}, force_hooks=True)
    else:
        pipe.vae.enable_group_offload(
            torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
        )
    forward = pipe.transformer.forward
    with pytest.raises(ValueError, match=r"The vae .* call apply_preset first"), offloading_lifted(pipe):
        pass
    assert pipe.transformer.forward == forward

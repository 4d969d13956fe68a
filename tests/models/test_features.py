"""Living with diffusers' own features, in either order."""

import accelerate
import pytest
import torch
from diffusers import (
    FasterCacheConfig,
    FirstBlockCacheConfig,
    PyramidAttentionBroadcastConfig,
    TaylorSeerCacheConfig,
    WanPipeline,
)
from diffusers.models.attention_dispatch import _AttentionBackendRegistry
from peft import get_peft_model_state_dict

from tests.models import cases
from tests.models.cases import generate, make, run
from tests.models.reference import oracle_attention
from tests.models.test_adapters import FIXTURE
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, load_vsa, remove_vsa
from vsa_backend.models import gate_parameters

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
OFFLOADS = {
    "model": lambda pipe, device: pipe.enable_model_cpu_offload(device=device),
    "sequential": lambda pipe, device: offload_sequentially(pipe, device),
    "blocks": lambda pipe, device: offload_groups(pipe, device, "block_level", num_blocks_per_group=1),
    "leaves": lambda pipe, device: offload_groups(pipe, device, "leaf_level", use_stream=device == "cuda"),
}


def offload_sequentially(pipe, device):
    if device == "cpu":  # the pipeline's method makes it "cpu:0", which accelerate trips over
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
    else:
        pipe.enable_sequential_cpu_offload(device=device)


def offload_groups(pipe, device, offload_type, **options):
    pipe.transformer.enable_group_offload(torch.device(device), offload_type=offload_type, **options)
    pipe.text_encoder.to(device)
    pipe.vae.to(device)


def add_trained_gates(target):
    apply_vsa(target, mode="vsa", sparsity=0.7)
    cases.train_gates(getattr(target, "transformer", target))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(offload, device):
    def build():
        return tiny_wan_pipeline(attention_head_dim=64).to(dtype=torch.bfloat16)

    for patch in (add_trained_gates, apply_vsa):
        resident, pipe = build(), build()
        patch(resident)
        want = generate(resident.to(device), steps=2, guidance_scale=1)
        if patch is apply_vsa:  # it adds no weights, so it may come second
            OFFLOADS[offload](pipe, device)
            patch(pipe)
        else:
            patch(pipe)
            OFFLOADS[offload](pipe, device)
        for _ in range(2):  # an offloaded norm is not fused, and rounds once more
            assert relative_error(generate(pipe, steps=2, guidance_scale=1), want) < 1e-2


@pytest.mark.parametrize("offload", OFFLOADS)
def test_adding_weights_after_offloading_works_or_raises(offload):
    pipe, resident = tiny_wan_pipeline(), tiny_wan_pipeline()
    OFFLOADS[offload](pipe, "cpu")
    if offload == "model":
        load_vsa(pipe, FIXTURE)
        load_vsa(resident, FIXTURE)
        assert torch.equal(generate(pipe, steps=1), generate(resident, steps=1))
        return
    for add_weights in (lambda: apply_vsa(pipe, mode="vsa"), lambda: load_vsa(pipe, FIXTURE)):
        with pytest.raises(RuntimeError, match=r"before enable_(group|sequential_cpu)_offload"):
            add_weights()


@pytest.mark.parametrize("cast_first", [False, True])
def test_fp8_casting(cast_first):
    def cast(model):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)

    (model, inputs), (uncast, _) = make(dtype=torch.bfloat16), make(dtype=torch.bfloat16)
    for step in (cast, add_trained_gates) if cast_first else (add_trained_gates, cast):
        step(model)
    apply_vsa(uncast, mode="vsa", sparsity=0.7)
    uncast.load_state_dict(model.state_dict())
    assert model.blocks[0].attn1.to_q.weight.dtype == torch.float8_e4m3fn
    assert torch.equal(run(model, inputs), run(uncast, inputs))


def test_an_adapter_after_fp8_casting():
    (model, inputs), (uncast, _) = make(dtype=torch.bfloat16), make(dtype=torch.bfloat16)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    uncast.load_state_dict(model.state_dict())
    load_vsa(model, FIXTURE)
    load_vsa(uncast, FIXTURE)
    assert torch.equal(run(model, inputs), run(uncast, inputs))


class PackedLinear(torch.nn.Linear):
    """Stores its weight as GGUF's and bitsandbytes' layers do: as bytes, in another shape."""

    def __init__(self, linear):
        super().__init__(linear.in_features, linear.out_features)
        self.compute_dtype, self.bias = linear.weight.dtype, linear.bias
        self.weight = torch.nn.Parameter(
            linear.weight.data.view(torch.uint8).view(-1, 1), requires_grad=False
        )

    def forward(self, x):
        weight = self.weight.view(self.out_features, -1).view(self.compute_dtype)
        return torch.nn.functional.linear(x, weight, self.bias)


def test_quantised_projections():
    (model, inputs), (plain, _) = make(), make()
    for block in model.blocks:
        for name in ("to_q", "to_k", "to_v"):
            setattr(block.attn1, name, PackedLinear(getattr(block.attn1, name)))
    add_trained_gates(model)
    add_trained_gates(plain)
    assert torch.equal(run(model, inputs), run(plain, inputs))


@pytest.mark.parametrize("lora_first", [False, True])
def test_load_lora_weights(lora_first, tmp_path):
    def load_lora(pipe):
        pipe.load_lora_weights(tmp_path)

    source, pipe = tiny_wan_pipeline(), tiny_wan_pipeline()
    add_trained_gates(source)
    without_lora = generate(source, steps=1)
    cases.add_trained_lora(source.transformer, lora_alpha=4)
    WanPipeline.save_lora_weights(tmp_path, get_peft_model_state_dict(source.transformer))

    for step in (load_lora, add_trained_gates) if lora_first else (add_trained_gates, load_lora):
        step(pipe)
    assert torch.equal(generate(pipe, steps=1), generate(source, steps=1))
    pipe.unload_lora_weights()
    assert torch.equal(generate(pipe, steps=1), without_lora)


@pytest.mark.parametrize("fuse_first", [False, True])
@pytest.mark.parametrize("case", ["wan", "hunyuan", "ltx", "cogvideox-5b"])
def test_fused_projections(case, fuse_first):
    (model, inputs), (unfused, _) = make(case), make(case)
    add_trained_gates(unfused)
    for step in [add_trained_gates, type(model).fuse_qkv_projections][:: -1 if fuse_first else 1]:
        step(model)
    if case == "cogvideox-5b" and not fuse_first:
        with pytest.raises(RuntimeError, match=r"call apply_vsa\(pipe\) again"):
            run(model, inputs)
        apply_vsa(model)
    assert relative_error(run(model, inputs), run(unfused, inputs)) < 1e-5

    model.unfuse_qkv_projections()
    if case == "cogvideox-5b" and fuse_first:
        with pytest.raises(RuntimeError, match=r"call apply_vsa\(pipe\) again"):
            run(model, inputs)
        apply_vsa(model)
    assert torch.equal(run(model, inputs), run(unfused, inputs))


def test_fusing_does_not_drop_a_lora_in_silence():
    model, inputs = make()
    model.fuse_qkv_projections()
    with pytest.raises(RuntimeError, match="unfuse_qkv_projections"):
        load_vsa(model, FIXTURE)
    model.unfuse_qkv_projections()
    load_vsa(model, FIXTURE)
    model.fuse_qkv_projections()
    with pytest.raises(RuntimeError, match="bypasses this model's LoRA"):
        run(model, inputs)


@pytest.mark.parametrize(("backend_first", "precision"), [(False, None), (True, None), (True, "int8")])
def test_the_attention_backend_serves_dense_layers_and_cross_attention(backend_first, precision, monkeypatch):
    """In INT8 too, on a GPU such as the A100, where dense attention is not quantised."""

    def patch(model):
        apply_vsa(model, precision=precision)

    def set_backend(model):
        model.set_attention_backend("_native_math")

    def recording(**arguments):
        key_tokens.append(arguments["key"].shape[1])
        return math_attention(**arguments)

    backends, key_tokens = _AttentionBackendRegistry._backends, []
    math_attention = backends["_native_math"]
    monkeypatch.setattr("vsa_backend.attention.quantises_dense", lambda device: False)
    monkeypatch.setitem(backends, "_native_math", recording)
    model, inputs = make()
    for step in (set_backend, patch) if backend_first else (patch, set_backend):
        step(model)
    run(model, inputs)
    remove_vsa(model)
    run(model, inputs)
    assert key_tokens == [270, 7, 7, 270, 7, 270, 7]


CACHES = {
    "first block": lambda: FirstBlockCacheConfig(threshold=10),
    "taylor": lambda: TaylorSeerCacheConfig(
        disable_cache_before_step=1, cache_identifiers=[r"blocks.\d.attn1"]
    ),
    "pyramid": lambda: PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(0, 1000),
    ),
    "faster": lambda: FasterCacheConfig(
        spatial_attention_timestep_skip_range=(0, 900),
        attention_weight_callback=lambda _: 0.5,
        is_guidance_distilled=True,
        tensor_format="BCFHW",
    ),
}


@pytest.mark.parametrize("cache", CACHES)
def test_cache_hooks_skip_sparse_layers_as_they_do_stock_ones(cache, sparse_calls):
    pipe, stock = tiny_wan_pipeline(), tiny_wan_pipeline()
    add_trained_gates(pipe)
    for either in (pipe, stock):
        either.transformer.enable_cache(CACHES[cache]())
    with oracle_attention(stock.transformer, (5, 5, 6), 3, "vsa", gate_parameters(pipe.transformer)):
        want = generate(stock, steps=6, guidance_scale=1)
    assert relative_error(generate(pipe, steps=6, guidance_scale=1), want) < 1e-3
    assert 0 < len(sparse_calls) < 12

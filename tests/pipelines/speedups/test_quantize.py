"""Linear layers that multiply in FP8. On a GPU that has it, these run on the tensor cores."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig

from tests import tiny
from tests.models import intercepted_cases
from tests.oracle import relative_error
from vsa_backend.ops import fused
from vsa_pipelines.speedups import quantize
from vsa_pipelines.speedups.fuse import fuse_blocks
from vsa_pipelines.speedups.offload import Offload
from vsa_pipelines.speedups.quantize import Fp8Linear, Fp8ProductLinear, multiply_in_fp8
from vsa_pipelines.speedups.speedup import Target

HAS_FP8 = torch.cuda.is_available() and quantize.multiplying_obstacle(torch.device("cuda")) is None
CPU, DEVICE = torch.device("cpu"), torch.device("cuda" if HAS_FP8 else "cpu")
E4M3 = np.unique([m * 2.0**-9 for m in range(8)] + [m * 2.0**e for m in range(8, 16) for e in range(-9, 6)])[
    :-1
]


def nearest_e4m3(rows):
    """With each row's largest value at 448."""
    rows = rows.detach().double().numpy()
    scale = np.maximum(np.abs(rows).max(-1, keepdims=True), 1e-30) / 448
    nearest = E4M3[np.abs(np.abs(rows / scale)[..., None] - E4M3).argmin(-1)]
    return torch.from_numpy(np.sign(rows) * nearest * scale)


def quantized(transformer):
    multiply_in_fp8(transformer, CPU)
    return transformer


def in_fp8(transformer):
    return {name for name, layer in transformer.named_modules() if isinstance(layer, Fp8ProductLinear)}


@torch.no_grad()
@pytest.mark.parametrize("unit_scales", [False, True])
def test_a_product_is_that_of_the_rounded_rows_plus_the_lora(unit_scales):
    transformer = tiny.tiny_wan_transformer()
    stock = copy.deepcopy(transformer.blocks[0].attn1.to_q)
    transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=["to_q"], init_lora_weights=False))
    multiply_in_fp8(transformer, CPU, unit_scales=unit_scales)
    layer = transformer.blocks[0].attn1.to_q
    x = torch.randn(1, stock.in_features, 5).mT * torch.tensor([0, 1e-3, 1, 30, 1e3])[:, None]  # strided
    want = (
        nearest_e4m3(x) @ nearest_e4m3(stock.weight).T
        + stock.bias
        + layer.lora_B.default(layer.lora_A.default(x))
    )
    got = layer.to(DEVICE)(x.to(DEVICE)).cpu()
    assert max(map(relative_error, got[0], want[0])) < (5e-3 if HAS_FP8 else 1e-5)


@torch.no_grad()
def test_q_k_and_v_round_their_input_once_and_keep_nothing(monkeypatch):
    block, shapes, rounded = quantized(tiny.tiny_wan_transformer()).blocks[0], [], fused.rounded
    monkeypatch.setattr(fused, "rounded", lambda rows: shapes.append(len(rows)) or rounded(rows))
    video, text = (torch.randn(1, tokens, block.attn1.to_q.in_features) for tokens in (5, 3))
    block.attn1(video)
    block.attn2(video, text)
    assert shapes == [5, 5, 5, 3, 5]  # qkv, out; q, kv, out
    assert block.attn1.to_q.rounding.kept is None


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_files_weight_is_rounded_again_only_from_e5m2(dtype):
    transformer = tiny.tiny_wan_transformer()
    attn = transformer.blocks[0].attn1
    weight, scale = attn.to_q.weight.detach().to(dtype), torch.full((attn.to_q.out_features, 1), 0.3)
    attn.to_q = Fp8Linear(weight, scale, attn.to_q.bias, torch.float32)
    quantized(transformer)
    assert attn.to_q.weight.dtype == torch.float8_e4m3fn
    error = relative_error(attn.to_q.weight.float() * attn.to_q.weight_scale, weight.float() * scale)
    assert error == 0 if dtype == torch.float8_e4m3fn else 0 < error < 0.04


@pytest.mark.parametrize(
    "family", ["wan_vace", "hunyuan", "hunyuan15", "cogvideox", "ltx", "ltx2", "cosmos", "h3"]
)
def test_attention_and_feed_forward_layers_are_quantized_and_modulation_is_not(family):
    names = quantize.layers_to_quantize(getattr(tiny, f"tiny_{family}_transformer")())
    assert any(name.endswith("to_q") for name in names) and any(".ff" in name for name in names)
    assert all(
        "blocks" in name.split(".")[0] and "norm" not in name and "adaln" not in name for name in names
    )


def test_nor_is_kandinskys_modulation():
    names = quantize.layers_to_quantize(intercepted_cases.CASES["kandinsky-6"].build())
    assert names and not any("modulation" in name for name in names)


def test_layers_that_stay_wide_are_counted():
    transformer = tiny.tiny_wan_transformer(ffn_dim=24, num_layers=1)
    transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], use_dora=True))
    with pytest.warns(UserWarning) as said:
        assert len(in_fp8(quantized(transformer))) == 6
    assert [str(warning.message).partition("FP8: ")[2][:11] for warning in said] == [
        "a DoRA need",
        "their sizes",
    ]


class GpuOnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": CPU} if "device" in kwargs else {}))


@pytest.mark.parametrize(
    ("capability", "built", "unit_scales"),
    [((9, 0), "rows unit", False), ((8, 9), "rows unit", True), ((12, 0), "unit", True), ((12, 0), "", True)],
)
def test_the_form_of_the_product_is_found_by_trying_it(monkeypatch, capability, built, unit_scales):
    def product(rows, columns, scale, *_, **__):
        if ("rows" if scale.ndim else "unit") not in built:
            raise RuntimeError("That scaling is not currently supported on your device\nmore")
        return rows.float() @ columns.float()

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "_scaled_mm", product)
    with GpuOnTheCpu():
        assert quantize.needs_unit_scales(torch.device("cuda")) == unit_scales
        obstacle = quantize.multiplying_obstacle(torch.device("cuda"))
    assert obstacle is None if built else obstacle.endswith("supported on your device")


@torch.no_grad()
def test_a_fused_block_takes_its_layers_form_of_the_product(monkeypatch):
    transformer, forms, product = tiny.tiny_wan_transformer(num_layers=1), [], quantize.product
    multiply_in_fp8(transformer, CPU, unit_scales=True)
    assert not fuse_blocks(transformer)
    monkeypatch.setattr(quantize, "product", lambda *args: forms.append(args[-1]) or product(*args))
    config = transformer.config
    transformer(
        torch.randn(1, config.in_channels, 1, 2, 2), torch.ones(1), torch.randn(1, 2, config.text_dim)
    )
    assert forms == [True] * 10


@pytest.mark.parametrize(("offload", "home"), [(None, "cpu"), ("model", "cpu"), ("none", "meta")])
def test_rounded_weights_stay_on_the_device_if_the_pipeline_moves_there(monkeypatch, offload, home):
    """The meta device stands for a GPU. Nothing can be copied back from it, so the CPU does the rounding."""
    rounding = quantize._weight_in_fp8
    monkeypatch.setattr(quantize, "_weight_in_fp8", lambda layer, _: rounding(layer, CPU))
    transformer = tiny.tiny_wan_transformer()
    chosen = {} if offload is None else {"offload": Offload(offload)}
    target = Target(
        object, {"transformer": transformer}, torch.device("meta"), {}, frozenset(), 0, chosen=chosen
    )
    quantize.Quantize("fp8").apply(None, target)
    layer = transformer.blocks[0].attn1.to_q
    assert (layer.weight.device.type, layer.weight_scale.device.type) == (home, home)

"""The fused Wan block, against diffusers' own. On a GPU it runs the kernels, and elsewhere their definitions."""

import contextlib
import copy
from functools import partial
from unittest import mock

import pytest
import torch
from accelerate import cpu_offload
from diffusers import FirstBlockCacheConfig, attention_backend
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.hooks.context_parallel import ContextParallelSplitHook
from diffusers.models.transformers.transformer_wan import WanAttnProcessor, WanTransformerBlock
from peft import LoKrConfig

from tests import tiny
from tests.models import cases
from tests.oracle import relative_error
from tests.tiny.parts import seeded
from vsa_backend.models import apply_vsa, dense_baseline, measure_error
from vsa_backend.models.watching import watch_layers
from vsa_backend.ops import fused
from vsa_pipelines import apply_preset
from vsa_pipelines.speedups import quantize, replay
from vsa_pipelines.speedups.fuse import fuse_blocks, unfuse_blocks
from vsa_pipelines.speedups.replay import state_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HAS_FP8 = torch.cuda.is_available() and quantize.multiplying_obstacle(torch.device("cuda")) is None
DEVICE = torch.device("cuda" if HAS_FP8 else "cpu")
LINEARS = r".*blocks.*(to_[qkv]|to_out\.0|add_._proj|net\.0\.proj|net\.2|proj_in|proj_out)"


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def make(case="wan", batch=1, dtype=torch.float32, grid=(2, 2, 3), **config):
    model, inputs = cases.make(case, grid=grid, batch=batch, **config)
    with seeded(6), torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".norm2." in name or "scale_shift_table" in name:
                parameter.normal_()
    if batch == 2:
        inputs["timestep"][1] /= 4
    return torch.nn.Module.to(model, DEVICE, dtype).eval(), cases.moved(inputs, DEVICE, dtype)


def add_lora(model, name="default", **config):
    cases.add_trained_lora(model, name, **{"target_modules": LINEARS} | config)


@contextlib.contextmanager
def fused_passes():
    with mock.patch.object(fused, "add_and_norm", wraps=fused.add_and_norm) as spy:
        yield spy


def pair(**options):
    """A model that is fused, one that is not, and their inputs."""
    (ours, inputs), (stock, _) = make(**options), make(**options)
    assert not fuse_blocks(ours)
    return ours, stock, inputs


def assert_agree(ours, stock, inputs):
    with fused_passes() as passes:
        assert relative_error(cases.run(ours, inputs), cases.run(stock, inputs)) < 1e-5
    assert passes.called


@pytest.mark.parametrize("case", ["wan", "wan-i2v", "wan-ti2v", "wan-vace"])
def test_every_wan_gives_diffusers_result_and_calls_no_linear_layer_of_a_block(case):
    ours, stock, inputs = pair(case=case, batch=2)
    for model in ours, stock:
        add_lora(model)
    with mock.patch("peft.tuners.lora.Linear.forward", side_effect=AssertionError):
        got = cases.run(ours, inputs)
    assert relative_error(got, cases.run(stock.double(), cases.moved(inputs, DEVICE, torch.float64))) < 1e-5


def block_errors(dtype, quantises, with_lora=False):
    """Of the fused and the unfused block, against diffusers' in float64. FP8's noise needs many samples."""
    model, _ = make(num_layers=1, attention_head_dim=64, ffn_dim=256)
    if with_lora:
        add_lora(model, r=8, lora_alpha=1, lora_bias=True)
    block = model.blocks[0]
    inputs = [
        torch.randn(shape).to(DEVICE, dtype) for shape in [(256, 32, 128), (256, 8, 128), (256, 6, 128)]
    ]
    torch.nn.Module.to(model, dtype)
    with torch.no_grad():
        want = copy.deepcopy(block).double()(*[x.double() for x in inputs], None)
        if quantises:
            quantize.multiply_in_fp8(model, DEVICE)
        unfused = block(*inputs, None)
        fuse_blocks(model)
        return relative_error(block(*inputs, None), want), relative_error(unfused, want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits_it_is_nearer_to_float64_than_diffusers(dtype):
    ours, unfused = block_errors(dtype, quantises=False, with_lora=True)
    assert ours < unfused


@pytest.mark.parametrize("with_lora", [False, True])
def test_in_fp8_it_is_nearer_to_float64_than_the_unfused_block(with_lora):
    ours, unfused = block_errors(torch.bfloat16, quantises=True, with_lora=with_lora)
    assert ours < unfused


@pytest.mark.parametrize("unit_scales", [False, True])
def test_strong_loras_of_any_rank_act_beside_fp8_layers(unit_scales):
    ours, stock, inputs = pair(case="wan-vace")
    for model in ours, stock:
        add_lora(model, r=3, lora_bias=True)
        quantize.multiply_in_fp8(model, DEVICE, unit_scales=unit_scales)
    want = cases.run(stock, inputs)
    stock.disable_adapters()
    assert relative_error(cases.run(ours, inputs), want) < 0.1 * relative_error(
        cases.run(stock, inputs), want
    )


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_kernels_give_what_their_definitions_give(monkeypatch):
    pytest.importorskip("triton")
    ours, _, inputs = pair(case="wan-ti2v", batch=2, grid=(2, 1, 2), num_layers=1)
    outputs = []
    for has_kernels in (lambda x: False), (lambda x: True):
        monkeypatch.setattr(fused, "has_kernels", has_kernels)
        outputs.append(cases.run(ours, inputs))
    assert relative_error(*outputs) < 1e-5


LORA_CHANGES = [
    lambda model: add_lora(model, "first", lora_dropout=0.5) or model.eval(),
    lambda model: add_lora(model, "second", r=3, lora_bias=True, target_modules=["to_k", "net.2"]),
    lambda model: model.set_adapters(["first", "second"], [0.5, -2]),
    lambda model: model.set_adapters(["first", "second"], [0.5, 2]),
    lambda model: model.disable_adapters(),
    lambda model: model.enable_adapters(),
    lambda model: model.fuse_lora(adapter_names=["first"]),
    lambda model: model.disable_adapters(),
    lambda model: model.enable_adapters(),
    lambda model: add_lora(model, "dora", use_dora=True, target_modules=["to_v", "net.0.proj"]),
    lambda model: model.unload_lora(),
    lambda model: model.add_adapter(LoKrConfig(r=2, target_modules=["to_q"], init_weights=False), "lokr"),
]


def test_it_follows_every_change_to_the_loras():
    ours, stock, inputs = pair(num_layers=1)
    inputs["attention_kwargs"] = {"scale": 0.7}
    for change in LORA_CHANGES:
        for model in ours, stock:
            with seeded(7):
                change(model)
        assert_agree(ours, stock, inputs)
        for _ in range(2 * HAS_FP8):  # the next change meets a recorded block
            assert relative_error(cases.run(ours, inputs), cases.run(stock, inputs)) < 1e-5


def test_every_change_to_the_loras_shows_in_the_state_that_a_replay_checks():
    model, _ = make(num_layers=1)
    for change in LORA_CHANGES:
        before = state_of(model.blocks[0], None)
        assert before == state_of(model.blocks[0], None)
        change(model)
        assert state_of(model.blocks[0], None) != before


def test_a_block_is_not_replayed_if_python_has_to_run_in_it():
    model, inputs = make(num_layers=1)
    apply_vsa(model)
    block, sent = model.blocks[0], []
    with block.register_forward_pre_hook(lambda _, args: sent.append(args[-1][-1])):
        cases.run(model, inputs)
    assert state_of(block, sent[0]) is not None
    assert state_of(block, sent[0]._replace(measure=True)) is None
    hook = partial(block.ffn.net[2].register_forward_hook, print)
    for context in hook, partial(watch_layers, model, print), partial(attention_backend, "_native_math"):
        with context():
            assert state_of(block, sent[0]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["wan-i2v", "wan-ti2v", "wan-vace"])
@pytest.mark.parametrize(
    "settings", [{"sparsity": 0}, {"sparsity": 0.5, "precision": "int8"}, {"tolerance": 0.1}]
)
def test_a_replay_gives_the_same_bits_for_new_inputs(case, settings):
    options = {"case": case, "dtype": torch.bfloat16, "grid": (4, 8, 8), "attention_head_dim": 128}
    model, inputs = make(**options)
    add_lora(model)
    if HAS_FP8:
        quantize.multiply_in_fp8(model, DEVICE)
    apply_vsa(model, dense_layers=0, **settings)
    fuse_blocks(model)
    calls = [inputs | {"hidden_states": torch.randn_like(inputs["hidden_states"])} for _ in range(3)]
    want = [cases.run(model, each) for each in calls]
    with fused_passes() as passes:
        got = [cases.run(model, each) for each in calls]
    assert not passes.called and all(map(torch.equal, got, want))
    with mock.patch.object(replay, "MOST_ELEMENTS", 0):
        assert torch.equal(cases.run(model, calls[2]), want[2])


def test_gates_indexers_and_measuring_are_the_processors():
    ours, stock, inputs = pair(grid=(5, 5, 3), batch=2, num_layers=1)
    figures = []
    for model in ours, stock:
        apply_vsa(model, mode="vsa", sparsity=0.5)
        cases.train_gates(model)
        cases.train_indexers(model)
        with measure_error(model) as rows:
            cases.run(model, inputs)
        figures.append(torch.tensor([row[1:] for row in rows]))
    assert_agree(ours, stock, inputs)
    assert relative_error(*figures) < 1e-4


def test_a_gate_gets_its_wide_input_beside_fp8_layers():
    ours, stock, inputs = pair(num_layers=1)
    for model in ours, stock:
        apply_vsa(model, mode="vsa", sparsity=0)
        cases.train_gates(model)
        quantize.multiply_in_fp8(model, DEVICE)
    assert relative_error(cases.run(ours, inputs), cases.run(stock, inputs)) < 5e-3


class Doubling(WanAttnProcessor):
    def __call__(self, attn, hidden_states, *args):
        return super().__call__(attn, 2 * hidden_states, *args)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.enable_group_offload(DEVICE, offload_type="leaf_level"),
        lambda model: model.enable_group_offload(DEVICE, num_blocks_per_group=1),
        lambda model: cpu_offload(model, DEVICE),
        lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
        lambda model: model.fuse_qkv_projections(),
        lambda model: model.set_attn_processor(Doubling()),
        lambda model: setattr(model.blocks[0], "norm2", torch.nn.Identity()),
    ],
    ids=["by leaf", "by block", "sequential", "casting", "qkv", "processor", "no norm"],
)
def test_it_stays_fused_and_right_under(change):
    ours, stock, inputs = pair()
    for model in ours, stock:
        add_lora(model, target_modules=["to_q"])
        change(model)
    assert_agree(ours, stock, inputs)


def test_a_cache_skips_fused_blocks():
    ours, stock, inputs = pair()
    for model in ours, stock:
        model.enable_cache(FirstBlockCacheConfig(threshold=100))
    with ours.cache_context("cond"), stock.cache_context("cond"):
        for timestep in 500.0, 100.0:
            assert_agree(ours, stock, inputs | {"timestep": torch.tensor([timestep], device=DEVICE)})


def test_a_hook_on_any_module_of_a_block_has_its_effect_and_keeps_what_it_saw():
    def scaled(seen, module, args, output):
        seen.append(output * 1.5)
        return seen[-1]

    ours, stock, inputs = pair(num_layers=1)
    for model in ours, stock:
        add_lora(model, target_modules=["net.2"])
    for name, _ in stock.blocks[0].named_modules():
        results = []
        for model in ours, stock:
            seen = []
            with model.blocks[0].get_submodule(name).register_forward_hook(partial(scaled, seen)):
                results.append(torch.cat([x.flatten() for x in (cases.run(model, inputs), *seen)]))
        assert relative_error(*results) < 1e-5, name


def test_a_hooked_fp8_layer_leaves_no_input_behind():
    ours, _, inputs = pair(num_layers=1)
    quantize.multiply_in_fp8(ours, DEVICE)
    layers = ours.blocks[0].attn1.to_q, ours.blocks[0].attn2.to_q
    for layer in layers:
        layer.register_forward_hook(lambda *_: None)
    cases.run(ours, inputs)
    assert [layer.rounding.kept for layer in layers] == [None, None]


@pytest.mark.parametrize(
    "context",
    [
        dense_baseline,
        lambda _: torch.enable_grad(),
        lambda _: torch.autocast(DEVICE.type, torch.bfloat16),
        lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
    ],
    ids=["dense_baseline", "gradients", "autocast", "a global hook"],
)
def test_it_gives_diffusers_bits_under(context):
    ours, stock, inputs = pair(case="wan-vace", num_layers=1)
    outputs = []
    for model in ours, stock:
        apply_vsa(model, sparsity=0)
        with torch.no_grad(), context(model), fused_passes() as passes:
            outputs.append(model(**inputs).sample)
        assert not passes.called
    assert torch.equal(*outputs)


def test_a_users_compilation_traces_diffusers_forward_once():
    ours, stock, inputs = pair()
    graphs = []
    torch.compiler.reset()
    ours.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(cases.run(ours, inputs), cases.run(stock, inputs))
    assert len(graphs) == 1
    assert fuse_blocks(ours) == {"they are compiled": 2}


def test_a_copy_runs_on_its_own_weights():
    ours, stock, inputs = pair()
    duplicate = copy.deepcopy(ours)
    ours.blocks[0].scale_shift_table.data.zero_()
    assert_agree(duplicate, stock, inputs)


@pytest.mark.parametrize("is_hooked", [False, True])
def test_unfusing_gives_diffusers_forward_back(is_hooked):
    ours, stock, inputs = pair()
    if is_hooked:
        HookRegistry.check_if_exists_or_initialize(ours.blocks[0]).register_hook(ModelHook(), "later")
    unfuse_blocks(ours)
    with fused_passes() as passes:
        assert torch.equal(cases.run(ours, inputs), cases.run(stock, inputs))
    assert not passes.called and "forward" not in vars(ours.blocks[1])
    assert not fuse_blocks(ours)
    assert_agree(ours, stock, inputs)


def test_the_first_block_is_fused_inside_the_hook_that_splits_its_tokens():
    model, inputs = make(num_layers=1)
    hook = ContextParallelSplitHook({}, None)
    HookRegistry.check_if_exists_or_initialize(model.blocks[0]).register_hook(hook, "split")
    with mock.patch.object(hook, "pre_forward", wraps=hook.pre_forward) as split, fused_passes() as passes:
        assert not fuse_blocks(model)
        cases.run(model, inputs)
    assert split.call_count == 1 and passes.called


def test_blocks_that_keep_diffusers_forward_are_counted_by_reason():
    model, _ = make(num_layers=4)
    model.blocks[0].__class__ = type("Mine", (WanTransformerBlock,), {})
    model.blocks[1].forward = own = lambda *args: args[0]
    model.blocks[2].norm3.register_forward_hook(lambda *_: None)
    assert fuse_blocks(model) == {
        "their class is Mine": 1,
        "a hook or other code has replaced their forward": 1,
        "their norms have hooks or were replaced": 1,
    }
    assert model.blocks[1].forward is own


def test_the_record_says_which_blocks_are_not_fused():
    pipe = tiny.tiny_wan_pipeline()
    pipe.transformer.blocks[0].__class__ = type("Mine", (WanTransformerBlock,), {})
    with pytest.warns(UserWarning, match="1 blocks keep diffusers' forward, as their class is Mine"):
        applied = apply_preset(pipe, None, fuse=True, device="cpu")
    assert "their class is Mine" in str(applied)
    with pytest.raises(ValueError, match="LTXVideoTransformer3DModel has others"):
        apply_preset(tiny.tiny_ltx_pipeline(), None, fuse=True, device="cpu")

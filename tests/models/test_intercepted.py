"""The families whose stock layers run, with only the attention call replaced."""

import copy
import pickle
import re

import diffusers
import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import apply_group_offloading
from diffusers.models.attention_dispatch import AttentionBackendName
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests import ROOT
from tests.models import cases
from tests.models.cases import flat, gradients, output_after_backward
from tests.models.intercepted_cases import CASES, cosmos3_inputs, h3_inputs, loss, make, run, video_shape
from tests.models.outside import MyTransformer
from tests.models.reference import VIDEO_LAYER, oracle_attention
from tests.oracle import relative_error
from tests.tiny.parts import build
from vsa_backend import Family, apply_vsa, load_vsa, register_family, remove_vsa, save_vsa
from vsa_backend.models import dense_baseline, families, gate_parameters
from vsa_backend.models._internal import describe_transformer

TOP_K = {"grouped": 2, "pooled": 4, "vsa": 4}  # at sparsity 0.7, of 5 or 6 grouped tiles, or 12 cubes
CASES_AND_MODES = [
    (name, mode) for name, case in CASES.items() for mode in TOP_K if mode == "grouped" or case.has_grid
]
with_audio = pytest.mark.parametrize("case", ["h3", "ltx-2"])


def processors(model):
    return {name: module.processor for name, module in model.named_modules() if hasattr(module, "processor")}


def oracle_in(stock, case, mode, gates=None):
    layout = CASES[case].text_first, CASES[case].segments
    kept = 3 if CASES[case].cached else TOP_K[mode]  # of 7 tiles of keys
    return oracle_attention(stock, video_shape(case), kept, mode, gates, *layout)


@pytest.mark.parametrize("case", CASES)
def test_sparsity_zero_is_stock_other_layers_are_untouched_and_removal_restores_all(case):
    model, inputs = make(case, batch=2)
    stock, own = run(model, inputs), processors(model)
    for mode in (mode for name, mode in CASES_AND_MODES if name == case):
        apply_vsa(model, sparsity=0, mode=mode)
        assert relative_error(run(model, inputs), stock) < 1e-5
    replaced = [name for name, processor in processors(model).items() if processor is not own[name]]
    assert replaced == list(filter(VIDEO_LAYER.fullmatch, own))
    assert len(replaced) == 2

    apply_vsa(model, sparsity=0.7)
    assert relative_error(run(model, inputs), stock) > 2e-5
    with dense_baseline(model):
        assert torch.equal(run(model, inputs), stock)
    remove_vsa(model)
    assert processors(model) == own
    assert torch.equal(run(model, inputs), stock)


# `pooled` reads the same grid as `vsa`, so one case for each place of the text is enough for it.
@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, mode) for case, mode in CASES_AND_MODES if mode != "pooled" or case in ("h3", "ltx-2", "motif")],
)
def test_output_and_checkpointed_gradients_match_the_oracle(case, mode):
    (model, inputs), (stock, _) = make(case, batch=cases.batch_for(case, mode)), make(case)
    apply_vsa(model, sparsity=0.7, mode=mode, dense_layers=0)
    cases.train_gates(model)
    if case != "sana-refiner":  # which has none
        model.enable_gradient_checkpointing()
    out = output_after_backward(model, inputs)

    gates = {name: gate.detach().requires_grad_() for name, gate in gate_parameters(model).items()}
    with oracle_in(stock, case, mode, gates):
        assert relative_error(out, output_after_backward(stock, inputs)) < 1e-5

    got, want = gradients(model), gradients(stock) | {name: gate.grad for name, gate in gates.items()}
    assert got.keys() == want.keys()
    assert relative_error(flat(got), flat(want)) < 1e-4
    for name in got:
        if name in gates or (
            re.search(r"(to_q|to_query|add_q_proj)\.weight", name) and VIDEO_LAYER.match(name)
        ):
            assert relative_error(got[name], want[name]) < 1e-3, name


@pytest.mark.parametrize("case", ["h3", "helios"])
def test_a_block_is_recomputed_with_the_settings_of_its_own_forward(case):
    (model, inputs), (_, smaller) = make(case), make(case, grid=(3, 4, 8))
    apply_vsa(model, sparsity=0.7)
    loss(model, inputs).backward()
    want = flat(gradients(model))

    model.enable_gradient_checkpointing()
    pending = loss(model, inputs)
    apply_vsa(model, sparsity=0.2)
    loss(model, smaller)
    with dense_baseline(model):
        pending.backward()
    assert relative_error(flat(gradients(model)), want) < 1e-6


def test_a_recompute_that_has_no_settings_is_refused():
    model, inputs = make("ltx-2")
    apply_vsa(model)
    model.transformer_blocks[1] = checkpoint_wrapper(model.transformer_blocks[1])
    with pytest.raises(RuntimeError, match=r"enable_gradient_checkpointing\(\)"):
        loss(model, inputs).backward()


@with_audio
@pytest.mark.parametrize("offload", ["leaf_level", "block_level", "sequential"])
def test_offloading(case, offload):
    from accelerate import cpu_offload

    model, inputs = make(case)
    apply_vsa(model, sparsity=0.7, mode="vsa")
    cases.train_gates(model)
    want = run(model, inputs)
    if offload == "sequential":
        cpu_offload(model, torch.device("cpu"))
    else:
        apply_group_offloading(model, "cpu", offload_type=offload, num_blocks_per_group=1)
    assert torch.equal(run(model, inputs), want)


@with_audio
def test_a_lora_and_an_adapter(case, tmp_path):
    (model, inputs), (stock, _), (fresh, _) = make(case), make(case), make(case)
    apply_vsa(model, sparsity=0.7, mode="vsa")
    cases.train_gates(model)
    without = run(model, inputs)
    for either in model, stock:
        cases.add_trained_lora(either)
    with oracle_in(stock, case, "vsa", gate_parameters(model)):
        want = run(stock, inputs)
    assert relative_error(run(model, inputs), want) < 1e-5
    assert relative_error(run(model, inputs), without) > 1e-3

    save_vsa(model, tmp_path)
    load_vsa(fresh, tmp_path)
    assert torch.equal(run(fresh, inputs), run(model, inputs))


@with_audio
@pytest.mark.parametrize("backend_first", [True, False])
def test_another_attention_backend_serves_only_the_dense_layers(
    case, backend_first, monkeypatch, sparse_calls
):
    """As FlashAttention does, the stand-in backend makes no call of SDPA."""
    from diffusers.models.attention_dispatch import _AttentionBackendRegistry as registry

    lengths = []

    def backend(query, key, value, attn_mask=None, **_):
        lengths.append((query.shape[1], key.shape[1]))
        logits = torch.einsum("bihd,bjhd->bhij", query, key) * query.shape[-1] ** -0.5
        return torch.einsum(
            "bhij,bjhd->bihd", (logits + (0 if attn_mask is None else attn_mask)).softmax(-1), value
        )

    monkeypatch.setitem(registry._backends, AttentionBackendName._NATIVE_MATH, backend)
    (model, inputs), (plain, _) = make(case), make(case)
    steps = [lambda: model.set_attention_backend("_native_math"), lambda: apply_vsa(model, sparsity=0.7)]
    for step in steps if backend_first else reversed(steps):
        step()
    got, (longest, _) = run(model, inputs), max(lengths)
    assert (lengths.count((longest, longest)), sparse_calls) == (1, [2])

    apply_vsa(plain, sparsity=0.7)
    assert relative_error(got, run(plain, inputs)) < 1e-5
    remove_vsa(model)
    assert {processor._attention_backend for processor in processors(model).values()} == {"_native_math"}


def test_ltx2_may_skip_attention_for_guidance(sparse_calls):
    (model, inputs), (stock, _) = make("ltx-2, gated heads"), make("ltx-2, gated heads")
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    inputs["spatio_temporal_guidance_blocks"] = [1]
    got = run(model, inputs)
    with oracle_in(stock, "ltx-2", "grouped"):
        assert relative_error(got, run(stock, inputs)) < 1e-5
    assert sparse_calls == [2]


def test_ltx2_with_tokens_beyond_its_grid_needs_grouped():
    model, inputs = make("ltx-2")
    apply_vsa(model, sparsity=0.7)
    want, coords = run(model, inputs), model.rope.prepare_video_coords(1, *cases.GRID, "cpu")
    inputs |= {"video_coords": coords, "num_frames": cases.GRID[0] - 1}
    assert torch.equal(run(model, inputs), want)
    apply_vsa(model, mode="pooled")
    with pytest.raises(ValueError, match="LTX-2's tokens form none: use 'grouped'"):
        run(model, inputs)


def test_cosmos3_groups_a_control_video_with_the_video():
    (model, _), (stock, _) = make("cosmos-3"), make("cosmos-3")
    inputs = cosmos3_inputs(None, (3, 6, 9), 1, videos=2)
    del inputs["timestep"]
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    with oracle_attention(stock, (2 * 162,), 2, "grouped"):
        want = run(stock, inputs)
    assert relative_error(run(model, inputs), want) < 1e-5


@pytest.mark.parametrize("keyframes", [(), ("first", "last")])
def test_h3s_layout_is_read_from_its_inputs(keyframes):
    inputs, family = h3_inputs(None, (3, 4, 5), 1, keyframes), families.family_of(make("h3")[0])
    assert (family.grid(None, inputs), family.segments(inputs)) == ((3, 4, 5), (70, 20 * len(keyframes), 10))
    inputs["position_ids"][-2:] = inputs["position_ids"][-2:].flip(0)
    assert family.grid(None, inputs) == (60,)


@pytest.mark.parametrize(
    ("case", "config", "change", "message"),
    [
        ("skyreels", {"num_frame_per_block": 5}, {}, "not a causal or block mask"),
        ("ltx-2", {}, {"video_self_attention_mask": torch.ones(1, 270, 270)}, "not a causal or block mask"),
        ("kandinsky-5", {}, {"sparse_params": {"to_fractal": False}}, "block mask of its own"),
    ],
)
def test_a_call_that_cannot_be_sparse_is_refused(case, config, change, message):
    model, inputs = make(case, **config)
    apply_vsa(model)
    with pytest.raises(ValueError, match=message):
        run(model, inputs | change)


@pytest.mark.parametrize("case", ["helios", "framepack", "kandinsky-s2v", "sana-refiner"])
def test_a_family_with_no_grid_refuses_cubes_at_once(case):
    model, _ = make(case)
    with pytest.raises(ValueError, match="use 'grouped'"):
        apply_vsa(model, mode="vsa")
    assert not gate_parameters(model)


def with_processor(attention):
    model, inputs = make("chronoedit")

    def processor(attn, states, *_):
        x = states.unflatten(2, (attn.heads, -1)).transpose(1, 2)
        return attention(x, x, x).transpose(1, 2).flatten(2)

    for block in model.blocks:
        block.attn1.processor = type("Own", (), {"__call__": lambda _, *args: processor(*args)})()
    return model, inputs


@pytest.mark.parametrize(
    ("attention", "message"),
    [
        (lambda q, k, v: q @ (k.mT @ v), "never called scaled_dot_product_attention"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), "is causal"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.1), "has dropout"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :, 1:], v[:, :, 1:]), "not self-attention"),
        (
            lambda *xs: F.scaled_dot_product_attention(*(x[:, :, 1:] for x in xs)),
            "should have 270 video tokens",
        ),
    ],
)
def test_a_layer_that_cannot_be_sparse_is_never_dense_in_silence(attention, message):
    model, inputs = with_processor(attention)
    apply_vsa(model)
    with pytest.raises((RuntimeError, ValueError), match=message):
        run(model, inputs)


def test_a_layers_scale_and_shared_heads_are_kept():
    model, inputs = with_processor(
        lambda q, k, v: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], scale=0.1, enable_gqa=True)
    )
    stock = run(model, inputs)
    apply_vsa(model, sparsity=0)
    assert relative_error(run(model, inputs), stock) < 1e-5


def mine(**members):
    """A model from outside, and a family that describes it but for these members."""
    members = {"name": "Mine", "blocks": ("layers",), "attention": "self_attn", "text": "first"} | members
    model_class = type("Mine", (MyTransformer,), {})
    register_family(model_class, type("Mine", (Family,), members)())
    return build(model_class)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"text": "First"}, "Mine.text must be 'first', 'last' or None, got 'First'"),
        ({"blocks": ("layers", "later_layers")}, "Mine.blocks names 'later_layers', which Mine lacks"),
    ],
)
def test_a_mistake_in_a_family_is_named(members, message):
    with pytest.raises(ValueError, match=message):
        apply_vsa(mine(**members))


def test_a_family_may_name_its_one_list_of_blocks_alone(sparse_calls):
    model = mine(blocks="layers")
    apply_vsa(model, sparsity=0.7, dense_layers=0)
    model(torch.randn(1, 16, *cases.GRID), torch.randn(1, 7, 16))
    assert sparse_calls == [2, 2]


def test_text_that_comes_joined_to_the_video_stays_dense_or_is_refused():
    """As in FLUX's later blocks."""

    def second_layers_output(model, joined):
        apply_vsa(model, sparsity=0.7)
        attn, outputs = model.layers[1].self_attn, []
        if joined:
            attn.forward = lambda x, text: attn.processor(attn, torch.cat([text, x], 1), text[:, :0])[:, 70:]
        attn.register_forward_hook(lambda *call: outputs.append(call[-1]))
        model(*inputs)
        return outputs[0]

    inputs, grid = (torch.randn(1, 16, *cases.GRID), torch.randn(1, 70, 16)), lambda *_: (270,)
    with pytest.raises(ValueError, match=r"cannot tell the text .* must have a `grid`"):
        second_layers_output(mine(), joined=True)
    assert torch.equal(
        second_layers_output(mine(grid=grid), joined=True), second_layers_output(mine(), joined=False)
    )


@pytest.mark.parametrize("case", ["h3", "ltx-2", "kandinsky-5", "motif", "easyanimate"])
def test_the_processor_alone_names_the_model_that_it_cannot_run(case):
    model, inputs = make(case)
    for module in model.modules():
        if hasattr(module, "processor"):
            module.processor = cases.VSAAttnProcessor()
    with pytest.raises(TypeError, match=f"layer of {type(model).__name__}, so .* call apply_vsa"):
        run(model, inputs)
    with pytest.raises(ValueError, match="load the model again"):
        apply_vsa(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_model_of_its_own(duplicate):
    model, inputs = make("ltx-2")
    apply_vsa(model, sparsity=0.7)
    want, other = run(model, inputs), duplicate(model)
    remove_vsa(model)
    assert torch.equal(run(other, inputs), want)


def test_the_table_in_the_docs_has_every_video_transformer_of_diffusers():
    """A new class needs a family or a reason, and a row."""
    not_for_video = {"JoyImageEditTransformer3DModel", "JoyImageEditPlusTransformer3DModel"}
    shipped = {
        name
        for name in dir(diffusers)
        if re.search("Transformer3DModel$|OmniTransformer$|VideoTransformer", name)
    }
    page = (ROOT / "docs" / "families.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"^\| `(\w+Transformer\w*)` \|(.*)", page, re.MULTILINE))
    assert rows.keys() == shipped - not_for_video
    for name, row in rows.items():
        assert (families.refusal(name) is None) == ("`grouped`" in row or "| all |" in row), name
        assert families.refusal(name) is None or families.UNSUPPORTED[name] in row, name
    tested = [case.build() for case in CASES.values()] + [built() for built, _ in cases.CASES.values()]
    assert {type(model).__name__ for model in tested} == rows.keys() - families.UNSUPPORTED.keys()


def test_an_unsupported_model_is_refused_with_the_reason():
    with torch.device("meta"):
        model = diffusers.SanaVideoTransformer3DModel(num_layers=1)
    with pytest.raises(TypeError, match="SanaVideoTransformer3DModel: its attention is linear"):
        apply_vsa(model)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["grouped", "vsa"])
@with_audio
def test_on_the_kernels(case, mode):
    """The yardstick is the stock model's own bfloat16 error, with room for near-tied tiles to swap."""

    def results(dtype, backend):
        model, inputs = make(case, device="cuda", dtype=dtype, attention_head_dim=64)
        if backend is not None:
            apply_vsa(model, sparsity=0.7, mode=mode, dense_layers=0, backend=backend)
            cases.train_gates(model)
        model.enable_gradient_checkpointing()
        loss(model, inputs).backward()
        return run(model, inputs), flat(gradients(model))

    stock_errors = map(relative_error, results(torch.bfloat16, None), results(torch.float32, None))
    errors = map(relative_error, results(torch.bfloat16, "triton"), results(torch.float32, "torch"))
    for error, stock_error in zip(errors, stock_errors, strict=True):
        assert error < 2 * stock_error + 2e-2


@pytest.mark.parametrize(
    ("head_dim", "ending"),
    [(64, "and pooled"), (96, "in grouped mode only"), (192, "do not take this head size")],
)
def test_a_models_description_says_in_which_modes_the_kernels_take_its_heads(head_dim, ending):
    with torch.device("meta"):
        model = CASES["allegro"].build(attention_head_dim=head_dim)
    assert describe_transformer(model).endswith(ending)

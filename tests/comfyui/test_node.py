"""The node without ComfyUI, on calls of the form that ComfyUI makes."""

import copy
import json
import logging
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests import ROOT
from time_comfyui import with_node
from vsa_backend import comfyui, video_sparse_attention

OVERRIDE = "optimized_attention_override"
SCHEDULE = torch.linspace(1, 0, 11)
DENSE = "what ComfyUI's own attention gives"


class Model:
    def __init__(self, **options):
        self.model_options = {"transformer_options": options}

    def clone(self):
        return copy.deepcopy(self)


def patched(model=None, **changes):
    return with_node(model or Model(), **{"min_tokens": 256, "sparsity": "0.75"} | changes)


def forward_options(model, sigma=0.5, **told):
    sigmas = {"sigmas": torch.tensor([sigma]), "sample_sigmas": SCHEDULE}
    return model.model_options["transformer_options"] | sigmas | told


def call(options, *args, **keywords):
    args = args or (*torch.randn(3, 1, 256, 16), 2)
    return options[OVERRIDE](lambda *_, **__: DENSE, *args, transformer_options=options, **keywords)


def the_op(q, k, v, **settings):
    return video_sparse_attention(q, k, v, mode="grouped", **settings)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("output_heads_first", [False, True])
def test_each_layout_gives_the_ops_result_with_a_scale_and_shared_heads(heads_first, output_heads_first):
    q, (k, v) = torch.randn(2, 300, 4, 8), torch.randn(2, 2, 300, 2, 8)
    tensors = [x.transpose(1, 2) if heads_first else x.flatten(2) for x in (q, k, v)]
    got = call(
        forward_options(patched(), block_index=1), *tensors, heads=4, scale=0.5, enable_gqa=True,
        skip_reshape=heads_first, skip_output_reshape=output_heads_first,
    )  # fmt: skip
    want = the_op(q, k, v, sparsity=0.75, scale=0.5)
    torch.testing.assert_close(got, want.transpose(1, 2) if output_heads_first else want.flatten(2))


H3 = SimpleNamespace(segments=[(0, 300, "text"), (300, 340, "audio"), (340, 852, "video")])


@pytest.mark.parametrize(
    ("inputs", "told", "settings"),
    [
        ({"tolerance": " 0.5 "}, {}, {"tolerance": 0.5}),
        ({"tolerance": "0.1:0.5"}, {"sigma": 0.1}, {"tolerance": 0.5}),
        ({"sparsity": "0.5:0.9", "dense_fraction": 0}, {"sigma": 1.0}, {"sparsity": 0.5}),
        ({"sparsity": "0.5:0.9"}, {"sigma": 0.1}, {"sparsity": 0.9}),
        ({"precision": "int8"}, {}, {"sparsity": 0.75, "precision": "int8"}),
        ({}, {"minimax_h3_layout": H3}, {"sparsity": 0.75, "text_tokens": 340, "text_first": True}),
        ({}, {"img_slice": [20, 852]}, {"sparsity": 0.75, "text_tokens": 20, "text_first": True}),
    ],
)
def test_the_inputs_and_the_models_layout_reach_the_op(inputs, told, settings):
    q, k, v = torch.randn(3, 1, 852, 1, 16)
    got = call(
        forward_options(patched(**inputs), block_index=1, **told), q[:, :, 0], k[:, :, 0], v[:, :, 0], 1
    )
    torch.testing.assert_close(got, the_op(q, k, v, **settings).flatten(2))


def test_a_call_that_forbids_low_precision_gets_none():
    q, k, v = torch.randn(3, 1, 256, 1, 16)
    options = forward_options(patched(precision="int8"), block_index=1)
    got = call(options, q[:, :, 0], k[:, :, 0], v[:, :, 0], 1, low_precision_attention=False)
    torch.testing.assert_close(got, the_op(q, k, v, sparsity=0.75).flatten(2))


@pytest.mark.parametrize(
    ("inputs", "told", "changes", "reason"),
    [
        ({}, {}, {"k": torch.ones(1, 512, 16), "v": torch.ones(1, 512, 16)}, "in cross-attention"),
        ({}, {}, {"v": torch.ones(1, 300, 8)}, "k and v differ in shape"),
        ({}, {}, {"mask": torch.zeros(300, 300)}, "has a mask"),
        ({}, {"minimax_h3_layout": H3}, {}, "on 0 video tokens"),
        ({"min_tokens": 301}, {}, {}, "on 300 video tokens, as min_tokens is 301"),
        ({"precision": "int8"}, {"sigma": 1.0}, {}, "in the first 2 of 10 steps"),
        ({"dense_layers": 2}, {}, {}, "dense_layers is 2"),
        ({"sparsity": "0"}, {}, {}, "keeps every tile"),
    ],
)
def test_a_declined_call_reaches_the_earlier_override_as_it_came(inputs, told, changes, reason, caplog):
    caplog.set_level(logging.INFO)
    seen, func = [], object()
    model = patched(
        Model(**{OVERRIDE: lambda *args, **keywords: seen.append((args, keywords)) or DENSE}), **inputs
    )
    options = forward_options(model, block_index=1, **told)
    q, k, v, mask = (dict.fromkeys("qkv", torch.ones(1, 300, 16)) | {"mask": None} | changes).values()
    keywords = {"transformer_options": options, "unknown": 1}
    assert [options[OVERRIDE](func, q, k, v, 2, mask, **keywords) for _ in range(2)] == [DENSE] * 2
    assert seen == [((func, q, k, v, 2, mask), keywords)] * 2
    (message,) = caplog.messages
    assert reason in message


def test_sparse_calls_are_logged_once_as_is_a_sampler_without_sigmas(caplog):
    caplog.set_level(logging.INFO)
    options = patched(dense_layers=0).model_options["transformer_options"]
    assert all(call(options) is not DENSE for _ in range(2))
    no_steps, sparse = caplog.messages
    assert "does not tell its sigmas" in no_steps
    assert sparse.endswith("sparse on 256 tokens at sparsity 0.75")


def test_each_sampler_counts_its_own_steps_and_a_sigma_between_two_is_the_earlier_step():
    model = patched(dense_layers=0)
    for schedule, sigmas, dense in [
        (SCHEDULE, [1.0, 0.9, 0.81, 0.800001, 0.0], 3),
        (SCHEDULE[5:], [0.5, 0.4, 0.1], 1),
    ]:
        got = [call(forward_options(model, sigma, sample_sigmas=schedule)) is DENSE for sigma in sigmas]
        assert got == [index < dense for index in range(len(sigmas))]


def test_layers_are_counted_where_the_model_gives_no_index():
    model, (x, text) = patched(dense_layers=2), torch.randn(1, 263, 16).split(256, 1)
    for options in forward_options(model), forward_options(model):
        layers = [(call(options) is DENSE, call(options, x, text, text, 2) is DENSE) for _ in range(3)]
        assert layers == [(True, True), (True, True), (False, True)]


def test_the_given_model_is_untouched_and_a_second_node_replaces_the_first():
    stock = Model()
    first = patched(stock, dense_fraction=0, dense_layers=0)
    second = patched(first, dense_fraction=1)
    assert stock.model_options == {"transformer_options": {}}
    assert call(forward_options(first)) is not DENSE
    assert call(forward_options(second)) is DENSE


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"sparsity": "87.5"}, "below 1"),
        ({"sparsity": "0,9"}, "got '0,9'"),
        ({"sparsity": ""}, "sparsity is the share"),
        ({"sparsity": "0.5:"}, "a ramp is two numbers"),
        ({"tolerance": "5%"}, "0.05 allows 5%"),
        ({"backend": "cuda"}, "backend must be"),
    ],
)
def test_a_bad_input_is_refused_before_sampling(inputs, message):
    with pytest.raises(ValueError, match=message):
        patched(**inputs)


def test_the_example_workflow_holds_the_nodes_inputs_in_order_at_their_defaults():
    """Saved workflows rely on these names and on their order."""
    ((name, node),) = comfyui.NODE_CLASS_MAPPINGS.items()
    workflow = json.loads((ROOT / "docs" / "comfyui-wan.json").read_bytes())
    (inputs,) = (item["inputs"] for item in workflow.values() if item["class_type"] == name)
    widgets = node.INPUT_TYPES()["required"]
    assert list(inputs.items()) == [
        (key, mock.ANY if key == "model" else widget[1]["default"]) for key, widget in widgets.items()
    ]


def test_the_parts_into_which_ltx_splits_attention_under_a_guide_mask_are_logged_as_masked(caplog):
    caplog.set_level(logging.INFO)
    options, x = forward_options(patched(), block_index=1), torch.randn(1, 400, 16)
    for q, mask in (
        (x[:, :300], torch.zeros(1, 400)),
        (x[:, 300:350], torch.zeros(50, 400)),
        (x[:, 350:], None),
    ):
        assert call(options, q, x, x, 2, mask=mask) is DENSE
    call(options, x, x[:, :7], x[:, :7], 2, mask=torch.zeros(1, 7))
    guide, text = caplog.messages
    assert guide.endswith("dense on 400 tokens, as the call has a mask")
    assert text.endswith("dense in cross-attention")


@pytest.mark.parametrize("node_ran_first", [False, True])
def test_a_graph_that_torch_compile_model_made_without_the_node_is_not_used_with_it(node_ran_first):
    def block(x, transformer_options):
        if OVERRIDE in transformer_options:
            return transformer_options[OVERRIDE](None, x, x, x, 1, transformer_options=transformer_options)
        return x + 1

    def all_but_the_options(guards):
        return ["transformer_options" not in guard.name for guard in guards]

    x = torch.randn(1, 256, 16)
    compiled = torch.compile(
        block, backend=lambda graph, *_, **__: graph, options={"guard_filter_fn": all_but_the_options}
    )
    model = patched() if node_ran_first else None  # in a workflow with two samplers, one of them without it
    compiled(x, {})
    options = forward_options(model or patched(), block_index=1)
    if node_ran_first:
        ((wrapper,),) = options["wrappers"]["apply_model"].values()
        compiled = partial(wrapper, compiled)
    got = compiled(x, options)
    torch.testing.assert_close(got, the_op(*[x[:, :, None]] * 3, sparsity=0.75).flatten(2))


@pytest.mark.parametrize("gate", [None, torch.nn.Linear(1, 1)])
def test_gates_that_comfyui_kept_are_said_to_be_unused(gate, caplog):
    model = Model()
    model.model = torch.nn.ModuleDict({"attn": torch.nn.Module()})
    model.model.attn.to_gate_compress = gate
    patched(model)
    assert ("neither its gates" in caplog.text) == (gate is not None)

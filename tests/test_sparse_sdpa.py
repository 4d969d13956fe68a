"""`sparse_sdpa` on transformers in plain PyTorch."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import ROOT, oracle
from tests.ops.compare import assert_within, kept_mask
from tests.oracle import relative_error
from vsa_backend import sparse_sdpa, video_sparse_attention
from vsa_backend.ops import group_tokens

pytestmark = pytest.mark.filterwarnings("error:Nothing inside sparse_sdpa")
TOKENS, TEXT = 200, 7
sparse = partial(sparse_sdpa, sparsity=0.5, min_tokens=100)  # keeps 2 of 4 tiles


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, mask=None):
        q, k, v = (3 * self.qkv(x)).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        out = F.scaled_dot_product_attention(q, k, v, mask)
        out = out + F.scaled_dot_product_attention(q, k[:, :, :TEXT], v[:, :, :TEXT])
        return x + out.transpose(1, 2).flatten(2).sin()


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, mask=None, checkpointing=False):
        for block in self.blocks:
            x = checkpoint(block, x, mask, use_reentrant=False) if checkpointing else block(x, mask)
        return x


def results(function, module, x, context=None):
    """The output and every gradient. The backward runs after the context, in another thread, as on a GPU."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    with context or contextlib.nullcontext():
        out = function(x)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(out.sin().sum().backward).result()
    return out.detach(), x.grad, torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def assert_same(got, want):
    assert_within(list(map(relative_error, got, want)), 1e-4)


def oracle_attention(text_mask=None, text_first=False):
    stock, text = F.scaled_dot_product_attention, 0 if text_mask is None else TEXT

    def sdpa(query, key, value, *others):
        if key.shape[2] == TEXT:
            return stock(query, key, value, *others)
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        video = [x.narrow(1, text * text_first, TOKENS - text) for x in (q, k, v)]
        order = group_tokens(*video[:2])
        kept = kept_mask(*video, None, 2, "grouped", "auto", order=order)
        out = oracle.grouped_attention(q, k, v, order, kept, text_first=text_first, text_mask=text_mask)
        return out.to(query.dtype).transpose(1, 2)

    return mock.patch.object(F, "scaled_dot_product_attention", sdpa)


def padding(text_first):
    """Which text is valid, and the same over all keys."""
    valid = torch.arange(TEXT) < torch.tensor([[3], [TEXT]])
    return valid, F.pad(valid, (0, TOKENS - TEXT) if text_first else (TOKENS - TEXT, 0), value=True)


@pytest.mark.parametrize("text_first", [True, False])
def test_a_transformer_gives_the_oracles_output_and_gradients_and_stock_ones_at_sparsity_zero(text_first):
    model, x, (valid, keys) = Transformer().double(), torch.randn(2, TOKENS, 16).double(), padding(text_first)
    run = partial(results, partial(model, mask=keys[:, None, None]), model, x)
    got, stock = run(sparse(text_tokens=TEXT, text_first=text_first)), run()
    assert_same(got, run(oracle_attention(valid, text_first)))
    assert relative_error(got[0], stock[0]) > 0.01
    assert all(map(torch.equal, run(sparse(sparsity=0)), stock))


def test_pytorchs_encoder_layer_is_sparse_in_training_and_in_inference():
    layer = nn.TransformerEncoderLayer(16, 2, 16, dropout=0.0, batch_first=True)
    x, (valid, keys) = 3 * torch.randn(2, TOKENS, 16), padding(False)
    run = partial(results, partial(layer, src_key_padding_mask=~keys), layer, x)
    got = run(sparse(text_tokens=TEXT))
    assert_same(got, run(oracle_attention(valid)))
    assert relative_error(got[0], run()[0]) > 1e-3
    with torch.no_grad(), sparse(text_tokens=TEXT):
        assert relative_error(layer.eval()(x, src_key_padding_mask=~keys), got[0]) < 1e-5


@pytest.mark.parametrize(("batch", "mask_shape"), [((), (TOKENS, 150)), ((3,), (6, TOKENS, 150))])
def test_multihead_attention_at_sparsity_zero_is_pytorchs(batch, mask_shape):
    layer = nn.MultiheadAttention(16, 2, dropout=0.5, bias=False, kdim=8, vdim=4).eval()
    k, v = torch.randn(150, *batch, 8), torch.randn(150, *batch, 4)
    masks = {"attn_mask": torch.rand(mask_shape) < 0.5, "key_padding_mask": torch.rand(*batch, 150) < 0.5}
    run = partial(
        results,
        lambda q: layer(q, k, v, need_weights=False, **masks)[0],
        layer,
        torch.randn(TOKENS, *batch, 16),
    )
    assert_same(run(sparse(sparsity=0)), run())


@pytest.mark.parametrize("setting", [{"sparsity": 0.5}, {"tolerance": 0.5}, {"precision": "int8"}])
def test_the_settings_the_scale_shared_heads_and_more_keys_reach_the_op(setting):
    q, (k, v) = torch.randn(1, 2, 100, 8), torch.randn(2, 1, 1, TOKENS, 8)
    with sparse_sdpa(min_tokens=100, **setting):
        got = F.scaled_dot_product_attention(query=q, key=k, value=v, scale=0.2, enable_gqa=True)
    want = video_sparse_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), mode="grouped", scale=0.2, **setting
    )
    assert torch.equal(got, want.transpose(1, 2))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("largest_key", [1e-4, 1, 6e4])
def test_a_scale_does_not_overflow_fp16(largest_key, autocast):
    q, k, v = torch.rand(3, 1, 1, 256, 16) * 2 - 1
    x = [y.half().float() if autocast else y.half() for y in (q * 6e4, k * largest_key, v)]
    want = F.scaled_dot_product_attention(*(y.double() for y in x), scale=1)
    for setting, bar in ({"sparsity": 0.01}, 1e-3), ({"tolerance": 0.05}, 0.05):  # the first keeps every tile
        with torch.autocast("cpu", torch.float16, enabled=autocast), sparse_sdpa(min_tokens=1, **setting):
            got = F.scaled_dot_product_attention(*x, scale=1)
        assert relative_error(got, want) < bar


def test_an_inner_context_at_sparsity_zero_keeps_a_call_dense_and_no_sparse_call_warns():
    x = torch.randn(3, 1, 1, TOKENS, 8)
    with pytest.warns(UserWarning, match="min_tokens=100"), sparse(), sparse(sparsity=0):
        got = F.scaled_dot_product_attention(*x, is_causal=True)
    assert torch.equal(got, F.scaled_dot_product_attention(*x, is_causal=True))


@pytest.mark.parametrize("inner", [{"sparsity": 0}, {"sparsity": 0, "min_tokens": 1}, {"sparsity": 0.9}])
def test_a_call_that_the_inner_context_leaves_is_stock_whatever_the_outer_would_do(inner):
    x, layer = torch.randn(3, 1, 1, TOKENS, 8), nn.MultiheadAttention(8, 1)

    def calls():
        attended = [F.scaled_dot_product_attention(*x, is_causal=causal) for causal in (False, True)]
        return *attended, *layer(*x[:, 0, 0]), layer(*x[:, 0, 0], need_weights=False)[0]

    with pytest.warns(UserWarning, match="Nothing inside"), sparse(), sparse_sdpa(**inner):
        got = calls()
    assert all(map(torch.equal, got, calls()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"is_causal": True}, "is causal"),
        ({"dropout_p": 0.1}, "has dropout"),
        ({"attn_mask": padding(True)[1][:1]}, "may only hide"),
        ({"attn_mask": torch.ones(TOKENS, TOKENS).tril(TOKENS - 3).bool()}, "may only hide"),
        ({"attn_mask": -1.0 * ~padding(False)[1][:1]}, "may only hide"),
        ({"attn_mask": torch.zeros(1, TOKENS, requires_grad=True)}, "may only hide"),
    ],
)
def test_a_long_call_that_cannot_be_sparse_is_refused(options, message):
    with pytest.raises(ValueError, match=message), sparse(text_tokens=TEXT):
        F.scaled_dot_product_attention(*torch.randn(3, 1, 1, TOKENS, 8), **options)


@pytest.mark.parametrize(("need_weights", "message"), [(True, "need_weights=False"), (False, "add_bias_kv")])
def test_so_is_such_multihead_attention(need_weights, message):
    with pytest.raises(ValueError, match=message), sparse():
        nn.MultiheadAttention(8, 1, add_bias_kv=True)(*torch.randn(3, TOKENS, 8), need_weights=need_weights)


@pytest.mark.parametrize(
    "setting",
    [{"sparsity": 90}, {"tolerance": 0}, {"tolerance": 0.1, "sparsity": 0.5}, {"precision": "fp4"},
     {"backend": "cuda"}, {"min_tokens": 1.5}, {"text_tokens": -1}],
)  # fmt: skip
def test_a_bad_setting_is_refused_at_once(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        sparse_sdpa(**setting)


@pytest.fixture
def block():
    torch.compiler.reset()
    return Block()


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def assert_sparse(function, block, context=None):
    x = torch.randn(1, TOKENS, 16)
    assert_same(results(function, block, x, context), results(block, block, x, oracle_attention()))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_context_is_recomputed_sparse(block, reentrant):
    assert_sparse(partial(checkpoint, sparse()(block), use_reentrant=reentrant), block)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_checkpoint_inside_the_context_is_refused(block, reentrant, is_compiled):
    function, x = compiled(block) if is_compiled else block, torch.randn(1, TOKENS, 16, requires_grad=True)
    with sparse(), torch.set_grad_enabled(not reentrant):
        function(x)  # the checkpoint will find this graph ready
    with pytest.raises(RuntimeError, match="would recompute this attention dense"), sparse():
        checkpoint(function, x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_so_is_one_inside_a_context_that_is_itself_checkpointed(block, reentrant):
    inner = sparse()(partial(checkpoint, block, use_reentrant=reentrant))
    with pytest.raises(RuntimeError, match="would recompute this attention dense"):
        results(partial(checkpoint, inner, use_reentrant=reentrant), block, torch.randn(1, TOKENS, 16))


def test_a_compiled_checkpoint_is_sparse_inside_the_context(block):
    assert_sparse(compiled(lambda x: checkpoint(block, x, use_reentrant=False)), block, sparse())


def test_the_context_compiles_inside_a_checkpoint(block):
    inside = sparse()(block.forward)
    assert_sparse(compiled(lambda x: checkpoint(inside, x, use_reentrant=False)), block)


def test_the_examples_of_its_page_agree():
    names = {"model": Transformer(), "tokens": torch.randn(1, TOKENS, 16)}
    page = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    code = "\n".join(
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "sparse_sdpa" in block
    )
    exec(code.replace("sparse_sdpa(", "sparse_sdpa(min_tokens=100, "), names)
    parameters = list(names["model"].parameters())
    assert_same([x.grad for x in parameters], torch.autograd.grad(names["out"].square().mean(), parameters))

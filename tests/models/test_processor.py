import gc
import warnings

import pytest
import torch
from diffusers import DiTTransformer2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoRotaryPosEmbed
from diffusers.models.transformers.transformer_ltx import LTXVideoRotaryPosEmbed
from diffusers.models.transformers.transformer_wan import WanRotaryPosEmbed
from hypothesis import example, given
from hypothesis import strategies as st

from tests.models import cases
from tests.models.cases import GRID, inputs_for, make, run
from tests.models.reference import oracle_attention
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend import VSAAttnProcessor, apply_vsa
from vsa_backend.models import ShortSequenceWarning
from vsa_backend.models.grid import read_grid


def test_the_one_liner_generates_and_warns_once(sparse_calls):
    pipe = tiny_wan_pipeline()
    pipe.transformer.set_attn_processor(VSAAttnProcessor())
    with pytest.warns(UserWarning, match=r"Only apply_vsa\(pipe\) adds the dense first steps") as caught:
        cases.generate(pipe, steps=2)
    assert sparse_calls == [1] * 8
    assert sum("apply_vsa" in str(warning.message) for warning in caught) == 1


def test_vsa_mode_without_a_gate_drops_tiles():
    (model, inputs), (stock, _) = make(), make()
    cases.set_bare_processor(model, sparsity=0.7, mode="vsa")
    with oracle_attention(stock, GRID, 4, "vsa"):
        assert relative_error(run(model, inputs), run(stock, inputs)) < 1e-5


@pytest.mark.parametrize("case", ["wan", "ltx"])
def test_cross_attention_is_stock_even_with_as_many_text_as_video_tokens(case):
    model, _ = make(case)
    cross = next(module for name, module in model.named_modules() if name.endswith("attn2"))
    video, text = torch.randn(2, 1, 270, 32)
    stock = cross(video, text)
    cases.set_bare_processor(model)
    assert torch.equal(cross(video, text), stock)


def test_portrait_and_landscape_in_turn_and_after_an_error():
    model, _ = make()
    cases.set_bare_processor(model, sparsity=0.7, mode="pooled")
    for grid in [(2, 6, 9), (2, 9, 6)] * 2:
        inputs, (fresh, _) = inputs_for("wan", model, grid), make()
        cases.set_bare_processor(fresh, sparsity=0.7, mode="pooled")
        with pytest.raises(ZeroDivisionError), model.blocks[1].register_forward_pre_hook(lambda *_: 1 / 0):
            run(model, inputs_for("wan", model, grid[::-1]))
        assert torch.equal(run(model, inputs), run(fresh, inputs))
    gc.collect()
    assert len(model.blocks[0].attn1.processor._read_grid._grids) == 0


TABLES = {
    "wan": lambda grid: WanRotaryPosEmbed(128, (1, 1, 1), 64)(torch.empty(1, 1, *grid)),
    "hunyuan": lambda grid: HunyuanVideoRotaryPosEmbed(1, 1, [16, 56, 56])(torch.empty(1, 1, *grid)),
    "cogvideox": lambda grid: get_3d_rotary_pos_embed(64, ((0, 7), (30, 37)), grid[1:], grid[0]),
    "ltx": lambda grid: LTXVideoRotaryPosEmbed(128)(torch.empty(2), *grid, (8 / 25, 32, 32)),
}


@pytest.mark.parametrize("family", TABLES)
@given(
    grid=st.tuples(st.integers(1, 6), st.integers(1, 12), st.integers(1, 12)),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
)
@example(grid=(1, 1, 1), dtype=torch.float32)
@example(grid=(4, 1, 8), dtype=torch.bfloat16)
@example(grid=(3, 30, 52), dtype=torch.bfloat16)
def test_the_grid_is_read_from_the_tables(family, grid, dtype):
    cos, sin = (table.to(dtype) for table in TABLES[family](grid))
    assert read_grid(cos, sin) == tuple(sorted(grid, key=lambda size: size > 1))


def test_tables_of_no_grid_are_refused():
    cos, sin = (torch.cat([table[-9:], table]) for table in TABLES["hunyuan"](GRID))
    with pytest.raises(ValueError, match="279 tokens do not form"):
        read_grid(cos, sin)


def test_a_grid_that_does_not_match_the_tokens_is_named():
    model, inputs = make()
    apply_vsa(model)
    with pytest.raises(ValueError, match="grid 5x6x9 gives this layer 270 video tokens, but it got 200"):
        model.blocks[1].attn1(torch.randn(1, 200, 32), None, None, model.rope(inputs["hidden_states"]))


def test_a_mask_over_video_tokens_is_refused():
    wan, inputs = make()
    apply_vsa(wan)
    video, mask = torch.randn(1, 270, 32), torch.ones(270, 270, dtype=torch.bool).tril()
    with pytest.raises(ValueError, match=r"cannot honour this attention mask .*\(270, 270\)"):
        wan.blocks[1].attn1(video, None, mask, wan.rope(inputs["hidden_states"]))

    hunyuan, _ = make("hunyuan")
    apply_vsa(hunyuan)
    mask, tables = torch.arange(277).view(1, 1, 1, -1) > 0, hunyuan.rope(inputs["hidden_states"])
    with pytest.raises(RuntimeError, match="mask that hides video tokens"):
        hunyuan.transformer_blocks[0].attn(video, video[:, :7], mask, image_rotary_emb=tables)


def test_an_unknown_family_is_named():
    with pytest.raises(TypeError, match=r"does not support DiTTransformer2DModel.*Wan"):
        apply_vsa(DiTTransformer2DModel(num_attention_heads=1, attention_head_dim=8, num_layers=1))
    with pytest.raises(TypeError, match="does not recognise this Attention layer"):
        Attention(8, processor=VSAAttnProcessor())(torch.randn(1, 64, 8))


@pytest.mark.parametrize("sparsity", [90, -0.1, 1, float("nan"), "0.5"])
def test_sparsity_is_the_share_dropped(sparsity):
    with pytest.raises(ValueError, match="share of tiles dropped"):
        VSAAttnProcessor(sparsity=sparsity)
    with pytest.raises(ValueError, match="share of tiles dropped"):
        apply_vsa(make()[0], sparsity=sparsity)


def test_a_short_sequence_is_pointed_out_once(monkeypatch):
    model, inputs = make()
    apply_vsa(model, dense_layers=0)
    monkeypatch.setattr("vsa_backend.models.layer.DENSE_WINS_BELOW", {"grouped": 270})
    with warnings.catch_warnings(record=True, action="always") as caught:
        run(model, inputs)
        assert not caught
        for _ in range(2):
            run(model, inputs_for("wan", model, (1, 9, 8)))
    assert [warning.category for warning in caught] == [ShortSequenceWarning]


def test_forcing_triton_says_what_is_missing():
    model, inputs = make()
    apply_vsa(model, backend="triton")
    with pytest.raises(RuntimeError, match="The Triton kernels cannot run: "):
        run(model, inputs)

"""The docs' Python examples run, in order, and do what their pages say."""

import re
from unittest import mock

import pytest
import torch
from diffusers import WanPipeline
from peft import get_peft_model_state_dict

from tests import ROOT, oracle
from tests.models import cases
from tests.models.outside import MyTransformer, tiny_image_model
from tests.models.reference import oracle_attention
from tests.oracle import relative_error
from tests.test_sparse_sdpa import Transformer
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, load_vsa, save_vsa
from vsa_backend.models import families, gate_parameters, settings_of

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")


def run_page(page, part=".*", **names):
    """`part` is a pattern for the stretch of the page to run."""
    text = re.search(part, (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[0]
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


@pytest.fixture(autouse=True)
def files_that_the_pages_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformer = tiny_wan_pipeline().transformer
    cases.add_trained_lora(transformer)
    WanPipeline.save_lora_weights("my-lora", get_peft_model_state_dict(transformer))
    apply_vsa(transformer, mode="vsa", sparsity=0.7)
    cases.train_gates(transformer)
    save_vsa(transformer, "my-adapter")


@pytest.mark.filterwarnings("ignore:Nothing inside sparse_sdpa")
def test_the_examples_of_the_ops_page_run():
    names = run_page("ops.md", model=Transformer(), tokens=torch.randn(1, 8, 16))
    assert names["trained"].shape == names["q"].shape


def test_the_rules_of_the_masks_page_are_measured_beside_ours(capsys):
    call = {"prompt": "a cat", "height": 64, "width": 256, "num_frames": 13, "max_sequence_length": 8}
    call |= {"num_inference_steps": 1, "guidance_scale": 1, "output_type": "latent"}
    run_page("masks.md", pipe=tiny_wan_pipeline(), call=call)
    printed = re.findall(r"(\S+): error [\d.]+, with (\d+)%", capsys.readouterr().out)
    # Four tiles in a row, whose scores are nearly even.
    assert printed == [("window", "62"), ("top-p", "100"), ("pooled", "25"), ("grouped", "25")]


def test_a_lora_and_an_adapter_are_both_active():
    pipe = run_page("loras.md", pipe=tiny_wan_pipeline())["pipe"]
    assert pipe.get_active_adapters() == ["style", "vsa"]
    assert pipe.transformer.blocks[0].attn1.to_q.scaling == {"style": 0.7, "vsa": 2.0}


def test_the_training_loop_trains_gates_and_lora():
    batch = cases.latents(1, 4, cases.GRID), cases.text(1)
    names = run_page("sharing.md", ".*## An adapter", pipe=tiny_wan_pipeline(), batches=[batch] * 4)
    pipe = tiny_wan_pipeline()
    stock = pipe.transformer(names["noisy"], 1000 * names["sigma"], names["text"]).sample
    assert relative_error(names["target"], stock) < 1e-6

    load_vsa(pipe, "trained-adapter")
    assert all(gate.any() for gate in gate_parameters(pipe).values())
    assert pipe.transformer.blocks[0].attn1.to_q.lora_B["vsa"].weight.any()


def test_a_merged_model_gives_its_adapters_video():
    merged = run_page("sharing.md", "## An adapter.*", pipe=tiny_wan_pipeline())["merged"]
    adapted = tiny_wan_pipeline()
    load_vsa(adapted, "another-adapter")
    assert settings_of(merged) == settings_of(adapted)
    assert not any("lora" in name for name, _ in merged.transformer.named_parameters())
    torch.testing.assert_close(cases.generate(merged, 2), cases.generate(adapted, 2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["Flux", "QwenImage"])
def test_the_recipe_for_image_models_gives_the_oracles_output_and_gradients(name, monkeypatch):
    monkeypatch.setattr(families, "_REGISTERED", {})
    outside = type("Outside", (MyTransformer,), {})
    run_page("families.md", MyTransformer=outside, my_transformer=outside())
    (model, inputs), (stock, _) = tiny_image_model(name, 15, 18), tiny_image_model(name, 15, 18)
    dense = cases.run(stock, inputs)
    apply_vsa(model, sparsity=0)
    assert relative_error(cases.run(model, inputs), dense) < 1e-5

    apply_vsa(model, sparsity=0.7, dense_layers=0)
    got = cases.output_after_backward(model, inputs)
    with oracle_attention(stock, (270,), 2, "grouped", text_first=True):
        assert relative_error(got, cases.output_after_backward(stock, inputs)) < 1e-5
    assert relative_error(*(cases.flat(cases.gradients(either)) for either in (model, stock))) < 1e-4
    assert relative_error(got, dense.flatten()) > 2e-5


def test_the_recipe_for_a_family_works_on_a_model_from_outside():
    model, inputs = MyTransformer(), (torch.randn(1, 16, *cases.GRID), torch.randn(1, 7, 16))

    def boxes(q, k, v, scale, enable_gqa):
        q, k, v = (x.transpose(1, 2) for x in (q * scale * 8**0.5, k.expand_as(q), v.expand_as(q)))
        return (
            oracle.attention(q, k, v, cases.GRID, 4, mode="pooled", text_first=True).float().transpose(1, 2)
        )

    stock = model(*inputs)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", boxes):
        want = model(*inputs)
    with pytest.raises(TypeError, match="register_family adds others"):
        apply_vsa(model)

    run_page("families.md", MyTransformer=MyTransformer, my_transformer=model)
    assert 1e-4 < relative_error(model(*inputs), stock) < 0.1
    apply_vsa(model, mode="pooled", dense_layers=0)
    assert relative_error(model(*inputs), want) < 1e-5

    apply_vsa(model, mode="vsa")
    cases.train_gates(model)
    save_vsa(model, "mine")
    other = MyTransformer()
    other.load_state_dict(model.state_dict(), strict=False)
    load_vsa(other, "mine")
    assert torch.equal(other(*inputs), model(*inputs))

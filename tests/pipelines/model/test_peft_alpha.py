"""peft keeps a LoRA's alpha in a file of its own, which may not have come along."""

import json
import shutil

import pytest
import torch

from tests.pipelines.model.stored import write
from vsa_pipelines import load_pipeline
from vsa_pipelines.console import UserError

LORA = {"lora_A.weight": torch.ones(4, 32), "lora_B.weight": torch.ones(32, 4)}


def peft_file(folder, name="adapter_model.safetensors"):
    return write(folder / name, LORA, "base_model.model.blocks.0.attn1.to_q.")


def strength(model, lora):
    layer = load_pipeline(model, lora=lora, device="cpu").transformer.blocks[0].attn1.to_q
    return layer.get_delta_weight("lora_1").mean().item() / 4


@pytest.mark.filterwarnings("error:.*peft")
def test_half_of_an_adapter_is_refused_unless_its_strength_is_given(wan, tmp_path):
    with pytest.raises(UserError, match=r"adapter_config\.json\. Put that file beside it"):
        strength(wan, peft_file(tmp_path))
    assert strength(wan, f"{peft_file(tmp_path)}:2") == 2


def test_a_file_published_by_itself_runs_as_in_diffusers(wan, tmp_path):
    with pytest.warns(UserWarning, match="alpha is taken to equal the rank"):
        assert strength(wan, peft_file(tmp_path, "style.safetensors")) == 1


def test_the_config_is_fetched_from_the_hub_with_the_weights(wan, tmp_path, monkeypatch):
    (hub := tmp_path / "hub/v2").mkdir(parents=True)
    peft_file(hub)
    (hub / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 12}))
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda _, file: shutil.copy(hub.parent / file, tmp_path)
    )
    assert strength(wan, "someone/style/v2/adapter_model.safetensors") == 3

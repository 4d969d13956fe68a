"""The scripts in `examples/` run as they are, on tiny models."""

import runpy
from itertools import pairwise
from unittest import mock

import av
import pytest
import torch
from diffusers import AutoencoderKLWan
from safetensors.torch import save_file

from tests import ROOT
from tests.oracle import relative_error
from tests.tiny import tiny_wan_pipeline
from vsa_backend.models._internal import offloading_of

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer", "ignore:preset fast leaves out")

LAYER = "blocks.1.ffn.net.2"
EULER_LEVELS = [1, 15 / 16, 5 / 6, 5 / 8, 0]


def write_lora(path):
    """Returns what it adds to the layer's weight."""
    down, up = torch.randn(4, 32), 2 * torch.randn(32, 4)
    save_file({f"transformer.{LAYER}.lora_A.weight": down, f"transformer.{LAYER}.lora_B.weight": up}, path)
    return up @ down


@torch.no_grad()
def four_steps_by_hand(high, low):
    """What the VAE is given, with these differences merged into the experts."""
    pipe = tiny_wan_pipeline(boundary_ratio=0.875)
    pipe.transformer.get_submodule(LAYER).weight += high
    pipe.transformer_2.get_submodule(LAYER).weight += low
    text, _ = pipe.encode_prompt("a cat", do_classifier_free_guidance=False, max_sequence_length=512)
    x = torch.randn(1, 4, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    for step, (level, next_level) in enumerate(pairwise(EULER_LEVELS)):
        expert = pipe.transformer if step < 2 else pipe.transformer_2
        x = x + (next_level - level) * expert(x, torch.tensor([1000.0 * level]), text).sample
    std, mean = (
        torch.tensor(pipe.vae.config[key]).view(4, 1, 1, 1) for key in ("latents_std", "latents_mean")
    )
    return x * std + mean


def test_wan22_gives_each_expert_its_own_lora(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny_wan_pipeline(boundary_ratio=0.875).save_pretrained("wan")
    high, low = write_lora("high.safetensors"), write_lora("low.safetensors")
    options = "--model wan --height 32 --width 32 --num-frames 5 --device cpu"
    monkeypatch.setattr("sys.argv", ["", "a cat", "high.safetensors", "low.safetensors", *options.split()])
    stock_decode = AutoencoderKLWan.decode
    with mock.patch.object(AutoencoderKLWan, "decode", autospec=True, side_effect=stock_decode) as decode:
        pipe = runpy.run_path(str(ROOT / "examples" / "wan22_four_steps.py"))["pipe"]

    latents = decode.call_args.args[1]
    assert relative_error(latents, four_steps_by_hand(high, low)) < 0.02  # the script runs in bf16
    for mistake in (low, high), (high, 0), (0, low), (high + low, 0):
        assert relative_error(latents, four_steps_by_hand(*mistake)) > 0.05
    assert offloading_of(pipe) == "model"
    assert "Preset fast" in capsys.readouterr().out
    with av.open("out.mp4") as video:
        assert [(frame.height, frame.width) for frame in video.decode(video=0)] == [(32, 32)] * 5

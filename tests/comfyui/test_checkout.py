"""The node in a real ComfyUI, with a tiny random Wan. COMFYUI names the checkout."""

import asyncio
import json
import logging
import os
import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import time_comfyui
from tests import ROOT
from tests.comfyui.test_install import install
from time_comfyui import TINY_LATENT, TINY_WAN, sample, with_node
from vsa_backend import video_sparse_attention

pytestmark = pytest.mark.skipif("COMFYUI" not in os.environ, reason="COMFYUI names no ComfyUI checkout")


@pytest.fixture(scope="module")
def checkout():
    folder = Path(os.environ["COMFYUI"])
    time_comfyui.use_checkout(folder)
    return folder


@pytest.fixture(scope="module")
def wan(checkout):
    torch.manual_seed(0)
    return time_comfyui.random_wan(TINY_WAN)


def with_self_attention(wan, attention):
    """As another node would set it. The video has 384 tokens, and the text 512."""

    def override(func, q, k, v, *args, **keywords):
        if k.shape[1] == 384:
            return attention(partial(func, q, k, v, *args, **keywords), q, k, v)
        return func(q, k, v, *args, **keywords)

    model = wan.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    return model


def test_sparsity_0_is_stock_another_is_the_op_and_the_given_model_stays_stock(wan):
    def the_op(_, *tensors):
        return video_sparse_attention(*(x[:, :, None] for x in tensors), mode="grouped").flatten(2)

    stock = sample(wan, TINY_LATENT, 3)
    sparse = sample(with_node(wan, min_tokens=1, dense_fraction=0, dense_layers=0), TINY_LATENT, 3)
    assert not torch.equal(sparse, stock)
    assert torch.equal(sparse, sample(with_self_attention(wan, the_op), TINY_LATENT, 3))
    assert torch.equal(sample(with_node(wan, min_tokens=1, sparsity="0"), TINY_LATENT, 3), stock)
    assert torch.equal(sample(wan, TINY_LATENT, 3), stock)


@pytest.mark.parametrize("sampler", ["euler", "uni_pc"])
def test_dense_steps_and_layers_fall_where_asked_in_two_samplers_in_a_row(wan, sampler):
    dense, steps = [], []

    def counted(stock, q, k, v):
        dense.append(len(q))
        return stock()

    def after_a_step(*_):
        steps.append(sum(dense) // 2)  # guidance makes two passes, together or apart
        dense.clear()

    model = with_node(with_self_attention(wan, counted), min_tokens=1, dense_fraction=0.3)
    sample(model, TINY_LATENT, 7, sampler, last_step=4, callback=after_a_step)
    sample(model, TINY_LATENT, 7, sampler, start_step=4, callback=after_a_step)
    assert steps == [2, 2, 1, 1, 2, 1, 1]  # dense layers, of two


def test_the_installed_node_runs_the_docs_workflow(checkout, tmp_path, monkeypatch, caplog):
    """On a smaller video, with stand-ins for the text encoder and the VAE."""
    av = pytest.importorskip("av", reason="ComfyUI's nodes import av")
    import execution
    import folder_paths
    import nodes

    (tmp_path / "custom_nodes").mkdir()
    install(tmp_path)
    extras = [
        checkout / "comfy_extras" / f"nodes_{name}.py" for name in ("hunyuan", "model_advanced", "video")
    ]
    assert all(
        asyncio.run(nodes.load_custom_node(str(file))) for file in (*tmp_path.glob("custom_nodes/*"), *extras)
    )

    workflow = json.loads((ROOT / "docs" / "comfyui-wan.json").read_bytes())
    inputs = {node["class_type"]: node["inputs"] for node in workflow.values()}
    save_file(time_comfyui.random_weights(TINY_WAN), tmp_path / inputs["UNETLoader"]["unet_name"])
    (tmp_path / inputs["CLIPLoader"]["clip_name"]).touch()
    (tmp_path / inputs["VAELoader"]["vae_name"]).touch()
    for kind in "diffusion_models", "text_encoders", "vae":
        folder_paths.add_model_folder_path(kind, str(tmp_path))
    folder_paths.set_output_directory(str(tmp_path))
    valid, error, outputs, node_errors = asyncio.run(execution.validate_prompt("test", workflow, None))
    assert valid and not node_errors, (error, node_errors)

    clip = mock.Mock(encode_from_tokens_scheduled=lambda _: [[torch.randn(1, 8, 4096), {}]])
    vae = mock.Mock(decode=lambda latent: latent[:, :3].movedim(1, -1).sigmoid())
    monkeypatch.setattr(nodes.CLIPLoader, "load_clip", lambda *_, **__: (clip,))
    monkeypatch.setattr(nodes.VAELoader, "load_vae", lambda *_, **__: (vae,))
    inputs["EmptyHunyuanLatentVideo"].update(width=256, height=256, length=5)
    inputs["VideoSparseAttention"].update(min_tokens=512)
    inputs["KSampler"].update(steps=5)
    caplog.set_level(logging.INFO)
    executor = execution.PromptExecutor(mock.Mock(), cache_args={"ram": 0})
    executor.execute(workflow, "test", {}, outputs)

    assert executor.success, executor.status_messages
    assert "sparse on 512 tokens at sparsity 0.875" in caplog.text
    with av.open(next(tmp_path.glob("*.webm"))) as video:
        assert len(list(video.decode())) == 2


def test_the_timing_script_runs(checkout, capsys):
    time_comfyui.main([str(checkout), "--tiny", "--steps", "2"])
    assert re.search(r"with the node: .* s \(.*x\)", capsys.readouterr().out)

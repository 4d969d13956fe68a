import importlib.util
import shutil
import sys

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel

from tests.pipelines.helpers import decode, real_size_configs
from vsa_pipelines.machine import installation_advice


@pytest.mark.parametrize(("failures", "message"), [(1, "again in tiles"), (2, "on the CPU")])
def test_a_run_survives_the_vae_running_out_of_memory(vsa, wan, tmp_path, monkeypatch, failures, message):
    options = ["a cat", "--model", wan, "--height", 16, "--width", 272, "--num-frames", 1, "--steps", 1]
    vsa("generate", *options, "-o", "whole.mp4")
    stock, tiled = AutoencoderKLWan._decode, []

    def short_of_memory(vae, *args, **kwargs):
        tiled.append(vae.use_tiling)
        if len(tiled) <= failures:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return stock(vae, *args, **kwargs)

    monkeypatch.setattr(AutoencoderKLWan, "_decode", short_of_memory)
    finished = vsa("generate", *options, "-o", "saved.mp4")
    assert message in finished.err
    assert tiled == [False] + [True] * failures
    whole, saved = (decode(tmp_path / name).astype(float) for name in ("whole.mp4", "saved.mp4"))
    assert np.corrcoef(whole.ravel(), saved.ravel())[0, 1] > 0.9  # tiles are blended where they meet


def test_a_transformer_out_of_memory_names_the_next_offload(vsa, wan, monkeypatch):
    def short_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(WanTransformer3DModel, "forward", short_of_memory)
    assert "Try --offload group" in vsa("generate", "a cat", "--model", wan, status=1).err


def test_a_full_size_model_on_a_cpu_is_priced_before_its_weights_are_read(vsa, wan, tmp_path):
    real_size_configs(wan, tmp_path / "model", "1.3B")
    told, _, failed = vsa("generate", "a cat", "--model", "model", status=1).err.partition("cannot load")
    assert "height 480, width 832, 81 frames at 16 fps; 50 steps" in told
    assert "a 1.4B model on a CPU takes hours" in told
    assert "about 31 GiB of memory" in told
    assert failed


@pytest.mark.parametrize(
    ("driver", "cuda", "advice"),
    [(True, None, "built without CUDA"), (True, "13.0", "Update the NVIDIA driver"), (False, None, "")],
)
def test_a_gpu_that_torch_cannot_use_is_pointed_out(monkeypatch, driver, cuda, advice):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name if driver else None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    given = installation_advice(torch.device("cpu"))
    assert advice in given if advice else given is None


def test_windows_is_told_how_to_get_triton(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr(torch.cuda, "is_available", lambda: True)
        windows.setattr(importlib.util, "find_spec", lambda name: None)
        windows.setattr(sys, "platform", "win32")
        advice = installation_advice(torch.device("cuda"))
    assert "WSL2" in advice
    assert "pip install triton-windows" in advice

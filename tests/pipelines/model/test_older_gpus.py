"""GPUs that lack our kernels or FP8. Each is only a name here: the weights stay on the CPU."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import av
import numpy as np
import pytest
import torch

from tests import tiny
from tests.pipelines.helpers import TINY, decode, save, without_weights
from tests.pipelines.model.stored import in_fp8, write
from vsa_backend.ops import backend
from vsa_pipelines.generation.records import read_record
from vsa_pipelines.model.resolve import resolve
from vsa_pipelines.presets import FAST
from vsa_pipelines.request import Request
from vsa_pipelines.speedups.fuse import fuse_blocks
from vsa_pipelines.speedups.offload import Offload

ON_GPU = "--device=cuda", "--offload=none", "--dtype=float16"
TURING, A100, RTX_3090, RTX_4090 = (7, 5), (8, 0), (8, 6), (8, 9)


@pytest.fixture
def gpu(monkeypatch):
    """Call it with a compute capability."""

    def install(capability):
        answers = {"get_device_capability": capability, "get_device_name": "Mock", "is_bf16_supported": True}
        answers |= dict.fromkeys(["get_rng_state", "set_rng_state"]) | {"max_memory_allocated": 0}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
        monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: None)
        monkeypatch.setattr(Offload, "apply", lambda *_: None)
        monkeypatch.setattr("triton.runtime.build.compile_module_from_src", lambda *_: None)
        # The layers go by their tensors' device, so there the CPU plays that GPU.
        monkeypatch.setattr(backend, "is_gpu", lambda _: True)
        monkeypatch.setattr(backend, "device_obstacle", lambda _: obstacle(torch.device("cuda")))

    obstacle = backend.device_obstacle
    obstacle.cache_clear()
    yield install
    obstacle.cache_clear()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With heads that the kernels take."""
    settings = replace(TINY, num_frames=5, guidance=1)
    return save(tiny.tiny_wan_pipeline(attention_head_dim=64), tmp_path_factory.mktemp("model"), settings)


@pytest.mark.parametrize(
    ("capability", "version", "compiles"),
    [
        (A100, "2.11.0+cu128", False),
        (RTX_3090, "2.12.1", False),
        (A100, "2.13.0", True),
        (RTX_4090, "2.11.0", True),
    ],
)
def test_an_fp8_file_is_compiled_only_where_inductor_can(
    vsa, model, gpu, tmp_path, monkeypatch, capability, version, compiles
):
    gpu(capability)
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    weights, _ = in_fp8(tiny.tiny_wan_transformer(attention_head_dim=64).state_dict())
    write(tmp_path / "fp8.safetensors", weights)
    without_weights(model, tmp_path / "model")
    command = (
        "generate",
        "a cat",
        *ON_GPU,
        "--model=model",
        "--transformer=fp8.safetensors",
        "--quantize=none",
        "--fuse=off",
    )
    long = "--height=2048", "--width=2048", "--num-frames=33", "--steps=10000"
    for options in long, [*long, "--preset=fast"], ["--compile=on"]:
        said = vsa(*command, *options, status=1).err
        assert ("Compiling makes the first steps slow" in said) == compiles
    assert ("--compile on cannot be used" in said) != compiles


@pytest.mark.parametrize("options", [[], ["--sparsity=0.5", "--dense-layers=0"], ["--preset=fast"]])
def test_without_kernels_stock_weights_run_dense(vsa, model, gpu, tmp_path, options):
    command = "generate", "a cat", "--model", model, "--dtype=float32", "--decode=native", "--num-frames=17"
    vsa(*command, "--sparsity=0", "-o", "dense.mp4")
    gpu(TURING)
    finished = vsa(*command, *ON_GPU, "--dtype=float32", *options, "-o", "out.mp4")
    assert finished.err.count("stays dense") == 1 and "Ampere GPU" in finished.err
    assert "slower torch backend" not in finished.err
    assert "int8" not in finished.out
    assert np.array_equal(decode(tmp_path / "out.mp4"), decode(tmp_path / "dense.mp4"))
    with av.open(str(tmp_path / "out.mp4")) as container:
        recorded = json.loads(container.metadata["comment"])["options"]
    assert (recorded["sparsity"], recorded["precision"]) == (0, "native")


def test_without_kernels_no_result_claims_a_sparsity(vsa, model, gpu, tmp_path):
    gpu(TURING)
    options = "a cat", "--model", model, *ON_GPU, "--dtype=float32", "--steps=1", "--precision=int8"
    vsa("compare", *options, "--sparsity", 0.5, 0.7, "-o", "out")
    (run,) = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert (run["sparsity"], run["precision"]) == (0, "native")
    table = vsa("tune", *options, "--sparsity", 0.5, 0.7, "-o", "preset.json").out
    assert set(re.findall(r"--sparsity (\S+)", table)) == {"0.0"} and "int8" not in table


def test_without_kernels_gates_and_the_torch_backend_stay_sparse(vsa, model, gpu):
    gpu(TURING)
    command = "generate", "a cat", "--model", model, *ON_GPU, "--dtype=float32", "--sparsity=0.5"
    gated = vsa(*command, "--mode=vsa", "--precision=int8").out
    assert "2 of 4 tiles kept" in gated and "int8" not in gated
    assert "stays dense" not in vsa(*command, "--backend=torch").err


def test_a_torch_without_the_row_scaled_product_is_found_before_loading(vsa, weightless, gpu, monkeypatch):
    def as_on_windows(*_, **__):
        raise RuntimeError("Rowwise scaling is not currently supported on your device")

    gpu(RTX_4090)
    ones = torch.ones
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *size, device=None, **others: ones(*size, **others))
    monkeypatch.setattr(torch, "_scaled_mm", as_on_windows)
    command = "generate", "a cat", "--model", weightless, *ON_GPU
    refusal = vsa(*command, "--quantize=fp8", status=1).err
    assert "--quantize fp8 cannot be used" in refusal and "Rowwise scaling" in refusal
    job = resolve(Request.of(model=weightless, device="cuda", offload="none"), FAST)
    assert "Rowwise scaling" in job.speedups.left_out["quantize"]


@pytest.mark.parametrize(
    ("capability", "options", "fuse"),
    [(A100, [], "on"), (A100, ["--fuse=off"], "off"), (A100, ["--compile=on"], "off"), (TURING, [], "off")],
)
def test_wan_is_fused_by_default_where_the_kernels_run(
    vsa, wan, gpu, graphs, tmp_path, monkeypatch, capability, options, fuse
):
    gpu(capability)
    monkeypatch.setattr("vsa_backend.ops.fused.has_kernels", lambda _: False)
    monkeypatch.setattr("vsa_pipelines.speedups.fuse.fuse_blocks", fusing := Mock(wraps=fuse_blocks))
    quick = "--dtype=float32", "--backend=torch", "--sparsity=0", "--num-frames=1", "--steps=1"
    vsa("generate", "a cat", "--model", wan, *ON_GPU, *quick, *options, "-o", "out.mp4")
    assert read_record(tmp_path / "out.mp4")["options"]["fuse"] == fuse
    assert fusing.called == (fuse == "on")

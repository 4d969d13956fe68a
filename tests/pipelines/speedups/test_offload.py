from dataclasses import replace

import pytest
import torch

from tests.pipelines.helpers import planned, real_size_configs
from tests.pipelines.speedups.helpers import latents, offload_on_the_cpu
from tests.tiny import tiny_wan_pipeline
from vsa_pipelines import apply_preset, load_pipeline
from vsa_pipelines.machine import GIB
from vsa_pipelines.speedups.offload import offload_to_fit
from vsa_pipelines.speedups.quantize import Quantize


@pytest.mark.parametrize(
    ("size", "offloads"),
    [("1.3B", {80: "none", 23: "none", 15.5: "model", 11: "group"}), ("14B", {79: "none", 23: "group"})],
)
def test_the_default_offload_fits_the_gpu(wan, tmp_path, size, offloads):
    target = planned("--model", real_size_configs(wan, tmp_path / "model", size), "--dtype=bfloat16").target
    assert {free: offload_to_fit(target, free * GIB) for free in offloads} == offloads


def test_weights_that_will_be_in_fp8_need_less_room(wan, tmp_path):
    target = planned("--model", real_size_configs(wan, tmp_path / "model", "14B"), "--dtype=bfloat16").target
    assert offload_to_fit(target, 40 * GIB) == "group"
    assert offload_to_fit(replace(target, chosen={"quantize": Quantize("fp8")}), 40 * GIB) == "model"


@pytest.mark.gpu
def test_weights_that_are_on_the_gpu_already_need_no_more_room(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (4 * GIB, 80 * GIB))  # for the work alone
    applied = apply_preset(tiny_wan_pipeline().to("cuda"), None, offload="auto")
    assert str(applied.chosen["offload"]) == "none"


@pytest.mark.filterwarnings("ignore:This video has fewer")
@pytest.mark.parametrize("offload", ["model", "group", "sequential"])
def test_offloading_hooks_leave_the_video_unchanged(wan, offload):
    pipe = load_pipeline(wan, mode="vsa", sparsity=0.5, device="cpu")
    call = {"steps": 1, "height": 80, "width": 96, "num_frames": 5, "output_type": "pt"}
    expected = latents(pipe, **call)
    offload_on_the_cpu(pipe, offload)
    assert torch.equal(latents(pipe, **call), expected)

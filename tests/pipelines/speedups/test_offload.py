import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKLWan

from tests.pipelines.helpers import planned, real_size_configs
from tests.pipelines.speedups.helpers import latents, offload_on_the_cpu
from tests.tiny import tiny_wan_pipeline
from vsa_backend.models._internal import offloading_of
from vsa_pipelines import apply_preset, load_pipeline
from vsa_pipelines.console import UserError
from vsa_pipelines.machine import GIB
from vsa_pipelines.model import decoding
from vsa_pipelines.model.resolve import check_fits
from vsa_pipelines.speedups.offload import Offload, offload_to_fit
from vsa_pipelines.speedups.quantize import Quantize


@pytest.mark.parametrize(
    ("size", "offloads"),
    [("1.3B", {80: "none", 23: "none", 15.5: "group"}), ("14B", {79: "none", 23: "group"})],
)
def test_the_default_offload_fits_the_gpu(wan, tmp_path, size, offloads):
    target = planned("--model", real_size_configs(wan, tmp_path / "model", size), "--dtype=bfloat16").target
    assert {free: offload_to_fit(target, free * GIB) for free in offloads} == offloads


def test_weights_that_will_be_in_fp8_need_less_room(wan, tmp_path):
    target = planned("--model", real_size_configs(wan, tmp_path / "model", "14B"), "--dtype=bfloat16").target
    assert offload_to_fit(target, 48 * GIB) == "group"
    assert offload_to_fit(replace(target, chosen={"quantize": Quantize("fp8")}), 48 * GIB) == "none"


def test_a_video_that_cannot_fit_is_refused_with_the_most_frames_that_can(wan, tmp_path):
    options = "--model", real_size_configs(wan, tmp_path / "model", "14B"), "--dtype=bfloat16"
    job = planned(*options)

    def check(gib, **video):
        check_fits(replace(job, video=replace(job.video, **video)), job.target, int(gib * GIB))

    check(8)
    with pytest.raises(UserError, match=r"at least 6\.\d GiB .* 5\.0 GiB are free") as refusal:
        check(5)
    frames = int(re.search(r"--num-frames (\d+)", str(refusal.value))[1])
    check(5, num_frames=frames)
    with pytest.raises(UserError):
        check(5, num_frames=frames + 4)
    with pytest.raises(UserError, match="The weights alone need"):
        check(2)


def test_only_a_command_that_leaves_offloading_to_us_is_refused(vsa, wan, monkeypatch):
    """`free_bytes` finds nothing free on a CPU."""
    monkeypatch.setattr(Offload, "settled", lambda *_: Offload("group"))
    assert "even with offloading" in vsa("generate", "a cat", "--model", wan, "--device=cpu", status=1).err
    assert planned("--model", wan, "--offload=group").placement.endswith("group offload")
    assert offloading_of(load_pipeline(wan, device="cpu")) == "group"


@pytest.mark.parametrize(("gib", "tiled"), [(9, [False]), (8, [True])])
def test_a_decode_that_cannot_fit_starts_in_tiles(monkeypatch, tmp_path, recwarn, gib, tiled):
    """Wan's VAE in fp32 takes 8.8 GiB at 480p."""
    with torch.device("meta"):
        vae, tried = AutoencoderKLWan(), []
    monkeypatch.setattr(AutoencoderKLWan, "decode", lambda vae, _: tried.append(vae.use_tiling) or "video")
    monkeypatch.setattr(decoding, "free_bytes", lambda _: gib * GIB)
    decoding.guard_decoding(vae, tmp_path)
    assert vae.decode(SimpleNamespace(shape=(1, 16, 21, 60, 104), is_cuda=True, device=None)) == "video"
    assert (tried, vae.use_tiling, len(recwarn)) == (tiled, False, sum(tiled))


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

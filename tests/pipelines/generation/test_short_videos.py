"""Stock weights run dense on a GPU where that is faster. The GPU here is only a name: the weights stay on the CPU."""

from dataclasses import replace

import pytest
import torch

from tests.pipelines.helpers import planned
from vsa_backend.models import settings_of
from vsa_pipelines.model.placement import Placement


@pytest.mark.parametrize(
    ("device", "options", "sparsity"),
    [
        ("cuda", [], 0),
        ("cuda", ["--height", 480, "--width", 480, "--num-frames", 61], 0.875),  # 14,400 tokens
        ("cuda", ["--sparsity", 0.5], 0.5),
        ("cuda", ["--mode", "grouped"], 0.875),
        ("cuda", ["--model", "demo"], 0.875),  # its vsa_defaults.json has a sparsity
        ("cpu", [], 0.875),
    ],
)
def test_a_short_video_is_dense_unless_a_setting_is_named(
    wan, capsys, monkeypatch, device, options, sparsity
):
    monkeypatch.setattr(Placement, "move", lambda *_: None)
    monkeypatch.setattr("vsa_backend.fallback.gpu_obstacle", lambda *_: None)
    job = planned("--model", wan, *options)
    job = replace(job, placement=replace(job.placement, device=torch.device(device)))
    assert settings_of(job.load(dense_if_faster=True)).sparsity == sparsity
    assert ("Attention is dense: this video has 150 tokens" in capsys.readouterr().err) == (sparsity == 0)

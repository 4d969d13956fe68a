"""Stock weights run dense on a GPU where that is faster. The GPU here is only a name: the weights stay on the CPU."""

from dataclasses import replace

import pytest
import torch

from tests.pipelines.helpers import planned
from vsa_pipelines.generation.running import attention_of, load_aloud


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
    monkeypatch.setattr("vsa_backend.fallback.gpu_obstacle", lambda *_: None)
    job = planned("--model", wan, *options)
    job = replace(job, target=replace(job.target, device=torch.device(device)))
    assert attention_of(job, load_aloud(job, dense_if_faster=True)).sparsity == sparsity
    said = capsys.readouterr().err
    assert ("that is faster for a video of 150 tokens" in said) == (sparsity == 0)
    assert sparsity or "Dense steps" not in said

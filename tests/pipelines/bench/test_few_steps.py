"""The few-steps suite at toy size. Times themselves are not tested."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from vsa_backend.models import settings_of
from vsa_pipelines import cli
from vsa_pipelines.bench import blocks, few_steps, report, stock_script
from vsa_pipelines.bench.measure import Run
from vsa_pipelines.bench.random_wan import RandomWan

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer", "ignore:preset fast leaves out")

CONFIG = {"num_attention_heads": 1, "attention_head_dim": 64, "ffn_dim": 64, "text_dim": 8}
VAE = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
TOY = RandomWan(replace(blocks.WAN[0], grid=(1, 1, 1), config=CONFIG), layers=3, vae=VAE)
SIZE = 16, 32, 5


@pytest.fixture(autouse=True)
def no_sweeping(monkeypatch):
    """A collection takes longer than a toy video."""
    monkeypatch.setattr(few_steps, "_free_gpu_memory", lambda: None)


def rows_of(benchmark):
    return {row["case"]: row for row in report._rows(benchmark, torch.device("cpu"))}


def test_warm_rows_have_their_settings_and_are_checked_against_stock(monkeypatch):
    pipes, apply_preset = [], few_steps.apply_preset

    def spoiling_the_first(pipe, **settings):
        if not pipes:
            pipe.set_adapters(pipe.get_active_adapters(), [-2.0])
        pipes.append(pipe)
        return apply_preset(pipe, **settings)

    monkeypatch.setattr(few_steps, "apply_preset", spoiling_the_first)
    rows = rows_of(few_steps.WarmBenchmark("toy", TOY, SIZE))
    assert "fast gave a wrong result" in rows["fast"]["failed"]
    assert rows["fast, dense"]["error"] < 0.02
    assert "of which denoising is" in report.format_row(rows["stock"])
    assert [(settings_of(pipe).sparsity == 0, settings_of(pipe).precision) for pipe in pipes] == [
        (False, "int8"),
        (True, "native"),
    ]
    assert pipes[1].scheduler.timesteps.int().tolist() == [1000, 937, 833, 625]
    ranks = [len(weight) for name, weight in pipes[1].transformer.named_parameters() if "lora_A" in name]
    assert ranks == [64] * 10 * TOY.layers


def test_commands_share_a_fresh_cache_and_their_videos_are_checked(monkeypatch):
    caches = []

    def in_this_process(command, env, **_):
        if command[1] == "-P":
            stock_script.generate(command[3], json.loads(command[4]))
            return subprocess.CompletedProcess(command, 0)
        caches.append(Path(env["TRITON_CACHE_DIR"]))
        assert not caches[-1].exists()
        too_short = ["--num-frames=1"] if len(caches) > 1 else []
        return subprocess.CompletedProcess(command, cli.main([*command[3:], *too_short]), stderr=b"")

    monkeypatch.setattr(few_steps.subprocess, "run", in_this_process)
    monkeypatch.setattr(few_steps.compileall, "compile_dir", lambda *_, **__: None)
    rows = rows_of(few_steps.CommandBenchmark("toy", TOY, SIZE))
    assert [name for name, row in rows.items() if "forward_ms" in row] == ["stock", "fast, first run"]
    assert "the mp4 has 1 frames" in rows["fast"]["failed"]
    assert "the mp4 has 1 frames" in rows["fast, dense"]["failed"]
    assert caches[0] == caches[1] and not caches[0].parent.exists()


def test_a_failure_keeps_the_other_figures_and_fails_the_command(monkeypatch, tmp_path, capsys):
    class Broken:
        name = "broken"

        def cases(self, device):
            yield Run("first", lambda: 1 / 0)
            yield Run("second", lambda: {"forward_ms": 1.0})
            raise OSError("the disk is full")

    monkeypatch.setitem(report.SUITES, "few-steps", [Broken(), Broken()])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    assert cli.main(["bench", "--suite", "few-steps", "-o", str(tmp_path / "bench.json")]) == 1
    rows = json.loads((tmp_path / "bench.json").read_text())["rows"]
    outcomes = [row.get("forward_ms") or row["failed"] for row in rows]
    assert outcomes == ["division by zero", 1.0, "the disk is full"] * 2
    assert "these cases failed: broken: first;" in capsys.readouterr().err

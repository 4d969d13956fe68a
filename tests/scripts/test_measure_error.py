"""scripts/measure_error.py on a tiny V-JEPA 2 with random weights."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import VJEPA2Config, VJEPA2Model

from tests import ROOT, oracle
from vsa_pipelines.video import write_video


@pytest.fixture
def main(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 96, "num_attention_heads": 4, "num_hidden_layers": 4, "initializer_range": 0.1}
    predictor = {"pred_hidden_size": 24, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    VJEPA2Model(VJEPA2Config(patch_size=4, **sizes, **predictor)).save_pretrained("model")
    write_video(np.random.default_rng(0).integers(0, 255, (9, 48, 32, 3), np.uint8), Path("clip.mp4"), 8)
    script = runpy.run_path(str(ROOT / "scripts" / "measure_error.py"))
    return lambda command: script["main"]([*command.split(), "--device", "cpu"])


def test_the_errors_are_the_oracles(main, capsys):
    main("record clip.mp4 -o heads.safetensors --model model --frames 4 --side 8")
    main("measure heads.safetensors --sparsity 0 0.5 --tolerance 0.05")
    *errors, _, tolerance = capsys.readouterr().out.splitlines()[3:]
    rows = {line[:14].strip(): re.findall(r"([\d.]+)±", line) for line in errors}
    q, k, v = (load_file("heads.safetensors")[name] for name in "qkv")
    assert q.shape == (1, 256, 4, 24)
    dense, pooled = (oracle.attention(q, k, v, (4, 8, 8), kept, mode="pooled") for kept in (4, 2))
    want = np.mean([oracle.relative_error(pooled[:, :, head], dense[:, :, head]) for head in range(4)])
    assert float(rows["pooled"][1]) == pytest.approx(want, abs=0.01)
    assert all(float(rows[name][0]) < 0.01 for name in rows if "int8" not in name and name != "Sol")
    assert rows["dense, int8"] == rows["grouped, int8"][:1]
    assert float(tolerance.split()[-1]) < 1.3
    assert 0.01 < float(rows["grouped"][1]) < want


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("record clip.mp4 -o out --model model", "has 9 frames, and 48 are needed"),
        ("record model/config.json -o out --model model", "cannot read a video"),
        ("measure clip.mp4", "not a safetensors file"),
        ("measure model/model.safetensors", "not written by"),
    ],
)
def test_bad_files_are_named(main, command, message):
    with pytest.raises(SystemExit, match=message):
        main(command)

import os
import subprocess
import sys

import numpy as np
import pytest

from tests import ROOT
from tests.pipelines.helpers import decode, edit_json, without_weights

SCRIPT = ROOT / "scripts/generate.py"
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def test_two_ranks_write_the_video_of_one_process(vsa, wan, tmp_path):
    options = ["a cat", "--model", str(wan), "--sparsity", "0.7", "--device", "cpu"]
    vsa("generate", *options, "-o", "one.mp4")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": LOOPBACK}
    finished = subprocess.run(
        [*torchrun, SCRIPT, *options, "-o", "two.mp4"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("Wrote two.mp4") == finished.stderr.count("Video: ") == 1
    one, two = (decode(tmp_path / name).astype(float) for name in ("one.mp4", "two.mp4"))
    assert np.abs(one - two).mean() < 0.5


@pytest.mark.parametrize(
    ("class_name", "ranks", "message"),
    [
        ("WanPipeline", 3, "Valid degrees: 1, 2"),
        ("WanVACEPipeline", 2, "Run it without torchrun"),
        ("WanPipeline", 2, "125 tokens evenly"),
    ],
)
def test_a_split_that_cannot_work_is_refused_early(
    vsa, wan, tmp_path, monkeypatch, class_name, ranks, message
):
    edit_json(without_weights(wan, tmp_path / "model") / "model_index.json", _class_name=class_name)
    for name, value in {"WORLD_SIZE": ranks, "RANK": 0, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(name, str(value))
    assert message in vsa("generate", "a cat", "--model", "model", "--width", 80, status=1).err

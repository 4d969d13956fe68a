import json
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from tests import ROOT, tiny
from tests.pipelines import children
from tests.pipelines.helpers import TINY, decode, edit_json, save, without_weights
from vsa_pipelines.console import UserError
from vsa_pipelines.generation import ranks as ranks_module

SCRIPT = ROOT / "scripts/generate.py"


# Runs the script once for each command line, in one process group, since starting the processes is the slow part.
SEVERAL_COMMANDS = f"""
import json, runpy, sys
import torch.distributed as dist

dist.init_process_group("gloo")
dist.init_process_group = dist.destroy_process_group = lambda *args: None
for command in json.loads(sys.argv.pop()):
    sys.argv[1:] = command
    try:
        runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
    except SystemExit as stop:
        assert not stop.code
"""


def test_two_ranks_write_the_video_of_one_process(vsa, wan, tmp_path):
    Image.new("RGB", (96, 80), "red").save(tmp_path / "first.png")
    ltx = replace(TINY, height=160, width=192, num_frames=33, text_length=8)
    models = {
        "wan": [wan],
        "i2v": [save(tiny.tiny_wan_i2v_pipeline(), tmp_path / "i2v"), "--image", "first.png"],
        "ti2v": [save(tiny.tiny_wan_pipeline(expand_timesteps=True), tmp_path / "ti2v")],
        "a14b": [save(tiny.tiny_wan_pipeline(boundary_ratio=0.9), tmp_path / "a14b")],
        "cached": [wan, "--cache", "taylor", "--quantize", "fp8", "--steps", 5],
        "sea": [wan, "--cache", "sea:9", "--steps", 4],
        "ltx": [save(tiny.tiny_ltx_pipeline(), tmp_path / "ltx", ltx)],
    }
    commands = []
    for name, model in models.items():
        options = ["a cat", "--model", *map(str, model), "--sparsity", "0.7", "--device", "cpu"]
        vsa("generate", *options, "-o", f"{name}-one.mp4")
        commands.append([*options, "-o", f"{name}-two.mp4"])
    (tmp_path / "several.py").write_text(SEVERAL_COMMANDS)
    torchrun = "--nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    out, err = children.launched(
        "torchrun", [*torchrun.split(), "several.py", json.dumps(commands)], tmp_path
    )
    assert out.count("Wrote ") == err.count("Video: ") == len(models)
    for name in models:
        one, two = (decode(tmp_path / f"{name}-{ranks}.mp4").astype(float) for ranks in ("one", "two"))
        assert np.abs(one - two).mean() < 0.5, name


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


@pytest.fixture
def transformer(monkeypatch):
    """It is handed its mesh, on a GPU, where diffusers then starts a collective of all that mesh's ranks."""
    transformer = mock.Mock()
    monkeypatch.setattr(ranks_module, "transformers_of", lambda _: {"transformer": transformer})
    monkeypatch.setattr(ranks_module, "ContextParallelConfig", dict)
    return transformer


def test_diffusers_is_given_the_mesh_of_one_group(transformer, monkeypatch):
    mesh = mock.MagicMock()
    monkeypatch.setattr(ranks_module.Ranks, "_store", mock.Mock())
    with (
        mock.patch.multiple(
            torch.distributed,
            init_process_group=mock.DEFAULT,
            destroy_process_group=mock.DEFAULT,
            init_device_mesh=lambda *_, **__: mesh,
        ),
        ranks_module.Ranks(4, 0, 0, 2).connected(torch.device("cpu")) as world,
    ):
        world.split(None, uneven=False)
    mesh.__getitem__.assert_called_once_with(("ring", "ulysses"))
    assert transformer.enable_parallelism.call_args.kwargs["config"]["mesh"] is mesh["ring", "ulysses"]


def test_a_group_meets_before_its_first_collective_and_stops_together(transformer):
    store, loaded, seen = torch.distributed.HashStore(), [], []
    transformer.enable_parallelism.side_effect = lambda config: seen.append(len(loaded))

    def run(rank):
        world = ranks_module.World(ranks_module.Ranks(2, rank, rank, 2), store, mock.Mock())
        loaded.append(rank)
        world.split(None, uneven=False)
        return [world.end_video(failed=False, stop=stop and rank == 0) for stop in (False, True)]

    with ThreadPoolExecutor(2) as threads:
        early = threads.submit(run, 0)
        with pytest.raises(TimeoutError):
            early.result(0.1)
        assert run(1) == early.result() == [False, True]
    assert seen == [2, 2]


def test_one_process_needs_no_torch_distributed(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.distributed", None)
    monkeypatch.setattr(torch, "distributed", mock.Mock(["is_available"], is_available=lambda: False))
    ranks = runpy.run_path(ranks_module.__file__)["Ranks"]
    with ranks.from_environment(None).connected(torch.device("cpu")) as world:
        assert world.from_first_rank("names") == "names"
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"no torch\.distributed"):
        ranks.from_environment(None)

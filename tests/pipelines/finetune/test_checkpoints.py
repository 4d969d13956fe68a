import json
import shutil

import torch
from filelock import FileLock
from safetensors.torch import load_file

from tests import FIXTURES
from tests.pipelines.finetune.runs import assert_same_run, checkpoints, metrics, weights, write_model
from tests.tiny import tiny_wan_transformer
from vsa_pipelines.finetune.checkpoints import load_checkpoint, read_state
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import start_accelerator
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable
from vsa_pipelines.model.families.wan import WanTraining

FIXTURE = FIXTURES / "checkpoint_v1" / "step-000002"


def test_only_the_newest_checkpoints_are_kept(runs):
    output = runs.train("--steps 7 --checkpoint-every 2 --keep-checkpoints 3")
    assert checkpoints(output) == ["step-000004", "step-000006", "step-000007"]


def test_a_finished_run_can_be_extended_and_keeps_its_ramp(runs):
    runs.train("--ramp-fraction 0.75")
    extended = runs.train("--resume --steps 6")
    assert metrics(extended, "sparsity") == [0, 0.15, 0.33, 0.5, 0.5, 0.5]
    assert_same_run(runs.train("--steps 6 --ramp-fraction 0.5", "unbroken"), extended)


def test_an_earlier_run_is_replaced_only_when_asked(runs):
    output = runs.train("--steps 2")
    (output / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
    assert "--resume to continue it, or --overwrite" in runs.refusal()
    assert "no usable clip" in runs.refusal("--overwrite --num-frames 9")
    assert all(path.read_bytes() == content for path, content in before.items())

    runs.train("--overwrite --steps 1 --train gates --checkpoint-every 0")
    assert all("to_gate_compress" in name for name in weights(output))
    assert not checkpoints(output) and len(metrics(output)) == 1 and (output / "notes.txt").exists()
    assert "no checkpoint" in runs.refusal()
    runs.train("--resume --overwrite --steps 2")
    assert "starting afresh" in runs.said and len(metrics(output)) == 2


def test_resuming_with_nothing_saved_starts_afresh(runs):
    runs.train("--resume --steps 1")
    assert "No checkpoint yet" in runs.said


def test_two_runs_cannot_share_an_output(runs):
    (runs.folder / "out").mkdir()
    with FileLock(runs.folder / "out" / ".lock"):
        assert "another run" in runs.refusal()


def test_resume_refuses_another_run_but_allows_another_learning_rate(runs):
    runs.train("--steps 2")
    fewer = shutil.copytree(runs.data, runs.folder / "fewer", ignore=shutil.ignore_patterns("ant.*"))
    for options, message in {
        "--lora-rank 2": "--lora-rank was 4 and is now 2",
        "--batch-size 2": "processes was 1 and is now 2",
        "--sparsity 0.7": "--sparsity was 0.5",
        "--steps 1": "past --steps 1",
        f"--data {fewer}": "--data has changed",
        f"--model {write_model(runs.folder / 'other', seed=1)}": "--model has changed",
    }.items():
        assert message in runs.refusal(f"--resume {options}")
    output = runs.train("--resume --learning-rate 1e-3")
    assert "--learning-rate was 0.01 and is now 0.001" in runs.said
    assert metrics(output, "learning_rate") == [1e-2, 1e-2, 1e-3, 1e-3]


def test_a_damaged_or_newer_checkpoint_is_named(runs):
    checkpoint = runs.train("--steps 1") / "checkpoints" / "step-000001"
    shard, state = checkpoint / "shard-00000.safetensors", checkpoint / "state.json"
    shard.write_bytes(shard.read_bytes()[:-4])
    assert "step-000001 is damaged" in runs.refusal("--resume")
    state.write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in runs.refusal("--resume")


def test_a_version_1_checkpoint_of_two_shards_opens(runs):
    options = Options(runs.folder, train="gates", device="cpu")
    transformer = tiny_wan_transformer(num_layers=1, num_attention_heads=1)
    make_trainable(transformer, WanTraining(), options, TRAINABLE["gates"])
    trainer = Trainer(start_accelerator(options), WanTraining(), {"transformer": transformer}, options)
    load_checkpoint(FIXTURE, trainer)

    assert (read_state(FIXTURE).step, read_state(FIXTURE).recipe["sparsity"]) == (2, 0.5)
    name = "blocks.0.attn1.to_gate_compress.weight"
    gate, shards = trainer.weights[name], [load_file(file) for file in sorted(FIXTURE.glob("shard-*"))]
    restored = {"weight": gate, **trainer.optimizer.state[gate]}
    assert restored.pop("step") == 2 and len(restored) == 3
    for kind, tensor in restored.items():
        assert tensor.any() and torch.equal(tensor, torch.cat([shard[f"{name}/{kind}"] for shard in shards]))

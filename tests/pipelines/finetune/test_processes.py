import signal

import pytest
import torch
from safetensors.torch import load_file

from tests import ROOT
from tests.pipelines import children
from tests.pipelines.children import FSDP2, SUMMATION_ORDER, exit_codes, on_ranks
from tests.pipelines.finetune.runs import assert_same_run, checkpoints, metrics, write_model
from vsa_pipelines.finetune.parallel import FSDP2_CONFIG

GATE = "blocks.0.attn1.to_gate_compress.weight/weight"


def test_a_run_killed_while_saving_resumes_to_the_same_weights(runs):
    options = "--steps 6 --ramp-fraction 0.9 --checkpoint-every 2 --keep-checkpoints 1 --lr-scheduler cosine"
    unbroken, broken = runs.arguments(options, "unbroken"), runs.arguments(options)
    assert exit_codes(children.finetune, [unbroken]) == [0]
    assert exit_codes(children.finetune_until_killed_while_saving, [broken, "step-000004"]) == [
        -signal.SIGKILL
    ]
    assert checkpoints(runs.folder / "out") == [".partial-step-000004", "step-000002"]
    assert exit_codes(children.finetune, [[*broken, "--resume"]]) == [0]
    assert checkpoints(runs.folder / "out") == ["step-000006"]
    assert_same_run(runs.folder / "unbroken", runs.folder / "out")


def test_a_new_process_generates_the_latents_that_training_did(runs, sampled):
    output = runs.train("--lora-rank 4 --lora-alpha 8 --sparsity 0.7 --text-length 6 --sample-every 4")
    file = runs.folder / "latents.safetensors"
    assert exit_codes(children.generate_latents, [runs.model, output, "ant", file]) == [0]
    torch.testing.assert_close(load_file(file)["latents"], sampled[-1])


def test_sigterm_to_one_process_stops_both_at_a_checkpoint(runs):
    jobs = ((runs.arguments(""), rank, 2) for rank in children.ranks(2, FSDP2))
    assert exit_codes(children.finetune_until_terminated, *jobs) == [143, 143]
    assert checkpoints(runs.folder / "out") == ["step-000002"]


def test_two_ddp_processes_equal_one(runs):
    options = (
        f"--gradient-accumulation-steps 2 --loss distill --ramp-fraction 0 --cache-dir {runs.folder}/cache"
    )
    on_ranks(2, runs.arguments(f"{options} --sample-every 2"))
    assert_same_run(
        runs.train("--batch-size 4 --loss distill --ramp-fraction 0", "one"),
        runs.folder / "out",
        SUMMATION_ORDER,
    )


def test_two_ddp_processes_train_the_indexers_that_one_does(runs):
    one = runs.train("--train indexer --batch-size 4", "one")
    on_ranks(2, runs.arguments("--train indexer --gradient-accumulation-steps 2"))
    assert_same_run(one, runs.folder / "out", SUMMATION_ORDER)


@pytest.mark.parametrize("train", ["lora", "full"])
def test_two_fsdp2_processes_equal_one_and_either_can_resume_the_other(runs, train):
    options = f"--train {train} --loss distill --ramp-fraction 0 --learning-rate 1e-3 --sample-every 2"
    one = runs.train(f"{options} --batch-size 2 --steps 6", "one")

    output = runs.train(f"{options} --batch-size 2 --steps 2")
    on_ranks(2, runs.arguments(f"{options} --steps 4 --resume"), FSDP2)
    rows = [len(load_file(shard)[GATE]) for shard in (output / "checkpoints" / "step-000004").glob("shard-*")]
    assert rows == [16, 16]
    assert_same_run(runs.train(f"{options} --batch-size 2", "four"), output, SUMMATION_ORDER)
    assert_same_run(one, runs.train(f"{options} --batch-size 2 --steps 6 --resume"), SUMMATION_ORDER)


@pytest.mark.gpu
def test_fsdp2_on_one_card_trains_resumes_and_samples(runs):
    model = write_model(runs.folder / "model", attention_head_dim=64, num_layers=1)
    options = f"--model {model} --device cuda --loss distill --ramp-fraction 0 --sample-every 4"
    on_ranks(1, runs.arguments(f"{options} --steps 2"), FSDP2)
    on_ranks(1, runs.arguments(f"{options} --resume"), FSDP2)
    assert metrics(runs.folder / "out") == pytest.approx(metrics(runs.train(options, "plain")), rel=1e-2)


def test_accelerate_launches_the_script_with_the_shipped_fsdp2_config(runs):
    launch = f"--num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {children.free_port()}"
    script = [ROOT / "scripts" / "finetune.py", *runs.arguments("--sample-every 4")]
    arguments = ["--config_file", FSDP2_CONFIG, *launch.split(), *script]
    _, said = children.launched("accelerate launch", arguments, runs.folder)
    assert "bfloat16, FSDP2 over 2 processes" in said
    assert_same_run(
        runs.train("--gradient-accumulation-steps 2 --mixed-precision bf16", "one"),
        runs.folder / "out",
        SUMMATION_ORDER,
    )

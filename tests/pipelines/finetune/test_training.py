import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import av
import pytest
import torch
from accelerate import tracking
from diffusers import WanPipeline

from tests.pipelines.finetune.runs import (
    SETTINGS,
    assert_same_run,
    checkpoints,
    metrics,
    weights,
    write_model,
)
from tests.tiny import tiny_wan_transformer
from vsa_backend import load_vsa
from vsa_backend.models import settings_of
from vsa_backend.ops import backend
from vsa_pipelines import load_pipeline
from vsa_pipelines.finetune import losses, run
from vsa_pipelines.finetune.batches import Batch
from vsa_pipelines.model.families.wan import WanTraining
from vsa_pipelines.presets import read_defaults

MACHINES = [
    ("cpu", "bf16"),
    *(pytest.param("cuda", half, marks=pytest.mark.gpu) for half in ("bf16", "fp16")),
]


def fixed_batch():
    generator = torch.Generator().manual_seed(1)
    latents, noise = torch.randn(2, 4, 4, 2, 10, 12, generator=generator)
    text = {"prompt_embeds": torch.randn(4, 8, 16, generator=generator)}
    return Batch({"value": latents}, noise, torch.tensor([0.3, 0.5, 0.7, 0.9]), text)


def velocity(transformer):
    return (
        losses.Models(WanTraining(), transformer, transformer, None, torch.float32)
        .predict(fixed_batch())
        .detach()
    )


def test_flow_loss_is_zero_for_the_velocity_that_wans_sampler_follows():
    batch = fixed_batch()

    def perfect(hidden_states, timestep, **_):
        sigma = timestep.view(-1, 1, 1, 1, 1) / 1000  # a step to sigma 0 is noisy - sigma * velocity
        return ((hidden_states - batch.latents) / sigma,)

    assert losses.flow(losses.Models(WanTraining(), Mock(), perfect, None, torch.float32), batch) < 1e-10


@pytest.mark.parametrize(("device", "precision"), MACHINES)
def test_the_loss_falls_in_mixed_precision(runs, device, precision):
    model = write_model(runs.folder / "model", attention_head_dim=64, num_layers=1)
    output = runs.train(
        f"--model {model} --device {device} --mixed-precision {precision} --steps 30 --batch-size 2 "
        "--learning-rate 3e-3 --sample-every 30"
    )
    loss = metrics(output)
    assert sum(loss[-10:]) < 0.8 * sum(loss[:10])
    assert {weight.dtype for weight in weights(output).values()} == {torch.float32}
    assert "loss=" in runs.said and "sparsity=0.5" in runs.said


@pytest.mark.parametrize("train", ["gates", "lora", "full"])
def test_only_the_chosen_weights_move_and_the_teacher_stays_stock(runs, trainers, train):
    output = runs.train(f"--train {train} --loss distill")
    stock, models = tiny_wan_transformer(), trainers[0].experts["transformer"]
    before = stock.state_dict()
    after = {
        name.replace(".base_layer", ""): value for name, value in models.transformer.state_dict().items()
    }
    moved = [not torch.equal(after[name], before[name]) for name in before]
    assert all(moved) if train == "full" else not any(moved)
    added = {name: weight for name, weight in after.items() if name not in before}
    assert all(weight.any() for weight in added.values())
    assert any("lora" in name for name in added) == (train == "lora")
    assert torch.equal(models.predict_dense(fixed_batch()), velocity(stock))
    loss = metrics(output)
    assert loss[0] < 1e-10 < loss[1]  # the ramp starts dense, and then student and teacher agree


def test_distilling_from_prompts_alone_brings_the_model_nearer_to_dense(runs):
    (runs.folder / "list.txt").write_text("ant\nbee\n")
    options = f"--prompt-file {runs.folder}/list.txt --samples-per-prompt 2"
    assert "needs --loss distill" in runs.refusal(options)
    options += " --loss distill --steps 30 --ramp-fraction 0 --batch-size 4 --no-gradient-checkpointing"
    trained = metrics(runs.train(options))
    assert "4 clips" in runs.said
    untrained = metrics(runs.train(f"{options} --learning-rate 1e-20", "still"))  # on the same draws
    assert sum(trained[-10:]) < 0.9 * sum(untrained[-10:])


def test_an_adapter_restores_alpha_gates_and_sparsity(runs, trainers):
    output = runs.train("--lora-alpha 8 --sparsity 0.7")
    loaded = tiny_wan_transformer()
    load_vsa(loaded, output)
    assert settings_of(loaded).sparsity == 0.7
    assert loaded.blocks[0].attn1.to_q.scaling == {"vsa": 2}
    torch.testing.assert_close(velocity(loaded), velocity(trainers[0].transformers["transformer"]))


def test_a_full_run_is_a_pipeline_with_its_gates(runs, trainers):
    output = runs.train("--train full")
    pipe = load_pipeline(output, device="cpu")
    assert isinstance(pipe, WanPipeline)
    assert (settings_of(pipe).mode, settings_of(pipe).sparsity) == ("vsa", 0.5)
    torch.testing.assert_close(velocity(pipe.transformer), velocity(trainers[0].transformers["transformer"]))
    assert "holds a whole model" in runs.refusal("--overwrite")
    runs.train("--train full --overwrite --seed 1")
    assert not torch.equal(weights(output)["proj_out.weight"], pipe.transformer.proj_out.weight)


def test_the_result_records_what_it_was_trained_with(runs):
    recorded = read_defaults(runs.train("--steps 1 --height 48 --text-length 6 --fps 12 --num-frames 1"))
    assert recorded.video.size == (48, 96, 1)
    assert (recorded.video.fps, recorded.video.text_length, recorded.attention.sparsity) == (12, 6, 0.5)


def test_the_recorded_size_is_that_of_most_clips(runs):
    tall = shutil.copytree(runs.data, runs.folder / "tall", ignore=shutil.ignore_patterns("???.*"))
    recorded = read_defaults(runs.train(f"--steps 1 --data {tall}"))
    assert recorded.video.size[:2] == (96, 80)


def test_running_out_of_memory_says_what_to_lower(runs, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "flow", Mock(side_effect=torch.OutOfMemoryError))
    assert "Lower --batch-size" in runs.refusal()


def test_accumulation_and_checkpointing_do_not_change_the_result(runs):
    whole = runs.train("--batch-size 4 --no-gradient-checkpointing", "whole")
    assert_same_run(whole, runs.train("--batch-size 2 --gradient-accumulation-steps 2"), 1e-3)


def test_gradients_are_clipped(runs, trainers):
    runs.train("--steps 1 --max-grad-norm 1e-3")
    moments = [state["exp_avg"].flatten() for state in trainers[0].optimizer.state.values()]
    assert torch.cat(moments).norm().item() == pytest.approx(
        0.1 * 1e-3, rel=1e-3
    )  # 1 - beta1 of the gradient


def test_samples_are_written_and_do_not_disturb_training(runs):
    output = runs.train("--sample-every 2 --sample-prompts ant dog")
    names = sorted(path.name for path in (output / "samples").iterdir())
    assert names == [f"step-00000{step}-{number}.mp4" for step in (0, 2, 4) for number in (1, 2)]
    with av.open(str(output / "samples" / names[0])) as container:
        sizes = [(frame.height, frame.width) for frame in container.decode(video=0)]
    assert sizes == [(SETTINGS.height, SETTINGS.width)] * SETTINGS.num_frames
    assert_same_run(runs.train(name="plain"), output)


def test_trackers_get_every_step(runs, monkeypatch):
    logged = []

    class Recorder(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "tensorboard", False, None

        def __init__(self, project):
            pass

        def log(self, values, step):
            logged.append(values)

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "tensorboard", Recorder)
    monkeypatch.setattr(tracking, "_available_trackers", [tracking.LoggerType.TENSORBOARD])
    output = runs.train("--report-to tensorboard")
    assert logged == [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    assert [row["sparsity"] for row in logged] == [0, 0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda loss: loss * torch.nan, "the loss was not finite (nan) at step 4"),
        (
            lambda loss: (loss * 0).sqrt(),
            "the weights were not finite after step 4",
        ),  # only its gradient is NaN
    ],
)
def test_divergence_stops_the_run_before_anything_bad_is_saved(runs, monkeypatch, spoil, message):
    steps = iter([False, False, False, True])
    monkeypatch.setitem(
        losses.LOSSES, "flow", lambda *args: (spoil if next(steps) else abs)(losses.flow(*args))
    )
    assert message in runs.refusal("--checkpoint-every 2")
    output = runs.folder / "out"
    assert checkpoints(output) == ["step-000002"] and not list(output.glob("vsa_[ad]*"))
    monkeypatch.undo()
    assert_same_run(runs.train(name="unbroken"), runs.train("--resume"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--num-frames 80", "use 77 or 81"),
        ("--width 100", "use 96 or 112"),
        ("--sparsity 90", "share of tiles dropped"),
        ("--steps 0", "from 1 to"),
        ("--learning-rate nan", "above 0"),
        ("--mixed-precision fp16", "Use --mixed-precision bf16"),
        ("--report-to nowhere", "no such tracker"),
        ("--output {data}/ant.txt/out", "cannot write"),
        ("--cache-dir {data}/ant.txt/cache", "ant.txt/cache"),
        ("--output {model} --overwrite", "is the model itself"),
        ("--model {data}", "not a diffusers pipeline"),
        ("--num-frames 9", "no usable clip"),
    ],
)
def test_mistakes_are_named_before_any_weights_load(runs, monkeypatch, options, message):
    for method in "load", "load_transformers":
        monkeypatch.setattr(run.BaseModel, method, None)
    assert message in runs.refusal(options.format(data=runs.data, model=runs.model))


@pytest.mark.parametrize("options", ["--mode grouped", "--mode vsa", "--train indexer"])
def test_a_gpu_without_kernels_trains_the_sparse_model_and_is_told_the_cost_once(runs, monkeypatch, options):
    options += " --steps 1 --sample-every 1"
    expected = runs.train(options, "expected")
    monkeypatch.setattr(backend, "is_gpu", lambda device: True)
    monkeypatch.setattr(backend, "device_obstacle", lambda device: "install this")
    assert_same_run(expected, runs.train(options))
    assert runs.said.count("install this") == 1 and "slower than dense" in runs.said


def test_one_process_needs_no_torch_distributed(runs, monkeypatch):
    for name in "device_mesh", "fsdp", "tensor":
        monkeypatch.setitem(sys.modules, f"torch.distributed.{name}", None)  # so that importing it raises
    monkeypatch.setattr("accelerate.utils.other.is_torch_distributed_available", lambda: False)
    for module in Path(run.__file__).parent.glob("*.py"):
        runpy.run_path(str(module))
    runs.train("--steps 1")
    assert len(metrics(runs.train("--resume --steps 2"))) == 2


def test_a_launch_setting_that_would_leave_encoders_unloaded_is_refused(runs, monkeypatch):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    assert "fsdp_cpu_ram_efficient_loading" in runs.refusal()

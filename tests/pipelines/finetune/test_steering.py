"""Starting from an adapter, the training noise, validation, samples and metrics."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

from tests.pipelines.data.make import flat, write_captioned
from tests.pipelines.finetune import released
from tests.pipelines.finetune.runs import (
    SETTINGS,
    assert_same_run,
    blocks,
    latents,
    metrics,
    weights,
    write_model,
)
from tests.pipelines.helpers import decode, edit_json, real_size_configs, save
from tests.tiny import tiny_wan_pipeline
from vsa_backend import apply_vsa, save_vsa
from vsa_backend.models import gate_parameters, settings_of
from vsa_pipelines import load_pipeline
from vsa_pipelines.finetune import base_model, losses, run
from vsa_pipelines.presets import read_defaults

EARLIER_DEFAULTS = {"loss": "flow", "flow_shift": 3.0, "mode": "vsa"}


@pytest.fixture
def batches(monkeypatch):
    """Those that are trained on."""
    seen = []

    def flow(models, batch):
        seen.extend([batch] if torch.is_grad_enabled() else [])
        return losses.flow(models, batch)

    monkeypatch.setitem(losses.LOSSES, "flow", flow)
    return seen


@pytest.fixture
def validation(runs):
    write_captioned(runs.folder / "validation", "ant.mp4", blocks(0), "ant")
    return f"--validation-data {runs.folder / 'validation'}"


@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_a_run_starts_where_an_adapter_ended(runs, validation, mode):
    first = runs.train(f"--mode {mode} --lora-alpha 8 {validation}", "first")
    second = runs.train(f"--adapter {first} {validation}")
    assert metrics(second, "validation_loss_before") == pytest.approx(metrics(first, "validation_loss"))
    before, after = weights(first), weights(second)
    assert before.keys() == after.keys() and not any(
        torch.equal(before[name], after[name]) for name in before
    )
    assert set(metrics(second, "sparsity")) == {0.5}


def test_a_new_sparsity_is_reached_from_the_adapters(runs):
    first = runs.train("", "first")
    output = runs.train(f"--adapter {first} --sparsity 0.62 --ramp-fraction 0.5")
    assert metrics(output, "sparsity") == [0.5, 0.56, 0.62, 0.62]
    for options, message in {
        "--mode grouped": "trained with gates",
        "--lora-rank 8": "has rank 4",
        "--train full": "vsa export",
        f"--adapter {first}/checkpoints/step-000004 --output {first} --overwrite": "is a checkpoint of",
    }.items():
        assert message in runs.refusal(f"--adapter {first} {options}", "other")


@pytest.mark.parametrize(
    ("start", "options", "mode"),
    [
        ("adapter", "--mode vsa", "vsa"),
        ("adapter", "--mode grouped", "grouped"),
        ("model", "--train indexer", "pooled"),
    ],
)
def test_a_start_that_was_saved_with_a_tolerance_trains_at_the_sparsity(runs, trainers, start, options, mode):
    pipe, folder = tiny_wan_pipeline(), runs.folder / "start"
    apply_vsa(pipe, tolerance=0.1)
    save_vsa(pipe, folder) if start == "adapter" else save(pipe, folder, SETTINGS)
    runs.train(f"--{start} {folder} {options} --steps 1")
    settings = settings_of(trainers[0].transformers)
    assert (settings.mode, settings.sparsity, settings.tolerance) == (mode, 0.5, None)


def test_a_grouped_lora_can_go_on_to_gates(runs):
    first = runs.train("--mode grouped --steps 2 --sample-every 2", "first")
    output = runs.train(f"--adapter {first} --mode vsa --steps 2")
    settings = settings_of(load_pipeline(adapter=output, device="cpu"))
    assert (settings.mode, settings.dense_fraction, settings.dense_layers) == ("vsa", 0, 0)
    assert "has no gates" in runs.refusal("--mode grouped --train gates")


@pytest.mark.parametrize("options", ["", "--train full", "--train full --mode grouped", "--train indexer"])
def test_any_checkpoint_generates_the_sample_of_its_step(runs, sampled, options):
    output = runs.train(f"{options} --checkpoint-every 2 --sample-every 2 --ramp-fraction 0.75")
    torch.testing.assert_close(latents(adapter=output / "checkpoints" / "step-000002"), sampled[1])
    assert not torch.allclose(sampled[1], latents(runs.model, sparsity=0))


def test_the_shift_moves_the_training_noise_and_not_the_samples(runs, batches, sampled):
    runs.train("--flow-shift 1 --steps 2 --sample-every 2", "plain")
    runs.train("--steps 2 --sample-every 2")  # the scheduler's is 3
    plain, shifted = torch.cat([batch.sigma for batch in batches]).chunk(2)
    torch.testing.assert_close(shifted / (1 - shifted), 3 * plain / (1 - plain))
    assert torch.equal(sampled[0], sampled[2])


@pytest.mark.parametrize(
    ("size", "boundary", "shift"), [("1.3B", None, 3), ("14B", None, 5), ("14B", 0.875, 12)]
)
def test_a_model_trains_at_the_shift_that_it_is_sampled_with(runs, monkeypatch, size, boundary, shift):
    tiny = write_model(runs.folder / "tiny", boundary_ratio=boundary)  # whose scheduler says 3
    runs.model, shifts = real_size_configs(tiny, runs.folder / "wan", size), []

    def stop(noise_shift, **_):
        shifts.append(noise_shift)
        raise SystemExit(0)

    monkeypatch.setattr(base_model, "NoiseRange", stop)
    runs.train()
    assert shifts == [shift]


@pytest.mark.parametrize("is_released", [False, True])
def test_a_resumed_run_keeps_its_shift(runs, is_released):
    runs.model = shutil.copytree(runs.model, runs.folder / "model")
    unbroken = runs.train("--ramp-fraction 0 --steps 2", "unbroken")
    state = runs.train("--ramp-fraction 0 --steps 1") / "checkpoints/step-000001/state.json"
    if is_released:
        recipe = released.recipe(runs.model, sorted(runs.data.glob("*.mp4")))
        edit_json(state, recipe=json.loads(state.read_text())["recipe"] | recipe)
    edit_json(runs.model / "vsa_defaults.json", flow_shift=12)
    assert_same_run(unbroken, runs.train("--resume --steps 2"))
    assert "with a change" not in runs.said


@pytest.fixture
def fastwan(runs):
    runs.model = write_model(runs.folder / "FastWan")
    return runs


def test_fastwan_is_distilled_at_the_levels_of_its_sampler(fastwan, batches, monkeypatch):
    monkeypatch.setitem(losses.LOSSES, "distill", losses.LOSSES["flow"])  # which notes its batches
    fastwan.train("--steps 4 --batch-size 4")
    assert "distill loss" in fastwan.said and "wears away" not in fastwan.said
    sigmas = torch.cat([batch.sigma for batch in batches]).unique()
    assert sigmas.tolist() == pytest.approx([0.522, 0.757, 1], abs=1e-3)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_resumed_fastwan_run_keeps_its_loss_and_noise(fastwan, monkeypatch, is_earlier):
    with monkeypatch.context() as patch:
        if is_earlier:
            patch.setattr(run, "settled", lambda options, *_, **__: replace(options, **EARLIER_DEFAULTS))
        unbroken = fastwan.train("--ramp-fraction 0 --steps 2", "unbroken")
        fastwan.train("--ramp-fraction 0 --steps 1")
    assert_same_run(unbroken, fastwan.train("--resume --steps 2"))
    assert "with a change" not in fastwan.said and ("flow loss" in fastwan.said) == is_earlier


def test_the_negative_prompt_steers_samples_and_stays_with_the_result(runs, sampled):
    output = runs.train("--negative-prompt blur --sample-every 4")
    assert read_defaults(output).video.negative_prompt == "blur"
    torch.testing.assert_close(latents(adapter=output), sampled[-1])
    torch.testing.assert_close(latents(runs.model, sparsity=0), tiny_latents(None))
    torch.testing.assert_close(sampled[0], tiny_latents("blur"))


def tiny_latents(negative):
    size = {name: getattr(SETTINGS, name) for name in ("height", "width", "num_frames")}
    return tiny_wan_pipeline()(
        "ant", negative, **size, num_inference_steps=2, guidance_scale=2.0, max_sequence_length=8,
        generator=torch.Generator().manual_seed(0), output_type="latent",
    ).frames  # fmt: skip


def test_validation_is_at_fixed_noise_and_does_not_disturb_training(runs, validation):
    options = f"{validation} --validate-every 1"
    assert_same_run(runs.train(name="plain"), runs.train(options))
    still = runs.train(f"{options} --learning-rate 1e-20", "still")
    assert len(set(metrics(still))) == 4
    assert metrics(still, "validation_loss") == pytest.approx(4 * metrics(still, "validation_loss_before"))


def test_one_clip_in_twenty_is_held_out_and_never_trained_on(runs, batches):
    runs.data = runs.folder / "many"
    for level in range(20):
        write_captioned(runs.data, f"{level}.mp4", flat([12 * level]), "ant")
    options = "--height 32 --width 32 --num-frames 1 --batch-size 20 --steps 2"
    output = runs.train(options)
    assert "19 clips" in runs.said and "1 for validation" in runs.said
    assert (
        len(torch.cat([batch.latents for batch in batches]).flatten(1).round(decimals=4).unique(dim=0)) == 19
    )
    assert len(metrics(output, "validation_loss")) == 1
    runs.train(f"{options} --validation-clips 0", "all")
    assert "20 clips" in runs.said
    assert "leaves none" in runs.refusal(f"{options} --validation-clips 20", "none")


def test_samples_have_the_size_that_is_trained(runs):
    tall = shutil.copytree(runs.data, runs.folder / "tall", ignore=shutil.ignore_patterns("???.*"))
    output = runs.train(f"--steps 1 --data {tall} --sample-every 9")
    assert [decode(path).shape[1:3] for path in sorted(output.glob("samples/*"))] == [(96, 80)] * 2


@pytest.mark.draws
def test_the_metrics_have_the_norm_before_clipping_and_a_plot(runs, trainers):
    output = runs.train(f"--steps 1 --max-grad-norm 0 --validation-data {runs.data}")
    moments = torch.cat([state["exp_avg"].flatten() for state in trainers[0].optimizer.state.values()])
    assert metrics(output, "grad_norm") == pytest.approx([10 * moments.norm().item()], rel=1e-3)
    assert metrics(runs.train("--steps 1 --max-grad-norm 1e-6", "clipped"), "grad_norm") == metrics(
        output, "grad_norm"
    )
    assert metrics(output, "step_seconds")[0] > 0
    assert Image.open(output / "vsa_metrics.png").width == 700


@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_fastwan_trains_and_samples_in_its_three_steps(runs, sampled, mode):
    pipe = tiny_wan_pipeline()
    apply_vsa(pipe, mode="vsa")
    for gate in gate_parameters(pipe).values():
        torch.nn.init.constant_(gate, 0.1)
    model = write_model(runs.folder / "FastWan")
    pipe.transformer.save_pretrained(model / "transformer")
    edit_json(model / "model_index.json", _class_name="WanDMDPipeline")
    output = runs.train(f"--model {model} --mode {mode} --steps 2 --sample-every 2")
    assert any("gate" in name for name in weights(output)) == (mode == "vsa")
    torch.testing.assert_close(latents(adapter=output), sampled[-1])

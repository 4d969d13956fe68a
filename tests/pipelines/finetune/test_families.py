"""Each family that can be fine-tuned, against its own diffusers pipeline."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from PIL import Image

from tests import tiny
from tests.pipelines import children
from tests.pipelines.children import FSDP2, SUMMATION_ORDER, on_ranks
from tests.pipelines.data.make import write_captioned
from tests.pipelines.finetune.runs import SETTINGS as TINY_SETTINGS
from tests.pipelines.finetune.runs import assert_same_run, blocks, metrics, weights
from tests.pipelines.helpers import decode, save
from tests.tiny.parts import seeded
from vsa_backend.models import settings_of
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.finetune import losses

SETTINGS = replace(TINY_SETTINGS, num_frames=9)  # two grouped tiles


def hunyuan(**config):
    pipe = tiny.tiny_hunyuan15_pipeline(**config)
    with seeded(0):
        pipe.text_encoder_2.resize_token_embeddings(384, mean_resizing=False)  # for every byte
    return pipe


FAMILIES = {
    "Wan I2V": (tiny.tiny_wan_i2v_pipeline, replace(SETTINGS, text_length=512)),
    "A14B": (partial(tiny.tiny_wan_pipeline, boundary_ratio=0.8), SETTINGS),
    "A14B I2V": (partial(tiny.tiny_wan22_i2v_pipeline, 0.8), SETTINGS),
    "HunyuanVideo 1.5": (hunyuan, replace(SETTINGS, text_length=None)),
}
CAPTION = 'a sign "ant"'  # the quotes reach HunyuanVideo's second encoder


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_captioned(folder / "data", "a.mp4", blocks(0, 9), CAPTION)
    write_captioned(folder / "data", "b.mp4", blocks(1, 9), "a bee on a hat")
    return folder


@pytest.fixture
def family(runs, models, name):
    runs.model, runs.data, runs.cache = models / name.replace(" ", "-"), models / "data", models / "cache"
    if not runs.model.exists():
        build, settings = FAMILIES[name]
        save(build(num_attention_heads=1), runs.model, settings)
    return runs


each_family = pytest.mark.parametrize("name", ["Wan I2V", "A14B I2V", "HunyuanVideo 1.5"])


def generate(runs, name, adapter=None, **options):
    pipe = load_pipeline(runs.model, adapter=adapter, device="cpu", **options)
    image = {"image": Image.fromarray(decode(runs.data / "a.mp4")[0])} if "I2V" in name else {}
    generator = torch.Generator().manual_seed(0)
    return pipe, partial(pipe, prompt=CAPTION, generator=generator, output_type="latent", **image)


@each_family
def test_the_transformer_is_given_what_its_pipeline_gives_it(family, name, monkeypatch):
    seen = []
    monkeypatch.setitem(losses.LOSSES, "flow", lambda *args: seen.append(args) or losses.flow(*args))
    family.train(
        "--mode grouped --sparsity 0 --steps 1 --batch-size 2 --prompt-dropout 0 --learning-rate 1e-20"
    )
    models, batch = seen[0]
    pipe, call = generate(family, name, sparsity=0)
    pixels = torch.from_numpy(decode(family.data / "a.mp4")).permute(3, 0, 1, 2)[None] / 127.5 - 1
    config, latents = pipe.vae.config, pipe.vae.encode(pixels).latent_dist.mean.detach()
    if name.startswith("Hunyuan"):
        latents = latents * config.scaling_factor
    else:
        latents = (
            (latents.movedim(1, -1) - torch.tensor(config.latents_mean)) / torch.tensor(config.latents_std)
        ).movedim(-1, 1)
    row = int((batch.latents - latents).flatten(1).norm(dim=1).argmin())
    torch.testing.assert_close(batch.latents[row], latents[0], atol=1e-4, rtol=0)

    calls = []
    pipe.transformer.register_forward_hook(
        lambda _, args, kwargs, out: calls.append((kwargs, out[0])), with_kwargs=True
    )
    call(latents=batch.noise[row, None])
    given, want = calls[0]
    sigma = given["timestep"].expand(2) / 1000
    got = models.predict(replace(batch, clip=batch.clip | {"value": batch.noise}, sigma=sigma))[row, None]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@each_family
@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_the_loss_falls_and_the_result_generates_trainings_own_sample(family, name, mode, sampled):
    output = family.train(f"--mode {mode} --steps 8 --validation-data {family.data} --sample-every 100")
    assert metrics(output, "validation_loss")[-1] < metrics(output, "validation_loss_before")[0]
    pipe, call = generate(family, name, output)
    assert settings_of(pipe).mode == mode
    assert any("gate" in key for key in weights(output)) == (mode == "vsa")
    torch.testing.assert_close(call().frames, sampled[-1], atol=1e-4, rtol=0)
    assert (sampled[-1] - sampled[0]).abs().max() > 1e-2


@each_family
def test_a_killed_run_resumes_and_two_processes_equal_one(family, name):
    options = "--mode grouped --checkpoint-every 2 --keep-checkpoints 1 --gradient-accumulation-steps 2"
    unbroken = family.train(options, "unbroken")
    killed = [family.arguments(options), "step-000004"]
    assert children.exit_codes(children.finetune_until_killed_while_saving, killed) == [-9]
    assert children.exit_codes(children.finetune, [["--resume", "-o", str(family.folder / "out")]]) == [0]
    assert_same_run(unbroken, family.folder / "out", 1e-4)  # a child has one thread
    on_ranks(2, family.arguments("--mode grouped", "two"))
    assert_same_run(unbroken, family.folder / "two", SUMMATION_ORDER)


@pytest.mark.parametrize(
    ("name", "environment"), [("A14B I2V", FSDP2), ("HunyuanVideo 1.5", FSDP2), ("HunyuanVideo 1.5", {})]
)
def test_a_whole_model_trains_on_two_processes(family, name, environment, sampled):
    options = (
        "--train full --mode grouped --steps 2 --learning-rate 1e-4 --sample-every 2 --validation-clips 1"
    )
    one = family.train(f"{options} --gradient-accumulation-steps 2", "one")
    on_ranks(2, family.arguments(options), environment)
    family.model = family.folder / "out"
    assert metrics(family.model) == pytest.approx(metrics(one), rel=SUMMATION_ORDER)
    latents = generate(family, name)[1]().frames
    assert (latents - sampled[-1]).norm() < 0.05 * (sampled[-1] - sampled[0]).norm()


@pytest.mark.parametrize("name", ["A14B"])
def test_each_expert_trains_on_its_own_noise_and_as_it_would_alone(family, name, monkeypatch, sampled):
    sigmas = {}

    def flow(models, batch):
        sigmas.setdefault(id(models), []).extend(batch.sigma.tolist())
        return losses.flow(models, batch)

    monkeypatch.setitem(losses.LOSSES, "flow", flow)
    options = "--batch-size 3 --max-grad-norm 1e-3"
    both = weights(family.train(options, "both"))
    high_noise, low_noise = sigmas.values()
    assert min(high_noise) >= 0.8 > max(low_noise) and min(low_noise) < 0.5

    high = family.train(f"{options} --expert high --sample-every 4", "high")
    assert {key.partition(".")[0] for key in weights(high)} == {"transformer"}
    torch.testing.assert_close(generate(family, name, high)[1]().frames, sampled[-1])
    assert (
        main(["generate", "ant", "--adapter", str(high), "--device", "cpu", "-o", str(high / "a.mp4")]) == 0
    )
    torch.testing.assert_close(weights(family.train(f"{options} --expert low --adapter {high}")), both)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Wan I2V", "--prompt-file {data}/a.txt --loss distill", "prompts alone cannot"),
        ("Wan I2V", "--text-length 8", "512 tokens"),
        ("Wan I2V", "--expert low", "has one transformer"),
        ("HunyuanVideo 1.5", "--text-length 8", "Leave out --text-length"),
    ],
)
def test_mistakes_are_named(family, name, options, message):
    assert message in family.refusal(options.format(data=family.data))


@pytest.mark.parametrize("name", ["A14B", "HunyuanVideo 1.5"])
def test_prompts_alone_distill_at_the_timesteps_of_the_pipeline(family, name, monkeypatch):
    batches = []
    monkeypatch.setitem(losses.LOSSES, "distill", lambda *x: batches.append(x[1]) or losses.distill(*x))
    output = family.train(f"--prompt-file {family.data}/a.txt --sampling-steps 3 --steps 2 --batch-size 4")
    assert all(loss > 1e-10 for loss in metrics(output))
    pipe, call = generate(family, name, output)
    call()
    trained = torch.cat([batch.sigma for batch in batches]).unique().flip(0)
    torch.testing.assert_close(1000 * trained, pipe.scheduler.timesteps.float())


def test_another_family_is_refused_by_name(runs):
    model = save(tiny.tiny_ltx_pipeline(), runs.folder / "ltx")
    assert "LTXPipeline. Fine-tuning takes" in runs.refusal(f"--model {model}")

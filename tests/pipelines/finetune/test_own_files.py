"""Training on an FP8 file under a few-step LoRA, against stock diffusers with both merged into its weights."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from diffusers import FlowMapEulerDiscreteScheduler, WanPipeline
from safetensors.torch import load_file

from tests import FIXTURES
from tests.pipelines import children
from tests.pipelines.finetune.runs import SETTINGS, assert_same_run, latents, metrics, weights, write_model
from tests.pipelines.finetune.test_training import fixed_batch, velocity
from tests.pipelines.helpers import edit_json
from tests.pipelines.model.stored import filled, in_fp8, original, write
from tests.pipelines.model.test_loras import WAN, WAN_DIFFERENCES, make_lora, merged
from tests.pipelines.model.test_transformers import write_gguf
from tests.tiny import tiny_wan_pipeline, tiny_wan_transformer
from vsa_backend import apply_vsa, load_vsa
from vsa_backend.models import settings_of
from vsa_backend.models._internal import settings_in_call
from vsa_pipelines import load_pipeline
from vsa_pipelines.cli import main
from vsa_pipelines.console import UserError
from vsa_pipelines.finetune import losses, offloading
from vsa_pipelines.model.weights import finding
from vsa_pipelines.speedups import copying

pytestmark = pytest.mark.filterwarnings("ignore:This video has fewer")
RECIPE = "--sampling-steps 4 --sampler euler --guidance 1"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@dataclass
class Files:
    fp8: Path
    widened: Path
    lora: Path
    meant: torch.nn.Module  # with the LoRA at half its strength

    def __str__(self):
        return f"--transformer {self.fp8} --lora {self.lora}:0.5"


def write_files(folder, seed=5, **config):
    folder.mkdir()
    model = tiny_wan_transformer(seed=seed, **config)
    stored, meant = in_fp8(original(model))
    tensors, added = make_lora(model, WAN, differences=WAN_DIFFERENCES)
    contents = {"fp8": stored, "widened": meant, "four": tensors}
    paths = [write(folder / f"{name}.safetensors", each) for name, each in contents.items()]
    return Files(*paths, merged(filled(model, meant), added, 0.5))


@pytest.fixture
def files(runs):
    return write_files(runs.folder / "my-client")


@pytest.fixture
def prompts(runs):
    (runs.folder / "list.txt").write_text("ant\nbee\ncat\ndog\n")
    return f"--prompt-file {runs.folder}/list.txt {RECIPE} --num-frames 9 --validate-every 0"


def four_steps(pipe, transformer=None):
    pipe.scheduler, pipe.transformer = (
        FlowMapEulerDiscreteScheduler(shift=5.0),
        transformer or pipe.transformer,
    )
    return pipe(
        "ant", height=SETTINGS.height, width=SETTINGS.width, num_frames=9, num_inference_steps=4, guidance_scale=1,
        max_sequence_length=8, generator=torch.Generator().manual_seed(0), output_type="latent",
    ).frames  # fmt: skip


def test_the_files_stay_frozen_and_teach_at_the_recipes_levels(
    runs, files, prompts, trainers, sampled, monkeypatch
):
    batches = []
    monkeypatch.setitem(losses.LOSSES, "distill", lambda *x: batches.append(x[1]) or losses.distill(*x))
    output = runs.train(f"{files} {prompts} --batch-size 4")
    torch.testing.assert_close(sampled[0], four_steps(tiny_wan_pipeline(), files.meant), atol=1e-4, rtol=0)
    sigmas = torch.cat([batch.sigma for batch in batches]).unique()
    assert sigmas.tolist() == pytest.approx([0.625, 5 / 6, 0.9375, 1])

    models = trainers[0].experts["transformer"]
    assert models.transformer.blocks[0].ffn.net[2].weight.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(models.predict_dense(fixed_batch()), velocity(files.meant), atol=1e-4, rtol=0)
    assert all(".vsa." in name for name in trainers[0].weights) and len(weights(output)) == 2 * 8 * 2


def test_the_adapter_alone_makes_the_video_that_was_trained_for_and_so_do_its_exports(
    runs, files, prompts, sampled, monkeypatch
):
    output = runs.train(f"{files} {prompts} --sample-every 4")
    for adapter in output, output / "checkpoints/step-000004":
        assert torch.equal(latents(None, 9, adapter=adapter), sampled[-1])
    settings = settings_of(load_pipeline(adapter=output, device="cpu"))
    assert (settings.mode, settings.dense_fraction) == ("grouped", 0)
    fast = load_pipeline(adapter=output, device="cpu", preset="fast", quantize="none")
    assert settings_in_call(fast, 4, 999, "cpu") == replace(settings, precision="int8")

    monkeypatch.chdir(runs.folder)
    for form in "lora", "comfyui", "diffusers":
        assert main(["export", "--adapter", str(output), "--format", form, "-o", form]) == 0
    want, stock = latents(None, 9, adapter=output, sparsity=0), tiny_wan_pipeline()
    assert (four_steps(stock, files.meant) - want).abs().max() > 1e-2
    stock.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")
    stacked = load_pipeline(
        runs.model, transformer=files.fp8, lora=[f"{files.lora}:0.5", "comfyui"], sparsity=0, device="cpu"
    )
    for pipe in stock, stacked, WanPipeline.from_pretrained("diffusers"):
        torch.testing.assert_close(four_steps(pipe), want, atol=1e-4, rtol=0)
    shared = [path for path in output.rglob("*") if path.is_file() and b"my-client" in path.read_bytes()]
    assert [path.name for path in shared] == ["vsa_run.json"]
    assert "--lora four.safetensors:0.5 --transformer fp8.safetensors" in (output / "README.md").read_text()


def test_a_file_that_is_missing_or_has_changed_is_named(runs, files):
    output = runs.train(f"{files} --steps 1")
    want = latents(adapter=output)
    sent = shutil.copytree(output, runs.folder / "sent", ignore=shutil.ignore_patterns("vsa_run.json"))
    with pytest.raises(
        UserError, match=r"local file called four\.safetensors .* --lora four\.safetensors:0\.5"
    ):
        latents(runs.model, adapter=sent)
    moved = files.lora.rename(runs.folder / "moved.safetensors")
    with pytest.raises(UserError, match=r"four\.safetensors is missing"):
        latents(adapter=output)
    assert torch.equal(latents(adapter=output, lora=f"{moved}:0.5"), want)
    with pytest.warns(UserWarning, match=r"was trained with --lora four\.safetensors:0\.5"):
        latents(adapter=output, lora=moved)
    shutil.copy(files.widened, files.fp8)
    with pytest.raises(UserError, match=r"fp8\.safetensors has changed"):
        latents(adapter=output, lora=f"{moved}:0.5")


def test_a_file_from_the_hub_is_found_anywhere_and_checked(runs, files, monkeypatch):
    cached = runs.folder / "hub/models--someone--few/snapshots/abc/four.safetensors"
    cached.parent.mkdir(parents=True)
    shutil.copy(files.lora, cached)
    monkeypatch.setattr(finding, "_download", lambda repository, file: cached)
    output = runs.train("--lora someone/few/four.safetensors --steps 1")
    (output / "vsa_run.json").unlink()
    assert "lora_1" in load_pipeline(runs.model, adapter=output, device="cpu").transformer.active_adapters()
    write(cached, {name: 2 * tensor for name, tensor in load_file(files.lora).items()})
    with pytest.raises(UserError, match=r"someone/few/four\.safetensors has changed"):
        latents(runs.model, adapter=output)


def test_an_adapter_of_format_version_3_loads_and_names_its_lora():
    with pytest.warns(UserWarning, match=r"trained on top of four\.safetensors"):
        load_vsa(model := tiny_wan_transformer(), FIXTURES / "adapter_v3")
    assert model.blocks[0].attn1.to_q.lora_B["vsa"].weight.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["vsa", "grouped"])
def test_neither_fp8_nor_streaming_changes_a_bit(runs, mode, device, monkeypatch):
    config = {"num_layers": 3, "attention_head_dim": 64, "num_attention_heads": 1}
    runs.model, files = (
        write_model(runs.folder / "model", **config),
        write_files(runs.folder / "files", **config),
    )
    options = f"{files} --mode {mode} --loss distill --steps 2 --device {device} --mixed-precision bf16"
    whole = runs.train(options, "whole")
    assert_same_run(whole, runs.train(options.replace(files.fp8.name, files.widened.name), "widened"))

    copied, moved = [], []
    start, pieces = copying.Copier.start, offloading._pieces
    monkeypatch.setattr(copying.Copier, "start", lambda self, x: copied.append(id(x[0])) or start(self, x))
    monkeypatch.setattr(offloading, "_pieces", lambda x: moved.append(x.shape) or pieces(x))
    monkeypatch.setattr(offloading, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(offloading.memory, "free_bytes", lambda device: 0)
    assert_same_run(whole, runs.train(f"{options} --offload group"))
    assert "streamed from the host" in runs.said and moved.count((1, 60, 64)) >= 2 * 2 * 3
    # The student, the teacher and the backward. Each block is sent for once in each, ahead of its turn.
    blocks = list(dict.fromkeys(copied))
    assert [blocks.index(each) for each in copied[:9]] == [0, 1, 2, 0, 1, 2, 2, 1, 0]


def test_the_backward_of_an_fp8_layer_keeps_no_wide_weight(runs, files):
    layer = load_pipeline(runs.model, transformer=files.fp8, device="cpu").transformer.blocks[0].attn1.to_q
    out = layer(torch.randn(3, layer.in_features, requires_grad=True))
    assert [tuple(x.shape) for x in out.grad_fn.saved_tensors if x.itemsize > 1] == [(layer.out_features, 1)]


def test_a_killed_streamed_run_resumes_bit_for_bit_from_anywhere(runs, files, prompts, monkeypatch):
    options = f"{prompts} --offload group --checkpoint-every 2 --sample-every 2"
    assert children.exit_codes(children.finetune, [runs.arguments(f"{files} {options}", "unbroken")]) == [0]
    monkeypatch.chdir(files.fp8.parent)
    relative = runs.arguments(f"--transformer fp8.safetensors --lora four.safetensors:0.5 {options}")
    assert children.exit_codes(children.finetune_until_killed_while_saving, [relative, "step-000004"]) == [-9]
    monkeypatch.chdir(runs.folder)
    for change, message in (
        (f"--lora {files.lora}", "--lora has changed"),
        ("--guidance 2", "sampling recipe was"),
    ):
        assert message in runs.refusal(f"--resume {prompts} {change}")
    assert children.exit_codes(children.finetune, [["--resume", "-o", "out"]]) == [0]
    assert_same_run(runs.folder / "unbroken", runs.folder / "out")


def test_a_released_checkpoint_of_a_lora_resumes(runs):
    """Its LoRA has peft's default name."""
    unbroken = runs.train("--mode grouped --steps 2", "unbroken")
    checkpoint = runs.train("--mode grouped --steps 1") / "checkpoints/step-000001"
    shard = checkpoint / "shard-00000.safetensors"
    write(shard, {name.replace(".vsa.", ".default."): x.clone() for name, x in load_file(shard).items()})
    edit_json(checkpoint / "state.json", sha256=[])
    assert_same_run(unbroken, runs.train("--resume --mode grouped --steps 2"))


def test_each_expert_has_its_own_files_and_levels(runs, files, prompts, sampled, monkeypatch):
    runs.model, low = (
        write_model(runs.folder / "model", boundary_ratio=0.875),
        write_files(runs.folder / "low", 6),
    )
    sigmas = {}
    note = lambda models, batch: sigmas.setdefault(id(models), set()).update(batch.sigma.tolist())  # noqa: E731
    monkeypatch.setitem(losses.LOSSES, "distill", lambda *x: note(*x) or losses.distill(*x))
    options = f"--transformer high={files.fp8} --transformer low={low.fp8}"
    options += f" --lora high={files.lora} --lora low={low.lora}:0.5"
    output = runs.train(f"{options} {prompts} --batch-size 3 --steps 2 --sample-every 2 --offload group")
    assert [sorted(each) for each in sigmas.values()] == [[0.9375, 1], pytest.approx([0.625, 5 / 6])]
    assert torch.equal(latents(None, 9, adapter=output), sampled[-1])
    assert "never reach" in runs.refusal(f"{prompts} --sampling-steps 1", "other")


@pytest.mark.parametrize("environment", [{}, children.FSDP2], ids=["DDP", "FSDP2"])
def test_two_processes_equal_one(runs, files, environment):
    options = f"{files} --loss distill --steps 2 --ramp-fraction 0"
    one = runs.train(f"{options} --gradient-accumulation-steps 2", "one")
    children.on_ranks(2, runs.arguments(options), environment)
    assert_same_run(one, runs.folder / "out", children.SUMMATION_ORDER)


def test_a_lokr_may_share_a_layer_with_both_loras(runs, files, sampled):
    factors = {"lokr_w1": torch.randn(4, 4), "lokr_w2": torch.randn(8, 8) / 5}
    lokr = write(runs.folder / "lokr.safetensors", factors, "diffusion_model.blocks.1.self_attn.q.")
    output = runs.train(f"--lora {lokr} {files} --steps 1 --sample-every 1")
    torch.testing.assert_close(latents(adapter=output), sampled[-1])


def test_a_gguf_file_trains_as_the_weights_that_it_means(runs):
    meant = write_gguf(runs.folder / "q8.gguf", tiny_wan_transformer(seed=5))
    wide = runs.train(f"--transformer {write(runs.folder / 'wide.safetensors', meant)} --steps 2", "wide")
    packed = runs.train(f"--transformer {runs.folder / 'q8.gguf'} --steps 2")
    assert metrics(packed) == pytest.approx(metrics(wide), rel=1e-3)
    assert all(weight.any() for name, weight in weights(packed).items() if "lora" in name)


def test_what_cannot_be_trained_on_is_refused_before_anything_is_cached(runs, files):
    runs.cache, model = runs.folder / "cache", tiny_wan_transformer()
    apply_vsa(model, mode="vsa")
    gates = {f"{name}.set_param": x for name, x in model.state_dict().items() if "to_gate_compress" in name}
    diverged = {name: x * torch.nan for name, x in load_file(files.lora).items()}
    for options, message in {
        f"--transformer {files.lora}": "seems to be a LoRA",
        f"--lora {write(runs.folder / 'nan.safetensors', diverged)}": "NaN or infinity",
        f"--lora {write(runs.folder / 'gates.safetensors', gates)}": "sets the gates",
        f"{files} --train full": "takes no --transformer or --lora",
        "--offload group --no-gradient-checkpointing": "does not go with",
    }.items():
        assert message in runs.refusal(options)
    assert not runs.cache.exists()


def test_a_run_from_an_adapter_keeps_its_files_and_recipe(runs, files, prompts):
    first = runs.train(f"{files} {prompts} --steps 1", "first")
    second = runs.train(
        f"--adapter {first} --prompt-file {runs.folder}/list.txt --steps 1 --validate-every 0"
    )
    assert "distill loss" in runs.said and "the noise levels of 4 steps" in runs.said
    for name, key in ("vsa_adapter.json", "trained_on"), ("vsa_defaults.json", "flow_shift"):
        assert json.loads((second / name).read_text())[key] == json.loads((first / name).read_text())[key]

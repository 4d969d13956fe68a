"""LoRAs, single-file transformers, shifts and revisions, and making a video again from its metadata."""

import json
from dataclasses import replace

import av
import gguf
import numpy as np
import pytest
import torch
from diffusers import GGUFQuantizationConfig, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from tests import tiny
from tests.models import cases
from tests.pipelines.helpers import TINY, decode, save
from vsa_backend import apply_vsa, save_vsa
from vsa_pipelines import load_pipeline
from vsa_pipelines.generation import running

CALL = {"height": 80, "width": 96, "num_frames": 17, "max_sequence_length": 16}


def write_lora(path, model, rename=lambda name: f"transformer.{name}", **config):
    cases.add_trained_lora(model, **{"lora_alpha": config.get("r", 4)} | config)
    save_file({rename(name): weight for name, weight in get_peft_model_state_dict(model).items()}, path)
    return path


def as_the_authors_name_it(name):
    for ours, theirs in ("attn1", "self_attn"), ("attn2", "cross_attn"), ("to_out.0", "o"), ("to_", ""):
        name = name.replace(ours, theirs)
    return f"diffusion_model.{name}".replace("lora_A", "lora_down").replace("lora_B", "lora_up")


def write_gguf(path, model):
    writer = gguf.GGUFWriter(path, "wan")
    for name, weight in model.state_dict().items():
        if weight.ndim == 2 and weight.shape[1] % 32 == 0 and name.startswith("blocks"):
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quants.quantize(weight.numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, weight.numpy())
    for step in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        step()
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    targets = ["to_q", "to_k", "to_v", "to_out.0"]
    write_lora(
        folder / "4step.safetensors",
        tiny.tiny_wan_transformer(),
        as_the_authors_name_it,
        target_modules=targets,
    )
    write_lora(folder / "style.safetensors", tiny.tiny_wan_transformer(), r=2)
    write_gguf(folder / "wan-Q8_0.gguf", tiny.tiny_wan_transformer(seed=7))
    save_file(tiny.tiny_wan_transformer(seed=7).state_dict(), folder / "wan.safetensors")
    return folder


@pytest.fixture
def latents(monkeypatch):
    """Of each video that the commands make."""
    made, run = [], running.run

    def recording(job, pipe, prompt, output_type):
        if output_type != "latent":
            made.append(run(job, pipe, prompt, "latent").frames)
        return run(job, pipe, prompt, output_type)

    monkeypatch.setattr(running, "run", recording)
    return made


def stock_latents(pipe, **options):
    generator = torch.Generator().manual_seed(0)
    return pipe("a cat", generator=generator, output_type="latent", **CALL | options).frames


def test_the_four_step_recipe_equals_the_same_in_stock_diffusers(vsa, wan, files, latents):
    quantised = GGUFQuantizationConfig(compute_dtype=torch.float32)
    transformer = WanTransformer3DModel.from_single_file(
        str(files / "wan-Q8_0.gguf"), config=str(wan), subfolder="transformer", quantization_config=quantised
    )
    pipe = WanPipeline.from_pretrained(wan, transformer=transformer)
    pipe.scheduler = UniPCMultistepScheduler.from_config(pipe.scheduler.config, flow_shift=5.0)
    without_lora = stock_latents(pipe, num_inference_steps=4, guidance_scale=1)
    pipe.load_lora_weights(files / "4step.safetensors", adapter_name="fast")
    pipe.set_adapters("fast", 0.8)
    want = stock_latents(pipe, num_inference_steps=4, guidance_scale=1)
    assert not torch.allclose(want, without_lora, atol=1e-3)

    recipe = [
        "--model",
        wan,
        "--lora",
        f"{files}/4step.safetensors:0.8",
        "--transformer",
        files / "wan-Q8_0.gguf",
    ]
    recipe += ["--flow-shift", 5, "--steps", 4, "--guidance", 1]
    assert "Dense steps" not in vsa("generate", "a cat", *recipe, "--sparsity", 0).err
    assert "Dense steps: 1 of only 4" in vsa("compare", "a cat", *recipe, "--sparsity", 0.6, "-o", "out").err
    generated, _, dense, sparse = latents
    torch.testing.assert_close(generated, want, atol=1e-5, rtol=1e-5)
    assert torch.equal(dense, want)
    assert not torch.equal(sparse, want)


@pytest.mark.filterwarnings("ignore:preset fast leaves out")
def test_fast_called_with_few_steps_gives_the_commands_latents(vsa, latents, tmp_path):
    model = save(
        tiny.tiny_wan_pipeline(num_layers=3), tmp_path / "model", replace(TINY, steps=50, guidance=1)
    )
    said = vsa("generate", "a cat", "--model", model, "--preset", "fast", "--steps", 6).out
    assert "6 of 6 passes run in 1 dense and 5 sparse steps" in said
    pipe = load_pipeline(model, preset="fast", device="cpu")
    assert torch.equal(stock_latents(pipe, num_inference_steps=6), latents[0])


def test_the_dense_run_keeps_the_users_lora_and_not_the_adapters(vsa, wan, files, latents, tmp_path):
    trained = tiny.tiny_wan_transformer()
    apply_vsa(trained, mode="vsa")
    cases.add_trained_lora(trained)
    save_vsa(trained, tmp_path / "adapter")
    options = ["--model", wan, "--adapter", "adapter", "--lora", files / "style.safetensors", "--sparsity", 0]
    vsa("compare", "a cat", *options, "-o", "out")
    pipe = WanPipeline.from_pretrained(wan)
    pipe.load_lora_weights(files / "style.safetensors")
    before, dense, after = latents
    torch.testing.assert_close(dense, stock_latents(pipe, num_inference_steps=2, guidance_scale=2))
    assert torch.equal(before, after)
    assert not torch.allclose(after, dense, atol=1e-3)


def scales(transformer):
    layer = transformer.blocks[0].attn1.to_q
    return {name: layer.scaling[name] for name in layer.active_adapters}


def test_each_expert_gets_its_own_files(files, tmp_path):
    model = save(tiny.tiny_wan_pipeline(boundary_ratio=0.9), tmp_path)
    loras = [
        f"high={files}/4step.safetensors:1.5",
        f"low={files}/4step.safetensors",
        f"{files}/style.safetensors:-.5",
    ]
    pipe = load_pipeline(model, lora=loras, transformer=f"low={files}/wan.safetensors", device="cpu")
    assert scales(pipe.transformer) == {"lora_1": 1.5, "lora_3": -0.5}
    assert scales(pipe.transformer_2) == {"lora_2": 1, "lora_3": -0.5}
    for expert, seed in (pipe.transformer, 0), (pipe.transformer_2, 7):
        assert torch.equal(expert.proj_out.weight, tiny.tiny_wan_transformer(seed=seed).proj_out.weight)
    with pytest.raises(ValueError, match="high=FILE and low=FILE"):
        load_pipeline(model, transformer=files / "wan.safetensors")


@pytest.mark.parametrize("family", ["hunyuan15", "ltx2", "h3"])
def test_a_lora_on_other_families(tmp_path, family):
    getattr(tiny, f"tiny_{family}_pipeline")().save_pretrained(str(tmp_path / "model"))
    file = write_lora(tmp_path / "a.safetensors", getattr(tiny, f"tiny_{family}_transformer")())
    pipe = load_pipeline(tmp_path / "model", lora=f"{file}:0.5", device="cpu")
    assert {x.scaling["lora_1"] for x in pipe.transformer.modules() if hasattr(x, "lora_A")} == {0.5}


def test_a_hub_model_at_a_revision_with_a_hub_lora(wan, files, monkeypatch):
    """The tokenizer comes before the weights, and a replaced transformer is not downloaded."""
    asked = []

    def snapshot_download(name, allow_patterns, revision):
        asked.append((revision, allow_patterns[0]))
        return wan

    def download(name, revision, use_safetensors, **skipped):
        asked.append((revision, skipped))
        return wan

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name: ["README.md", "style.safetensors"])
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: files / file)
    monkeypatch.setattr(WanPipeline, "download", download)
    loras = ["someone/style:2", "someone/many/4step.safetensors"]
    pipe = load_pipeline(
        "someone/wan", revision="v2", lora=loras, transformer=files / "wan.safetensors", device="cpu"
    )
    assert asked == [("v2", "model_index.json"), ("v2", "tokenizer/*"), ("v2", {"transformer": None})]
    assert scales(pipe.transformer) == {"lora_1": 2, "lora_2": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lora", "missing.safetensors"], "there is no file missing.safetensors"),
        (["--lora", "loras/missing.safetensors:0.5"], "there is no file loras/missing.safetensors"),
        (["--lora", "pickled.bin"], "Other formats can run code"),
        (["--transformer", "pickled.bin"], "Other formats can run code"),
        (["--lora", "{files}"], "Name one, such as"),
        (["--lora", "high={files}/style.safetensors"], "has one transformer"),
        (["--lora", "{files}/wan.safetensors"], "as a LoRA of this model"),
        (["--lora", "wide.safetensors"], "as a LoRA of this model"),
        (["--lora", "other.safetensors"], "other.safetensors"),
        (["--transformer", "{files}/style.safetensors"], "style.safetensors"),
        (["--transformer", "cut.gguf"], "cannot load cut.gguf"),
        (["--revision", "main"], "is a folder"),
        (["--flow-shift", "0"], "--flow-shift must be a number"),
        (["--flow-shift", "5", "--sampler", "fastwan"], "Leave out --flow-shift"),
        (["--strength", "0.5"], "--strength goes with --video"),
    ],
)
def test_what_does_not_fit_is_named(vsa, wan, files, tmp_path, options, message):
    (tmp_path / "pickled.bin").touch()
    (tmp_path / "cut.gguf").write_bytes((files / "wan-Q8_0.gguf").read_bytes()[:5000])
    write_lora(tmp_path / "wide.safetensors", tiny.tiny_wan_transformer(num_attention_heads=3))
    write_lora(tmp_path / "other.safetensors", tiny.tiny_ltx_transformer())
    options = [option.format(files=files) for option in options]
    assert (
        message in vsa("generate", "a cat", "--model", wan, *options, status=1).err.rpartition("error: ")[2]
    )


def test_a_shift_reaches_each_kind_of_scheduler(tmp_path):
    hunyuan = save(tiny.tiny_hunyuan_pipeline(), tmp_path / "hunyuan")
    assert load_pipeline(hunyuan, flow_shift=17, device="cpu").scheduler.shift == 17
    with pytest.raises(ValueError, match=r"CogVideoXDDIMScheduler\) has no shift"):
        load_pipeline(save(tiny.tiny_cogvideox_pipeline(), tmp_path / "cogvideox"), flow_shift=3)


def test_a_saved_fastwan_scheduler_refuses_a_shift(wan, tmp_path):
    load_pipeline(wan, sampler="fastwan", device="cpu").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"FastWanScheduler\) has no shift"):
        load_pipeline(tmp_path, sampler="model", flow_shift=3)


def test_a_video_can_be_made_again_from_its_metadata(vsa, wan, files, tmp_path):
    prompt = 'ein Café, "a cat" = #1; 猫'
    options = [
        "--lora",
        f"{files}/style.safetensors:0.5",
        "--seed",
        5,
        "--flow-shift",
        2,
        "--sparsity",
        "0.5,0.7",
    ]
    vsa("generate", prompt, "--model", wan, *options, "--negative-prompt", "dog", "-o", "first.mp4")
    with av.open(str(tmp_path / "first.mp4")) as container:
        assert container.metadata["description"] == prompt
        record = json.loads(container.metadata["comment"])
    assert record["options"]["height"] == TINY.height
    (tmp_path / wan.name).symlink_to(wan)  # the record has their names, and no folders
    (tmp_path / "style.safetensors").symlink_to(files / "style.safetensors")

    options = record["options"] | {"sparsity": ",".join(map(str, record["options"]["sparsity"]))}
    flags = [
        f"--{name.replace('_', '-')}={item}"
        for name, value in options.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    vsa("generate", record["prompt"], *flags, "-o", "again.mp4")
    assert np.array_equal(decode(tmp_path / "first.mp4"), decode(tmp_path / "again.mp4"))

"""Tiny pipelines whose tokenizers and configs are laid out as the releases' files are."""

import io
import json
import shutil
import string

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import tiny
from tests.pipelines.helpers import edit_json, planned, real_size_configs, save, without_weights
from vsa_pipelines import demo, load_pipeline
from vsa_pipelines.model.resolve import find_model
from vsa_pipelines.presets import Preset, write_defaults
from vsa_pipelines.request import Request, Video

PROMPT = "a cat sat on a mat"
SMALL = Video(height=32, width=32, num_frames=1, steps=1)


def replace_tokenizer(model, class_name, files, **config):
    folder = model / "tokenizer"
    shutil.rmtree(folder)
    folder.mkdir()
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": class_name.removesuffix("Fast")} | config)
    )
    for name, content in files.items():
        (folder / name).write_bytes(content)
    edit_json(model / "model_index.json", tokenizer=["transformers", class_name])


def test_hunyuans_prompts_keep_their_spaces(vsa, tmp_path):
    written = Tokenizer(models.BPE())
    written.pre_tokenizer, written.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    written.train_from_iterator([PROMPT], trainers.BpeTrainer(vocab_size=24, special_tokens=["<pad>"]))
    model = save(tiny.tiny_hunyuan_pipeline(), tmp_path / "model", SMALL)
    replace_tokenizer(
        model, "LlamaTokenizerFast", {"tokenizer.json": written.to_str().encode()}, pad_token="<pad>"
    )
    tokenizer = load_pipeline(model, device="cpu").tokenizer
    assert tokenizer(PROMPT).input_ids == written.encode(PROMPT).ids
    assert tokenizer.decode(tokenizer(PROMPT).input_ids) == PROMPT
    vsa("generate", PROMPT, "--model", model)


def test_wans_unknown_token_is_the_files(wan, tmp_path):
    pieces = ["<pad>", "</s>", "<s>", "<unk>", "▁", *string.ascii_lowercase]
    written = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
    written.pre_tokenizer = pre_tokenizers.Metaspace()
    written.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    model = shutil.copytree(wan, tmp_path / "model")
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "extra_ids": 0}
    replace_tokenizer(model, "T5TokenizerFast", {"tokenizer.json": written.to_str().encode()}, **special)
    assert load_pipeline(model, device="cpu").tokenizer("a猫").input_ids == [4, 5, 3, 1]


def test_cogvideoxs_tokenizer_is_a_sentencepiece_model_alone(vsa, tmp_path):
    file = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT] * 9),
        model_writer=file,
        vocab_size=16,
        hard_vocab_limit=False,
        minloglevel=2,
        **ids,
    )
    model = save(tiny.tiny_cogvideox_pipeline(), tmp_path / "model", SMALL)
    replace_tokenizer(model, "T5Tokenizer", {"spiece.model": file.getvalue()}, extra_ids=0)
    want = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(PROMPT)
    assert load_pipeline(model, device="cpu").tokenizer(PROMPT).input_ids == [*want, 1]
    vsa("generate", PROMPT, "--model", model)


def test_a_damaged_tokenizer_is_reported_before_the_weights_are_missed(vsa, wan, tmp_path):
    model = without_weights(wan, tmp_path / "model")
    (model / "tokenizer" / "tokenizer.json").write_text("{")
    assert "cannot load the tokenizer" in vsa("generate", PROMPT, "--model", model, status=1).err


def settings_of(folder, **wanted):
    draft = find_model(Request.of(model=folder, **wanted), Preset())
    return draft.video, draft.model.scheduler(draft.video)


@pytest.mark.parametrize(
    ("name", "size", "index", "shift"),
    [
        ("Wan2.1-T2V-1.3B-Diffusers", "1.3B", {}, None),
        ("Wan2.1-T2V-14B-Diffusers", "14B", {}, 5),
        ("Wan2.1-I2V-14B-480P-Diffusers", "14B", {"_class_name": "WanImageToVideoPipeline"}, None),
        ("Wan2.1-VACE-1.3B-diffusers", "1.3B", {"_class_name": "WanVACEPipeline"}, 16),
        (
            "Wan2.2-I2V-A14B-Diffusers",
            "14B",
            {"_class_name": "WanImageToVideoPipeline", "boundary_ratio": 0.9},
            5,
        ),
        ("Wan2.2-T2V-A14B-Diffusers", "14B", {"boundary_ratio": 0.875}, 12),
    ],
)
def test_wan_gets_its_authors_shift_and_a_negative_prompt(wan, tmp_path, name, size, index, shift):
    folder = real_size_configs(wan, tmp_path / name, size)
    edit_json(folder / "model_index.json", **index)
    settings, scheduler = settings_of(folder)
    stored = json.loads((folder / "scheduler/scheduler_config.json").read_text())["flow_shift"]
    assert (settings.flow_shift, scheduler.config.flow_shift) == (shift, shift or stored)
    assert "blur" in settings.negative_prompt
    if shift == 12:
        scheduler.set_timesteps(settings.steps)
        assert ((scheduler.timesteps >= 875).sum(), settings.steps) == (26, 40)


def test_the_models_folder_and_the_user_come_before_the_table(wan, tmp_path):
    folder = real_size_configs(wan, tmp_path / "model", "14B")
    assert settings_of(folder, negative_prompt="")[0].negative_prompt == ""
    write_defaults(folder, Request.of(negative_prompt="dog", flow_shift=7))
    settings, scheduler = settings_of(folder)
    assert (settings.negative_prompt, scheduler.config.flow_shift) == ("dog", 7)


@pytest.mark.parametrize(("use_meanflow", "passes"), [(False, 100), (True, 12)])
def test_step_distilled_hunyuan_takes_12_unguided_steps(tmp_path, use_meanflow, passes):
    folder = save(tiny.tiny_hunyuan15_pipeline(use_meanflow=use_meanflow), tmp_path, Video())
    assert planned("--model", folder).passes == passes


def test_an_adapter_whose_model_has_moved_asks_for_it(vsa, tmp_path):
    edit_json(
        shutil.copytree(demo.ADAPTER, tmp_path / "run") / "vsa_adapter.json",
        base_model=str(tmp_path / "gone"),
    )
    said = vsa("generate", "a cat", "--adapter", "run", status=1).err
    assert f"there is no folder {tmp_path / 'gone'}" in said and "give it with --model" in said
    assert planned("--adapter", "run", "--model", "demo").adapter.name == "run"

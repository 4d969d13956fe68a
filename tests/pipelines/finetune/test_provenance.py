"""What is shared names its model without a local folder, and what earlier releases recorded still finds it."""

import json
import shutil

import pytest

from tests import FIXTURES
from tests.pipelines.finetune.runs import write_model
from tests.pipelines.helpers import edit_json
from vsa_pipelines.cli import main
from vsa_pipelines.console import UserError
from vsa_pipelines.model.weights.adapters import base_model_of

PRIVATE = "my-client"


@pytest.fixture
def private(runs):
    """The model was saved after being loaded from another local folder, as diffusers then records."""
    runs.model = shutil.copytree(runs.model, runs.folder / PRIVATE / "tiny-wan")
    edit_json(runs.model / "model_index.json", _name_or_path=f"C:\\{PRIVATE}\\wan")
    edit_json(runs.model / "vae/config.json", _name_or_path=f"/home/{PRIVATE}/wan/vae")
    edit_json(runs.model / "text_encoder/config.json", _name_or_path="google/umt5-xxl")
    return runs


def leaking(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if PRIVATE.encode() in path.read_bytes()]


@pytest.mark.parametrize("train", ["lora", "full"])
def test_only_the_runs_record_says_where_the_model_lies(private, train):
    output = private.train(f"--train {train} --steps 1 --mode grouped")
    checkpoint, exports = output / "checkpoints/step-000001", private.folder / "exports"
    for form in ["diffusers", "lora", "comfyui"] if train == "lora" else ["diffusers"]:
        assert (
            main(["export", "--adapter", str(checkpoint), "--format", form, "-o", str(exports / form)]) == 0
        )
    assert leaking(output) == ["vsa_run.json"] and not leaking(exports)
    assert "google/umt5-xxl" in (exports / "diffusers/text_encoder/config.json").read_text()
    fingerprint = json.loads((checkpoint / "state.json").read_text())["base_model_fingerprint"]
    assert all(
        fingerprint in (folder / "README.md").read_text() for folder in (output, exports / "diffusers")
    )


def test_an_adapter_finds_its_model_in_its_run_and_names_it_elsewhere(private):
    first = private.train("--steps 1", "first")
    assert main(["finetune", *private.arguments(f"--adapter {first} --steps 1")[2:]]) == 0  # with no --model
    output = private.folder / "out"
    assert base_model_of(output) == base_model_of(output / "checkpoints/step-000001") == str(private.model)

    shared = shutil.copytree(output, private.folder / "sent", ignore=shutil.ignore_patterns("vsa_run.json"))
    with pytest.raises(UserError, match=r"called tiny-wan \(fingerprint \w{32}\). Give that model with"):
        base_model_of(shared)
    write_model(private.model, seed=1)
    with pytest.raises(UserError, match="tiny-wan has changed"):
        base_model_of(output)


def test_a_result_finds_its_model_while_a_run_on_another_is_replacing_it(private):
    output = private.train("--steps 1")
    other = write_model(private.folder / "other", seed=1)
    assert "not finite" in private.refusal(f"--overwrite --model {other} --learning-rate 1e30")
    assert base_model_of(output) == str(private.model)


def test_an_adapter_that_names_a_local_folder_opens(tmp_path):
    adapter = shutil.copytree(FIXTURES / "adapter_v1", tmp_path / "adapter")
    edit_json(adapter / "vsa_adapter.json", base_model="/models/wan")
    assert base_model_of(adapter) == "/models/wan"

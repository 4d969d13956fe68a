"""What `vsa compare` and `vsa tune` may replace, and what their files tell a stranger."""

import json

import pytest
from PIL import Image

from tests import tiny
from tests.pipelines.generation.test_recipes import write_lora
from tests.pipelines.helpers import edit_json, without_weights
from vsa_backend import apply_vsa, save_vsa
from vsa_pipelines.commands.compare import FILES

SMALL = "--num-frames=1", "--steps=1", "--guidance=1"


@pytest.mark.parametrize(
    ("command", "output", "name"),
    [("tune", "cat.json", "cat.png"), *(("compare", ".", name) for name in FILES)],
)
def test_a_file_that_the_command_did_not_write_is_not_replaced(
    vsa, weightless, tmp_path, command, output, name
):
    Image.new("RGB", (8, 8)).save(tmp_path / name, "PNG")
    said = vsa(command, "a cat", "--model", weightless, "-o", output, status=1).err
    assert f"{name} is in the way" in said


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("tune", "cat --image cat.png -o cat.json"),
        ("tune", "cat --preset preset.json -o preset.json"),
        ("tune", "--prompt-file report.json -o report.json"),
        ("tune", "cat -o model/vsa_defaults.json"),
        ("tune", "cat -o model/vae/config.json"),
        ("compare", "--prompt-file report.json -o ."),
        ("compare", "cat --image tiles.png -o ."),
    ],
)
def test_no_output_is_an_input(vsa, wan, tmp_path, command, options):
    edit_json(without_weights(wan, tmp_path / "model") / "model_index.json", expand_timesteps=True)
    for name in "cat.png", "tiles.png":
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    (tmp_path / "preset.json").write_text("{}")
    (tmp_path / "report.json").write_text('["a cat"]')
    assert "would replace the input" in vsa(command, "--model=model", *options.split(), status=1).err


@pytest.mark.parametrize(("command", "output"), [("compare", "out"), ("tune", "out/preset.json")])
def test_the_results_hold_no_local_folder_and_may_be_made_again(vsa, wan, tmp_path, command, output):
    private = tmp_path / "private-folder"
    private.mkdir()
    (private / "model").symlink_to(wan)
    (private / "mine.json").write_text("{}")
    write_lora(private / "style.safetensors", tiny.tiny_wan_transformer())
    apply_vsa(transformer := tiny.tiny_wan_transformer(), mode="vsa")
    save_vsa(transformer, private / "adapter")
    options = ["a cat", *SMALL, "-o", output, "--model", private / "model", "--adapter", private / "adapter"]
    options += ["--lora", f"{private}/style.safetensors:0.5", "--preset", private / "mine.json"]
    vsa(command, *options)
    assert not [path.name for path in (tmp_path / "out").iterdir() if b"private-folder" in path.read_bytes()]
    if command == "compare":
        report = json.loads((tmp_path / "out/report.json").read_text())
        named = [report[key] for key in ("model", "adapter", "loras", "preset")]
        assert named == ["model", "adapter", ["style.safetensors:0.5"], "mine.json"]
    assert "Will replace" in vsa(command, *options).err

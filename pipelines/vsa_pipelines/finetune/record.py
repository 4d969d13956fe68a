"""What an output folder records of its run: the command's options, and the checkpoints. Imports nothing heavy."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.files import write_json
from vsa_pipelines.model.weights.provenance import MODEL_FOLDERS, RUN_FILE
from vsa_pipelines.text import read_json_object

CHECKPOINTS = "checkpoints"
FORMAT_VERSION = 1

# The first release kept no record, but these are in its checkpoints.
_IN_A_RECIPE = (
    "train", "loss", "sparsity", "num_frames", "text_length", "lora_rank", "lora_alpha", "seed", "learning_rate",
    "lr_scheduler", "lr_warmup_steps", "weight_decay", "max_grad_norm", "prompt_dropout",
)  # fmt: skip


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is complete."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def read_record(output: Path) -> dict[str, Any]:
    """Empty if there is none."""
    path = output / RUN_FILE
    if not path.is_file():
        return {}
    content = read_json_object(path)
    if content.get("format_version") != FORMAT_VERSION or not isinstance(content.get("arguments"), dict):
        raise UserError(
            f"{path} is damaged or from a later release. Move it away, and repeat the run's options."
        )
    return content


def write_record(output: Path, arguments: Mapping[str, Any], model_folders: Mapping[str, str]) -> None:
    """An earlier run's model stays in it, since its result stays until the new one is ready."""
    content = {"format_version": FORMAT_VERSION, "processes": _processes(), "arguments": dict(arguments)}
    content[MODEL_FOLDERS] = {**read_record(output).get(MODEL_FOLDERS, {}), **model_folders}
    write_json(output / RUN_FILE, content)


def recorded_arguments(output: Path) -> dict[str, Any]:
    """Empty if there was no run. With another number of processes, how a batch is split is left out."""
    if not (content := read_record(output)):
        return _from_checkpoint(output)
    split = () if content.get("processes") == _processes() else ("batch_size", "gradient_accumulation_steps")
    return {name: value for name, value in content["arguments"].items() if name not in split}


def _from_checkpoint(output: Path) -> dict[str, Any]:
    if not (checkpoints := list_checkpoints(output / CHECKPOINTS)):
        return {}
    recipe = read_json_object(checkpoints[-1] / "state.json").get("recipe", {})
    return {name: recipe[name] for name in _IN_A_RECIPE if recipe.get(name) not in (None, "mass")}


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))

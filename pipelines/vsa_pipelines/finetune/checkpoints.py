"""Saving a run as `step-N/`, and continuing from it. model/checkpoint.py has the format."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from safetensors.torch import save_file

from vsa_backend.models._internal import ADAPTER_NAME
from vsa_pipelines.files import PARTIAL_PREFIX, checksum, write_json
from vsa_pipelines.finetune.offloading import MOMENTS
from vsa_pipelines.finetune.parallel import is_sharded, local_part, placed_like
from vsa_pipelines.finetune.record import list_checkpoints
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.model.saving import writing_weights
from vsa_pipelines.model.weights.checkpoint import (
    FORMAT_VERSION,
    STATE_FILE,
    Shards,
    reading_shards,
    reading_state,
    shard_file,
)


@dataclass(frozen=True)
class State:
    step: int  # the last one taken
    ramp_steps: int
    recipe: dict[str, Any]  # the settings that made it
    psnr_before: Sequence[float] = ()  # of each held-out video, at the start of the run


def save_checkpoint(
    folder: Path,
    trainer: Trainer,
    state: State,
    base_name: dict[str, str],
    keep: int,
    add_files: Callable[[Path], None],
) -> None:
    """Every process must call this. `add_files` makes it usable as an adapter."""
    accelerator = trainer.accelerator
    shards = accelerator.num_processes if is_sharded(accelerator) else 1
    name = f"step-{state.step:06d}"
    partial = folder / f"{PARTIAL_PREFIX}{name}"
    with writing_weights(partial, folder / name, "Earlier checkpoints are intact."):
        file = shard_file(partial, accelerator.process_index)
        own = [_write_shard(file, trainer)] if accelerator.process_index < shards else []
        checksums = gather_object(own)
        add_files(partial)
        accelerator.wait_for_everyone()  # until the files are written
    accelerator.wait_for_everyone()  # until their modes are set
    if accelerator.is_main_process:
        scaler = accelerator.scaler.state_dict() if accelerator.scaler else None
        header = {
            "format_version": FORMAT_VERSION,
            "shards": shards,
            "sha256": checksums,
            "loss_scaler": scaler,
        }
        write_json(partial / STATE_FILE, header | asdict(state) | base_name)
        _flush(partial / STATE_FILE)
        partial.rename(folder / name)
        for old in list_checkpoints(folder)[:-keep]:
            remove_checkpoint(old)


def remove_checkpoint(checkpoint: Path) -> None:
    """Renamed first, so that a crash cannot leave half a checkpoint under a good name."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f"{PARTIAL_PREFIX}{checkpoint.name}")))


def read_state(checkpoint: Path) -> State:
    with reading_state(checkpoint) as content:
        before = list(map(float, content.get("psnr_before", ())))
        return State(int(content["step"]), int(content["ramp_steps"]), dict(content["recipe"]), before)


def load_checkpoint(checkpoint: Path, trainer: Trainer) -> None:
    states = {}
    with reading_shards(checkpoint) as shards:
        for index, (name, weight) in enumerate(trainer.weights.items()):
            if f"{name}/weight" not in shards.keys:  # up to release 0.3, a new LoRA had peft's default name
                name = name.replace(f".{ADAPTER_NAME}.", ".default.")
            local_part(weight).copy_(local_part(_placed(shards, f"{name}/weight", weight)))
            if f"{name}/step" in shards.keys:
                states[index] = {moment: _placed(shards, f"{name}/{moment}", weight) for moment in MOMENTS}
                states[index]["step"] = shards.scalar(f"{name}/step")
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": states})
    trainer.keep_moments_on(torch.device("cpu"))
    with reading_state(checkpoint) as content:
        if trainer.accelerator.scaler and content.get("loss_scaler"):
            trainer.accelerator.scaler.load_state_dict(content["loss_scaler"])


def _write_shard(file: Path, trainer: Trainer) -> str:
    """Returns its checksum."""
    tensors = {
        f"{name}/{kind}": local_part(tensor).cpu().contiguous()
        for name, weight in trainer.weights.items()
        for kind, tensor in {"weight": weight, **trainer.optimizer.state.get(weight, {})}.items()
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, file)
    _flush(file)
    return checksum(file)


def _flush(file: Path) -> None:
    """Older checkpoints are about to be deleted, so this one must survive a power cut."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _placed(shards: Shards, key: str, like: torch.Tensor) -> torch.Tensor:
    """The tensor `key`, placed and sharded as `like` is."""
    whole = shards.joined(key)
    if whole.shape != like.shape:
        raise ValueError(f"{key} has the shape {list(whole.shape)}, and the model needs {list(like.shape)}")
    return placed_like(whole, like)

"""Checkpoints: `step-N/` with `state.json` and the trained weights and optimizer state as safetensors.

Under FSDP each process writes its own rows of every tensor. Any number of processes can read them back.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from vsa_backend.models._internal import MANIFEST
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset, digest, fingerprint
from vsa_pipelines.files import PARTIAL_PREFIX, read_json_object, write_json
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import is_sharded, local_part
from vsa_pipelines.finetune.trainer import Trainer

FORMAT_VERSION = 1

_STATE_FILE = "state.json"
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class State:
    step: int  # the last one taken
    ramp_steps: int
    recipe: dict[str, Any]  # the settings that made it


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. A checkpoint gets its name only once it is complete."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))


def save_checkpoint(folder: Path, trainer: Trainer, state: State, keep: int) -> None:
    """Every process must call this."""
    accelerator = trainer.accelerator
    shards = accelerator.num_processes if is_sharded(accelerator) else 1
    name = f"step-{state.step:06d}"
    partial = folder / f"{PARTIAL_PREFIX}{name}"
    if accelerator.process_index < shards:
        _write_shard(_shard_file(partial, accelerator.process_index), trainer)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        scaler = accelerator.scaler.state_dict() if accelerator.scaler else None
        header = {"format_version": FORMAT_VERSION, "shards": shards, "loss_scaler": scaler}
        write_json(partial / _STATE_FILE, header | asdict(state))
        _flush(partial / _STATE_FILE)
        partial.rename(folder / name)
        for old in list_checkpoints(folder)[:-keep]:
            remove_checkpoint(old)


def remove_checkpoint(checkpoint: Path) -> None:
    """Renamed first, so that a crash cannot leave half a checkpoint under a good name."""
    shutil.rmtree(checkpoint.rename(checkpoint.with_name(f"{PARTIAL_PREFIX}{checkpoint.name}")))


def read_state(checkpoint: Path) -> State:
    with _reading(checkpoint) as content:
        return State(int(content["step"]), int(content["ramp_steps"]), dict(content["recipe"]))


def load_checkpoint(checkpoint: Path, trainer: Trainer) -> None:
    with _reading(checkpoint) as content, ExitStack() as stack:
        files = [_shard_file(checkpoint, rank) for rank in range(content["shards"])]
        shards = [stack.enter_context(safe_open(file, "pt")) for file in files]
        states = {}
        for index, (name, weight) in enumerate(trainer.weights.items()):
            local_part(weight).copy_(local_part(_join(shards, f"{name}/weight", weight)))
            if f"{name}/step" in shards[0].keys():  # noqa: SIM118
                states[index] = {moment: _join(shards, f"{name}/{moment}", weight) for moment in _MOMENTS}
                states[index]["step"] = shards[0].get_tensor(f"{name}/step").clone()
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": states})
    if trainer.accelerator.scaler and content.get("loss_scaler"):
        trainer.accelerator.scaler.load_state_dict(content["loss_scaler"])


def _shard_file(checkpoint: Path, rank: int) -> Path:
    return checkpoint / f"shard-{rank:05d}.safetensors"


def _write_shard(file: Path, trainer: Trainer) -> None:
    tensors = {
        f"{name}/{kind}": local_part(tensor).cpu().contiguous()
        for name, weight in trainer.weights.items()
        for kind, tensor in {"weight": weight, **trainer.optimizer.state.get(weight, {})}.items()
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        save_file(tensors, file)
    except SafetensorError as error:
        raise UserError(f"cannot write {file} ({error}). Earlier checkpoints are intact.") from error
    _flush(file)


def _flush(file: Path) -> None:
    """Older checkpoints are about to be deleted, so this one must survive a power cut."""
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


def _join(shards: list[Any], key: str, like: torch.Tensor) -> torch.Tensor:
    """The tensor `key`, placed and sharded as `like` is."""
    whole = torch.cat([shard.get_tensor(key) for shard in shards])
    if whole.shape != like.shape:
        raise ValueError(f"{key} has the shape {list(whole.shape)}, and the model needs {list(like.shape)}")
    if isinstance(like, DTensor):
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()
    return whole.to(like.device)


@contextmanager
def _reading(checkpoint: Path) -> Iterator[dict[str, Any]]:
    """Yields the content of `state.json`, and turns what a damaged checkpoint raises into one message."""
    content = read_json_object(checkpoint / _STATE_FILE)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{checkpoint} has format version {version!r}, and this release reads {FORMAT_VERSION}. "
            "Resume with the release that wrote it."
        )
    try:
        yield content
    except (KeyError, TypeError, ValueError, FileNotFoundError, SafetensorError) as error:
        raise UserError(
            f"{checkpoint} is damaged ({error}). Move it away to resume from the checkpoint before it."
        ) from error


_FIXED_SETTINGS = ("sparsity", "height", "width", "num_frames", "fps", "text_length")
_FIXED_OPTIONS = ("train", "loss", "lora_rank", "seed")
_FREE_OPTIONS = ("lr_scheduler", "lr_warmup_steps", "weight_decay", "max_grad_norm", "prompt_dropout")
_FREE = ("learning_rate", *_FREE_OPTIONS)  # a run that diverged needs a way on
_NAMES = {"global_batch": "the batch size x accumulation steps x processes"}


def run_recipe(options: Options, base: BaseModel, processes: int) -> dict[str, Any]:
    return {
        "model": digest(fingerprint(base.folder / "transformer", dated=False)),
        "adapter": options.adapter and digest(read_json_object(options.adapter / MANIFEST)),
        **{name: getattr(base.settings, name) for name in _FIXED_SETTINGS},
        **{name: getattr(options, name) for name in (*_FIXED_OPTIONS, *_FREE_OPTIONS)},
        "lora_alpha": options.lora_alpha or options.lora_rank,
        "learning_rate": options.peak_learning_rate,
        "global_batch": options.batch_size * options.gradient_accumulation_steps * processes,
    }


def data_recipe(dataset: Dataset) -> dict[str, Any]:
    return {"data": digest([(example.shape, example.captions) for example in dataset.examples])}


def check_recipe(checkpoint: Path, recorded: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Raise if this is another run. Returns a note for each setting that may change, and did."""
    changed = [name for name, value in now.items() if recorded.get(name) != value]
    changes = {name: _describe(name, recorded.get(name), now[name]) for name in changed}
    if fixed := [change for name, change in changes.items() if name not in _FREE]:
        raise UserError(
            f"cannot resume from {checkpoint}: {'; '.join(fixed)}. Repeat the first run's options, "
            "or start again in another --output."
        )
    return list(changes.values())


def _describe(name: str, before: Any, now: Any) -> str:
    option = _NAMES.get(name, "--" + name.replace("_", "-"))
    return (
        f"{option} has changed"
        if name in ("model", "adapter", "data")
        else f"{option} was {before} and is now {now}"
    )

"""What makes a run the same run, which a checkpoint records so that `--resume` can refuse another."""

from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset, digest, fingerprint
from vsa_pipelines.files import checksum
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.model.adapters import read_manifest_or_state

_FIXED_SETTINGS = ("sparsity", "height", "width", "num_frames", "fps", "text_length")
_FIXED_OPTIONS = ("train", "loss", "mode", "expert", "lora_rank", "seed")
_FREE_OPTIONS = (
    "lr_scheduler",
    "lr_warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "prompt_dropout",
    "flow_shift",
)
_FREE = ("learning_rate", *_FREE_OPTIONS)  # a run that diverged needs a way on
# Each is a digest, and the option that it stands for. The first release has only the first three.
_CONTENTS = {
    "model": "--model",
    "adapter": "--adapter",
    "data": "--data",
    "weights": "--model",
    "clips": "--data",
}
_IN_THE_FIRST_RELEASE = {"mode": "vsa", "expert": "both", "validation_clips": 0}


def run_recipe(options: Options, base: BaseModel, processes: int) -> dict[str, Any]:
    folders = [base.folder / part for part in base.parts_named("transformer", "vae")]
    return {
        "model": digest(fingerprint(folders[0], dated=False)),
        "weights": digest(
            [checksum(file) for folder in folders for file in sorted(folder.glob("*.safetensors"))]
        ),
        "adapter": base.adapter and digest(read_manifest_or_state(base.adapter)),
        **{name: getattr(base.settings, name) for name in _FIXED_SETTINGS},
        **{name: getattr(options, name) for name in (*_FIXED_OPTIONS, *_FREE_OPTIONS)},
        "lora_alpha": options.lora_alpha or options.lora_rank,
        "learning_rate": options.peak_learning_rate,
        "global_batch": options.batch_size * options.gradient_accumulation_steps * processes,
    }


def data_recipe(dataset: Dataset, held_out: int) -> dict[str, Any]:
    """Of the data set before any clip is held out."""
    return {
        "data": digest([(example.shape, example.captions) for example in dataset.examples]),
        "clips": digest([example.video and checksum(example.video) for example in dataset.examples]),
        "validation_clips": held_out,
    }


def check_recipe(checkpoint: Path, recorded: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Raise if this is another run. Returns a note for each setting that may change, and did."""
    recorded = _IN_THE_FIRST_RELEASE | {name: now.get(name) for name in ("weights", "clips")} | recorded
    changed = [name for name, value in now.items() if recorded.get(name) != value]
    changes = {name: _describe(name, recorded.get(name), now[name]) for name in changed}
    if fixed := dict.fromkeys(change for name, change in changes.items() if name not in _FREE):
        raise UserError(
            f"cannot resume from {checkpoint}: {'; '.join(fixed)}. Repeat the first run's options, or start a "
            "new run in another --output, with this checkpoint as --adapter."
        )
    return list(changes.values())


def _describe(name: str, before: Any, now: Any) -> str:
    if name in _CONTENTS:
        return f"{_CONTENTS[name]} has changed"
    is_batch = name == "global_batch"
    option = "the batch size x accumulation steps x processes" if is_batch else "--" + name.replace("_", "-")
    return f"{option} was {before} and is now {now}"

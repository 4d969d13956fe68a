"""What makes a run the same run, which a checkpoint records so that `--resume` can refuse another."""

from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.data.clips import on_one_line
from vsa_pipelines.data.dataset import Dataset, digest
from vsa_pipelines.finetune import earlier
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.model.weights.adapters import read_manifest_or_state
from vsa_pipelines.model.weights.provenance import model_fingerprint
from vsa_pipelines.model.weights.user_files import without_names
from vsa_pipelines.request import as_options

_FIXED_IN_VIDEO = ("height", "width", "num_frames", "fps", "text_length")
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
# Each is a digest, and the option that it stands for.
_CONTENTS = {name: f"--{name}" for name in ("model", "adapter", "transformer", "lora", "data")}
_CONTENTS["clips"] = "--data"
_NO_OPTIONS = {
    "global_batch": "the batch size x accumulation steps x processes",
    "sampling": "the sampling recipe",
}
_IN_THE_FIRST_RELEASE = {"mode": "vsa", "expert": "both", "validation_clips": 0}


def run_recipe(options: Options, base: BaseModel, processes: int) -> dict[str, Any]:
    files = without_names(base.files.described)
    return {
        "model": model_fingerprint(base.folder, without=base.files.transformers),
        "adapter": base.adapter and digest(read_manifest_or_state(base.adapter)),
        **{option: digest(files[option]) if option in files else None for option in ("transformer", "lora")},
        "sampling": as_options(base.stated_sampling) or None,
        "sparsity": base.sparsity,
        **{name: getattr(base.video, name) for name in _FIXED_IN_VIDEO},
        **{name: getattr(options, name) for name in (*_FIXED_OPTIONS, *_FREE_OPTIONS)},
        "lora_alpha": options.lora_alpha or options.lora_rank,
        "learning_rate": options.peak_learning_rate,
        "global_batch": options.batch_size * options.gradient_accumulation_steps * processes,
    }


def data_recipe(dataset: Dataset, held_out: int) -> dict[str, Any]:
    """Of the data set before any clip is held out. Earlier releases put each caption on one line."""
    return {
        "data": digest(
            [(example.shape, [*map(on_one_line, example.captions)]) for example in dataset.examples]
        ),
        "clips": digest([example.fingerprint for example in dataset.examples]),
        "validation_clips": held_out,
    }


def check_run(checkpoint: Path, recorded: dict[str, Any], now: dict[str, Any], base: BaseModel) -> list[str]:
    """Raise if this is another run. Returns a note for each setting that may change, and did."""
    recorded = recorded | {"flow_shift": trained_shift(recorded, base)}
    if earlier.is_same_model(recorded, base):
        recorded["model"] = now["model"]
    return _compare(checkpoint, recorded, now)


def check_data(checkpoint: Path, recorded: dict[str, Any], now: dict[str, Any], dataset: Dataset) -> None:
    """Raise if the run had other clips or captions."""
    if recorded.get("clips") != now["clips"] and earlier.has_same_clips(recorded, dataset):
        recorded = recorded | {"clips": now["clips"]}
    _compare(checkpoint, recorded, now)


def trained_shift(recorded: dict[str, Any], base: BaseModel) -> float | str:
    """Earlier releases record one only if it was given, and otherwise trained at the scheduler's."""
    return recorded.get("flow_shift") or base.schedulers_shift


def _compare(checkpoint: Path, recorded: dict[str, Any], now: dict[str, Any]) -> list[str]:
    recorded = _IN_THE_FIRST_RELEASE | recorded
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
    option = _NO_OPTIONS.get(name, "--" + name.replace("_", "-"))
    return f"{option} was {before} and is now {now}"

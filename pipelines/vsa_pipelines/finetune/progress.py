"""What a run reports: its start and result, the progress bar, `metrics.jsonl` and accelerate's trackers."""

import json
import math
import shlex
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.dataset import Dataset
from vsa_pipelines.files import atomic_path
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.checkpoints import State
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype, is_sharded
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.machine import installation_advice
from vsa_pipelines.model.placement import FULL_SIZE


def tell(accelerator: Accelerator, message: str | None) -> None:
    if message and accelerator.is_main_process:
        say(message)


def announce_machine(accelerator: Accelerator, base: BaseModel, options: Options) -> None:
    tell(accelerator, installation_advice(accelerator.device))
    parameters = base.source.transformer.num_parameters()
    if accelerator.device.type == "cpu" and parameters > FULL_SIZE:
        settings = base.settings
        tokens = math.prod(base.geometry.grid(settings.height, settings.width, settings.num_frames))
        tell(
            accelerator,
            f"warning: a {parameters / 1e9:.1f}B model takes {4e-12 * parameters * tokens:.0f} TFLOP for "
            "each clip in each step: minutes on a CPU. Use an NVIDIA GPU and a CUDA build of torch.",
        )
    if base.settings.sampler == "fastwan" and options.loss == "flow":
        tell(accelerator, "warning: --loss flow wears away this model's few-step distillation.")


def announce_start(
    trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, start: State
) -> None:
    accelerator, settings = trainer.accelerator, base.settings
    buckets = ", ".join(
        f"{count} at {height}x{width}" for (height, width), count in base.sizes(dataset).items()
    )
    processes, method = accelerator.num_processes, "FSDP2" if is_sharded(accelerator) else "DDP"
    sharing = f", {method} over {processes} processes" if processes > 1 else ""
    weights = sum(weight.numel() for weight in trainer.weights.values())
    lines = [
        f"Data: {len(dataset.examples)} clips of {settings.num_frames} frames at {settings.fps:g} fps "
        f"({buckets}), text length {settings.text_length}",
        f"Training: {options.train} ({weights:,} weights), {options.loss} loss, learning rate "
        f"{options.peak_learning_rate:g}, batch {start.recipe['global_batch']}, "
        f"sparsity {settings.sparsity:g} from step {start.ramp_steps + 1}",
        f"Device: {accelerator.device}, {str(activation_dtype(accelerator)).removeprefix('torch.')}{sharing}",
    ]
    if options.resume:
        lines.append(
            f"Resuming after step {start.step}" if start.step else "No checkpoint yet: starting afresh"
        )
    tell(accelerator, "\n".join(lines))


def announce_result(accelerator: Accelerator, options: Options) -> None:
    output = str(options.output)
    model = [output] if options.train == "full" else [options.model, "--adapter", output]
    tell(accelerator, f'Saved {output}. To use it: vsa generate "PROMPT" --model {shlex.join(model)}')


class Diverged(UserError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}, so training stopped, and nothing was saved from then on. Lower --learning-rate, "
            "or use bf16 if this was fp16. --resume continues from the last checkpoint."
        )


class Progress:
    """Losses stay on the device until `flush`, so that the host can run ahead of the GPU."""

    def __init__(self, accelerator: Accelerator, metrics: Path, done: int, total: int) -> None:
        self._accelerator = accelerator
        self._metrics = metrics
        self._pending: list[tuple[torch.Tensor, dict[str, Any]]] = []
        self.bar = tqdm(initial=done, total=total, unit="step", disable=not accelerator.is_main_process)
        if accelerator.is_main_process:
            _truncate(metrics, done)

    def record(self, step: int, loss: torch.Tensor, **values: float) -> None:
        self._pending.append((loss, {"step": step, **values}))
        self.bar.update()

    def flush(self) -> None:
        """Report the recorded steps, and raise at a loss that is not finite. Every process must call this."""
        losses = self._accelerator.reduce(torch.stack([loss for loss, _ in self._pending]), "mean").tolist()
        rows = [row | {"loss": loss} for (_, row), loss in zip(self._pending, losses, strict=True)]
        self._pending.clear()
        for row in rows:
            if not math.isfinite(row["loss"]):
                raise Diverged(f"the loss was not finite ({row['loss']}) at step {row['step']}")
            self._report(row)
        self.bar.set_postfix(
            loss=f"{sum(losses) / len(losses):.4g}", sparsity=f"{rows[-1]['sparsity']:g}", refresh=False
        )

    def _report(self, row: dict[str, Any]) -> None:
        if self._accelerator.is_main_process:
            self._accelerator.log(row, step=row["step"])
            with self._metrics.open("a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)


def _truncate(metrics: Path, steps: int) -> None:
    """Keep a line for each of the first `steps` steps: the later ones are about to be taken again."""
    lines = metrics.read_bytes().splitlines(keepends=True) if metrics.exists() else []
    with atomic_path(metrics) as partial:
        partial.write_bytes(b"".join(lines[:steps]))

"""What a run reports: its start and result, the progress bar, the metrics and accelerate's trackers."""

import math
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from tqdm import tqdm

from vsa_backend._internal import slow_reason
from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.dataset import Dataset
from vsa_pipelines.finetune import metrics
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.checkpoints import State
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.parallel import activation_dtype, is_sharded
from vsa_pipelines.finetune.trainer import StepResult, Trainer
from vsa_pipelines.machine import FULL_SIZE, installation_advice


def tell(accelerator: Accelerator, message: str | None) -> None:
    if message and accelerator.is_main_process:
        say(message)


def why_no_kernels(accelerator: Accelerator, base: BaseModel, options: Options) -> str | None:
    """None where the kernels run, and on a CPU."""
    head_dim = base.model.transformer.config.attention_head_dim
    return slow_reason("auto", str(options.mode), accelerator.device, activation_dtype(accelerator), head_dim)


def announce_machine(accelerator: Accelerator, base: BaseModel, options: Options) -> None:
    if accelerator.device.type == "cpu":
        tell(accelerator, installation_advice(accelerator.device))
    if reason := why_no_kernels(accelerator, base, options):
        fix = " Use --mixed-precision bf16." if activation_dtype(accelerator) == torch.float32 else ""
        tell(
            accelerator,
            "warning: training needs sparse attention, so it runs on the torch backend, which on a GPU is tens of "
            f"times slower than dense attention. The Triton kernels cannot run: {reason}.{fix}",
        )
    parameters = base.model.transformer.num_parameters()
    if accelerator.device.type == "cpu" and parameters > FULL_SIZE:
        video = base.video
        tokens = math.prod(base.model.geometry.grid(video.height, video.width, video.num_frames))
        tell(
            accelerator,
            f"warning: a {parameters / 1e9:.1f}B model takes {4e-12 * parameters * tokens:.0f} TFLOP for "
            "each clip in each step: minutes on a CPU. Use an NVIDIA GPU and a CUDA build of torch.",
        )
    if base.is_few_step and options.loss == "flow":
        tell(accelerator, "warning: --loss flow wears away this model's few-step distillation.")


def announce_start(
    trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, start: State
) -> None:
    accelerator, video = trainer.accelerator, base.video
    buckets = ", ".join(
        f"{count} at {height}x{width}" for (height, width), count in base.sizes(dataset).items()
    )
    processes, method = accelerator.num_processes, "FSDP2" if is_sharded(accelerator) else "DDP"
    sharing = f", {method} over {processes} processes" if processes > 1 else ""
    dtype = str(activation_dtype(accelerator)).removeprefix("torch.")
    streaming = ", with the frozen blocks streamed from the host" if trainer.is_streamed else ""
    weights = sum(weight.numel() for weight in trainer.weights.values())
    text = f", text length {video.text_length}" if video.text_length else ""
    shift = options.flow_shift
    noise = f"the noise levels of {video.steps} steps" if isinstance(shift, str) else f"shift {shift:g}"
    lines = [
        f"Data: {len(dataset.examples)} clips of {video.num_frames} frames at {video.fps:g} fps "
        f"({buckets}){text}, and {len(dataset.validation) or 'none'} for validation",
        f"Training: {options.train} ({weights:,} weights), {options.loss} loss, learning rate "
        f"{options.peak_learning_rate:g}, batch {start.recipe['global_batch']}, {noise}, "
        f"{trainer.mode} mode at sparsity {base.sparsity:g} from step {start.ramp_steps + 1}",
        f"Device: {accelerator.device}, {dtype}{sharing}{streaming}",
        *(f"Frozen {option}: {file}" for option, files in base.files.by_option.items() for file in files),
    ]
    if options.resume:
        lines.append(
            f"Resuming after step {start.step}" if start.step else "No checkpoint yet: starting afresh"
        )
    tell(accelerator, "\n".join(lines))


def announce_result(accelerator: Accelerator, base: BaseModel, options: Options) -> None:
    output = str(options.output)
    model = [output] if options.train == "full" else [base.model.name, "--adapter", output]
    model += ["--image", "IMAGE"] if base.family.starts_from_image else []
    tell(accelerator, f'Saved {output}. To use it: vsa generate "PROMPT" --model {shlex.join(model)}')


class Diverged(UserError):
    def __init__(self, finding: str) -> None:
        super().__init__(
            f"{finding}, so training stopped, and nothing was saved from then on. Lower --learning-rate, "
            "or use bf16 if this was fp16. --resume continues from the last checkpoint."
        )


class Progress:
    """Results stay on the device until `flush`, so that the host can run ahead of the GPU."""

    def __init__(self, accelerator: Accelerator, output: Path, done: int, total: int) -> None:
        self._accelerator = accelerator
        self._output, self._total = output, total
        self._pending: list[tuple[StepResult, dict[str, Any]]] = []
        self._shown: dict[str, str] = {}
        self.bar = tqdm(initial=done, total=total, unit="step", disable=not accelerator.is_main_process)
        if accelerator.is_main_process:
            metrics.keep_first(output, done)
        self.restart_clock()

    def restart_clock(self) -> None:
        """After work that is no part of a step."""
        self._started = time.perf_counter()

    def record(self, step: int, result: StepResult, **values: float) -> None:
        self._pending.append((result, {"step": step, **values}))
        self.bar.update()

    def flush(self, validate: Callable[[], dict[str, float]] = dict) -> None:
        """Report the recorded steps, and raise at a loss that is not finite. Every process must call this.

        They share their time equally. What `validate` returns goes with the last.
        """
        pending, self._pending = self._pending, []
        results = self._accelerator.reduce(
            torch.stack([torch.stack(result) for result, _ in pending]), "mean"
        ).tolist()
        seconds = round((time.perf_counter() - self._started) / len(pending), 4)
        for (_, row), (loss, norm) in zip(pending, results, strict=True):
            if not math.isfinite(loss):
                raise Diverged(f"the loss was not finite ({loss}) at step {row['step']}")
            row |= {"loss": loss, "grad_norm": norm, "step_seconds": seconds}
            self._report(row | validate() if row is pending[-1][1] else row)
        self._shown |= {
            "loss": f"{sum(loss for loss, _ in results) / len(results):.4g}",
            "sparsity": f"{row['sparsity']:g}",
        }
        self.bar.set_postfix(self._shown, refresh=False)
        self.restart_clock()

    def _report(self, row: dict[str, Any]) -> None:
        # In fp16 the gradient norm overflows now and then, and JSON has no infinity.
        row = {name: value for name, value in row.items() if math.isfinite(value)}
        if "validation_loss" in row:
            self._shown["validation"] = f"{row['validation_loss']:.4g}"
        if self._accelerator.is_main_process:
            self._accelerator.log(row, step=row["step"])
            metrics.append_row(self._output, row)

    def add_to_last_row(self, **values: float) -> None:
        if self._accelerator.is_main_process:
            self._accelerator.log(values, step=self._total)
            metrics.add_to_last_row(self._output, values)

    def plot(self) -> None:
        if self._accelerator.is_main_process:
            metrics.plot(self._output)

"""A fine-tuning run, from clips to a saved result."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator

from vsa_backend import apply_vsa
from vsa_backend.models import settings_of
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.data.clips import Clip
from vsa_pipelines.data.dataset import Dataset
from vsa_pipelines.finetune import checkpoints
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.batches import step_batches
from vsa_pipelines.finetune.caching import Caching
from vsa_pipelines.finetune.checkpoints import State
from vsa_pipelines.finetune.options import Options, Ramp, learning_rate, ramp_steps
from vsa_pipelines.finetune.output import Output, check_room, save_result, save_samples
from vsa_pipelines.finetune.parallel import FSDP2_CONFIG, activation_dtype, start_accelerator
from vsa_pipelines.finetune.progress import (
    Diverged,
    Progress,
    announce_machine,
    announce_result,
    announce_start,
    tell,
)
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable
from vsa_pipelines.machine import release_memory


def finetune(clips: list[Clip], options: Options) -> None:
    try:
        _run(clips, options)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the GPU ran out of memory. Lower --batch-size, --num-frames or the size, keep gradient "
            f"checkpointing on, or shard the model over several GPUs with {FSDP2_CONFIG}."
        ) from error


def _run(clips: list[Clip], options: Options) -> None:
    """Checks what it can, then fills the cache, and only then loads the transformer."""
    base = BaseModel(options.model, options.settings, options.buckets, options.adapter)
    output = Output(options)
    checkpoint = output.check(base.source.folder)
    accelerator = start_accelerator(options)
    announce_machine(accelerator, base, options)
    with output.claim() if accelerator.is_main_process else nullcontext():
        start = _starting_state(accelerator, base, options, checkpoint)
        dataset = Caching(base, options, accelerator).dataset(clips)
        if checkpoint:
            checkpoints.check_recipe(checkpoint, start.recipe, checkpoints.data_recipe(dataset))
        start = replace(start, recipe=start.recipe | checkpoints.data_recipe(dataset))

        trainer = _load_trainer(accelerator, base, options)
        check_room(trainer, base, options, start.step)
        if checkpoint:
            checkpoints.load_checkpoint(checkpoint, trainer)
        elif accelerator.is_main_process:
            output.forget_earlier_run()
        announce_start(trainer, base, dataset, options, start)

        accelerator.init_trackers("vsa-finetune", start.recipe)
        _train(trainer, base, dataset, options, start)
        save_result(trainer, base, dataset, options)
        announce_result(accelerator, options)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _starting_state(
    accelerator: Accelerator, base: BaseModel, options: Options, checkpoint: Path | None
) -> State:
    recipe = checkpoints.run_recipe(options, base, accelerator.num_processes)
    if checkpoint is None:
        return State(0, ramp_steps(options), recipe)
    state = checkpoints.read_state(checkpoint)
    if state.step > options.steps:
        raise UserError(f"{checkpoint} is past --steps {options.steps}. Raise --steps, or move it away.")
    for change in checkpoints.check_recipe(checkpoint, state.recipe, recipe):
        tell(accelerator, f"Resuming with a change: {change}.")
    return replace(state, recipe=state.recipe | recipe)


def _load_trainer(accelerator: Accelerator, base: BaseModel, options: Options) -> Trainer:
    dtype, full = activation_dtype(accelerator), options.train == "full"
    transformer = base.load("transformer", torch.float32 if full else dtype)
    with as_user_error():
        make_trainable(transformer, options, TRAINABLE[options.train])
    needs_teacher = full and options.loss == "distill"
    frozen_copy = base.load("transformer", dtype).requires_grad_(False) if needs_teacher else None
    return Trainer(accelerator, transformer, options, frozen_copy)


def _train(trainer: Trainer, base: BaseModel, dataset: Dataset, options: Options, start: State) -> None:
    output, transformer = Output(options), trainer.models.transformer
    ramp = Ramp(base.settings.sparsity, start.ramp_steps)
    apply_vsa(transformer, sparsity=ramp.sparsity(max(start.step, 1)))
    batches = step_batches(dataset, options, base.shift, trainer.accelerator, start.step + 1)
    progress = Progress(trainer.accelerator, output.metrics, start.step, options.steps)
    with progress.bar:
        for step in range(start.step + 1, options.steps + 1):
            sparsity, rate = ramp.sparsity(step), learning_rate(options, step)
            if sparsity != settings_of(transformer).sparsity:
                apply_vsa(transformer, sparsity=sparsity)
            progress.record(step, trainer.step(next(batches), rate), sparsity=sparsity, learning_rate=rate)

            last, sampling = step == options.steps, _due(step, options.sample_every)
            saving = last or _due(step, options.checkpoint_every)
            if saving or sampling or step == start.step + 1 or _due(step, options.log_every):
                progress.flush()
            if (saving or sampling) and not trainer.weights_are_finite():
                raise Diverged(f"the weights were not finite after step {step}")
            if saving and options.checkpoint_every:
                state = replace(start, step=step)
                checkpoints.save_checkpoint(output.checkpoints, trainer, state, options.keep_checkpoints)
            if sampling:
                save_samples(trainer, base, dataset, options, step)
                release_memory()


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0

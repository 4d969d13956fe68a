"""A fine-tuning run, from clips to a saved result."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from accelerate import Accelerator

from vsa_backend import apply_vsa
from vsa_backend.models._internal import Components
from vsa_pipelines.console import UserError, as_user_error
from vsa_pipelines.data.clips import Clip
from vsa_pipelines.data.dataset import Dataset
from vsa_pipelines.finetune import checkpoints
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.batches import Batches
from vsa_pipelines.finetune.caching import Caching
from vsa_pipelines.finetune.checkpoints import State
from vsa_pipelines.finetune.choices import check_trainable, offload_for, settled
from vsa_pipelines.finetune.loop import Loop
from vsa_pipelines.finetune.offloading import stream_if_needed
from vsa_pipelines.finetune.options import Options, ramp_steps
from vsa_pipelines.finetune.output import Output, check_room, save_result
from vsa_pipelines.finetune.parallel import FSDP2_CONFIG, activation_dtype, is_sharded, start_accelerator
from vsa_pipelines.finetune.progress import (
    announce_machine,
    announce_result,
    announce_start,
    tell,
    why_no_kernels,
)
from vsa_pipelines.finetune.recipe import check_data, check_run, data_recipe, run_recipe
from vsa_pipelines.finetune.stopping import StopRequest
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable
from vsa_pipelines.model.weights.adapters import load_adapter

# One in so many is held out, up to a number. A prompt takes less to come by than a clip.
_CLIPS_HELD_OUT, _PROMPTS_HELD_OUT = (20, 4), (4, 8)


def finetune(clips: list[Clip], validation: list[Clip], options: Options) -> None:
    try:
        _run(clips, validation, options)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the GPU ran out of memory. Lower --batch-size, --num-frames or the size, keep gradient checkpointing on, "
            f"give --offload group or --mode grouped, or shard the model over several GPUs with {FSDP2_CONFIG}."
        ) from error


def _run(clips: list[Clip], validation: list[Clip], options: Options) -> None:
    """Checks what it can, then fills the cache, and only then loads the transformers."""
    base = BaseModel(options.request, options.buckets)
    if base.family.starts_from_image and not all(clip.video for clip in clips + validation):
        raise UserError(
            f"{base.model.name} starts from a clip's first frame, so prompts alone cannot train it."
        )
    output = Output(options)
    checkpoint = output.check(base, [clip.video for clip in clips + validation if clip.video])
    accelerator = start_accelerator(options)
    options = replace(options, offload=offload_for(options, accelerator))
    options = settled(options, base, checkpoint, has_clips=clips[0].video is not None)
    ranges = base.noise_ranges(options.flow_shift or 1, options.expert)
    check_trainable(options, base, list(ranges))
    announce_machine(accelerator, base, options)
    # Some faults of a file show only in loading, and caching may take hours.
    if base.files.by_option and not checkpoint:
        _load_transformers(accelerator, base, options, list(ranges))
    with output.claim() if accelerator.is_main_process else nullcontext():
        # For --resume after a kill while caching. An earlier run keeps its record until it is replaced.
        if accelerator.is_main_process and not output.holds_a_run():
            output.record(base)
        start = _starting_state(accelerator, base, options, checkpoint, list(ranges))
        dataset = Caching(base, options, accelerator).dataset(clips, validation)
        by_prompt = base.has_recipe and clips[0].video is None
        held_out = _held_out(dataset, options, start, by_prompt)
        data = data_recipe(dataset, held_out)
        if checkpoint:
            check_data(checkpoint, start.recipe, data, dataset)
        start = replace(start, recipe=start.recipe | data)
        dataset = dataset.holding_out(held_out, options.seed, by_prompt)

        trainer = _load_trainer(accelerator, base, options, list(ranges))
        check_room(trainer, base, options, start.step)
        if checkpoint:
            checkpoints.load_checkpoint(checkpoint, trainer)
        elif accelerator.is_main_process:
            output.forget_earlier_run()
        if accelerator.is_main_process:
            output.record(base)
        announce_start(trainer, base, dataset, options, start)

        accelerator.init_trackers("vsa-finetune", start.recipe)
        batches = Batches(dataset, base.family, base.video.text_length, ranges, accelerator.device)
        stop = StopRequest(accelerator)
        with stop.listening():
            loop = Loop(trainer, base, batches, options, start)
            loop.run(stop)
            save_result(trainer, base, dataset, options)
            announce_result(accelerator, base, options)
            loop.report_gain(stop)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _held_out(dataset: Dataset, options: Options, start: State, by_prompt: bool) -> int:
    count = len(dataset.units(by_prompt))
    if options.validation_clips is None and start.step:
        return min(start.recipe.get("validation_clips", 0), count - 1)
    if options.validation_clips is None:
        is_needed = options.validate_every and not dataset.validation
        one_in, most = _PROMPTS_HELD_OUT if by_prompt else _CLIPS_HELD_OUT
        return min(count // one_in, most) if is_needed else 0
    if options.validation_clips >= count:
        raise UserError(
            f"--validation-clips {options.validation_clips} leaves none of the {count} clips to train on."
        )
    return options.validation_clips


def _starting_state(
    accelerator: Accelerator, base: BaseModel, options: Options, checkpoint: Path | None, parts: list[str]
) -> State:
    recipe = run_recipe(options, base, accelerator.num_processes)
    if checkpoint is None:
        climbs = base.trained_sparsity(parts) < base.sparsity
        return State(0, ramp_steps(options) if climbs else 0, recipe)
    state = checkpoints.read_state(checkpoint)
    if state.step > options.steps:
        raise UserError(f"{checkpoint} is past --steps {options.steps}. Raise --steps, or move it away.")
    for change in check_run(checkpoint, state.recipe, recipe, base):
        tell(accelerator, f"Resuming with a change: {change}.")
    return replace(state, recipe=state.recipe | recipe)


def _load_transformers(
    accelerator: Accelerator, base: BaseModel, options: Options, parts: list[str]
) -> Components:
    """On the CPU. `parts` are trained. Any other transformer is needed for the samples and the adapter."""
    dtype, full = activation_dtype(accelerator), options.train == "full"
    dtypes = {
        part: torch.float32 if full and part in parts else dtype for part in base.model.transformer_parts
    }
    transformers = base.load_transformers(dtypes, widen=full or is_sharded(accelerator))
    if base.adapter is not None:
        load_adapter(transformers, base.adapter)
    with as_user_error():
        for part, transformer in transformers.items():
            if part in parts:
                make_trainable(transformer, base.family, options, TRAINABLE[options.train])
                apply_vsa(transformer, dense_fraction=base.dense_fraction)
            else:
                apply_vsa(transformer)
                transformer.requires_grad_(False)
    if why_no_kernels(accelerator, base, options):  # left to itself, a model without gates would run dense
        apply_vsa(transformers, backend="torch")
    return transformers


def _load_trainer(accelerator: Accelerator, base: BaseModel, options: Options, parts: list[str]) -> Trainer:
    transformers = _load_transformers(accelerator, base, options, parts)
    stream_if_needed(
        transformers, options.offload, accelerator.device, base.hidden_elements(options.batch_size)
    )
    copies = Components()
    if options.train == "full" and options.loss == "distill":
        copies = base.load_transformers(dict.fromkeys(parts, activation_dtype(accelerator)), widen=True)
    frozen_copies = {part: copy.requires_grad_(False) for part, copy in copies.items()}
    return Trainer(accelerator, base.family, transformers, options, frozen_copies)

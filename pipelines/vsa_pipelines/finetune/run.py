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
from vsa_pipelines.finetune.loop import Loop
from vsa_pipelines.finetune.options import Options, ramp_steps
from vsa_pipelines.finetune.output import Output, check_room, save_result
from vsa_pipelines.finetune.parallel import FSDP2_CONFIG, activation_dtype, start_accelerator
from vsa_pipelines.finetune.progress import (
    announce_machine,
    announce_result,
    announce_start,
    tell,
    why_no_kernels,
)
from vsa_pipelines.finetune.recipe import check_data, check_run, data_recipe, run_recipe, trained_shift
from vsa_pipelines.finetune.stopping import StopRequest
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable
from vsa_pipelines.model.weights.adapters import load_adapter

_CLIPS_FOR_EACH_HELD_OUT, _MOST_HELD_OUT = 20, 4


def finetune(clips: list[Clip], validation: list[Clip], options: Options) -> None:
    try:
        _run(clips, validation, options)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "the GPU ran out of memory. Lower --batch-size, --num-frames or the size, keep gradient "
            f"checkpointing on, give --sample-every 0, or shard the model over several GPUs with {FSDP2_CONFIG}."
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
    loss, shift = _default_loss_and_shift(base, checkpoint)
    loss, shift = loss if options.loss == "auto" else options.loss, options.flow_shift or shift
    ranges = base.noise_ranges(shift, options.expert)
    _check_against_adapter(options, base, list(ranges))
    options = replace(options, mode=options.mode or _default_mode(options, base), loss=loss, flow_shift=shift)
    accelerator = start_accelerator(options)
    announce_machine(accelerator, base, options)
    with output.claim() if accelerator.is_main_process else nullcontext():
        # For --resume after a kill while caching. An earlier run keeps its record until it is replaced.
        if accelerator.is_main_process and not output.holds_a_run():
            output.record(base)
        start = _starting_state(accelerator, base, options, checkpoint, list(ranges))
        dataset = Caching(base, options, accelerator).dataset(clips, validation)
        held_out = _held_out(dataset, options, start)
        data = data_recipe(dataset, held_out)
        if checkpoint:
            check_data(checkpoint, start.recipe, data, dataset)
        start = replace(start, recipe=start.recipe | data)
        dataset = dataset.holding_out(held_out, options.seed)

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
            Loop(trainer, base, batches, options, start).run(stop)
            save_result(trainer, base, dataset, options)
        announce_result(accelerator, base, options)
    accelerator.wait_for_everyone()
    accelerator.end_training()


def _check_against_adapter(options: Options, base: BaseModel, parts: list[str]) -> None:
    """Raise if the options contradict the adapter that training starts from."""
    if base.adapter is None:
        return
    trained = [base.adapter_parts[part] for part in parts]
    if options.train == "full":
        raise UserError(
            "--train full starts from a whole model. Merge the adapter with `vsa export`, and give that as --model."
        )
    if options.mode == "grouped" and any(fitted.uses_gates for fitted in trained):
        raise UserError(
            f"{base.adapter} was trained with gates, which --mode grouped does not use. Leave out --mode."
        )
    lora = next((fitted.lora for fitted in trained if fitted.lora), None)
    if lora is None or options.train != "lora":
        return
    same_rank = options.lora_rank in (Options.lora_rank, lora.rank)  # the default counts as not given
    if not same_rank or options.lora_alpha not in (None, lora.alpha):
        raise UserError(
            f"the LoRA of {base.adapter} has rank {lora.rank} and alpha {lora.alpha:g}. Leave out --lora-rank "
            "and --lora-alpha."
        )


def _default_mode(options: Options, base: BaseModel) -> str:
    modes = {fitted.settings["mode"] for fitted in base.adapter_parts.values()}
    return "grouped" if modes == {"grouped"} and options.train == "lora" else "vsa"


def _default_loss_and_shift(base: BaseModel, checkpoint: Path | None) -> tuple[str, float | str]:
    if checkpoint:
        recipe = checkpoints.read_state(checkpoint).recipe
        return recipe.get("loss", "flow"), trained_shift(recipe, base)
    if base.video.sampler == "fastwan":  # the flow loss would teach it to need many steps again
        return "distill", "fastwan"
    return "flow", base.video.flow_shift or base.schedulers_shift


def _held_out(dataset: Dataset, options: Options, start: State) -> int:
    count = len(dataset.examples)
    if options.validation_clips is None and start.step:
        return min(start.recipe.get("validation_clips", 0), count - 1)
    if options.validation_clips is None:
        is_needed = options.validate_every and not dataset.validation
        return min(count // _CLIPS_FOR_EACH_HELD_OUT, _MOST_HELD_OUT) if is_needed else 0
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


def _load_trainer(accelerator: Accelerator, base: BaseModel, options: Options, parts: list[str]) -> Trainer:
    """`parts` are trained. Any other transformer is needed for the samples and the adapter."""
    dtype, full = activation_dtype(accelerator), options.train == "full"
    transformers = Components(
        (part, base.load(part, torch.float32 if full and part in parts else dtype))
        for part in base.model.transformer_parts
    )
    if base.adapter is not None:
        load_adapter(transformers, base.adapter)
    with as_user_error():
        for part, transformer in transformers.items():
            if part in parts:
                make_trainable(transformer, base.family, options, TRAINABLE[options.train])
            else:
                apply_vsa(transformer)
                transformer.requires_grad_(False)
    if why_no_kernels(accelerator, base, options):  # left to itself, a model without gates would run dense
        apply_vsa(transformers, backend="torch")
    copied = parts if full and options.loss == "distill" else []
    frozen_copies = {part: base.load(part, dtype).requires_grad_(False) for part in copied}
    return Trainer(accelerator, base.family, transformers, options, frozen_copies)

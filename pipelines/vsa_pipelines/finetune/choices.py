"""What the options leave open, and what they cannot ask of this model, its adapter and the user's files."""

from dataclasses import replace
from pathlib import Path

from accelerate import Accelerator

from vsa_pipelines.console import UserError
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.checkpoints import read_state
from vsa_pipelines.finetune.options import LEVELS, Options
from vsa_pipelines.finetune.recipe import trained_shift
from vsa_pipelines.model.weights.loras import parts_given_gates


def settled(options: Options, base: BaseModel, checkpoint: Path | None, has_clips: bool) -> Options:
    """With the loss, the noise and the mode filled in. A resumed run keeps its own."""
    recipe = read_state(checkpoint).recipe if checkpoint else {}
    # The flow loss would teach a few-step model to need many steps again.
    usual_loss = recipe.get("loss", "distill" if base.is_few_step and not checkpoint else "flow")
    loss = usual_loss if options.loss == "auto" else options.loss
    if loss == "flow" and not has_clips:
        raise UserError("the data has prompts but no clips, so it needs --loss distill.")
    shift = options.flow_shift or (trained_shift(recipe, base) if checkpoint else _usual_noise(base, loss))
    mode = options.mode or recipe.get("mode") or _usual_mode(options, base)
    options = replace(options, loss=loss, flow_shift=shift, mode=mode)
    # An unguided sampler never asks for the empty prompt. The default counts as not given.
    is_unguided = base.has_recipe and not base.model.is_guided(base.video)
    if is_unguided and options.prompt_dropout == Options.prompt_dropout:
        return replace(options, prompt_dropout=0.0)
    return options


def _usual_noise(base: BaseModel, loss: str) -> float | str:
    if base.video.sampler == "fastwan" or (base.has_recipe and loss != "flow"):
        return LEVELS
    return base.video.flow_shift or base.schedulers_shift


def _usual_mode(options: Options, base: BaseModel) -> str:
    """New gates start far from the dense model, so a few-step model that has none is nearer in `grouped` mode."""
    modes = {fitted.settings["mode"] for fitted in base.adapter_parts.values()}
    if options.train != "lora" or modes - {"grouped"}:
        return "vsa"
    return "grouped" if modes or (base.has_few_step_recipe and not base.has_gates()) else "vsa"


def offload_for(options: Options, accelerator: Accelerator) -> str:
    obstacles = {
        "--train full, which freezes nothing": options.train == "full",
        "--no-gradient-checkpointing, which holds every block until the backward": not options.gradient_checkpointing,
        "several processes, for which there is FSDP2": accelerator.num_processes > 1,
    }
    obstacle = next((name for name, holds in obstacles.items() if holds), None)
    if obstacle and options.offload == "group":
        raise UserError(f"--offload group does not go with {obstacle}.")
    return "none" if obstacle else options.offload


def check_trainable(options: Options, base: BaseModel, parts: list[str]) -> None:
    """`parts` are the transformers that are trained."""
    _check_against_adapter(options, base, parts)
    _check_files(options, base, parts)


def _check_files(options: Options, base: BaseModel, parts: list[str]) -> None:
    files = base.files
    if options.train == "full" and files.by_option:
        raise UserError(
            "--train full changes the model's own weights, so it takes no --transformer or --lora. Use --train lora."
        )
    trains_gates = options.mode == "vsa" and options.train != "indexer"
    for lora in files.loras if trains_gates else ():
        if set(parts_given_gates(lora, files.skeletons)) & set(parts):
            raise UserError(
                f"--lora {lora.text} sets the gates, which --mode vsa would train. Give --mode grouped."
            )
    for part, contents in base.contents.items():
        if "ComfyUI" in contents.formats and options.train != "full":
            name = files.transformers[part].name if part in files.transformers else base.model.name
            raise UserError(
                f"{name} is in INT8 or NVFP4, whose layers round their inputs and so pass no gradient. Train on "
                "the model's FP8 or bf16 file. The result then runs on this one too."
            )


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

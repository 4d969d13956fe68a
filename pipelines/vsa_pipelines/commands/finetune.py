import argparse
import math
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from vsa_pipelines.commands._options import add_file_options, encoding_name, request_of
from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.data.layouts import find_clips, read_prompt_list
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.finetune.record import recorded_arguments
from vsa_pipelines.request import LIMITS, SAMPLERS

HELP = "Fine-tune Wan or HunyuanVideo 1.5 with sparse attention, on your own clips or from prompts."

_REQUESTED = (
    "model",
    "adapter",
    "height",
    "width",
    "num_frames",
    "fps",
    "text_length",
    "sparsity",
    "negative_prompt",
    "lora",
    "transformer",
    "sampler",
    "guidance",
)
_NOT_RECORDED = ("output", "dry_run", "resume", "overwrite", "command", "run", "parser", "argv")
_FIELDS = [field for field in fields(Options) if field.name not in ("request", "arguments")]


def _number(kind: type, expected: str, low: float, high: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or value == math.inf:
            raise argparse.ArgumentTypeError(f"must be {expected}, got {text!r}")
        return value

    return parse


_COUNT = _number(int, "a whole number above 0", 1)
_WHOLE = _number(int, "a whole number, 0 or more", 0, 2**62)
_POSITIVE = _number(float, "a number above 0", 1e-30)
_AMOUNT = _number(float, "a number, 0 or more", 0)
_SHARE = _number(float, "a share from 0 to 1", 0, 1)
_SHIFT = _number(float, "a number from 0.01 to 1000", 0.01, 1000)
_STEPS = _number(int, "a whole number from 1 to 100,000,000", 1, 10**8)
_SAMPLING_STEPS = _number(int, f"a whole number from 1 to {LIMITS['steps']:,}", 1, LIMITS["steps"])
_RANK = _number(int, "a whole number from 1 to 4,096", 1, 4096)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID_OR_FOLDER", help="a Wan or HunyuanVideo 1.5 pipeline in diffusers' format")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--data", type=_path, metavar="PATH", help="a folder of clips and captions, or a manifest")
    add("--prompt-file", type=_path, metavar="FILE", help="a prompt a line, to distill or train an indexer")
    add = parser.add_argument
    add("-o", "--output", type=_path, metavar="FOLDER", help="for the result, checkpoints and samples")
    add("--dry-run", action="store_true", help="print a JSON line for each usable clip, and load no weights")
    files = parser.add_argument_group("your own files", "They stay frozen, and the result names them.")
    add_file_options(files.add_argument)
    recipe = parser.add_argument_group("sampling recipe", "For samples and distilling. The result keeps it.")
    _add_recipe(recipe.add_argument)
    _add_training(parser.add_argument_group("training").add_argument)
    _add_data(parser.add_argument_group("data", "Size, length and rate default to the model's.").add_argument)
    _add_optimizer(parser.add_argument_group("optimizer").add_argument)
    _add_validation(parser.add_argument_group("validation").add_argument)
    _add_saving(parser.add_argument_group("saving and reporting").add_argument)
    parser.set_defaults(**{field.name: getattr(Options, field.name, None) for field in _FIELDS})
    parser.set_defaults(loss=None, parser=parser)


def _add_recipe(add: Callable[..., object]) -> None:
    add("--sampling-steps", type=_SAMPLING_STEPS, metavar="N", help="such as 4 (default: the model's)")
    add(
        "--sampler",
        choices=SAMPLERS,
        help="the model's own scheduler, Euler for few-step LoRAs, or FastWan's",
    )
    add("--guidance", "--guidance-scale", type=float, metavar="SCALE", help="1 turns guidance off")


def _add_training(add: Callable[..., object]) -> None:
    add("--steps", type=_STEPS, metavar="N", help="optimizer steps (default: %(default)s)")
    add("--train", choices=("lora", "gates", "full", "indexer"), help="default: lora, with the gates")
    add(
        "--mode",
        choices=("vsa", "grouped"),
        help="grouped has no gates, and its LoRA runs anywhere (default: vsa; grouped for a few steps)",
    )
    add("--expert", choices=("both", "high", "low"), help="of Wan 2.2 A14B's two (default: %(default)s)")
    add("--adapter", metavar="ID_OR_FOLDER", help="an earlier result or checkpoint to start from")
    add("--flow-shift", type=_SHIFT, metavar="SHIFT", help="of a recipe, else of the training noise alone")
    add(
        "--loss",
        choices=("flow", "distill"),
        help="match the clips (default), or the dense model (the default for a few steps)",
    )
    add("--sparsity", type=float, metavar="SHARE", help="tiles dropped (default: the model's, else 0.875)")
    add("--ramp-fraction", type=_SHARE, metavar="SHARE", help="steps to reach it in (default: %(default)s)")
    add("--lora-rank", "--rank", type=_RANK, metavar="N", help="default: %(default)s")
    add("--lora-alpha", type=_COUNT, metavar="N", help="default: the rank")
    add("--prompt-dropout", type=_SHARE, metavar="SHARE", help="captions left empty (default: %(default)s)")
    add("--seed", type=_WHOLE, metavar="N", help="default: %(default)s")


def _add_data(add: Callable[..., object]) -> None:
    add("--height", type=int, metavar="PIXELS")
    add("--width", type=int, metavar="PIXELS")
    add("--num-frames", type=int, metavar="N", help="from the start of a clip; shorter clips are skipped")
    add("--fps", type=float, help="resample to this rate, and skip clips that are then too short")
    add("--text-length", type=int, metavar="TOKENS", help="what captions are padded or cut to")
    add("--no-buckets", dest="buckets", action="store_false", help="crop every clip to --height and --width")
    add("--samples-per-prompt", type=_COUNT, metavar="N", help="videos made from each prompt (default: 1)")
    add("--encoding", type=encoding_name, help="of the text files that are not Unicode, such as cp1250")
    add("--cache-dir", type=_path, metavar="FOLDER", help="for latents and text (default: OUTPUT/cache)")


def _add_optimizer(add: Callable[..., object]) -> None:
    add("--learning-rate", type=_POSITIVE, metavar="RATE", help="default: 1e-4; full: 1e-6; indexer: 3e-3")
    add("--lr-scheduler", choices=("constant", "cosine"), help="default: %(default)s")
    add("--lr-warmup-steps", type=_WHOLE, metavar="N", help="default: %(default)s")
    add("--weight-decay", type=_AMOUNT, metavar="RATE", help="default: %(default)s")
    add("--max-grad-norm", type=_AMOUNT, metavar="NORM", help="0 turns clipping off (default: %(default)s)")
    add("--batch-size", type=_COUNT, metavar="N", help="clips at once in each process (default: %(default)s)")
    add("--gradient-accumulation-steps", type=_COUNT, metavar="N", help="default: %(default)s")
    add("--gradient-checkpointing", action=argparse.BooleanOptionalAction, help="saves memory (default: on)")
    add("--mixed-precision", choices=("bf16", "fp16", "no"), help="default: bf16 on a GPU, no on a CPU")
    add(
        "--offload",
        choices=("auto", "none", "group"),
        help="group streams the frozen blocks from the host (default: if they do not fit)",
    )
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")


def _add_validation(add: Callable[..., object]) -> None:
    add("--validation-data", type=_path, metavar="PATH", help="other clips, for a loss at fixed noise")
    add("--validation-clips", type=_WHOLE, metavar="N", help="held out (default: 1 clip in 20, up to 4)")
    add("--validate-every", type=_WHOLE, metavar="N", help="steps; 0 is never (default: %(default)s)")


def _add_saving(add: Callable[..., object]) -> None:
    add("--checkpoint-every", type=_WHOLE, metavar="N", help="steps; 0 is never (default: %(default)s)")
    add("--keep-checkpoints", type=_COUNT, metavar="N", help="default: the newest %(default)s")
    add("--resume", action="store_true", help="continue the output's run, with its options")
    add("--overwrite", action="store_true", help="replace an earlier run in the output")
    add("--sample-every", type=_WHOLE, metavar="N", help="steps; 0 is never (default: %(default)s)")
    add("--sample-prompts", nargs="+", metavar="PROMPT", help="default: the first caption")
    add(
        "--negative-prompt",
        metavar="TEXT",
        help="for samples, those distilled from too (default: the model's)",
    )
    add("--log-every", type=_COUNT, metavar="N", help="steps between loss reports (default: %(default)s)")
    add("--report-to", nargs="+", metavar="TRACKER", help="accelerate's trackers: tensorboard, wandb, ...")


def _choose_loss(args: argparse.Namespace) -> str:
    if args.train == "gates" and args.mode == "grouped":
        raise UserError("--mode grouped has no gates. Use --train lora or full.")
    if args.train != "indexer":
        return args.loss or "auto"
    if args.loss or args.mode:
        raise UserError(
            "--train indexer has its own loss, KL to the true tile mass, and keeps the model's mode. "
            "Leave out --loss and --mode."
        )
    return "mass"


def _with_recorded_options(args: argparse.Namespace) -> argparse.Namespace:
    """They become the defaults, as text, so that they are checked as any option is."""
    recorded = recorded_arguments(args.output)
    if args.data or args.prompt_file:
        recorded |= {"data": None, "prompt_file": None}
    recorded |= {name: [] for name in ("lora", "transformer") if getattr(args, name)}  # or they would add up
    known = vars(args).keys() - set(_NOT_RECORDED)
    args.parser.set_defaults(
        **{
            name: str(value) if type(value) in (int, float) else value
            for name, value in recorded.items()
            if name in known
        }
    )
    return args.parser.parse_args(args.argv[1:])


def _to_record(args: argparse.Namespace) -> dict[str, Any]:
    """With paths that hold from any working directory."""
    arguments = {name: value for name, value in vars(args).items() if name not in _NOT_RECORDED}
    for name in "model", "adapter":
        if (
            arguments[name]
            and (name, arguments[name]) != ("model", "demo")
            and _path(arguments[name]).exists()
        ):
            arguments[name] = _path(arguments[name])
    return {
        name: str(value.absolute()) if isinstance(value, Path) else value for name, value in arguments.items()
    }


def run(args: argparse.Namespace) -> None:
    if args.resume and args.output:
        args = _with_recorded_options(args)
    if not (args.data or args.prompt_file):
        args.parser.error(
            "give --data or --prompt-file, or --resume with the --output of a run that has started"
        )
    if not args.dry_run and not ((args.model or args.adapter) and args.output):
        raise UserError("training needs --model and --output. Only --dry-run does without.")
    arguments, recipe = _to_record(args), {"steps": args.sampling_steps}
    if args.sampling_steps or args.sampler:  # training then has the sampler's own shift
        recipe["flow_shift"], args.flow_shift = args.flow_shift, None
    request = request_of(args, _REQUESTED, **recipe)
    args.sample_prompts = clean_captions(*args.sample_prompts)
    args.loss = _choose_loss(args)
    report = say if os.environ.get("RANK", "0") == "0" else lambda _: None  # every process reads the list
    clips = (read_prompt_list if args.prompt_file else find_clips)(
        args.prompt_file or args.data, report, args.encoding
    )

    if args.dry_run:
        from vsa_pipelines.finetune.dry_run import dry_run

        dry_run(clips, request, args.buckets)
    else:
        from vsa_pipelines.finetune.run import finetune

        validation = find_clips(args.validation_data, report, args.encoding) if args.validation_data else []
        options = {field.name: getattr(args, field.name) for field in _FIELDS}
        finetune(clips, validation, Options(**options, request=request, arguments=arguments))

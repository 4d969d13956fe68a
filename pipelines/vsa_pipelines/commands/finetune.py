import argparse
import math
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from vsa_pipelines.console import UserError, say
from vsa_pipelines.data.clips import clean_captions
from vsa_pipelines.data.layouts import find_clips, read_prompt_list
from vsa_pipelines.finetune.options import Options
from vsa_pipelines.model.defaults import given_as_options

HELP = "Fine-tune a Wan model for sparse attention on your own clips."

_SETTINGS = ("height", "width", "num_frames", "fps", "text_length", "sparsity")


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
_STEPS = _number(int, "a whole number from 1 to 100,000,000", 1, 10**8)
_RANK = _number(int, "a whole number from 1 to 4,096", 1, 4096)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID_OR_FOLDER", help="a Wan text-to-video pipeline in diffusers' format")
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--data", type=_path, metavar="PATH", help="a folder of clips and captions, or a manifest")
    add("--prompt-file", type=_path, metavar="FILE", help="a prompt a line, to distill or train an indexer")
    add = parser.add_argument
    add("-o", "--output", type=_path, metavar="FOLDER", help="for the result, checkpoints and samples")
    add("--dry-run", action="store_true", help="print a JSON line for each usable clip, and load no weights")
    _add_training(parser.add_argument_group("training").add_argument)
    _add_data(parser.add_argument_group("data", "Size, length and rate default to the model's.").add_argument)
    _add_optimizer(parser.add_argument_group("optimizer").add_argument)
    _add_saving(parser.add_argument_group("saving and reporting").add_argument)
    parser.set_defaults(**{field.name: getattr(Options, field.name, None) for field in fields(Options)})
    parser.set_defaults(loss=None)


def _add_training(add: Callable[..., object]) -> None:
    add("--steps", type=_STEPS, metavar="N", help="optimizer steps (default: %(default)s)")
    add("--train", choices=("lora", "gates", "full", "indexer"), help="default: lora, with the gates")
    add("--adapter", type=_path, metavar="FOLDER", help="for --train indexer: the adapter to add it to")
    add("--loss", choices=("flow", "distill"), help="match the clips (default), or the dense model")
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
    add("--device", choices=("cuda", "cpu"), help="default: the GPU, if there is one")


def _add_saving(add: Callable[..., object]) -> None:
    add("--checkpoint-every", type=_WHOLE, metavar="N", help="steps; 0 is never (default: %(default)s)")
    add("--keep-checkpoints", type=_COUNT, metavar="N", help="default: the newest %(default)s")
    add("--resume", action="store_true", help="continue from the newest checkpoint in the output")
    add("--overwrite", action="store_true", help="replace an earlier run in the output")
    add("--sample-every", type=_WHOLE, metavar="N", help="steps; 0 is never (default: %(default)s)")
    add("--sample-prompts", nargs="+", metavar="PROMPT", help="default: the first caption")
    add("--log-every", type=_COUNT, metavar="N", help="steps between loss reports (default: %(default)s)")
    add("--report-to", nargs="+", metavar="TRACKER", help="accelerate's trackers: tensorboard, wandb, ...")


def _choose_loss(args: argparse.Namespace) -> str:
    if args.train != "indexer":
        if args.adapter:
            raise UserError("--adapter goes with --train indexer. To train an adapter further, use --resume.")
        return args.loss or Options.loss
    if args.loss:
        raise UserError("--train indexer has its own loss, KL to the true tile mass. Leave out --loss.")
    return "mass"


def run(args: argparse.Namespace) -> None:
    args.settings = given_as_options(args, _SETTINGS)
    args.sample_prompts = clean_captions(*args.sample_prompts)
    args.loss = _choose_loss(args)
    if not args.dry_run and not (args.model and args.output):
        raise UserError("training needs --model and --output. Only --dry-run does without.")
    report = say if os.environ.get("RANK", "0") == "0" else lambda _: None  # every process reads the list
    clips = read_prompt_list(args.prompt_file, report) if args.prompt_file else find_clips(args.data, report)

    if args.dry_run:
        from vsa_pipelines.finetune.dry_run import dry_run

        dry_run(clips, args.model, args.settings, args.buckets)
    elif clips[0].video is None and args.loss == "flow":
        raise UserError(
            f"{args.prompt_file or args.data} has prompts but no clips, so it needs --loss distill."
        )
    else:
        from vsa_pipelines.finetune.run import finetune

        finetune(clips, Options(**{field.name: getattr(args, field.name) for field in fields(Options)}))

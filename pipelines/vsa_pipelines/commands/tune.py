import argparse
from pathlib import Path

from vsa_pipelines.commands import _options as options
from vsa_pipelines.console import UserError, report
from vsa_pipelines.files import check_writable
from vsa_pipelines.generation.prompts import given_prompts
from vsa_pipelines.request import Request

HELP = "Find the fastest preset whose videos stay close to the dense ones, on your model and prompts."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The search keeps the options that you give, and writes them into the preset."
    options.add_prompt_options(parser)
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="the preset; its plot is a PNG beside it",
    )
    add("--min-psnr", type=float, default=25, metavar="DB", help="that every prompt must hold (default: 25)")
    options.add_model_options(parser)
    options.add_video_options(parser)
    group = options.add_attention_options(parser).add_mutually_exclusive_group()
    options.add_budget_options(group, "The search chooses among these values, in place of its own ramps")


def run(args: argparse.Namespace) -> None:
    prompts, output = given_prompts(args.prompt, args.prompt_file, args.encoding), args.output.expanduser()
    if output.is_dir() or output.suffix.lower() == ".png":
        raise UserError(f"--output names the preset's file, such as preset.json, got {output}.")
    check_writable(output.parent)
    options.check_min_psnr(args.min_psnr)

    budgets = [Request.of(**{name: x}) for name in ("sparsity", "tolerance") for x in getattr(args, name)]
    mode = "grouped" if args.tolerance and args.mode in (None, "auto") else args.mode
    request = options.request_of(args, mode=mode, sparsity=None, tolerance=next(iter(args.tolerance), None))

    from vsa_pipelines.presets import read_preset
    from vsa_pipelines.tuning.tune import tune

    preset = read_preset(None if args.preset == "fast" else args.preset)  # the search starts at fast anyway
    report("\n".join(tune(request, preset, budgets, prompts, args.prompt_file, args.min_psnr, output)))

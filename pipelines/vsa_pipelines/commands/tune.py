import argparse
from pathlib import Path

from vsa_pipelines.console import UserError, report
from vsa_pipelines.files import check_writable
from vsa_pipelines.generation import options
from vsa_pipelines.generation.prompts import given_prompts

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
    for name, parse, metavar in (
        ("--sparsity", options.parse_sparsity, "SHARE"),
        ("--tolerance", options.parse_tolerance, "ERROR"),
    ):
        group.add_argument(
            name, type=parse, nargs="+", action="extend", default=[], metavar=metavar,
            help="values or ramps to choose among, in place of the search's own ramps",
        )  # fmt: skip


def run(args: argparse.Namespace) -> None:
    prompts, output = given_prompts(args), args.output.expanduser()
    if output.is_dir() or output.suffix.lower() == ".png":
        raise UserError(f"--output names the preset's file, such as preset.json, got {output}.")
    check_writable(output.parent)
    options.check_min_psnr(args.min_psnr)

    from vsa_pipelines.tuning.tune import tune

    report("\n".join(tune(args, prompts, output)))

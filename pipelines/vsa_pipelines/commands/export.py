import argparse
from pathlib import Path

HELP = "Turn an adapter into a merged pipeline, a FastVideo checkpoint or a LoRA for diffusers or ComfyUI."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="ID_OR_FOLDER", help="the base model (default: the one that the adapter records)")
    add("--adapter", required=True, metavar="ID_OR_FOLDER", help="a result or checkpoint of `vsa finetune`")
    add(
        "--format",
        choices=("diffusers", "fastvideo", "lora", "comfyui"),
        default="diffusers",
        help="default: %(default)s",
    )
    add(
        "-o",
        "--output",
        required=True,
        type=Path,
        metavar="PATH",
        help="a new folder, or a LoRA's .safetensors",
    )


def run(args: argparse.Namespace) -> None:
    from vsa_pipelines.export import export

    export(args.model, args.adapter, args.format, args.output.expanduser())

"""The options that several commands share. Imports nothing heavy."""

import argparse
import codecs
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from vsa_pipelines.console import UserError
from vsa_pipelines.request import DTYPES, OFFLOADS, PART_OF, SAMPLERS, STRENGTH, Request

_BUDGETS = {
    "sparsity": (
        "SHARE",
        "tiles dropped; one a layer: 0,0.8,0.9; a ramp: 0.6:0.95 (default: the model's, else 0.875)",
    ),
    "tolerance": ("ERROR", "relative error that each head may have, in grouped mode: 0.05; a ramp: 0.02:0.1"),
}


def request_of(args: argparse.Namespace, names: Iterable[str] = PART_OF, **changes: Any) -> Request:
    """What these options ask for. An error names the option."""
    values = {name: getattr(args, name, None) for name in names} | changes
    values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    if values.get("compile") == "auto":  # left to the preset, or to the length of the run
        del values["compile"]
    try:
        return Request.of(**values)
    except UserError as error:
        name, _, fault = str(error).partition(" ")
        raise UserError(f"--{name.replace('_', '-')} {fault}" if name in PART_OF else str(error)) from error


def _budget(name: str) -> Callable[[str], Any]:
    """For argparse: a sparsity or a tolerance, which may be a ramp, or have commas between the layers' values."""

    def parse(text: str) -> Any:
        value: Any = text  # a ramp, or a mistake that `Request` puts into words
        with suppress(ValueError):
            value = tuple(map(float, text.split(","))) if "," in text else float(text)
        try:
            return Request.of(**{name: value}).stated()[name]
        except (ValueError, TypeError) as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parse


def encoding_name(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"must be a text encoding, such as cp1250, got {text!r}") from error
    return codecs.lookup(text).name


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="what the video shows")
    add("--prompt-file", type=Path, metavar="FILE", help="a prompt a line, or a table in CSV or JSON")
    parser.add_argument(
        "--encoding", type=encoding_name, help="of a prompt file that is not Unicode, such as cp1250"
    )


def add_file_options(add: Callable[..., object]) -> None:
    add(
        "--lora",
        action="append",
        default=[],
        metavar="PATH_OR_ID[:SCALE]",
        help="a LoRA to add; repeatable. high= or low= in front names one of Wan 2.2's experts",
    )
    add(
        "--transformer",
        action="append",
        default=[],
        metavar="FILE",
        help="a safetensors or GGUF file in place of the model's transformer; high= and low= as for --lora",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", metavar="ID_OR_FOLDER", help="a diffusers pipeline (default: a tiny built-in demo model)")
    add("--adapter", metavar="ID_OR_FOLDER", help="a result or checkpoint of `vsa finetune` for that model")
    add("--revision", help="a branch, tag or commit of a Hub model")
    add_file_options(add)
    add("--device", help="cpu, cuda, cuda:1, mps (default: the GPU, if there is one)")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--offload", choices=OFFLOADS, default="auto", help="keep weights on the CPU (default: if needed)")
    add(
        "--compile",
        choices=("auto", "on", "off"),
        default="auto",
        help="default: as the preset says, else on a GPU, if the run repays it",
    )
    add(
        "--fuse",
        choices=("on", "off"),
        help="Wan's blocks in fused kernels, in place of compiling (default: on a GPU)",
    )
    add = parser.add_argument_group("speed", "Each of these changes the video a little.").add_argument
    add("--preset", metavar="NAME_OR_FILE", help="fast, or a file from `vsa tune`; other options override it")
    add(
        "--cache",
        metavar="NAME[:VALUE]",
        help="predict some steps: taylor[:3] runs every third; sea[:0.25], first-block[:0.05] by threshold; none",
    )
    add("--quantize", choices=("fp8", "none"), help="the blocks' linear layers multiply in FP8")
    add("--decode", choices=("fast", "native"), help="fast: Wan's VAE decodes in bf16, fused")


def add_video_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("video", "What is left out is chosen to suit the model, and printed.")
    add = group.add_argument
    add("--height", type=int, metavar="PIXELS")
    add("--width", type=int, metavar="PIXELS")
    add("--num-frames", type=int, metavar="N")
    add("--fps", type=float)
    add("--steps", type=int, metavar="N", help="denoising steps")
    add("--guidance", "--guidance-scale", type=float, metavar="SCALE", help="1 turns guidance off")
    add("--negative-prompt", metavar="TEXT", help="what guidance steers away from")
    add("--flow-shift", type=float, metavar="SHIFT", help="higher spends more of the steps at high noise")
    add("--seed", type=int, default=0, metavar="N", help="default: 0")
    add(
        "--sampler",
        choices=SAMPLERS,
        help="the model's own scheduler, Euler for few-step LoRAs, FastWan's 3 steps or LTX-2's 8",
    )
    add("--image", type=Path, metavar="FILE", help="the first frame")
    add("--video", type=Path, metavar="FILE", help="a video to redraw (Wan 2.1, CogVideoX)")
    add("--strength", type=float, metavar="SHARE", help=f"of the steps, run on --video (default: {STRENGTH})")
    add("--control-video", type=Path, metavar="FILE", help="a pose, depth or edge video to follow (Wan VACE)")


def add_attention_options(
    parser: argparse.ArgumentParser, repeatable: bool = False
) -> argparse._ArgumentGroup:
    """Returns the group, for `add_budget_options`."""
    group = parser.add_argument_group("sparse attention")
    add = group.add_argument
    add(
        "--mode",
        choices=("auto", "vsa", "grouped", "pooled"),
        action="append" if repeatable else "store",
        help="repeatable; " * repeatable
        + "default: vsa for weights with gates, pooled for an indexer, else grouped",
    )
    add(
        "--precision",
        choices=("native", "int8"),
        action="append" if repeatable else "store",
        help="repeatable; " * repeatable
        + "int8 attends in INT8 and FP8 (default: native, the model's dtype)",
    )
    add(
        "--dense-fraction",
        type=float,
        metavar="SHARE",
        help="first steps kept dense (default: 0.2; 0 for vsa, a ramp or a tolerance)",
    )
    add("--dense-layers", type=int, metavar="N", help="first layers kept dense (default: 1; vsa: 0)")
    add("--backend", choices=("auto", "triton", "torch"), help="default: triton on a GPU, torch elsewhere")
    return group


def add_budget_options(group: argparse._ActionsContainer, use_of_several: str | None = None) -> None:
    """--sparsity and --tolerance. Each takes several values if the command has a use for them."""
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []} if use_of_several else {}
    for name, (metavar, meaning) in _BUDGETS.items():
        described = f"{meaning}. {use_of_several}" if use_of_several else meaning
        group.add_argument(f"--{name}", type=_budget(name), metavar=metavar, help=described, **several)


def check_min_psnr(value: float | None) -> None:
    if value is not None and not 0 <= value <= 100:
        raise UserError(f"--min-psnr is in dB, from 0 to 100, got {value}.")

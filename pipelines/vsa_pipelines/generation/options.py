"""The options that `vsa generate`, `vsa compare` and `vsa tune` share. Imports nothing heavy."""

import argparse
from contextlib import suppress
from pathlib import Path

from vsa_pipelines.console import UserError
from vsa_pipelines.model.defaults import (
    DTYPES,
    OFFLOADS,
    SAMPLERS,
    SPEEDUP_CHOICES,
    Defaults,
    given_as_options,
)
from vsa_pipelines.text import encoding_name

Sparsity = float | tuple[float, ...] | str  # one for the model, one for each layer, or a ramp: "0.6:0.95"

STRENGTH = 0.8  # diffusers' default
SETTINGS = (
    "height",
    "width",
    "num_frames",
    "fps",
    "steps",
    "guidance",
    "negative_prompt",
    "sampler",
    "flow_shift",
)


def parse_sparsity(text: str) -> Sparsity:
    try:
        values = _ramp_ends(text) if ":" in text else tuple(map(float, text.split(",")))
        for value in values:
            Defaults(sparsity=value)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            "sparsity is the share of tiles dropped, at least 0 and below 1 (0.9 drops 90%), one such value for "
            f"each layer with commas between them, or a ramp over the steps such as 0.6:0.95, got {text!r}"
        ) from error
    return text if ":" in text else values if len(values) > 1 else values[0]


def parse_tolerance(text: str) -> float | str:
    with suppress(ValueError):
        if all(0.001 <= value < 1 for value in _ramp_ends(text)):
            return text if ":" in text else float(text)
    raise argparse.ArgumentTypeError(
        "tolerance is a head's relative error, from 0.001 to below 1 (0.05 allows 5%), or a ramp over the "
        f"steps such as 0.02:0.1, got {text!r}"
    )


def _ramp_ends(text: str) -> tuple[float, ...]:
    return tuple(map(float, text.split(":", 1)))


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="what the video shows")
    add("--prompt-file", type=Path, metavar="FILE", help="a prompt a line, or a table in CSV or JSON")
    parser.add_argument(
        "--encoding", type=encoding_name, help="of a prompt file that is not Unicode, such as cp1250"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", metavar="ID_OR_FOLDER", help="a diffusers pipeline (default: a tiny built-in demo model)")
    add("--adapter", metavar="ID_OR_FOLDER", help="a result or checkpoint of `vsa finetune` for that model")
    add("--revision", help="a branch, tag or commit of a Hub model")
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
    add("--device", help="cpu, cuda, cuda:1, mps (default: the GPU, if there is one)")
    add("--dtype", choices=DTYPES, help="default: bfloat16 on a GPU, float32 on a CPU")
    add("--offload", choices=OFFLOADS, default="auto", help="keep weights on the CPU (default: if needed)")
    add(
        "--compile",
        choices=("auto", "on", "off"),
        default="auto",
        help="default: as the preset says, else on a GPU, if the run repays it",
    )
    add = parser.add_argument_group("speed", "Each of these changes the video a little.").add_argument
    add("--preset", metavar="NAME_OR_FILE", help="fast, or a file from `vsa tune`; other options override it")
    add(
        "--cache",
        metavar="NAME[:VALUE]",
        help="predict some steps: taylor[:3] runs every third; sea[:0.25], first-block[:0.05] by threshold; none",
    )
    add("--quantize", choices=SPEEDUP_CHOICES["quantize"], help="the blocks' linear layers multiply in FP8")
    add("--decode", choices=SPEEDUP_CHOICES["decode"], help="fast: Wan's VAE decodes in bf16, not fp32")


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
    add("--sampler", choices=SAMPLERS, help="the model's own scheduler, FastWan's 3 steps or LTX-2's 8")
    add("--image", type=Path, metavar="FILE", help="the first frame")
    add("--video", type=Path, metavar="FILE", help="a video to redraw (Wan 2.1, CogVideoX)")
    add("--strength", type=float, metavar="SHARE", help=f"of the steps, run on --video (default: {STRENGTH})")
    add("--control-video", type=Path, metavar="FILE", help="a pose, depth or edge video to follow (Wan VACE)")


def add_attention_options(
    parser: argparse.ArgumentParser, repeatable: bool = False
) -> argparse._ArgumentGroup:
    """Returns the group, to which each command adds its own --sparsity and --tolerance."""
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


def wanted_settings(args: argparse.Namespace) -> Defaults:
    """The settings given on the command line or by its preset, with every plain number checked."""
    from vsa_pipelines.model.presets import read_preset  # imports torch

    if not 0 <= args.seed < 2**64:
        raise UserError(f"--seed must be from 0 to 2**64 - 1, got {args.seed}.")
    if not 0 <= (args.dense_fraction or 0) <= 1:
        raise UserError(f"--dense-fraction is a share of the steps, from 0 to 1, got {args.dense_fraction}.")
    if (args.dense_layers or 0) < 0:
        raise UserError(f"--dense-layers must be 0 or more, got {args.dense_layers}.")
    if args.strength is not None and not (args.video and 0 < args.strength <= 1):
        raise UserError(f"--strength goes with --video, and is above 0 and at most 1, got {args.strength}.")
    if args.video and args.image:
        raise UserError("give --image or --video, not both.")
    return read_preset(args.preset).video.overridden_by(given_as_options(args, SETTINGS))


def wanted_speedups(args: argparse.Namespace) -> dict[str, str | None]:
    """None leaves one to the preset."""
    wanted = {name: getattr(args, name) for name in ("cache", *SPEEDUP_CHOICES)}
    return wanted | {"compile": None} if args.compile == "auto" else wanted


def check_min_psnr(value: float | None) -> None:
    if value is not None and not 0 <= value <= 100:
        raise UserError(f"--min-psnr is in dB, from 0 to 100, got {value}.")

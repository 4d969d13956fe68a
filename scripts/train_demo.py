"""Train one stage of the demo model for a given time, then check it.

    python scripts/train_demo.py vae --output first
    python scripts/train_demo.py transformer --start first/model --output second

The output folder gets the weights in `model`, a contact sheet, and the figures as JSON.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from demo.clips import NUM_FRAMES, SIZE, Painter
from demo.evaluation import load_model, sample, score
from demo.latents import FRAME_STEP
from demo.model import build_pipeline, load_weights, save_weights
from demo.training import Budget, CaptureError
from demo.transformer import train_transformer
from demo.vae import check_vae, train_vae
from vsa_pipelines.console import say
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.presets import read_defaults

BUDGETS = {
    "vae": Budget(seconds=55, batch_size=4, learning_rate=3e-3),
    "transformer": Budget(seconds=115, batch_size=16, learning_rate=2e-3),
}
GUIDANCES = (1.0, 1.5, 2.5)


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stage", choices=BUDGETS)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--start", type=Path, help="an earlier `model` folder, to keep or train further")
    parser.add_argument("--seconds", type=float, help="of training, without loading and the check")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--learning-rate", type=float)
    parser.add_argument("--eager", action="store_true", help="do not capture the step in a CUDA graph")
    parser.add_argument("--size", type=int, default=SIZE, help="of a frame's side, in pixels")
    parser.add_argument("--num-frames", type=int, default=NUM_FRAMES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if (args.output / "model").exists():
        parser.error(f"{args.output / 'model'} exists. Choose another --output.")
    if (args.start or args.stage == "transformer") and not (args.start and (args.start / "vae").is_dir()):
        parser.error("--start must name the `model` folder of an earlier stage. The first stage is `vae`.")
    if any(
        value is not None and not value > 0 for value in (args.seconds, args.batch_size, args.learning_rate)
    ):
        parser.error("--seconds, --batch-size and --learning-rate must be above 0.")
    if args.size < 1 or args.size % 16 or args.num_frames < 2 or args.num_frames % FRAME_STEP != 1:
        parser.error("--size must be 16, 32, 48... and --num-frames 5, 9, 13...")
    return args


def check_transformer(model: Path, device: torch.device, sheet: Path) -> dict[str, Any]:
    pipe, settings = load_model(model, device), read_defaults(model).video
    variants = {f"guidance {scale}": sample(pipe, replace(settings, guidance=scale)) for scale in GUIDANCES}
    return score(variants, sheet)


def run_stage(args: argparse.Namespace) -> None:
    check_writable(args.output)
    torch.manual_seed(args.seed)
    chosen = {name: getattr(args, name) for name in asdict(BUDGETS[args.stage])}
    budget = replace(BUDGETS[args.stage], **{name: value for name, value in chosen.items() if value})
    painter = Painter(args.size, args.num_frames).to(args.device)
    pipe = build_pipeline().to(args.device)
    trained = {args.stage, *(load_weights(pipe, args.start) if args.start else ())}
    model, sheet = args.output / "model", args.output / f"{args.stage}.png"

    if args.stage == "vae":
        training = train_vae(pipe.vae, painter, budget)
    else:
        training = train_transformer(pipe, painter, budget)
    save_weights(pipe, trained, painter, model)
    say(f"Wrote {model}")

    if args.stage == "vae":
        check = check_vae(pipe.vae, painter, sheet)
    else:
        check = check_transformer(model, painter.device, sheet)
    figures = {"budget": asdict(budget), "training": training, "check": check}
    write_json(args.output / f"{args.stage}.json", figures)
    print(json.dumps(figures))


def main(argv: list[str]) -> int:
    try:
        run_stage(parse_arguments(argv))
    except CaptureError as error:
        say(f"CUDA GRAPH CAPTURE FAILED: {error}")
        say("STARTING AGAIN WITH --eager, which makes far fewer steps in the same time.")
        return subprocess.call([sys.executable, __file__, *argv, "--eager"])
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

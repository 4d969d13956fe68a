"""Measure the demo model's prompt accuracy, and its PSNR against dense attention, in each mode and with `fast`.

The output folder gets evaluation.json and a contact sheet, evaluation.png.
"""

import argparse
import platform
import sys
from pathlib import Path

import diffusers
import torch

from demo.evaluation import FAST_STEPS, SPARSITY, sample_fast, sample_variants, score
from vsa_pipelines.demo import ADAPTER, MODEL
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.presets import read_defaults
from vsa_pipelines.request import Video
from vsa_pipelines.speedups.quantize import multiplying_obstacle


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", type=Path, help="default: the demo model, with its adapter")
    parser.add_argument("--adapter", type=Path)
    parser.add_argument("--steps", type=int, help="default: the model's")
    parser.add_argument("--guidance", type=float, help="default: the model's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.model is None:
        args.model, args.adapter = MODEL, args.adapter or ADAPTER
    for folder in (args.model, args.adapter):
        if folder is not None and not folder.is_dir():
            parser.error(f"{folder} is not a folder.")
    return args


def main(argv: list[str]) -> None:
    args = parse_arguments(argv)
    check_writable(args.output)
    device = torch.device(args.device)
    settings = read_defaults(args.model).video.overridden_by(Video(steps=args.steps, guidance=args.guidance))
    clips = sample_variants(args.model, args.adapter, settings, device)
    if obstacle := multiplying_obstacle(device):
        print(f"fast is left out: {obstacle}.")
    else:
        clips |= sample_fast(args.model, settings, device)
    scores = score(clips, args.output / "evaluation.png")
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "versions": {"torch": torch.__version__, "diffusers": diffusers.__version__},
        "settings": settings.stated() | {"sparsity": SPARSITY, "fast_steps": FAST_STEPS},
        "variants": scores,
    }
    write_json(args.output / "evaluation.json", report)
    for name, result in scores.items():
        shares = ", ".join(f"{attribute} {share:.0%}" for attribute, share in result["accuracy"].items())
        closeness = ", PSNR {psnr:.1f} ± {psnr_error:.1f} dB".format(**result) if "psnr" in result else ""
        print(f"{name}: {shares}{closeness}")


if __name__ == "__main__":
    main(sys.argv[1:])

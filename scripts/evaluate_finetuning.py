"""Measure `vsa finetune --mode grouped` on the demo model, and write the figures and two contact sheets.

New clips: is a LoRA trained through sparse attention as good under dense attention as one trained densely?
Distilling: what does it gain at three tiles kept? Both train on 24 of the prompts and are judged on the other 8.
"""

import argparse
import json
import platform
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo.clips import Painter, write_clips
from demo.evaluation import HELD_OUT, TRAINING, load_model, sample
from demo.judge import accuracy, psnr, read_clip, write_sheet
from vsa_backend import apply_vsa, load_vsa
from vsa_pipelines import cli
from vsa_pipelines.demo import MODEL
from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.files import write_json
from vsa_pipelines.presets import read_defaults

NEW_SIZE = 0.6  # of the only one that the model has seen. Its VAE could not draw a new colour
THREE_TILES = 0.92  # of 36
# Each one's sparsity and seed. The second seed shows how much two runs differ by chance.
LORAS = {"dense": (0, 0), "grouped": (0.875, 0), "dense, another seed": (0, 1)}
RECIPE = "--model demo --mode grouped --lr-scheduler cosine --prompt-dropout 0"
NEW_CLIPS_LEARNING_RATE = 2e-3  # distilling keeps the default, since it does harm at this rate
NO_EXTRAS = "--no-gradient-checkpointing --checkpoint-every 0 --sample-every 0 --validation-clips 0"
ASKED = [PROMPTS[label] for label in HELD_OUT]


class Experiment:
    def __init__(self, folder: Path, steps: int, device: torch.device) -> None:
        self.folder, self.steps, self.device = folder, steps, device

    def new_clips(self) -> dict[str, Any]:
        painter = Painter()
        painter.radii *= NEW_SIZE
        data = self._clips("new", painter, TRAINING, 2)
        unseen = self._clips("unseen", painter, HELD_OUT, 1)
        adapters: dict[str, Path | None] = {"no LoRA": None}
        for name, (sparsity, seed) in LORAS.items():
            options = "--sparsity", sparsity, "--seed", seed, "--learning-rate", NEW_CLIPS_LEARNING_RATE
            adapters[name] = self._finetune(name, data, *options)
        videos = {name: self._videos(adapter, 0) for name, adapter in adapters.items()}
        write_sheet(self.folder / "new_clips.png", videos, [prompt.caption for prompt in ASKED])
        return {
            name: {
                "loss": self._dense_loss(name, adapter, unseen),
                "psnr": psnr(videos[name], videos["dense"]),
            }
            for name, adapter in adapters.items()
        }

    def distilling(self) -> dict[str, Any]:
        data = self._clips("old", Painter(), TRAINING, 2)
        adapter = self._finetune("distilled", data, "--sparsity", THREE_TILES, "--loss", "distill")
        videos = {"dense": self._videos(None, 0), "stock": self._videos(None, THREE_TILES)}
        videos["distilled"] = self._videos(adapter, THREE_TILES)
        write_sheet(self.folder / "distilling.png", videos, [prompt.caption for prompt in ASKED])
        return {
            name: {
                "right": accuracy(list(map(read_clip, clips)), ASKED)["all"],
                "psnr": psnr(clips, videos["dense"]),
            }
            for name, clips in videos.items()
        }

    def _clips(self, name: str, painter: Painter, labels: tuple[int, ...], each: int) -> Path:
        torch.manual_seed(len(labels))
        write_clips(self.folder / name, each * len(labels), painter, labels)
        return self.folder / name

    def _finetune(self, name: str, data: Path, *options: object) -> Path:
        output = self.folder / "runs" / name
        places = ["--data", data, "--output", output, "--cache-dir", self.folder / "cache"]
        given = [*places, "--device", self.device.type, "--steps", self.steps, *options]
        if status := cli.main(["finetune", *RECIPE.split(), *NO_EXTRAS.split(), *map(str, given)]):
            sys.exit(status)
        return output

    def _dense_loss(self, name: str, adapter: Path | None, data: Path) -> float:
        """The validation loss with which a dense run from this adapter begins."""
        start = [] if adapter is None else ["--adapter", adapter]
        run = self._finetune(
            f"loss of {name}", data, *start, "--validation-data", data, "--sparsity", 0, "--steps", 1
        )
        return json.loads((run / "metrics.jsonl").read_bytes())["validation_loss_before"]

    def _videos(self, adapter: Path | None, sparsity: float) -> Tensor:
        """With no dense step. The first layer is dense, as in training."""
        pipe = load_model(MODEL, self.device)
        if adapter is not None:
            load_vsa(pipe, adapter)
        apply_vsa(pipe, mode="grouped", sparsity=sparsity, dense_fraction=0)
        return sample(pipe, read_defaults(MODEL).video, HELD_OUT).cpu()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--steps", type=int, default=300, help="of each run (default: %(default)s)")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another --output.")
    experiment = Experiment(args.output, args.steps, args.device)
    report = {
        "device": torch.cuda.get_device_name(args.device)
        if args.device.type == "cuda"
        else platform.machine(),
        "torch": torch.__version__,
        "steps": args.steps,
        "new_clips": experiment.new_clips(),
        "distilling": experiment.distilling(),
    }
    write_json(args.output / "evaluation.json", report)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])

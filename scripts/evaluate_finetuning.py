"""Measure `vsa finetune --mode grouped` on the demo model, and write the figures and contact sheets.

New clips: is a LoRA trained through sparse attention as good under dense attention as one trained densely?
Four steps: what does distilling from prompts alone gain, with every default?
Both train on 24 of the prompts, and are judged on four fresh seeds for each of the other 8.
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
from demo.evaluation import FRESH_SEEDS, HELD_OUT, TRAINING, sample
from demo.judge import accuracy, psnrs, read_clip, with_standard_error, write_sheet
from vsa_pipelines import cli, load_pipeline
from vsa_pipelines.demo import MODEL
from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.files import write_json
from vsa_pipelines.presets import read_defaults
from vsa_pipelines.request import Video

NEW_SIZE = 0.6  # of the only one that the model has seen. Its VAE could not draw a new colour
# Each one's sparsity and seed. The second seed shows how much two runs differ by chance.
LORAS = {"dense": (0, 0), "grouped": (0.875, 0), "dense, another seed": (0, 1)}
NEW_CLIPS = "--mode grouped --steps 300 --learning-rate 2e-3 --lr-scheduler cosine --prompt-dropout 0"
FOUR_STEPS = "--sampling-steps 4 --sampler euler --guidance 1"
NO_EXTRAS = "--no-gradient-checkpointing --checkpoint-every 0 --sample-every 0 --validation-clips 0"
SEEDS_EACH = 4
ASKED = [PROMPTS[label] for label in HELD_OUT] * SEEDS_EACH


class Experiment:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self.device = folder, device

    def new_clips(self) -> dict[str, Any]:
        painter = Painter()
        painter.radii *= NEW_SIZE
        data = self._clips("new", painter, TRAINING, 2)
        unseen = self._clips("unseen", painter, HELD_OUT, 1)
        adapters: dict[str, Path | None] = {"no LoRA": None}
        for name, (sparsity, seed) in LORAS.items():
            adapters[name] = self._finetune(
                name, NEW_CLIPS, "--data", data, "--sparsity", sparsity, "--seed", seed
            )
        videos = {name: self._videos(adapter, sparsity=0) for name, adapter in adapters.items()}
        write_sheet(self.folder / "new_clips.png", videos, [prompt.caption for prompt in ASKED])
        return {
            name: {"loss": self._dense_loss(name, adapter, unseen)}
            | with_standard_error("psnr", psnrs(videos[name], videos["dense"]))
            for name, adapter in adapters.items()
        }

    def four_steps(self) -> dict[str, Any]:
        prompts = self.folder / "prompts.txt"
        prompts.write_text("".join(f"{PROMPTS[label].caption}\n" for label in TRAINING))
        adapter = self._finetune("four steps", FOUR_STEPS, "--prompt-file", prompts, "--validate-every", 0)
        four: dict[str, Any] = {"video": Video(steps=4), "sampler": "euler"}
        videos = {
            "dense": self._videos(None, **four, sparsity=0),
            "before": self._videos(None, **four, dense_fraction=0),
            "before, with a dense first step": self._videos(None, **four),
            "distilled": self._videos(adapter, **four),
        }
        write_sheet(self.folder / "four_steps.png", videos, [prompt.caption for prompt in ASKED])
        each = {name: psnrs(clips, videos["dense"]) for name, clips in videos.items()}
        return {
            name: {"right": accuracy(list(map(read_clip, clips)), ASKED)["all"]}
            | with_standard_error("psnr", each[name])
            | with_standard_error("gain", each[name] - each["before"])
            for name, clips in videos.items()
        }

    def _clips(self, name: str, painter: Painter, labels: tuple[int, ...], each: int) -> Path:
        torch.manual_seed(len(labels))
        write_clips(self.folder / name, each * len(labels), painter, labels)
        return self.folder / name

    def _finetune(self, name: str, recipe: str, *options: object) -> Path:
        output = self.folder / "runs" / name
        given = [
            "--output",
            output,
            "--cache-dir",
            self.folder / "cache",
            "--device",
            self.device.type,
            *options,
        ]
        if status := cli.main(
            ["finetune", "--model=demo", *recipe.split(), *NO_EXTRAS.split(), *map(str, given)]
        ):
            sys.exit(status)
        return output

    def _dense_loss(self, name: str, adapter: Path | None, data: Path) -> float:
        """The validation loss with which a dense run from this adapter begins."""
        start = [] if adapter is None else ["--adapter", adapter]
        options = "--data", data, "--validation-data", data, "--sparsity", 0, "--steps", 1
        run = self._finetune(f"loss of {name}", NEW_CLIPS, *start, *options)
        return json.loads((run / "metrics.jsonl").read_bytes())["validation_loss_before"]

    def _videos(self, adapter: Path | None, video: Video | None = None, **options: Any) -> Tensor:
        pipe = load_pipeline("demo", adapter=adapter, device=self.device, **options)
        pipe.set_progress_bar_config(disable=True)
        video = read_defaults(MODEL).video.overridden_by(video or Video())
        first_seeds = range(FRESH_SEEDS, FRESH_SEEDS + SEEDS_EACH * len(PROMPTS), len(PROMPTS))
        return torch.cat([sample(pipe, video, HELD_OUT, seed).cpu() for seed in first_seeds])


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    parser.add_argument("parts", nargs="+", choices=("new_clips", "four_steps"))
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.output.exists():
        parser.error(f"{args.output} exists. Choose another --output.")
    args.output.mkdir(parents=True)
    experiment = Experiment(args.output, args.device)
    report = {
        "device": torch.cuda.get_device_name(args.device)
        if args.device.type == "cuda"
        else platform.machine(),
        "torch": torch.__version__,
        **{part: getattr(experiment, part)() for part in args.parts},
    }
    write_json(args.output / "evaluation.json", report)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])

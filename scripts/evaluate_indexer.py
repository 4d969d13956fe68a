"""Train indexers for the demo model on 24 of its prompts, and measure them on the other 8 at sparsity 0.875.

The output folder gets indexer.json and the trained adapter. Options not listed here go to `vsa finetune`.
"""

import argparse
import platform
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.benchmark import Timer

from demo.clips import Painter, write_clips
from demo.evaluation import HELD_OUT, SPARSITY, TRAINING, load_model, measure_indexers
from vsa_backend import load_vsa
from vsa_backend.attention import attend
from vsa_backend.models.weights.indexer import Indexer
from vsa_backend.ops import block_mean
from vsa_backend.ops.backend import choose_backend
from vsa_backend.ops.scores import select_tiles
from vsa_backend.ops.stages import Inputs
from vsa_pipelines import cli
from vsa_pipelines.bench.workloads import WAN_480P
from vsa_pipelines.demo import MODEL
from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.files import check_writable, write_json
from vsa_pipelines.machine import versions
from vsa_pipelines.presets import read_defaults
from vsa_pipelines.request import Video

RECIPE = (
    f"--train indexer --sparsity {SPARSITY} --steps 300 --batch-size 8 --lr-scheduler cosine "
    "--learning-rate 1e-2 --prompt-dropout 0 --checkpoint-every 0 --sample-every 0"
)


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--clips", type=int, default=2 * len(TRAINING), help="to draw and train on")
    parser.add_argument("--sampling-steps", type=int, help="default: the model's")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args, training = parser.parse_known_args(argv)
    if not args.model.is_dir():
        parser.error(f"{args.model} is not a folder.")
    return args, [*RECIPE.split(), *training]


def train(args: argparse.Namespace, options: list[str], settings: Video) -> None:
    stated = settings.stated()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        clips = Path(scratch, "clips")
        write_clips(clips, args.clips, Painter(stated["height"], stated["num_frames"]), TRAINING)
        places = ["--model", args.model, "--data", clips, "--cache-dir", Path(scratch, "cache")]
        places += ["--output", args.output / "adapter", "--device", args.device]
        if status := cli.main(["finetune", *map(str, places), *options]):
            sys.exit(status)


@torch.no_grad()
def time_layer(device: torch.device) -> dict[str, dict[str, float]]:
    """Milliseconds for one Wan 1.3B layer at 480p, on random inputs. A CPU times only the selection."""
    layer = WAN_480P
    q, k, v, _ = layer.inputs(device)
    means = block_mean(q, layer.grid), block_mean(k, layer.grid)
    backend = choose_backend("auto", device)
    indexer = Indexer(layer.heads, layer.dim).to(device, q.dtype)
    torch.nn.init.normal_(indexer.to_weights, std=0.1)
    attention = partial(attend, Inputs(q=q, k=k, v=v, grid=layer.grid, mode="pooled", top_k=layer.top_k))
    times = {}
    selectors: dict[str, Any] = {"tile_means": select_tiles, "indexer": indexer}
    for name, select in selectors.items():
        calls: dict[str, object] = {
            "selection": partial(select, *means, layer.grid, layer.top_k, True, backend)
        }
        if device.type == "cuda":
            calls["attention"] = partial(attention, selector=indexer if name == "indexer" else None)
        times[name] = {
            stage: 1000 * Timer("call()", globals={"call": call}).timeit(50 if q.is_cuda else 3).mean
            for stage, call in calls.items()
        }
    return times


def main(argv: list[str]) -> None:
    args, options = parse_arguments(argv)
    check_writable(args.output)
    device, file = torch.device(args.device), args.output / "indexer.json"
    settings = read_defaults(args.model).video.overridden_by(Video(steps=args.sampling_steps))
    train(args, options, settings)
    pipe = load_model(args.model, device)
    load_vsa(pipe, args.output / "adapter")
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "versions": versions(),
        "settings": settings.stated() | {"sparsity": SPARSITY},
        "training": {"clips": args.clips, "options": " ".join(options)},
        "held_out": [PROMPTS[label].caption for label in HELD_OUT],
        **measure_indexers(pipe, settings),
    }
    write_json(file, report)  # kept even if the large layer does not fit
    write_json(file, report | {"layer_480p_ms": time_layer(device)})
    print(file.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main(sys.argv[1:])

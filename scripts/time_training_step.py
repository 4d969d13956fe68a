"""Time `vsa finetune`'s LoRA step in each mode, beside the same step with stock dense attention, and print JSON.

The model has Wan 2.1 1.3B's shape and random weights; the clip is 480x832x81. Needs a CUDA GPU.
"""

import argparse
import gc
import json
import statistics
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from diffusers import WanTransformer3DModel

from vsa_backend import apply_vsa
from vsa_pipelines.bench.blocks import WAN_1_3B, cast_as_when_loaded
from vsa_pipelines.data.dataset import Cache, Dataset, Example, Texts
from vsa_pipelines.finetune.batches import NO_PROMPT, Batches
from vsa_pipelines.finetune.options import NoiseRange, Options
from vsa_pipelines.finetune.parallel import start_accelerator
from vsa_pipelines.finetune.trainer import TRAINABLE, Trainer, make_trainable, unfreeze_lora
from vsa_pipelines.model.families.wan import WanTraining

CONFIG = WAN_1_3B | {"num_layers": 30}
LATENTS = (16, 21, 60, 104)
TEXT = (512, 4096)
SHIFT = 3.0
SPARSITY = 0.875


def random_wan(device: torch.device) -> Any:
    """In the dtypes that `from_pretrained` gives for bf16."""
    torch.manual_seed(0)
    with device:
        transformer = WanTransformer3DModel(**CONFIG)
    cast_as_when_loaded(transformer)
    return transformer


def random_dataset(folder: Path) -> Dataset:
    cache = Cache(folder)
    cache.write("latents", {"value": torch.randn(LATENTS)})
    cache.write("text", {"value": torch.randn(TEXT, dtype=torch.bfloat16)})
    return Dataset(cache, [Example("latents", LATENTS, (NO_PROMPT,))], Texts(cache, {NO_PROMPT: "text"}))


def measure(accelerator: Accelerator, dataset: Dataset, options: Options) -> dict[str, Any]:
    """Options with no mode stand for dense attention."""
    transformer, family = random_wan(accelerator.device), WanTraining()
    make_trainable(transformer, family, options, TRAINABLE["lora"] if options.mode else unfreeze_lora)
    if options.mode:
        apply_vsa(transformer, sparsity=SPARSITY, backend="triton")
    trainer = Trainer(accelerator, family, {"transformer": transformer}, options)
    ranges = {"transformer": NoiseRange(SHIFT)}
    batches = Batches(dataset, family, TEXT[0], ranges, accelerator.device).steps(options, first=1)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    seconds, losses = [], []
    for _ in range(1 + options.steps):
        start = time.perf_counter()
        losses.append(trainer.step(next(batches), options.peak_learning_rate).loss.item())
        seconds.append(round(time.perf_counter() - start, 4))
    if not trainer.weights_are_finite():
        raise SystemExit(f"the weights are not finite after the losses {losses}")
    return {
        "step_seconds": statistics.median(seconds[1:]),
        "timed_steps": seconds[1:],
        "warm_up_seconds": seconds[0],
        "losses": losses,
        "trained_weights": sum(weight.numel() for weight in trainer.weights.values()),
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps of each kind, after one to warm up")
    steps = parser.parse_args().steps
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    with tempfile.TemporaryDirectory() as folder:
        options = Options(Path(folder), steps=steps, mixed_precision="bf16")
        accelerator, dataset = start_accelerator(options), random_dataset(Path(folder))
        results = {}
        for mode in ("vsa", "grouped", None):
            results[mode or "dense"] = measure(accelerator, dataset, replace(options, mode=mode))
            accelerator.free_memory()
            gc.collect()
    dense = results["dense"]["step_seconds"]
    report = {
        "card": torch.cuda.get_device_name(),
        "versions": {name: version(name) for name in ("torch", "triton", "diffusers", "peft", "accelerate")},
        "workload": {
            "model": CONFIG,
            "latents": LATENTS,
            "sparsity": SPARSITY,
            "lora_rank": options.lora_rank,
        },
        **results,
        "speedup": round(dense / results["vsa"]["step_seconds"], 3),
        "grouped_speedup": round(dense / results["grouped"]["step_seconds"], 3),
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()

"""How well the demo model follows its prompts, what sparse attention costs it, and what an indexer gains."""

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline
from torch import Tensor

import vsa_backend
from demo.judge import accuracy, psnr, psnrs, read_clip, with_standard_error, write_sheet
from vsa_backend import apply_vsa
from vsa_backend.models import dense_baseline, settings_of
from vsa_backend.models._internal import INDEXERS, LayerView, watch_layers
from vsa_backend.ops import topk_mask
from vsa_backend.ops.scores import select_tiles
from vsa_backend.selection import kept_tiles
from vsa_pipelines import apply_preset
from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.presets import FAST
from vsa_pipelines.request import Video

SPARSITY = 0.875
# The demo's video has 48 cubes and 36 grouped tiles. All keep 6 but "as timed", the video benchmark's setting.
VARIANTS: dict[str, dict[str, Any]] = {
    "dropped": {"mode": "vsa", "sparsity": SPARSITY},
    "pooled": {"mode": "pooled", "sparsity": SPARSITY},
    "grouped": {"mode": "grouped", "sparsity": 0.85},
    "grouped, int8": {"mode": "grouped", "sparsity": 0.85, "precision": "int8"},
    "as timed": {"sparsity": SPARSITY, "precision": "int8", "dense_fraction": 0.2, "dense_layers": 1},
    "fine-tuned": {"mode": "vsa", "sparsity": SPARSITY},
}
ALL_SPARSE: dict[str, Any] = {"dense_fraction": 0, "dense_layers": 0}
# The fast preset has its own number of steps, and so its own dense video. Its ramp keeps from 14 of the 36 tiles
# down to 3, and its two dense layers are a third of the demo's six, where they are a fifteenth of Wan 1.3B's.
FAST_STEPS = 50
FRESH_SEEDS = 20_000  # from here on. No setting was chosen on them
REFERENCES = {"fast": "dense, as many steps as fast"}


def load_model(model: Path, device: torch.device) -> WanPipeline:
    """In bfloat16 on a GPU, where the kernels need it."""
    dtypes = {
        "transformer": torch.bfloat16 if device.type == "cuda" else torch.float32,
        "default": torch.float32,
    }
    pipe = WanPipeline.from_pretrained(model, dtype=dtypes, use_safetensors=True).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(
    pipe: WanPipeline, settings: Video, labels: Sequence[int] = range(len(PROMPTS)), first_seed: int = 0
) -> Tensor:
    """A clip for each prompt, from -1 to 1. A prompt's seed is `first_seed` plus its index, on the CPU's generator."""
    frames = pipe(
        [PROMPTS[label].caption for label in labels],
        height=settings.height,
        width=settings.width,
        num_frames=settings.num_frames,
        num_inference_steps=settings.steps,
        guidance_scale=settings.guidance,
        max_sequence_length=settings.text_length,
        generator=[torch.Generator().manual_seed(first_seed + label) for label in labels],
        output_type="pt",
    ).frames
    return 2 * frames.transpose(1, 2) - 1


def sample_variants(
    model: Path, adapter: Path | None, settings: Video, device: torch.device
) -> dict[str, Tensor]:
    """Dense attention, each mode on the stock weights, and the adapter if there is one."""
    clips = {"dense": sample(load_model(model, device), settings, first_seed=FRESH_SEEDS)}
    for name, attention in VARIANTS.items():
        pipe = load_model(model, device)
        if name == "fine-tuned":
            if adapter is None:
                continue
            vsa_backend.load_vsa(pipe, adapter)
        vsa_backend.apply_vsa(pipe, **ALL_SPARSE | attention)
        clips[name] = sample(pipe, settings, first_seed=FRESH_SEEDS)
    return clips


def sample_fast(model: Path, settings: Video, device: torch.device) -> dict[str, Tensor]:
    """All of the preset that changes the video, whether or not it saves time at this size or on this device."""
    settings, pipe = settings.overridden_by(Video(steps=FAST_STEPS)), load_model(model, device)
    dense = sample(pipe, settings, first_seed=FRESH_SEEDS)
    options = FAST.request.without("compile", "fuse").stated()
    apply_preset(pipe, None, **options, fuse=True, device=device)
    return {REFERENCES["fast"]: dense, "fast": sample(pipe, settings, first_seed=FRESH_SEEDS)}


def score(variants: Mapping[str, Tensor], sheet: Path) -> dict[str, Any]:
    """Each variant's accuracy, misread prompts, and PSNR against the variant named "dense", or in `REFERENCES`."""
    write_sheet(sheet, variants, [prompt.caption for prompt in PROMPTS])
    scores: dict[str, Any] = {}
    for name, clips in variants.items():
        readings = [read_clip(clip) for clip in clips]
        pairs = zip(PROMPTS, readings, strict=True)
        scores[name] = {
            "accuracy": accuracy(readings, PROMPTS),
            "wrong": {prompt.caption: " ".join(seen) for prompt, seen in pairs if seen != prompt},
        }
        reference = REFERENCES.get(name, "dense")
        if reference in variants and not name.startswith("dense"):
            scores[name] |= with_standard_error("psnr", psnrs(clips, variants[reference]))
    return scores


# A quarter of the prompts, in which every word occurs equally often. Four in a row differ only in direction.
HELD_OUT = tuple(label for label in range(len(PROMPTS)) if label % 4 == (label // 8 + label // 4 % 2 * 2) % 4)
TRAINING = tuple(label for label in range(len(PROMPTS)) if label not in HELD_OUT)


def measure_indexers(pipe: Any, settings: Video) -> dict[str, Any]:
    """With every step and layer sparse. The pipeline is left without its indexers."""
    with dense_baseline(pipe):
        dense = sample(pipe, settings, HELD_OUT)
    apply_vsa(pipe, sparsity=0, dense_fraction=0, dense_layers=0)
    report = {"mode": settings_of(pipe).mode, **_mass_kept(pipe, settings)}
    apply_vsa(pipe, sparsity=SPARSITY)
    report["indexer"] = _quality_and_time(pipe, settings, dense)
    INDEXERS.delete(pipe.transformer)
    report["tile_means"] = _quality_and_time(pipe, settings, dense)
    return report


def _mass_kept(pipe: Any, settings: Video) -> dict[str, Any]:
    """Every selection is scored on the same q and k, those of a run that keeps all tiles."""
    shares: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))

    def record(layer: int, view: LayerView) -> None:
        for name, kept in _selections(view).items():
            shares[name][layer].append(view.mass_kept(kept))

    with watch_layers(pipe, record):
        sample(pipe, settings, HELD_OUT)
    by_layer = {name: list(map(statistics.fmean, layers.values())) for name, layers in shares.items()}
    overall = {name: statistics.fmean(layers) for name, layers in by_layer.items()}
    return {"mass_kept": overall, "mass_kept_by_layer": by_layer}


def _selections(view: LayerView) -> dict[str, Tensor]:
    top_k, grid = kept_tiles(SPARSITY, view.tiling.video_tiles), view.tiling.grid
    return {
        "tile_means": select_tiles(*view.means, grid, top_k, False, "torch").to_mask(),
        "tile_means_and_sizes": select_tiles(*view.means, grid, top_k, True, "torch").to_mask(),
        "indexer": view.selection(top_k).to_mask(),
        "true_mass": topk_mask(view.mass, top_k, backend="torch"),
    }


def _quality_and_time(pipe: Any, settings: Video, dense: Tensor) -> dict[str, float]:
    sample(pipe, settings.overridden_by(Video(steps=1)), HELD_OUT)  # compiles the kernels
    if dense.is_cuda:
        torch.cuda.synchronize()
    start = time.perf_counter()
    quality = psnr(sample(pipe, settings, HELD_OUT), dense)  # waits for the GPU
    return {"psnr": quality, "seconds": time.perf_counter() - start}

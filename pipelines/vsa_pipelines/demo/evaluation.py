"""How well the demo model follows its prompts, and what sparse attention costs it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline
from torch import Tensor

import vsa_backend
from vsa_pipelines.defaults import Defaults
from vsa_pipelines.demo.judge import accuracy, psnr, read_clip
from vsa_pipelines.demo.prompts import PROMPTS
from vsa_pipelines.demo.sheet import write_sheet

SPARSITY = 0.875
# Each keeps 6 tiles of the demo's video, which has 48 boxes and 36 grouped tiles.
VARIANTS = {
    "dropped": ("vsa", SPARSITY),
    "pooled": ("pooled", SPARSITY),
    "grouped": ("grouped", 0.85),
    "fine-tuned": ("vsa", SPARSITY),
}


def load_model(model: Path, device: torch.device) -> WanPipeline:
    """In bfloat16 on a GPU, where the kernels need it."""
    dtypes = {
        "transformer": torch.bfloat16 if device.type == "cuda" else torch.float32,
        "default": torch.float32,
    }
    pipe = WanPipeline.from_pretrained(model, dtype=dtypes, use_safetensors=True).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def sample(pipe: WanPipeline, settings: Defaults, labels: Sequence[int] = range(len(PROMPTS))) -> Tensor:
    """A clip for each prompt, from -1 to 1. A prompt's seed is its index, on the CPU's generator."""
    frames = pipe(
        [PROMPTS[label].caption for label in labels],
        height=settings.height,
        width=settings.width,
        num_frames=settings.num_frames,
        num_inference_steps=settings.steps,
        guidance_scale=settings.guidance,
        max_sequence_length=settings.text_length,
        generator=[torch.Generator().manual_seed(seed) for seed in labels],
        output_type="pt",
    ).frames
    return 2 * frames.transpose(1, 2) - 1


def sample_variants(
    model: Path, adapter: Path | None, settings: Defaults, device: torch.device
) -> dict[str, Tensor]:
    """Dense attention, each mode on the stock weights, and the adapter if there is one."""
    clips = {"dense": sample(load_model(model, device), settings)}
    for name, (mode, sparsity) in VARIANTS.items():
        pipe = load_model(model, device)
        if name == "fine-tuned":
            if adapter is None:
                continue
            vsa_backend.load_vsa(pipe, adapter)
        vsa_backend.apply_vsa(pipe, sparsity=sparsity, mode=mode, dense_fraction=0, dense_layers=0)
        clips[name] = sample(pipe, settings)
    return clips


def score(variants: Mapping[str, Tensor], sheet: Path) -> dict[str, Any]:
    """Each variant's accuracy, misread prompts, and PSNR against the variant named "dense"."""
    write_sheet(sheet, variants, [prompt.caption for prompt in PROMPTS])
    scores: dict[str, Any] = {}
    for name, clips in variants.items():
        readings = [read_clip(clip) for clip in clips]
        pairs = zip(PROMPTS, readings, strict=True)
        scores[name] = {
            "accuracy": accuracy(readings, PROMPTS),
            "wrong": {prompt.caption: " ".join(seen) for prompt, seen in pairs if seen != prompt},
        }
        if "dense" in variants and name != "dense":
            scores[name]["psnr"] = psnr(clips, variants["dense"])
    return scores

"""The Wan pipeline being fine-tuned. Its parts load one at a time, so each can be freed after its job."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from vsa_backend._internal import DEFAULT_SPARSITY
from vsa_backend.models._internal import MANIFEST
from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Dataset, Texts
from vsa_pipelines.data.decode import ClipFormat, Size, make_buckets
from vsa_pipelines.files import read_json_object
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.model.defaults import Defaults, read_defaults
from vsa_pipelines.model.fastwan import FastWanScheduler
from vsa_pipelines.model.loading import loading_weights
from vsa_pipelines.model.source import ModelSource
from vsa_pipelines.model.tokenizers import load_tokenizer

PARTS = ("tokenizer", "text_encoder", "vae", "scheduler", "transformer")


class BaseModel:
    def __init__(self, model: str, wanted: Defaults, buckets: bool, adapter: Path | None = None) -> None:
        """Reads and checks configs only. `wanted` overrides the settings that suit the model."""
        self.source = ModelSource(model)
        _check_supported(self.source)
        defaults = Defaults(sparsity=DEFAULT_SPARSITY).overridden_by(self.source.defaults())
        if adapter is not None:
            defaults = defaults.overridden_by(_adapter_defaults(adapter))
        self.settings: Any = defaults.overridden_by(wanted)  # size, fps, steps and text length are all stated
        self.geometry = self.source.geometry()
        stated = self.settings.stated()
        size, num_frames = (stated["height"], stated["width"]), stated["num_frames"]
        self.geometry.check(*size, num_frames)
        sizes = make_buckets(size, self.geometry.multiples[1:]) if buckets else (size,)
        self.clip_format = ClipFormat(sizes, num_frames, float(stated["fps"]), wanted.fps is not None)

    @cached_property
    def folder(self) -> Path:
        return self.source.weights_folder()

    @property
    def shift(self) -> float:
        """How strongly the model's sampler favours noisy steps."""
        config = read_json_object(self.folder / "scheduler" / "scheduler_config.json")
        return float(config.get("flow_shift") or config.get("shift") or 1)

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        """Of the largest bucket."""
        frames, rows, columns = self.geometry.compression
        return (
            self.source.transformer.config.in_channels,
            (self.settings.num_frames - 1) // frames + 1,
            self.settings.height // rows,
            self.settings.width // columns,
        )

    def sizes(self, dataset: Dataset) -> Counter[Size]:
        """How many clips there are of each size in pixels."""
        _, rows, columns = self.geometry.compression
        return Counter((example.shape[2] * rows, example.shape[3] * columns) for example in dataset.examples)

    def load(self, part: str, dtype: torch.dtype = torch.float32) -> Any:
        """One part of the pipeline, on the CPU."""
        if part == "scheduler" and self.settings.sampler == "fastwan":
            return FastWanScheduler()
        library, class_name = self.source.index[part]
        if part == "tokenizer":
            return load_tokenizer(self.folder / part, class_name)
        part_class = getattr(diffusers if library == "diffusers" else transformers, class_name)
        weights = {"dtype": dtype, "use_safetensors": True} if part in self.source.skeletons else {}
        with loading_weights(f"the {part} of {self.source.name}"):
            return part_class.from_pretrained(str(self.folder / part), **weights)

    def pipeline(self, **parts: Any) -> Any:
        """A pipeline of only these parts."""
        pipe = diffusers.WanPipeline(**dict.fromkeys(PARTS) | parts)
        pipe.set_progress_bar_config(disable=True)
        return pipe


def _adapter_defaults(adapter: Path) -> Defaults:
    if not (adapter / MANIFEST).is_file():
        raise UserError(f"--adapter {adapter} is not a VSA adapter: it has no {MANIFEST}.")
    return read_defaults(adapter)


def _check_supported(source: ModelSource) -> None:
    if source.kind.class_name != "WanPipeline":
        raise UserError(
            f"{source.name} is a {source.kind.class_name}. Fine-tuning takes Wan text-to-video models, "
            "such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers."
        )
    if "transformer_2" in source.skeletons:
        raise UserError(
            f"{source.name} has two transformers, and fine-tuning takes models with one: "
            "Wan 2.1, or 2.2 TI2V-5B."
        )


class Sampler:
    """Holds the VAE on the device for as long as it lives."""

    def __init__(self, base: BaseModel, transformer: Any, texts: Texts, device: torch.device) -> None:
        vae = base.load("vae").to(device)
        guard_decoding(vae, base.folder / "vae")
        self._pipe = base.pipeline(transformer=transformer, vae=vae, scheduler=base.load("scheduler"))
        self._settings = base.settings
        self._texts = texts
        self._device = device

    def __call__(self, prompts: Sequence[str], seeds: Sequence[int], output_type: str) -> Any:
        settings = self._settings
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        if isinstance(self._pipe.scheduler, FastWanScheduler):
            self._pipe.scheduler.generator = generators
        return self._pipe(
            prompt_embeds=self._embed(prompts),
            negative_prompt_embeds=self._embed([settings.negative_prompt or ""] * len(prompts)),
            height=settings.height,
            width=settings.width,
            num_frames=settings.num_frames,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
            generator=generators,
            output_type=output_type,
        ).frames

    def _embed(self, prompts: Sequence[str]) -> torch.Tensor:
        return torch.stack([self._texts.embedding(prompt) for prompt in prompts]).to(self._device)

"""Generating during a run, as `vsa generate` would, from the text in the cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image, ImageOps

from vsa_backend import apply_vsa
from vsa_backend.models._internal import patch_of, placement_of
from vsa_pipelines.data.dataset import Dataset, Example, Texts
from vsa_pipelines.finetune.base_model import BaseModel
from vsa_pipelines.finetune.offloading import place
from vsa_pipelines.finetune.parallel import activation_dtype, is_sharded
from vsa_pipelines.finetune.trainer import Trainer
from vsa_pipelines.model.calling import guided_by
from vsa_pipelines.model.decoding import guard_decoding
from vsa_pipelines.request import Video
from vsa_pipelines.speedups.streaming import stream


class Sampler:
    """Holds the VAE and any image encoder on the device for as long as it lives."""

    def __init__(
        self,
        base: BaseModel,
        transformers: Mapping[str, Any],
        texts: Texts,
        video: Video,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        parts, first = base.load_parts(dtype, "vae", "image_", "guider"), next(iter(transformers.values()))
        if placement_of(first):
            stream(parts, device, beside=first)
        else:
            place(parts, device, "none", 0)
        parts["scheduler"] = base.model.scheduler(video)
        if "guider" in parts:
            parts["guider"] = guided_by(parts["guider"], video)
        guard_decoding(parts["vae"], base.folder / "vae")
        self._pipe = base.pipeline(parts | dict(transformers), video)
        if all(map(patch_of, transformers.values())):  # a teacher has none
            apply_vsa(self._pipe)  # so that its first steps are dense
        self._family, self._texts, self._video, self._device = base.family, texts, video, device

    def __call__(
        self, prompts: Sequence[str], seeds: Sequence[int], output_type: str, **conditions: Any
    ) -> Any:
        negative = self._text([self._video.negative_prompt or ""] * len(prompts))
        return self._pipe(
            **self._text(prompts),
            **{f"negative_{name}": tensor for name, tensor in negative.items()},
            **conditions,
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            output_type=output_type,
        ).frames

    def _text(self, prompts: Sequence[str]) -> dict[str, torch.Tensor]:
        text = self._family.text(self._texts.entries(prompts), self._video.text_length)
        return {name: tensor.to(self._device) for name, tensor in text.items()}


def takes_part_in_sampling(trainer: Trainer) -> bool:
    """Under FSDP every process must run the model."""
    return trainer.accelerator.is_main_process or is_sharded(trainer.accelerator)


@contextmanager
def sampler_for(
    trainer: Trainer, base: BaseModel, dataset: Dataset, in_their_place: Mapping[str, Any] | None = None
) -> Iterator[Sampler]:
    """Of the trainer's transformers, at the size that is trained. One that is not trained comes to the device."""
    device, dtype = trainer.accelerator.device, activation_dtype(trainer.accelerator)
    waiting = () if trainer.is_streamed else trainer.transformers.keys() - trainer.experts.keys()
    transformers = {**trainer.transformers, **(in_their_place or {})}
    try:
        for part in waiting:
            transformers[part].to(device)
        yield Sampler(base, transformers, dataset.texts, base.video_as_trained(dataset), device, dtype)
    finally:
        for part in waiting:
            transformers[part].to("cpu")


def shown_example(base: BaseModel, dataset: Dataset, video: Video) -> Example:
    """The one whose caption and first frame the samples take: the first of the size trained."""
    fitting = (
        example for example in dataset.examples if base.size_of(example) == (video.height, video.width)
    )
    return next(fitting, dataset.examples[0])


def conditions_of(base: BaseModel, dataset: Dataset, example: Example, video: Any) -> dict[str, Any]:
    if not base.family.starts_from_image:
        return {}
    image = Image.fromarray(dataset.cache.read(example.latents)["first_frame"].numpy())
    return {"image": ImageOps.fit(image, (video.width, video.height), Image.Resampling.LANCZOS)}

"""What fine-tuning needs to know of a family of models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_pipelines.data.dataset import Entry
from vsa_pipelines.request import Video


class Training(ABC):
    """Each `pipe` here holds only the parts that the job needs. An entry is what the cache keeps."""

    name: str  # part of the cache's keys
    blocks: str  # the transformer's list of blocks, each of which is an FSDP unit
    text_width: str  # the key in the transformer's config
    # Those that the blocks have get a LoRA.
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj")
    starts_from_image = False
    reads_spacing = True  # whether line breaks and runs of spaces reach the text encoder

    @abstractmethod
    def check(self, config: Any, video: Video) -> None:
        """Raise if a transformer with this config cannot train with these settings."""

    @abstractmethod
    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        """From bytes [batch, frames, height, width, 3] to the latents, as "value", and any conditioning."""

    @abstractmethod
    def encode_captions(self, pipe: Any, captions: list[str], length: int | None) -> list[Entry]:
        """Without their padding."""

    @abstractmethod
    def text(self, captions: Sequence[Entry], length: int | None) -> dict[str, Tensor]:
        """A padded batch, as the pipeline's call takes it."""

    @abstractmethod
    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        """The transformer's arguments, less the timestep."""

    def target(self, latents: Tensor, noise: Tensor) -> Tensor:
        return noise - latents

    def timesteps(self, scheduler: Any, steps: int) -> Tensor:
        """Those of the pipeline's loop."""
        scheduler.set_timesteps(steps)
        return scheduler.timesteps

    def unused_modules(self, transformer: Any) -> list[Any]:
        """Those that the output does not depend on. DDP would wait for their gradients."""
        return []


def as_pixels(vae: Any, frames: Tensor) -> Tensor:
    return (frames.to(vae.device).permute(0, 4, 1, 2, 3) / 127.5 - 1).to(vae.dtype)


def padded(texts: Sequence[Tensor], length: int | None = None) -> tuple[Tensor, Tensor]:
    """With zeros, by default to the longest, and the mask."""
    counts = [len(rows) for rows in texts]
    length = length or max(1, *counts)
    batch = torch.stack([F.pad(rows, (0, 0, 0, length - len(rows))) for rows in texts])
    return batch, (torch.arange(length) < torch.tensor(counts)[:, None]).to(batch.dtype)

"""What fine-tuning needs to know of each family of models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Entry
from vsa_pipelines.model.defaults import Defaults
from vsa_pipelines.model.source import ModelSource


class TrainingFamily(ABC):
    """Each `pipe` here holds only the parts that the job needs. An entry is what the cache keeps."""

    name: str  # part of the cache's keys
    blocks: str  # the transformer's list of blocks, each of which is an FSDP unit
    text_width: str  # the key in the transformer's config
    # Those that the blocks have get a LoRA.
    lora_layers = ("to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj")
    starts_from_image = False
    reads_spacing = True  # whether line breaks and runs of spaces reach the text encoder

    @abstractmethod
    def check(self, config: Any, settings: Defaults) -> None:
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

    def unused_modules(self, transformer: Any) -> list[Any]:
        """Those that the output does not depend on. DDP would wait for their gradients."""
        return []


class Wan(TrainingFamily):
    name = "video"  # as in the first release's caches
    blocks, text_width = "blocks", "text_dim"
    reads_spacing = False

    def check(self, config: Any, settings: Defaults) -> None:
        if config.pos_embed_seq_len is not None:
            raise UserError(
                "Wan's first-and-last-frame model cannot be fine-tuned. Use its image-to-video release."
            )
        if config.image_dim is not None and settings.text_length != 512:
            raise UserError("Wan 2.1 image-to-video takes 512 tokens of text. Leave out --text-length.")

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        return {"value": self._latents(pipe.vae, _pixels(pipe.vae, frames))}

    def _latents(self, vae: Any, pixels: Tensor) -> Tensor:
        latents = vae.encode(pixels).latent_dist.mode().float()
        mean = latents.new_tensor(vae.config.latents_mean).view(-1, 1, 1, 1)
        std = latents.new_tensor(vae.config.latents_std).view(-1, 1, 1, 1)
        return (latents - mean) / std

    def encode_captions(self, pipe: Any, captions: list[str], length: int | None) -> list[Entry]:
        padded, _ = pipe.encode_prompt(
            captions,
            do_classifier_free_guidance=False,
            max_sequence_length=length,
            device=pipe.text_encoder.device,
        )
        return [{"value": rows[: int(rows.any(dim=1).nonzero().max()) + 1]} for rows in padded.cpu()]

    def text(self, captions: Sequence[Entry], length: int | None) -> dict[str, Tensor]:
        return {"prompt_embeds": _padded([caption["value"] for caption in captions], length)[0]}

    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        return {"hidden_states": noisy, "encoder_hidden_states": text["prompt_embeds"]}


class WanImageToVideo(Wan):
    """The image is a clip's first frame. 2.1 also attends to its CLIP embedding."""

    name, starts_from_image = "Wan image-to-video", True

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        pixels = _pixels(pipe.vae, frames)
        entry = {"value": self._latents(pipe.vae, pixels), "first_frame": frames[:, 0]}
        pixels[:, :, 1:] = 0
        entry["condition"] = self._latents(pipe.vae, pixels)
        if pipe.image_encoder is not None:
            entry["image"] = pipe.encode_image(list(frames[:, 0].numpy()), pipe.vae.device)
        return entry

    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        known = noisy.new_zeros(len(noisy), config.in_channels - 2 * noisy.shape[1], *noisy.shape[2:])
        known[:, :, 0] = 1  # a channel for each of a latent's frames
        inputs = super().inputs(config, torch.cat([noisy, known, clip["condition"]], 1), text, clip)
        return inputs | ({"encoder_hidden_states_image": clip["image"]} if "image" in clip else {})


class HunyuanVideo15(TrainingFamily):
    """Its text joins the video's attention. It has a second encoder for the words that a caption puts in quotes."""

    name, blocks, text_width = "HunyuanVideo 1.5", "transformer_blocks", "text_embed_dim"

    def check(self, config: Any, settings: Defaults) -> None:
        if settings.text_length is not None:
            raise UserError(
                "HunyuanVideo 1.5 masks its padding, so it has no text length. Leave out --text-length."
            )

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        vae = pipe.vae
        vae.enable_slicing()  # its attention mask fits only one clip
        vae.enable_tiling()  # in one piece, a layer's output for 480p and 121 frames is 13 GB
        return {
            "value": vae.encode(_pixels(vae, frames)).latent_dist.mode().float() * vae.config.scaling_factor
        }

    def encode_captions(self, pipe: Any, captions: list[str], length: int | None) -> list[Entry]:
        encoded = pipe.encode_prompt(captions, device=pipe.text_encoder.device, batch_size=len(captions))
        return [
            {"value": rows[mask.bool()], "glyphs": glyphs[glyph_mask.bool()]}
            for rows, mask, glyphs, glyph_mask in zip(*encoded, strict=True)
        ]

    def text(self, captions: Sequence[Entry], length: int | None) -> dict[str, Tensor]:
        rows, mask = _padded([caption["value"] for caption in captions])
        glyphs, glyph_mask = _padded([caption["glyphs"] for caption in captions])
        return {
            "prompt_embeds": rows,
            "prompt_embeds_mask": mask,
            "prompt_embeds_2": glyphs,
            "prompt_embeds_mask_2": glyph_mask,
        }

    def inputs(self, config: Any, noisy: Tensor, text: dict[str, Tensor], clip: Entry) -> dict[str, Tensor]:
        return {  # the channels and the tokens for an image are zeros
            "hidden_states": F.pad(noisy, (0, 0) * 3 + (0, config.in_channels - noisy.shape[1])),
            "image_embeds": noisy.new_zeros(len(noisy), 1, config.image_embed_dim),
            "encoder_hidden_states": text["prompt_embeds"],
            "encoder_attention_mask": text["prompt_embeds_mask"],
            "encoder_hidden_states_2": text["prompt_embeds_2"],
            "encoder_attention_mask_2": text["prompt_embeds_mask_2"],
        }

    def unused_modules(self, transformer: Any) -> list[Any]:
        last = transformer.transformer_blocks[-1]
        return [last.attn.to_add_out, last.ff_context]


_BY_PIPELINE = {
    "WanPipeline": Wan(),
    "WanImageToVideoPipeline": WanImageToVideo(),
    "HunyuanVideo15Pipeline": HunyuanVideo15(),
}


def training_family(source: ModelSource) -> TrainingFamily:
    if source.kind.class_name not in _BY_PIPELINE:
        raise UserError(
            f"{source.name} is a {source.kind.class_name}. Fine-tuning takes Wan text-to-video and image-to-video, "
            "and HunyuanVideo 1.5 text-to-video."
        )
    return _BY_PIPELINE[source.kind.class_name]


def _pixels(vae: Any, frames: Tensor) -> Tensor:
    return (frames.to(vae.device).permute(0, 4, 1, 2, 3) / 127.5 - 1).to(vae.dtype)


def _padded(texts: Sequence[Tensor], length: int | None = None) -> tuple[Tensor, Tensor]:
    """With zeros, by default to the longest, and the mask."""
    counts = [len(rows) for rows in texts]
    length = length or max(1, *counts)
    padded = torch.stack([F.pad(rows, (0, 0, 0, length - len(rows))) for rows in texts])
    return padded, (torch.arange(length) < torch.tensor(counts)[:, None]).to(padded.dtype)

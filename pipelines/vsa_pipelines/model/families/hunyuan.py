"""HunyuanVideo and HunyuanVideo 1.5. The settings are from Tencent's hyvideo/config.py and hyvideo/commons."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.pipelines.hunyuan_video1_5.image_processor import HunyuanVideo15ImageProcessor
from torch import Tensor

from vsa_pipelines.console import UserError
from vsa_pipelines.data.dataset import Entry
from vsa_pipelines.model.families.model import AT_720P, Model, Pipelines
from vsa_pipelines.model.families.training import Training, as_pixels, padded
from vsa_pipelines.request import Video


class HunyuanVideo(Model):
    pipelines: ClassVar[Pipelines] = {
        "HunyuanVideoPipeline": "refused",
        "HunyuanVideoImageToVideoPipeline": "required",
    }
    usual = Video(height=720, width=1280, num_frames=129, fps=24, steps=50, guidance=6.0, text_length=256)
    takes_negative_prompt = False  # guidance is distilled into the transformer

    def dtype_of(self, part: str, dtype: torch.dtype) -> torch.dtype:
        return torch.float16 if part == "vae" and dtype == torch.bfloat16 else dtype


class HunyuanVideo15(Model):
    pipelines: ClassVar[Pipelines] = {
        "HunyuanVideo15Pipeline": "refused",
        "HunyuanVideo15ImageToVideoPipeline": "required",
    }
    usual = Video(height=480, width=848, num_frames=121, fps=24, steps=50)  # guidance comes with its guider
    size_multiple = 1

    def release_settings(self) -> Iterator[Video]:
        if self.transformer.config.target_size >= 960:
            yield AT_720P
        if self.transformer.config.use_meanflow:  # step-distilled: its README
            yield Video(steps=12, guidance=1.0)

    def shaped_like(self, picture: tuple[int, int], video: Video, is_given: bool) -> tuple[int, int]:
        """Its pipeline takes no size, and chooses this one."""
        sizes = HunyuanVideo15ImageProcessor(vae_scale_factor=self.geometry.compression[1])
        wanted = video.size[:2] if is_given else picture[::-1]
        height, width = map(
            int, sizes.calculate_default_height_width(*wanted, self.transformer.config.target_size)
        )
        if is_given and (height, width) != wanted:
            raise UserError(f"this model has fixed sizes. The nearest is --height {height} --width {width}.")
        return height, width

    def training(self) -> Training:
        return super().training() if self.needs_image else HunyuanVideo15Training()


class HunyuanVideo15Training(Training):
    """Its text joins the video's attention. It has a second encoder for the words that a caption puts in quotes."""

    name, blocks, text_width = "HunyuanVideo 1.5", "transformer_blocks", "text_embed_dim"

    def check(self, config: Any, video: Video) -> None:
        if video.text_length is not None:
            raise UserError(
                "HunyuanVideo 1.5 masks its padding, so it has no text length. Leave out --text-length."
            )

    def encode_clips(self, pipe: Any, frames: Tensor) -> Entry:
        vae = pipe.vae
        vae.enable_slicing()  # its attention mask fits only one clip
        vae.enable_tiling()  # in one piece, a layer's output for 480p and 121 frames is 13 GB
        return {
            "value": vae.encode(as_pixels(vae, frames)).latent_dist.mode().float() * vae.config.scaling_factor
        }

    def encode_captions(self, pipe: Any, captions: list[str], length: int | None) -> list[Entry]:
        encoded = pipe.encode_prompt(captions, device=pipe.text_encoder.device, batch_size=len(captions))
        return [
            {"value": rows[mask.bool()], "glyphs": glyphs[glyph_mask.bool()]}
            for rows, mask, glyphs, glyph_mask in zip(*encoded, strict=True)
        ]

    def text(self, captions: Sequence[Entry], length: int | None) -> dict[str, Tensor]:
        rows, mask = padded([caption["value"] for caption in captions])
        glyphs, glyph_mask = padded([caption["glyphs"] for caption in captions])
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

    def timesteps(self, scheduler: Any, steps: int) -> Tensor:
        scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
        return scheduler.timesteps

    def unused_modules(self, transformer: Any) -> list[Any]:
        last = transformer.transformer_blocks[-1]
        return [last.attn.to_add_out, last.ff_context]

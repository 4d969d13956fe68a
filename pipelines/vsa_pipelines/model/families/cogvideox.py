"""CogVideoX 2B, 5B and 1.5. The settings are from the README of zai-org/CogVideo."""

from collections.abc import Iterator
from typing import Any, ClassVar

import torch

from vsa_pipelines.model.families.model import Model, Pipelines
from vsa_pipelines.request import Video


class CogVideoX(Model):
    pipelines: ClassVar[Pipelines] = {
        "CogVideoXPipeline": "refused",
        "CogVideoXImageToVideoPipeline": "required",
    }
    usual = Video(height=480, width=720, num_frames=49, fps=8, steps=50, guidance=6.0)
    size_multiple = 8
    latent_frame_step = 2  # its VAE decodes an even number of latent frames to three frames too many

    def pipeline_from_video(self) -> str | None:
        return None if self.needs_image else "CogVideoXVideoToVideoPipeline"

    def release_settings(self) -> Iterator[Video]:
        yield Video(text_length=self.transformer.config.max_text_seq_length)
        if self.transformer.config.patch_size_t is not None:  # 1.5
            yield Video(height=768, width=1360, num_frames=81, fps=16)

    def compression(self, vae: Any) -> tuple[int, int]:
        return int(vae.config.temporal_compression_ratio), 2 ** (len(vae.config.block_out_channels) - 1)

    def shaped_like(self, picture: tuple[int, int], video: Video, is_given: bool) -> tuple[int, int]:
        has_one_size = self.transformer.config.use_learned_positional_embeddings  # 5B image-to-video
        return super().shaped_like(picture, video, is_given or has_one_size)

    def authors_dtype(self) -> torch.dtype:
        """2B, the one with no RoPE, was trained in float16."""
        return torch.bfloat16 if self.transformer.config.use_rotary_positional_embeddings else torch.float16

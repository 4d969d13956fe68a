"""LTX-2. Its audio is a second stream, with attention layers of its own."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from vsa_backend.models import compat
from vsa_backend.models.families.family import Family
from vsa_backend.tiles import Shape


class LTX2(Family):
    name = "LTX-2"

    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Shape:
        tokens = arguments["hidden_states"].shape[1]
        grid = tuple([arguments.get(name) or 0 for name in ("num_frames", "height", "width")])
        return grid if math.prod(grid) == tokens else (tokens,)  # keyframes and references follow the video

    def attends(self, keywords: Mapping[str, Any]) -> bool:
        """Spatio-temporal guidance skips attention in one of its passes."""
        return not keywords.get("all_perturbed")

    def prepare_parallelism(self, transformer: Any, arguments: Mapping[str, Any]) -> None:
        """Split the video alone, with all that has a row for each of its tokens. Text and audio stay whole.

        diffusers' plan splits the text too, and leaves whole the tables of the layers between audio and video.
        """
        if torch.is_grad_enabled():
            raise ValueError(
                "VSA splits LTX-2 across ranks for inference only, since every rank repeats the audio stream and "
                "its gradients: use torch.no_grad(), or leave out enable_parallelism"
            )
        per_token = {
            name: arguments.get(name) for name in ("hidden_states", "timestep", "video_keyframes_mask")
        }
        compat.split_inputs(
            transformer, [name for name, x in per_token.items() if x is not None and x.ndim > 1]
        )
        compat.split_tables(transformer, ("rope", "cross_attn_rope"))
        for block in transformer.transformer_blocks:
            for attn in (block.attn2, block.audio_attn1, block.audio_attn2, block.audio_to_video_attn):
                compat.set_parallel(attn.processor, None)

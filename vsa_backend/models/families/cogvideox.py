"""CogVideoX 2B, 5B and 1.5."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.attention_processor import (
    Attention,
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
)
from torch import nn

from vsa_backend.models.families.family import FusedFamily, LayerInputs, patch_size_of, patched_grid
from vsa_backend.tiles import Grid


class CogVideoX(FusedFamily):
    name = "CogVideoX"
    stock_processor = CogVideoXAttnProcessor2_0
    rope = None
    text = "first"

    def grid(self, module: Any, arguments: Mapping[str, Any]) -> Grid:
        latents = arguments["hidden_states"].transpose(1, 2)  # frames come before channels here
        return patched_grid(latents, patch_size_of(module.config))

    def is_stock(self, processor: Any) -> bool:
        return super().is_stock(processor) or type(processor) is FusedCogVideoXAttnProcessor2_0

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        if not isinstance(attn, Attention) or attn.is_cross_attention or attn.add_q_proj is not None:
            return False
        return isinstance(attn.norm_q, nn.LayerNorm) and inputs.text is not None

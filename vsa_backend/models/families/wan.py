"""Wan 2.1 and 2.2: text-to-video, image-to-video and VACE."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.transformers.transformer_wan import WanAttention, WanAttnProcessor
from torch import nn

from vsa_backend.models.families.family import FusedFamily, LayerInputs, patched_grid
from vsa_backend.tiles import Grid


class Wan(FusedFamily):
    name = "Wan"
    stock_processor = WanAttnProcessor
    blocks: tuple[str, ...] = ("blocks",)
    fuses_qkv = True

    def grid(self, module: Any, arguments: Mapping[str, Any]) -> Grid:
        return patched_grid(arguments["hidden_states"], module.patch_size)

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        return isinstance(attn, WanAttention) and not attn.is_cross_attention

    def other_layer_processor(self, attn: nn.Module, inputs: LayerInputs) -> type | None:
        return WanAttnProcessor if isinstance(attn, WanAttention) else None


class WanVACE(Wan):
    blocks = ("blocks", "vace_blocks")

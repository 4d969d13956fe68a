"""HunyuanVideo and HunyuanVideo 1.5."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.attention_processor import Attention, AttnProcessor2_0
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_hunyuan_video15 import HunyuanVideo15AttnProcessor2_0
from torch import nn

from vsa_backend.models.families.family import FusedFamily, LayerInputs, patched_grid
from vsa_backend.tiles import Grid


class HunyuanVideo(FusedFamily):
    name = "HunyuanVideo"
    stock_processor: type = HunyuanVideoAttnProcessor2_0
    blocks: tuple[str, ...] = ("transformer_blocks", "single_transformer_blocks")
    attention = "attn"
    text = "last"
    mask_dims = 4

    def grid(self, module: Any, arguments: Mapping[str, Any]) -> Grid:
        patch_size = (module.patch_size_t, module.patch_size, module.patch_size)
        return patched_grid(arguments["hidden_states"], patch_size)

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        joint = inputs.text is not None and inputs.rotary is not None
        masked = inputs.mask is not None and inputs.mask.ndim == self.mask_dims
        return isinstance(attn, Attention) and isinstance(attn.norm_q, RMSNorm) and joint and masked

    def other_layer_processor(self, attn: nn.Module, inputs: LayerInputs) -> type | None:
        plain = isinstance(attn, Attention) and attn.norm_q is None
        text_only = inputs.text is None and inputs.rotary is None
        pair_mask = inputs.mask is not None and inputs.mask.ndim == 4
        return AttnProcessor2_0 if plain and text_only and pair_mask else None


class HunyuanVideo15(HunyuanVideo):
    name = "HunyuanVideo 1.5"
    stock_processor = HunyuanVideo15AttnProcessor2_0
    blocks = ("transformer_blocks",)
    mask_dims = 2

"""LTX-Video."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.transformers.transformer_ltx import LTXAttention, LTXVideoAttnProcessor
from torch import nn

from vsa_backend.models.compat import input_splitter, set_parallel
from vsa_backend.models.families.family import FusedFamily, LayerInputs
from vsa_backend.tiles import Grid


class LTXVideo(FusedFamily):
    name = "LTX-Video"
    stock_processor = LTXVideoAttnProcessor

    def grid(self, module: nn.Module, arguments: Mapping[str, Any]) -> Grid | None:
        if arguments.get("video_coords") is not None:  # each token's position is given, and sizes are ignored
            return None
        return arguments["num_frames"], arguments["height"], arguments["width"]

    def prepare_parallelism(self, transformer: Any, arguments: Mapping[str, Any]) -> None:
        """Keep the text whole on every rank, as Wan does.

        diffusers splits LTX-Video's text and mask too, but never gathers the mask, so cross-attention fails.
        """
        splitter = input_splitter(transformer)
        if splitter is not None and "encoder_hidden_states" in splitter.metadata:
            splitter.metadata = {
                name: split for name, split in splitter.metadata.items() if "encoder" not in name
            }
            for block in transformer.transformer_blocks:
                set_parallel(block.attn2.processor, None)

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        return isinstance(attn, LTXAttention) and inputs.text is None

    def other_layer_processor(self, attn: nn.Module, inputs: LayerInputs) -> type | None:
        return LTXVideoAttnProcessor if isinstance(attn, LTXAttention) else None

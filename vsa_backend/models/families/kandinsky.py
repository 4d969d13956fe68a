"""Kandinsky 5, 6 and speech-to-video."""

from collections.abc import Mapping
from typing import Any

from vsa_backend.models.families.family import Family, PatchedFamily
from vsa_backend.tiles import Grid


class Kandinsky5(PatchedFamily):
    name = "Kandinsky 5"
    blocks = ("visual_transformer_blocks",)
    attention = "self_attention"
    output = "out_layer.out_layer"
    channel_axis = 4

    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Grid:
        if arguments.get("sparse_params") is not None:
            raise ValueError(
                "This Kandinsky 5 has a block mask of its own (attention_type='nabla'), which VSA cannot honour: "
                "call remove_vsa(pipe), or use a checkpoint with regular attention"
            )
        return super().grid(transformer, arguments)


class Kandinsky6(PatchedFamily):
    name = "Kandinsky 6"
    blocks = ("visual_transformer_blocks",)
    attention = "video_dec_block.self_attention"
    output = "out_layer.out_layer"
    channel_axis = 4


class KandinskyS2V(Family):
    """Earlier frames, at three resolutions, and a reference image come first, so the tokens form no grid."""

    name = "Kandinsky speech-to-video"
    blocks = ("visual_transformer_blocks",)
    attention = "self_attention"
    output = "out_layer.out_layer"

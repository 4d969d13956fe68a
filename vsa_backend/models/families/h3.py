"""MiniMax H3 and FastH3. One sequence holds everything: [text | keyframes or references | audio | video]."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from vsa_backend.models.compat import set_parallel
from vsa_backend.models.families.family import Family
from vsa_backend.tiles import Shape

_READS_VALUES = "H3 states its layout in tensor values: use compile_repeated_blocks for whole graphs"


class MiniMaxH3(Family):
    name = "MiniMax H3"
    attention = "attn"
    text = "first"
    gate_bias = False

    @torch.compiler.disable(reason=_READS_VALUES)
    def segments(self, arguments: Mapping[str, Any]) -> tuple[int, ...]:
        """(text, keyframes, audio). The video that is being made follows the last token of text or audio."""
        text, audio = arguments["text_indices"], arguments["audio_indices"]
        start = int(torch.cat([text, audio]).max()) + 1
        return len(text), start - len(text) - len(audio), len(audio)

    @torch.compiler.disable(reason=_READS_VALUES)
    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Shape:
        positions = arguments["position_ids"][sum(self.segments(arguments)) :]
        if len(positions) == 0:
            raise ValueError("VSA needs MiniMax H3's video tokens to come last, after the text and the audio")
        axes = [axis.unique() for axis in positions.T]
        grid = tuple(map(len, axes))
        in_raster_order = math.prod(grid) == len(positions) and torch.cartesian_prod(*axes).equal(positions)
        return grid if in_raster_order else (len(positions),)

    def prepare_parallelism(self, transformer: Any, arguments: Mapping[str, Any]) -> None:
        """The text is refined before the sequence is split, so every rank has all of it."""
        for block in transformer.token_refiner.refiner_blocks:
            set_parallel(block.attn.processor, None)

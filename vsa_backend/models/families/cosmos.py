"""Cosmos Predict 1 and 2. The model has no `set_attn_processor`, so only `apply_vsa` reaches it."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.transformers.transformer_cosmos import CosmosAttnProcessor2_0

from vsa_backend.models.families.family import FusedFamily, patched_grid
from vsa_backend.tiles import Grid


class Cosmos(FusedFamily):
    name = "Cosmos"
    stock_processor = CosmosAttnProcessor2_0
    interleaved = False

    def grid(self, module: Any, arguments: Mapping[str, Any]) -> Grid:
        return patched_grid(arguments["hidden_states"], module.patch_size)

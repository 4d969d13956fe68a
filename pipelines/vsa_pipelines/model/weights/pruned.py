"""Pruned H3, as ComfyUI defines it: a narrow table stands for the time embedder and the SiLU that follows it.

The AdaLN layers take the table's 8 columns in place of 2,688 inputs, which makes the model 24 GiB smaller.
diffusers has no such model, so these parts replace its own. The config stays that of the full model.
"""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import MiniMaxH3Transformer3DModel
from torch import Tensor, nn

from vsa_pipelines.model.weights.headers import Entry
from vsa_pipelines.model.weights.names import without_prefix

Shape = tuple[int, ...]

_TABLE_KEYS = ("adaln_t_table", "time_embedder.table")  # ComfyUI's, and that which `save_pretrained` writes


class TimeTable(nn.Module):
    """Its rows are evenly spaced over H3's timestep, which is 1 - sigma. It is read linearly between them."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.empty(shape))

    def forward(self, timestep: Tensor) -> Tensor:
        table, last = self.table.float(), len(self.table) - 1
        position = timestep.float().clamp(0, 1) * last
        below = position.long().clamp(max=last - 1)
        return torch.lerp(table[below], table[below + 1], (position - below)[:, None])


class BlockModulation(nn.Module):
    """A block's six vectors for each timestep and modality. They are made in fp32, and rounded once."""

    like: Tensor

    def __init__(self, full: Any, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.hidden_size = full.hidden_size
        self.linear = nn.Linear(width, full.linear.out_features)
        self.register_buffer("like", torch.zeros(1, dtype=dtype), persistent=False)  # follows `to(dtype)`

    def forward(self, temb: Tensor) -> tuple[Tensor, ...]:
        vectors = self.linear(temb.to(self.linear.weight.dtype)).to(self.like.dtype)
        return vectors.view(-1, 6 * self.hidden_size).chunk(6, dim=-1)


class FinalModulation(nn.Module):
    def __init__(self, full: Any, width: int) -> None:
        super().__init__()
        self.norm = full.norm
        self.linear = nn.Linear(width, full.linear.out_features)

    def forward(self, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
        shift, scale = self.linear(temb.to(self.linear.weight.dtype)).chunk(2, dim=-1)
        return self.norm(hidden_states) * (1 + scale[timestep_indices]) + shift[timestep_indices]


def prune(transformer: Any, table: Shape, dtype: torch.dtype) -> None:
    """Before its weights are loaded. `dtype` is that of its blocks."""
    transformer.time_proj, transformer.time_embedder = nn.Identity(), TimeTable(table)
    for block in transformer.transformer_blocks:
        block.adaln_proj = BlockModulation(block.adaln_proj, table[1], dtype)
    transformer.norm_out = FinalModulation(transformer.norm_out, table[1])


def time_table(model: Any) -> Shape | None:
    """The table's shape, or None if the model is not pruned."""
    embedder = getattr(model, "time_embedder", None)
    return tuple(embedder.table.shape) if isinstance(embedder, TimeTable) else None


def modulation_weights(transformer: Any) -> set[str]:
    """Those that stay in fp32, as in ComfyUI."""
    modules = (
        name for name, x in transformer.named_modules() if isinstance(x, BlockModulation | FinalModulation)
    )
    return {f"{name}.linear.{kind}" for name in modules for kind in ("weight", "bias")}


def new_skeleton(model: Any, table: Shape | None) -> Any:
    """From the model's config, on the meta device. With a `table`, it is pruned."""
    with torch.device("meta"):
        skeleton = type(model).from_config(model.config)
        if table is not None:
            prune(skeleton, table, torch.float32)
    return skeleton


def skeleton_for(entries: Sequence[Entry], skeleton: Any) -> Any:
    """A pruned one if the entries hold a table that H3 could use, and otherwise `skeleton` itself."""
    if isinstance(skeleton, MiniMaxH3Transformer3DModel):
        for entry in entries:
            if without_prefix(entry.key) in _TABLE_KEYS and len(entry.shape) == 2 and entry.shape[0] > 1:
                return new_skeleton(skeleton, entry.shape)
    return skeleton

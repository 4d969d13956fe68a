"""What a family of models has to state about itself."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from vsa_backend.tiles import Grid

Rotary = tuple[Tensor, Tensor]


class LayerInputs(NamedTuple):
    """What an attention layer is called with."""

    video: Tensor  # [batch, tokens, channels]
    text: Tensor | None
    mask: Tensor | None
    rotary: Rotary | None


class Family:
    """The defaults describe a model with interleaved RoPE whose text enters through cross-attention."""

    name: str
    stock_processor: type

    blocks: tuple[str, ...] = ("transformer_blocks",)  # the transformer's lists of blocks
    attention = "attn1"  # a block's video attention
    rope: str | None = "rope"  # the module that makes the rotary tables; None if the pipeline passes them in
    interleaved = True
    text: Literal["first", "last"] | None = None  # where text tokens join the video tokens, if they do
    fuses_qkv = False  # whether the stock processor switches to `to_qkv` once it exists

    def grid(self, module: nn.Module, arguments: Mapping[str, Any]) -> Grid | None:
        """From the arguments that the transformer and its `rope` module share. None: read the tables.

        `module` is the `rope` module, or the transformer if there is none.
        """
        raise NotImplementedError

    def prepare_parallelism(self, transformer: nn.Module) -> None:
        """Called before each forward under `enable_parallelism`."""

    # A processor set with `set_attn_processor` sees no model, so it tells layers apart by attributes and inputs.

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        return False

    def other_layer_processor(self, attn: nn.Module, inputs: LayerInputs) -> type | None:
        """The stock processor, if this is the family's cross-attention or text refiner."""
        return None

    def layers(self, transformer: nn.Module) -> dict[str, nn.Module]:
        """The video attention layers by name, in the order that a sparsity per layer follows."""
        return {
            f"{blocks}.{index}.{self.attention}": getattr(block, self.attention)
            for blocks in self.blocks
            for index, block in enumerate(getattr(transformer, blocks, ()))
        }


def patched_grid(latents: Tensor, patch_size: tuple[int, int, int]) -> Grid:
    """The grid of [batch, channels, frames, height, width] latents."""
    frames, height, width = latents.shape[2:]
    return frames // patch_size[0], height // patch_size[1], width // patch_size[2]

"""What a family of models has to state about itself."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from vsa_backend.tiles import Grid, Shape

Rotary = tuple[Tensor, Tensor]


class Family:
    """Describes a transformer to `register_family`. Its own layers run, and VSA replaces only their attention call.

    A subclass sets the attributes that differ, and may override `grid`. Its other members are not public.

    Attributes:
        name: for messages.
        blocks: the names of the transformer's lists of blocks, or one name.
        attention: the path from a block to its video self-attention: a layer with a `processor`, whose first input
            is the video's tokens, and which calls `dispatch_attention_fn` or `scaled_dot_product_attention`.
        text: "first" or "last" if that call has text or audio tokens before or after the video's. They stay dense.
        output: the path to the transformer's last Linear, by which a checkpoint with gates is told to be its own.
    """

    name: str
    blocks: tuple[str, ...] | str = ("transformer_blocks",)
    attention: str = "attn1"
    text: Literal["first", "last"] | None = None
    output: str = "proj_out"

    gate_bias = True
    # Keys that stand before the queries' own. "video": cached ones, which are grouped with the rest. "text": the
    # layer's first input, which attends to itself in a causal call of its own. The video is then its second input.
    leading_keys: Literal["video", "text"] | None = None

    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Shape | None:
        """The video's (frames, height, width) in tokens, from the arguments of the transformer's forward, by name.

        `vsa` and `pooled` mode need it. `(tokens,)` or None says that the tokens form no grid. None will not do
        if some layer gets text and video joined.
        """
        return None

    @property
    def has_grid(self) -> bool:
        return type(self).grid is not Family.grid

    def segments(self, arguments: Mapping[str, Any]) -> tuple[int, ...]:
        """If the layer's first input holds the text too, the lengths of the text's parts."""
        return ()

    def attends(self, keywords: Mapping[str, Any]) -> bool:
        """False if the stock processor leaves out attention when it gets these keywords."""
        return True

    def prepare_parallelism(self, transformer: Any, arguments: Mapping[str, Any]) -> None:
        """Called before each forward under `enable_parallelism`."""
        raise ValueError(f"VSA cannot split {self.name} across ranks: leave out enable_parallelism")

    def layers(self, transformer: nn.Module) -> dict[str, nn.Module]:
        """The video attention layers by name, in the order that a sparsity per layer follows."""
        layers = {}
        for name in (self.blocks,) if isinstance(self.blocks, str) else self.blocks:
            if not hasattr(transformer, name):
                raise ValueError(
                    f"{self.name}.blocks names {name!r}, which {type(transformer).__name__} lacks"
                )
            for index, block in enumerate(getattr(transformer, name)):
                layers[f"{name}.{index}.{self.attention}"] = attrgetter(self.attention)(block)
        if not layers:
            raise ValueError(f"This {type(transformer).__name__} has no blocks in {self.blocks!r}")
        return layers


class LayerInputs(NamedTuple):
    """What an attention layer of a `FusedFamily` is called with."""

    video: Tensor  # [batch, tokens, channels]
    text: Tensor | None
    mask: Tensor | None
    rotary: Rotary | None


class FusedFamily(Family):
    """A family whose whole layer is `VSAAttnProcessor`'s, which fuses the QK norm with RoPE and can be set by hand."""

    stock_processor: type

    rope: str | None = "rope"  # the module that makes the rotary tables; None if the pipeline passes them in
    interleaved = True
    fuses_qkv = False  # whether the stock processor switches to `to_qkv` once it exists

    def grid(self, module: Any, arguments: Mapping[str, Any]) -> Grid | None:
        """From the arguments that the transformer and its `rope` module share. None: read the tables.

        `module` is the `rope` module, or the transformer if there is none.
        """
        raise NotImplementedError

    def prepare_parallelism(self, transformer: Any, arguments: Mapping[str, Any]) -> None:
        """diffusers' own plan needs no repair."""

    def is_stock(self, processor: Any) -> bool:
        """Whether `VSAAttnProcessor` does all that this one does. A subclass may do more."""
        return type(processor) is self.stock_processor

    # A processor set with `set_attn_processor` sees no model, so it tells layers apart by attributes and inputs.

    def is_video_layer(self, attn: nn.Module, inputs: LayerInputs) -> bool:
        return False

    def other_layer_processor(self, attn: nn.Module, inputs: LayerInputs) -> type | None:
        """The stock processor, if this is the family's cross-attention or text refiner."""
        return None


def patched_grid(latents: Tensor, patch_size: tuple[int, int, int]) -> Grid:
    """The grid of [batch, channels, frames, height, width] latents."""
    frames, height, width = latents.shape[2:]
    return frames // patch_size[0], height // patch_size[1], width // patch_size[2]


def patch_size_of(config: Any) -> tuple[int, int, int]:
    """A config gives all three sizes, or one for height and width, and perhaps one for frames."""
    size = config.patch_size
    return (config.get("patch_size_t") or 1, size, size) if isinstance(size, int) else tuple(size)


class PatchedFamily(Family):
    """A family whose `hidden_states` are latents, which it cuts into patches of its config's size."""

    channel_axis = 1

    def grid(self, transformer: Any, arguments: Mapping[str, Any]) -> Grid:
        latents = arguments["hidden_states"].movedim(self.channel_axis, 1)
        return patched_grid(latents, patch_size_of(transformer.config))

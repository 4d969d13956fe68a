"""Looking into the video layers as they run, to measure or train their selection."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from vsa_backend.attention import Selector, attend, prepared
from vsa_backend.error import error_and_share
from vsa_backend.models.families import transformers_of, video_layers
from vsa_backend.ops import block_mean
from vsa_backend.ops.mass import tile_mass
from vsa_backend.ops.stages import Inputs, selection_of
from vsa_backend.selection import Selection
from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.mean import tile_sizes
from vsa_backend.torch_backend.reorder import in_order


@dataclass(frozen=True)
class LayerView:
    """The inputs and selector that a layer is about to attend with."""

    attn: Any
    inputs: Inputs
    selector: Selector | None
    segments: Sequence[int]

    @property
    def tiling(self) -> Tiling:
        return self.inputs.keys

    @cached_property
    def order(self) -> Tensor | None:
        """[batch, heads, tokens] in `grouped` mode, where tiles are runs of this order."""
        return prepared(self.inputs).order

    @cached_property
    def means(self) -> tuple[Tensor, Tensor]:
        """Of q and k, in the modes whose tiles are cubes."""
        x = self.inputs
        q_mean, k_mean = (block_mean(self.tiling.video_of(y), x.grid, backend=x.backend) for y in (x.q, x.k))
        return q_mean, k_mean

    @cached_property
    def mass(self) -> Tensor:
        """[batch, heads, query tiles, key tiles]: where dense attention's weight falls."""
        x = self.inputs
        q, k = (x.q, x.k) if self.order is None else in_order((x.q, x.k), self.order, self.tiling)
        return tile_mass(
            q, k, self.tiling.grid, text_tokens=x.text_tokens, text_first=x.text_first, text_mask=x.text_mask,
            backend=x.backend,
        )  # fmt: skip

    def selection(self, top_k: int, tolerance: int = 0) -> Selection:
        """What the layer selects when it keeps this many tiles, or has this tolerance in millionths."""
        x = self.inputs._replace(gate=None, top_k=top_k, tolerance=tolerance, order=self.order)
        return selection_of(prepared(x, self.selector))

    def error_and_share(self, top_k: int, tolerance: int, int8: bool) -> Tensor:
        """[2, batch, heads]: what `measure_error` would find, had the layer these settings."""
        x = self.inputs._replace(top_k=top_k, tolerance=tolerance, int8=int8, order=self.order)
        return error_and_share(x, attend(x, selector=self.selector, segments=self.segments))

    def token_mean(self, rows: Tensor) -> Tensor:
        """The mean of [batch, heads, query tiles], in which a tile counts once for each of its tokens."""
        return (rows.mean((0, 1)) * tile_sizes(self.tiling, rows.device)).sum() / self.tiling.video_tokens

    def mass_kept(self, kept: Tensor) -> float:
        """How much of the mass a mask of tile pairs keeps. What falls on text is never dropped."""
        return 1 - self.token_mean(self.mass.masked_fill(kept, 0).sum(-1)).item()


Watcher = Callable[[LayerView], None]


@contextmanager
def watch_layers(pipe_or_transformer: Any, watcher: Callable[[int, LayerView], None]) -> Iterator[None]:
    """After `apply_vsa`. Inside, each video layer calls `watcher(its number, view)` before it attends."""
    with ExitStack() as stack:
        for transformer in transformers_of(pipe_or_transformer).values():
            for layer, attn in enumerate(video_layers(transformer).values()):
                stack.callback(setattr, attn.processor, "_watcher", attn.processor._watcher)
                attn.processor._watcher = partial(watcher, layer)
        yield

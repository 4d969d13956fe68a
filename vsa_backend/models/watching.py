"""Looking into the video layers as they run, to measure or train their selection."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from vsa_backend.models.families import transformers_of, video_layers
from vsa_backend.ops import block_mean
from vsa_backend.ops.backend import choose_backend
from vsa_backend.ops.grouped import grouped_selection
from vsa_backend.ops.grouping import order_of
from vsa_backend.ops.mass import tile_mass
from vsa_backend.ops.mean import tile_sizes
from vsa_backend.ops.reorder import in_order
from vsa_backend.ops.scores import select_tiles
from vsa_backend.ops.stages import Selector
from vsa_backend.selection import Selection
from vsa_backend.tiles import Tiling


@dataclass(frozen=True)
class LayerView:
    """The tensors and selector that a layer is about to attend with."""

    attn: Any
    q: Tensor  # [batch, tokens, heads, dim], as is k
    k: Tensor
    tiling: Tiling
    text_mask: Tensor | None
    mode: str
    backend: str
    selector: Selector | None

    @property
    def _chosen_backend(self) -> str:
        return choose_backend(self.backend, self.q.device, self.q.dtype, self.q.shape[-1])

    @cached_property
    def order(self) -> Tensor | None:
        """[batch, heads, tokens] in `grouped` mode, where tiles are runs of this order."""
        if self.mode != "grouped":
            return None
        return order_of(self.q, self.k, self.tiling, self._chosen_backend)

    @cached_property
    def means(self) -> tuple[Tensor, Tensor]:
        """Of q and k, in the modes whose tiles are boxes."""
        video, grid = self.tiling.video, self.tiling.grid
        q_mean, k_mean = (block_mean(x[:, video], grid, backend=self.backend) for x in (self.q, self.k))
        return q_mean, k_mean

    @cached_property
    def mass(self) -> Tensor:
        """[batch, heads, query tiles, key tiles]: where dense attention's weight falls."""
        q, k = (self.q, self.k) if self.order is None else in_order((self.q, self.k), self.order, self.tiling)
        return tile_mass(
            q, k, self.tiling.grid, text_tokens=self.tiling.text_tokens,
            text_first=self.tiling.text_first, text_mask=self.text_mask, backend=self.backend,
        )  # fmt: skip

    def selection(self, kept: int) -> Selection:
        """What the layer selects when it keeps this many tiles."""
        backend = self._chosen_backend
        if self.order is not None:
            return grouped_selection(self.q.detach(), self.k.detach(), self.order, self.tiling, kept, backend)
        return (self.selector or select_tiles)(
            *self.means, self.tiling.grid, kept, self.mode == "pooled", backend
        )

    def token_mean(self, rows: Tensor) -> Tensor:
        """The mean of [batch, heads, query tiles], in which a tile counts once for each of its tokens."""
        return (rows.mean((0, 1)) * tile_sizes(self.tiling, rows.device)).sum() / self.tiling.video_tokens

    def share_kept(self, kept: Tensor) -> float:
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

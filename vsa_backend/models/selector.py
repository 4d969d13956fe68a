"""A user's own rule for choosing tiles, which `apply_vsa` takes as `selector`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vsa_backend.attention import Selector
from vsa_backend.ops.backend import without_autocast
from vsa_backend.ops.checks import checked_selection
from vsa_backend.selection import Selection
from vsa_backend.tiles import Shape, Tiling
from vsa_backend.torch_backend.selection import tile_scores


@dataclass(frozen=True, eq=False)
class Tiles:
    """What a selector is told of one layer's video tiles. They are 4x4x4 cubes, in raster order."""

    q: Tensor  # the tiles' means, fp32 [batch, tiles, heads, head_dim], as are k's
    k: Tensor
    grid: Shape  # (frames, height, width) in tokens
    top_k: int  # how many tiles the sparsity would keep in a row
    layer: int
    step: int | None  # None outside a pipeline's loop
    first_head: int  # with Ulysses, a rank has the heads from this one on
    _by_size: bool

    @property
    def scores(self) -> Tensor:
        """fp32 [batch, heads, query tiles, key tiles]: the logits of the means, by which the mode itself chooses."""
        with without_autocast(self.q.device):
            return tile_scores(self.q, self.k, Tiling(self.grid), self._by_size)

    @property
    def positions(self) -> Tensor:
        """[tiles, 3]: each tile's frame, row and column, counted in tiles."""
        axes = [torch.arange(size, device=self.q.device) for size in Tiling(self.grid).tiles_per_axis]
        return torch.cartesian_prod(*axes)


Rule = Callable[[Tiles], Selection]


def selector_from(rule: Rule, layer: int, step: int | None, first_head: int) -> Selector:
    def select(q_mean: Tensor, k_mean: Tensor, grid: Shape, top_k: int, by_size: bool, _: str) -> Selection:
        tiles = Tiles(q_mean.detach(), k_mean.detach(), grid, top_k, layer, step, first_head, by_size)
        return checked_selection(rule(tiles), q_mean, q_mean.shape[1], k_mean.shape[1])

    return select

"""The sizes and inputs that attention is measured on."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ops import Selection, block_mean, topk_select
from vsa_backend.selection import kept_tiles
from vsa_backend.tiles import Grid, Tiling
from vsa_backend.torch_backend.table import tile_table


@dataclass(frozen=True)
class Workload:
    name: str
    grid: Grid
    heads: int = 12
    sparsity: float = 0.875
    dim: int = 128
    hot_tiles: int = 0  # key tiles that every query tile keeps

    @property
    def tiling(self) -> Tiling:
        return Tiling(self.grid)

    @property
    def top_k(self) -> int:
        return kept_tiles(self.sparsity, self.tiling.tiles)

    def inputs(self, device: torch.device) -> list[Tensor]:
        """q, k, v and the gate in bf16, batch 1.

        q and k share a smooth field, so neighbouring tiles attend to each other as in a video. Pure noise would
        favour the small tiles at the edges, which flatters a kernel that skips padding.
        """
        generator = torch.Generator(device).manual_seed(0)
        shape = 1, math.prod(self.grid), self.heads, self.dim

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device)

        knots = noise(1, self.heads * self.dim, *(size // 8 + 2 for size in self.grid))
        field = F.interpolate(knots, self.grid, mode="trilinear", align_corners=True)
        field = field.flatten(2).mT.reshape(shape)
        field /= field.std()
        q, k = (noise(*shape).add_(field).div_(2**0.5).bfloat16() for _ in "qk")
        if self.hot_tiles:
            table = tile_table(self.tiling, device)[0]
            whole = table[(table >= 0).all(1)]
            q[..., 0], k[..., 0] = 4, 0
            k[:, whole[:: len(whole) // self.hot_tiles][: self.hot_tiles].flatten(), :, 0] = 64
        return [q, k, noise(*shape).bfloat16(), noise(*shape).mul_(0.1).bfloat16()]

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return torch.einsum("bihd,bjhd->bhij", block_mean(q, self.grid), block_mean(k, self.grid))

    def selection(self, q: Tensor, k: Tensor) -> Selection:
        return topk_select(self.scores(q, k), self.top_k)


PAPER = Workload("paper", (16, 28, 52))
WAN_480P = Workload("480p", (21, 30, 52))
WAN_720P = Workload("720p", (21, 45, 80), heads=40, sparsity=0.9)
HOT = Workload("480p-hot", WAN_480P.grid, hot_tiles=8)
SCALING = tuple(
    Workload(f"{frames}x30x52", (frames, 30, 52)) for frames in (2, 4, 5, 8, 11, 21, 42, 105, 210)
)
GRIDS = tuple(
    Workload(f"{'x'.join(map(str, grid))}-dim{dim}", grid, dim=dim)
    for grid in ((1, 64, 64), (13, 30, 45), (31, 22, 40), (33, 45, 80))
    for dim in (64, 128)
)

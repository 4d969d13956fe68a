"""The true attention mass of each pair of tiles, from two passes over the keys and no token matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import TILE, Place, Strided, gather, head_start, strided
from vsa_backend.kernels.attention.loop import hiding_bias, logits
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import TileTable, tile_table, tile_tokens
from vsa_backend.tiles import Tiling


@triton.jit
def _tile_logits(q: tl.tensor, k: Strided, place: Place, table: TileTable, tile: tl.tensor) -> tl.tensor:
    tokens = tile_tokens(table, place.batch, tile)
    hidden = hiding_bias(tokens[None, :] >= 0)
    products, scale, _ = logits(q, gather(k, place, tokens, q.shape[1]), hidden)
    return products * scale


@triton.jit(do_not_specialize=["tiles"])
def _mass(
    q: Strided, k: Strided, mass: tl.tensor, table: TileTable, tiles: tl.tensor, DIM: tl.constexpr
) -> None:
    place, tile = Place(tl.program_id(2), tl.program_id(1)), tl.program_id(0)
    tokens = tile_tokens(table, place.batch, tile)
    own = gather(q, place, tokens, DIM)
    row_max, row_sum = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    for key_tile in range(tiles):
        exponents = _tile_logits(own, k, place, table, key_tile)
        new_max = tl.maximum(row_max, tl.max(exponents, 1))
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(exponents - new_max[:, None]), 1)
        row_max = new_max

    real = (tokens >= 0).to(tl.float32)
    share = real / (row_sum * tl.sum(real))
    video_tiles = tl.num_programs(0)
    mass += (head_start(place, tl.num_programs(1), video_tiles) + tile) * video_tiles
    for key_tile in range(video_tiles):
        weights = tl.exp2(_tile_logits(own, k, place, table, key_tile) - row_max[:, None])
        tl.store(mass + key_tile, tl.sum(tl.sum(weights, 1) * share))


def tile_mass(q: Tensor, k: Tensor, tiling: Tiling, text_mask: Tensor | None) -> Tensor:
    batch, _, heads, dim = q.shape
    tiles = tiling.video_tiles
    mass = q.new_empty((batch, heads, tiles, tiles), dtype=torch.float32)
    table = tile_table(tiling, q.device, text_mask)
    launch(_mass, (tiles, heads, batch), q.device, strided(q), strided(k), mass, table, tiling.tiles, dim)
    return mass

"""The scores of cubes, from their means."""

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.addressing import (
    TILE,
    Place,
    Strided,
    from_channel,
    gather,
    head_start,
    run_of_tokens,
    strided,
)
from vsa_backend.kernels.launch import launch
from vsa_backend.kernels.tiling.table import axes, video_tile_size
from vsa_backend.tiles import TILE_TOKENS, Tiling, ceil_div

SLICE = tl.constexpr(32)  # channels of one product in fp32; more would not fit the registers


@triton.jit
def _products(
    q_mean: Strided, k_mean: Strided, place: Place, own: tl.tensor, block: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """With fp32's accuracy, which takes the matrix units three passes."""
    products = tl.zeros([TILE, TILE], tl.float32)
    for channel in range(0, DIM, SLICE):
        q = gather(from_channel(q_mean, channel), place, own, SLICE)
        k = gather(from_channel(k_mean, channel), place, block, SLICE)
        products = tl.dot(q, k.T, products, input_precision="tf32x3")
    return products


@triton.jit(do_not_specialize=["query_tiles", "key_tiles", "frames", "height", "width"])
def _score(
    q_mean: Strided,
    k_mean: Strided,
    scores: tl.tensor,
    query_tiles: tl.tensor,
    key_tiles: tl.tensor,
    frames: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    DIM: tl.constexpr,
    BY_SIZE: tl.constexpr,
) -> None:
    """A program scores 64 query tiles against 64 key tiles."""
    place, row_blocks = Place(tl.program_id(2), tl.program_id(1)), tl.cdiv(query_tiles, TILE)
    start = tl.program_id(0) // row_blocks * TILE
    own = run_of_tokens(tl.program_id(0) % row_blocks * TILE, query_tiles)
    block = run_of_tokens(start, key_tiles)
    score = _products(q_mean, k_mean, place, own, block, DIM) * DIM**-0.5
    if BY_SIZE:
        score += tl.log(video_tile_size(block, frames, height, width).to(tl.float32))[None, :]
    scores += head_start(place, tl.num_programs(1), query_tiles) * key_tiles + start
    at = own[:, None].to(tl.int64) * key_tiles + tl.arange(0, TILE)
    tl.store(scores + at, score, mask=(own[:, None] >= 0) & (block >= 0))


def tile_scores(q_mean: Tensor, k_mean: Tensor, keys: Tiling, by_size: bool) -> Tensor:
    batch, query_tiles, heads, dim = q_mean.shape
    scores = q_mean.new_empty(batch, heads, query_tiles, keys.video_tiles)
    programs = ceil_div(query_tiles, TILE_TOKENS) * ceil_div(keys.video_tiles, TILE_TOKENS)
    launch(
        _score, (programs, heads, batch), q_mean.device,
        strided(q_mean), strided(k_mean), scores, query_tiles, keys.video_tiles, *axes(keys), dim, by_size,
    )  # fmt: skip
    return scores

"""Reading and writing the tokens of a [batch, tokens, heads, dim] tensor where they lie."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vsa_backend import grouping
from vsa_backend.kernels.launch import has_tma
from vsa_backend.tiles import TILE_EDGE, TILE_TOKENS

EDGE = tl.constexpr(TILE_EDGE)
TILE = tl.constexpr(TILE_TOKENS)
QUARTER = tl.constexpr(TILE_TOKENS // 4)
JITTER, JITTER_RANGE = tl.constexpr(grouping.JITTER), tl.constexpr(grouping.JITTER_RANGE)


class Strided(NamedTuple):
    """A [batch, tokens, heads, dim] tensor whose last dimension is dense."""

    base: Tensor
    batch_stride: int
    token_stride: int
    head_stride: int


class Place(NamedTuple):
    """The sample and head that a program works on."""

    batch: tl.tensor
    head: tl.tensor


class Extent(NamedTuple):
    """The sizes of the queries' or the keys' `Tiling`.

    Kernels take them as separate arguments: Triton compiles anew for the integers inside a tuple.
    """

    tokens: tl.tensor
    tiles: tl.tensor
    video_tiles: tl.tensor


def strided(x: Tensor) -> Strided:
    """A view is used as it is, unless 16-byte loads could not read it."""
    batch, token, head, channel = x.stride()
    if channel == 1 and batch and token and head and (batch | token | head | x.data_ptr()) % 16 == 0:
        return Strided(x, batch, token, head)
    x = x.clone(memory_format=torch.contiguous_format)
    return Strided(x, *x.stride()[:3])


def descriptor(x: Strided, pitch: tuple[int, int] | None = None) -> TensorDescriptor | None:
    """Lets TMA read a whole tile given its first token; None on GPUs that use pointers.

    Two axes overlap the token axis: they step by a frame and by a row of the grid, which is the `pitch`. Without
    one a tile is a run of 64 tokens, with zeros past the last. Heads are folded into the channel axis, because a
    descriptor has five axes at most.
    """
    batch, tokens, heads, dim = x.base.shape
    channels = (heads - 1) * x.head_stride + dim
    if not has_tma(x.base.device) or channels >= 2**31:
        return None
    edge, (frame, row) = TILE_EDGE if pitch else 1, pitch or (1, 1)
    return TensorDescriptor(
        x.base,
        shape=[batch, edge, edge, tokens, channels],
        strides=[x.batch_stride, frame * x.token_stride, row * x.token_stride, x.token_stride, 1],
        block_shape=[1, edge, edge, TILE_TOKENS // edge**2, dim],
    )


@triton.jit
def channels_at(x: Strided, place: Place, token: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to the channels of one token, or of a column of tokens. Offsets are 64-bit."""
    head = x.base + place.batch.to(tl.int64) * x.batch_stride + place.head.to(tl.int64) * x.head_stride
    return head + token.to(tl.int64) * x.token_stride + tl.arange(0, DIM)[None, :]


@triton.jit
def from_channel(x: Strided, channel: tl.tensor) -> Strided:
    return Strided(x.base + channel, x.batch_stride, x.token_stride, x.head_stride)


@triton.jit
def head_start(place: Place, heads: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The offset of a head in a dense [batch, heads, tokens] tensor."""
    return (place.batch * heads + place.head).to(tl.int64) * tokens


@triton.jit
def square_at(squares: tl.tensor, index: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Pointers to one matrix of a dense [count, DIM, DIM] tensor."""
    return squares + (index * DIM + tl.arange(0, DIM)[:, None]) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def gather(x: Strided, place: Place, tokens: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """[64, DIM]: the rows of `tokens`, and zeros where a token is -1."""
    return tl.load(channels_at(x, place, tokens[:, None], DIM), mask=tokens[:, None] >= 0, other=0.0)


@triton.jit
def scatter(x: Strided, place: Place, tokens: tl.tensor, rows: tl.tensor) -> None:
    pointers = channels_at(x, place, tokens[:, None], rows.shape[1])
    tl.store(pointers, rows, mask=tokens[:, None] >= 0)


@triton.jit
def read_whole(
    x: Strided,
    x_desc: tl.tensor_descriptor,
    place: Place,
    origin: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[64, DIM]: the whole tile whose `tokens` start at `origin`."""
    if x_desc is None:
        rows = tl.load(channels_at(x, place, tokens[:, None], DIM))
    else:
        channel = (place.head * x.head_stride).to(tl.int32)
        rows = x_desc.load([place.batch, 0, 0, origin, channel]).reshape(TILE, DIM)
    return rows


@triton.jit
def run_of_tokens(first: tl.tensor, length: tl.tensor) -> tl.tensor:
    tokens = first + tl.arange(0, TILE)
    return tl.where(tokens < length, tokens, -1)


@triton.jit
def sample_places(length: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """One position in each of COUNT equal strata."""
    stratum = tl.arange(0, COUNT)
    offset = stratum * JITTER_RANGE + stratum * JITTER % JITTER_RANGE
    return (offset.to(tl.int64) * length // (COUNT * JITTER_RANGE)).to(tl.int32)


@triton.jit
def by_slot(quarters: tl.tensor) -> tl.tensor:
    """[64] from [4]: each quarter's value in all of its slots."""
    return tl.broadcast_to(quarters[:, None], 4, QUARTER).reshape(TILE)


@triton.jit
def through_order(order: tl.tensor, place: Place, positions: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The tokens at `positions` of a head's order, if there is one. For a grid with heads on its second axis."""
    if order is not None:
        order += head_start(place, tl.num_programs(1), length)
        positions = tl.load(order + positions, mask=positions >= 0, other=-1)
    return positions

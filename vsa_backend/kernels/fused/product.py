"""The pass that finishes a product taken with unit scales, which `ops/fused.py` defines."""

import triton
import triton.language as tl
from torch import Tensor

from vsa_backend.kernels.launch import launch
from vsa_backend.tiles import ceil_div

# A program's rows and columns. With a LoRA update, a squarer block reads less of the two low-rank factors.
BLOCK, BLOCK_WITH_UPDATE = (16, 512), (64, 128)
RANKS_A_STEP = tl.constexpr(32)


@triton.jit
def _read_ranks(
    factor: tl.tensor, rows: tl.tensor, stride: tl.tensor, start: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    ranks = start + tl.arange(0, RANKS_A_STEP)[None, :]
    return tl.load(factor + rows[:, None] * stride + ranks, mask=ranks < rank, other=0.0)


@triton.jit(do_not_specialize=["rows", "has_bias"])
def _scale_product(
    x: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    update: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    has_bias: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(columns, COLUMNS)
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    added = tl.load(bias + column, mask=(column < columns) & (has_bias != 0), other=0.0)[None, :]
    if update is not None:
        low_rank, stride, up, rank, scale = update
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, rank, RANKS_A_STEP):
            left = _read_ranks(low_rank, tl.minimum(row, rows - 1), stride, start, rank)
            right = _read_ranks(up, tl.minimum(column, columns - 1), rank, start, rank)
            total = tl.dot(left, right.T, total)
        added = (total * scale + added).to(x.dtype.element_ty)

    pointers = x + row[:, None] * columns + column[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    values = tl.load(pointers, mask=inside, other=0.0).to(tl.float32)
    values *= tl.load(row_scales + row, mask=row < rows, other=0.0)[:, None]
    values *= tl.load(column_scales + column, mask=column < columns, other=0.0)[None, :]
    tl.store(pointers, values + added, mask=inside)


def scale_product(
    x: Tensor, scales: tuple[Tensor, Tensor], bias: Tensor | None, update: tuple[Tensor, Tensor, float] | None
) -> None:
    """In place. All must be contiguous, but the update's first factor may be some columns of a wider one."""
    (rows, columns), block, terms = x.shape, BLOCK, None
    if update is not None:
        low_rank, up, scale = update
        block, terms = BLOCK_WITH_UPDATE, (low_rank, low_rank.stride(0), up, up.shape[1], float(scale))
    launch(
        _scale_product, (ceil_div(rows, block[0]) * ceil_div(columns, block[1]),), x.device,
        x, *scales, x if bias is None else bias, terms, rows, columns, int(bias is not None), *block,
    )  # fmt: skip

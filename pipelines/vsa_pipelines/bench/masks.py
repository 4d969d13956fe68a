"""`block_sparse_attention` beside compiled FlexAttention, on masks that our own modes would not make."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from einops import reduce, repeat
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from vsa_backend.ops import Selection, block_sparse_attention
from vsa_backend.tiles import TILE_TOKENS, ceil_div
from vsa_pipelines.bench.measure import Case, check, relative_error
from vsa_pipelines.bench.workloads import Workload

BLOCKS = 64, 128  # of the masks, and of FlexAttention, which is timed at both on each mask
_SHARE_KEPT = 1 / 8


def masks_of(heads: int, blocks: int) -> dict[str, Tensor]:
    """[1 or heads, blocks, blocks]. Each keeps the diagonal, and about the same share of the rest."""
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    distance = (torch.arange(blocks)[:, None] - torch.arange(blocks)).abs()
    row_shares = draw(heads, blocks, 1) ** (1 / _SHARE_KEPT - 1)  # from nothing to the whole row
    return {
        "window": distance[None] <= blocks * _SHARE_KEPT / 2,
        "random": (draw(heads, blocks, blocks) < _SHARE_KEPT) | (distance == 0),
        "uneven": (draw(heads, blocks, blocks) < row_shares) | (distance == 0),
    }


def flex_mask(tiles: Tensor, block: int) -> BlockMask:
    """From [batch, heads, tiles, tiles]. Whole blocks are listed as full, so FlexAttention skips their mask."""
    side = block // TILE_TOKENS
    kept = reduce(tiles.int(), "b h (i m) (j n) -> b h i j", "sum", m=side, n=side)
    partly, wholly = Selection.from_mask((kept > 0) & (kept < side**2)), Selection.from_mask(kept == side**2)
    return BlockMask.from_kv_blocks(
        partly.counts, partly.indices.clamp(min=0), wholly.counts, wholly.indices.clamp(min=0), block,
        mask_mod=lambda batch, head, query, key: tiles[batch, head, query // TILE_TOKENS, key // TILE_TOKENS],
    )  # fmt: skip


@dataclass(frozen=True)
class MaskBenchmark:
    """The tokens are padded to whole blocks, which spares FlexAttention its checks of the bounds."""

    workload: Workload

    @property
    def name(self) -> str:
        return self.workload.name

    def cases(self, device: torch.device) -> Iterator[Case]:
        workload, generator = self.workload, torch.Generator(device).manual_seed(0)
        tokens = ceil_div(workload.tiling.tokens, max(BLOCKS)) * max(BLOCKS)
        shape = 3, 1, tokens, workload.heads, workload.dim
        inputs = list(torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16))
        torch.compiler.reset()  # or an earlier workload's graphs would count towards Dynamo's limit
        flex = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs", dynamic=False, fullgraph=True)
        for block in BLOCKS:
            _tune(flex, block, inputs)
        for block, name in product(BLOCKS, masks_of(1, 1)):
            mask = masks_of(workload.heads, tokens // block)[name].to(device)
            yield from _on_mask(f"{name} of {block}", mask, block, inputs, flex)


def _heads_as_samples(inputs: list[Tensor]) -> list[Tensor]:
    """FlexAttention's own layout, [heads, 1, tokens, dim]."""
    return [x.permute(2, 0, 1, 3).clone(memory_format=torch.contiguous_format) for x in inputs]


def _tune(flex: Callable[..., Tensor], block: int, inputs: list[Tensor]) -> None:
    """Compile for any number of samples, on two. Inductor tunes on a full mask: with all heads that takes minutes."""
    few, tiles = _heads_as_samples([x[:, :, :2] for x in inputs]), inputs[0].shape[1] // TILE_TOKENS
    kept = few[0].new_ones((2, 1, tiles, tiles), dtype=torch.bool)
    mask = flex_mask(kept, block)
    for x in filter(torch.is_tensor, (*few, kept, *mask.as_tuple())):
        torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        flex(*few, block_mask=mask)
    if kept.is_cuda:  # it has no backward on a CPU
        flex(*(x.requires_grad_() for x in few), block_mask=mask).backward(torch.ones_like(few[0]))


def _on_mask(
    name: str, mask: Tensor, block: int, inputs: list[Tensor], flex: Callable[..., Tensor]
) -> Iterator[Case]:
    """Each is checked against our result in bf16."""
    ours = partial(block_sparse_attention, grid=None, selection=Selection.from_mask(mask, block))
    want, int8 = ours(*inputs), partial(ours, precision="int8")
    yield Case(name, ours, inputs, backward=True, notes={"share_kept": round(mask.float().mean().item(), 3)})
    yield Case(f"{name}, int8", int8, inputs, notes=check(name, [relative_error(int8(*inputs), want)], 8e-2))
    yield Case(f"{name}, from_mask", partial(Selection.from_mask, mask, block))

    side, own_inputs = block // TILE_TOKENS, _heads_as_samples(inputs)
    tiles = repeat(mask.expand(want.shape[2], -1, -1), "h i j -> h 1 (i m) (j n)", m=side, n=side)
    for own_block in BLOCKS:
        peer = partial(flex, block_mask=flex_mask(tiles.contiguous(), own_block))
        with torch.no_grad():
            notes = check(
                "FlexAttention", [relative_error(peer(*own_inputs).permute(1, 2, 0, 3), want)], 1e-2
            )
        yield Case(f"{name}, Flex {own_block}", peer, own_inputs, backward=True, notes=notes)

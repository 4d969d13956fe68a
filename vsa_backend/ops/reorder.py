"""Moving each head's tokens into its grouped order and back, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vsa_backend.ops.mean import spread, tile_sizes, tile_sums
from vsa_backend.tiles import Tiling


def _index(order: Tensor, x: Tensor) -> Tensor:
    return order.mT[..., None].long().expand_as(x)


def write_back(x: Tensor, order: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with the tokens of `x`, which is in `order`, in their first order."""
    return out.scatter_(1, _index(order, x), x)


def in_order(xs: Sequence[Tensor], order: Tensor, tiling: Tiling) -> list[Tensor]:
    return [x.gather(1, _index(order, x)) for x in xs]


def keys_in_order(
    q: Tensor, k: Tensor, v: Tensor, order: Tensor, tiling: Tiling
) -> tuple[Tensor, Tensor, Tensor]:
    """k and v in `order`, and the tile means of q, k and v joined along the batch."""
    q, k, v = in_order((q, k, v), order, tiling)
    sums = torch.cat([tile_sums(x[:, tiling.video], tiling) for x in (q, k, v)])
    return k, v, (sums / tile_sizes(tiling, q.device)[:, None, None]).to(q.dtype)


def backward(
    grads: Sequence[Tensor], mean_grads: Tensor, order: Tensor, tiling: Tiling, outs: Sequence[Tensor]
) -> None:
    """Fill `outs` with the gradients of q, k and v, from those of their copies in `order` and of their means."""
    mean_grads = mean_grads / tile_sizes(tiling, order.device)[:, None, None]
    for grad, mean_grad, out in zip(grads, mean_grads.chunk(len(grads)), outs, strict=True):
        write_back((grad + spread(mean_grad, tiling)).to(out.dtype), order, out)

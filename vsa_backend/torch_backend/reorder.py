"""Moving each head's tokens into its grouped order and back."""

from collections.abc import Sequence

from torch import Tensor

from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.mean import block_means, spread, tile_sizes


def _index(order: Tensor, x: Tensor) -> Tensor:
    return order.mT[..., None].long().expand_as(x)


def write_back(x: Tensor, order: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with the tokens of `x`, which is in `order`, in their first order."""
    return out.scatter_(1, _index(order, x), x)


def in_order(xs: Sequence[Tensor], order: Tensor, tiling: Tiling) -> list[Tensor]:
    return [x.gather(1, _index(order, x)) for x in xs]


def means_in_order(
    xs: Sequence[Tensor], order: Tensor, tiling: Tiling, copy: bool
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """The means of each tensor's tiles in `order`, in its own dtype, and if `copy` the tensors in that order."""
    xs = in_order(xs, order, tiling)
    return block_means(xs, tiling).to(xs[0].dtype).chunk(len(xs)), xs if copy else []


def grads_from_order(
    grads: Sequence[Tensor], mean_grads: Tensor, order: Tensor, tiling: Tiling, outs: Sequence[Tensor]
) -> None:
    """Fill `outs` with the gradients of some tensors, from those of their copies in `order` and of their means."""
    mean_grads = mean_grads / tile_sizes(tiling, order.device)[:, None, None]
    for grad, mean_grad, out in zip(grads, mean_grads.chunk(len(grads)), outs, strict=True):
        write_back((grad + spread(mean_grad, tiling)).to(out.dtype), order, out)

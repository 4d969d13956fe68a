"""Moving each head's tokens into its grouped order and back."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vsa_backend.ranking import PROBES
from vsa_backend.tiles import TILE_TOKENS, Tiling
from vsa_backend.torch_backend.grouping import sample_places
from vsa_backend.torch_backend.mean import block_means, spread, tile_sizes, tile_sums


def _index(order: Tensor, x: Tensor) -> Tensor:
    return order.mT[..., None].long().expand_as(x)


def write_back(x: Tensor, order: Tensor, out: Tensor) -> Tensor:
    """Fill `out` with the tokens of `x`, which is in `order`, in their first order."""
    return out.scatter_(1, _index(order, x), x)


def in_order(xs: Sequence[Tensor], order: Tensor, tiling: Tiling) -> list[Tensor]:
    return [x.gather(1, _index(order, x)) for x in xs]


def tile_in_order(
    xs: Sequence[Tensor], order: Tensor, tiling: Tiling, other: Tensor, are_queries: bool
) -> tuple[Sequence[Tensor], Sequence[Tensor], list[Tensor]]:
    """The means of the tiles in `order`, their spreads and, unless `xs` are the queries, `xs` in that order.

    `xs` is q, or k and v, and the spreads are their fields of `Spreads`. Logits are taken with a few of the `other`
    side's video tokens.
    """
    xs = in_order(xs, order, tiling)
    means = block_means(xs, tiling).chunk(len(xs))
    offsets = [tiling.video_of(x - spread(mean, tiling)) for x, mean in zip(xs, means, strict=True)]
    probes = other[:, sample_places(other.shape[1], PROBES, other.device)].to(means[0].dtype)
    if are_queries:  # what all keys share changes no softmax
        probes = probes - probes.mean(1, keepdim=True)
    offsets[0] = torch.einsum("bthd,bphd->bthp", offsets[0], probes) * (PROBES * other.shape[-1]) ** -0.5
    sizes = tile_sizes(tiling, order.device)
    spreads = [(tile_sums(x.square().sum(3), tiling).mT / sizes).sqrt() for x in offsets]
    if are_queries:
        each = F.pad(offsets[0].norm(dim=3).mT, (0, -tiling.video_tokens % TILE_TOKENS))
        spreads.insert(0, each.unflatten(2, (-1, TILE_TOKENS)))
    return [mean.to(xs[0].dtype) for mean in means], spreads, [] if are_queries else xs


def grads_from_order(
    grads: Sequence[Tensor], mean_grads: Tensor, order: Tensor, tiling: Tiling, outs: Sequence[Tensor]
) -> None:
    """Fill `outs` with the gradients of some tensors, from those of their copies in `order` and of their means."""
    mean_grads = mean_grads / tile_sizes(tiling, order.device)[:, None, None]
    for grad, mean_grad, out in zip(grads, mean_grads.chunk(len(grads)), outs, strict=True):
        write_back((grad + spread(mean_grad, tiling)).to(out.dtype), order, out)

"""Grouping: an order of each head's tokens in which every run of 64 is alike."""

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, implementation, without_autocast
from vsa_backend.ops.checks import check_alike
from vsa_backend.tiles import Tiling


def group_tokens(q: Tensor, k: Tensor, *, backend: str = "auto") -> Tensor:
    """The order that `grouped` mode cuts into tiles: each run of 64 holds tokens with like queries and like keys.

    A head's order depends on its own q and k alone, and is the same on every call. It has no gradient. The two
    backends round differently, so they give different orders of the same quality.

    Args:
        q, k: [batch, tokens, heads, head_dim], video tokens only.

    Returns:
        int32 [batch, heads, tokens]. Each row is a permutation, and tile j holds `row[64 * j : 64 * j + 64]`.

    Raises:
        ValueError: if q and k differ in shape, dtype or device.

    Example:
        >>> q, k = torch.randn(2, 1, 200, 2, 64)
        >>> group_tokens(q, k)[0, 0].sort().values.tolist() == list(range(200))
        True
    """
    check_alike(q=q, k=k)
    return _group(q.detach(), k.detach(), choose_backend(backend, q.device, q.dtype, q.shape[-1]))


def order_of(q: Tensor, k: Tensor, text_tokens: int, text_first: bool, side: str, backend: str) -> Tensor:
    """The order of the "queries", the "keys" or "both": the video is grouped, and any text stays where it is."""
    queries, keys = (Tiling((x.shape[1] - text_tokens,), text_tokens, text_first) for x in (q, k))
    order = _group(queries.video_of(q.detach()), keys.video_of(k.detach()), backend, side)
    if not text_tokens:
        return order
    tiling = keys if side == "keys" else queries
    text = torch.arange(tiling.text.start, tiling.text.stop, dtype=order.dtype, device=order.device)
    parts = order + tiling.video.start, text.expand(*order.shape[:2], -1)
    return torch.cat(parts[::-1] if text_first else parts, -1)


@torch.library.custom_op("vsa::group_tokens", mutates_args=())
def _group(q: Tensor, k: Tensor, backend: str, side: str = "both") -> Tensor:
    with without_autocast(q.device):
        return implementation(backend).group_tokens(q, k, side)


@_group.register_fake
def _(q: Tensor, k: Tensor, backend: str, side: str = "both") -> Tensor:
    batch, tokens, heads, _ = (k if side == "keys" else q).shape
    return q.new_empty((batch, heads, tokens), dtype=torch.int32)

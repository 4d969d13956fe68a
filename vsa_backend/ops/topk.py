"""Choosing tiles: exactly k a row, ties to the lower index, with no gradient."""

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, implementation
from vsa_backend.ops.checks import checked_k, describe
from vsa_backend.selection import Selection, equal_rows


def topk_select(scores: Tensor, k: int, *, backend: str = "auto") -> Selection:
    """The k best of each row.

    Args:
        scores: [..., query tiles, key tiles], compared in fp32. NaN counts as -inf, and ties go to the lower index.
        k: how many to keep in each row.
        backend: "triton", "torch" or "auto".

    Returns:
        A `Selection` whose indices ascend.

    Raises:
        ValueError: if k is not from 1 to the number of key tiles.

    Example:
        >>> topk_select(torch.tensor([[3.0, 1.0, 2.0]]), 2).indices.tolist()
        [[0, 2]]
    """
    if scores.ndim == 0 or not scores.is_floating_point():
        raise ValueError(f"scores must be a float tensor [..., key tiles], got {describe(scores)}")
    tiles = scores.shape[-1]
    indices = _top_k(scores.detach().float(), checked_k(k, tiles), choose_backend(backend, scores.device))
    return equal_rows(indices, tiles)


def topk_mask(scores: Tensor, k: int, *, backend: str = "auto") -> Tensor:
    """What `topk_select` keeps, as a mask.

    Args:
        scores, k, backend: as in `topk_select`.

    Returns:
        A bool tensor shaped like `scores`.

    Raises:
        ValueError: if k is not from 1 to the number of key tiles.

    Example:
        >>> topk_mask(torch.tensor([3.0, 1.0, 2.0]), 2).tolist()
        [True, False, True]
    """
    return topk_select(scores, k, backend=backend).to_mask()


def best_indices(scores: Tensor, k: int, backend: str) -> Tensor:
    return implementation(backend).top_k(scores, k)


_top_k = torch.library.custom_op("vsa::top_k", best_indices, mutates_args=())


@_top_k.register_fake
def _(scores: Tensor, k: int, backend: str) -> Tensor:
    return scores.new_empty((*scores.shape[:-1], k), dtype=torch.int32)

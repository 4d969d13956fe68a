"""A learned indexer's selection, after DeepSeek's sparse attention (arXiv 2512.02556)."""

import math

import torch
from torch import Tensor

from vsa_backend.ops.backend import choose_backend, without_autocast
from vsa_backend.ops.checks import check_alike, check_shape, describe
from vsa_backend.ops.topk import best_indices
from vsa_backend.selection import Selection

_WIDEST = 256  # channels of an index head that the kernel holds
_CHUNK_ELEMENTS = 2**24  # of the torch backend's products


def indexer_topk(
    queries: Tensor,
    keys: Tensor,
    weights: Tensor,
    k: int,
    *,
    offsets: Tensor | None = None,
    causal: bool = False,
    backend: str = "auto",
) -> tuple[Selection, Tensor]:
    """Each query's k best keys by `sum_h weights[i, h] * relu(queries[i, h] . keys[j]) / sqrt(dim)`.

    Args:
        queries: [batch, queries, index heads, dim].
        keys: [batch, keys, dim], shared by the index heads.
        weights: [batch, queries, index heads].
        offsets: integers [sequences + 1] that rise from 0 to the length: where packed sequences begin.
            A query chooses only within its own sequence.
        causal: query i chooses only among keys up to i.

    Returns:
        The selection [batch, queries, k], whose indices ascend and count from the first of all keys, and the fp32
        softmax over its scores. A short row is padded with -1 and 0. Neither has a gradient.

    Raises:
        ValueError: if the shapes do not agree, or `offsets` do not rise from 0 to the length.

    Example:
        >>> queries, keys, weights = torch.randn(1, 9, 4, 32), torch.randn(1, 9, 32), torch.randn(1, 9, 4)
        >>> indexer_topk(queries, keys, weights, 3, causal=True)[0].indices[0, 1].tolist()
        [0, 1, -1]
    """
    check_alike(queries=queries)
    batch, length, heads, dim = queries.shape
    if keys.ndim != 3 or keys.dtype != queries.dtype or keys.numel() == 0 or dim > _WIDEST:
        raise ValueError(
            f"keys must be [batch, keys, dim] in {queries.dtype}, with dim at most {_WIDEST}, got {describe(keys)}"
        )
    key_count = length if causal or offsets is not None else keys.shape[1]
    meaning = "[batch, keys, dim], with a key for each query if causal or packed"
    check_shape("keys", keys, (batch, key_count, dim), meaning, queries.device)
    check_shape("weights", weights, (batch, length, heads), "[batch, queries, index heads]", queries.device)
    if isinstance(k, bool) or not isinstance(k, int | torch.SymInt) or k < 1:
        raise ValueError(f"k must be a positive integer, got {k!r}")

    starts, ends = _ranges(length, key_count, offsets, causal, queries.device)
    backend = choose_backend(backend, queries.device)
    indices, probabilities = _index(
        queries.detach(), keys.detach(), weights.detach().float(), starts, ends, k, backend
    )
    counts = (ends - starts).clamp(max=k).repeat(batch, 1)
    return Selection(indices, counts, key_count), probabilities


def indexer_scores(queries: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
    """All scores, [batch, queries, keys], with gradients."""
    products = torch.einsum("bihd,bjd->bihj", queries, keys).relu()
    return torch.einsum("bih,bihj->bij", weights, products) * queries.shape[-1] ** -0.5


def _ranges(
    queries: int, keys: int, offsets: Tensor | None, causal: bool, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For each query, the first key that it may choose and the one past its last."""
    position = torch.arange(queries, dtype=torch.int32, device=device)
    if offsets is None:
        return torch.zeros_like(position), position + 1 if causal else torch.full_like(position, keys)
    rule = f"offsets must be integers [sequences + 1] that rise from 0 to {queries}"
    if offsets.ndim != 1 or len(offsets) < 2 or offsets.is_floating_point():
        raise ValueError(f"{rule}, got {describe(offsets)}")
    # Reading them on a GPU would stall it. There they are forced into order, so that no read leaves the keys.
    if offsets.is_cpu and (offsets[0] != 0 or offsets[-1] != queries or (offsets.diff() < 0).any()):
        raise ValueError(f"{rule}, got {offsets.tolist()}")
    offsets = offsets.to(position).clamp(0, keys).cummax(0).values
    sequence = torch.searchsorted(offsets[1:-1], position, right=True)
    starts = offsets[sequence]
    return starts, torch.maximum(starts, position + 1) if causal else offsets[sequence + 1]


@torch.library.custom_op("vsa::indexer_topk", mutates_args=())
def _index(
    queries: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k: int, backend: str
) -> tuple[Tensor, Tensor]:
    if backend == "triton":
        from vsa_backend.kernels.selection import indexer

        return indexer.indexer_topk(queries, keys, weights, starts, ends, k)
    indices, probabilities = _outputs(queries, keys, weights, starts, ends, k)
    indices.fill_(-1)
    probabilities.zero_()
    key, width = torch.arange(keys.shape[1], device=keys.device), min(k, keys.shape[1])
    step = max(1, _CHUNK_ELEMENTS // (len(keys) * len(key) * queries.shape[2]))
    for first in range(0, len(starts), step):
        rows = slice(first, first + step)
        with without_autocast(keys.device):
            scores = indexer_scores(queries[:, rows].float(), keys.float(), weights[:, rows])
        # Count keys from each row's start, so that those it may not choose come last, and lose every tie.
        shifted = key + starts[rows, None]
        scores = scores.gather(-1, shifted.clamp(max=len(key) - 1).expand_as(scores))
        scores.masked_fill_(shifted >= ends[rows, None], -math.inf)
        best = best_indices(scores, width, "torch")
        chosen = best + starts[rows, None]
        indices[:, rows, :width] = torch.where(chosen < ends[rows, None], chosen, -1)
        probabilities[:, rows, :width] = scores.gather(-1, best.long()).softmax(-1)
    return indices, probabilities


def _outputs(
    queries: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, k: int, *_: object
) -> tuple[Tensor, Tensor]:
    shape = *queries.shape[:2], k
    return starts.new_empty(shape), weights.new_empty(shape)


_index.register_fake(_outputs)

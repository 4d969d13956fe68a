"""Scoring cubes by their means, and taking the best of each row."""

import math

from torch import Tensor

from vsa_backend.tiles import Tiling
from vsa_backend.torch_backend.mean import tile_sizes


def tile_scores(q_mean: Tensor, k_mean: Tensor, keys: Tiling, by_size: bool) -> Tensor:
    """[batch, heads, query tiles, key tiles]: the means' logits, plus the log of the key tile's size if `by_size`."""
    scores = (q_mean.transpose(1, 2) @ k_mean.permute(0, 2, 3, 1)).mul_(q_mean.shape[-1] ** -0.5)
    return scores.add_(tile_sizes(keys, scores.device).log()) if by_size else scores


def top_k(scores: Tensor, k: int) -> Tensor:
    """int32 [..., k], ascending. NaN counts as -inf, and ties go to the lower index."""
    order = scores.masked_fill(scores.isnan(), -math.inf).argsort(descending=True, stable=True)
    return order[..., :k].sort().values.int().contiguous()

"""One layer's learned choice of tiles, after DeepSeek's sparse attention (arXiv 2512.02556)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vsa_backend.attention import Selector
from vsa_backend.models.weights.modules import LayerModules, compute_dtype, head_shape
from vsa_backend.ops.backend import without_autocast
from vsa_backend.ops.indexer import indexer_scores, indexer_topk
from vsa_backend.selection import Selection
from vsa_backend.tiles import TILE_TOKENS, Shape, Tiling
from vsa_backend.torch_backend.mean import tile_sizes

# Both are part of the stored format.
_LEARNED_HEADS = 2
_LEARNED_CHANNELS = 31  # 32 with the channel for the tile's size, which keeps the kernel's loads aligned

_INDEX_HEADS = 2 + _LEARNED_HEADS


class Indexer(nn.Module):
    """A separate indexer for each attention head, which reads the tile means.

    Since x = relu(x) - relu(-x), two index heads carry the score of `pooled` mode: scale * q_mean . k_mean +
    log(key tile's size). The others are learned and start with no weight, so a new indexer selects by that score.
    """

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)  # its own: a user's seed gives the same video either way

        def projection(inputs: int, outputs: int) -> Tensor:
            return torch.randn(heads, inputs, outputs, generator=generator, device="cpu") * head_dim**-0.5

        # The inputs are a tile's mean and its log size, and for a query tile a constant.
        self.to_queries = nn.Parameter(0.3 * projection(head_dim + 2, _LEARNED_HEADS * _LEARNED_CHANNELS))
        self.to_keys = nn.Parameter(projection(head_dim + 1, _LEARNED_CHANNELS))
        self.to_weights = nn.Parameter(projection(head_dim + 2, _INDEX_HEADS).zero_())

    def forward(
        self,
        q_mean: Tensor,
        k_mean: Tensor,
        grid: Shape,
        top_k: int,
        by_size: bool,
        backend: str,
        first_head: int = 0,
    ) -> Selection:
        """A `Selector` that counts a tile's size in either mode. A rank may hold only the heads from `first_head`."""
        with torch.no_grad():
            queries, keys, weights = self._operands(q_mean, k_mean, grid, first_head)
        if backend == "triton":  # in fp32 the kernel would do three times the work
            queries, keys = queries.half(), keys.half()
        selection, _ = indexer_topk(queries, keys, weights, top_k, backend=backend)
        rows = q_mean.shape[0], q_mean.shape[2]
        return Selection(selection.indices.unflatten(0, rows), selection.counts.unflatten(0, rows))

    def scores(self, q_mean: Tensor, k_mean: Tensor, grid: Shape) -> Tensor:
        """What `forward` takes the best of, with gradients: fp32 [batch, heads, query tiles, key tiles]."""
        with without_autocast(q_mean.device):
            return indexer_scores(*self._operands(q_mean, k_mean, grid, 0)).unflatten(0, (len(q_mean), -1))

    def _operands(
        self, q_mean: Tensor, k_mean: Tensor, grid: Shape, first_head: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and weights of `indexer_topk`, with the attention heads folded into the batch."""
        batch, tiles, heads, dim = q_mean.shape
        own = slice(first_head, first_head + heads)
        log_size = (tile_sizes(Tiling(grid), q_mean.device) / TILE_TOKENS).log()
        extra = F.pad(log_size[:, None], (0, 1), value=1.0).expand(batch, heads, tiles, 2)
        q, k = (torch.cat([mean.transpose(1, 2).float(), extra], -1) for mean in (q_mean, k_mean))
        # Centred keys leave every query some positive products, so no relu can die.
        k = k[..., :-1] - k[..., :-1].mean(2, keepdim=True)
        with without_autocast(q.device):
            learned_queries = q @ self.to_queries[own].float()
            learned_keys = k @ self.to_keys[own].float()
            weights = q @ self.to_weights[own].float() * dim**-0.5  # unscaled, they overshoot in training

        # Channels: the mean, the log size, then the learned ones.
        keys = torch.cat([k, learned_keys], -1)
        queries = keys.new_zeros(batch, heads, tiles, _INDEX_HEADS, keys.shape[-1])
        plain = F.pad(q[..., :dim], (0, 1), value=math.sqrt(dim))
        queries[..., 0, : dim + 1] = plain
        queries[..., 1, : dim + 1] = -plain
        queries[..., 2:, dim + 1 :] = learned_queries.unflatten(-1, (_LEARNED_HEADS, -1))
        weights[..., 0] += 1
        weights[..., 1] -= 1
        weights = weights * math.sqrt(keys.shape[-1] / dim)  # the op scales by all the channels
        return queries.flatten(0, 1), keys.flatten(0, 1), weights.flatten(0, 1)


def _new_indexer(attn: Any, family: object, device: torch.device) -> Indexer:
    return Indexer(*head_shape(attn)).to(device, compute_dtype(attn))


INDEXERS = LayerModules("indexers", "vsa_indexer", _new_indexer)


def selector_of(attn: Any, first_head: int) -> Selector | None:
    """This layer's indexer, if it has one, for a rank that holds the heads from `first_head` on."""
    indexer = getattr(attn, INDEXERS.attribute, None)
    return None if indexer is None else partial(indexer, first_head=first_head)

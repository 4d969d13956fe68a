"""The stages of attention in plain PyTorch, for any device. They define what the kernels of the same names compute."""

from vsa_backend.torch_backend.attention import dense, dense_backward, dense_int8, sparse, sparse_backward
from vsa_backend.torch_backend.corrections import add_correction_grads, covariance, score_and_bias
from vsa_backend.torch_backend.grouping import group_tokens
from vsa_backend.torch_backend.mean import add_mean_grads, block_means
from vsa_backend.torch_backend.ranking import keep_best, rank_pairs, row_lengths
from vsa_backend.torch_backend.reorder import grads_from_order, in_order, tile_in_order
from vsa_backend.torch_backend.sampling import sample_errors
from vsa_backend.torch_backend.selection import tile_scores, top_k

__all__ = [
    "add_correction_grads", "add_mean_grads", "block_means", "covariance", "dense", "dense_backward", "dense_int8",
    "grads_from_order", "group_tokens", "in_order", "keep_best", "rank_pairs", "row_lengths", "sample_errors",
    "score_and_bias", "sparse", "sparse_backward", "tile_in_order", "tile_scores", "top_k",
]  # fmt: skip

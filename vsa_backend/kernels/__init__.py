"""The stages of attention as Triton kernels. `torch_backend` has the same names, and says what each computes."""

from vsa_backend.kernels.attention.backward import dense_backward, sparse_backward
from vsa_backend.kernels.attention.corrections import add_correction_grads, covariance, score_and_bias
from vsa_backend.kernels.attention.forward import dense, dense_int8, sparse
from vsa_backend.kernels.selection.ranking import keep_best, rank_pairs, row_lengths
from vsa_backend.kernels.selection.sampling import sample_errors
from vsa_backend.kernels.selection.scores import tile_scores
from vsa_backend.kernels.tiling.grouping import group_tokens
from vsa_backend.kernels.tiling.mean import add_mean_grads, block_means
from vsa_backend.kernels.tiling.reorder import grads_from_order, in_order, tile_in_order
from vsa_backend.kernels.topk import top_k

__all__ = [
    "add_correction_grads", "add_mean_grads", "block_means", "covariance", "dense", "dense_backward", "dense_int8",
    "grads_from_order", "group_tokens", "in_order", "keep_best", "rank_pairs", "row_lengths", "sample_errors",
    "score_and_bias", "sparse", "sparse_backward", "tile_in_order", "tile_scores", "top_k",
]  # fmt: skip

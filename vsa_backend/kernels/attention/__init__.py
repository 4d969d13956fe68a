"""Sparse and dense attention, forward and backward, from one loop."""

from vsa_backend.kernels.attention.backward import dense_backward, sparse_backward
from vsa_backend.kernels.attention.forward import dense, dense_in_eight_bits, sparse

__all__ = ["dense", "dense_backward", "dense_in_eight_bits", "sparse", "sparse_backward"]

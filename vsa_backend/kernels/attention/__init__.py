"""Sparse and dense attention, forward and backward, from one loop."""

from vsa_backend.kernels.attention.backward import dense_backward, sparse_backward
from vsa_backend.kernels.attention.forward import dense, sparse

__all__ = ["dense", "dense_backward", "sparse", "sparse_backward"]

"""Kernels that do in one pass the norms and elementwise work between a model's products."""

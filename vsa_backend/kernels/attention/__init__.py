"""Sparse and dense attention, forward and backward, from one loop."""

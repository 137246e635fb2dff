"""Numba kernels of the branch-and-bound search for counterfactuals."""

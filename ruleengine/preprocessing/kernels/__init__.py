"""Numba kernels for preprocessing."""

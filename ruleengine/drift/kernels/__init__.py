"""Numba kernels that count rows in bins."""

"""Numba kernels of online learning."""

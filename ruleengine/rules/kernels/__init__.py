"""Numba kernels that index, search and update rule bases, as functions on plain arrays."""

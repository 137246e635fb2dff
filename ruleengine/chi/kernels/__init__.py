"""Numba kernels of the Chi learner."""

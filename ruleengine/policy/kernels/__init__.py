"""Numba kernels that evaluate a policy."""

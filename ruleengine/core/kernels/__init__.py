"""Numba kernels that every model kind uses."""

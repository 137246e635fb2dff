"""Compilation of numba kernels, and the primitives that all kernels share."""

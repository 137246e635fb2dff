"""The numba kernels that evaluate an additive model."""

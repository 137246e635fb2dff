"""The numba kernels that boost the tables of an additive model."""

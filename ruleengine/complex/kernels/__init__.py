"""Compiled kernels of the complex fuzzy model."""

"""Numba kernels of the automatic search for compact rule bases."""

"""Compiled JSON decoding and encoding for the common request shapes, without the GIL.

The kernels accept nothing that a JSON library rejects, and defer any other input to the library.
"""

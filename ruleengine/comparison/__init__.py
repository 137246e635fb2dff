"""Comparison of two models of any kind, A and B, on the same labeled rows."""

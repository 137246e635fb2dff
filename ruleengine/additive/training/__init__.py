"""Batch training of an additive model."""

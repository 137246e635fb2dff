"""Online learning of an additive model."""

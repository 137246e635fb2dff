"""Decoders for request bodies and encoders for responses."""

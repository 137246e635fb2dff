"""Codecs for the messages and tensors of the Open Inference Protocol (V2)."""

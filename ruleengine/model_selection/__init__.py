"""Validation splits and model evaluation."""

"""Converts learning and editing requests to commits."""

"""Collects the workers' metrics and exposes them to Prometheus."""

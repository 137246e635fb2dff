"""Locust scenarios. See `python -m loadtest --help` for usage."""

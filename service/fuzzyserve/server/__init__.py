"""Starts the service: its workers, and an embedded Redis if no Redis URL is set."""

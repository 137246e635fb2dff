"""Publishes the counts of served values to Redis, and reports their drift."""

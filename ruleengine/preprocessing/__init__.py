"""Converts a caller's data to a schema and to encoded rows."""

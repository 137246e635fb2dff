"""Readers for data files, and the CSV writer for predictions."""

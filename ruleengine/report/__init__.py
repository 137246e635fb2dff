"""Describes a model to people: the HTML report, and the data behind the console."""

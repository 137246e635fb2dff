"""Counterfactuals: the smallest change to an example that gives it another decision."""

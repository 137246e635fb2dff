"""The search for counterfactuals in an additive model."""

"""Decides whether Chi's method is worth training, and whether it is clearly better."""

import math

from ruleengine.core.manifest import HoldoutSummary, Manifest

_MIN_INTERACTION_GAIN = 0.15
_MAX_LOW_DIMENSION_FEATURES = 6
_MARGIN = 1.5  # in standard errors


def _compute_variance(summary: HoldoutSummary) -> float:
    """Return the variance of the accuracy, smoothed so that it is never 0."""
    error_rate = ((1 - summary["accuracy"]) * summary["rows"] + 1) / (summary["rows"] + 2)
    return error_rate * (1 - error_rate) / summary["rows"]


def should_try_chi(additive: Manifest) -> bool:
    """Return whether the classes may have borders that tables of three features cannot follow.

    Such data has over two classes, shows strong interactions, or has so few features that fine
    cells have examples.
    """
    summary = additive.training_info.get("held_out")
    if not summary or 1 - summary["accuracy"] <= _MARGIN * math.sqrt(_compute_variance(summary)):
        return False
    has_interactions = additive.training_info.get("interaction_gain", 0) >= _MIN_INTERACTION_GAIN
    is_low_dimensional = len(additive.features) <= _MAX_LOW_DIMENSION_FEATURES
    return len(additive.classes) > 2 or has_interactions or is_low_dimensional


def is_clearly_better(candidate: Manifest, incumbent: Manifest) -> bool:
    """Return whether `candidate` is significantly more accurate, and no worse by the metric."""
    first, second = (manifest.training_info.get("held_out") for manifest in (candidate, incumbent))
    if not first or not second:
        return False
    standard_error = math.sqrt(_compute_variance(first) + _compute_variance(second))
    is_worse = first["metric"] == second["metric"] and first["score"] < second["score"]
    return first["accuracy"] - second["accuracy"] > _MARGIN * standard_error and not is_worse

"""Decides whether a rollout's candidate is clearly worse than the active version."""

from collections import Counter

import numpy as np

from fuzzyserve.serving.comparison import count_error_differences
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.rollouts import LearningTotals
from ruleengine.metrics.confidence_sequence import MAX_DIFFERENCE, compute_histogram, exceeds_mean

_MAX_EXCESS_ERROR_RATE = 0.01
# Scaled to the largest difference that the test allows, which makes it most sensitive.
_ERROR_DIFFERENCES = MAX_DIFFERENCE * np.array([-1.0, 0.0, 1.0])
_ERROR_HISTOGRAMS = np.array([compute_histogram(value) for value in _ERROR_DIFFERENCES[:, None]])


def find_regression(store: ModelStore, name: str) -> str | None:
    """Return how the candidate of a model's rollout is clearly worse, or `None`."""
    return describe_regression(*store.rollouts.read_results(name))


def describe_regression(counts: Counter[str], totals: LearningTotals) -> str | None:
    return describe_loss_regression(totals) or describe_error_regression(counts)


def describe_loss_regression(totals: LearningTotals) -> str | None:
    difference = totals.compute_loss_difference()
    if difference is None or difference["low"] <= 0:
        return None
    return (
        f"the candidate's log loss is {difference['mean']:.3g} higher than the active version's on "
        f"{totals.label_count:,} labels (95% interval {difference['low']:.2g} to "
        f"{difference['high']:.2g})"
    )


def describe_error_regression(counts: Counter[str]) -> str | None:
    example_counts = np.array(count_error_differences(counts), np.float64)
    if not example_counts[-1] or not exceeds_mean(
        example_counts @ _ERROR_HISTOGRAMS,
        float(example_counts @ _ERROR_DIFFERENCES),
        MAX_DIFFERENCE * _MAX_EXCESS_ERROR_RATE,
    ):
        return None
    return (
        f"the candidate rejects {counts['candidate:errors']:,} of {counts['examples']:,} examples, "
        f"and the active version {counts['active:errors']:,}"
    )

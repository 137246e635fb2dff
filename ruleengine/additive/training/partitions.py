"""Chooses each feature's peaks, and the coarser axes that tables of several features use."""

import numpy as np

from ruleengine.additive.settings import Axis
from ruleengine.core.features import ContinuousFeature, Feature, make_strong_partition
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import Float64Array, Int64Array


def _select_quantiles(masses: Float64Array, count: int, margin: float) -> Int64Array:
    """Return up to `count` indices of `masses`, which are evenly spaced in cumulative mass.

    The mass is capped, so that a frequent value does not absorb most of the indices.
    """
    if len(masses) <= count:
        return np.arange(len(masses))
    for _ in range(4):
        masses = np.minimum(masses, masses.sum() / count)
    masses = masses + masses.mean() / 8  # rare values need peaks too
    targets = np.linspace(margin, 1 - margin, count) * masses.sum()
    return np.unique(masses.cumsum().searchsorted(targets).clip(max=len(masses) - 1))


def fit_peaks(feature: Feature, values: Float64Array, max_peaks: int) -> Feature:
    """Return a continuous `feature` with peaks at quantiles of `values`; any other unchanged."""
    if not isinstance(feature, ContinuousFeature):
        return feature
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    peaks = distinct_values[_select_quantiles(counts.astype(np.float64), max_peaks, 0.0)].tolist()
    # Rounding to the displayed digits makes the ranges in reasons exact.
    peaks = sorted(set(map(float, format_distinct(peaks or [feature.low]))))
    return feature.with_labels(make_strong_partition(make_label_names(len(peaks)), peaks))


def coarsen_axis(feature: Feature, axis: Axis, masses: Float64Array, max_members: int) -> Axis:
    """Return an axis with some of the members of `axis`.

    `masses` has the number of training rows for each peak or category of `feature`.
    """
    members = np.arange(len(masses)) if axis.members is None else np.array(axis.members)
    if isinstance(feature, ContinuousFeature):
        if len(members) <= max_members:
            return axis
        member_masses = np.add.reduceat(masses, members)
        members = members[_select_quantiles(member_masses, max_members, 0.01)]
    else:
        members = np.sort(members[(-masses[members]).argsort(kind="stable")[:max_members]])
    return Axis(axis.feature_index, tuple(members.tolist()))

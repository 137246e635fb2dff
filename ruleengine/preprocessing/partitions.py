"""Uniform and quantile fuzzy partitions of a continuous feature."""

from typing import Literal

import numpy as np

from ruleengine.core.features import ContinuousFeature, make_strong_partition
from ruleengine.utils.typing import Float64Array

_MAX_MEAN_REPEATS = 100  # repeat counts with a higher mean are scaled down to it
_LABEL_NAMES_BY_COUNT = {
    1: ["typical"],
    2: ["low", "high"],
    3: ["low", "medium", "high"],
    4: ["low", "medium low", "medium high", "high"],
    5: ["very low", "low", "medium", "high", "very high"],
    6: ["very low", "low", "medium low", "medium high", "high", "very high"],
    7: ["very low", "low", "medium low", "medium", "medium high", "high", "very high"],
}

type PartitionStrategy = Literal["uniform", "quantile"]


def make_label_names(label_count: int) -> list[str]:
    return _LABEL_NAMES_BY_COUNT.get(label_count) or [
        f"level {level} of {label_count}" for level in range(1, label_count + 1)
    ]


def partition_feature(
    feature: ContinuousFeature,
    values: Float64Array,
    repeat_counts: Float64Array,
    label_count: int,
    strategy: PartitionStrategy,
) -> ContinuousFeature:
    """Return `feature` with up to `label_count` labels that cover its range.

    `repeat_counts` has the number of occurrences of each of the training `values`.
    """
    low, high = feature.low, feature.high
    if repeat_counts.max() > 1:
        scale = min(1, _MAX_MEAN_REPEATS * len(values) / repeat_counts.sum())
        values = values.repeat(np.ceil(repeat_counts * scale).astype(np.int64))
    sorted_values = np.sort(values) if strategy == "quantile" else values[:0]
    sorted_values = sorted_values[: sorted_values.searchsorted(np.nan)]  # NaN sorts last
    if len(sorted_values):
        sorted_values.clip(low, high, out=sorted_values)
        peaks = _compute_quantile_peaks(sorted_values, label_count, low, high)
    else:
        peaks = np.unique(np.linspace(low, high, label_count))
    return feature.with_labels(make_strong_partition(make_label_names(len(peaks)), peaks.tolist()))


def _compute_quantile_peaks(
    sorted_values: Float64Array, label_count: int, low: float, high: float
) -> Float64Array:
    quantiles = _compute_quantiles(sorted_values, label_count)
    quantiles[[0, -1]] = low, high
    peaks, multiplicities = np.unique(quantiles, return_counts=True)
    if len(peaks) == label_count:
        return peaks

    # Equal peaks are merged. The freed labels go first to the neighbors of each frequent value,
    # which would otherwise share its label, and then to quantiles of the remaining values.
    frequent_values = peaks[multiplicities > 1]
    next_indices = sorted_values.searchsorted(frequent_values, "right")
    previous_indices = sorted_values.searchsorted(frequent_values, "left") - 1
    neighbors = sorted_values.take(np.concatenate([next_indices, previous_indices]), mode="clip")
    selected_peaks = list(dict.fromkeys([*peaks, *neighbors]))[:label_count]
    free_count = label_count - len(selected_peaks)
    if free_count:
        remaining_values = sorted_values[~np.isin(sorted_values, selected_peaks)]
        if len(remaining_values):
            selected_peaks += list(_compute_quantiles(remaining_values, free_count + 2)[1:-1])
    return np.unique(selected_peaks)


def _compute_quantiles(sorted_values: Float64Array, quantile_count: int) -> Float64Array:
    """Return evenly spaced quantiles from the minimum to the maximum, linearly interpolated."""
    positions = np.linspace(0, len(sorted_values) - 1, quantile_count)
    lower_indices = positions.astype(np.int64)
    upper_indices = np.minimum(lower_indices + 1, len(sorted_values) - 1)
    lower, upper = sorted_values[lower_indices], sorted_values[upper_indices]
    quantiles: Float64Array = lower + (positions - lower_indices) * (upper - lower)
    return quantiles

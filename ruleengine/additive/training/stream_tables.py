"""Chooses the peaks and the tables of a model that starts from the first rows of a stream."""

from itertools import combinations

import numpy as np

from ruleengine.additive.settings import INTERCEPT_TABLE, Axis, Table
from ruleengine.additive.training.partitions import coarsen_axis, fit_peaks
from ruleengine.core.features import ContinuousFeature, Feature, count_terms, make_strong_partition
from ruleengine.core.scalars import MAX_MAGNITUDE
from ruleengine.preprocessing.partitions import make_label_names
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.utils.formatting import format_distinct
from ruleengine.utils.typing import Float64Array, Int64Array

_INNER_PEAK_COUNT = 15
_OUTER_PEAK_DISTANCES = np.array([0.5, 3.0])  # in multiples of the observed range
_PAIR_PEAK_COUNT = 8
_PAIR_CATEGORY_COUNT = 16
_MAX_PAIRS = 64
_MAX_PAIRED_FEATURES = 24
_BIN_COUNT = 4  # for each feature, in the test of dependence


def fit_stream_peaks(feature: Feature, values: Float64Array) -> Feature:
    """Return a continuous `feature` with peaks among `values` and, for later rows, beyond them."""
    feature = fit_peaks(feature, values, _INNER_PEAK_COUNT)
    if not isinstance(feature, ContinuousFeature):
        return feature
    peaks = [label.peak for label in feature.labels]
    distances = _OUTER_PEAK_DISTANCES * (peaks[-1] - peaks[0] or abs(peaks[0]) or 1.0)
    outer_peaks = np.concatenate([peaks[0] - distances[::-1], peaks[-1] + distances])
    outer_peaks = np.unique(outer_peaks.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE))
    peaks = sorted({*peaks, *map(float, format_distinct(outer_peaks.tolist()))})
    return feature.with_labels(make_strong_partition(make_label_names(len(peaks)), peaks))


def _find_member_indices(feature: Feature, values: Float64Array) -> Int64Array:
    """Return the index of the nearest peak or the category of each value; -1 if it is missing."""
    if not isinstance(feature, ContinuousFeature):
        return find_category_indices(feature, values)
    peaks = np.array([label.peak for label in feature.labels])
    return np.where(np.isnan(values), -1, ((peaks[:-1] + peaks[1:]) / 2).searchsorted(values))


def _make_pair_axis(feature: Feature, feature_index: int, masses: Float64Array) -> Axis:
    if not isinstance(feature, ContinuousFeature):
        return coarsen_axis(feature, Axis(feature_index), masses, _PAIR_CATEGORY_COUNT)
    observed_peaks = tuple(np.flatnonzero(masses).tolist())
    axis = Axis(feature_index, observed_peaks if len(observed_peaks) > 1 else None)
    return coarsen_axis(feature, axis, masses, _PAIR_PEAK_COUNT)


def _compute_dependence(bins: Int64Array, class_indices: Int64Array) -> float:
    """Return the chi-squared statistic of `bins` and the classes, less its degrees of freedom."""
    shape = (bins.max() + 1, class_indices.max() + 1)
    counts = np.bincount(bins * shape[1] + class_indices, minlength=np.prod(shape)).reshape(shape)
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(bins)
    return float((((counts - expected) ** 2 - expected) / (expected + 1)).sum())


def _select_pairs(bins: list[Int64Array], class_indices: Int64Array) -> list[tuple[int, int]]:
    """Return the pairs of features on whose `bins` the class depends most."""
    feature_indices = sorted(
        range(len(bins)), key=lambda index: -_compute_dependence(bins[index], class_indices)
    )
    pairs = list(combinations(sorted(feature_indices[:_MAX_PAIRED_FEATURES]), 2))
    if len(pairs) > _MAX_PAIRS:
        pairs.sort(
            key=lambda pair: (
                -_compute_dependence(bins[pair[0]] * _BIN_COUNT + bins[pair[1]], class_indices)
            )
        )
    return sorted(pairs[:_MAX_PAIRS])


def choose_stream_tables(
    features: list[Feature],
    columns: list[Float64Array],
    class_indices: Int64Array,
    max_conditions: int,
) -> tuple[Table, ...]:
    """Return the intercept, a table for each feature, and tables of pairs if those are allowed."""
    tables = [INTERCEPT_TABLE, *(Table((Axis(index),)) for index in range(len(features)))]
    if max_conditions < 2:
        return tuple(tables)
    axes, bins = [], []
    for feature_index, (feature, values) in enumerate(zip(features, columns, strict=True)):
        member_indices = _find_member_indices(feature, values)
        counts = np.bincount(member_indices + 1, minlength=count_terms(feature) + 1)
        axes.append(_make_pair_axis(feature, feature_index, counts[1:].astype(np.float64)))
        midpoint_ranks = (counts.cumsum() - counts / 2) / len(values)
        bins.append((_BIN_COUNT * midpoint_ranks[member_indices + 1]).astype(np.int64))
    tables += [
        Table((axes[first], axes[second])) for first, second in _select_pairs(bins, class_indices)
    ]
    return tuple(tables)

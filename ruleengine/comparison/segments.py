"""Finds the values of single features at which the models disagree unusually often."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ruleengine.comparison.records import PairedRecords
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.reasons import (
    format_category_condition,
    format_missing_condition,
    format_unseen_condition,
)
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_SEGMENTS = 10
_MAX_SEGMENTS_PER_FEATURE = 2
_MIN_SEGMENT_ROWS = 20
_MIN_DISAGREEMENTS = 5
_QUANTILES = (0.05, 0.2, 0.4, 0.6, 0.8, 0.95)

type _Binning = tuple[Int64Array, Callable[[int], str]]  # each row's bin, and a bin's text


@dataclass(frozen=True)
class Segment:
    text: str
    feature: str
    rows: int
    disagreement: float  # the fraction of its rows
    a_accuracy: float
    b_accuracy: float


def find_segments(records: PairedRecords, confidence: float) -> list[Segment]:
    """Return the sample's segments whose excess disagreement is significant, strongest first."""
    sample = records.sample_indices
    is_disagreement = records.is_disagreement[sample]
    rate = is_disagreement.mean()
    if rate in (0, 1):
        return []
    is_correct = [(model.y_pred == records.y_true)[sample] for model in (records.a, records.b)]
    candidates: list[tuple[float, Segment]] = []
    test_count = 0
    for feature, values in _iter_feature_columns(records):
        bins, format_bin = _discretize_values(feature, values)
        row_counts = np.bincount(bins)
        disagreements = np.bincount(bins, is_disagreement)
        is_tested = (row_counts >= _MIN_SEGMENT_ROWS) & (row_counts < len(sample))
        test_count += int(np.count_nonzero(is_tested))
        indices = np.flatnonzero(is_tested & (disagreements >= _MIN_DISAGREEMENTS))
        counts = row_counts[indices]
        variances = counts * rate * (1 - rate) * (1 - counts / len(sample))
        # Yates's correction, since a segment may expect very few disagreements.
        z_scores = (disagreements[indices] - counts * rate - 0.5) / np.sqrt(variances)
        for position in (-z_scores).argsort(kind="stable")[:_MAX_SEGMENTS_PER_FEATURE]:
            is_member = bins == indices[position]
            segment = Segment(
                format_bin(int(indices[position])),
                feature.input_name,
                int(counts[position]),
                *(float(flags[is_member].mean()) for flags in (is_disagreement, *is_correct)),
            )
            candidates.append((float(z_scores[position]), segment))
    min_z_score = -NormalDist().inv_cdf((1 - confidence) / max(test_count, 1))  # Bonferroni
    strongest = heapq.nlargest(_MAX_SEGMENTS, candidates, key=lambda candidate: candidate[0])
    return [segment for z_score, segment in strongest if z_score > min_z_score]


def _iter_feature_columns(records: PairedRecords) -> Iterator[tuple[Feature, Float64Array]]:
    """Yield each feature once. B's version is preferred, as it may know newer categories."""
    return iter(
        {
            feature.name: (feature, values)
            for model in (records.a, records.b)
            for feature, values in zip(
                model.model.manifest.features, model.sample_rows.T, strict=True
            )
        }.values()
    )


def _discretize_values(feature: Feature, values: Float64Array) -> _Binning:
    """The bin 0 has the missing values."""
    is_known = ~np.isnan(values)
    bins = np.zeros(len(values), np.int64)
    format_bin: Callable[[int], str] = str
    if is_known.any():
        known_values = values[is_known]
        if isinstance(feature, CategoricalFeature):
            known_bins, format_bin = _discretize_categories(feature, known_values)
        else:
            known_bins, format_bin = _discretize_numbers(feature, known_values)
        bins[is_known] = 1 + known_bins
    return (
        bins,
        lambda index: format_bin(index - 1) if index else format_missing_condition(feature.name),
    )


def _discretize_categories(feature: CategoricalFeature, values: Float64Array) -> _Binning:
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    category_indices = np.array(list(map(feature.table.find_encoded_index, distinct_values)))
    return (
        1 + category_indices[value_indices],
        lambda index: (
            format_category_condition(feature, index - 1)
            if index
            else format_unseen_condition(feature.name)
        ),
    )


def _discretize_numbers(feature: Feature, values: Float64Array) -> _Binning:
    edges = np.unique(np.quantile(values, _QUANTILES, method="lower"))
    bins = edges.searchsorted(values)

    def format_bin(index: int) -> str:
        members = values[bins == index]
        low, high = feature.format_values([float(members.min()), float(members.max())])
        return f"{feature.name} is {low}" + ("" if low == high else f" to {high}")

    return bins, format_bin

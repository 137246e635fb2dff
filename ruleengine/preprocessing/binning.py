"""Discretizes each feature into at most 63 bins, plus bin 0 for missing values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.preprocessing.kernels.binning import MAX_BINS, BinnedData, select_cut_points
from ruleengine.preprocessing.schema_inference import find_category_indices
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array

_MAX_CUT_CANDIDATES = 2048
_RARE_CATEGORY_THRESHOLD = 10  # categories with fewer rows may be pooled into one bin
_SIGNIFICANCE_Z_SCORE = 4.0
_PEAK_INSET_FRACTION = 0.4  # the fraction of a bin's rows between each peak and the nearer edge


class NumericBins(NamedTuple):
    """The bins of a continuous feature, each with a low and a high peak.

    The membership in a bin falls from 1 at its high peak to 0 at the next bin's low peak.
    """

    feature: ContinuousFeature
    low_peaks: list[float]
    high_peaks: list[float]

    @property
    def bin_count(self) -> int:
        return 1 + len(self.low_peaks)


class CategoricalBins(NamedTuple):
    feature: CategoricalFeature
    bin_by_category: Int64Array  # (category_count,)
    rare_bin_index: int  # the bin of rare and unseen categories; 0 if none are pooled

    @property
    def bin_count(self) -> int:
        return 1 + int(self.bin_by_category.max())


type FeatureBins = NumericBins | CategoricalBins


def discretize_dataset(
    features: Sequence[Feature], dataset: Dataset, class_count: int
) -> tuple[list[FeatureBins], BinnedData]:
    """Return the bins of each feature, and the bin index of each value in `dataset`."""
    feature_bins: list[FeatureBins] = []
    bin_columns = []
    class_indices = dataset.class_indices
    for feature, values in zip(features, np.ascontiguousarray(dataset.rows.T), strict=True):
        if isinstance(feature, ContinuousFeature):
            bins, bin_indices = _fit_numeric_bins(feature, values, class_indices, class_count)
        else:
            bins, bin_indices = _fit_categorical_bins(feature, values, class_indices, class_count)
        feature_bins.append(bins)
        bin_columns.append(bin_indices)
    return feature_bins, BinnedData(
        np.stack(bin_columns, axis=1),
        np.array([bins.bin_count for bins in feature_bins]),
        np.array([isinstance(bins, NumericBins) for bins in feature_bins]),
    )


def _count_classes_per_bin(
    bin_indices: Int64Array, class_indices: Int64Array, bin_count: int, class_count: int
) -> Float64Array:
    flat_indices = bin_indices * class_count + class_indices
    counts = np.bincount(flat_indices, minlength=bin_count * class_count)
    return counts.reshape(bin_count, class_count).astype(np.float64)


def _fit_numeric_bins(
    feature: ContinuousFeature, values: Float64Array, class_indices: Int64Array, class_count: int
) -> tuple[FeatureBins, UInt8Array]:
    row_indices = np.flatnonzero(~np.isnan(values))
    row_indices = row_indices[values[row_indices].argsort()]
    sorted_values = values[row_indices]
    bin_indices = np.zeros(len(values), np.uint8)
    if not len(row_indices):
        return NumericBins(feature, [feature.low], [feature.low]), bin_indices

    # Edges are offsets into `sorted_values`. Initially each distinct value has a bin.
    is_new_value = sorted_values[1:] != sorted_values[:-1]
    edges = np.flatnonzero(np.concatenate([[True], is_new_value, [True]]))
    if len(edges) > MAX_BINS:
        step = -(-len(edges) // _MAX_CUT_CANDIDATES)  # ceiling division
        edges = np.concatenate([edges[:-1:step], edges[-1:]])
        candidate_bins = np.repeat(np.arange(1, len(edges)), np.diff(edges))
        counts = _count_classes_per_bin(
            candidate_bins, class_indices[row_indices], len(edges), class_count
        )
        edges = edges[select_cut_points(counts.cumsum(axis=0), MAX_BINS - 1)]

    bin_sizes = np.diff(edges)
    bin_indices[row_indices] = np.repeat(np.arange(1, len(edges)), bin_sizes)
    insets = ((bin_sizes - 1) * _PEAK_INSET_FRACTION).astype(np.int64)
    low_peaks = sorted_values[edges[:-1] + insets]
    high_peaks = sorted_values[edges[1:] - 1 - insets]
    return NumericBins(feature, low_peaks.tolist(), high_peaks.tolist()), bin_indices


def _fit_categorical_bins(
    feature: CategoricalFeature, values: Float64Array, class_indices: Int64Array, class_count: int
) -> tuple[FeatureBins, UInt8Array]:
    category_count = len(feature.categories)
    shifted_indices = find_category_indices(feature, values) + 1  # 0 is missing
    counts = _count_classes_per_bin(shifted_indices, class_indices, category_count + 1, class_count)
    counts = counts[1:]
    category_sizes = counts.sum(axis=1)
    max_common_bins = MAX_BINS - 2  # without the missing bin and the rare bin
    rare_count = np.count_nonzero(category_sizes < _RARE_CATEGORY_THRESHOLD)

    bin_by_category = np.arange(1, category_count + 1)
    rare_bin_index = 0
    if category_count > max_common_bins or rare_count > _RARE_CATEGORY_THRESHOLD:
        common_indices = np.argsort(-category_sizes, kind="stable")[: category_count - rare_count]
        rare_bin_index = min(len(common_indices), max_common_bins) + 1
        bin_by_category[:] = rare_bin_index
        bin_by_category[common_indices[:max_common_bins]] = np.arange(1, rare_bin_index)
        if len(common_indices) > max_common_bins:
            # Categories with similar class distributions share a bin.
            ranks = _rank_by_class_distribution(counts[common_indices])
            if ranks is not None:
                bin_by_category[common_indices] = 1 + ranks * max_common_bins // len(common_indices)
    bin_indices = np.concatenate([[0], bin_by_category]).astype(np.uint8)[shifted_indices]
    return CategoricalBins(feature, bin_by_category, rare_bin_index), bin_indices


def _rank_by_class_distribution(counts: Float64Array) -> Int64Array | None:
    """Rank categories by the frequency of the class that varies most among them.

    `counts` is (category_count, class_count). Return `None` if the variation is not significant.
    """
    category_sizes = counts.sum(axis=1, keepdims=True)
    priors = counts.sum(axis=0) / category_sizes.sum()
    residuals = counts - category_sizes * priors
    chi_squared = (residuals**2 / (category_sizes * priors * (1 - priors) + 1e-9)).sum(axis=0)
    if chi_squared.max() < len(counts) + _SIGNIFICANCE_Z_SCORE * np.sqrt(2 * len(counts)):
        return None
    smoothed_sizes = category_sizes[:, 0] + _RARE_CATEGORY_THRESHOLD
    scores: Float64Array = residuals[:, chi_squared.argmax()] / smoothed_sizes
    return scores.argsort(kind="stable").argsort()

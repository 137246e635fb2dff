"""Converts sets of bins, given as bit masks, to rule conditions."""

import numpy as np

from ruleengine.core.features import CategorySet, Feature, LabelRange, make_strong_partition
from ruleengine.preprocessing.binning import CategoricalBins, FeatureBins, NumericBins
from ruleengine.rules.conditions import register_groups
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING
from ruleengine.utils.formatting import format_distinct

_MISSING_BIN_MASK = 1


def convert_bin_masks(bins: FeatureBins, bin_masks: list[int]) -> tuple[Feature, list[int]]:
    """Return the feature with the labels and groups that the masks need, and each mask's term."""
    if isinstance(bins, NumericBins):
        return _convert_numeric_masks(bins, bin_masks)
    conditions = [_make_category_condition(bins, mask) for mask in bin_masks]
    return register_groups(bins.feature, conditions)


def _convert_numeric_masks(bins: NumericBins, bin_masks: list[int]) -> tuple[Feature, list[int]]:
    feature, low_peaks, high_peaks = bins
    last_bin = len(low_peaks) - 1
    all_value_bits = (1 << len(low_peaks)) - 1
    bin_ranges = {}  # the first and the last bin of each mask that allows a non-missing value
    cuts: set[int] = set()  # cut i separates the bins i and i + 1
    for mask in bin_masks:
        value_bits = (mask >> 1) & all_value_bits
        if value_bits:
            first = (value_bits & -value_bits).bit_length() - 1
            last = value_bits.bit_length() - 1
            bin_ranges[mask] = (first, last)
            cuts |= {first - 1, last}
    cut_peaks: set[float] = set()
    for cut in cuts - {-1, last_bin}:
        cut_peaks.update((high_peaks[cut], low_peaks[cut + 1]))
    peaks = sorted(cut_peaks) or low_peaks[:1]
    label_by_peak = {peak: label for label, peak in enumerate(peaks)}

    def make_condition(mask: int) -> LabelRange | int:
        allows_missing = feature.missing and bool(mask & _MISSING_BIN_MASK)
        if mask not in bin_ranges:
            return MISSING
        first, last = bin_ranges[mask]
        if (first, last, allows_missing) == (0, last_bin, feature.missing):
            return ANY
        low = label_by_peak[low_peaks[first]] if first > 0 else 0
        high = label_by_peak[high_peaks[last]] if last < last_bin else len(peaks) - 1
        return LabelRange(low, high, allows_missing)

    labeled_feature = feature.with_labels(make_strong_partition(format_distinct(peaks), peaks))
    return register_groups(labeled_feature, list(map(make_condition, bin_masks)))


def _make_category_condition(bins: CategoricalBins, mask: int) -> CategorySet | int:
    allows_missing = bins.feature.missing and bool(mask & _MISSING_BIN_MASK)
    is_allowed = (mask >> bins.bin_by_category) & 1
    if is_allowed.all() and allows_missing == bins.feature.missing:
        return ANY
    # A set that includes the rare categories is expressed by the categories that it excludes.
    is_negated = bool(bins.rare_bin_index and (mask >> bins.rare_bin_index) & 1)
    indices = tuple(np.flatnonzero(is_allowed != is_negated).tolist())
    if len(indices) + allows_missing == 1 and not is_negated:
        return MISSING if allows_missing else FIRST_TERM + indices[0]
    return CategorySet(indices, is_negated, allows_missing)

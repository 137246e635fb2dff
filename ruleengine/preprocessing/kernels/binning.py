"""Selects the bin edges of a numeric column: at quantiles, and where class frequencies change."""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array, UInt8Array

MAX_BINS = 64  # including bin 0, which holds the missing values

_QUANTILE_COUNT = 16
_BALANCE_WEIGHT = 4.0  # the weight of splitting a large bin evenly, relative to separating classes


class BinnedData(NamedTuple):
    bins: UInt8Array  # (row_count, feature_count): bin indices
    bin_counts: Int64Array  # (feature_count,): the number of bins
    is_ordered: BoolArray  # (feature_count,): the feature is continuous


@inline
def _score_cut_points(
    cumulative_counts: Float64Array,
    cumulative_totals: Float64Array,
    start: int,
    end: int,
    max_bins: int,
    scores: Float64Array,
) -> None:
    """Score each cut between `start` and `end`: its chi-squared statistic plus a balance term."""
    for cut in range(start + 1, end):
        left_count = cumulative_totals[cut] - cumulative_totals[start]
        right_count = cumulative_totals[end] - cumulative_totals[cut]
        row_count = left_count + right_count
        chi_squared = 0.0
        for class_index in range(cumulative_counts.shape[1]):
            preceding_count = cumulative_counts[start, class_index]
            class_total = cumulative_counts[end, class_index] - preceding_count
            observed = cumulative_counts[cut, class_index] - preceding_count
            residual = observed - class_total * left_count / row_count
            chi_squared += residual * residual / (class_total + 1)
        scores[cut] = chi_squared * row_count**2 / ((left_count + 2) * (right_count + 2))
        scores[cut] += (
            _BALANCE_WEIGHT * max_bins * left_count * right_count / row_count
        ) / cumulative_totals[-1]


@kernel
def select_cut_points(cumulative_counts: Float64Array, max_bins: int) -> Int64Array:
    """Return the edges of up to `max_bins` bins, as indices into a column's distinct values.

    `cumulative_counts` is (value_count + 1, class_count): for each index, the number of rows of
    each class with a lower value. The result is (bin_count + 1,), from 0 to value_count.
    """
    end = len(cumulative_counts) - 1
    cumulative_totals = np.zeros(end + 1)
    for index in range(end + 1):  # `sum(axis=1)` takes seconds to compile
        for count in cumulative_counts[index]:
            cumulative_totals[index] += count
    is_cut = np.zeros(end + 1, np.bool_)
    scores = np.zeros(end + 1)
    is_cut[0] = is_cut[end] = True

    quantile_count = min(_QUANTILE_COUNT, max_bins // 2)
    for quantile_index in range(1, quantile_count):
        rank = cumulative_totals[end] * quantile_index / quantile_count
        is_cut[np.searchsorted(cumulative_totals, rank)] = True
    cuts = np.flatnonzero(is_cut)
    for index in range(1, len(cuts)):
        _score_cut_points(
            cumulative_counts, cumulative_totals, cuts[index - 1], cuts[index], max_bins, scores
        )

    # Greedily add the best cut, and rescore the two bins that it creates.
    for _ in range(min(max_bins, end) + 1 - len(cuts)):
        cut = int(scores.argmax())
        is_cut[cut] = True
        scores[cut] = 0.0
        start, stop = cut - 1, cut + 1
        while not is_cut[start]:
            start -= 1
        while not is_cut[stop]:
            stop += 1
        _score_cut_points(cumulative_counts, cumulative_totals, start, cut, max_bins, scores)
        _score_cut_points(cumulative_counts, cumulative_totals, cut, stop, max_bins, scores)
    return np.flatnonzero(is_cut)

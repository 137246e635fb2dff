"""A confidence interval for a mean difference that stays valid when it is checked continually.

Each bound inverts a mixture of betting martingales, so by Ville's inequality the probability that
it ever excludes the mean is at most its error rate. Unlike a normal approximation, that also
holds for skewed differences, as with a rare class. The proof needs differences within
`MAX_DIFFERENCE`; larger ones widen the interval once they have been observed.
"""

import math
from bisect import bisect_left

import numpy as np

from ruleengine.utils.typing import Float64Array

MAX_DIFFERENCE = 3.0  # the histogram clips larger ones; in log loss, it is a ratio of 20
BIN_COUNT = 65

_ERROR_RATE = 0.025  # of each bound
_BIN_VALUES = MAX_DIFFERENCE * np.sinh(np.linspace(-5, 5, BIN_COUNT)) / np.sinh(5)
# Large bets detect a difference early, and small ones narrow the interval later.
_BET_FRACTIONS = 0.95 / 2.0 ** np.arange(10)
_BET_WEIGHTS = 1 / np.arange(1, 11) ** 3
_LOG_BET_WEIGHTS = np.log(_BET_WEIGHTS / _BET_WEIGHTS.sum())
_RESOLUTION = 1e-6  # of a bound


def compute_histogram(differences: Float64Array) -> Float64Array:
    """Split each difference between its two nearest bins. Histograms can be added.

    The split preserves the mean, and by concavity it can only widen the interval.
    """
    positions = np.interp(differences, _BIN_VALUES, np.arange(BIN_COUNT))
    lower_bins = np.minimum(positions.astype(np.int64), BIN_COUNT - 2)
    upper_weights = positions - lower_bins
    histogram = np.zeros(BIN_COUNT)
    np.add.at(histogram, lower_bins, 1 - upper_weights)
    np.add.at(histogram, lower_bins + 1, upper_weights)
    return histogram


def compute_interval(histogram: Float64Array, total: float) -> tuple[float, float]:
    """Return the 95% interval of the mean. `total` is the sum of the unclipped differences."""
    return _compute_lower_bound(histogram, total), -_compute_lower_bound(histogram[::-1], -total)


def exceeds_mean(histogram: Float64Array, total: float, mean: float) -> bool:
    """Return whether the lower bound is above `mean`."""
    # Where clipping has raised the mean, the bound is lowered by as much.
    clipped_mean = mean + max(0, (histogram @ _BIN_VALUES - total) / histogram.sum())
    if not abs(clipped_mean) < MAX_DIFFERENCE:
        return bool(clipped_mean < 0)
    returns = (_BIN_VALUES - clipped_mean) / (MAX_DIFFERENCE + clipped_mean)
    log_wealths = np.log1p(np.outer(_BET_FRACTIONS, returns)) @ histogram
    return bool(np.logaddexp.reduce(log_wealths + _LOG_BET_WEIGHTS) >= -math.log(_ERROR_RATE))


def _compute_lower_bound(histogram: Float64Array, total: float) -> float:
    min_mean = min(0, total / histogram.sum()) - 2 * MAX_DIFFERENCE
    rejected_count = bisect_left(
        range(math.ceil((MAX_DIFFERENCE - min_mean) / _RESOLUTION)),
        True,
        key=lambda step: not exceeds_mean(histogram, total, min_mean + step * _RESOLUTION),
    )
    return round(min_mean + (rejected_count - 1) * _RESOLUTION, 6)

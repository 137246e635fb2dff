"""Scores with confidence intervals, alone and as the paired difference of two models.

Variances come from each row's influence on the score, which for the AUC is DeLong's method. That
costs one pass and, unlike a bootstrap, needs no random numbers.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ruleengine.metrics.scores import compute_log_losses
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float


class Statistic(NamedTuple):
    """A score, whose sampling error is the sum of its rows' `influences`."""

    estimate: float
    influences: Float64Array  # (row_count,)
    # For a score in [0, 1], its effective row count if the rows show no variance; otherwise 0.
    min_row_count: float = 0.0
    step: float = 0.0  # the effect of one more row on which two models differ

    def compute_interval(self, confidence: float) -> Interval:
        """Return Student's interval or, for a score in [0, 1], Wilson's at the effective size."""
        estimate, variance = self.estimate, _sum_squares(self.influences)
        if not self.min_row_count:
            margin = _compute_margin(variance, len(self.influences), confidence)
            return Interval(estimate, max(estimate - margin, 0.0), estimate + margin)
        row_variance = estimate * (1 - estimate)
        row_count = row_variance / variance if row_variance and variance else self.min_row_count
        return compute_wilson_interval(estimate, row_count, confidence)


def _sum_squares(influences: Float64Array) -> float:
    return float(np.square(influences).sum())


def _compute_margin(variance: float, row_count: int, confidence: float) -> float:
    quantile = float(stdtrit(row_count - 1, (1 + confidence) / 2))
    return quantile * math.sqrt(variance * row_count / (row_count - 1))


def compute_wilson_interval(fraction: float, row_count: float, confidence: float) -> Interval:
    shrinkage = NormalDist().inv_cdf((1 + confidence) / 2) ** 2 / row_count
    center = (fraction + shrinkage / 2) / (1 + shrinkage)
    margin = math.sqrt(shrinkage * (fraction * (1 - fraction) + shrinkage / 4)) / (1 + shrinkage)
    low, high = max(center - margin, 0.0), min(center + margin, 1.0)
    return Interval(fraction, min(low, fraction), max(high, fraction))


def compute_difference(first: Statistic, second: Statistic, confidence: float) -> Interval:
    """Return `second` minus `first`, which were measured on the same two or more rows."""
    estimate = second.estimate - first.estimate
    variance = _sum_squares(second.influences - first.influences)
    if variance or estimate:
        # One more row that differs, as in Agresti and Min's interval for paired proportions.
        # Otherwise a handful of differing rows would look conclusive.
        variance += first.step**2
    margin = _compute_margin(variance, len(first.influences), confidence)
    bound = 1.0 if first.min_row_count else math.inf  # for scores in [0, 1]
    return Interval(estimate, max(estimate - margin, -bound), min(estimate + margin, bound))


def measure_fraction(is_counted: BoolArray, weights: Float64Array) -> Statistic:
    total = weights.sum()
    estimate = min(float(weights[is_counted].sum() / total), 1.0)
    step = float(weights.max() / total)
    return Statistic(estimate, weights * (is_counted - estimate) / total, 1 / step, step)


def measure_balanced_accuracy(is_correct: BoolArray, y_true: Int64Array) -> Statistic:
    supports = np.bincount(y_true)
    recalls = np.bincount(y_true, is_correct) / supports.clip(1)
    weights = 1 / (supports[y_true] * np.count_nonzero(supports))
    influences = weights * (is_correct - recalls[y_true])
    step = float(weights.max())
    return Statistic(float(recalls[supports > 0].mean()), influences, 1 / step, step)


def measure_log_loss(probabilities: Float64Array, y_true: Int64Array) -> Statistic:
    true_probabilities = probabilities[np.arange(len(y_true)), y_true]
    losses = compute_log_losses(true_probabilities)
    return Statistic(float(losses.mean()), (losses - losses.mean()) / len(losses))


def measure_auc(probabilities: Float64Array, y_true: Int64Array) -> Statistic | None:
    """Return the mean one-vs-rest AUC of the classes in `y_true`, or `None` if there is one."""
    supports = np.bincount(y_true)
    class_indices = np.flatnonzero(supports)
    if len(class_indices) < 2:
        return None
    total, influences = 0.0, np.zeros(len(y_true))
    for class_index in class_indices:
        is_positive = y_true == class_index
        _, ranks = np.unique(probabilities[:, class_index], return_inverse=True)
        negative_ranks = _compute_midranks(ranks, ~is_positive)[is_positive]
        positive_ranks = _compute_midranks(ranks, is_positive)[~is_positive]
        auc = float(negative_ranks.mean())
        influences[is_positive] += (negative_ranks - auc) / len(negative_ranks)
        influences[~is_positive] += (1 - positive_ranks - auc) / len(positive_ranks)
        total += auc
    class_count, min_support = len(class_indices), int(supports[class_indices].min())
    # A row seldom moves far in the ranking, so the step matters only for a class of few rows.
    step = 1 / (class_count * min_support**2)
    return Statistic(total / class_count, influences / class_count, min_support, step)


def _compute_midranks(ranks: Int64Array, is_reference: BoolArray) -> Float64Array:
    """Return, for each row, the fraction of the reference rows below it. A tie counts half."""
    counts = np.bincount(ranks, is_reference)
    return np.asarray((counts.cumsum() - counts / 2)[ranks] / counts.sum())

"""Scores of one class's probabilities against the other classes, from mergeable histograms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy from sklearn.metrics import roc_auc_score

from ruleengine.core.scalars import Scalar
from ruleengine.metrics.scores import compute_average_precision
from ruleengine.utils.typing import BoolArray, Float64Array

THRESHOLDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

# Steps of 0.01 in log-odds. It includes `THRESHOLDS`, so that their counts stay exact.
_BIN_EDGES = np.unique([0, 1, *THRESHOLDS, *(1 / (1 + np.exp(np.linspace(-30, 30, 6001))))])


@dataclass(frozen=True)
class ThresholdScores:
    """The result of flagging the rows whose probability of a class is at least `threshold`."""

    value: Scalar  # the class
    threshold: float
    rows: int  # that are flagged
    fraction: float  # of all rows
    precision: float | None  # `None` if its denominator is 0, like the next two
    recall: float | None
    false_positive_rate: float | None


def _divide(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


class ProbabilityHistogram(NamedTuple):
    """The number of rows in the class and outside it, for each distinct probability."""

    probabilities: Float64Array  # ascending
    positive_counts: Float64Array
    negative_counts: Float64Array

    @classmethod
    def from_rows(
        cls, probabilities: Float64Array, is_positive: BoolArray, is_binned: bool
    ) -> ProbabilityHistogram:
        """With `is_binned`, probabilities are rounded down, which bounds the histogram's size."""
        if is_binned:
            probabilities = _BIN_EDGES[_BIN_EDGES.searchsorted(probabilities, "right") - 1]
        positive_counts = is_positive.astype(np.float64)
        return cls.merge_all([cls(probabilities, positive_counts, 1 - positive_counts)])

    @classmethod
    def merge_all(cls, histograms: Sequence[ProbabilityHistogram]) -> ProbabilityHistogram:
        probabilities, *counts = map(np.concatenate, zip(*histograms, strict=True))
        distinct, indices = np.unique(probabilities, return_inverse=True)
        return cls(distinct, *(np.bincount(indices, array, len(distinct)) for array in counts))

    def compute_ranking_scores(self) -> tuple[float, float] | None:
        """Return the ROC AUC and the average precision, or `None` if a side has no rows."""
        if not (self.positive_counts.any() and self.negative_counts.any()):
            return None
        y_true = np.repeat([True, False], len(self.probabilities))
        scores = np.tile(self.probabilities, 2)
        weights = np.concatenate([self.positive_counts, self.negative_counts])
        auc = float(roc_auc_score(y_true, scores, sample_weight=weights))
        return auc, compute_average_precision(y_true, scores, weights)

    def score_threshold(self, value: Scalar, threshold: float) -> ThresholdScores:
        start = self.probabilities.searchsorted(threshold)
        true_positives = self.positive_counts[start:].sum()
        false_positives = self.negative_counts[start:].sum()
        positive_count, negative_count = self.positive_counts.sum(), self.negative_counts.sum()
        flagged_count = true_positives + false_positives
        return ThresholdScores(
            value,
            threshold,
            rows=int(flagged_count),
            fraction=_divide(flagged_count, positive_count + negative_count) or 0.0,
            precision=_divide(true_positives, flagged_count),
            recall=_divide(true_positives, positive_count),
            false_positive_rate=_divide(false_positives, negative_count),
        )

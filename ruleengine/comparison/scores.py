"""Scores both models, and tests each paired difference."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ruleengine.comparison.records import ModelRecords, PairedRecords
from ruleengine.metrics.intervals import (
    Interval,
    Statistic,
    compute_difference,
    measure_auc,
    measure_balanced_accuracy,
    measure_fraction,
    measure_log_loss,
)
from ruleengine.utils.typing import Int64Array

type Outcome = Literal["better", "worse", "equal", "inconclusive"]

METRICS = ("accuracy", "balanced_accuracy", "auc", "log_loss", "relative_cost")
_LOSSES = ("log_loss", "relative_cost")  # lower is better
_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class ScoreComparison:
    a: Interval
    b: Interval
    difference: Interval  # B minus A
    outcome: Outcome  # for B


def get_loss_range(metric: str, difference: Interval) -> tuple[float, float]:
    """Return by how much B is at least and at most worse than A. A negative loss is a gain."""
    low, high = difference.low, difference.high
    if max(abs(low), abs(high)) < _ROUNDING_ERROR:
        return 0.0, 0.0
    return (low, high) if metric in _LOSSES else (-high, -low)


def _classify_difference(metric: str, difference: Interval) -> Outcome:
    min_loss, max_loss = get_loss_range(metric, difference)
    if min_loss > 0:
        return "worse"
    if max_loss < 0:
        return "better"
    return "equal" if min_loss == max_loss else "inconclusive"


def compare_scores(
    records: PairedRecords, row_indices: Int64Array, confidence: float
) -> dict[str, ScoreComparison]:
    """Return the metrics that are defined for the rows at `row_indices`."""
    if len(row_indices) < 2:
        return {}
    y_true = records.y_true[row_indices]
    class_weights = np.ones(len(records.classes))
    class_weights[records.a.class_map] = records.a.model.manifest.get_class_weights()
    costs = records.weights[row_indices] * class_weights[y_true]
    has_both = (records.a.y_pred[row_indices] >= 0) & (records.b.y_pred[row_indices] >= 0)

    def measure_model(model: ModelRecords) -> dict[str, Statistic | None]:
        is_correct = model.y_pred[row_indices] == y_true
        statistics: dict[str, Statistic | None] = {
            "accuracy": measure_fraction(is_correct, np.ones(len(y_true))),
            "balanced_accuracy": measure_balanced_accuracy(is_correct, y_true),
        }
        if np.count_nonzero(has_both) > 1:
            probabilities = model.probabilities[row_indices[has_both]]
            statistics["auc"] = measure_auc(probabilities, y_true[has_both])
            statistics["log_loss"] = measure_log_loss(probabilities, y_true[has_both])
        if costs.any():
            statistics["relative_cost"] = measure_fraction(~is_correct, costs)
        return statistics

    a_statistics, b_statistics = measure_model(records.a), measure_model(records.b)
    scores = {}
    for metric in METRICS:
        if (a := a_statistics.get(metric)) and (b := b_statistics.get(metric)):
            difference = compute_difference(a, b, confidence)
            scores[metric] = ScoreComparison(
                a.compute_interval(confidence),
                b.compute_interval(confidence),
                difference,
                _classify_difference(metric, difference),
            )
    return scores

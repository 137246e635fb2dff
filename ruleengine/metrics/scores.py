"""Metrics for model selection, and the calibration error.

Every `Metric` is in [0, 1], and higher is better.
"""

from typing import Literal

import numpy as np

# scikit-learn takes a second to import, and the default metrics do not need it.
lazy from sklearn.metrics import f1_score, recall_score, roc_auc_score

from ruleengine.core.manifest import HoldoutSummary
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

type Metric = Literal[
    "accuracy", "balanced_accuracy", "geometric_mean", "f1", "average_precision", "roc_auc"
]

# The metrics that tuning the class weights can improve.
PER_CLASS_METRICS = ("balanced_accuracy", "geometric_mean", "f1")
RANKING_METRICS = ("average_precision", "roc_auc")
CALIBRATION_BIN_COUNT = 10

_IMBALANCE_THRESHOLD = 0.9  # the majority class's fraction of the total weight
_MIN_PROBABILITY = float(np.finfo(np.float64).eps)  # as in scikit-learn's `log_loss`


def is_imbalanced(class_totals: Float64Array) -> bool:
    """Return whether one class has at least 90% of the total weight, but not all of it."""
    total = class_totals.sum()
    return bool(_IMBALANCE_THRESHOLD * total <= class_totals.max() < total)


def compute_geometric_mean(recalls: Float64Array) -> float:
    return float(np.exp(np.log(recalls).mean())) if recalls.all() else 0.0


def compute_log_losses(label_probabilities: Float64Array) -> Float64Array:
    """Return each label's log loss in nats, which is finite also for the probability 0."""
    return -np.log(label_probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def score_predictions(
    metric: Metric, y_true: Int64Array, y_pred: AnyArray, weights: Float64Array
) -> float:
    """Return `metric` if it is in `PER_CLASS_METRICS`, and the accuracy otherwise."""
    if metric not in PER_CLASS_METRICS:
        return float(np.average(y_true == y_pred, weights=weights))
    options = {"labels": np.unique(y_true), "sample_weight": weights, "zero_division": 0}
    if metric == "f1":
        return float(f1_score(y_true, y_pred, average="macro", **options))
    recalls = recall_score(y_true, y_pred, average=None, **options)
    if metric == "balanced_accuracy":
        return float(recalls.mean())
    return compute_geometric_mean(recalls)


def compute_average_precision(
    y_true: BoolArray, scores: Float64Array, weights: Float64Array
) -> float:
    """Return scikit-learn's `average_precision_score` without importing scikit-learn.

    This is the default metric for imbalanced data, where the import would slow down every fit.
    """
    _, threshold_indices = np.unique(-scores, return_inverse=True)
    positive_weights = np.bincount(threshold_indices, weights * y_true)
    predicted_weights = np.bincount(threshold_indices, weights).cumsum()
    precisions = positive_weights.cumsum() / np.where(predicted_weights > 0, predicted_weights, 1.0)
    return float(positive_weights @ precisions / positive_weights.sum())


def _compute_roc_auc(y_true: BoolArray, scores: Float64Array, weights: Float64Array) -> float:
    return float(roc_auc_score(y_true, scores, sample_weight=weights))


def score_ranking(
    metric: Metric, y_true: Int64Array, probabilities: Float64Array, weights: Float64Array
) -> float:
    """Return the mean one-vs-rest score over all classes except the majority class."""
    compute_score = _compute_roc_auc if metric == "roc_auc" else compute_average_precision
    class_totals = np.bincount(y_true, weights)
    scores = [
        compute_score(y_true == class_index, probabilities[:, class_index], weights)
        for class_index in np.flatnonzero(class_totals)
        if class_index != class_totals.argmax()
    ]
    return float(np.mean(scores)) if scores else 0.0


def summarize_holdout(
    y_true: Int64Array,
    weights: Float64Array,
    accuracy: float,
    coverage: float,
    metric: Metric = "accuracy",
    score: float | None = None,
) -> HoldoutSummary:
    """Return the manifest's summary. `score` is the value of `metric`, by default `accuracy`."""
    return HoldoutSummary(
        rows=len(y_true),
        accuracy=accuracy,
        baseline=float(np.bincount(y_true, weights).max() / weights.sum()),
        coverage=coverage,
        metric=metric,
        score=accuracy if score is None else score,
    )


def compute_calibration_error(
    confidences: Float64Array, is_correct: BoolArray, row_counts: Int64Array | None = None
) -> float:
    """Return the expected calibration error over equal-width confidence bins.

    `row_counts` holds the number of rows that each element represents, by default 1.

    >>> compute_calibration_error(np.array([0.75, 0.75, 1, 1]), np.array([True, False, True, True]))
    0.125
    """
    if row_counts is None:
        row_counts = np.ones(len(is_correct), np.int64)
    bin_indices = compute_confidence_bins(confidences)
    bin_errors = np.bincount(bin_indices, (confidences - is_correct) * row_counts)
    return float(np.abs(bin_errors).sum() / max(1, row_counts.sum()))


def compute_confidence_bins(confidences: Float64Array) -> Int64Array:
    scaled_confidences = confidences * CALIBRATION_BIN_COUNT
    return np.minimum(scaled_confidences, CALIBRATION_BIN_COUNT - 1).astype(np.int64)

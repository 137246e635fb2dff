"""Calibrates the scores on held-out rows, with one scale and an offset for each class."""

import numpy as np

from ruleengine.utils.typing import Float64Array, Int64Array

_ITERATION_COUNT = 4
_PRIOR_STRENGTH = 10.0  # the L2 penalty on a change of the scale or of an offset
_MIN_SCALE, _MAX_SCALE = 0.5, 2.0


def compute_softmax(scores: Float64Array) -> Float64Array:
    """Return the probabilities for `scores`, which is (row_count, class_count)."""
    scores = np.asfortranarray(scores)  # NumPy is slow to reduce a short contiguous axis
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def fit_calibration(
    scores: Float64Array, intercepts: Float64Array, class_indices: Int64Array, weights: Float64Array
) -> tuple[float, Float64Array]:
    """Return the scale of the tables' scores, and the new intercepts, that minimize the log loss.

    `scores` is (row_count, class_count), and includes `intercepts`.
    """
    table_scores = np.asfortranarray(scores - intercepts)
    true_scores = table_scores[np.arange(len(scores)), class_indices]
    class_totals = np.bincount(class_indices, weights, len(intercepts))
    parameters = np.r_[1.0, intercepts]
    initial_parameters = parameters.copy()
    for _ in range(_ITERATION_COUNT):
        probabilities = compute_softmax(parameters[0] * table_scores + parameters[1:])
        weighted = probabilities * weights[:, np.newaxis]
        mean_scores = (probabilities * table_scores).sum(axis=1)
        deviations = table_scores - mean_scores[:, np.newaxis]
        predicted_totals = weighted.sum(axis=0)
        gradient = np.r_[
            (weights * (mean_scores - true_scores)).sum(), predicted_totals - class_totals
        ]
        hessian = np.diag(
            np.r_[(weighted * deviations**2).sum(), predicted_totals] + _PRIOR_STRENGTH
        )
        hessian[0, 1:] = hessian[1:, 0] = (weighted * deviations).sum(axis=0)
        hessian[1:, 1:] -= weighted.T @ probabilities
        gradient += _PRIOR_STRENGTH * (parameters - initial_parameters)
        parameters -= np.linalg.solve(hessian, gradient).clip(-1, 1)
        parameters[0] = parameters[0].clip(_MIN_SCALE, _MAX_SCALE)
    return float(parameters[0]), parameters[1:]

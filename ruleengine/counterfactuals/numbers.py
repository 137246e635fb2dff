"""The values that a counterfactual may propose for a continuous feature."""

import math
from collections.abc import Sequence

import numpy as np

from ruleengine.core.counterfactuals import CANDIDATE_DTYPE
from ruleengine.core.features import ContinuousFeature
from ruleengine.policy.tables import EncodedCondition
from ruleengine.utils.typing import AnyArray, Float64Array

# A step is at most these fractions of the training range, and of the gap between two peaks.
_RANGE_RESOLUTION = 1e-4
_GAP_RESOLUTION = 0.1
_END_RESOLUTION = 0.01  # of a step; the ends of the range are rounded inwards to it
_SIGNIFICANT_DIGITS = 13  # with `_END_RESOLUTION`, what float64 can represent
_MIN_EXPONENT = -300


def is_integer_valued(feature: ContinuousFeature) -> bool:
    """Return whether every training value that the manifest records is an integer.

    Those are the ends of the range, the median and the peaks. A date counts whole days.
    """
    peaks = (label.peak for label in feature.labels if feature.low <= label.peak <= feature.high)
    values = (feature.low, feature.high, feature.impute or 0.0, *peaks)
    return bool(feature.date) or all(float(value).is_integer() for value in values)


def _multiply_steps(multiples: Float64Array, steps: Float64Array) -> Float64Array:
    return np.where(steps >= 1, multiples * steps, multiples / np.rint(1 / np.minimum(steps, 1)))


def _round_up(values: Float64Array, steps: Float64Array) -> Float64Array:
    """Return the least multiple of each step that is at least its value."""
    multiples = np.rint(values / steps)
    return _multiply_steps(multiples + (_multiply_steps(multiples, steps) < values), steps)


def _compute_steps(feature: ContinuousFeature, knots: Float64Array) -> Float64Array:
    """Return the step from each knot to the next. The last one repeats its predecessor."""
    if is_integer_valued(feature):
        exponents = np.zeros(len(knots))
    else:
        gaps = np.diff(knots, append=2 * knots[-1] - knots[-2])
        max_steps = np.minimum(_GAP_RESOLUTION * gaps, _RANGE_RESOLUTION * (knots[-1] - knots[0]))
        exponents = np.floor(np.log10(max_steps.clip(10.0**_MIN_EXPONENT)))
    magnitudes = np.maximum(abs(knots), abs(np.append(knots[1:], 0))).clip(10.0**_MIN_EXPONENT)
    exponents = np.maximum(exponents, np.ceil(np.log10(magnitudes)) - _SIGNIFICANT_DIGITS)
    return np.array([float(f"1e{exponent:.0f}") for exponent in exponents.tolist()])


def list_numbers(feature: ContinuousFeature, conditions: Sequence[EncodedCondition]) -> AnyArray:
    """Return candidates between which the scores are linear, and no condition changes its result.

    They are the ends of the range, the peaks, and the values on both sides of each threshold.
    """
    low, high, is_integer = feature.low, feature.high, is_integer_valued(feature)
    peaks = np.array([label.peak for label in feature.labels])
    values = knots = np.unique(np.clip([low, *peaks, high], low, high))
    steps = np.ones(1)
    if len(knots) > 1:
        steps = _compute_steps(feature, knots)
        end_steps = steps[[0, -1]] * (1.0 if is_integer else _END_RESOLUTION)
        low, high = _round_up(np.array([low, -high]), end_steps) * (1, -1)
        edges = np.concatenate([knots[:0], *(condition.get_edges() for condition in conditions)])
        edges = edges[(knots[0] < edges) & (edges <= knots[-1])]
        edge_steps = steps[knots.searchsorted(edges) - 1]
        members = [
            value
            for condition in conditions
            for value in (*(condition.included or ()), *condition.excluded)
        ]
        below_edges = -_round_up(-np.nextafter(edges, -math.inf), edge_steps)
        values = np.concatenate([knots[1:-1], below_edges, _round_up(edges, edge_steps), members])
        if is_integer:
            values = np.append(np.floor(values), np.ceil(values))
        values = np.append(values, (low, high))
        values = np.unique(values[(low <= values) & (values <= high)])
    candidates = np.zeros(len(values), CANDIDATE_DTYPE)
    candidates["value"] = values + 0.0  # turns -0.0 into 0.0
    candidates["position"] = np.interp(values, peaks, np.arange(len(peaks)))
    candidates["step"] = steps[knots.searchsorted(values, "right") - 1]
    return candidates

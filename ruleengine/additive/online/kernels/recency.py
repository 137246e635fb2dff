"""A correction of the scores that follows the latest examples, for `predict_then_learn`.

Kalman filters track an intercept and a linear trend in each feature, and other terms are recent
class frequencies and transitions. A class-symmetric logistic regression weights all of them. The
result is linear in the trends, so it can be added to the intercept and the single-feature tables.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import FiringRules, get_contribution_column
from ruleengine.additive.online.kernels.gradient import (
    WritableEntries,
    compute_softmax,
    find_max_index,
    mark_range,
)
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import AnyArray, Float64Array

# For each filter: the process noise of all trends together, that of the intercept, and the decay.
FILTERS = ((1e-4, 1e-4, 0.0), (1e-3, 0.3, 1e-3), (0.1, 0.01, 1e-3))
FREQUENCY_RATES = (1.0, 0.3, 0.05)
FILTER_COUNT = len(FILTERS)
TERM_COUNT = FILTER_COUNT + len(FREQUENCY_RATES) + 1  # the last term is the transition probability
RECENCY_STATUS_DTYPE = np.dtype([("advantage", np.float64), ("last_class", np.int64)])
# A table whose entries have a trend. The first is the intercept, whose trend is 1.
TREND_DTYPE = np.dtype([("table_index", np.int64), ("start", np.int64), ("end", np.int64)])

MIN_ADVANTAGE = 4.0  # in nats of decayed log-likelihood; with less, the correction is not used
_ADVANTAGE_DECAY = 1e-3
MIN_CURVATURE = 0.02
TERM_WEIGHT_NOISE = 3e-6
TRANSITION_DECAY = 0.02
TRANSITION_PSEUDO_COUNT = 2.0
_MIN_FREQUENCY = 1e-9  # smaller ones become 0, because subnormal numbers are slow


class RecencyState(NamedTuple):
    status: AnyArray  # (1,) of RECENCY_STATUS_DTYPE
    slopes: Float64Array  # (FILTER_COUNT, class_count, trend_count)
    covariances: Float64Array  # (FILTER_COUNT, trend_count, trend_count), shared by the classes
    terms: Float64Array  # (TERM_COUNT, class_count)
    term_weights: Float64Array  # (TERM_COUNT,)
    term_covariance: Float64Array  # (TERM_COUNT, TERM_COUNT)
    transitions: Float64Array  # (class_count, class_count): decayed counts
    folded_slopes: Float64Array  # (class_count, trend_count): what the tables now include


class Trends(NamedTuple):
    tables: AnyArray  # (trend_count,) of TREND_DTYPE
    entry_values: Float64Array  # (entry_count,): the standardized value of the entry's peak
    row_values: Float64Array  # (trend_count,): those of the current example
    scratch: Float64Array  # (2, max(trend_count, TERM_COUNT))


@inline
def is_recency_active(state: RecencyState) -> bool:
    return bool(state.status[0]["advantage"] > MIN_ADVANTAGE)


@inline
def correct_scores(
    state: RecencyState,
    trends: Trends,
    firing: FiringRules,
    scores: Float64Array,
    corrected_scores: Float64Array,
) -> None:
    """Write the corrected scores of the current example, and prepare `update_recency`."""
    row_values = trends.row_values
    for trend in range(len(row_values)):
        table_index = trends.tables[trend]["table_index"]
        row_values[trend] = 0.0
        for index in range(firing.table_starts[table_index], firing.table_starts[table_index + 1]):
            row_values[trend] += firing.degrees[index] * trends.entry_values[firing.entries[index]]
    for class_index in range(len(scores)):
        for term in range(FILTER_COUNT):
            state.terms[term, class_index] = _dot(state.slopes[term, class_index], row_values)
        correction = _dot(state.term_weights, state.terms[:, class_index])
        corrected_scores[class_index] = scores[class_index] + correction


@inline
def _dot(first: Float64Array, second: Float64Array) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total


@inline
def _update_covariance(
    covariance: Float64Array, vector: Float64Array, curvature: float, gain: Float64Array
) -> None:
    """Add the precision `curvature` along `vector`, and write the Kalman gain."""
    size = len(covariance)
    gain[:] = 0.0
    for row in range(size):
        factor = vector[row]
        for column in range(size):
            gain[column] += factor * covariance[row, column]
    scale = 1.0 / (1.0 + curvature * _dot(vector[:size], gain))
    for row in range(size):
        factor = gain[row]
        for column in range(size):  # this order of the factors keeps the matrix exactly symmetric
            covariance[row, column] -= curvature * scale * (factor * gain[column])
    for row in range(size):
        gain[row] *= scale


@inline
def _update_filters(
    state: RecencyState,
    trends: Trends,
    scores: Float64Array,
    true_class: int,
    weight: float,
    probabilities: Float64Array,
) -> None:
    trend_count, gain = len(trends.row_values), trends.scratch[0]
    for term, (trend_noise, intercept_noise, decay) in enumerate(FILTERS):
        for class_index in range(len(scores)):
            probabilities[class_index] = scores[class_index] + state.terms[term, class_index]
        compute_softmax(probabilities, probabilities)
        confidence = probabilities[find_max_index(probabilities)]
        curvature = weight * max(confidence * (1.0 - confidence), MIN_CURVATURE)
        covariance = state.covariances[term]
        _update_covariance(covariance, trends.row_values, curvature, gain)
        for class_index in range(len(scores)):
            gradient = weight * ((class_index == true_class) - probabilities[class_index])
            slopes = state.slopes[term, class_index]
            for trend in range(trend_count):
                slopes[trend] = (1.0 - decay) * (slopes[trend] + gradient * gain[trend])
        for trend in range(trend_count):
            for column in range(trend_count if decay else 0):
                covariance[trend, column] *= (1.0 - decay) ** 2
            covariance[trend, trend] += trend_noise / trend_count if trend else intercept_noise


@inline
def _update_term_weights(
    state: RecencyState, trends: Trends, probabilities: Float64Array, true_class: int, weight: float
) -> None:
    """Take an online Newton step, with the gradient's outer product as the curvature."""
    gain, gradient = trends.scratch[0], trends.scratch[1]
    for term in range(TERM_COUNT):
        gradient[term] = state.terms[term, true_class] - _dot(state.terms[term], probabilities)
    _update_covariance(state.term_covariance, gradient, weight, gain)
    for term in range(TERM_COUNT):
        state.term_weights[term] += weight * gain[term]
        state.term_covariance[term, term] += TERM_WEIGHT_NOISE


@inline
def _update_class_terms(state: RecencyState, true_class: int) -> None:
    status = state.status[0]
    counts = state.transitions[status["last_class"]]
    for class_index in range(len(counts)):
        is_true_class = class_index == true_class
        count = (1.0 - TRANSITION_DECAY) * counts[class_index] + is_true_class
        counts[class_index] = count if count > _MIN_FREQUENCY else 0.0
        for index, rate in enumerate(FREQUENCY_RATES):
            frequency = state.terms[FILTER_COUNT + index, class_index]
            frequency += rate * (is_true_class - frequency)
            state.terms[FILTER_COUNT + index, class_index] = frequency * (
                frequency > _MIN_FREQUENCY
            )
    status["last_class"] = true_class
    counts = state.transitions[true_class]
    total_count = counts.sum() + TRANSITION_PSEUDO_COUNT
    for class_index in range(len(counts)):
        state.terms[TERM_COUNT - 1, class_index] = counts[class_index] / total_count


@inline
def update_recency(
    state: RecencyState,
    trends: Trends,
    scores: Float64Array,
    corrected_scores: Float64Array,
    true_class: int,
    weight: float,
) -> None:
    """Learn the example of the last `correct_scores`. This overwrites `corrected_scores`."""
    probabilities, status = corrected_scores, state.status[0]
    compute_softmax(corrected_scores, probabilities)
    corrected_likelihood = probabilities[true_class] + _MIN_FREQUENCY
    _update_term_weights(state, trends, probabilities, true_class, weight)
    compute_softmax(scores, probabilities)
    log_ratio = math.log(corrected_likelihood / (probabilities[true_class] + _MIN_FREQUENCY))
    advantage = (1.0 - _ADVANTAGE_DECAY) * status["advantage"] + weight * log_ratio
    status["advantage"] = max(advantage, -MIN_ADVANTAGE)
    _update_filters(state, trends, scores, true_class, weight, probabilities)
    _update_class_terms(state, true_class)


@inline
def _add_folded_slopes(
    state: RecencyState, trends: Trends, entries: WritableEntries, sign: float
) -> None:
    for trend in range(len(trends.tables)):
        table = trends.tables[trend]
        mark_range(entries, table["start"], table["end"])
        for entry in range(table["start"], table["end"]):
            for class_index in range(len(state.folded_slopes)):
                change = state.folded_slopes[class_index, trend] * trends.entry_values[entry]
                entries.values[entry, get_contribution_column(class_index)] += sign * change


@inline
def fold_correction(state: RecencyState, trends: Trends, entries: WritableEntries) -> None:
    """Add the correction to the tables."""
    for class_index in range(len(state.folded_slopes)):
        slopes = state.folded_slopes[class_index]
        for trend in range(len(slopes)):
            slopes[trend] = _dot(state.slopes[:, class_index, trend], state.term_weights)
        slopes[0] += _dot(
            state.term_weights[FILTER_COUNT:], state.terms[FILTER_COUNT:, class_index]
        )
    _add_folded_slopes(state, trends, entries, 1.0)


@inline
def unfold_correction(state: RecencyState, trends: Trends, entries: WritableEntries) -> None:
    """Undo `fold_correction`."""
    _add_folded_slopes(state, trends, entries, -1.0)

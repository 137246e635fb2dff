"""Detects an abrupt change of concept, and then rewrites the contributions for the new one."""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import SUPPORT, UNCERTAINTY, get_contribution_column
from ruleengine.additive.online.kernels.class_mix import MIN_PROBABILITY
from ruleengine.additive.online.kernels.gradient import (
    INTERCEPT_ENTRY,
    get_accumulator_column,
    get_class_support_column,
)
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import AnyArray, Float64Array

WINDOW_SIZE = 256
DRIFT_TEST_DTYPE = np.dtype(
    [
        ("evidence", np.float64),
        ("example_count", np.int64),  # since the evidence was 0
        ("uncertainty", np.float64),  # the mean of 1 - confidence over those examples
        ("excess_error", np.float64),  # likewise
        ("recovery_count", np.int64),  # of examples that are left in the recovery from a change
    ]
)

_EVIDENCE_THRESHOLD = 30.0
_MAX_NORMAL_EVIDENCE = 10.0
_ERROR_SLACK = 0.04  # the excess error rate that is left to the gradient steps
_WIDE_ERROR_SLACK = 0.12  # the same, while the model adapts quickly anyway
_RECOVERY_EXAMPLES = 2000  # after a change; the model is unusually uncertain during them
_MIN_EXAMPLES_PER_CLASS = 8
IDENTITY_WEIGHT = 0.5  # in examples; a class that the window lacks keeps its contributions
_RESET_ACCUMULATOR = 1.0

# A feed of the model's mistakes exceeds both of these, and the usual uncertainty by the slack.
_MIN_MISTAKE_EXCESS = 0.1
_MIN_MISTAKE_UNCERTAINTY = 0.15
_UNCERTAINTY_SLACK = 0.04
_UNCERTAINTY_DEVIATION = 0.25
_UNCERTAINTY_RATE = 1e-3


class DriftTest(NamedTuple):
    """A CUSUM of the errors beyond those that the model's confidence predicts."""

    status: AnyArray  # (1,) of DRIFT_TEST_DTYPE
    window: AnyArray  # (WINDOW_SIZE, 2) of int16: a ring of the likeliest and the true class
    class_weights: Float64Array  # (class_count,)
    held_out_error: float  # stands for the intercept's UNCERTAINTY until that is first written


@inline
def _find_likeliest_class(
    scores: Float64Array, prior: Float64Array, class_weights: Float64Array
) -> int:
    """Return the class under which the example is likeliest, so that rare classes occur too."""
    best_class, best_score = 0, -np.inf
    for class_index in range(len(scores)):
        weighted_prior = prior[class_index] * class_weights[class_index]
        if weighted_prior:
            score = scores[class_index] - math.log(weighted_prior)
            if score > best_score:
                best_class, best_score = class_index, score
    return best_class


@inline
def is_suspicious(test: DriftTest) -> bool:
    """Return whether the recent errors suggest either drift or a feed of the model's mistakes."""
    status = test.status[0]
    return not status["recovery_count"] and bool(
        status["evidence"] > _MAX_NORMAL_EVIDENCE and status["excess_error"] > _MIN_MISTAKE_EXCESS
    )


@inline
def update_usual_uncertainty(
    test: DriftTest, intercept: Float64Array, uncertainty: float, weight: float
) -> None:
    intercept[UNCERTAINTY] = intercept[UNCERTAINTY] or test.held_out_error
    if test.status[0]["evidence"] <= _MAX_NORMAL_EVIDENCE or test.status[0]["recovery_count"]:
        rate = max(3.0 / (intercept[SUPPORT] + 3.0), _UNCERTAINTY_RATE)  # favors later examples
        intercept[UNCERTAINTY] += weight * rate * (uncertainty - intercept[UNCERTAINTY])


@inline
def _count_required_examples(prior: Float64Array) -> int:
    class_count = 0
    for probability in prior:
        class_count += probability > 0.0
    return min(_MIN_EXAMPLES_PER_CLASS * class_count, WINDOW_SIZE)


@inline
def update_drift_test(
    test: DriftTest,
    intercept: Float64Array,
    scores: Float64Array,
    prior: Float64Array,
    true_class: int,
    excess_error: float,
    uncertainty: float,
    weight: float,
    trusts_order: bool,
) -> bool:
    """Observe an example, and return whether the concept has changed.

    `excess_error` is 1 for an error or else 0, minus the probability of an error.
    """
    status = test.status[0]
    status["recovery_count"] = max(status["recovery_count"] - 1, 0)
    slack = _WIDE_ERROR_SLACK if trusts_order or status["recovery_count"] else _ERROR_SLACK
    status["evidence"] = max(status["evidence"] + weight * (excess_error - slack), 0.0)
    if not status["evidence"]:
        status["example_count"] = 0
        return False
    pair = test.window[status["example_count"] % WINDOW_SIZE]
    pair[0], pair[1] = _find_likeliest_class(scores, prior, test.class_weights), true_class
    status["example_count"] += 1
    window_count = min(status["example_count"], WINDOW_SIZE)
    status["uncertainty"] += (uncertainty - status["uncertainty"]) / window_count
    status["excess_error"] += (excess_error - status["excess_error"]) / window_count
    if status["evidence"] < _EVIDENCE_THRESHOLD or window_count < _count_required_examples(prior):
        return False
    # A feed of the model's mistakes also has excess errors, but its examples are uncertain ones.
    max_uncertainty = max(intercept[UNCERTAINTY] + _UNCERTAINTY_SLACK, _MIN_MISTAKE_UNCERTAINTY)
    upper_bound = status["uncertainty"] + _UNCERTAINTY_DEVIATION / math.sqrt(window_count)
    if not trusts_order and is_suspicious(test) and upper_bound > max_uncertainty:
        status["evidence"] = _EVIDENCE_THRESHOLD
        return False
    return True


@inline
def _shift_intercept(
    test: DriftTest, values: Float64Array, class_counts: Float64Array, sign: float
) -> None:
    """Add `sign` times the logarithm of the weighted class prior."""
    total_count = class_counts.sum()
    for class_index in range(len(class_counts)):
        if values[INTERCEPT_ENTRY, get_class_support_column(class_index)]:
            fraction = max(class_counts[class_index] / total_count, MIN_PROBABILITY)
            fraction *= test.class_weights[class_index] or 1.0
            values[INTERCEPT_ENTRY, get_contribution_column(class_index)] += sign * math.log(
                fraction
            )


@inline
def adapt_to_drift(
    test: DriftTest, values: Float64Array, class_counts: Float64Array, scratch: Float64Array
) -> None:
    """Give each class the mean contributions of the classes that its examples now resemble.

    That permutes the contributions if the classes were swapped, and cancels them if they have
    become useless. `class_counts`, the prior, restarts from the window, and so does the test.
    """
    status = test.status[0]
    window = test.window[: min(status["example_count"], WINDOW_SIZE)]
    status["evidence"], status["example_count"] = 0.0, 0
    status["recovery_count"] = _RECOVERY_EXAMPLES
    _shift_intercept(test, values, class_counts, -1.0)
    class_counts[:] = IDENTITY_WEIGHT
    for index in range(len(window)):
        class_counts[window[index, 1]] += 1.0

    for entry in range(len(values)):
        for class_index in range(len(scratch)):
            scratch[class_index] = (
                IDENTITY_WEIGHT * values[entry, get_contribution_column(class_index)]
            )
        for index in range(len(window)):
            scratch[window[index, 1]] += values[entry, get_contribution_column(window[index, 0])]
        for class_index in range(len(scratch)):
            if values[INTERCEPT_ENTRY, get_class_support_column(class_index)]:
                contribution = scratch[class_index] / class_counts[class_index]
                values[entry, get_contribution_column(class_index)] = contribution
                if entry != INTERCEPT_ENTRY and values[entry, SUPPORT]:
                    values[entry, get_accumulator_column(class_index)] = _RESET_ACCUMULATOR

    for class_index in range(len(scratch)):
        if not values[INTERCEPT_ENTRY, get_class_support_column(class_index)]:
            class_counts[class_index] = 0.0
    _shift_intercept(test, values, class_counts, 1.0)

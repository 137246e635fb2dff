"""Bounds how far a set of examples is from getting another decision, by interval arithmetic."""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.core.counterfactuals import DecisionRules
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

LOW, HIGH = 0, 1
MIN_MARGIN = 1e-9  # exceeds the rounding error of a sum of scores


class DecisionBounds(NamedTuple):
    """What is known about every example in a set."""

    # (2, width): LOW and HIGH scores. With two classes, `width` is 1 and holds their difference.
    scores: Float64Array
    unmet_counts: Int64Array  # (rule_count,): the conditions on fields that no example meets
    is_uncertain: BoolArray  # (rule_count,): only some examples meet one of those conditions


@inline
def _bound_log_odds(
    scores: Float64Array, class_index: int, class_count: int
) -> tuple[float, float]:
    """Return the range of the log-odds of a class against all others."""
    if class_count == 2:
        low, high = scores[LOW, 0], scores[HIGH, 0]
        return (low, high) if class_index else (-high, -low)
    min_odds = max_odds = 0.0
    for other_index in range(class_count):
        if other_index != class_index:
            min_odds += math.exp(scores[LOW, other_index])
            max_odds += math.exp(scores[HIGH, other_index])
    return (
        scores[LOW, class_index] - math.log(max_odds),
        scores[HIGH, class_index] - math.log(min_odds),
    )


@inline
def _compute_class_margin(
    scores: Float64Array, class_decisions: Int64Array, decision_index: int
) -> float:
    """Return the largest lead of a class with another decision over the classes with this one."""
    max_other = max_same = -np.inf
    for class_index in range(len(class_decisions)):
        low = high = 0.0
        if len(class_decisions) != 2:
            low, high = scores[LOW, class_index], scores[HIGH, class_index]
        elif class_index:
            low, high = scores[LOW, 0], scores[HIGH, 0]
        if class_decisions[class_index] == decision_index:
            max_same = max(max_same, low)
        else:
            max_other = max(max_other, high)
    return max_other - max_same


@inline
def compute_margin(rules: DecisionRules, bounds: DecisionBounds, decision_index: int) -> float:
    """Return a log-odds that is positive if an example may get a decision other than this one.

    For a set of one example it is exact.
    """
    margin = -np.inf
    escape_margin = np.inf  # of failing every earlier rule that has `decision_index`
    for rule_index in range(len(rules.rules)):
        if bounds.unmet_counts[rule_index]:
            continue
        rule = rules.rules[rule_index]
        match_margin = escape_margin
        fail_margin = np.inf if bounds.is_uncertain[rule_index] else -np.inf
        for threshold_index in range(rule["threshold_start"], rule["threshold_end"]):
            threshold = rules.thresholds[threshold_index]
            low, high = _bound_log_odds(
                bounds.scores, threshold["class_index"], len(rules.class_decisions)
            )
            match_margin = min(match_margin, high - threshold["low"], threshold["high"] - low)
            fail_margin = max(fail_margin, threshold["low"] - low, high - threshold["high"])
        if rule["decision_index"] == decision_index:
            escape_margin = min(escape_margin, fail_margin)
        else:
            margin = max(margin, match_margin)
    class_margin = _compute_class_margin(bounds.scores, rules.class_decisions, decision_index)
    return max(margin, min(escape_margin, class_margin))

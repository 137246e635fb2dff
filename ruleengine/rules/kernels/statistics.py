"""Derives a rule's consequent, weight and class probabilities from its statistics.

A row of `rule_stats` holds a log2 scale, the number of examples that generated the rule, and one
sum for each class. The true sums are those times 2^scale, which prevents underflow. A pinned rule,
written by a user, has an example count of 0, and its scale column holds a sum of flags.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import float_to_bits
from ruleengine.rules.kernels.cost import INFINITE_COST, compute_degree_cost
from ruleengine.rules.kernels.search_tree import WEIGHT_BITS, WEIGHT_COST
from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array

# Columns of `rule_stats`.
LOG2_SCALE, EXAMPLE_COUNT, FIRST_SUM = range(3)

# Flags of a pinned rule.
EDITED_FLAG = -1.0  # the rule was set through `/rules`
WITHHELD_FLAG = -0.5  # its conditions stay redacted, as they were before it was pinned

MIN_RULE_WEIGHT = 1e-9  # a smaller weight is the rounding error of equal class sums

# For a pinned rule that is only the nearest, and so is little evidence about the row.
_UNCOVERED_MIXTURE_WEIGHT = 0.1


class CalibrationParams(NamedTuple):
    """How a learned rule's class fractions are mixed with the uniform distribution."""

    power: float = 1.0  # exponent that sharpens or flattens the fractions
    pseudo_count: float = 1.0  # prior examples that favor no class
    covered: float = 1.0  # maximum mixture weight of a rule that fires
    uncovered: float = 1.0  # maximum mixture weight of a rule that is only the nearest


@inline
def is_edited_rule(rule_stats: Float64Array, rule_index: int) -> bool:
    return bool(
        rule_stats[rule_index, EXAMPLE_COUNT] == 0.0
        and rule_stats[rule_index, LOG2_SCALE] <= EDITED_FLAG
    )


@inline
def compute_total_sum(rule_stats: Float64Array, rule_index: int) -> float:
    """Return the total of a rule's class sums, without applying its scale."""
    total = 0.0
    for column in range(FIRST_SUM, rule_stats.shape[1]):
        total += rule_stats[rule_index, column]
    return total


@inline
def compute_consequent(
    rule_stats: Float64Array, rule_index: int, penalty_divisor: int
) -> tuple[int, float]:
    """Return a rule's class index and its weight, which is 0 if the rule cannot fire.

    The weight is the largest class fraction minus the sum of the others over `penalty_divisor`.
    A divisor of 1 gives the penalized certainty factor.
    """
    class_index, max_sum = 0, 0.0
    for column in range(FIRST_SUM, rule_stats.shape[1]):
        if rule_stats[rule_index, column] > max_sum:
            class_index, max_sum = column - FIRST_SUM, rule_stats[rule_index, column]
    max_fraction = max_sum / compute_total_sum(rule_stats, rule_index)
    weight = ((penalty_divisor + 1) * max_fraction - 1.0) / penalty_divisor
    return class_index, weight if weight >= MIN_RULE_WEIGHT else 0.0


@kernel
def compute_consequents(
    rule_stats: Float64Array, penalty_divisor: int
) -> tuple[Int32Array, Float64Array]:
    """Return the rules' class indices and weights, both (rule_count,).

    `rule_stats` is (rule_count, FIRST_SUM + class_count).
    """
    consequents = np.zeros(len(rule_stats), np.int32)
    weights = np.zeros(len(rule_stats))
    for rule_index in range(len(rule_stats)):
        consequents[rule_index], weights[rule_index] = compute_consequent(
            rule_stats, rule_index, penalty_divisor
        )
    return consequents, weights


@inline
def set_rule_weight(rules: Int64Array, rule_index: int, weight: float) -> None:
    rules[rule_index, WEIGHT_COST] = compute_degree_cost(weight) if weight > 0.0 else INFINITE_COST
    rules[rule_index, WEIGHT_BITS] = float_to_bits(weight)


@kernel
def attach_weights(antecedents: Int64Array, weights: Float64Array, order: Int64Array) -> Int64Array:
    """Return `SearchTree.rules`: each antecedent of `order`, followed by its two weight columns.

    `antecedents` is (rule_count, word_count), `weights` is (rule_count,) and `order` is
    (selected_count,). The result is (selected_count, word_count + 2).
    """
    word_count = antecedents.shape[1]
    rules = np.empty((len(order), word_count + 2), np.int64)
    for rule_index in range(len(order)):
        for word_index in range(word_count):
            rules[rule_index, word_index] = antecedents[order[rule_index], word_index]
        set_rule_weight(rules, rule_index, weights[order[rule_index]])
    return rules


@inline
def write_probabilities(
    rule_stats: Float64Array,
    rule_index: int,
    calibration: CalibrationParams,
    is_covered: bool,
    probabilities: Float64Array,
    row_index: int,
) -> None:
    """Write a rule's calibrated class probabilities to `probabilities[row_index]`."""
    example_count = rule_stats[rule_index, EXAMPLE_COUNT]
    class_count = probabilities.shape[1]
    mixture_weight = calibration.covered if is_covered else calibration.uncovered
    if example_count > 0.0:
        mixture_weight = mixture_weight * example_count / (example_count + calibration.pseudo_count)
    else:
        mixture_weight = 1.0 if is_covered else _UNCOVERED_MIXTURE_WEIGHT
    class_sums = rule_stats[rule_index, FIRST_SUM:]
    fractions = probabilities[row_index]
    total_sum = compute_total_sum(rule_stats, rule_index)
    for class_index in range(class_count):  # a separate loop without branches, so it vectorizes
        fractions[class_index] = class_sums[class_index] / total_sum
    normalizer = 0.0
    use_power = calibration.power != 1.0 and example_count > 0.0
    for class_index in range(class_count):
        if use_power and 0.0 < fractions[class_index] < 1.0:
            fractions[class_index] **= calibration.power
        normalizer += fractions[class_index]
    factor = mixture_weight / normalizer
    uniform_probability = (1.0 - mixture_weight) / class_count
    for class_index in range(class_count):
        fractions[class_index] = fractions[class_index] * factor + uniform_probability


@kernel
def compute_probabilities(
    rule_stats: Float64Array, is_covered: BoolArray, calibration: CalibrationParams
) -> Float64Array:
    """Return calibrated probabilities, (row_count, class_count), from the rule of each row.

    `rule_stats` is (row_count, FIRST_SUM + class_count) and `is_covered` is (row_count,).
    """
    probabilities = np.empty((len(rule_stats), rule_stats.shape[1] - FIRST_SUM))
    for row_index in range(len(rule_stats)):
        write_probabilities(
            rule_stats, row_index, calibration, is_covered[row_index], probabilities, row_index
        )
    return probabilities


@inline
def add_to_class_sum(
    rule_stats: Float64Array, rule_index: int, class_index: int, weight: float, log2_scale: int
) -> None:
    """Add `weight * 2**log2_scale` to one class sum. A rule without sums has the scale -inf."""
    if log2_scale > rule_stats[rule_index, LOG2_SCALE]:
        factor = math.pow(2.0, rule_stats[rule_index, LOG2_SCALE] - log2_scale)
        for column in range(FIRST_SUM, rule_stats.shape[1]):
            rule_stats[rule_index, column] *= factor
        rule_stats[rule_index, LOG2_SCALE] = log2_scale
    elif log2_scale < rule_stats[rule_index, LOG2_SCALE]:
        weight *= math.pow(2.0, log2_scale - rule_stats[rule_index, LOG2_SCALE])
    rule_stats[rule_index, FIRST_SUM + class_index] += weight

"""Decays rule statistics, adapts the decay rate to drift, and detects streams sorted by class."""

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import float_to_bits
from ruleengine.rules.kernels.segments import Segment, Segments, resolve_entry
from ruleengine.rules.kernels.statistics import EXAMPLE_COUNT, FIRST_SUM, compute_total_sum
from ruleengine.utils.typing import Float64Array

ADAPTIVE_RATE = -1.0  # selects `update_decay_rate` instead of a fixed rate
DRIFT_COLUMN = EXAMPLE_COUNT  # the column of `totals` that holds the drift statistic

_LAST_CLASS, _EARLIER_CLASS = range(2)  # columns of `Segment.recent_classes`
_HASH_MULTIPLIER = 0x61C8864680B583EB
_RARE_CLASS_FRACTION = 0.02  # classes with a smaller fraction of all examples do not decay
_DRIFT_STEP_SIZE = 0.005
_MIN_DRIFT_SLOPE = 0.06
_DRIFT_NOISE_FLOOR = 0.25  # the drift statistic that a stationary stream reaches by chance

_RUN_CLASS, _RUN_SURPRISAL = range(2)  # elements of `run_state`
_MAX_SURPRISAL = 20.0  # bits; a shuffled stream has such a run with probability 1e-6


@inline
def decay_sums(
    rule_stats: Float64Array,
    rule_index: int,
    decay_rate: float,
    totals: Float64Array,
    total_weight: float,
) -> float:
    """Decay a rule's class sums, except those of rare classes, and return the total removed."""
    if decay_rate == 0.0:
        return 0.0
    rare_threshold = _RARE_CLASS_FRACTION * total_weight
    rare_sum = 0.0
    for column in range(FIRST_SUM, rule_stats.shape[1]):
        is_rare = totals[0, column] < rare_threshold
        rare_sum += rule_stats[rule_index, column] * is_rare
    if rare_sum > 0.0:
        decay_rate *= 1.0 - rare_sum / compute_total_sum(rule_stats, rule_index)
    removed_sum = 0.0
    for column in range(FIRST_SUM, rule_stats.shape[1]):
        is_common = totals[0, column] >= rare_threshold
        decrement = rule_stats[rule_index, column] * decay_rate * is_common
        rule_stats[rule_index, column] -= decrement
        removed_sum += decrement
    return removed_sum


@inline
def record_recent_class(
    segment: Segment, rule_index: int, class_index: int, total_weight: float
) -> None:
    """Record the class of an example near a rule.

    The previous class becomes the earlier class with probability 1/32. A hash of `total_weight`,
    the sum of the class totals, supplies the random bits.
    """
    recent_classes = segment.recent_classes
    if (
        recent_classes[rule_index, _EARLIER_CLASS] < 0
        or (float_to_bits(total_weight) * _HASH_MULTIPLIER) >> 59 == 0
    ):
        recent_classes[rule_index, _EARLIER_CLASS] = recent_classes[rule_index, _LAST_CLASS]
    recent_classes[rule_index, _LAST_CLASS] = class_index


@inline
def _compute_recency_score(class_index: int, last_class: int, earlier_class: int) -> float:
    """Return 1 for the last class, -1 for the earlier class, and 0 for both or neither."""
    return 1.0 * (class_index == last_class) - (class_index == earlier_class)


@inline
def update_decay_rate(
    segments: Segments, totals: Float64Array, winner_entry: int, class_index: int
) -> float:
    """Update the drift statistic in `totals` with one example, and return the new decay rate.

    The statistic grows if the winning rule's last class predicts the example better than its
    earlier class. Without drift both predict equally well, however wrong the class fractions are.
    """
    segment, rule_index = resolve_entry(segments, winner_entry)
    if (
        winner_entry >= 0
        and segment.recent_classes[rule_index, _EARLIER_CLASS] >= 0
        and segment.rule_stats[rule_index, EXAMPLE_COUNT] > 0.0
    ):
        last_class = segment.recent_classes[rule_index, _LAST_CLASS]
        earlier_class = segment.recent_classes[rule_index, _EARLIER_CLASS]
        total_sum = compute_total_sum(segment.rule_stats, rule_index)
        # The observed score, minus its expectation under the rule's class fractions.
        slope = _compute_recency_score(class_index, last_class, earlier_class)
        for other_class, class_sum in enumerate(segment.rule_stats[rule_index, FIRST_SUM:]):
            score = _compute_recency_score(other_class, last_class, earlier_class)
            slope -= class_sum / total_sum * score
        is_informative = last_class != earlier_class
        step = _DRIFT_STEP_SIZE * (slope - _MIN_DRIFT_SLOPE) * is_informative
        drift = totals[0, DRIFT_COLUMN] + step
        totals[0, DRIFT_COLUMN] = min(max(0.0, drift), 1.0 + _DRIFT_NOISE_FLOOR)
    return float(min(1.0, max(0.0, totals[0, DRIFT_COLUMN] - _DRIFT_NOISE_FLOOR)))


def make_run_state() -> Float64Array:
    """Return the initial `run_state` for `extend_run`."""
    return np.zeros(2)


@inline
def extend_run(run_state: Float64Array, class_index: int, class_fraction: float) -> bool:
    """Add an example; return whether its run of one class is too long for a shuffled stream."""
    if run_state[_RUN_CLASS] != class_index:
        run_state[_RUN_CLASS] = class_index
        run_state[_RUN_SURPRISAL] = 0.0
    else:
        run_state[_RUN_SURPRISAL] -= np.log2(class_fraction)
    return bool(run_state[_RUN_SURPRISAL] > _MAX_SURPRISAL)

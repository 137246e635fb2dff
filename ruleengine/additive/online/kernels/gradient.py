"""The AdaGrad step on the rules that fire for one example."""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    ACCUMULATOR,
    CLASS_SUPPORT,
    COLUMNS_PER_CLASS,
    FIRST_CLASS_COLUMN,
    SUPPORT,
    UNCERTAINTY,
    FiringRules,
    get_contribution_column,
)
from ruleengine.jit.compile import inline
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

INTERCEPT_ENTRY = 0
MIN_ACCUMULATOR = 0.3
MIN_GRADIENT = 3e-3  # skipping smaller ones saves most of the work with many classes
# The accumulator that batch training stands for: a constant plus a multiple of the class variance.
TRAINED_ACCUMULATOR = 5.0
SUPPORT_TO_ACCUMULATOR = 4.0
SKILL_RATE_GAIN = 3.0


class WritableEntries(NamedTuple):
    """The values that learning modifies, with the set of the entries that it has written."""

    values: Float64Array  # (entry_count, column_count)
    is_dirty: BoolArray  # (entry_count,)
    dirty_entries: Int64Array  # (entry_count,)
    dirty_count: Int64Array  # (1,)


@inline
def get_class_support_column(class_index: int) -> int:
    return FIRST_CLASS_COLUMN + COLUMNS_PER_CLASS * class_index + CLASS_SUPPORT


@inline
def get_accumulator_column(class_index: int) -> int:
    return FIRST_CLASS_COLUMN + COLUMNS_PER_CLASS * class_index + ACCUMULATOR


@inline
def mark_entry(entries: WritableEntries, entry: int) -> None:
    if not entries.is_dirty[np.uint64(entry)]:
        entries.is_dirty[entry] = True
        entries.dirty_entries[entries.dirty_count[0]] = entry
        entries.dirty_count[0] += 1


@inline
def mark_range(entries: WritableEntries, start: int, end: int) -> None:
    for entry in range(start, end):
        mark_entry(entries, entry)


@inline
def sum_class_supports(entry_values: Float64Array) -> float:
    return float(entry_values[get_class_support_column(0) :: COLUMNS_PER_CLASS].sum())


@inline
def compute_scores(values: Float64Array, firing: FiringRules, scores: Float64Array) -> None:
    """Sum the contributions, for two classes at a time so that the sums stay in registers."""
    for first_class in range(0, len(scores), 2):
        second_class = min(first_class + 1, len(scores) - 1)
        first_column = np.uint64(get_contribution_column(first_class))
        second_column = np.uint64(get_contribution_column(second_class))
        first_score = second_score = 0.0
        for index in range(np.uint64(firing.table_starts[-1])):
            entry, degree = np.uint64(firing.entries[index]), firing.degrees[index]
            first_score += degree * values[entry, first_column]
            second_score += degree * values[entry, second_column]
        scores[first_class], scores[second_class] = first_score, second_score


@inline
def find_max_index(scores: Float64Array) -> int:
    max_index = 0
    for index in range(1, len(scores)):
        max_index = index if scores[index] > scores[max_index] else max_index
    return max_index


@inline
def normalize_sum(values: Float64Array) -> None:
    total = values.sum()
    for index in range(len(values)):
        values[index] /= total


@inline
def compute_softmax(scores: Float64Array, probabilities: Float64Array) -> None:
    """Write the softmax of `scores` into `probabilities`, which may be the same array."""
    max_score = scores[find_max_index(scores)]
    for class_index in range(len(scores)):
        probabilities[class_index] = math.exp(scores[class_index] - max_score)
    normalize_sum(probabilities)


@inline
def _get_accumulator(entry_values: Float64Array, class_index: int) -> float:
    """Return the accumulator. Until it is first written, it is derived from the supports."""
    accumulator = entry_values[np.uint64(get_accumulator_column(class_index))]
    if accumulator > 0.0:
        return float(accumulator)
    class_support = entry_values[get_class_support_column(class_index)]
    if not class_support:
        return MIN_ACCUMULATOR
    fraction = class_support / sum_class_supports(entry_values)
    variance = entry_values[SUPPORT] * fraction * (1.0 - fraction)
    return float(TRAINED_ACCUMULATOR + SUPPORT_TO_ACCUMULATOR * variance)


@inline
def compute_rate_factor(intercept: Float64Array, prior: Float64Array) -> float:
    """Return a factor that rises as the classes get more predictable, which needs larger scores."""
    baseline_error = 1.0 - prior[find_max_index(prior)]
    skill = max(1.0 - intercept[UNCERTAINTY] / baseline_error, 0.0) if baseline_error else 0.0
    return float(1.0 + SKILL_RATE_GAIN * skill**2)


@inline
def apply_gradients(
    entries: WritableEntries,
    firing: FiringRules,
    table_rates: Float64Array,
    rate_factor: float,
    gradients: Float64Array,
    moving_classes: AnyArray,
) -> None:
    """Move the contributions, given the derivatives of the log-likelihood by the class scores.

    `moving_classes` is scratch space of uint32, with an element for each class.
    """
    moving_count = 0
    for class_index in range(len(gradients)):
        moving_classes[moving_count] = class_index
        moving_count += abs(gradients[class_index]) >= MIN_GRADIENT
    for table_index in range(len(table_rates) if moving_count else 0):
        rate, starts = rate_factor * table_rates[table_index], firing.table_starts
        for index in range(starts[table_index], starts[table_index + 1] if rate else 0):
            entry, degree = firing.entries[np.uint64(index)], firing.degrees[np.uint64(index)]
            mark_entry(entries, entry)
            values = entries.values[np.uint64(entry)]
            for class_index in moving_classes[:moving_count]:
                gradient = degree * gradients[class_index]
                accumulator = _get_accumulator(values, class_index) + gradient**2
                values[np.uint64(get_accumulator_column(class_index))] = accumulator
                step = rate * gradient / math.sqrt(accumulator)
                values[np.uint64(get_contribution_column(class_index))] += step


@inline
def decay_accumulators(
    values: Float64Array, firing: FiringRules, class_count: int, forgetting: float
) -> None:
    for index in range(firing.table_starts[1], firing.table_starts[-1]):
        entry, retention = firing.entries[index], 1.0 - forgetting * firing.degrees[index]
        for class_index in range(class_count):
            excess = _get_accumulator(values[entry], class_index) - MIN_ACCUMULATOR
            values[entry, get_accumulator_column(class_index)] = (
                MIN_ACCUMULATOR + retention * excess
            )


@inline
def add_supports(
    entries: WritableEntries, firing: FiringRules, class_index: int, weight: float
) -> None:
    accumulator_column = np.uint64(get_accumulator_column(class_index))
    support_column = np.uint64(get_class_support_column(class_index))
    for index in range(np.uint64(firing.table_starts[-1])):
        entry, degree = firing.entries[index], firing.degrees[index]
        mark_entry(entries, entry)
        values = entries.values[np.uint64(entry)]
        if entry != INTERCEPT_ENTRY:  # so that only batch training's supports enter the accumulator
            values[accumulator_column] = _get_accumulator(values, class_index)
        values[SUPPORT] += degree
        values[support_column] += degree * weight

"""Scores rules and rule sets against a matrix of membership degrees.

A term is a label, a category or "missing". A condition is a feature index and a bit mask of that
feature's terms, whose degrees are summed. A rule is a (MAX_CONDITIONS, 2) array with one condition
per row, in which a mask of 0 means no condition.

The `top_scores` of a rule set hold, for each data row, the highest score of a rule of the true
class (TRUE_CLASS) and of any other class (OTHER_CLASS). Full top scores have TOP_SCORE_ROWS rows,
with the two second-highest scores at SECOND_BEST_OFFSET.

In all shapes, `row_count` includes the padding rows of the `MembershipMatrix`.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import NO_CLASS
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.simd import (
    FLOAT_LANE_COUNT,
    SimdVector,
    broadcast,
    load_vector,
    reduce_sum,
    select_if_greater,
    store_vector,
)
from ruleengine.utils.typing import BoolArray, Float32Array, Float64Array, Int64Array

FEATURE_COLUMN, MASK_COLUMN = range(2)
MAX_CONDITIONS = 3

MISSING_TERM, FIRST_LABEL_TERM = range(2)
OTHER_CATEGORY_TERM = 1  # shared by all categories that are too rare for a separate term
FIRST_CATEGORY_TERM = 2

TRUE_CLASS, OTHER_CLASS = range(2)
SECOND_BEST_OFFSET = 2
TOP_SCORE_ROWS = 4

_MIN_CERTAINTY = 1e-4  # well above the rounding error of float32
_SCORE_MARGIN = np.float32(0.03)  # added to the other-class score, so an uncovered row is an error
_LOSS_SLOPE = np.float32(1.25)


class MembershipMatrix(NamedTuple):
    """The training rows, sorted by class. Zero-weight rows pad each class to whole SIMD vectors."""

    class_offsets: Int64Array  # (class_count + 1,)
    weights: Float32Array  # (row_count,), with a sum of 1
    degrees: Float32Array  # (term_count, row_count)
    is_term_present: BoolArray  # (term_count,): whether any row can have a nonzero degree
    term_offsets: Int64Array  # (feature_count + 1,)
    min_peak_distances: Int64Array  # (feature_count,), in peak candidates; 0 if categorical
    values: Float32Array  # (feature_count, row_count)
    peak_candidates: Float32Array  # (feature_count, MAX_PEAK_CANDIDATES), ascending
    peak_candidate_counts: Int64Array  # (feature_count,)
    peak_indices: Int64Array  # (feature_count, label_count), into `peak_candidates`
    rule_penalty: float  # in units of the loss
    condition_penalty: float


class RulePool(NamedTuple):
    """Candidate rules, with the results of `score_rule` and `compute_complexity_penalty`."""

    rules: Int64Array  # (pool_size, MAX_CONDITIONS, 2)
    scores: Float32Array  # (pool_size, row_count)
    class_indices: Int64Array  # (pool_size,)
    penalties: Float64Array  # (pool_size,)
    fingerprints: Int64Array  # (pool_size,)

    @classmethod
    def create_empty(cls, capacity: int, row_count: int) -> RulePool:
        return cls(
            rules=np.zeros((capacity, MAX_CONDITIONS, 2), np.int64),
            scores=np.empty((capacity, row_count), np.float32),
            class_indices=np.zeros(capacity, np.int64),
            penalties=np.zeros(capacity),
            fingerprints=np.zeros(capacity, np.int64),
        )

    def get_prefix(self, rule_count: int) -> RulePool:
        return RulePool._make(array[:rule_count] for array in self)


@inline
def _select_max(left: SimdVector, right: SimdVector) -> SimdVector:
    return select_if_greater(left, right, left, right)


@inline
def _select_min(left: SimdVector, right: SimdVector) -> SimdVector:
    return select_if_greater(right, left, left, right)


@inline
def _clip_to_unit_interval(vector: SimdVector) -> SimdVector:
    return _select_min(_select_max(vector, broadcast(np.float32(0))), broadcast(np.float32(1)))


@inline
def count_feature_terms(matrix: MembershipMatrix, feature: int) -> int:
    return int(matrix.term_offsets[feature + 1] - matrix.term_offsets[feature])


@inline
def compute_dot_product(left: Float32Array, right: Float32Array, start: int, end: int) -> float:
    total = broadcast(np.float32(0))
    for row in range(start, end, FLOAT_LANE_COUNT):
        total = total + load_vector(left, row) * load_vector(right, row)
    return reduce_sum(total)


@inline
def update_memberships(matrix: MembershipMatrix, feature: int) -> None:
    """Recompute the degrees of the labels of `feature` from its current peaks."""
    term_offset = matrix.term_offsets[feature]
    label_count = count_feature_terms(matrix, feature) - FIRST_LABEL_TERM
    values = matrix.values[feature]
    missing_degrees = matrix.degrees[term_offset + MISSING_TERM]
    first_degrees = matrix.degrees[term_offset + FIRST_LABEL_TERM]
    one = broadcast(np.float32(1))
    for row in range(0, len(values), FLOAT_LANE_COUNT):
        store_vector(first_degrees, row, one - load_vector(missing_degrees, row))
    # A triangle is its rising ramp minus the rising ramp of the next label.
    for label in range(1, label_count):
        previous_peak = matrix.peak_candidates[feature, matrix.peak_indices[feature, label - 1]]
        peak = matrix.peak_candidates[feature, matrix.peak_indices[feature, label]]
        ramp_start = broadcast(previous_peak)
        slope = broadcast(np.float32(1) / (peak - previous_peak))
        degrees = matrix.degrees[term_offset + FIRST_LABEL_TERM + label]
        previous_degrees = matrix.degrees[term_offset + FIRST_LABEL_TERM + label - 1]
        for row in range(0, len(values), FLOAT_LANE_COUNT):
            ramp = _clip_to_unit_interval((load_vector(values, row) - ramp_start) * slope)
            store_vector(degrees, row, ramp)
            store_vector(previous_degrees, row, load_vector(previous_degrees, row) - ramp)


@kernel
def update_all_memberships(matrix: MembershipMatrix) -> None:
    """Recompute the label rows of `matrix.degrees`, (term_count, row_count), in place."""
    for feature in range(len(matrix.min_peak_distances)):
        if matrix.min_peak_distances[feature] > 0:
            update_memberships(matrix, feature)


@inline
def compute_firing_strengths(
    matrix: MembershipMatrix, rule: Int64Array, strengths: Float32Array
) -> None:
    row_count = len(strengths)
    for row in range(0, row_count, FLOAT_LANE_COUNT):
        store_vector(strengths, row, broadcast(np.float32(1)))
    for condition in range(MAX_CONDITIONS):
        mask = rule[condition, MASK_COLUMN]
        if not mask:
            continue
        term_offset = matrix.term_offsets[rule[condition, FEATURE_COLUMN]]
        for row in range(0, row_count, FLOAT_LANE_COUNT):
            degree = broadcast(np.float32(0))
            remaining_terms = mask
            while remaining_terms:
                term = term_offset + count_trailing_zeros(remaining_terms)
                degree = degree + load_vector(matrix.degrees, term * row_count + row)
                remaining_terms &= remaining_terms - 1
            store_vector(strengths, row, load_vector(strengths, row) * degree)


@kernel
def score_rule(matrix: MembershipMatrix, rule: Int64Array, scores: Float32Array) -> int:
    """Return the consequent class of `rule`, (MAX_CONDITIONS, 2), or NO_CLASS if it has none.

    Writes each row's firing strength times the certainty factor to `scores`, (row_count,).
    """
    compute_firing_strengths(matrix, rule, scores)
    class_count = len(matrix.class_offsets) - 1
    best_class = NO_CLASS
    max_sum = 0.0
    total = 1e-30
    for class_index in range(class_count):
        start, end = matrix.class_offsets[class_index], matrix.class_offsets[class_index + 1]
        class_sum = compute_dot_product(scores, matrix.weights, start, end)
        total += class_sum
        if class_sum > max_sum:
            best_class = class_index
            max_sum = class_sum
    certainty = (max_sum - (total - max_sum) / max(1, class_count - 1)) / total
    has_consequent = certainty >= _MIN_CERTAINTY
    factor = broadcast(np.float32(certainty if has_consequent else 0.0))
    for row in range(0, len(scores), FLOAT_LANE_COUNT):
        store_vector(scores, row, load_vector(scores, row) * factor)
    return best_class if has_consequent else NO_CLASS


@inline
def compute_complexity_penalty(matrix: MembershipMatrix, rule: Int64Array) -> float:
    penalty = matrix.rule_penalty
    for condition in range(MAX_CONDITIONS):
        if rule[condition, MASK_COLUMN]:
            penalty += matrix.condition_penalty
    return penalty


@inline
def copy_rule(source: Int64Array, target: Int64Array) -> None:
    for condition in range(MAX_CONDITIONS):
        target[condition, FEATURE_COLUMN] = source[condition, FEATURE_COLUMN]
        target[condition, MASK_COLUMN] = source[condition, MASK_COLUMN]


@inline
def uses_feature(rule: Int64Array, feature: int) -> bool:
    is_used = False
    for condition in range(MAX_CONDITIONS):
        is_used |= rule[condition, MASK_COLUMN] != 0 and rule[condition, FEATURE_COLUMN] == feature
    return is_used


@inline
def compute_row_loss(true_score: SimdVector, other_score: SimdVector) -> SimdVector:
    """Return a smoothed 0-1 loss: 0 if clearly correct, 1 if clearly incorrect or uncovered."""
    threshold = other_score + broadcast(_SCORE_MARGIN)
    margin = (true_score - threshold) / (true_score + threshold)
    error = _clip_to_unit_interval(broadcast(np.float32(0.5)) - margin * broadcast(_LOSS_SLOPE))
    return error * error * (broadcast(np.float32(2)) - error)


@inline
def clear_top_scores(top_scores: Float32Array) -> None:
    for offset in range(0, top_scores.size, FLOAT_LANE_COUNT):
        store_vector(top_scores, offset, broadcast(np.float32(0)))


@inline
def _get_row_range(
    matrix: MembershipMatrix, class_index: int, segment: int
) -> tuple[int, int, int]:
    """Return the rows before (`segment` 0), in (1) or after (2) a class, as (start, end, side).

    `side` is the row of `top_scores` to which a rule of that class contributes there.
    """
    class_start = matrix.class_offsets[class_index]
    class_end = matrix.class_offsets[class_index + 1]
    if segment == 0:
        return 0, class_start, OTHER_CLASS
    if segment == 1:
        return class_start, class_end, TRUE_CLASS
    return class_end, len(matrix.weights), OTHER_CLASS


@kernel
def add_rule_scores(
    matrix: MembershipMatrix, top_scores: Float32Array, scores: Float32Array, class_index: int
) -> None:
    """Merge a rule's `scores`, (row_count,), into `top_scores`, (TOP_SCORE_ROWS, row_count)."""
    for segment in range(3):
        start, end, side = _get_row_range(matrix, class_index, segment)
        best_scores = top_scores[side]
        second_scores = top_scores[SECOND_BEST_OFFSET + side]
        for row in range(start, end, FLOAT_LANE_COUNT):
            score = load_vector(scores, row)
            best_score = load_vector(best_scores, row)
            store_vector(best_scores, row, _select_max(score, best_score))
            lower_score = _select_min(score, best_score)
            second_score = load_vector(second_scores, row)
            store_vector(second_scores, row, _select_max(lower_score, second_score))


@kernel
def remove_rule_scores(
    matrix: MembershipMatrix,
    top_scores: Float32Array,
    scores: Float32Array,
    class_index: int,
    remaining_scores: Float32Array,
) -> None:
    """Write the top scores without one of their rules to `remaining_scores`, (2, row_count).

    `top_scores` is (TOP_SCORE_ROWS, row_count), and the rule's `scores` are (row_count,).
    """
    for segment in range(3):
        start, end, side = _get_row_range(matrix, class_index, segment)
        best_scores = top_scores[side]
        second_scores = top_scores[SECOND_BEST_OFFSET + side]
        opposite_scores = top_scores[1 - side]
        updated_output = remaining_scores[side]
        opposite_output = remaining_scores[1 - side]
        for row in range(start, end, FLOAT_LANE_COUNT):
            best_score = load_vector(best_scores, row)
            remaining_score = select_if_greater(
                best_score, load_vector(scores, row), best_score, load_vector(second_scores, row)
            )
            store_vector(updated_output, row, remaining_score)
            store_vector(opposite_output, row, load_vector(opposite_scores, row))


@kernel
def compute_loss_with_rule(
    matrix: MembershipMatrix, top_scores: Float32Array, scores: Float32Array, class_index: int
) -> float:
    """Return the weighted loss if a rule with `scores`, (row_count,), were added.

    `top_scores` is (2, row_count) or (TOP_SCORE_ROWS, row_count).
    """
    total = broadcast(np.float32(0))
    true_scores, other_scores = top_scores[TRUE_CLASS], top_scores[OTHER_CLASS]
    for segment in range(3):
        start, end, side = _get_row_range(matrix, class_index, segment)
        for row in range(start, end, FLOAT_LANE_COUNT):
            true_score = load_vector(true_scores, row)
            other_score = load_vector(other_scores, row)
            if side == TRUE_CLASS:
                true_score = _select_max(true_score, load_vector(scores, row))
            else:
                other_score = _select_max(other_score, load_vector(scores, row))
            loss = compute_row_loss(true_score, other_score)
            total = total + loss * load_vector(matrix.weights, row)
    return reduce_sum(total)


@kernel
def compute_loss(matrix: MembershipMatrix, top_scores: Float32Array) -> float:
    """Return the weighted loss of `top_scores`, (2, row_count) or (TOP_SCORE_ROWS, row_count)."""
    total = broadcast(np.float32(0))
    true_scores, other_scores = top_scores[TRUE_CLASS], top_scores[OTHER_CLASS]
    for row in range(0, len(true_scores), FLOAT_LANE_COUNT):
        loss = compute_row_loss(load_vector(true_scores, row), load_vector(other_scores, row))
        total = total + loss * load_vector(matrix.weights, row)
    return reduce_sum(total)


@kernel
def compute_top_scores(
    matrix: MembershipMatrix, pool: RulePool, rule_indices: Int64Array, top_scores: Float32Array
) -> None:
    """Overwrite `top_scores`, (TOP_SCORE_ROWS, row_count), with those of a subset of `pool`.

    `rule_indices` is (rule_count,).
    """
    clear_top_scores(top_scores)
    for rule_index in rule_indices:
        add_rule_scores(matrix, top_scores, pool.scores[rule_index], pool.class_indices[rule_index])

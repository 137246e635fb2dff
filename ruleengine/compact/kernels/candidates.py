"""Generates short candidate rules for the rows that a rule set misclassifies."""

import numpy as np

from ruleengine.compact.kernels.fitness import (
    FEATURE_COLUMN,
    FIRST_CATEGORY_TERM,
    FIRST_LABEL_TERM,
    MASK_COLUMN,
    MAX_CONDITIONS,
    MISSING_TERM,
    OTHER_CATEGORY_TERM,
    OTHER_CLASS,
    TOP_SCORE_ROWS,
    TRUE_CLASS,
    MembershipMatrix,
    RulePool,
    add_rule_scores,
    compute_complexity_penalty,
    compute_dot_product,
    compute_firing_strengths,
    compute_loss,
    compute_loss_with_rule,
    compute_row_loss,
    compute_top_scores,
    copy_rule,
    count_feature_terms,
    score_rule,
    uses_feature,
)
from ruleengine.core.predictions import NO_CLASS
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.random import extract_uniform, generate_random_bits
from ruleengine.jit.simd import FLOAT_LANE_COUNT, broadcast, load_vector, store_vector
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array

_MAX_LISTED_CATEGORIES = 4  # per condition
_MIN_RELATIVE_GAIN = 0.05  # the fraction of a condition's gain that an additional term must add
_FIRST_CONDITION_COUNT = 3
MINED_RULE_COUNT = _FIRST_CONDITION_COUNT * MAX_CONDITIONS

# Rows whose loss would not change still count, because they affect a rule's certainty factor.
_MIN_ROW_GAIN = np.float32(0.01)
_MIN_ROW_COST = np.float32(0.1)


@inline
def _find_best_label_range(
    term_gains: Float64Array, term_count: int, allows_full_range: bool
) -> tuple[int, float]:
    """Return the mask and the gain of the contiguous label range with the highest gain."""
    label_count = term_count - FIRST_LABEL_TERM
    best_mask = 0
    best_gain = -np.inf
    for start in range(FIRST_LABEL_TERM, term_count):
        gain = 0.0
        for end in range(start + 1, term_count + 1):
            gain += term_gains[end - 1]
            if gain > best_gain and (allows_full_range or end - start < label_count):
                best_mask = (1 << end) - (1 << start)
                best_gain = gain
    return best_mask, best_gain


@inline
def _find_best_category_set(
    term_gains: Float64Array, term_count: int, sign: float
) -> tuple[int, float]:
    """Return the mask and the sum of the few categories with the highest `sign * term_gains`."""
    max_categories = min(_MAX_LISTED_CATEGORIES, max(1, term_count - FIRST_CATEGORY_TERM - 1))
    mask = 0
    total_gain = 0.0
    for listed_count in range(max_categories):
        best_term = 0
        best_gain = -np.inf
        for term in range(FIRST_CATEGORY_TERM, term_count):
            if sign * term_gains[term] > best_gain and not (mask >> term) & 1:
                best_term = term
                best_gain = sign * term_gains[term]
        if listed_count > 0 and best_gain <= _MIN_RELATIVE_GAIN * abs(total_gain):
            break
        mask |= 1 << best_term
        total_gain += best_gain
    return mask, total_gain


@inline
def _find_best_mask(
    term_gains: Float64Array, term_count: int, is_ordered: bool
) -> tuple[int, float]:
    """Return the mask and the gain of the best condition that has a short text.

    That is a label range, a few categories or their complement, with or without "missing".
    """
    missing_bit = 1 << MISSING_TERM
    missing_gain = term_gains[MISSING_TERM]
    if is_ordered:
        mask, gain = _find_best_label_range(term_gains, term_count, missing_gain < 0.0)
    else:
        mask, gain = _find_best_category_set(term_gains, term_count, 1.0)
        excluded_mask, complement_gain = _find_best_category_set(term_gains, term_count, -1.0)
        for term in range(OTHER_CATEGORY_TERM, term_count):
            complement_gain += term_gains[term]
        if complement_gain > gain + 1e-9:
            mask = (1 << term_count) - (1 << OTHER_CATEGORY_TERM) - excluded_mask
            gain = complement_gain
    if not is_ordered and (mask >> OTHER_CATEGORY_TERM) & 1:
        # The text of a negated condition is shorter if it allows missing values.
        if missing_gain != 0.0 and missing_gain > -_MIN_RELATIVE_GAIN * abs(gain):
            return mask | missing_bit, gain + missing_gain
        return mask, gain
    if missing_gain <= _MIN_RELATIVE_GAIN * max(gain, 0.0):
        return mask, gain
    first_value_term = FIRST_LABEL_TERM if is_ordered else FIRST_CATEGORY_TERM
    if gain <= 0.0 or term_count == first_value_term + 1:
        return missing_bit, missing_gain
    return mask | missing_bit, gain + missing_gain


@kernel
def find_best_conditions(
    matrix: MembershipMatrix,
    rule: Int64Array,
    row_gains: Float32Array,
    class_index: int,
    precision_bias: float,
    condition_count: np.int64,
) -> Int64Array:
    """Return the best conditions to add to `rule`, on distinct features, by descending gain.

    A condition gains `row_gains` on the rows of `class_index` that it covers, and loses them on
    other rows. A `precision_bias` of 0 scales the other rows to the same total as the rows of the
    class, and 1 leaves them unscaled. `condition_count` must be a NumPy integer, because numba
    would compile a specialization for each literal.

    `rule` is (MAX_CONDITIONS, 2), and `row_gains` is (row_count,). The result is
    (condition_count, 2), with masks of 0 if there are too few conditions.
    """
    row_count = len(row_gains)
    start, end = matrix.class_offsets[class_index], matrix.class_offsets[class_index + 1]
    signed_gains = np.empty(row_count, np.float32)
    compute_firing_strengths(matrix, rule, signed_gains)
    positive_sum = compute_dot_product(signed_gains, row_gains, start, end)
    sum_before = compute_dot_product(signed_gains, row_gains, 0, start)
    sum_after = compute_dot_product(signed_gains, row_gains, end, row_count)
    negative_sum = sum_before + sum_after
    negative_factor = -(((positive_sum + 1e-12) / (negative_sum + 1e-12)) ** (1.0 - precision_bias))
    for row in range(0, row_count, FLOAT_LANE_COUNT):
        factor = broadcast(np.float32(1.0 if start <= row < end else negative_factor))
        covered_gain = load_vector(signed_gains, row) * load_vector(row_gains, row)
        store_vector(signed_gains, row, covered_gain * factor)

    conditions = np.zeros((condition_count, 2), np.int64)
    condition_gains = np.full(condition_count, -np.inf)
    term_gains = np.zeros(64)  # one per bit of a mask
    for candidate_feature in range(len(matrix.min_peak_distances)):
        if uses_feature(rule, candidate_feature):
            continue
        term_offset = matrix.term_offsets[candidate_feature]
        term_count = count_feature_terms(matrix, candidate_feature)
        for term in range(term_count):
            if matrix.is_term_present[term_offset + term]:
                degrees = matrix.degrees[term_offset + term]
                term_gains[term] = compute_dot_product(signed_gains, degrees, 0, row_count)
            else:
                term_gains[term] = 0.0
        is_ordered = matrix.min_peak_distances[candidate_feature] > 0
        mask, gain = _find_best_mask(term_gains, term_count, is_ordered)
        if not mask:
            continue
        # Insert into the sorted result; each displaced condition moves on to a lower rank.
        feature = candidate_feature
        for rank in range(condition_count):
            if gain > condition_gains[rank]:
                condition = conditions[rank]
                gain, condition_gains[rank] = condition_gains[rank], gain
                feature, condition[FEATURE_COLUMN] = condition[FEATURE_COLUMN], feature
                mask, condition[MASK_COLUMN] = condition[MASK_COLUMN], mask
    return conditions


@kernel
def compute_row_gains(
    matrix: MembershipMatrix,
    top_scores: Float32Array,
    class_index: int,
    seed: int,
    row_gains: Float32Array,
) -> None:
    """Write each row's absolute loss change under a new rule to `row_gains`, (row_count,).

    The rule is assumed to give every row the same random, moderate score for `class_index`.
    `top_scores` is (2, row_count) or (TOP_SCORE_ROWS, row_count).
    """
    start, end = matrix.class_offsets[class_index], matrix.class_offsets[class_index + 1]
    score = broadcast(np.float32(0.15 + 0.5 * extract_uniform(generate_random_bits(seed), 2)))
    for row in range(0, len(row_gains), FLOAT_LANE_COUNT):
        true_score = load_vector(top_scores[TRUE_CLASS], row)
        other_score = load_vector(top_scores[OTHER_CLASS], row)
        loss = compute_row_loss(true_score, other_score)
        if start <= row < end:
            new_loss = compute_row_loss(true_score + score, other_score)
            change = loss - new_loss + broadcast(_MIN_ROW_GAIN)
        else:
            new_loss = compute_row_loss(true_score, other_score + score)
            change = new_loss - loss + broadcast(_MIN_ROW_COST)
        store_vector(row_gains, row, change * load_vector(matrix.weights, row))


@kernel
def _generate_candidate_rules(
    matrix: MembershipMatrix, row_gains: Float32Array, class_index: int, seed: int
) -> Int64Array:
    """Grow a rule greedily from each of the best first conditions, and return all prefixes.

    `row_gains` is (row_count,), and the result is (MINED_RULE_COUNT, MAX_CONDITIONS, 2).
    """
    rules = np.zeros((MINED_RULE_COUNT, MAX_CONDITIONS, 2), np.int64)
    min_bias = 0.75 * extract_uniform(generate_random_bits(seed), 0)
    first_conditions = find_best_conditions(
        matrix, rules[0], row_gains, class_index, min_bias, np.int64(_FIRST_CONDITION_COUNT)
    )
    for rule_index in range(len(rules)):
        first_condition_index, depth = divmod(rule_index, MAX_CONDITIONS)
        rule = rules[rule_index]
        condition = first_conditions[first_condition_index]
        if depth > 0:
            copy_rule(rules[rule_index - 1], rule)
            draw = extract_uniform(generate_random_bits(seed + 1 + rule_index), 0)
            precision_bias = min_bias + (1.0 - min_bias) * draw
            condition = find_best_conditions(
                matrix, rule, row_gains, class_index, precision_bias, np.int64(1)
            )[0]
        rule[depth, FEATURE_COLUMN] = condition[FEATURE_COLUMN]
        rule[depth, MASK_COLUMN] = condition[MASK_COLUMN]
    return rules


@inline
def _hash_rule(rule: Int64Array) -> int:
    """Return a fingerprint that is independent of the order of the conditions."""
    fingerprint = 0
    for condition in range(MAX_CONDITIONS):
        if rule[condition, MASK_COLUMN]:
            feature_hash = generate_random_bits(rule[condition, FEATURE_COLUMN])
            fingerprint ^= generate_random_bits(feature_hash ^ rule[condition, MASK_COLUMN])
    return fingerprint


@kernel
def add_to_pool(matrix: MembershipMatrix, pool: RulePool, pool_size: int, rules: Int64Array) -> int:
    """Append `rules`, (rule_count, MAX_CONDITIONS, 2), to `pool`, and return its new size.

    Duplicates and rules without a consequent are skipped.
    """
    for rule_index in range(len(rules)):
        rule = rules[rule_index]
        fingerprint = _hash_rule(rule)
        is_new = True
        for pool_index in range(pool_size):
            is_new &= pool.fingerprints[pool_index] != fingerprint
        if is_new:
            copy_rule(rule, pool.rules[pool_size])
            class_index = score_rule(matrix, pool.rules[pool_size], pool.scores[pool_size])
            pool.class_indices[pool_size] = class_index
            pool.penalties[pool_size] = compute_complexity_penalty(matrix, rule)
            pool.fingerprints[pool_size] = fingerprint
            if class_index != NO_CLASS:
                pool_size += 1
    return pool_size


@kernel
def run_weighted_covering(
    matrix: MembershipMatrix,
    pool: RulePool,
    pool_size: int,
    rule_indices: Int64Array,
    class_indices: Int64Array,
    seed: int,
) -> int:
    """Append candidates for each of `class_indices` to `pool`, and return its new size.

    Rows are down-weighted if they are classified correctly by the pool's rules `rule_indices`, or
    by the best candidate of an earlier iteration. `rule_indices` is (rule_count,), and
    `class_indices` is (iteration_count,).
    """
    top_scores = np.empty((TOP_SCORE_ROWS, len(matrix.weights)), np.float32)
    row_gains = np.empty(len(matrix.weights), np.float32)
    compute_top_scores(matrix, pool, rule_indices, top_scores)
    for iteration, class_index in enumerate(class_indices):
        iteration_seed = generate_random_bits(seed + iteration) >> 1
        compute_row_gains(matrix, top_scores, class_index, iteration_seed, row_gains)
        candidates = _generate_candidate_rules(matrix, row_gains, class_index, iteration_seed)
        previous_size = pool_size
        pool_size = add_to_pool(matrix, pool, pool_size, candidates)
        best_index = -1
        min_cost = compute_loss(matrix, top_scores)
        for pool_index in range(previous_size, pool_size):
            loss = compute_loss_with_rule(
                matrix, top_scores, pool.scores[pool_index], pool.class_indices[pool_index]
            )
            cost = loss + pool.penalties[pool_index]
            if cost < min_cost:
                best_index = pool_index
                min_cost = cost
        if best_index >= 0:
            best_class = pool.class_indices[best_index]
            add_rule_scores(matrix, top_scores, pool.scores[best_index], best_class)
    return pool_size

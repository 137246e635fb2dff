"""Minimizes the cost of a rule set by rule selection, condition refinement and peak tuning.

A rule set is an array of indices into a `RulePool`. Its cost is its loss plus the complexity
penalties of its rules.
"""

import numpy as np

from ruleengine.compact.kernels.candidates import compute_row_gains, find_best_conditions
from ruleengine.compact.kernels.fitness import (
    FEATURE_COLUMN,
    FIRST_LABEL_TERM,
    MASK_COLUMN,
    MAX_CONDITIONS,
    MISSING_TERM,
    TOP_SCORE_ROWS,
    MembershipMatrix,
    RulePool,
    add_rule_scores,
    clear_top_scores,
    compute_complexity_penalty,
    compute_loss,
    compute_loss_with_rule,
    compute_top_scores,
    copy_rule,
    count_feature_terms,
    remove_rule_scores,
    score_rule,
    update_memberships,
    uses_feature,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.random import extract_uniform, generate_random_bits
from ruleengine.jit.simd import FLOAT_LANE_COUNT, load_vector, store_vector
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array

_POPULATION_SIZE = 6
_MUTATION_RATE = 0.15  # the probability of dropping each rule of the first parent
_CROSSOVER_RATE = 0.2  # the probability of inheriting each rule of the second parent
_INSERTION_PENALTY_SCALE = 0.5  # discounts a new rule, because it may make another one redundant

# Shifts of a range's first and last label. Index 0 drops the condition instead.
_BOUNDARY_SHIFTS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (1, 1))
_SHIFT_COUNT = len(_BOUNDARY_SHIFTS)
_REPLACEMENT_COUNT = 3

# Shifts of the two adjacent peaks between which a condition's membership falls to 0.
_PEAK_SHIFTS = ((1, 1), (-1, -1), (1, 0), (-1, 0), (0, 1), (0, -1))
_PEAK_SHIFT_PENALTY = 0.25  # relative to the rule penalty


@kernel
def prune_rules(
    matrix: MembershipMatrix,
    pool: RulePool,
    rule_indices: Int64Array,
    max_rules: int,
    top_scores: Float32Array,
) -> tuple[int, float]:
    """Remove the rules that do not lower the cost, and the least useful ones beyond `max_rules`.

    Returns the count and the cost of the remaining rules, which are moved to the front of
    `rule_indices`, (rule_count,). `top_scores`, (TOP_SCORE_ROWS, row_count), must be those of
    `rule_indices`, and are updated in place.
    """
    rule_count = len(rule_indices)
    remaining_scores = np.empty((2, top_scores.shape[1]), np.float32)
    loss = compute_loss(matrix, top_scores)
    utilities = np.full(rule_count, -np.inf)  # the cost increase from removing each rule
    is_up_to_date = np.zeros(rule_count, np.bool_)
    while rule_count > 0:
        # Removing a rule rarely lowers another's utility, so only the lowest is recomputed.
        worst = 0
        for position in range(rule_count):
            if utilities[position] < utilities[worst]:
                worst = position
        rule_index = rule_indices[worst]
        if not is_up_to_date[worst]:
            scores, class_index = pool.scores[rule_index], pool.class_indices[rule_index]
            remove_rule_scores(matrix, top_scores, scores, class_index, remaining_scores)
            loss_increase = compute_loss(matrix, remaining_scores) - loss
            utilities[worst] = loss_increase - pool.penalties[rule_index]
            is_up_to_date[worst] = True
        elif rule_count > max_rules or (utilities[worst] <= 0.0 and rule_count > 1):
            rule_count -= 1
            rule_indices[worst] = rule_indices[rule_count]
            utilities[worst] = utilities[rule_count]
            is_up_to_date[:] = False
            compute_top_scores(matrix, pool, rule_indices[:rule_count], top_scores)
            loss = compute_loss(matrix, top_scores)
        else:
            break
    cost = loss
    for rule_index in rule_indices[:rule_count]:
        cost += pool.penalties[rule_index]
    return rule_count, cost


@inline
def _select_by_tournament(costs: Float64Array, seed: int) -> int:
    first = generate_random_bits(seed) % len(costs)
    second = generate_random_bits(seed + 1) % len(costs)
    return first if costs[first] <= costs[second] else second


@inline
def _sample_parent_rules(
    child: Int64Array, child_size: int, parent: Int64Array, probability: float, seed: int
) -> int:
    """Append each rule of `parent` to `child` with `probability`, and return the new size."""
    for position, rule_index in enumerate(parent):
        if extract_uniform(generate_random_bits(seed + position), 0) < probability:
            child[child_size] = rule_index
            child_size += 1
    return child_size


@kernel
def select_rules(
    matrix: MembershipMatrix,
    pool: RulePool,
    initial_count: int,
    max_rules: int,
    offspring_count: int,
    attempt_count: int,
    seed: int,
) -> Int64Array:
    """Return the lowest-cost rule set, (rule_count,), found by a steady-state genetic algorithm.

    The first individual is the pool's first `initial_count` rules, so the result is no worse. Each
    later one inherits from two parents, adds those of `attempt_count` random rules that lower its
    cost, and is pruned.
    """
    top_scores = np.empty((TOP_SCORE_ROWS, len(matrix.weights)), np.float32)
    population = np.zeros((_POPULATION_SIZE, max_rules), np.int64)
    sizes = np.zeros(_POPULATION_SIZE, np.int64)
    costs = np.full(_POPULATION_SIZE, np.inf)
    child = np.arange(2 * max_rules + initial_count + attempt_count)
    for iteration in range(offspring_count):
        child_seed = generate_random_bits(seed + iteration) >> 1
        child_size = initial_count
        if iteration > 0:
            first_index = _select_by_tournament(costs, child_seed)
            second_index = _select_by_tournament(costs, child_seed + 2)
            child_seed += 4
            first_parent = population[first_index, : sizes[first_index]]
            second_parent = population[second_index, : sizes[second_index]]
            child_size = _sample_parent_rules(
                child, 0, first_parent, 1.0 - _MUTATION_RATE, child_seed
            )
            child_size = _sample_parent_rules(
                child, child_size, second_parent, _CROSSOVER_RATE, child_seed + max_rules
            )

        compute_top_scores(matrix, pool, child[:child_size], top_scores)
        loss = compute_loss(matrix, top_scores)
        for attempt in range(attempt_count if iteration > 0 else 0):
            random_bits = generate_random_bits(child_seed + 2 * max_rules + attempt)
            rule_index = random_bits % len(pool.class_indices)
            scores, class_index = pool.scores[rule_index], pool.class_indices[rule_index]
            new_loss = compute_loss_with_rule(matrix, top_scores, scores, class_index)
            penalty = pool.penalties[rule_index] * _INSERTION_PENALTY_SCALE
            if new_loss + penalty < loss or child_size == 0:
                add_rule_scores(matrix, top_scores, scores, class_index)
                child[child_size] = rule_index
                child_size += 1
                loss = new_loss
        child_size, cost = prune_rules(matrix, pool, child[:child_size], max_rules, top_scores)

        # The child replaces the worst individual, unless an equal cost marks it as a duplicate.
        worst = 0
        is_new = True
        for individual in range(_POPULATION_SIZE):
            if costs[individual] > costs[worst]:
                worst = individual
            is_new &= abs(costs[individual] - cost) > 1e-9
        if is_new and cost < costs[worst]:
            sizes[worst] = child_size
            costs[worst] = cost
            for position in range(child_size):
                population[worst, position] = child[position]

    best = 0
    for individual in range(_POPULATION_SIZE):
        if costs[individual] < costs[best]:
            best = individual
    return population[best, : sizes[best]]


@inline
def _shift_boundary(matrix: MembershipMatrix, feature: int, mask: int, shift_index: int) -> int:
    """Return `mask` after `_BOUNDARY_SHIFTS[shift_index]`, or unchanged if that is invalid."""
    if shift_index == 0:
        return 0
    missing_bit = mask & (1 << MISSING_TERM)
    if matrix.min_peak_distances[feature] == 0 or mask == missing_bit:
        return mask
    label_bits = mask - missing_bit
    start = count_trailing_zeros(label_bits)
    end = count_trailing_zeros(label_bits + (1 << start))
    new_start = start + _BOUNDARY_SHIFTS[shift_index][0]
    new_end = end + _BOUNDARY_SHIFTS[shift_index][1]
    term_count = count_feature_terms(matrix, feature)
    is_in_bounds = FIRST_LABEL_TERM <= new_start < new_end <= term_count
    if is_in_bounds and new_end - new_start < term_count - FIRST_LABEL_TERM:
        return (1 << new_end) - (1 << new_start) + missing_bit
    return mask


@kernel
def refine_conditions(
    matrix: MembershipMatrix, pool: RulePool, rule_indices: Int64Array, seed: int
) -> None:
    """Drop, shift or replace each condition of each rule if that lowers the cost.

    Updates the rules `rule_indices`, (rule_count,), of `pool` in place, with their scores and
    penalties.
    """
    row_count = len(matrix.weights)
    top_scores = np.empty((TOP_SCORE_ROWS, row_count), np.float32)
    remaining_scores = np.empty((2, row_count), np.float32)
    row_gains = np.empty(row_count, np.float32)
    candidate = np.empty((MAX_CONDITIONS, 2), np.int64)
    candidate_scores = np.empty(row_count, np.float32)
    is_stale = True
    for rule_index in rule_indices:
        if is_stale:
            compute_top_scores(matrix, pool, rule_indices, top_scores)
        is_stale = False
        rule = pool.rules[rule_index]
        scores = pool.scores[rule_index]
        class_index = pool.class_indices[rule_index]
        remove_rule_scores(matrix, top_scores, scores, class_index, remaining_scores)
        loss = compute_loss_with_rule(matrix, remaining_scores, scores, class_index)
        min_cost = loss + pool.penalties[rule_index]
        rule_seed = generate_random_bits(seed + rule_index) >> 1
        compute_row_gains(matrix, remaining_scores, class_index, rule_seed, row_gains)

        for condition in range(MAX_CONDITIONS):
            feature, mask = rule[condition, FEATURE_COLUMN], rule[condition, MASK_COLUMN]
            copy_rule(rule, candidate)
            candidate[condition, MASK_COLUMN] = 0
            draw = extract_uniform(generate_random_bits(rule_seed + 1), condition)
            bias = 0.25 + 0.75 * draw
            replacements = find_best_conditions(
                matrix, candidate, row_gains, class_index, bias, np.int64(_REPLACEMENT_COUNT)
            )
            for option in range(_SHIFT_COUNT + _REPLACEMENT_COUNT):
                if option < _SHIFT_COUNT:
                    new_feature = feature
                    new_mask = _shift_boundary(matrix, feature, mask, option)
                else:
                    new_feature = replacements[option - _SHIFT_COUNT, FEATURE_COLUMN]
                    new_mask = replacements[option - _SHIFT_COUNT, MASK_COLUMN]
                if new_mask == mask and (new_feature == feature or not mask):
                    continue
                candidate[condition, FEATURE_COLUMN] = new_feature
                candidate[condition, MASK_COLUMN] = new_mask
                if score_rule(matrix, candidate, candidate_scores) != class_index:
                    continue
                candidate_loss = compute_loss_with_rule(
                    matrix, remaining_scores, candidate_scores, class_index
                )
                cost = candidate_loss + compute_complexity_penalty(matrix, candidate)
                if cost < min_cost:
                    copy_rule(candidate, rule)
                    min_cost = cost
                    is_stale = True
        if is_stale:
            score_rule(matrix, rule, scores)
            pool.penalties[rule_index] = compute_complexity_penalty(matrix, rule)


@inline
def _copy_array(source: Int64Array, target: Int64Array) -> None:
    """Copy in a loop, because a slice assignment takes seconds to compile."""
    for index in range(len(source)):
        target[index] = source[index]


@inline
def _try_shift_peaks(
    matrix: MembershipMatrix,
    feature: int,
    base_peaks: Int64Array,
    lower_label: int,
    lower_shift: int,
    upper_shift: int,
) -> bool:
    """Set the peak indices of `feature` to `base_peaks` with two adjacent peaks shifted.

    The outer peaks move as far as the minimum distance requires. Returns whether the result is
    valid; the peak indices are overwritten either way.
    """
    peaks = matrix.peak_indices[feature]
    min_distance = matrix.min_peak_distances[feature]
    label_count = count_feature_terms(matrix, feature) - FIRST_LABEL_TERM
    peaks[lower_label] = base_peaks[lower_label] + lower_shift
    peaks[lower_label + 1] = base_peaks[lower_label + 1] + upper_shift
    for label in range(lower_label - 1, -1, -1):
        peaks[label] = min(base_peaks[label], peaks[label + 1] - min_distance)
    for label in range(lower_label + 2, label_count):
        peaks[label] = max(base_peaks[label], peaks[label - 1] + min_distance)
    is_in_bounds = peaks[0] >= 0 and peaks[label_count - 1] < matrix.peak_candidate_counts[feature]
    return bool(is_in_bounds and peaks[lower_label + 1] - peaks[lower_label] >= min_distance)


@inline
def _compute_boundary_mask(rule: Int64Array, feature: int) -> int:
    """Return a mask whose bit i is set if `rule` allows exactly one of the labels i and i + 1."""
    boundary_mask = 0
    for condition in range(MAX_CONDITIONS):
        if rule[condition, FEATURE_COLUMN] == feature:
            label_bits = rule[condition, MASK_COLUMN] >> FIRST_LABEL_TERM
            boundary_mask |= label_bits ^ (label_bits >> 1)
    return boundary_mask


@kernel
def _evaluate_peaks(
    matrix: MembershipMatrix,
    pool: RulePool,
    feature: int,
    affected_rules: Int64Array,
    fixed_scores: Float32Array,
    top_scores: Float32Array,
) -> float:
    """Return the loss under the current peaks of `feature`, or inf if a consequent changes.

    `affected_rules`, (affected_count,), are the rules that use `feature`, and `fixed_scores`,
    (2, row_count), are the top scores of the others. Updates `matrix.degrees` and `pool.scores` in
    place, and overwrites the scratch buffer `top_scores`, (TOP_SCORE_ROWS, row_count).
    """
    update_memberships(matrix, feature)
    for offset in range(0, fixed_scores.size, FLOAT_LANE_COUNT):
        store_vector(top_scores, offset, load_vector(fixed_scores, offset))
    for rule_index in affected_rules:
        scores, class_index = pool.scores[rule_index], pool.class_indices[rule_index]
        if score_rule(matrix, pool.rules[rule_index], scores) != class_index:
            return np.inf
        add_rule_scores(matrix, top_scores, scores, class_index)
    return compute_loss(matrix, top_scores)


@kernel
def tune_peaks(
    matrix: MembershipMatrix, pool: RulePool, rule_indices: Int64Array, step_fraction: float
) -> None:
    """Try each of `_PEAK_SHIFTS` once at each condition boundary of `rule_indices`, (rule_count,).

    A step is `step_fraction` of a feature's peak candidates. Peaks stay ordered and at least their
    minimum distance apart. Updates `matrix.peak_indices`, `matrix.degrees` and `pool.scores` in
    place.
    """
    row_count = len(matrix.weights)
    top_scores = np.zeros((TOP_SCORE_ROWS, row_count), np.float32)
    fixed_scores = np.empty((TOP_SCORE_ROWS, row_count), np.float32)
    affected_rules = np.empty(len(rule_indices), np.int64)
    best_peaks = np.empty(matrix.peak_indices.shape[1], np.int64)
    for feature in range(len(matrix.min_peak_distances)):
        affected_count = 0
        boundary_mask = 0
        for rule_index in rule_indices:
            if uses_feature(pool.rules[rule_index], feature):
                affected_rules[affected_count] = rule_index
                affected_count += 1
                boundary_mask |= _compute_boundary_mask(pool.rules[rule_index], feature)
        if affected_count == 0 or matrix.min_peak_distances[feature] == 0:
            continue
        clear_top_scores(fixed_scores)
        for rule_index in rule_indices:
            if not uses_feature(pool.rules[rule_index], feature):
                class_index = pool.class_indices[rule_index]
                add_rule_scores(matrix, fixed_scores, pool.scores[rule_index], class_index)

        feature_rules = affected_rules[:affected_count]
        arguments = (matrix, pool, feature, feature_rules, fixed_scores[:2], top_scores)
        min_loss = _evaluate_peaks(*arguments)
        step = max(1, int(step_fraction * matrix.peak_candidate_counts[feature]))
        _copy_array(matrix.peak_indices[feature], best_peaks)
        for label in range(count_feature_terms(matrix, feature) - FIRST_LABEL_TERM - 1):
            if not (boundary_mask >> label) & 1:
                continue
            for lower_shift, upper_shift in _PEAK_SHIFTS:
                is_valid = _try_shift_peaks(
                    matrix, feature, best_peaks, label, lower_shift * step, upper_shift * step
                )
                if is_valid:
                    loss = _evaluate_peaks(*arguments)
                    if loss + _PEAK_SHIFT_PENALTY * matrix.rule_penalty < min_loss:
                        min_loss = loss
                        _copy_array(matrix.peak_indices[feature], best_peaks)
        _copy_array(best_peaks, matrix.peak_indices[feature])
        _evaluate_peaks(*arguments)  # restores the degrees and scores of the best peaks

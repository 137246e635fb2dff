"""Accumulates each example into the class sums of every grid rule that it matches.

Rows that match the same terms match the same rules, so they share one traversal of the search tree.
In a strong partition a value matches at most two labels: one with an even term, one with an odd.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.rules.kernels.cost import PRODUCT, CostQuery, prepare_query
from ruleengine.rules.kernels.layout import (
    FIRST_TERM,
    MISSING,
    AntecedentLayout,
    compute_membership,
    find_category_term,
    find_lower_knot,
    get_term,
)
from ruleengine.rules.kernels.membership import RESCALE_BITS, RESCALE_FACTOR, compute_term_degree
from ruleengine.rules.kernels.search import MAX_FIRING_COST, SearchTree
from ruleengine.rules.kernels.search_tree import (
    NODE_RANGE,
    compute_lower_bound,
    compute_rule_cost,
    get_leaf_range,
)
from ruleengine.rules.kernels.statistics import add_to_class_sum
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

_BLOCK_SIZE = 128  # rows per block, so that their membership degrees fit in the CPU cache


@inline
def _set_matching_term(matching_terms: Int64Array, row: int, field: AnyArray, term: int) -> None:
    matching_terms[row, term & 1, field["word"]] |= term << field["shift"]


@kernel
def find_matching_terms(layout: AntecedentLayout, rows: Float64Array) -> Int64Array:
    """Return two packed antecedents per row: the even and the odd terms that the row matches.

    `rows` is (row_count, feature_count), and the result is (row_count, 2, word_count).
    """
    matching_terms = np.zeros((len(rows), 2, layout.masks.shape[1]), np.int64)
    for row in range(len(rows)):
        for feature, field in enumerate(layout.fields):
            value = rows[row, feature]
            start, knot_count = field["start"], field["count"]
            if np.isnan(value):
                _set_matching_term(matching_terms, row, field, MISSING)
            elif not field["is_continuous"]:
                term = find_category_term(layout, field, value)
                _set_matching_term(matching_terms, row, field, term)
            else:
                lower_knot = find_lower_knot(layout.knots, start, knot_count, value)
                for knot in range(lower_knot, min(lower_knot + 2, start + knot_count)):
                    if compute_membership(layout.knots, knot, value) > 0.0:
                        _set_matching_term(matching_terms, row, field, FIRST_TERM + knot - start)
    return matching_terms


@inline
def _find_matching_rules(
    tree: SearchTree,
    query: CostQuery,
    stack: Int64Array,
    rows: Float64Array,
    row: int,
    rule_indices: Int64Array,
) -> int:
    """Write the rules that `row` matches to `rule_indices`, and return their count."""
    layout = tree.layout
    base_cost = prepare_query(layout, query, rows, row, PRODUCT)
    stack[0, 0] = 0
    stack_size = 1
    match_count = 0
    while stack_size > 0:
        stack_size -= 1
        node = stack[stack_size, 0]
        lower_bound = compute_lower_bound(
            layout, query, tree.nodes, node, base_cost, MAX_FIRING_COST, PRODUCT
        )
        if lower_bound > MAX_FIRING_COST:
            continue
        child = -tree.nodes[node, NODE_RANGE]
        if child > 0:
            stack[stack_size, 0] = child
            stack[stack_size + 1, 0] = child + 1
            stack_size += 2
            continue
        start, end = get_leaf_range(tree.nodes, node)
        for rule in range(start, end):
            rule_indices[match_count] = rule
            cost = compute_rule_cost(
                layout, query, tree.rules, rule, base_cost, MAX_FIRING_COST, PRODUCT
            )
            match_count += cost <= MAX_FIRING_COST  # branchless append
    return match_count


@inline
def _apply_t_norm(
    strengths: Float64Array, exponents: Int64Array, degrees: Float64Array, uses_minimum: bool
) -> None:
    """Combine `degrees` into the firing strengths, stored as `strengths * 2**exponents`."""
    for row in range(len(strengths)):
        strength = (
            min(strengths[row], degrees[row]) if uses_minimum else strengths[row] * degrees[row]
        )
        needs_rescaling = (not uses_minimum) & (strength * RESCALE_FACTOR < 1.0)
        strengths[row] = strength * RESCALE_FACTOR if needs_rescaling else strength
        exponents[row] -= RESCALE_BITS * needs_rescaling


@kernel
def accumulate_all_matches(
    tree: SearchTree,
    fuzzy_features: Int64Array,
    query: CostQuery,
    stack: Int64Array,
    rows: Float64Array,
    class_indices: Int64Array,
    weights: Float64Array,
    group_terms: Int64Array,
    grouped_rows: Int64Array,
    group_offsets: Int64Array,
    uses_minimum: bool,
    rule_stats: Float64Array,
) -> None:
    """Add each row's weighted firing strengths to the class sums of the rules that it matches.

    `rows` is (row_count, feature_count); `class_indices` and `weights` are (row_count,).
    `fuzzy_features` is (fuzzy_feature_count,). `group_terms` is (group_count, 2, word_count): the
    distinct results of `find_matching_terms`. `group_offsets`, (group_count + 1,), splits the row
    indices `grouped_rows`, (row_count,), by group.

    Updates `rule_stats`, (rule_count, FIRST_SUM + class_count), in place, and overwrites the
    scratch buffers `query` and `stack`.
    """
    layout = tree.layout
    rule_indices = np.empty(len(tree.rules), np.int64)
    degrees = np.empty((len(fuzzy_features), 2, _BLOCK_SIZE))
    strength_buffer = np.empty(_BLOCK_SIZE)
    exponents = np.empty(_BLOCK_SIZE, np.int64)
    for group in range(len(group_terms)):
        row_indices = grouped_rows[group_offsets[group] : group_offsets[group + 1]]
        match_count = _find_matching_rules(tree, query, stack, rows, row_indices[0], rule_indices)
        for start in range(0, len(row_indices), _BLOCK_SIZE):
            block = row_indices[start : start + _BLOCK_SIZE]
            strengths = strength_buffer[: len(block)]
            for offset, row in enumerate(block):
                for axis, feature in enumerate(fuzzy_features):
                    field = layout.fields[feature]
                    value = rows[row, feature]
                    for parity in range(2):
                        term = get_term(group_terms[group], parity, field)
                        degree = compute_term_degree(layout, field, term, value)
                        degrees[axis, parity, offset] = degree
            for rule in rule_indices[:match_count]:
                for offset in range(len(block)):
                    strengths[offset] = 1.0
                    exponents[offset] = 0
                for axis, feature in enumerate(fuzzy_features):
                    parity = get_term(tree.rules, rule, layout.fields[feature]) & 1
                    _apply_t_norm(strengths, exponents, degrees[axis, parity], uses_minimum)
                for offset, row in enumerate(block):
                    weighted_strength = strengths[offset] * weights[row]
                    add_to_class_sum(
                        rule_stats, rule, class_indices[row], weighted_strength, exponents[offset]
                    )

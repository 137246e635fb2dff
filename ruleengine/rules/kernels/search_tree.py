"""The binary tree for branch-and-bound search over rules: its construction and its cost bounds.

A node stores which terms occur in its subtree and the subtree's minimum weight cost, which together
bound the cost of its rules. Each split uses the feature that divides the rules most evenly. A leaf
is a contiguous range of rules.
"""

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros
from ruleengine.rules.kernels.cost import (
    BEST_TERMS,
    CRISP_BITS,
    DISTANCE,
    DISTANCE_UNIT,
    FUZZY_BITS,
    INFINITE_COST,
    MINIMUM,
    SECOND_TERMS,
    STRICT_FIELDS,
    WEIGHT_TO_DISTANCE,
    CostQuery,
)
from ruleengine.rules.kernels.layout import (
    FUZZY_TOP_BITS,
    LOW_BITS,
    MAX_TERM_BITS,
    AntecedentLayout,
    compare_fields,
    get_term,
    get_term_bit,
    get_term_bit_range,
)
from ruleengine.utils.typing import AnyArray, Int64Array

# Columns of `nodes`; the term bits start at FIRST_TERM_WORD. Node 0 is the root. NODE_RANGE is
# `start | end << 32` for a leaf, and otherwise the negated index of the first of two children.
NODE_RANGE, MIN_WEIGHT_COST, FIRST_TERM_WORD = range(3)

# The last two columns of `rules`, after the packed antecedent.
WEIGHT_COST, WEIGHT_BITS = -2, -1

_LEAF_SIZE = 16
_SPLIT_SAMPLE_SIZE = 48
_FUZZY_SPLIT_FACTOR = 0.6  # a value matches two labels, so a fuzzy split prunes less
_NO_SPLIT = -1


@inline
def get_leaf_range(nodes: Int64Array, leaf_index: int) -> tuple[int, int]:
    return nodes[leaf_index, NODE_RANGE] & 0xFFFFFFFF, nodes[leaf_index, NODE_RANGE] >> 32


@inline
def has_term_bit(nodes: Int64Array, node_index: int, term_bit: int) -> bool:
    return bool((nodes[node_index, FIRST_TERM_WORD + (term_bit >> 6)] >> (term_bit & 63)) & 1)


@inline
def _get_term_bit_offset(rules: Int64Array, rule_index: int, field: AnyArray) -> int:
    return int(get_term_bit(field, get_term(rules, rule_index, field)) - field["first_term_bit"])


@inline
def _find_best_split(
    layout: AntecedentLayout,
    rules: Int64Array,
    start: int,
    end: int,
    stride: int,
    histogram: Int64Array,
) -> tuple[int, int, int]:
    """Return the feature index and inclusive term bit offsets that best halve a sample of rules.

    `histogram` is scratch space that is zero before and after the call.
    """
    sample_size = (end - start + stride - 1) // stride
    best_split, best_score = (_NO_SPLIT, 0, 0), 0.0
    for feature_index in range(len(layout.fields)):
        field = layout.fields[feature_index]
        for rule_index in range(start, end, stride):
            histogram[_get_term_bit_offset(rules, rule_index, field)] += 1
        factor = _FUZZY_SPLIT_FACTOR if field["is_continuous"] else 1.0
        cumulative_count = 0
        for offset in range(field["term_bit_count"]):
            rule_count = histogram[offset]
            histogram[offset] = 0
            cumulative_count += rule_count
            # Two candidates: all terms up to this one, and this term alone.
            for left_count, low in ((cumulative_count, 0), (rule_count, offset)):
                score = left_count * (sample_size - left_count) * factor
                if score > best_score:
                    best_split, best_score = (feature_index, low, offset), score
    return best_split


@inline
def _partition_rules(
    rules: Int64Array, order: Int64Array, start: int, end: int, field: AnyArray, low: int, high: int
) -> int:
    """Move the rules with a term bit offset in [low, high] to the front, and return their end."""
    middle = start
    for index in range(start, end):
        offset = _get_term_bit_offset(rules, index, field)
        order[index], order[middle] = order[middle], order[index]
        for column in range(rules.shape[1]):
            swapped = rules[index, column]
            rules[index, column] = rules[middle, column]
            rules[middle, column] = swapped
        middle += (low <= offset) & (offset <= high)  # branchless
    return middle


@kernel
def split_rules(
    layout: AntecedentLayout, rules: Int64Array, order: Int64Array
) -> tuple[Int64Array, int]:
    """Sort `rules` into leaves in place, and apply the same permutation to `order`.

    `rules` is (rule_count, word_count + 2) and `order` is (at least rule_count,). Returns the
    NODE_RANGE column, (node_count,), and the depth of the tree.
    """
    node_ranges = np.empty(2 * len(rules) + 1, np.int64)
    depths = np.empty(len(node_ranges), np.int32)
    histogram = np.zeros(MAX_TERM_BITS, np.int64)
    node_ranges[0] = len(rules) << 32
    depths[0] = 1
    node_index, node_count = 0, 1
    while node_index < node_count:
        start, end = node_ranges[node_index] & 0xFFFFFFFF, node_ranges[node_index] >> 32
        feature_index, low, high = _NO_SPLIT, 0, 0
        stride = (end - start + _SPLIT_SAMPLE_SIZE - 1) // _SPLIT_SAMPLE_SIZE
        while end - start > _LEAF_SIZE and feature_index == _NO_SPLIT and stride > 0:
            feature_index, low, high = _find_best_split(
                layout, rules, start, end, stride, histogram
            )
            stride >>= 1
        if feature_index != _NO_SPLIT:
            field = layout.fields[feature_index]
            middle = _partition_rules(rules, order, start, end, field, low, high)
            node_ranges[node_index] = -node_count
            node_ranges[node_count] = start | middle << 32
            node_ranges[node_count + 1] = middle | end << 32
            depths[node_count] = depths[node_count + 1] = depths[node_index] + 1
            node_count += 2
        node_index += 1
    return node_ranges[:node_count], depths[node_count - 1]


@kernel
def summarize_nodes(layout: AntecedentLayout, rules: Int64Array, nodes: Int64Array) -> None:
    """Fill in the minimum weight cost and the term bits of `nodes` in place, from the leaves up.

    `rules` is (rule_count, word_count + 2). `nodes` is (node_count, FIRST_TERM_WORD +
    term_bit_word_count), and must be zero except for NODE_RANGE.
    """
    for node_index in range(len(nodes) - 1, -1, -1):
        first_child = -nodes[node_index, NODE_RANGE]
        if first_child > 0:
            second_child = first_child + 1
            nodes[node_index, MIN_WEIGHT_COST] = min(
                nodes[first_child, MIN_WEIGHT_COST], nodes[second_child, MIN_WEIGHT_COST]
            )
            for column in range(FIRST_TERM_WORD, nodes.shape[1]):
                nodes[node_index, column] = nodes[first_child, column] | nodes[second_child, column]
            continue
        start, end = get_leaf_range(nodes, node_index)
        for rule_index in range(start, end):
            weight_cost = rules[rule_index, WEIGHT_COST]
            if rule_index == start or weight_cost < nodes[node_index, MIN_WEIGHT_COST]:
                nodes[node_index, MIN_WEIGHT_COST] = weight_cost
            for field in layout.fields:
                start_bit, end_bit = get_term_bit_range(field, get_term(rules, rule_index, field))
                for term_bit in range(start_bit, end_bit):
                    nodes[node_index, FIRST_TERM_WORD + (term_bit >> 6)] |= 1 << (term_bit & 63)


@inline
def _add_mismatch_cost(cost: int, mismatch_count: int, cost_mode: int) -> int:
    if cost_mode == DISTANCE:
        return cost + mismatch_count * DISTANCE_UNIT
    return INFINITE_COST if mismatch_count else cost


@inline
def scale_weight_cost(cost: int, cost_mode: int) -> int:
    return int(cost * WEIGHT_TO_DISTANCE) if cost_mode == DISTANCE else cost


@inline
def combine_costs(cost: int, term_cost: int, cost_mode: int) -> int:
    return max(cost, term_cost) if cost_mode == MINIMUM else cost + term_cost


@inline
def compute_rule_cost(
    layout: AntecedentLayout,
    query: CostQuery,
    rules: Int64Array,
    rule_index: int,
    base_cost: int,
    max_cost: int,
    cost_mode: int,
) -> int:
    """Return a rule's cost, or any value above `max_cost` as soon as the cost exceeds that."""
    packed_terms, masks = query.packed_terms, layout.masks
    mismatch_count = 0
    for word_index in range(masks.shape[1]):
        word = rules[rule_index, word_index]
        low_bits = masks[LOW_BITS, word_index]
        not_best = compare_fields(word, packed_terms[BEST_TERMS, word_index], low_bits)
        not_best &= packed_terms[STRICT_FIELDS, word_index]
        not_second = compare_fields(word, packed_terms[SECOND_TERMS, word_index], low_bits)
        mismatch_count += count_ones(not_best & not_second)
    cost = _add_mismatch_cost(base_cost, mismatch_count, cost_mode)
    if cost > max_cost:
        return cost
    weight_cost = scale_weight_cost(rules[rule_index, rules.shape[1] + WEIGHT_COST], cost_mode)
    for word_index in range(masks.shape[1]):
        word = rules[rule_index, word_index]
        best_word = packed_terms[BEST_TERMS, word_index]
        differing_fields = compare_fields(word, best_word, masks[LOW_BITS, word_index])
        differing_fields &= masks[FUZZY_TOP_BITS, word_index]
        while differing_fields and cost + weight_cost <= max_cost:
            bit_index = count_trailing_zeros(differing_fields)
            field = layout.fields[layout.feature_by_bit[word_index, bit_index]]
            differing_fields &= differing_fields - 1
            term = (word >> field["shift"]) & field["mask"]
            cost = combine_costs(cost, query.costs[field["first_term_bit"] + term], cost_mode)
    return cost + weight_cost


@inline
def compute_lower_bound(
    layout: AntecedentLayout,
    query: CostQuery,
    nodes: Int64Array,
    node_index: int,
    base_cost: int,
    max_cost: int,
    cost_mode: int,
) -> int:
    """Return a lower bound on the rule costs in a subtree, stopping early above `max_cost`."""
    term_bits = query.term_bits
    mismatch_count = 0
    for word_index in range(term_bits.shape[1]):
        mismatch_count += count_ones(
            term_bits[CRISP_BITS, word_index] & ~nodes[node_index, FIRST_TERM_WORD + word_index]
        )
    cost = _add_mismatch_cost(base_cost, mismatch_count, cost_mode)
    weight_cost = scale_weight_cost(nodes[node_index, MIN_WEIGHT_COST], cost_mode)
    for word_index in range(term_bits.shape[1]):
        absent_bits = (
            term_bits[FUZZY_BITS, word_index] & ~nodes[node_index, FIRST_TERM_WORD + word_index]
        )
        while absent_bits and cost + weight_cost <= max_cost:
            absent_bit = 64 * word_index + count_trailing_zeros(absent_bits)
            field = layout.fields[layout.feature_by_term_bit[absent_bit]]
            absent_bits &= absent_bits - 1
            min_cost = INFINITE_COST
            first_bit = field["first_term_bit"]
            for term_bit in range(first_bit, first_bit + field["term_bit_count"]):
                is_absent = not has_term_bit(nodes, node_index, term_bit)
                term_cost = query.costs[term_bit] | is_absent * INFINITE_COST  # branchless
                min_cost = min(min_cost, term_cost)
            cost = combine_costs(cost, min_cost, cost_mode)
    return cost + weight_cost

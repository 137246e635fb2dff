"""Finds the rule of lowest cost: by a scan, by branch and bound in the tree, or by racing both.

The algorithm numbers are those of González, Pérez and Romero-Zaliz (2019).
See docs/methods-chi.md.
"""

from typing import NamedTuple

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros, prefetch
from ruleengine.rules.kernels.cost import INFINITE_COST, MINIMUM, CostQuery, compute_degree_cost
from ruleengine.rules.kernels.layout import (
    FIRST_TERM,
    FUZZY_TOP_BITS,
    LOW_BITS,
    TOP_BITS,
    AntecedentLayout,
    compare_fields,
    compute_membership,
    get_term,
)
from ruleengine.rules.kernels.membership import compute_term_cost
from ruleengine.rules.kernels.search_tree import (
    NODE_RANGE,
    WEIGHT_COST,
    combine_costs,
    compute_lower_bound,
    compute_rule_cost,
    get_leaf_range,
    scale_weight_cost,
)
from ruleengine.rules.kernels.statistics import is_edited_rule
from ruleengine.utils.typing import Float64Array, Int64Array

NO_RULE = -1
MAX_FIRING_COST = INFINITE_COST - 1  # the highest cost of a rule that fires

# A race measures work in rule evaluations. The tree search first runs alone, for
# 1 / _TREE_BUDGET_DIVISOR of the work of a full scan.
_NODE_WORK = 8
_TREE_BUDGET_DIVISOR = 4
_SCAN_BATCH_SIZE = 256

_WORDS_PER_CACHE_LINE = 8
_PREFETCH_LINE_COUNT = 3
_NODE_INDEX, _LOWER_BOUND = range(2)  # columns of the traversal stack


class SearchTree(NamedTuple):
    """The rules and the tree over them: all that a search reads."""

    layout: AntecedentLayout
    rules: Int64Array  # (rule_count, word_count + 2); the first `firing_count` can fire
    firing_count: int
    nodes: Int64Array  # (node_count, FIRST_TERM_WORD + term_bit_word_count); (0, 0) without a tree


class BestRule(NamedTuple):
    rule_index: int
    cost: int


@inline
def select_better_rule(tree: SearchTree, best: BestRule, rule_index: int, cost: int) -> BestRule:
    """Return the rule with the lower cost, or at equal costs the one with the lower code."""
    if cost != best.cost or best.rule_index == NO_RULE:
        return BestRule(rule_index, cost) if cost <= best.cost else best
    for word_index in range(tree.layout.masks.shape[1]):
        word = tree.rules[rule_index, word_index]
        best_word = tree.rules[best.rule_index, word_index]
        if word != best_word:
            return BestRule(rule_index, cost) if word < best_word else best
    return best


@inline
def break_tie(
    tree: SearchTree, rule_indices: Int64Array, rows: Float64Array, row_index: int, cost_mode: int
) -> int:
    """Return the best of a few rules that all fire, without preparing a query.

    Under the product t-norm, features on which all rules agree add equal costs and are skipped.
    """
    layout, rules = tree.layout, tree.rules
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    for rule_index in rule_indices:
        cost = 0
        for word_index in range(layout.masks.shape[1]):
            differing_fields = -1 if cost_mode == MINIMUM else 0
            for other_index in rule_indices:
                differing_fields |= compare_fields(
                    rules[rule_index, word_index],
                    rules[other_index, word_index],
                    layout.masks[LOW_BITS, word_index],
                )
            differing_fields &= layout.masks[FUZZY_TOP_BITS, word_index]
            while differing_fields:
                bit_index = count_trailing_zeros(differing_fields)
                feature_index = layout.feature_by_bit[word_index, bit_index]
                differing_fields &= differing_fields - 1
                field = layout.fields[feature_index]
                knot_index = field["start"] + get_term(rules, rule_index, field) - FIRST_TERM
                value = rows[row_index, feature_index]
                degree = compute_membership(layout.knots, knot_index, value)
                cost = combine_costs(cost, compute_degree_cost(degree), cost_mode)
        weight_cost = rules[rule_index, rules.shape[1] + WEIGHT_COST]
        best = select_better_rule(tree, best, rule_index, cost + weight_cost)
    return best.rule_index


@inline
def scan_rules(
    tree: SearchTree,
    query: CostQuery,
    start: int,
    end: int,
    base_cost: int,
    best: BestRule,
    cost_mode: int,
    use_pruning: bool,
) -> BestRule:
    """Run Algorithm 1, or with `use_pruning` Algorithm 2, over the rules in [start, end)."""
    for rule_index in range(start, end):
        max_cost = best.cost if use_pruning else MAX_FIRING_COST
        cost = compute_rule_cost(
            tree.layout, query, tree.rules, rule_index, base_cost, max_cost, cost_mode
        )
        if cost <= best.cost:
            best = select_better_rule(tree, best, rule_index, cost)
    return best


@inline
def _prefetch_children(tree: SearchTree, node_index: int) -> None:
    """Prefetch the children of an inner node, or the rules of a leaf."""
    node_range = tree.nodes[node_index, NODE_RANGE]
    array = tree.nodes if node_range < 0 else tree.rules
    first_row = -node_range if node_range < 0 else get_leaf_range(tree.nodes, node_index)[0]
    offset = first_row * array.shape[1]
    for line_index in range(_PREFETCH_LINE_COUNT):
        prefetch(array, offset + line_index * _WORDS_PER_CACHE_LINE)


@inline
def traverse_tree(
    tree: SearchTree,
    query: CostQuery,
    stack: Int64Array,
    base_cost: int,
    best: BestRule,
    cost_mode: int,
    is_race: bool,
) -> tuple[BestRule, bool]:
    """Run Algorithm 3 on the tree, and return the best rule and whether a scan finished first.

    With `is_race`, it alternates with batches of Algorithm 2 once its work budget is exhausted.
    """
    layout, nodes = tree.layout, tree.nodes
    stack[0, _NODE_INDEX] = 0
    stack[0, _LOWER_BOUND] = base_cost
    stack_size = 1
    scanned_count = 0
    budget = (
        _SCAN_BATCH_SIZE + tree.firing_count // _TREE_BUDGET_DIVISOR if is_race else INFINITE_COST
    )
    while stack_size > 0:
        if budget < 0:
            start, end = scanned_count, min(scanned_count + _SCAN_BATCH_SIZE, tree.firing_count)
            scanned_count = end
            budget += _SCAN_BATCH_SIZE
        else:
            stack_size -= 1
            node_index = stack[stack_size, _NODE_INDEX]
            if stack[stack_size, _LOWER_BOUND] > best.cost:
                continue
            first_child = -nodes[node_index, NODE_RANGE]
            if first_child > 0:
                _prefetch_children(tree, first_child)
                _prefetch_children(tree, first_child + 1)
                left_bound = compute_lower_bound(
                    layout, query, nodes, first_child, base_cost, best.cost, cost_mode
                )
                right_bound = compute_lower_bound(
                    layout, query, nodes, first_child + 1, base_cost, best.cost, cost_mode
                )
                # Push without branches, the better child last so that it is visited first.
                worse = (first_child + (left_bound <= right_bound), max(left_bound, right_bound))
                better = (first_child + (left_bound > right_bound), min(left_bound, right_bound))
                for child_index, lower_bound in (worse, better):
                    stack[stack_size, _NODE_INDEX] = child_index
                    stack[stack_size, _LOWER_BOUND] = lower_bound
                    stack_size += lower_bound <= best.cost
                budget -= _NODE_WORK
                continue
            start, end = get_leaf_range(nodes, node_index)
            budget -= end - start
        best = scan_rules(tree, query, start, end, base_cost, best, cost_mode, True)
        if scanned_count == tree.firing_count > 0:
            return best, True
    return best, False


@inline
def evaluate_candidate(
    tree: SearchTree,
    best: BestRule,
    rule_index: int,
    rows: Float64Array,
    row_index: int,
    cost_mode: int,
) -> BestRule:
    """Return the better of `best` and one rule, which is evaluated condition by condition.

    This needs no `CostQuery`. A query computes the cost of every term in advance, which is slower
    for a few rules, and for thousands of groups or overlapping bells.
    """
    layout, rules = tree.layout, tree.rules
    cost = 0
    weight_cost = scale_weight_cost(rules[rule_index, rules.shape[1] + WEIGHT_COST], cost_mode)
    for word_index in range(layout.masks.shape[1]):
        word = rules[rule_index, word_index]
        condition_fields = compare_fields(word, 0, layout.masks[LOW_BITS, word_index])
        condition_fields &= layout.masks[TOP_BITS, word_index]
        while condition_fields and cost + weight_cost <= best.cost:
            bit_index = count_trailing_zeros(condition_fields)
            feature_index = layout.feature_by_bit[word_index, bit_index]
            condition_fields &= condition_fields - 1
            field = layout.fields[feature_index]
            term = get_term(rules, rule_index, field)
            value = rows[row_index, feature_index]
            term_cost = compute_term_cost(layout, field, term, value, cost_mode)
            cost = combine_costs(cost, term_cost, cost_mode)
    return select_better_rule(tree, best, rule_index, cost + weight_cost)


@kernel
def scan_imputed_row(
    tree: SearchTree, rule_count: int, rule_stats: Float64Array, views: Float64Array, cost_mode: int
) -> int:
    """Return the best of the first `rule_count` rules for one example, or NO_RULE.

    `rule_stats` is (at least rule_count, FIRST_SUM + class_count). `views` is (2, feature_count):
    the example with its imputed values, and without them for the rules that were set by an edit.
    """
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    for rule_index in range(rule_count):
        view_index = int(is_edited_rule(rule_stats, rule_index))
        best = evaluate_candidate(tree, best, rule_index, views, view_index, cost_mode)
    return best.rule_index

"""Represents a subtree of the delta segment by one rule, in the search for the nearest rule.

A stream of identifiers creates many rules that differ only in their category. All are equally far
from a row with another category, so bounds prune none of them, but the weight and code decide.
"""

import math

import numpy as np

from ruleengine.core.kernels.category_lookup import NO_LOOKUP
from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.rules.kernels.box_tree import HIGH_BOUND, LOW_BOUND, WINDOW_LOW, TraversalBuffers
from ruleengine.rules.kernels.box_tree_insert import STALE_NODE, DynamicBoxTree, count_children
from ruleengine.rules.kernels.cost import DISTANCE, INFINITE_COST
from ruleengine.rules.kernels.layout import LOW_BITS, TOP_BITS, AntecedentLayout, compare_fields
from ruleengine.rules.kernels.search import (
    MAX_FIRING_COST,
    NO_RULE,
    BestRule,
    SearchTree,
    select_better_rule,
)
from ruleengine.rules.kernels.search_tree import WEIGHT_COST, scale_weight_cost

# A representative is a rule's index, NO_RULE if no rule of the subtree can fire, or this value.
MIXED_NODE = -2  # the rules differ in a feature that is not large

_MAX_DEFERRING_CELLS = 4096


def select_deferred_axes(layout: AntecedentLayout) -> list[int]:
    """Return the large features if the others have so few combinations that many rules tie.

    Splitting on them last makes whole subtrees representable. With more combinations, splitting on
    them first finds the firing rules faster.
    """
    is_large = layout.fields["lookup_index"] != NO_LOOKUP
    cell_count = math.prod(layout.fields["count"][~is_large].clip(1).tolist())
    return np.flatnonzero(is_large).tolist() if cell_count <= _MAX_DEFERRING_CELLS else []


@inline
def _differs_only_in_large_features(tree: SearchTree, rule_index: int, other_index: int) -> bool:
    layout = tree.layout
    for word_index in range(layout.masks.shape[1]):
        differing_fields = layout.masks[TOP_BITS, word_index] & compare_fields(
            tree.rules[rule_index, word_index],
            tree.rules[other_index, word_index],
            layout.masks[LOW_BITS, word_index],
        )
        while differing_fields:
            bit_index = count_trailing_zeros(differing_fields)
            differing_fields &= differing_fields - 1
            feature_index = layout.feature_by_bit[word_index, bit_index]
            if layout.fields[feature_index]["lookup_index"] == NO_LOOKUP:
                return False
    return True


@inline
def _select_representative(tree: SearchTree, boxes: DynamicBoxTree, node_index: int) -> int:
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    for lane in range(count_children(boxes.box_tree, node_index)):
        child = boxes.box_tree.children[node_index, lane]
        rule_index = int(boxes.representatives[child] if child > 0 else ~child)
        if rule_index < NO_RULE:
            return MIXED_NODE
        if rule_index == NO_RULE or tree.rules[rule_index, WEIGHT_COST] >= INFINITE_COST:
            continue
        if best.rule_index != NO_RULE and not _differs_only_in_large_features(
            tree, rule_index, best.rule_index
        ):
            return MIXED_NODE
        weight_cost = scale_weight_cost(tree.rules[rule_index, WEIGHT_COST], DISTANCE)
        best = select_better_rule(tree, best, rule_index, weight_cost)
    return best.rule_index


@inline
def update_representatives(tree: SearchTree, boxes: DynamicBoxTree, rule_index: int) -> None:
    """Update the nodes above a rule after it was inserted or its weight changed."""
    node_index = boxes.box_parents[rule_index] if len(tree.layout.lookups.ranges) else -1
    while node_index >= 0:
        for lane in range(count_children(boxes.box_tree, node_index)):
            child = boxes.box_tree.children[node_index, lane]
            if child > 0 and boxes.representatives[child] == STALE_NODE:
                boxes.representatives[child] = _select_representative(tree, boxes, child)
        boxes.representatives[node_index] = _select_representative(tree, boxes, node_index)
        node_index = boxes.node_parents[node_index] if node_index else -1


@inline
def find_representative(
    layout: AntecedentLayout,
    boxes: DynamicBoxTree,
    traversal: TraversalBuffers,
    node_index: int,
    lane: int,
) -> int:
    """Return the nearest rule below `lane`, NO_RULE, or MIXED_NODE if that needs a search."""
    rule_index = int(boxes.representatives[boxes.box_tree.children[node_index, lane]])
    if rule_index < NO_RULE:
        return MIXED_NODE
    for axis in range(len(layout.fields)):
        if layout.fields[axis]["lookup_index"] != NO_LOOKUP:
            bounds = boxes.box_tree.bounds[node_index * len(boxes.scales) + axis]
            coordinate = traversal.query_point[axis, WINDOW_LOW]
            if bounds[LOW_BOUND, lane] <= coordinate <= bounds[HIGH_BOUND, lane]:
                return MIXED_NODE  # a rule may have the row's category
    return rule_index

"""The rule graph as arrays: a prefix tree on amplitude terms, which is updated in place.

There is one level for each feature. A node represents up to `LEVELS_PER_NODE` consecutive levels
that do not branch. No node crosses a multiple of `LEVELS_PER_NODE`, and siblings and rules are kept
sorted, so the tree does not depend on the order of insertions and deletions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ruleengine.complex.kernels.membership import (
    FIRST_TERM,
    MISMATCH_COST,
    MISSING,
    ComplexLayout,
    RowMemberships,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import get_element_pointer
from ruleengine.utils.typing import AnyArray, Float64Array, Int32Array, Int64Array, UInt8Array

LEVELS_PER_NODE = 4
LOOKAHEAD_LEVELS = 32  # the number of levels below a node that its bound covers
PENALTY_UNITS_PER_BIT = 8
_TIER_COUNT = 3
_MAX_BOUNDED_LEVELS = 8 * LOOKAHEAD_LEVELS  # in deeper trees the bound is too weak to save time
_MAX_PENALTY = 255  # the sum over all tiers of one level

# The columns of a node. The first LEVELS_PER_NODE hold its slots, padded with 0.
# CHILD, SIBLING: node indices, or 0 for none. In a leaf, CHILD is 1 + the entry of its first rule.
# END_LEVEL: the multiple of LEVELS_PER_NODE that follows the node's levels, plus 1 in a leaf.
# LOG_SUPPORT: log2 of the node's support bound, in fixed point.
# SUBTREE_MASKS: a byte for each level from the end level, with a bit for each term in the subtree.
CHILD, SIBLING, END_LEVEL, LOG_SUPPORT, SUBTREE_MASKS = range(LEVELS_PER_NODE, LEVELS_PER_NODE + 5)
NODE_COLUMN_COUNT = SUBTREE_MASKS + LOOKAHEAD_LEVELS // LEVELS_PER_NODE
LOG_SUPPORT_SCALE, LOG_SUPPORT_BIAS = 256, 1100  # map log2 of a support to a positive integer

# The elements of `PrefixTree.sizes`.
NODE_COUNT, ENTRY_COUNT, ACTIVE_COUNT, PINNED_COUNT = range(4)
# The columns of `rule_stats`. The pin is 1 + the weight of a pinned rule, and 0 for other rules.
PIN_COLUMN, FIRST_COUNT_COLUMN = 0, 1


class PrefixTree(NamedTuple):
    """The nodes and the rules. An entry is an index into the arrays of the rules."""

    slot_offsets: Int64Array  # (level_count,): the first slot of each level
    nodes: AnyArray  # (node_capacity, NODE_COLUMN_COUNT); node 0 is the root
    support_bounds: Float64Array  # (node_capacity,): an upper bound on the subtree's support
    terms: AnyArray  # (rule_capacity, level_count)
    phases: UInt8Array  # (rule_capacity, level_count)
    rule_stats: Float64Array  # (rule_capacity, FIRST_COUNT_COLUMN + class_count)
    supports: Float64Array  # (rule_capacity,): the largest class count times the rule's weight
    class_indices: Int32Array  # (rule_capacity,)
    next_links: AnyArray  # (rule_capacity,): 1 + the next entry of the same leaf, or 0
    sizes: Int64Array  # (4,)


def allocate_preferred_masks(level_count: int) -> UInt8Array:
    """Allocate two rows for each tier: the preferred terms and the penalty of each level."""
    return np.zeros((2 * _TIER_COUNT, level_count + 2 * LOOKAHEAD_LEVELS), np.uint8)


@inline
def get_term_bit(term: int) -> int:
    return 1 << (term & 7)


@inline
def fill_preferred_masks(
    layout: ComplexLayout, memberships: RowMemberships, preferred_masks: UInt8Array
) -> None:
    """Write a row's preferred terms and penalties for `compute_subtree_bound`.

    Tier k of a level has the row's k + 1 best terms. Its penalty is the additional cost of a
    subtree that contains none of them.
    """
    if len(layout.axes) > _MAX_BOUNDED_LEVELS:
        return
    for level in range(len(layout.axes)):
        axis = layout.axes[level]
        best_term = memberships.best_terms[level]
        mask = get_term_bit(best_term) if best_term else 0
        if not axis["is_continuous"]:
            preferred_masks[0, level] = mask
            preferred_masks[1, level] = MISMATCH_COST * PENALTY_UNITS_PER_BIT
            continue
        previous_penalty = 0
        for tier in range(_TIER_COUNT):
            next_term, min_cost = 0, _MAX_PENALTY / PENALTY_UNITS_PER_BIT
            for term in range(MISSING, FIRST_TERM + axis["term_count"]):
                cost = memberships.costs[axis["slot_offset"] + term]
                is_better = (cost < min_cost) & (mask & get_term_bit(term) == 0)
                next_term, min_cost = (term, cost) if is_better else (next_term, min_cost)
            penalty = int(min_cost * PENALTY_UNITS_PER_BIT)
            preferred_masks[2 * tier, level] = mask
            preferred_masks[2 * tier + 1, level] = penalty - previous_penalty
            mask |= get_term_bit(next_term)
            previous_penalty = penalty


def _emit_subtree_bound(
    _typing_context: Any, nodes_type: Any, _offset_type: Any, masks_type: Any, _level_type: Any
) -> Any:
    def emit_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        nodes, offset, preferred_masks, level = arguments
        byte_vector = ir.VectorType(ir.IntType(8), LOOKAHEAD_LEVELS)
        int32_vector = ir.VectorType(ir.IntType(32), LOOKAHEAD_LEVELS)
        zeros = byte_vector(None)
        shape = context.make_array(masks_type)(context, builder, preferred_masks).shape
        column_count = builder.extract_value(shape, 1)

        def load_vector(array_type: Any, array: Any, index: Any) -> Any:
            address = get_element_pointer(context, builder, array_type, array, index)
            return builder.load(builder.bitcast(address, byte_vector.as_pointer()), align=1)

        def load_mask_row(row: int) -> Any:
            row_offset = builder.mul(column_count, column_count.type(row))
            return load_vector(masks_type, preferred_masks, builder.add(row_offset, level))

        subtree_masks = load_vector(nodes_type, nodes, offset)
        penalties = zeros
        for tier in range(_TIER_COUNT):
            common_terms = builder.and_(subtree_masks, load_mask_row(2 * tier))
            is_disjoint = builder.icmp_unsigned("==", common_terms, zeros)
            tier_penalties = builder.select(is_disjoint, load_mask_row(2 * tier + 1), zeros)
            penalties = builder.add(penalties, tier_penalties)
        reduce_sum = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(int32_vector.element, [int32_vector]),
            f"llvm.vector.reduce.add.v{LOOKAHEAD_LEVELS}i32",
        )
        return builder.call(reduce_sum, [builder.zext(penalties, int32_vector)])

    return types.int32(nodes_type, types.int64, masks_type, types.int64), emit_code


# compute_subtree_bound(nodes, offset, preferred_masks, level) returns a lower bound on the cost of
# the levels below a node, in penalty units, without visiting them. `offset` is the flat index of
# the node's subtree masks, and `level` is the level of the first mask.
compute_subtree_bound: Callable[[AnyArray, int, UInt8Array, int], int] = intrinsic(
    _emit_subtree_bound
)


@inline
def is_leaf(nodes: AnyArray, node: int) -> int:
    return int(nodes[node, END_LEVEL] & 1)


@inline
def get_end_level(nodes: AnyArray, node: int) -> int:
    return int(nodes[node, END_LEVEL]) - is_leaf(nodes, node)


@inline
def _find_child(tree: PrefixTree, parent: int, slot: int) -> tuple[int, int]:
    """Return the last child whose first slot is below `slot`, and the next child; 0 for none."""
    previous = 0
    child = int(tree.nodes[parent, CHILD])
    while child and tree.nodes[child, 0] < slot:
        previous = child
        child = int(tree.nodes[child, SIBLING])
    return previous, child


@inline
def _match_prefix(
    tree: PrefixTree, node: int, terms: AnyArray, rule: int, level: int
) -> tuple[int, bool]:
    """Return how many leading levels of `node` match the rule, and whether all of them do."""
    for step in range(LEVELS_PER_NODE):
        if tree.nodes[node, step] == 0:
            return step, True
        if tree.nodes[node, step] != tree.slot_offsets[level + step] + terms[rule, level + step]:
            return step, False
    return LEVELS_PER_NODE, True


@inline
def _find_phases(
    tree: PrefixTree, leaf: int, phases: UInt8Array, rule: int
) -> tuple[int, int, bool]:
    """Search the sorted rules of `leaf` for `phases[rule]`.

    Return the link to the last smaller rule, the link to the next rule, and whether the latter has
    equal phases. A link is 1 + an entry, or 0 for none.
    """
    previous_link = 0
    link = int(tree.nodes[leaf, CHILD])
    while link:
        level = 0
        while level < phases.shape[1] and tree.phases[link - 1, level] == phases[rule, level]:
            level += 1
        if level == phases.shape[1] or tree.phases[link - 1, level] > phases[rule, level]:
            return previous_link, link, level == phases.shape[1]
        previous_link = link
        link = int(tree.next_links[link - 1])
    return previous_link, 0, False


@inline
def _allocate_node(tree: PrefixTree) -> int:
    tree.sizes[NODE_COUNT] += 1
    return int(tree.sizes[NODE_COUNT] - 1)


@inline
def _split_node(tree: PrefixTree, node: int, prefix_length: int) -> None:
    """Move the levels of `node` after the first `prefix_length` into a new child."""
    nodes = tree.nodes
    child = _allocate_node(tree)
    for step in range(prefix_length, LEVELS_PER_NODE):
        nodes[child, step - prefix_length] = nodes[node, step]
        nodes[node, step] = 0
    for column in range(CHILD, NODE_COLUMN_COUNT):
        nodes[child, column] = nodes[node, column]
    nodes[child, SIBLING] = 0
    nodes[node, CHILD] = child
    nodes[node, END_LEVEL] = get_end_level(nodes, node)  # clears the leaf flag
    tree.support_bounds[child] = tree.support_bounds[node]


@inline
def _insert_path(tree: PrefixTree, terms: AnyArray, rule: int, path: Int64Array) -> int:
    """Create the rule's missing nodes, write its nodes into `path`, and return their number."""
    level_count = terms.shape[1]
    node, level, depth = 0, 0, 1
    while level < level_count:
        slot = tree.slot_offsets[level] + terms[rule, level]
        previous, child = _find_child(tree, node, slot)
        if child == 0 or tree.nodes[child, 0] != slot:
            sibling = child
            child = _allocate_node(tree)
            end_level = (level // LEVELS_PER_NODE + 1) * LEVELS_PER_NODE
            for child_level in range(level, min(end_level, level_count)):
                child_slot = tree.slot_offsets[child_level] + terms[rule, child_level]
                tree.nodes[child, child_level - level] = child_slot
            tree.nodes[child, SIBLING] = sibling
            leaf_flag = 1 if end_level >= level_count else 0
            tree.nodes[child, END_LEVEL] = end_level + leaf_flag
            if previous:
                tree.nodes[previous, SIBLING] = child
            else:
                tree.nodes[node, CHILD] = child
        match_length, is_full_match = _match_prefix(tree, child, terms, rule, level)
        if not is_full_match:
            _split_node(tree, child, match_length)
        path[depth] = node = child
        level += match_length
        depth += 1
    return depth


@inline
def _update_subtree_masks(
    tree: PrefixTree, terms: AnyArray, rule: int, path: Int64Array, mask_words: Int64Array
) -> None:
    """Add the rule's terms to the subtree masks of the nodes in `path`.

    `mask_words` is scratch space, with the bytes of `LEVELS_PER_NODE` levels in each element.
    """
    for level in range(terms.shape[1]):
        word, step = divmod(level, LEVELS_PER_NODE)
        if step == 0:
            mask_words[word] = 0
        mask_words[word] |= get_term_bit(terms[rule, level]) << 8 * step
    for node in path:
        first_word = get_end_level(tree.nodes, node) // LEVELS_PER_NODE
        for word in range(NODE_COLUMN_COUNT - SUBTREE_MASKS):
            tree.nodes[node, SUBTREE_MASKS + word] |= mask_words[first_word + word]


@inline
def _is_active(tree: PrefixTree, entry: int) -> bool:
    """Return whether `entry` has a positive count. A deleted rule keeps its storage."""
    return bool(tree.rule_stats[entry, FIRST_COUNT_COLUMN + tree.class_indices[entry]] > 0.0)


@inline
def _set_rule_stats(tree: PrefixTree, entry: int, rule_stats: Float64Array, rule: int) -> None:
    if _is_active(tree, entry):
        tree.sizes[ACTIVE_COUNT] -= 1
        if tree.rule_stats[entry, PIN_COLUMN] > 0.0:
            tree.sizes[PINNED_COUNT] -= 1
    class_index, max_count = 0, 0.0
    for column in range(rule_stats.shape[1]):
        tree.rule_stats[entry, column] = rule_stats[rule, column]
        if column >= FIRST_COUNT_COLUMN and rule_stats[rule, column] > max_count:
            class_index, max_count = column - FIRST_COUNT_COLUMN, rule_stats[rule, column]
    pin = rule_stats[rule, PIN_COLUMN]
    weight = pin - 1.0 if pin else 1.0
    tree.class_indices[entry] = class_index
    tree.supports[entry] = max_count * weight
    if max_count > 0.0:
        tree.sizes[ACTIVE_COUNT] += 1
        if pin > 0.0:
            tree.sizes[PINNED_COUNT] += 1


@inline
def _set_support_bound(tree: PrefixTree, node: int, bound: float) -> None:
    tree.support_bounds[node] = bound
    log_support = np.log2(bound) + LOG_SUPPORT_BIAS if bound > 0.0 else 0.0
    tree.nodes[node, LOG_SUPPORT] = math.ceil(log_support * LOG_SUPPORT_SCALE)


@inline
def _sum_child_supports(tree: PrefixTree, node: int) -> float:
    total_support = 0.0
    link = int(tree.nodes[node, CHILD])
    while link:
        if is_leaf(tree.nodes, node):
            total_support += tree.supports[link - 1]
            link = int(tree.next_links[link - 1])
        else:
            total_support += tree.support_bounds[link]
            link = int(tree.nodes[link, SIBLING])
    return total_support


@inline
def _merge_only_child(tree: PrefixTree, node: int) -> None:
    """Undo `_split_node` if `node` has one child that ends at the same level."""
    nodes = tree.nodes
    child = int(nodes[node, CHILD])
    if nodes[child, SIBLING] or get_end_level(nodes, child) != get_end_level(nodes, node):
        return
    child_step = 0
    for step in range(LEVELS_PER_NODE):
        if nodes[node, step] == 0:
            nodes[node, step] = nodes[child, child_step]
            child_step += 1
    nodes[node, CHILD], nodes[node, END_LEVEL] = nodes[child, CHILD], nodes[child, END_LEVEL]


@inline
def _compute_first_mask_word(tree: PrefixTree, parent: int, stack: Int64Array) -> int:
    """Return the terms on the `LEVELS_PER_NODE` levels below `parent`, after a deletion.

    `stack` is (LEVELS_PER_NODE, 2): scratch space for a node and the offset of its first level.
    """
    nodes = tree.nodes
    first_level = get_end_level(nodes, parent)
    stack[0, 0], stack[0, 1] = nodes[parent, CHILD], 0
    mask_word, depth = 0, 1
    while depth and mask_word != nodes[parent, SUBTREE_MASKS]:  # a deletion adds no term
        node, offset = stack[depth - 1, 0], stack[depth - 1, 1]
        if node == 0:
            depth -= 1
            continue
        stack[depth - 1, 0] = nodes[node, SIBLING]
        for step in range(LEVELS_PER_NODE):
            if nodes[node, step]:
                term = nodes[node, step] - tree.slot_offsets[first_level + offset]
                mask_word |= get_term_bit(term) << 8 * offset
                offset += 1
        if offset < LEVELS_PER_NODE and not is_leaf(nodes, node):
            stack[depth, 0], stack[depth, 1] = nodes[node, CHILD], offset
            depth += 1
    return mask_word


@inline
def _recompute_subtree_masks(tree: PrefixTree, node: int, stack: Int64Array) -> None:
    nodes = tree.nodes
    word_shift = 0
    if get_end_level(nodes, nodes[node, CHILD]) != get_end_level(nodes, node):
        word_shift = 1
        nodes[node, SUBTREE_MASKS] = _compute_first_mask_word(tree, node, stack)
    for column in range(SUBTREE_MASKS + word_shift, NODE_COLUMN_COUNT):
        nodes[node, column] = 0
    child = int(nodes[node, CHILD])
    while child:
        for column in range(SUBTREE_MASKS + word_shift, NODE_COLUMN_COUNT):
            nodes[node, column] |= nodes[child, column - word_shift]
        child = int(nodes[child, SIBLING])


@inline
def _shrink_path(tree: PrefixTree, path: Int64Array, stack: Int64Array) -> None:
    """Restore the nodes of `path`, from the leaf up, after a rule lost support or was unlinked.

    Probabilities depend on the bounds, so these must equal those of a newly built tree.
    """
    nodes = tree.nodes
    for step in range(len(path) - 1, -1, -1):
        node = path[step]
        if step and nodes[node, CHILD] == 0:
            previous, _ = _find_child(tree, path[step - 1], nodes[node, 0])
            if previous:
                nodes[previous, SIBLING] = nodes[node, SIBLING]
            else:
                nodes[path[step - 1], CHILD] = nodes[node, SIBLING]
            continue
        if step and not is_leaf(nodes, node):
            _recompute_subtree_masks(tree, node, stack)
            _merge_only_child(tree, node)
        _set_support_bound(tree, node, _sum_child_supports(tree, node))


@inline
def _set_next_link(tree: PrefixTree, leaf: int, previous_link: int, link: int) -> None:
    if previous_link:
        tree.next_links[previous_link - 1] = link
    else:
        tree.nodes[leaf, CHILD] = link


@kernel
def insert_rules(
    tree: PrefixTree, terms: AnyArray, phases: UInt8Array, rule_stats: Float64Array
) -> None:
    """Insert, overwrite or, if their counts are 0, delete rules. `tree` needs capacity for all.

    `terms` and `phases` are (rule_count, level_count), and `rule_stats` is
    (rule_count, FIRST_COUNT_COLUMN + class_count). Rules are inserted in reverse order, so sorted
    input always goes to the head of the linked lists.
    """
    path = np.zeros(terms.shape[1] + 1, np.int64)  # starts with the root
    mask_words = np.zeros(terms.shape[1] // LEVELS_PER_NODE + NODE_COLUMN_COUNT, np.int64)
    stack = np.empty((LEVELS_PER_NODE, 2), np.int64)
    for rule in range(len(terms) - 1, -1, -1):
        depth = _insert_path(tree, terms, rule, path)
        leaf = path[depth - 1]
        previous_link, link, has_entry = _find_phases(tree, leaf, phases, rule)
        entry = link - 1 if has_entry else tree.sizes[ENTRY_COUNT]
        if not has_entry:
            _update_subtree_masks(tree, terms, rule, path[1:depth], mask_words)
            tree.sizes[ENTRY_COUNT] = entry + 1
            tree.next_links[entry] = link
            _set_next_link(tree, leaf, previous_link, entry + 1)
            for level in range(terms.shape[1]):
                tree.terms[entry, level] = terms[rule, level]
                tree.phases[entry, level] = phases[rule, level]
        previous_support = tree.supports[entry]
        _set_rule_stats(tree, entry, rule_stats, rule)
        support_increase = tree.supports[entry] - previous_support
        is_deleted = not _is_active(tree, entry)
        if is_deleted:
            _set_next_link(tree, leaf, previous_link, tree.next_links[entry])
        if is_deleted or support_increase < 0.0:
            # Recomputed, because rounding in a subtraction could make a bound too small.
            _shrink_path(tree, path[:depth], stack)
        elif support_increase > 0.0:
            for node in path[:depth]:
                _set_support_bound(tree, node, tree.support_bounds[node] + support_increase)


@kernel
def find_tree_entries(tree: PrefixTree, terms: AnyArray, phases: UInt8Array) -> Int64Array:
    """Return the entry of each antecedent or -1, as (rule_count,).

    `terms` and `phases` are (rule_count, level_count).
    """
    entries = np.full(len(terms), -1)
    for rule in range(len(terms)):
        node, level = 0, 0
        is_match = True
        while is_match and level < terms.shape[1]:
            node = _find_child(tree, node, tree.slot_offsets[level] + terms[rule, level])[1]
            match_length, is_full_match = _match_prefix(tree, node, terms, rule, level)
            level += match_length
            is_match = is_full_match and node > 0
        if is_match:
            _, link, has_entry = _find_phases(tree, node, phases, rule)
            entries[rule] = link - 1 if has_entry else -1
    return entries


@inline
def _is_ordered_after(tree: PrefixTree, entry: int, terms: AnyArray, phases: UInt8Array) -> bool:
    for level in range(terms.shape[1]):
        if tree.terms[entry, level] != terms[0, level]:
            return bool(tree.terms[entry, level] > terms[0, level])
    for level in range(terms.shape[1]):
        if tree.phases[entry, level] != phases[0, level]:
            return bool(tree.phases[entry, level] > phases[0, level])
    return False


@kernel
def list_entries_after(
    tree: PrefixTree, terms: AnyArray, phases: UInt8Array, max_entries: int
) -> Int64Array:
    """Return the entries of the rules that follow a cursor antecedent, in depth-first order.

    The cursor's `terms` and `phases` are (1, level_count). The result is (entry_count,), with
    entry_count <= `max_entries`.
    """
    entries = np.empty(max_entries, np.int64)
    entry_count = 0
    # Each frame is a node and its level. The level is -1 once the path has passed the cursor.
    stack = np.empty((terms.shape[1] + 2, 2), np.int64)
    stack[0, 0], stack[0, 1] = tree.nodes[0, CHILD], 0
    depth = 1
    while depth and entry_count < max_entries:
        node, level = stack[depth - 1, 0], stack[depth - 1, 1]
        if node == 0:
            depth -= 1
            continue
        stack[depth - 1, 0] = tree.nodes[node, SIBLING]
        if level >= 0:
            match_length, is_full_match = _match_prefix(tree, node, terms, 0, level)
            level += match_length
            if not is_full_match:
                if tree.nodes[node, match_length] < tree.slot_offsets[level] + terms[0, level]:
                    continue
                level = -1
        link = tree.nodes[node, CHILD]
        if not is_leaf(tree.nodes, node):
            stack[depth, 0], stack[depth, 1] = link, level
            depth += 1
            continue
        while link and entry_count < max_entries:
            entry = link - 1
            if level < 0 or _is_ordered_after(tree, entry, terms, phases):
                entries[entry_count] = entry
                entry_count += 1
            link = tree.next_links[entry]
    return entries[:entry_count]

"""Inference by breadth-first search of the prefix tree, with early termination.

A node's key is its cost, plus a lower bound on the cost below it, minus log2 of its support. Its
rules therefore add at most 2^-key to a score. Each round expands the nodes whose keys are within an
increasing limit and defers the others, until the deferred nodes cannot change the prediction.
"""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.complex.kernels.membership import (
    ComplexLayout,
    RowMemberships,
    compute_memberships,
    compute_phase_angle,
    is_condition_false,
    mark_novel_values,
)
from ruleengine.complex.kernels.prefix_tree import (
    CHILD,
    LOG_SUPPORT,
    LOG_SUPPORT_BIAS,
    LOG_SUPPORT_SCALE,
    NODE_COLUMN_COUNT,
    PENALTY_UNITS_PER_BIT,
    SIBLING,
    SUBTREE_MASKS,
    PrefixTree,
    compute_subtree_bound,
    fill_preferred_masks,
    get_end_level,
    is_leaf,
)
from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, NO_CLASS, PredictionBatch
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import bits_to_float, prefetch
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array, UInt8Array

# Probabilities include every node that could add 2^-9 of the total score.
PROBABILITY_PRECISION_BITS = 9.0
NODE_BLOCK_SIZE = 128
_INITIAL_LIMIT = 12.0
_MIN_LIMIT_STEP, _MAX_LIMIT_STEP = 4.0, 8.0
_LIMIT_STEP_FRACTION = 0.3
_ROUNDING_TOLERANCE = 2.0**-60
_UINT64_ONE = np.uint64(1)


class ScoreAccumulator(NamedTuple):
    """The running class scores of one row, in units of 2^-scale_exponent."""

    scores: Float64Array  # (class_count,)
    max_contributions: Float64Array  # (class_count,): the score of the class's strongest rule
    best_entries: Int64Array  # (class_count,): the entry of that rule, or -1
    scale_exponent: Float64Array  # (1,)


class NodeQueue(NamedTuple):
    nodes: AnyArray  # (capacity,)
    costs: Float64Array  # (capacity,)


class ComplexPredictArgs(NamedTuple):
    layout: ComplexLayout
    tree: PrefixTree
    memberships: RowMemberships
    preferred_term_masks: UInt8Array  # (2 * tier_count, padded_level_count)
    accumulator: ScoreAccumulator
    queue: NodeQueue  # the nodes to visit, with the costs of their parents
    expanded_leaves: NodeQueue  # the leaves whose rules are to be scored
    deferred: NodeQueue  # the nodes whose keys exceeded the limit
    deferred_keys: Float64Array  # (capacity,)
    block_costs: Float64Array  # (NODE_BLOCK_SIZE, 2): the costs and keys of a block of `queue`
    allows_all_missing: bool
    rows: Float64Array  # (row_count, feature_count)
    batch: PredictionBatch
    log_scores: Float64Array  # (row_count, class_count) for log2 of the scores, or empty


@inline
def reset_scores(accumulator: ScoreAccumulator) -> None:
    accumulator.scale_exponent[0] = np.inf
    for class_index in range(len(accumulator.scores)):
        accumulator.scores[class_index] = 0.0
        accumulator.max_contributions[class_index] = 0.0
        accumulator.best_entries[class_index] = -1


@inline
def add_rule_score(args: ComplexPredictArgs, entry: int, cost: float) -> None:
    """Add the real part of the rule's support times its firing to the score of its class."""
    accumulator, tree = args.accumulator, args.tree
    if cost < accumulator.scale_exponent[0]:
        rescale_factor = np.exp2(cost - accumulator.scale_exponent[0])
        accumulator.scale_exponent[0] = cost
        for class_index in range(len(accumulator.scores)):
            accumulator.scores[class_index] *= rescale_factor
            accumulator.max_contributions[class_index] *= rescale_factor
    cosine = math.cos(compute_phase_angle(args.layout, args.memberships, tree.phases, entry))
    contribution = tree.supports[entry] * np.exp2(accumulator.scale_exponent[0] - cost) * cosine
    consequent = tree.class_indices[entry]
    accumulator.scores[consequent] += contribution
    if contribution > accumulator.max_contributions[consequent]:
        accumulator.max_contributions[consequent] = contribution
        accumulator.best_entries[consequent] = entry


@inline
def summarize_scores(accumulator: ScoreAccumulator) -> tuple[int, float, float]:
    """Return the best class, its margin over the second best, and the total score."""
    best_class = NO_CLASS
    best_score = second_score = total_score = 0.0
    for class_index in range(len(accumulator.scores)):
        score = accumulator.scores[class_index]
        best_class = class_index if score > best_score else best_class
        second_score = max(second_score, min(best_score, score))
        best_score = max(best_score, score)
        total_score += score
    return best_class, best_score - second_score, total_score


@inline
def _get_log_support(nodes: AnyArray, node: int) -> float:
    return float(nodes[node, LOG_SUPPORT] * (1 / LOG_SUPPORT_SCALE) - LOG_SUPPORT_BIAS)


@inline
def _compute_node_costs(args: ComplexPredictArgs, head: np.uint64, end: np.uint64) -> None:
    """Write the costs and keys of the queued nodes from `head` to `end` into `block_costs`.

    This is a separate loop so that its iterations have no data dependencies.
    """
    nodes, costs, queue = args.tree.nodes, args.memberships.costs, args.queue
    for index in range(head, end):
        node = queue.nodes[index]
        cost = queue.costs[index] + (
            (costs[nodes[node, 0]] + costs[nodes[node, 1]])
            + (costs[nodes[node, 2]] + costs[nodes[node, 3]])
        )
        subtree_bound = compute_subtree_bound(
            nodes,
            node * NODE_COLUMN_COUNT + SUBTREE_MASKS,
            args.preferred_term_masks,
            get_end_level(nodes, node),
        )
        key = cost + subtree_bound * (1 / PENALTY_UNITS_PER_BIT) - _get_log_support(nodes, node)
        args.block_costs[index - head, 0], args.block_costs[index - head, 1] = cost, key


@inline
def _add_leaf_scores(args: ComplexPredictArgs, leaf_count: np.uint64) -> None:
    tree = args.tree
    for index in range(leaf_count):
        link = tree.nodes[args.expanded_leaves.nodes[index], CHILD]
        while link:
            if tree.supports[link - 1] > 0.0:
                add_rule_score(args, link - 1, args.expanded_leaves.costs[index])
            link = tree.next_links[link - 1]


@inline
def _expand_nodes(
    args: ComplexPredictArgs, limit: float, queued_count: int, previous_deferred_count: int
) -> int:
    """Expand every node whose key is at most `limit`, and return the number of deferred nodes.

    The loops are branchless, because their branches would be mispredicted: every element is
    stored, and it is kept only if the length of its array is then incremented.
    """
    nodes = args.tree.nodes
    queue, leaves = args.queue, args.expanded_leaves
    deferred, deferred_keys = args.deferred, args.deferred_keys
    head, tail = np.uint64(0), np.uint64(queued_count)

    # Move the deferred nodes that are now within the limit to `leaves`, used as scratch space.
    deferred_count = resumed_count = np.uint64(0)
    for index in range(previous_deferred_count):
        node, cost, key = deferred.nodes[index], deferred.costs[index], deferred_keys[index]
        deferred.nodes[deferred_count], deferred.costs[deferred_count] = node, cost
        deferred_keys[deferred_count] = key
        leaves.nodes[resumed_count], leaves.costs[resumed_count] = node, cost
        deferred_count += np.uint64(key > limit)
        resumed_count += np.uint64(key <= limit)

    # Keep the leaves among them, and enqueue the children of the others.
    leaf_count = np.uint64(0)
    for index in range(resumed_count):
        node, cost = leaves.nodes[index], leaves.costs[index]
        queue.nodes[tail], queue.costs[tail] = nodes[node, CHILD], cost
        leaves.nodes[leaf_count], leaves.costs[leaf_count] = node, cost
        leaf_flag = np.uint64(is_leaf(nodes, node))
        tail += leaf_flag ^ _UINT64_ONE
        leaf_count += leaf_flag

    while head < tail:
        end = min(tail, head + np.uint64(NODE_BLOCK_SIZE))
        _compute_node_costs(args, head, end)
        for index in range(head, end):
            node = queue.nodes[index]
            cost, key = args.block_costs[index - head, 0], args.block_costs[index - head, 1]
            expand_flag = np.uint64(key <= limit)
            leaf_flag = np.uint64(is_leaf(nodes, node))
            queue.nodes[tail], queue.costs[tail] = nodes[node, SIBLING], queue.costs[index]
            tail += np.uint64(nodes[node, SIBLING] != 0)
            queue.nodes[tail], queue.costs[tail] = nodes[node, CHILD], cost
            leaves.nodes[leaf_count], leaves.costs[leaf_count] = node, cost
            deferred.nodes[deferred_count], deferred.costs[deferred_count] = node, cost
            deferred_keys[deferred_count] = key
            prefetch(nodes, nodes[node, SIBLING] * NODE_COLUMN_COUNT)
            descend_flag = expand_flag & (leaf_flag ^ _UINT64_ONE)
            prefetch(nodes, nodes[node, CHILD] * NODE_COLUMN_COUNT * np.int64(descend_flag))
            tail += descend_flag
            leaf_count += expand_flag & leaf_flag
            deferred_count += expand_flag ^ _UINT64_ONE
        head = end
    _add_leaf_scores(args, leaf_count)
    return int(np.int64(deferred_count))


@inline
def _compute_remaining_bound(args: ComplexPredictArgs, deferred_count: int) -> float:
    """Return an upper bound on the score that the deferred nodes can add.

    Reinterpreting (x + 1023) * 2^52 as a float interpolates 2^x linearly, which never
    underestimates it.
    """
    bound = 0.0
    biased_scale = args.accumulator.scale_exponent[0] + 1023.0
    for index in range(deferred_count):
        biased_exponent = min(max(biased_scale - args.deferred_keys[index], 1.0), 2000.0)
        bound += bits_to_float(int(biased_exponent * 2.0**52))
    return bound


@inline
def _compute_next_limit(
    args: ComplexPredictArgs, limit: float, deferred_count: int, precision_bits: float
) -> float:
    """Return the key limit of the next round, or infinity if the prediction is final."""
    _, margin, total_score = summarize_scores(args.accumulator)
    if total_score == 0.0:
        relative_limit = limit + _get_log_support(args.tree.nodes, 0)
        return limit + max(_MIN_LIMIT_STEP, _LIMIT_STEP_FRACTION * relative_limit)
    precision_limit = args.accumulator.scale_exponent[0] - np.log2(total_score) + precision_bits
    if limit < precision_limit:
        return float(precision_limit + 0.5)
    remaining_bound = _compute_remaining_bound(args, deferred_count)
    bound_ratio = remaining_bound / max(margin, total_score * _ROUNDING_TOLERANCE)
    return np.inf if bound_ratio < 1.0 else limit + min(np.log2(bound_ratio) + 1.0, _MAX_LIMIT_STEP)


@inline
def _search_tree(args: ComplexPredictArgs, precision_bits: float) -> tuple[float, int]:
    """Accumulate the scores, and return the last round's limit and the number of deferred nodes."""
    fill_preferred_masks(args.layout, args.memberships, args.preferred_term_masks)
    args.queue.nodes[0], args.queue.costs[0] = args.tree.nodes[0, CHILD], 0.0
    queued_count = 1 if args.queue.nodes[0] else 0
    deferred_count = 0
    last_limit = limit = _INITIAL_LIMIT - _get_log_support(args.tree.nodes, 0)
    while queued_count + deferred_count and limit < np.inf:
        deferred_count = _expand_nodes(args, limit, queued_count, deferred_count)
        queued_count = 0
        last_limit = limit
        limit = _compute_next_limit(args, limit, deferred_count, precision_bits)
    return last_limit, deferred_count


@inline
def _find_strongest_rule(
    args: ComplexPredictArgs, class_index: int, last_limit: float, deferred_count: int
) -> int:
    """Return the entry of the class's strongest rule, regardless of where the search stopped.

    This can expand more nodes, which modifies the scores.
    """
    accumulator = args.accumulator
    limit = accumulator.scale_exponent[0] - np.log2(accumulator.max_contributions[class_index])
    if deferred_count and limit > last_limit:
        _expand_nodes(args, limit, 0, deferred_count)
    return int(accumulator.best_entries[class_index])


@inline
def _is_covered(args: ComplexPredictArgs, row: int, entry: int) -> bool:
    has_false_condition = False
    for feature in range(args.rows.shape[1]):
        term = args.tree.terms[entry, feature]
        has_false_condition |= is_condition_false(
            args.layout, args.memberships, feature, term, args.rows[row, feature]
        )
    return not has_false_condition


@inline
def _get_error_code(args: ComplexPredictArgs, row: int) -> int:
    """Return the error code of the row, or 0 if it is valid."""
    is_valid = args.allows_all_missing
    for feature in range(args.rows.shape[1]):
        if np.isinf(args.rows[row, feature]):
            return INFINITE_VALUE
        is_valid |= not np.isnan(args.rows[row, feature])
    return 0 if is_valid else ALL_MISSING


@inline
def _write_probabilities(
    args: ComplexPredictArgs, row: int, best_class: int, total_score: float
) -> None:
    """Normalize the scores, smoothed by one pseudo-example that is split evenly among classes."""
    accumulator, probabilities = args.accumulator, args.batch.probabilities
    class_count = len(accumulator.scores)
    pseudo_score = 1.0
    if best_class >= 0:
        support = args.tree.supports[accumulator.best_entries[best_class]]
        pseudo_score = accumulator.max_contributions[best_class] / max(support, 1.0)
    for class_index in range(class_count):
        smoothed_score = accumulator.scores[class_index] + pseudo_score / class_count
        probabilities[row, class_index] = smoothed_score / (total_score + pseudo_score)


@kernel
def pack_predict_args(args: ComplexPredictArgs) -> KernelArgs[ComplexPredictArgs]:
    """Pack `args` without copying its arrays. `ComplexPredictArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def predict_rows(packed_args: KernelArgs[ComplexPredictArgs]) -> None:
    """Classify `rows`, which is (row_count, feature_count), into `batch` and `log_scores`.

    Empty output arrays are skipped. The search buffers in `ComplexPredictArgs` are overwritten.
    """
    args = packed_args.items
    accumulator = args.accumulator
    predictions, probabilities, novel_mask = args.batch
    needs_scores = len(probabilities) > 0 or len(args.log_scores) > 0
    precision_bits = PROBABILITY_PRECISION_BITS if needs_scores else 0.0
    for row in range(len(args.rows)):
        reset_scores(accumulator)
        error_code = _get_error_code(args, row)
        cost_offset = compute_memberships(args.layout, args.rows, row, args.memberships)
        last_limit, deferred_count = np.inf, 0
        if not error_code:
            last_limit, deferred_count = _search_tree(args, precision_bits)
        best_class, _, total_score = summarize_scores(accumulator)
        prediction = predictions[row]
        prediction["class_index"] = error_code if error_code else best_class
        prediction["novel"] = len(novel_mask) > 0 and mark_novel_values(
            args.layout, args.rows, row, args.memberships, novel_mask
        )
        if len(probabilities):
            _write_probabilities(args, row, best_class, total_score)
        if len(args.log_scores):
            for class_index in range(args.log_scores.shape[1]):
                log_score = np.log2(accumulator.scores[class_index]) - accumulator.scale_exponent[0]
                args.log_scores[row, class_index] = log_score - cost_offset
        entry = -1
        if best_class >= 0:
            entry = _find_strongest_rule(args, best_class, last_limit, deferred_count)
        prediction["entry_index"] = entry
        prediction["by_scan"] = False
        prediction["covered"] = entry >= 0 and _is_covered(args, row, entry)

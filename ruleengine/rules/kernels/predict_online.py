"""Searches the delta segment of an online rule base, and merges the result with the base's."""

from typing import NamedTuple

import numpy as np

from ruleengine.core.predictions import NO_CLASS
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.simd import FLOAT_LANE_COUNT
from ruleengine.rules.kernels.bounding_boxes import set_query_from_row
from ruleengine.rules.kernels.box_tree import add_tolerance, push_node
from ruleengine.rules.kernels.box_tree_insert import compute_sparse_distances, mark_nondefault_axes
from ruleengine.rules.kernels.cost import (
    COST_UNIT,
    DISTANCE,
    DISTANCE_UNIT,
    INFINITE_COST,
    MINIMUM,
    PRODUCT,
)
from ruleengine.rules.kernels.layout import find_lower_knots
from ruleengine.rules.kernels.membership import BELL_EXPONENT
from ruleengine.rules.kernels.point_scan import (
    PointScan,
    is_marked,
    mark_near_nodes,
    prepare_scan,
    record_tree_work,
    scan_points,
    select_lane_minimum,
)
from ruleengine.rules.kernels.predict import mark_novel_values
from ruleengine.rules.kernels.representatives import MIXED_NODE, find_representative
from ruleengine.rules.kernels.search import MAX_FIRING_COST, NO_RULE, BestRule, evaluate_candidate
from ruleengine.rules.kernels.search_tree import WEIGHT_COST, scale_weight_cost
from ruleengine.rules.kernels.segments import (
    CLASS_WEIGHT_SUMS,
    DELTA_SIZE,
    NO_ENTRY,
    OnlineWorkspace,
    SegmentArgs,
    Segments,
    copy_rule,
    copy_rule_stats,
    get_consequent,
)
from ruleengine.rules.kernels.statistics import FIRST_SUM, CalibrationParams, write_probabilities
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

DISTANCE_OFFSET = 3.0  # bits added to neighbor distances before their ratio is taken

_MAX_DISTANCE_RATIO = 1.6  # of a neighbor's distance to the nearest neighbor's
_TYPICAL_WEIGHT_BITS = 1.0  # the cost of a winner's weight; affects only speed
_UNKNOWN_COST = -1  # the exact cost has not been computed
_MIN_PRIOR_TOTAL = 1e-9  # a smaller sum of rule weights is a rounding error


class InferenceConfig(NamedTuple):
    cost_mode: int
    use_nearest: bool
    use_majority: bool
    calibration: CalibrationParams
    has_exact_boxes: bool  # a box's distance equals its rule's cost, up to rounding


@inline
def insert_neighbor(
    workspace: OnlineWorkspace, neighbor_count: int, max_neighbors: int, entry: int, distance: float
) -> int:
    """Insert into the sorted neighbors, dropping the farthest if full; return the new count."""
    neighbors, distances = workspace.neighbors, workspace.neighbor_distances
    index = min(neighbor_count, max_neighbors - 1)
    while index > 0 and distances[index - 1] > distance:
        neighbors[index] = neighbors[index - 1]
        distances[index] = distances[index - 1]
        index -= 1
    neighbors[index], distances[index] = entry, distance
    return min(neighbor_count + 1, max_neighbors)


@inline
def _compute_neighbor_radius(min_distance: float) -> float:
    return float(_MAX_DISTANCE_RATIO * (min_distance + DISTANCE_OFFSET) - DISTANCE_OFFSET)


@inline
def _traverse_delta(
    segments: Segments,
    workspace: OnlineWorkspace,
    rows: Float64Array,
    row_index: int,
    cost_mode: int,
    is_exact: bool,
    max_neighbors: int,
    scan_limit: float,
) -> tuple[int, int, float]:
    """Search the boxes nearer than `scan_limit`; if that is finite, only in the marked nodes.

    Returns the best rule, the neighbor count, and the distance from which no box can change them.
    """
    delta = segments.delta
    tree = delta.search_tree
    box_tree = segments.delta_tree.box_tree
    traversal = workspace.traversal
    neighbor_distances = workspace.neighbor_distances
    cost_unit = DISTANCE_UNIT if cost_mode == DISTANCE else COST_UNIT
    bits_per_unit = 1.0 * BELL_EXPONENT if cost_mode == DISTANCE else 1.0
    has_marks = scan_limit < np.inf
    has_representatives = cost_mode == DISTANCE and len(tree.layout.lookups.ranges) > 0

    best = BestRule(NO_RULE, MAX_FIRING_COST)
    best_distance = np.inf
    winner_limit = np.inf  # a box must be nearer than this to win
    neighbor_limit = np.inf if max_neighbors else 0.0  # and than this to be a neighbor
    neighbor_count = visit_count = 0
    traversal.node_stack[0], traversal.distances[0] = 0, 0.0
    stack_size = 1
    while stack_size > 0:
        stack_size -= 1
        max_distance = min(max(winner_limit, neighbor_limit), scan_limit)
        if traversal.distances[stack_size] >= max_distance:
            continue
        node_index = traversal.node_stack[stack_size]
        siblings_start = stack_size
        visit_count += 1
        lanes = compute_sparse_distances(segments.delta_tree, traversal, node_index, max_distance)
        while lanes:
            lane = count_trailing_zeros(lanes)
            lanes &= lanes - 1
            child = box_tree.children[node_index, lane]
            if has_marks and child > 0 and not is_marked(workspace.point_scan, child):
                continue
            distance = traversal.distances[lane - FLOAT_LANE_COUNT]
            rule_index = MIXED_NODE if child > 0 else ~child
            if child > 0 and has_representatives and distance >= neighbor_limit:
                rule_index = find_representative(
                    tree.layout, segments.delta_tree, traversal, node_index, lane
                )
            if rule_index == MIXED_NODE:
                stack_size = push_node(traversal, siblings_start, stack_size, child, distance)
            if rule_index < 0:
                continue
            if distance < neighbor_limit and delta.is_active[rule_index]:
                entry = len(segments.base.is_active) + rule_index
                neighbor_count = insert_neighbor(
                    workspace, neighbor_count, max_neighbors, entry, distance * bits_per_unit
                )
                is_full = neighbor_count == max_neighbors
                limit_bits = neighbor_distances[neighbor_count - 1] if is_full else np.inf
                radius = _compute_neighbor_radius(neighbor_distances[0])
                neighbor_limit = min(limit_bits, radius) / bits_per_unit
            if distance >= winner_limit:  # saves reading the rule
                continue
            weight_cost = tree.rules[rule_index, WEIGHT_COST]
            lower_bound = distance + scale_weight_cost(weight_cost, cost_mode) / cost_unit
            if weight_cost >= INFINITE_COST or lower_bound >= winner_limit:
                continue
            if is_exact and add_tolerance(lower_bound) < best_distance:
                best = BestRule(rule_index, _UNKNOWN_COST)
                best_distance = lower_bound
            else:
                if best.cost == _UNKNOWN_COST:
                    no_rule = BestRule(NO_RULE, MAX_FIRING_COST)
                    best = evaluate_candidate(
                        tree, no_rule, best.rule_index, rows, row_index, cost_mode
                    )
                best = evaluate_candidate(tree, best, rule_index, rows, row_index, cost_mode)
                best_distance = best.cost / cost_unit if best.rule_index != NO_RULE else np.inf
            winner_limit = add_tolerance(best_distance)
    if not has_marks and cost_mode == PRODUCT:
        record_tree_work(workspace.point_scan, traversal, visit_count)
    return best.rule_index, neighbor_count, max(winner_limit, neighbor_limit)


@inline
def _estimate_scan_limit(scan: PointScan, offset: float, max_neighbors: int) -> float:
    """Return a distance that probably includes the winner and the neighbors."""
    min_distance = select_lane_minimum(scan, 1) + offset
    neighbor_limit = select_lane_minimum(scan, max_neighbors) + offset
    radius = _compute_neighbor_radius(min_distance)
    return max(min(neighbor_limit, radius), min_distance + _TYPICAL_WEIGHT_BITS)


@inline
def _search_delta(
    segments: Segments,
    workspace: OnlineWorkspace,
    rows: Float64Array,
    row_index: int,
    cost_mode: int,
    is_exact: bool,
    max_neighbors: int,
) -> tuple[int, int]:
    """Return the best rule of the delta segment, and the number of neighbors in `workspace`.

    The neighbors are up to `max_neighbors` rules with the nearest boxes, regardless of weight.
    If `is_exact`, box distances equal costs, so exact costs are computed only for near ties.
    """
    rule_count = segments.counts[DELTA_SIZE]
    if rule_count == 0:
        return NO_RULE, 0
    tree, scan = segments.delta.search_tree, workspace.point_scan
    point = workspace.traversal.query_point
    find_lower_knots(tree.layout, rows, row_index, workspace.knot_indices)
    set_query_from_row(tree.layout, point, rows[row_index], workspace.knot_indices[0], cost_mode)
    mark_nondefault_axes(segments.delta_tree, workspace.traversal)
    scan_limit, offset = np.inf, 0.0
    if cost_mode == PRODUCT and prepare_scan(scan, tree, rule_count, workspace.box):
        offset, error = scan_points(scan, segments.delta_tree, point)
        if not np.isnan(offset):
            scan_limit = add_tolerance(_estimate_scan_limit(scan, offset + error, max_neighbors))
    while True:  # a second iteration follows if the estimate was too low
        if scan_limit < np.inf:
            mark_near_nodes(scan, segments.delta_tree, add_tolerance(scan_limit) - offset)
        rule_index, neighbor_count, required_limit = _traverse_delta(
            segments, workspace, rows, row_index, cost_mode, is_exact, max_neighbors, scan_limit
        )
        if required_limit < scan_limit or scan_limit == np.inf:
            break
        scan_limit = add_tolerance(required_limit)
    distances = workspace.neighbor_distances
    while neighbor_count > 1 and (
        distances[neighbor_count - 1] > _compute_neighbor_radius(distances[0])
    ):
        neighbor_count -= 1
    return rule_index, neighbor_count


@inline
def _select_best_entry(
    segments: Segments,
    workspace: OnlineWorkspace,
    base_rule: int,
    delta_rule: int,
    rows: Float64Array,
    row_index: int,
    cost_mode: int,
) -> int:
    """Return the entry of the better of two rule indices, either of which may be NO_RULE."""
    delta_entry = delta_rule + len(segments.base.is_active) if delta_rule != NO_RULE else NO_ENTRY
    if base_rule == NO_RULE or delta_entry == NO_ENTRY:
        return max(base_rule, delta_entry)
    best = BestRule(NO_RULE, MAX_FIRING_COST)
    for pair_index, entry in enumerate((base_rule, delta_entry)):
        copy_rule(segments, entry, workspace.rule_pair.rules, pair_index)
        best = evaluate_candidate(workspace.rule_pair, best, pair_index, rows, row_index, cost_mode)
    return delta_entry if best.rule_index else base_rule


@inline
def _get_priors(segments: Segments) -> tuple[Float64Array, float]:
    """Return unnormalized class priors, and their sum or 0 if there are none.

    They are the class totals of the training data, or else the weight sums of the pinned rules.
    """
    priors = segments.totals[0, FIRST_SUM:]
    total = 0.0
    for prior in priors:
        total += prior
    if total > 0.0:
        return priors, total
    priors = segments.class_stats[CLASS_WEIGHT_SUMS]
    for prior in priors:
        total += prior
    return priors, total if total > _MIN_PRIOR_TOTAL else 0.0


@inline
def _write_priors(segments: Segments, probabilities: Float64Array) -> None:
    priors, total = _get_priors(segments)
    for class_index, prior in enumerate(priors):
        probabilities[class_index] = prior / total if total else 1 / len(priors)


@inline
def merge_delta_prediction(
    segments: Segments,
    workspace: OnlineWorkspace,
    config: InferenceConfig,
    rows: Float64Array,
    row_index: int,
    prediction: AnyArray,
    max_neighbors: int,
) -> int:
    """Turn the base segment's `prediction` into the final one, and return the neighbor count."""
    if prediction["class_index"] < NO_CLASS:  # an error code
        return 0
    base_rule = int(prediction["entry_index"])
    base_rule = (
        base_rule if base_rule != NO_RULE and segments.base.is_active[base_rule] else NO_RULE
    )
    cost_mode = config.cost_mode
    entry = NO_ENTRY
    neighbor_count = 0
    while True:  # a second iteration searches for the nearest rule
        is_exact = config.has_exact_boxes and cost_mode != MINIMUM
        delta_rule, found_count = _search_delta(
            segments, workspace, rows, row_index, cost_mode, is_exact, max_neighbors
        )
        base_candidate = base_rule if cost_mode == DISTANCE or prediction["covered"] else NO_RULE
        entry = _select_best_entry(
            segments, workspace, base_candidate, delta_rule, rows, row_index, cost_mode
        )
        neighbor_count = max(neighbor_count, found_count)
        needs_neighbors = found_count == 0 and config.has_exact_boxes
        max_neighbors = max_neighbors if needs_neighbors else 0
        if entry != NO_ENTRY or cost_mode == DISTANCE or not config.use_nearest:
            break
        cost_mode = DISTANCE
    prediction["entry_index"] = entry
    prediction["covered"] = entry != NO_ENTRY and cost_mode != DISTANCE
    prediction["class_index"] = NO_CLASS
    if entry != NO_ENTRY:
        prediction["class_index"] = get_consequent(segments, entry)
    elif config.use_majority:
        priors, total = _get_priors(segments)
        max_prior = 0.0
        for class_index in range(len(priors) if total else 0):
            if priors[class_index] > max_prior:
                prediction["class_index"] = class_index
                max_prior = priors[class_index]
    return neighbor_count


@kernel
def merge_delta_predictions(
    segment_args: SegmentArgs,
    config: InferenceConfig,
    rows: Float64Array,
    predictions: AnyArray,
    probabilities: Float64Array,
    novel_mask: BoolArray,
) -> None:
    """Complete in place the arrays of a `PredictionBatch` with the base segment's predictions.

    They and `rows` have the same shapes as for `predict_rows`.
    """
    segments, workspace = segment_args.items
    for row_index in range(len(rows)):
        prediction = predictions[row_index]
        merge_delta_prediction(segments, workspace, config, rows, row_index, prediction, 0)
        layout = segments.delta.search_tree.layout
        prediction["novel"] = len(novel_mask) > 0 and mark_novel_values(
            layout, rows, row_index, novel_mask
        )
        if len(probabilities) > 0 and prediction["entry_index"] != NO_ENTRY:
            copy_rule_stats(segments, prediction["entry_index"], workspace.rule_stats, 0)
            is_covered = prediction["covered"]
            write_probabilities(
                workspace.rule_stats, 0, config.calibration, is_covered, probabilities, row_index
            )
        elif len(probabilities) > 0:
            _write_priors(segments, probabilities[row_index])

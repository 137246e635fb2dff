"""A box tree that supports insertion (an R-tree), within a preallocated capacity.

Every node has a record for every axis and fills its lanes in order. Node 0 is the root. The first
box sets each axis's default coordinate. An axis on which the query point and all children of a node
are at the default adds no distance and is skipped, which covers most axes of a sparse row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.jit.simd import FLOAT_LANE_COUNT, broadcast, compare_less, load_vector
from ruleengine.rules.kernels.box_tree import (
    AXIS_SCALE,
    COORDINATE,
    HIGH_BOUND,
    LOW_BOUND,
    MAX_COORDINATE,
    MAX_CRISP_VARIANCE,
    MISS_PENALTY,
    WINDOW_HIGH,
    WINDOW_LOW,
    BoxTree,
    TraversalBuffers,
    compute_axis_distances,
    set_query_point,
    store_child_distances,
)
from ruleengine.utils.typing import Float32Array, Int32Array, Int64Array, UInt8Array

STALE_NODE = -3  # replaces the representative of a node whose children have changed

_MAX_DEPTH = 14
_CRISP_PENALTY = 8.0  # separates categories, because a rule for another category cannot fire
_DEFERRED_PENALTY = 1e-4  # separates boxes only if they are equal on the other axes
_HALF_LANES = FLOAT_LANE_COUNT // 2
_ALL_LANES = -1  # as a bit mask


class DynamicBoxTree(NamedTuple):
    box_tree: BoxTree  # uses only `children`, `biases`, `bounds` and `depth`
    scales: Float32Array  # (axis_count,)
    penalties: Float32Array  # (axis_count,): for a mismatch on a crisp axis, in an insertion
    node_count: Int64Array  # (1,): the number of nodes in use
    default_coordinates: UInt8Array  # (axis_count,)
    # (node_capacity, axis_word_count): a bit for each axis on which a child is not at the default
    nondefault_axes: Int64Array
    box_parents: Int32Array  # (box_capacity,): the node that has each box
    node_parents: Int32Array  # (node_capacity,)
    representatives: Int32Array  # (node_capacity,): see `kernels.representatives`


def allocate_dynamic_tree(
    box_capacity: int,
    scales: Float32Array,
    source: DynamicBoxTree | None = None,
    deferred_axes: Sequence[int] = (),
) -> DynamicBoxTree:
    """Allocate a tree for `box_capacity` boxes, either empty or as a copy of `source`.

    Nodes are split on the crisp `deferred_axes` last.
    """
    node_capacity = box_capacity // (_HALF_LANES - 1) + 2 * _MAX_DEPTH
    axis_count = len(scales)
    box_tree = BoxTree(
        record_ranges=np.zeros((0, 2), np.int64),
        children=np.zeros((node_capacity, FLOAT_LANE_COUNT), np.int32),
        tags=np.zeros((0, FLOAT_LANE_COUNT), np.int32),
        biases=np.full((node_capacity, FLOAT_LANE_COUNT), np.inf, np.float32),
        axes=np.zeros(0, np.int32),
        bounds=np.zeros((node_capacity * axis_count, 2, FLOAT_LANE_COUNT), np.uint8),
        depth=_MAX_DEPTH,
    )
    node_count = int(source.node_count[0]) if source else 1
    default_coordinates = np.zeros(axis_count, np.uint8)
    nondefault_axes = np.zeros((node_capacity, -(-axis_count // 64)), np.int64)
    box_parents = np.zeros(box_capacity, np.int32)
    node_parents = np.zeros(node_capacity, np.int32)
    representatives = np.full(node_capacity, STALE_NODE, np.int32)
    penalties = np.full(axis_count, _CRISP_PENALTY, np.float32)
    penalties[list(deferred_axes)] = _DEFERRED_PENALTY
    if source:
        penalties = source.penalties
        box_parents[: len(source.box_parents)] = source.box_parents[:box_capacity]
        node_parents[:node_count] = source.node_parents[:node_count]
        representatives[:node_count] = source.representatives[:node_count]
        record_count = node_count * axis_count
        default_coordinates[:] = source.default_coordinates
        nondefault_axes[:node_count] = source.nondefault_axes[:node_count]
        box_tree.children[:node_count] = source.box_tree.children[:node_count]
        box_tree.biases[:node_count] = source.box_tree.biases[:node_count]
        box_tree.bounds[:record_count] = source.box_tree.bounds[:record_count]
    return DynamicBoxTree(
        box_tree,
        scales,
        penalties,
        np.array([node_count]),
        default_coordinates,
        nondefault_axes,
        box_parents,
        node_parents,
        representatives,
    )


@inline
def mark_nondefault_axes(tree: DynamicBoxTree, traversal: TraversalBuffers) -> None:
    """Fill `traversal.nondefault_axes`. Call this after setting `traversal.query_point`."""
    for word_index in range(len(traversal.nondefault_axes)):
        bits = 0
        start = 64 * word_index
        for axis in range(start, min(start + 64, len(tree.default_coordinates))):
            point = traversal.query_point[axis]
            default = np.float32(tree.default_coordinates[axis])
            has_distance = (point[COORDINATE] != default) & (point[AXIS_SCALE] != 0)
            excludes_default = (point[WINDOW_LOW] > default) | (point[WINDOW_HIGH] < default)
            bits |= (has_distance | excludes_default) << (axis & 63)
        traversal.nondefault_axes[word_index] = bits


@inline
def compute_sparse_distances(
    tree: DynamicBoxTree, traversal: TraversalBuffers, node_index: int, max_distance: float
) -> int:
    """Store the distances of a node's children, and return a mask of those below `max_distance`."""
    distances = load_vector(tree.box_tree.biases, node_index * FLOAT_LANE_COUNT)
    for word_index in range(len(traversal.nondefault_axes)):
        bits = traversal.nondefault_axes[word_index] | tree.nondefault_axes[node_index, word_index]
        while bits:
            axis = 64 * word_index + count_trailing_zeros(bits)
            bits &= bits - 1
            record_index = node_index * len(tree.default_coordinates) + axis
            distances = distances + compute_axis_distances(
                tree.box_tree, traversal.query_point, record_index, axis
            )
    return store_child_distances(traversal, distances, max_distance)


@inline
def _mark_node_axis(tree: DynamicBoxTree, node_index: int, axis: int, low: int, high: int) -> None:
    default = tree.default_coordinates[axis]
    is_nondefault = (low != default) | (high != default)
    tree.nondefault_axes[node_index, axis >> 6] |= is_nondefault << (axis & 63)


@inline
def count_children(box_tree: BoxTree, node_index: int) -> int:
    biases = load_vector(box_tree.biases, node_index * FLOAT_LANE_COUNT)
    return count_trailing_zeros(~compare_less(biases, broadcast(np.inf)))


@inline
def _set_child(tree: DynamicBoxTree, node_index: int, lane: int, child: int) -> None:
    tree.box_tree.children[node_index, lane] = child
    tree.box_tree.biases[node_index, lane] = 0.0
    if child > 0:
        tree.node_parents[child] = node_index
    else:
        tree.box_parents[~child] = node_index


@inline
def _move_child(
    tree: DynamicBoxTree, source_node: int, source_lane: int, target_node: int, target_lane: int
) -> None:
    box_tree = tree.box_tree
    axis_count = len(tree.scales)
    box_tree.biases[source_node, source_lane] = np.inf
    _set_child(tree, target_node, target_lane, box_tree.children[source_node, source_lane])
    for axis in range(axis_count):
        for side in (LOW_BOUND, HIGH_BOUND):
            bound = box_tree.bounds[source_node * axis_count + axis, side, source_lane]
            box_tree.bounds[target_node * axis_count + axis, side, target_lane] = bound


@inline
def _attach_child(tree: DynamicBoxTree, node_index: int, lane: int, child_index: int) -> None:
    """Point a lane at the node `child_index`, and set the lane's bounds to enclose that node."""
    box_tree = tree.box_tree
    axis_count = len(tree.scales)
    grandchild_count = count_children(box_tree, child_index)
    _set_child(tree, node_index, lane, child_index)
    tree.representatives[child_index] = STALE_NODE
    for word_index in range(tree.nondefault_axes.shape[1]):
        tree.nondefault_axes[child_index, word_index] = 0
    for axis in range(axis_count):
        child_bounds = box_tree.bounds[child_index * axis_count + axis]
        low, high = MAX_COORDINATE, 0
        for child_lane in range(grandchild_count):
            low = min(low, child_bounds[LOW_BOUND, child_lane])
            high = max(high, child_bounds[HIGH_BOUND, child_lane])
        box_tree.bounds[node_index * axis_count + axis, LOW_BOUND, lane] = low
        box_tree.bounds[node_index * axis_count + axis, HIGH_BOUND, lane] = high
        _mark_node_axis(tree, child_index, axis, low, high)


@inline
def _get_center(bounds: UInt8Array, lane: int) -> float:
    return float(1.0 * bounds[LOW_BOUND, lane] + bounds[HIGH_BOUND, lane]) / 2


@inline
def _split_node(tree: DynamicBoxTree, parent_index: int, parent_lane: int) -> None:
    """Split the full child at `parent_lane` in half, on the axis of largest scaled variance."""
    box_tree = tree.box_tree
    axis_count = len(tree.scales)
    node_index = box_tree.children[parent_index, parent_lane]
    sibling_index = tree.node_count[0]
    tree.node_count[0] += 1
    split_axis, best_score = 0, 0.0
    for axis, scale in enumerate(tree.scales):
        total = square_total = 0.0
        for lane in range(FLOAT_LANE_COUNT):
            center = _get_center(box_tree.bounds[node_index * axis_count + axis], lane)
            total += center
            square_total += center * center
        variance = square_total / FLOAT_LANE_COUNT - (total / FLOAT_LANE_COUNT) ** 2
        score = (
            variance * scale**2
            if scale
            else tree.penalties[axis] * min(variance, MAX_CRISP_VARIANCE)
        )
        if score > best_score:
            split_axis, best_score = axis, score
    bounds = box_tree.bounds[node_index * axis_count + split_axis]
    for sibling_lane in range(_HALF_LANES):
        max_lane = last_lane = FLOAT_LANE_COUNT - 1 - sibling_lane
        for lane in range(last_lane):
            if _get_center(bounds, lane) > _get_center(bounds, max_lane):
                max_lane = lane
        _move_child(tree, node_index, max_lane, sibling_index, sibling_lane)
        if max_lane != last_lane:
            _move_child(tree, node_index, last_lane, node_index, max_lane)
    _attach_child(tree, parent_index, parent_lane, node_index)
    _attach_child(tree, parent_index, count_children(box_tree, parent_index), sibling_index)


@inline
def _find_nearest_lane(
    tree: DynamicBoxTree, traversal: TraversalBuffers, node_index: int, lane_mask: int
) -> int:
    compute_sparse_distances(tree, traversal, node_index, np.inf)
    distances = traversal.distances[-FLOAT_LANE_COUNT:]
    best_lane = count_trailing_zeros(lane_mask)
    for lane in range(1, FLOAT_LANE_COUNT):
        if (lane_mask >> lane) & 1 and distances[lane] <= distances[best_lane]:
            best_lane = lane
    return best_lane


@inline
def insert_box(
    tree: DynamicBoxTree,
    traversal: TraversalBuffers,
    low: UInt8Array,
    high: UInt8Array,
    box_index: int,
) -> None:
    """Insert a box. Full nodes are split on the way down, so a parent always has a free lane."""
    box_tree = tree.box_tree
    axis_count = len(tree.scales)
    is_empty = box_tree.children[0, 0] == 0
    for axis, scale in enumerate(tree.scales):
        window = (0.0, 1.0 * MAX_COORDINATE) if scale else (1.0 * low[axis], 1.0 * high[axis])
        center = (1.0 * low[axis] + high[axis]) / 2
        set_query_point(traversal.query_point, axis, center, scale, window)
        traversal.query_point[axis, MISS_PENALTY] = tree.penalties[axis]
        if is_empty:
            tree.default_coordinates[axis] = low[axis]
    mark_nondefault_axes(tree, traversal)
    if count_children(box_tree, 0) == FLOAT_LANE_COUNT:  # move a full root one level down
        for lane in range(FLOAT_LANE_COUNT):
            _move_child(tree, 0, lane, tree.node_count[0], lane)
        _attach_child(tree, 0, 0, tree.node_count[0])
        tree.node_count[0] += 1
    node_index = 0
    while box_tree.children[node_index, 0] > 0:
        lane = _find_nearest_lane(tree, traversal, node_index, _ALL_LANES)
        if count_children(box_tree, box_tree.children[node_index, lane]) == FLOAT_LANE_COUNT:
            # Choose only between the two halves, because any other child may be full too.
            lane_mask = (1 << lane) | (1 << count_children(box_tree, node_index))
            _split_node(tree, node_index, lane)
            lane = _find_nearest_lane(tree, traversal, node_index, lane_mask)
        for axis in range(axis_count):
            bounds = box_tree.bounds[node_index * axis_count + axis]
            bounds[LOW_BOUND, lane] = min(bounds[LOW_BOUND, lane], low[axis])
            bounds[HIGH_BOUND, lane] = max(bounds[HIGH_BOUND, lane], high[axis])
            _mark_node_axis(tree, node_index, axis, low[axis], high[axis])
        node_index = box_tree.children[node_index, lane]
    lane = count_children(box_tree, node_index)
    _set_child(tree, node_index, lane, ~box_index)
    for axis in range(axis_count):
        bounds = box_tree.bounds[node_index * axis_count + axis]
        bounds[LOW_BOUND, lane], bounds[HIGH_BOUND, lane] = low[axis], high[axis]
        _mark_node_axis(tree, node_index, axis, low[axis], high[axis])

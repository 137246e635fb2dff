"""Finds the box nearest to a point, in a tree that evaluates 16 children per SIMD operation.

A box has a low and a high byte on each axis; 0 to 255 is the whole axis. Its distance is a bias
plus, for each axis, the squared scaled distance, or a penalty if it is outside the point's window.
Distances are float32, so a search lists all boxes that are nearest within a rounding tolerance.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros, prefetch
from ruleengine.jit.simd import (
    FLOAT_LANE_COUNT,
    SimdVector,
    broadcast,
    compare_less,
    load_vector,
    select_if_greater,
    store_vector,
)
from ruleengine.utils.typing import Float32Array, Int32Array, Int64Array, UInt8Array

MAX_COORDINATE = 255
MIXED_TAG = -1  # the tag of a subtree whose boxes have different tags
MAX_TIES = 64
MAX_CRISP_VARIANCE = 0.25  # caps a crisp axis's split score at that of a balanced binary axis

# Columns of a query point, which has a row for each axis.
COORDINATE, AXIS_SCALE, WINDOW_LOW, WINDOW_HIGH, MISS_PENALTY = range(5)

LOW_BOUND, HIGH_BOUND = range(2)  # the second dimension of `BoxTree.bounds`

_MAX_DISTANCE = 1e30
_TOLERANCE = 2e-4  # above the float32 error of coordinates up to MAX_COORDINATE
_MEAN_FANOUT = 10  # below FLOAT_LANE_COUNT, because nodes are not full
_SPLIT_SAMPLE_SIZE = 64
_RECORDS_PER_CACHE_LINE = 2
_EMPTY_LANE = np.iinfo(np.int32).min
_FIRST_RECORD, _END_RECORD = range(2)  # columns of `BoxTree.record_ranges`


class BoxTree(NamedTuple):
    """A node has a lane for each child, and a record for each axis that some child restricts."""

    record_ranges: Int64Array  # (node_count, 2); no rows if the index does not apply
    children: Int32Array  # (node_count, lane_count): a node index, or ~box_index
    tags: Int32Array  # (node_count, lane_count)
    biases: Float32Array  # (node_count, lane_count): the subtree's minimum; inf in an empty lane
    axes: Int32Array  # (record_count,)
    bounds: UInt8Array  # (record_count, 2, lane_count)
    depth: int


class TraversalBuffers(NamedTuple):
    """Scratch arrays for one search."""

    query_point: Float32Array  # (axis_count, 5)
    node_stack: Int32Array  # (stack_capacity,): the nodes still to visit
    # (stack_capacity,): of those nodes; the last lane_count are of the current node's children
    distances: Float32Array
    # (axis_word_count,): for a `DynamicBoxTree`, a bit for each axis where the point is not default
    nondefault_axes: Int64Array


class NearestBoxes(NamedTuple):
    """The result of a search so far."""

    tie_count: int  # above MAX_TIES, not all are listed
    best_distance: float
    max_distance: float  # an exclusive limit for further boxes


def allocate_traversal_buffers(tree: BoxTree, axis_count: int) -> TraversalBuffers:
    stack_capacity = (tree.depth + 2) * FLOAT_LANE_COUNT
    return TraversalBuffers(
        query_point=np.zeros((axis_count, 5), np.float32),
        node_stack=np.empty(stack_capacity, np.int32),
        distances=np.empty(stack_capacity, np.float32),
        nondefault_axes=np.zeros(-(-axis_count // 64), np.int64),
    )


def make_empty_box_tree() -> BoxTree:
    return BoxTree(
        record_ranges=np.zeros((0, 2), np.int64),
        children=np.zeros((0, FLOAT_LANE_COUNT), np.int32),
        tags=np.zeros((0, FLOAT_LANE_COUNT), np.int32),
        biases=np.zeros((0, FLOAT_LANE_COUNT), np.float32),
        axes=np.zeros(0, np.int32),
        bounds=np.zeros((0, 2, FLOAT_LANE_COUNT), np.uint8),
        depth=0,
    )


@inline
def _find_split_axis(
    lows: UInt8Array, scales: Float32Array, order: Int64Array, stride: int
) -> tuple[int, float]:
    """Return the axis of largest scaled variance, and the mean on it. A crisp axis has scale 0."""
    best_split, best_score = (0, -1.0), 0.0
    sample_size = (len(order) + stride - 1) // stride
    for axis in range(len(scales)):
        total = square_total = 0.0
        for index in range(0, len(order), stride):
            low = 1.0 * lows[order[index], axis]
            total += low
            square_total += low * low
        mean = total / sample_size
        variance = (square_total * sample_size - total * total) / (sample_size * sample_size)
        score = variance * scales[axis] ** 2 if scales[axis] else min(variance, MAX_CRISP_VARIANCE)
        if score > best_score:
            best_split, best_score = (axis, mean), score
    return best_split


@inline
def _partition_boxes(lows: UInt8Array, scales: Float32Array, order: Int64Array) -> int:
    """Reorder `order` into two nonempty partitions, and return the size of the first."""
    stride = -(-len(order) // _SPLIT_SAMPLE_SIZE)
    axis, mean = _find_split_axis(lows, scales, order, stride)
    middle = 0
    for index in range(len(order)):
        box_index = order[index]
        order[index], order[middle] = order[middle], box_index
        middle += lows[box_index, axis] <= mean  # branchless
    return middle if 0 < middle < len(order) else len(order) // 2


@kernel
def _build_nodes(lows: UInt8Array, scales: Float32Array) -> tuple[Int32Array, int]:
    """Return `BoxTree.children`, (node_count, lane_count), and the depth of the tree.

    `lows` is (box_count, axis_count) and `scales` is (axis_count,).
    """
    order = np.arange(len(lows))
    node_ranges = [(0, len(lows), 1)]  # each node's start and end in `order`, and its depth
    nodes: list[Int32Array] = []
    edges = np.empty(FLOAT_LANE_COUNT + 1, np.int64)
    while len(nodes) < len(node_ranges):
        start, end, depth = node_ranges[len(nodes)]
        max_child_size = FLOAT_LANE_COUNT if end - start > FLOAT_LANE_COUNT else 1
        while max_child_size > 1 and max_child_size * _MEAN_FANOUT < end - start:
            max_child_size *= _MEAN_FANOUT
        child_count = 1 if max_child_size > 1 else end - start
        for lane in range(child_count):
            edges[lane] = start + lane
        edges[child_count] = end
        while child_count < FLOAT_LANE_COUNT:
            largest_lane = int((edges[1 : child_count + 1] - edges[:child_count]).argmax())
            child_start, child_end = edges[largest_lane], edges[largest_lane + 1]
            if child_end - child_start <= max_child_size:
                break
            for lane in range(child_count, largest_lane, -1):
                edges[lane + 1] = edges[lane]
            left_size = _partition_boxes(lows, scales, order[child_start:child_end])
            edges[largest_lane + 1] = child_start + left_size
            child_count += 1
        children = np.full(FLOAT_LANE_COUNT, _EMPTY_LANE, np.int32)
        for lane in range(child_count):
            children[lane] = ~order[edges[lane]]
            if edges[lane + 1] - edges[lane] > 1:
                children[lane] = len(node_ranges)
                node_ranges.append((edges[lane], edges[lane + 1], depth + 1))
        nodes.append(children)
    all_children = np.empty((len(nodes), FLOAT_LANE_COUNT), np.int32)
    for node_index, children in enumerate(nodes):
        for lane in range(FLOAT_LANE_COUNT):
            all_children[node_index, lane] = children[lane]
    return all_children, node_ranges[-1][2]


@kernel
def _fill_node_bounds(
    lows: UInt8Array, highs: UInt8Array, tags: Int32Array, biases: Float32Array, tree: BoxTree
) -> int:
    """Fill `tree` in place from its `children`, leaves first, and return the number of records.

    `lows` and `highs` are (box_count, axis_count); `tags` and `biases` are (box_count,).
    """
    axis_count = lows.shape[1]
    record_count = 0
    hulls = np.empty((len(tree.record_ranges), 2, axis_count), np.uint8)
    for node_index in range(len(tree.record_ranges) - 1, -1, -1):
        children = tree.children[node_index]
        child_count = 0
        while child_count < FLOAT_LANE_COUNT and children[child_count] != _EMPTY_LANE:
            child = children[child_count]
            if child < 0:
                tag, bias = tags[~child], biases[~child]
            else:
                tag, bias = tree.tags[child, 0], _MAX_DISTANCE
                for lane in range(FLOAT_LANE_COUNT):
                    if tree.children[child, lane] != _EMPTY_LANE:
                        tag = tag if tree.tags[child, lane] == tag else MIXED_TAG
                        bias = min(bias, tree.biases[child, lane])
            tree.tags[node_index, child_count] = tag
            tree.biases[node_index, child_count] = bias
            child_count += 1
        tree.record_ranges[node_index, _FIRST_RECORD] = record_count
        for axis in range(axis_count):
            min_low, max_high = MAX_COORDINATE, 0
            is_restricted = False
            for lane in range(child_count):
                child = children[lane]
                low = lows[~child, axis] if child < 0 else hulls[child, LOW_BOUND, axis]
                high = highs[~child, axis] if child < 0 else hulls[child, HIGH_BOUND, axis]
                tree.bounds[record_count, LOW_BOUND, lane] = low
                tree.bounds[record_count, HIGH_BOUND, lane] = high
                min_low, max_high = min(min_low, low), max(max_high, high)
                is_restricted |= low > 0 or high < MAX_COORDINATE
            hulls[node_index, LOW_BOUND, axis] = min_low
            hulls[node_index, HIGH_BOUND, axis] = max_high
            tree.axes[record_count] = axis
            if is_restricted:
                record_count += 1
        tree.record_ranges[node_index, _END_RECORD] = record_count
    return record_count


def build_box_tree(
    lows: UInt8Array,
    highs: UInt8Array,
    scales: Float32Array,
    tags: Int32Array,
    biases: Float32Array,
) -> BoxTree:
    """Build a tree over at least one box. `lows` and `highs` are (box_count, axis_count)."""
    children, depth = _build_nodes(lows, scales)
    max_records = len(children) * lows.shape[1]
    tree = BoxTree(
        record_ranges=np.empty((len(children), 2), np.int64),
        children=children,
        tags=np.full(children.shape, MIXED_TAG, np.int32),
        biases=np.full(children.shape, np.inf, np.float32),
        axes=np.empty(max_records, np.int32),
        bounds=np.zeros((max_records, 2, FLOAT_LANE_COUNT), np.uint8),
        depth=depth,
    )
    record_count = _fill_node_bounds(lows, highs, tags, biases, tree)
    return tree._replace(
        axes=tree.axes[:record_count].copy(), bounds=tree.bounds[:record_count].copy()
    )


@inline
def compute_axis_distances(
    tree: BoxTree, point: Float32Array, record_index: int, axis: int
) -> SimdVector:
    """Return what one axis adds to the distance of each child."""
    low = load_vector(tree.bounds, 2 * record_index * FLOAT_LANE_COUNT)
    high = load_vector(tree.bounds, (2 * record_index + 1) * FLOAT_LANE_COUNT)
    axis_index = np.uint32(axis)  # unsigned, so numba emits no check for a negative index
    coordinate = broadcast(point[axis_index, COORDINATE])
    penalty = broadcast(point[axis_index, MISS_PENALTY])
    clamped = select_if_greater(low, coordinate, low, coordinate)
    clamped = select_if_greater(clamped, high, high, clamped)
    difference = (clamped - coordinate) * broadcast(point[axis_index, AXIS_SCALE])
    window_high = broadcast(point[axis_index, WINDOW_HIGH])
    distances = select_if_greater(low, window_high, penalty, difference * difference)
    return select_if_greater(broadcast(point[axis_index, WINDOW_LOW]), high, penalty, distances)


@inline
def store_child_distances(
    traversal: TraversalBuffers, distances: SimdVector, max_distance: float
) -> int:
    """Store `distances` at the end of `traversal.distances`; return the lanes below the maximum."""
    store_vector(traversal.distances, len(traversal.distances) - FLOAT_LANE_COUNT, distances)
    return compare_less(distances, broadcast(max_distance))


@inline
def prefetch_records(tree: BoxTree, node_index: int) -> None:
    start = tree.record_ranges[node_index, _FIRST_RECORD]
    end = tree.record_ranges[node_index, _END_RECORD]
    for record_index in range(start, end + 1, _RECORDS_PER_CACHE_LINE):
        prefetch(tree.bounds, 2 * record_index * FLOAT_LANE_COUNT)


@inline
def compute_child_distances(
    tree: BoxTree, point: Float32Array, node_index: int, bias_factor: float
) -> SimdVector:
    start = tree.record_ranges[node_index, _FIRST_RECORD]
    end = tree.record_ranges[node_index, _END_RECORD]
    distances = load_vector(tree.biases, node_index * FLOAT_LANE_COUNT) * broadcast(bias_factor)
    for record_index in range(start, end):
        axis = tree.axes[np.uint64(record_index)]
        distances = distances + compute_axis_distances(tree, point, record_index, axis)
    return distances


@inline
def add_tolerance(distance: float) -> float:
    return distance + _TOLERANCE * (1.0 + distance)


@inline
def push_node(
    traversal: TraversalBuffers, start: int, stack_size: int, node_index: int, distance: float
) -> int:
    """Push a node and return the new size. From `start` on, the stack is sorted, nearest on top."""
    stack, distances = traversal.node_stack, traversal.distances
    index = stack_size
    while index > start and distances[index - 1] < distance:
        stack[index], distances[index] = stack[index - 1], distances[index - 1]
        index -= 1
    stack[index], distances[index] = node_index, distance
    return stack_size + 1


@inline
def add_nearest_box(
    nearest: NearestBoxes, box_indices: Int64Array, box_index: int, distance: float
) -> NearestBoxes:
    """Add a box below `nearest.max_distance` to `box_indices`, and drop those that are farther."""
    tie_count, best_distance, max_distance = nearest
    if distance < best_distance:
        max_distance = add_tolerance(distance)
        tie_count = 0 if max_distance < best_distance else tie_count
        best_distance = distance
    box_indices[min(tie_count, MAX_TIES)] = box_index
    return NearestBoxes(tie_count + 1, best_distance, max_distance)


@inline
def _list_nearest_boxes(
    tree: BoxTree,
    traversal: TraversalBuffers,
    max_distance: float,
    tag: int,
    match_tag: bool,
    box_indices: Int64Array,
) -> NearestBoxes:
    """Write the nearest boxes below `max_distance` to `box_indices`.

    Only boxes with `tag` qualify if `match_tag` is true, and only the others if it is false.
    """
    stack, distances = traversal.node_stack, traversal.distances
    stack[0], distances[0] = 0, 0.0
    stack_size = 1
    nearest = NearestBoxes(0, max_distance, max_distance)
    while stack_size > 0:
        stack_size -= 1
        if distances[stack_size] >= nearest.max_distance:
            continue
        node_index = stack[stack_size]
        siblings_start = stack_size
        prefetch_records(tree, node_index)
        child_distances = compute_child_distances(tree, traversal.query_point, node_index, 1.0)
        lanes = store_child_distances(traversal, child_distances, nearest.max_distance)
        while lanes:
            lane = count_trailing_zeros(lanes)
            lanes &= lanes - 1
            child, child_tag = tree.children[node_index, lane], tree.tags[node_index, lane]
            distance = distances[len(distances) - FLOAT_LANE_COUNT + lane]
            if distance >= nearest.max_distance:
                continue
            if child_tag != MIXED_TAG and (child_tag == tag) != match_tag:
                continue
            if child < 0:
                nearest = add_nearest_box(nearest, box_indices, ~child, distance)
            else:
                prefetch(tree.record_ranges, 2 * child)
                prefetch(tree.biases, child * FLOAT_LANE_COUNT)
                prefetch(tree.children, child * FLOAT_LANE_COUNT)
                prefetch(tree.tags, child * FLOAT_LANE_COUNT)
                stack_size = push_node(traversal, siblings_start, stack_size, child, distance)
    return nearest


@inline
def set_query_point(
    point: Float32Array, axis: int, coordinate: float, scale: float, window: tuple[float, float]
) -> None:
    point[axis, COORDINATE], point[axis, AXIS_SCALE] = coordinate, scale
    point[axis, WINDOW_LOW], point[axis, WINDOW_HIGH] = window


@kernel
def find_nearest_boxes(
    tree: BoxTree,
    traversal: TraversalBuffers,
    points: Float32Array,
    scales: Float32Array,
    tags: Int32Array,
    match_tag: bool,
    distances: Float32Array,
    nearest_indices: Int64Array,
) -> None:
    """Write each point's nearest box, or -1, to `nearest_indices`, and its distance to `distances`.

    `points` is (point_count, axis_count) and `scales` is (axis_count,). `tags`, `distances` and
    `nearest_indices` are (point_count,). On input, `distances` holds exclusive upper limits. An
    axis of scale 0 is crisp, and a mismatch on it adds 1. For tags, see `_list_nearest_boxes`.
    """
    box_indices = np.empty(MAX_TIES + 1, np.int64)
    traversal.query_point[:, MISS_PENALTY] = 1.0
    for point_index in range(len(points)):
        for axis, scale in enumerate(scales):
            coordinate = 1.0 * points[point_index, axis]
            window = (coordinate, coordinate) if scale == 0.0 else (0.0, 1.0 * MAX_COORDINATE)
            set_query_point(traversal.query_point, axis, coordinate, scale, window)
        max_distance = np.float64(distances[point_index])
        tie_count, distances[point_index], _ = _list_nearest_boxes(
            tree, traversal, max_distance, tags[point_index], match_tag, box_indices
        )
        nearest_indices[point_index] = box_indices[0] if tie_count != 0 else -1

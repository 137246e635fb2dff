"""A linear scan that marks the nodes of a `DynamicBoxTree` that a search needs to visit.

With many relevant features the tree prunes little. If every box is a point, a dot product bounds
the distances of 16 boxes in a fraction of the time of one node. The search then visits only the
nodes above the nearest boxes, in its usual order, so its result is the same with or without a scan.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros
from ruleengine.jit.reductions import compute_dot_products
from ruleengine.jit.simd import (
    FLOAT_LANE_COUNT,
    broadcast,
    compare_less,
    load_vector,
    select_if_greater,
    store_vector,
)
from ruleengine.rules.kernels.bounding_boxes import compute_bounding_box
from ruleengine.rules.kernels.box_tree import (
    AXIS_SCALE,
    COORDINATE,
    MAX_COORDINATE,
    WINDOW_LOW,
    TraversalBuffers,
)
from ruleengine.rules.kernels.box_tree_insert import DynamicBoxTree
from ruleengine.rules.kernels.membership import BELL_EXPONENT
from ruleengine.rules.kernels.search import SearchTree
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array, UInt8Array

_MAX_COORDINATE_BYTES = 8 << 20
_CRISP_FACTOR = 16.0  # any value is a lower bound, as a mismatch costs infinitely many bits
_ROUNDING_ERROR = 2e-6  # of a distance in float32, relative to the norms
_MAX_INT16, _MAX_INT32 = 2**15 - 1, 2**31 - 1
_TREE_SAMPLE_INTERVAL = 64  # one in this many searches measures the work without a scan
_SMOOTHING_FACTOR = 0.25

# Work in processor cycles.
_NODE_WORK, _NODE_AXIS_WORK = 60, 9
_SCAN_WORK, _SCAN_AXIS_WORK = 8, 1  # for each vector of boxes
_MARKED_NODE_COUNT = 20  # the nodes that a search visits after a scan

_POINT_COUNT, _SEARCH_COUNT = range(2)  # elements of `PointScan.counts`
_TREE_WORK, _MAX_NORM, _MAX_COORDINATE_SUM = range(3)  # elements of `PointScan.stats`
_NOT_ALL_POINTS = -1  # replaces the point count


class PointScan(NamedTuple):
    """One thread's copy of the boxes. It is filled on demand, since boxes are only appended."""

    coordinates: UInt8Array  # (vector_capacity, axis_pair_count, lane_count, 2); empty if disabled
    norms: Float32Array  # (vector_capacity * lane_count,): squared; inf in an empty lane
    factors: Float32Array  # (axis_count,): bits for each squared label step
    query_weights: NDArray[np.int16]  # (2 * axis_pair_count,)
    distances: Float32Array  # (vector_capacity * lane_count,), without the query's norm
    lane_minima: Float32Array  # (lane_count,): of `distances`
    node_marks: Int64Array  # (node_capacity,): the last search that marked each node
    counts: Int64Array  # (2,)
    stats: Float64Array  # (3,)


def allocate_point_scan(tree: DynamicBoxTree, axis_count: int, is_enabled: bool) -> PointScan:
    """The scan reads the first `axis_count` axes, so that it can skip the missing indicators."""
    scales = tree.scales[:axis_count]
    pair_count = -(-axis_count // 2)
    box_capacity = len(tree.box_parents)
    is_enabled &= box_capacity * axis_count <= _MAX_COORDINATE_BYTES
    vector_count = -(-box_capacity // FLOAT_LANE_COUNT) * is_enabled
    factors = np.where(scales > 0, BELL_EXPONENT * scales**2, _CRISP_FACTOR)
    return PointScan(
        coordinates=np.zeros((vector_count, pair_count, FLOAT_LANE_COUNT, 2), np.uint8),
        norms=np.full(vector_count * FLOAT_LANE_COUNT, np.inf, np.float32),
        factors=factors.astype(np.float32),
        query_weights=np.zeros(2 * pair_count, np.int16),
        distances=np.empty(vector_count * FLOAT_LANE_COUNT, np.float32),
        lane_minima=np.empty(FLOAT_LANE_COUNT, np.float32),
        node_marks=np.zeros(len(tree.node_parents) * is_enabled, np.int64),
        counts=np.zeros(2, np.int64),
        stats=np.zeros(3),
    )


@inline
def _estimate_node_work(traversal: TraversalBuffers) -> int:
    work = _NODE_WORK
    for bits in traversal.nondefault_axes:
        work += _NODE_AXIS_WORK * count_ones(bits)
    return work


@inline
def record_tree_work(scan: PointScan, traversal: TraversalBuffers, visit_count: int) -> None:
    """Update the mean work that a scan would save, from a search without one."""
    saved_work = (visit_count - _MARKED_NODE_COUNT) * _estimate_node_work(traversal)
    scan.stats[_TREE_WORK] += _SMOOTHING_FACTOR * (saved_work - scan.stats[_TREE_WORK])


@inline
def _append_point(scan: PointScan, tree: SearchTree, box: UInt8Array) -> None:
    rule_index = scan.counts[_POINT_COUNT]
    compute_bounding_box(tree.layout, tree.rules, rule_index, box[0], box[1])
    vector_index, lane = divmod(rule_index, FLOAT_LANE_COUNT)
    norm = coordinate_sum = 0.0
    for axis in range(len(scan.factors)):
        if box[0, axis] != box[1, axis]:
            scan.counts[_POINT_COUNT] = _NOT_ALL_POINTS
            return
        scan.coordinates[vector_index, axis >> 1, lane, axis & 1] = box[0, axis]
        coordinate_sum += box[0, axis]
        norm += 1.0 * scan.factors[axis] * box[0, axis] * box[0, axis]
    scan.norms[rule_index] = norm
    scan.stats[_MAX_NORM] = max(scan.stats[_MAX_NORM], norm)
    scan.stats[_MAX_COORDINATE_SUM] = max(scan.stats[_MAX_COORDINATE_SUM], coordinate_sum)
    scan.counts[_POINT_COUNT] += 1


@inline
def prepare_scan(scan: PointScan, tree: SearchTree, rule_count: int, box: UInt8Array) -> bool:
    """Start a search, and return whether it should scan. `box` is scratch space."""
    scan.counts[_SEARCH_COUNT] += 1
    scan_work = (_SCAN_WORK + _SCAN_AXIS_WORK * len(scan.factors)) * rule_count / FLOAT_LANE_COUNT
    if (
        len(scan.norms) == 0
        or scan.stats[_TREE_WORK] < scan_work
        or scan.counts[_SEARCH_COUNT] % _TREE_SAMPLE_INTERVAL == 0
    ):
        return False
    while 0 <= scan.counts[_POINT_COUNT] < rule_count:
        _append_point(scan, tree, box)
    return bool(scan.counts[_POINT_COUNT] == rule_count)


@inline
def _get_coordinate(tree: DynamicBoxTree, point: Float32Array, axis: int) -> float:
    return float(1.0 * point[axis, COORDINATE if tree.scales[axis] > 0 else WINDOW_LOW])


@inline
def scan_points(scan: PointScan, tree: DynamicBoxTree, point: Float32Array) -> tuple[float, float]:
    """Fill `scan.distances` for the query `point` of the product t-norm.

    Returns the offset that turns them into lower bounds, and how far below the distance of a
    firing rule those may be. The offset is NaN if a value is missing.
    """
    query_norm = 0.0
    max_weight = 1.0
    for axis in range(len(scan.factors)):
        if tree.scales[axis] > 0 and point[axis, AXIS_SCALE] == 0:
            return np.nan, 0.0
        coordinate = _get_coordinate(tree, point, axis)
        query_norm += coordinate * coordinate * scan.factors[axis]
        max_weight = max(max_weight, 2.0 * coordinate * scan.factors[axis])
    weights = scan.query_weights
    max_units = min(_MAX_INT16, _MAX_INT32 // (MAX_COORDINATE * len(weights)))
    weight_unit = max_weight / (max_units - 1)
    for axis in range(len(scan.factors)):  # rounded down, which can only decrease a distance
        weight = -2.0 * _get_coordinate(tree, point, axis) * scan.factors[axis]
        weights[axis] = int(np.floor(weight / weight_unit))
    minima, scales = broadcast(np.inf), broadcast(weight_unit)
    for start in range(0, scan.counts[_POINT_COUNT], FLOAT_LANE_COUNT):
        products = compute_dot_products(scan.coordinates, start * len(weights), weights, scales)
        distances = load_vector(scan.norms, start) + products
        store_vector(scan.distances, start, distances)
        minima = select_if_greater(minima, distances, distances, minima)
    store_vector(scan.lane_minima, 0, minima)
    rounding_error = _ROUNDING_ERROR * (query_norm + scan.stats[_MAX_NORM])
    quantization_error = weight_unit * scan.stats[_MAX_COORDINATE_SUM]
    return query_norm - rounding_error, 2 * rounding_error + quantization_error


@inline
def select_lane_minimum(scan: PointScan, rank: int) -> float:
    """Return a value of `scan.distances` that at least `rank` of them do not exceed."""
    minima = load_vector(scan.lane_minima, 0)
    result = -np.inf
    for minimum in scan.lane_minima:
        smaller_count = count_ones(compare_less(minima, broadcast(minimum)))
        result = max(result, minimum if smaller_count < rank else -np.inf)
    return result


@inline
def mark_near_nodes(scan: PointScan, tree: DynamicBoxTree, limit: float) -> None:
    """Mark the nodes above the boxes whose `scan.distances` are below `limit`."""
    limits = broadcast(limit)
    for start in range(0, scan.counts[_POINT_COUNT], FLOAT_LANE_COUNT):
        lanes = compare_less(load_vector(scan.distances, start), limits)
        while lanes:
            node_index = tree.box_parents[start + count_trailing_zeros(lanes)]
            lanes &= lanes - 1
            while not is_marked(scan, node_index):  # the root is its own parent
                scan.node_marks[node_index] = scan.counts[_SEARCH_COUNT]
                node_index = tree.node_parents[node_index]


@inline
def is_marked(scan: PointScan, node_index: int) -> bool:
    return bool(scan.node_marks[node_index] == scan.counts[_SEARCH_COUNT])

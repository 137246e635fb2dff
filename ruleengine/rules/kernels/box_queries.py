"""Searches a `BoxTree` for several points in turn, one node at a time.

In a large tree, a single search mostly waits for its next node to arrive from memory. Interleaving
lets that node be prefetched while the other searches compute. A search keeps the child distances of
each node on its path and selects the nearest when it needs one, which avoids sorting them.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline
from ruleengine.jit.intrinsics import prefetch
from ruleengine.jit.reductions import find_min_lane
from ruleengine.jit.simd import FLOAT_LANE_COUNT, load_vector, store_vector
from ruleengine.rules.kernels.box_tree import (
    MAX_TIES,
    BoxTree,
    NearestBoxes,
    add_nearest_box,
    compute_child_distances,
    prefetch_records,
)
from ruleengine.utils.typing import Float32Array, Float64Array, Int32Array, Int64Array

MAX_QUERY_COUNT = 16  # a power of two
TOO_MANY_TIES = -1

_PREFETCH_DISTANCE = 3  # in turns


class BoxQueries(NamedTuple):
    """The state of each search between its turns."""

    points: Float32Array  # (query_count, axis_count, 5)
    paths: Int32Array  # (query_count, depth + 1): the nodes from the root to the next one
    levels: Int64Array  # (query_count,): of the next node in `paths`
    distances: Float32Array  # (query_count, (depth + 1) * lane_count): inf for a visited child
    tie_counts: Int64Array  # (query_count,)
    limits: Float64Array  # (query_count, 2): the two distances of `NearestBoxes`
    box_indices: Int64Array  # (query_count, MAX_TIES + 1)
    queue: Int64Array  # (MAX_QUERY_COUNT,): a ring buffer of the unfinished queries


def allocate_box_queries(tree: BoxTree, axis_count: int, query_count: int) -> BoxQueries:
    return BoxQueries(
        points=np.zeros((query_count, axis_count, 5), np.float32),
        paths=np.zeros((query_count, tree.depth + 1), np.int32),
        levels=np.empty(query_count, np.int64),
        distances=np.empty((query_count, (tree.depth + 1) * FLOAT_LANE_COUNT), np.float32),
        tie_counts=np.empty(query_count, np.int64),
        limits=np.empty((query_count, 2)),
        box_indices=np.empty((query_count, MAX_TIES + 1), np.int64),
        queue=np.empty(MAX_QUERY_COUNT, np.int64),
    )


@inline
def _visit_next_node(
    tree: BoxTree, queries: BoxQueries, query_index: np.uint64, bias_factor: float
) -> bool:
    """Advance a search to the next node that it must visit, and return whether there is one."""
    path, distances = queries.paths[query_index], queries.distances[query_index]
    level, limits = queries.levels[query_index], queries.limits[query_index]
    point = queries.points[query_index]
    child_distances = compute_child_distances(tree, point, path[level], bias_factor)
    store_vector(distances, level * FLOAT_LANE_COUNT, child_distances)
    while level >= 0:
        lane = find_min_lane(load_vector(distances, level * FLOAT_LANE_COUNT))
        offset = np.uint64(level * FLOAT_LANE_COUNT + lane)
        distance = distances[offset]
        if not distance < limits[1]:
            level -= 1
            continue
        distances[offset] = np.inf
        child = tree.children[np.uint64(path[level]), np.uint64(lane)]
        if child >= 0:
            prefetch(tree.record_ranges, 2 * child)
            prefetch(tree.biases, child * FLOAT_LANE_COUNT)
            prefetch(tree.children, child * FLOAT_LANE_COUNT)
            path[level + 1], queries.levels[query_index] = child, level + 1
            return True
        nearest = NearestBoxes(queries.tie_counts[query_index], limits[0], limits[1])
        nearest = add_nearest_box(nearest, queries.box_indices[query_index], ~child, distance)
        queries.tie_counts[query_index], limits[0], limits[1] = nearest
    return False


@inline
def run_queries(tree: BoxTree, queries: BoxQueries, pending_count: int, bias_factor: float) -> None:
    """List the nearest boxes for the queries at the first `pending_count` indices in `queue`."""
    queue, index_mask = queries.queue, MAX_QUERY_COUNT - 1
    for query_index in queue[:pending_count]:
        queries.levels[query_index] = queries.tie_counts[query_index] = 0
        queries.limits[query_index, 0] = queries.limits[query_index, 1] = np.inf
    head, tail = 0, pending_count
    while head < tail:
        later_index = np.uint64(queue[min(head + _PREFETCH_DISTANCE, tail - 1) & index_mask])
        prefetch_records(tree, queries.paths[later_index, queries.levels[later_index]])
        query_index = queue[head & index_mask]
        head += 1
        queue[tail & index_mask] = query_index
        tail += _visit_next_node(tree, queries, np.uint64(query_index), bias_factor)


@inline
def count_query_ties(queries: BoxQueries, query_index: int) -> int:
    """Return the number of boxes in `queries.box_indices[query_index]`, or TOO_MANY_TIES."""
    tie_count = int(queries.tie_counts[query_index])
    return tie_count if tie_count <= MAX_TIES else TOO_MANY_TIES

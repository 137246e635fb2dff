"""Finds the candidates that are nearest to a row, and weights them.

Sorting with branches would cost more than computing the distances, so this counts with SIMD.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.intrinsics import count_ones, count_trailing_zeros
from ruleengine.jit.simd import (
    FLOAT_LANE_COUNT,
    broadcast,
    compare_less,
    load_vector,
    select_if_greater,
    store_vector,
)
from ruleengine.utils.typing import Float32Array, Float64Array, Int64Array

COMPETITOR_COUNT = 16

_SHORTLIST_SIZE = 2 * FLOAT_LANE_COUNT
_WEIGHT_DECAY = 3.0  # a weight is proportional to exp(-_WEIGHT_DECAY * distance)
_INFINITY = np.float32(np.inf)


class NearestCandidates(NamedTuple):
    distances: Float32Array  # (candidate_count,), followed by padding: the input
    # The output, nearest first. Both are (_SHORTLIST_SIZE,), with up to COMPETITOR_COUNT in use.
    indices: Int64Array
    weights: Float64Array  # they sum to 1
    shortlist_distances: Float32Array  # (_SHORTLIST_SIZE,)
    shortlist_indices: Int64Array  # (_SHORTLIST_SIZE,)


@kernel
def allocate_nearest(candidate_count: int) -> NearestCandidates:
    return NearestCandidates(
        np.empty(candidate_count + FLOAT_LANE_COUNT, np.float32)[:candidate_count],
        np.empty(_SHORTLIST_SIZE, np.int64),
        np.empty(_SHORTLIST_SIZE),
        np.empty(_SHORTLIST_SIZE, np.float32),
        np.empty(_SHORTLIST_SIZE, np.int64),
    )


@inline
def _count_less(shortlist_distances: Float32Array, distance: np.float32) -> int:
    limit = broadcast(distance)
    first = compare_less(load_vector(shortlist_distances, 0), limit)
    second = compare_less(load_vector(shortlist_distances, FLOAT_LANE_COUNT), limit)
    return count_ones(first << FLOAT_LANE_COUNT | second)


@inline
def _find_bound(
    nearest: NearestCandidates, ranges: tuple[tuple[int, int], tuple[int, int]]
) -> np.float32:
    """Return infinity, or a distance that at least COMPETITOR_COUNT candidates are below.

    It is one of the minima of disjoint sets of candidates.
    """
    first = second = broadcast(_INFINITY)
    for start, end in ranges:
        for offset in range(start, end - FLOAT_LANE_COUNT + 1, FLOAT_LANE_COUNT):
            values = load_vector(nearest.distances, offset)
            first, second = second, select_if_greater(first, values, values, first)
    minima = nearest.shortlist_distances
    store_vector(minima, 0, first)
    store_vector(minima, FLOAT_LANE_COUNT, second)
    bound = _INFINITY
    for minimum in minima:
        bound = min(
            bound, minimum if _count_less(minima, minimum) >= COMPETITOR_COUNT else _INFINITY
        )
    return bound


@inline
def _sort_shortlist(nearest: NearestCandidates, count: int) -> int:
    """Sort it stably, keep the first COMPETITOR_COUNT, and return their number."""
    _, indices, sorted_distances, distances, shortlist_indices = nearest
    for index in range(count, _SHORTLIST_SIZE):
        distances[index] = _INFINITY
    used_ranks = 0
    for index in range(count):
        rank = _count_less(distances, distances[index])
        rank += count_trailing_zeros(~(used_ranks >> rank))  # after its equals
        used_ranks |= 1 << rank
        indices[rank], sorted_distances[rank] = shortlist_indices[index], distances[index]
    count = min(count, COMPETITOR_COUNT)
    for rank in range(count):
        shortlist_indices[rank], distances[rank] = indices[rank], sorted_distances[rank]
    return count


@inline
def select_nearest(nearest: NearestCandidates, start: int, end: int, is_inside: bool) -> int:
    """Select among the candidates inside or outside [start, end), and return their number."""
    distances = nearest.distances
    ranges = ((start, end), (end, end)) if is_inside else ((0, start), (end, len(distances)))
    bound, count = _find_bound(nearest, ranges), 0
    for first, last in ranges:
        for offset in range(first, last, FLOAT_LANE_COUNT):
            lanes = compare_less(load_vector(distances, offset), broadcast(bound))
            lanes &= (1 << min(last - offset, FLOAT_LANE_COUNT)) - 1
            while lanes:
                if count == _SHORTLIST_SIZE:
                    count = _sort_shortlist(nearest, count)
                    bound = nearest.shortlist_distances[count - 1]
                index = offset + count_trailing_zeros(lanes)
                nearest.shortlist_indices[count] = index
                nearest.shortlist_distances[count] = distances[index]
                count, lanes = count + 1, lanes & (lanes - 1)
    count = _sort_shortlist(nearest, count)
    weights = nearest.weights
    min_distance, total = weights[0], 0.0
    for rank in range(count):
        weights[rank] = np.exp(_WEIGHT_DECAY * (min_distance - weights[rank]))
        total += weights[rank]
    for rank in range(count):
        weights[rank] /= total
    return count

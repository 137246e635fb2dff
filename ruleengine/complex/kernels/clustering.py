"""One-dimensional fuzzy c-means iterations, with the usual fuzzifier exponent of 2."""

import numpy as np

from ruleengine.jit.compile import kernel
from ruleengine.utils.typing import Float64Array

_ITERATION_COUNT = 30
_DISTANCE_EPSILON = 1e-18  # prevents a division by zero for a point that equals a center


@kernel
def refine_centers(points: Float64Array, weights: Float64Array, centers: Float64Array) -> None:
    """Run a fixed number of iterations, updating `centers` in place.

    `points` and `weights` are (point_count,), and `centers` is (center_count,).
    """
    center_count = len(centers)
    inverse_distances = np.empty(center_count)
    weighted_sums = np.empty(center_count)
    weight_totals = np.empty(center_count)
    for _ in range(_ITERATION_COUNT):
        for center in range(center_count):
            weighted_sums[center] = weight_totals[center] = 0.0
        for point in range(len(points)):
            normalizer = 0.0
            for center in range(center_count):
                squared_distance = (points[point] - centers[center]) ** 2
                inverse_distances[center] = 1 / (squared_distance + _DISTANCE_EPSILON)
                normalizer += inverse_distances[center]
            for center in range(center_count):
                weight = (inverse_distances[center] / normalizer) ** 2 * weights[point]
                weighted_sums[center] += weight * points[point]
                weight_totals[center] += weight
        for center in range(center_count):
            centers[center] = weighted_sums[center] / weight_totals[center]

"""Checks the SIMD selection of the nearest candidates against a stable sort."""

import numba
import numpy as np
import pytest

from ruleengine.rules.kernels.nearest import COMPETITOR_COUNT, allocate_nearest, select_nearest


@numba.njit
def run_selection(distances, start, end, is_inside):
    nearest = allocate_nearest(len(distances))
    for index in range(len(distances)):
        nearest.distances[index] = distances[index]
    count = select_nearest(nearest, start, end, is_inside)
    return nearest.indices[:count], nearest.weights[:count]


@pytest.mark.parametrize("is_inside", [False, True])
def test_selection_equals_stable_sort(is_inside):
    rng = np.random.default_rng(0)
    for _ in range(500):
        size = rng.choice([0, 1, 15, 16, 33, 100, 700])
        distances = rng.normal(size=size).round(rng.choice([-1, 0, 1, 6])).astype(np.float32)
        if rng.random() < 0.3:
            distances[::-1].sort()
        distances[rng.random(size) < rng.choice([0, 0.9])] = np.inf
        start, end = np.sort(rng.integers(size + 1, size=2))
        order = distances.argsort(stable=True)
        is_eligible = ((start <= order) & (order < end)) == is_inside
        expected = order[is_eligible & np.isfinite(distances[order])][:COMPETITOR_COUNT]
        indices, weights = run_selection(distances, start, end, is_inside)
        assert indices.tolist() == expected.tolist()
        expected_weights = np.exp(-3.0 * distances[expected].astype(float))
        np.testing.assert_allclose(weights * expected_weights.sum(), expected_weights)

"""The interval of a mean difference, checked after every batch of observations."""

import numpy as np
import pytest

from ruleengine.metrics.confidence_sequence import (
    compute_histogram,
    compute_interval,
)


def iter_intervals(differences, batch_count):
    batches = np.array_split(differences, batch_count)
    histograms = np.cumsum(list(map(compute_histogram, batches)), axis=0)
    totals = np.cumsum(list(map(np.sum, batches)))
    return map(compute_interval, histograms, totals, strict=True)


@pytest.mark.parametrize("seed", range(5))
def test_interval_contains_unclipped_mean_and_is_symmetric(seed):
    differences = np.random.default_rng(seed).standard_cauchy(500)
    ((low, high),) = iter_intervals(differences, 1)
    assert low < differences.mean() < high
    assert next(iter_intervals(-differences, 1)) == pytest.approx((-high, -low), abs=1e-5)


@pytest.mark.parametrize("difference", [-40, 0, 40])
def test_one_observation_proves_nothing(difference):
    ((low, high),) = iter_intervals(np.array([difference]), 1)
    assert low <= min(0, difference) <= max(0, difference) <= high


def test_rare_large_gains_that_balance_small_losses_rarely_exclude_zero():
    """A normal approximation excludes it whenever the first batch has none of the gains."""
    rng = np.random.default_rng(0)
    exclusion_count = 0
    for _ in range(60):
        differences = 2 * (0.01 - (rng.random(2000) < 0.01))
        exclusion_count += any(low > 0 for low, _ in iter_intervals(differences, 20))
    assert exclusion_count <= 3


def test_interval_narrows_around_the_mean():
    differences = np.random.default_rng(0).normal(0.04, 0.3, 100_000)
    (first_low, first_high), *_, (low, high) = iter_intervals(differences, 40)
    assert 0 < first_low < low < 0.04 < high < first_high
    assert high - low < 0.01

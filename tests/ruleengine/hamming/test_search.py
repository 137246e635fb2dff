"""Checks the vote table, multi-index hashing and the scan against a brute-force vote."""

import numpy as np
import pytest

from ruleengine import HammingClassifier
from ruleengine.core.changes import Change
from ruleengine.core.persistence import build_model
from ruleengine.hamming import index
from ruleengine.hamming.binarizer import encode_keys, pack_bits

CLASS_COUNT = 3


def iter_reference_votes(stored, classes, weights, queries, radius, fallback):
    """Yield each query's probabilities, coverage and total neighbor weight at each distance."""
    for query in queries:
        distances = (np.abs(stored - query) == 1).sum(axis=1)
        max_distance = max(radius, distances.min()) if fallback == "nearest" else radius
        is_voter = distances <= max_distance
        votes = np.bincount(classes, weights * (is_voter if is_voter.any() else 1), CLASS_COUNT)
        weight_by_distance = np.bincount(distances[is_voter], weights[is_voter])
        by_distance = {
            str(distance): weight_by_distance[distance]
            for distance in np.flatnonzero(weight_by_distance)
        }
        yield votes / votes.sum(), distances.min() <= radius, by_distance


def generate_rows(rng, centers, count, missing_rate):
    """Return rows at many distances from a few centers, some of them with missing bits."""
    rows = centers[rng.integers(len(centers), size=count)]
    noise = rng.choice([0.5, 2, 5, 20], (count, 1)) / rows.shape[1]
    rows = (rows ^ (rng.random(rows.shape) < np.minimum(noise, 0.5))).astype(float)
    missing = (rng.random((count, 1)) < missing_rate) & (rng.random(rows.shape) < 2 / rows.shape[1])
    missing[:, 0] &= ~missing.all(axis=1)
    return np.where(missing, np.nan, rows)


def assert_equals_brute_force(estimator, stored, classes, weights, queries):
    radius, fallback = estimator.radius_, estimator.fallback
    probabilities, covered, distances = zip(
        *iter_reference_votes(stored, classes, weights, queries, radius, fallback), strict=True
    )
    predictions = estimator.explain(queries)
    assert np.array_equal(estimator.predict_proba(queries), probabilities)
    assert [prediction["covered"] for prediction in predictions] == list(covered)
    assert [prediction["neighbourhood"]["distances"] for prediction in predictions] == list(
        distances
    )
    assert [prediction["class"] for prediction in predictions] == [
        row_probabilities.argmax() if fallback or is_covered else None
        for row_probabilities, is_covered in zip(probabilities, covered, strict=True)
    ]


@pytest.mark.parametrize("bits", [1, 2, 7, 13, 24, 63, 64, 65, 128, 200, 1024])
@pytest.mark.parametrize("seed", range(4))
def test_votes_equal_brute_force_before_and_after_updates(bits, seed):
    rng = np.random.default_rng([bits, seed])
    radius = [0, 1, 3, int(rng.integers(4, 40))][seed]
    size = 3000 if bits < 1024 else 600
    missing_rate = 0.1 * rng.integers(2)
    centers = rng.integers(2, size=(size // 10, bits))
    stored = generate_rows(rng, centers, size, missing_rate)
    queries = generate_rows(rng, centers, 70, 0.3)
    stored[:CLASS_COUNT] = centers[:CLASS_COUNT]
    classes = np.arange(size) % CLASS_COUNT
    weights = rng.integers(1, 4, size).astype(float)
    fallback = ["nearest", "nearest", "majority", None][rng.integers(4)]
    estimator = HammingClassifier(radius, bits="all", fallback=fallback)
    start = 0
    for end in (size // 2, size // 2 + 1, size // 2 + 100, size):
        learn = estimator.partial_fit if start else estimator.fit
        learn(stored[start:end], classes[start:end], sample_weight=weights[start:end])
        assert_equals_brute_force(estimator, stored[:end], classes[:end], weights[:end], queries)
        start = end


@pytest.mark.parametrize(
    ("bits", "radius", "chunk_count"), [(20, 2, 2), (24, 1, 3), (64, 5, 3), (70, 3, 3), (256, 9, 7)]
)
def test_votes_equal_brute_force_for_any_chunk_width(bits, radius, chunk_count, monkeypatch):
    monkeypatch.setattr(
        index, "_choose_chunk_widths", lambda *_: index._compute_chunk_widths(bits, chunk_count)
    )
    monkeypatch.setattr(index, "MAX_VOTE_TABLE_BYTES", 0)
    rng = np.random.default_rng(bits)
    size = 30_000
    centers = rng.integers(2, size=(size // 10, bits))
    stored = generate_rows(rng, centers, size, 0.01)
    queries = generate_rows(rng, centers, 40, 0.3)
    classes = np.arange(size) % CLASS_COUNT
    estimator = HammingClassifier(radius, bits="all").fit(stored[:-5000], classes[:-5000])
    estimator.partial_fit(stored[-5000:], classes[-5000:])
    # Otherwise the scan would be tested instead of the chunks.
    assert estimator.model_.classify_rows(queries).predictions["by_scan"].mean() < 0.75
    assert_equals_brute_force(estimator, stored, classes, np.ones(size), queries)


@pytest.mark.parametrize("large_weight", [0.5, 30_000.0, 1e9])
def test_counts_beyond_vote_table_range_are_exact(large_weight):
    rng = np.random.default_rng(0)
    stored, queries = rng.integers(2, size=(2, 200, 9)).astype(float)
    classes = np.arange(200) % CLASS_COUNT
    weights = np.where(rng.random(200) < 0.3, large_weight, 1)
    estimator = HammingClassifier(2, bits="all").fit(stored[:99], classes[:99], weights[:99])
    estimator.partial_fit(stored[99:], classes[99:], sample_weight=weights[99:])
    assert len(estimator.model_.index.vote_table) == 2**9
    assert_equals_brute_force(estimator, stored, classes, weights, queries)


@pytest.mark.parametrize(("bits", "radius"), [(10, 1), (14, 6), (100, 2)])
def test_deleted_and_reduced_counts_update_votes(bits, radius):
    rng = np.random.default_rng(bits)
    stored = rng.permutation(np.unique(rng.integers(2, size=(900, bits)), axis=0))
    classes = np.arange(len(stored)) % CLASS_COUNT
    estimator = HammingClassifier(radius, bits="all").fit(stored, classes, np.full(len(stored), 2))
    model = estimator.model_
    codes = encode_keys(np.hstack([pack_bits(stored), pack_bits(0 * stored)]), bits)
    history = list(model.iter_changes())
    counts = np.eye(CLASS_COUNT)[classes[100:200]]
    remaining = slice(100, None)
    history.append(
        Change(
            None,
            codes.select_codes(np.arange(100, 200)),
            counts,
            codes.select_codes(np.arange(100)),
        )
    )
    model.prepare_change(history[-1])()
    weights = np.where(np.arange(len(stored)) < 200, 1.0, 2.0)
    for candidate in (estimator, HammingClassifier.from_model(build_model(history))):
        assert candidate.model_.get_size_stats()["codes"] == len(stored) - 100
        assert_equals_brute_force(
            candidate, stored[remaining], classes[remaining], weights[remaining], stored[50:250]
        )


@pytest.mark.parametrize(("bits", "radius"), [(28, 3), (40, 20), (1024, 500), (3000, 10**9)])
def test_index_memory_is_bounded_for_any_width_and_radius(bits, radius):
    rows = np.random.default_rng(0).integers(2, size=(50, bits))
    hamming_index = HammingClassifier(radius, bits="all").fit(rows, np.arange(50) % 2).model_.index
    assert hamming_index.vote_table.nbytes + hamming_index.multi_index.slots.nbytes < 1 << 20

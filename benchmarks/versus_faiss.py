"""Radius voting on a million records versus the fastest exact range search of faiss.

faiss takes packed codes and only lists the neighbors. `HammingClassifier.predict` takes one byte
per bit and also votes. Neither has a fallback for an empty neighborhood. Arguments: [BITS ...].
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from math import comb

import faiss
import numpy as np

from benchmarks.common import measure_min_times, pin_to_one_core
from ruleengine import HammingClassifier

RECORD_COUNT = 1_000_000
QUERY_COUNT = 50_000
CLASS_COUNT = 4
CLUSTER_COUNT = 10_000
BIT_FLIP_PROBABILITY = 0.04  # relative to the cluster center
RADII_BY_BIT_COUNT = {24: (1, 2, 3), 64: (1, 3, 8, 16), 256: (1, 3, 16, 32, 64)}
MIN_SPEEDUP_BY_BIT_COUNT = {24: 10.0, 64: 2.0, 256: 2.0}
ROUND_SECONDS = 0.3
MAX_HASH_CONFIGS = 3  # the faiss hash indexes with the lowest estimated cost are timed


def generate_codes(bit_count: int, is_clustered: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return records and queries. Half of the queries are records with one bit flipped."""
    rng = np.random.default_rng(bit_count)
    row_count = RECORD_COUNT + QUERY_COUNT
    shape = (CLUSTER_COUNT if is_clustered else row_count, bit_count)
    rows = rng.integers(2, size=shape, dtype=np.uint8)
    if is_clustered:
        rows = rows[rng.integers(CLUSTER_COUNT, size=row_count)]
        rows ^= rng.integers(250, size=rows.shape, dtype=np.uint8) < 250 * BIT_FLIP_PROBABILITY
    copy_indices = np.arange(RECORD_COUNT, row_count, 2)
    rows[copy_indices] = rows[rng.integers(RECORD_COUNT, size=len(copy_indices))]
    rows[copy_indices, rng.integers(bit_count, size=len(copy_indices))] ^= 1
    return rows[:RECORD_COUNT], rows[RECORD_COUNT:]


def iter_exact_indexes(bit_count: int, radius: int) -> Iterator[tuple[str, faiss.IndexBinary]]:
    """Yield titles and empty faiss indexes whose range search is exact for `radius`."""
    yield "Flat", faiss.IndexBinaryFlat(bit_count)
    configs = []
    for table_count in range(1, min(radius + 1, bit_count // 8) + 1):
        flip_counts = range(radius // table_count + 1)
        for key_bits in {min(bit_count // table_count, limit) for limit in (16, 20, 24, 32)}:
            probe_count = table_count * sum(comb(key_bits, count) for count in flip_counts)
            estimated_cost = probe_count * (3 + RECORD_COUNT / 2**key_bits)
            configs.append((estimated_cost, table_count, key_bits))
    for estimated_cost, table_count, key_bits in sorted(configs)[:MAX_HASH_CONFIGS]:
        if estimated_cost >= RECORD_COUNT:
            continue
        if table_count > 1:
            title = f"MultiHash {table_count} x {key_bits}"
            index = faiss.IndexBinaryMultiHash(bit_count, table_count, key_bits)
        else:
            title = f"Hash {key_bits}"
            index = faiss.IndexBinaryHash(bit_count, key_bits)
        index.nflip = radius // table_count
        yield title, index


def calibrate_query_count(run_queries: Callable[[int], object]) -> tuple[float, int]:
    """Return the time per query, and a query count that takes about `ROUND_SECONDS`."""
    query_count = 32
    while True:
        (seconds,) = measure_min_times(
            partial(run_queries, query_count), repeat_count=1, clock=time.process_time
        )
        if seconds > ROUND_SECONDS / 2 or query_count == QUERY_COUNT:
            return seconds / query_count, query_count
        query_count = min(QUERY_COUNT, int(query_count * min(8, ROUND_SECONDS / seconds)))


def assert_same_votes(
    estimator: HammingClassifier,
    queries: np.ndarray,
    neighbor_counts: np.ndarray,
    neighbor_classes: np.ndarray,
) -> None:
    """Assert that the estimator's probabilities are the class fractions of faiss's neighbors."""
    votes = np.zeros((len(queries), CLASS_COUNT))
    np.add.at(votes, (np.repeat(np.arange(len(queries)), neighbor_counts), neighbor_classes), 1)
    expected = votes / np.maximum(neighbor_counts, 1)[:, np.newaxis]
    has_neighbors = neighbor_counts > 0
    assert np.array_equal(estimator.predict_proba(queries)[has_neighbors], expected[has_neighbors])
    has_class = [prediction is not None for prediction in estimator.predict(queries)]
    assert has_class == list(has_neighbors)


def compare_with_faiss(
    records: np.ndarray, queries: np.ndarray, radius: int, distribution: str
) -> bool:
    bit_count = records.shape[1]
    y = np.arange(RECORD_COUNT) % CLASS_COUNT
    packed_records = np.packbits(records, axis=1)
    packed_queries = np.packbits(queries, axis=1)

    def search_index(index: faiss.IndexBinary, count: int) -> tuple[np.ndarray, ...]:
        return index.range_search(packed_queries[:count], radius + 1)  # the bound is exclusive

    fastest = (np.inf, 0, "", None)
    for title, index in iter_exact_indexes(bit_count, radius):
        index.add(packed_records)
        query_time, query_count = calibrate_query_count(partial(search_index, index))
        fastest = min(fastest, (query_time, query_count, title, index))
    _, faiss_count, title, index = fastest
    estimator = HammingClassifier(radius, bits="all", fallback=None).fit(records, y)

    offsets, _, neighbor_indices = search_index(index, faiss_count)
    neighbor_counts = np.diff(offsets).astype(int)
    assert_same_votes(estimator, queries[:faiss_count], neighbor_counts, y[neighbor_indices])

    # With only `faiss_count` queries, the working set of `predict` would stay in the CPU cache.
    _, predict_count = calibrate_query_count(lambda count: estimator.predict(queries[:count]))
    predict_count = max(faiss_count, predict_count)
    times = measure_min_times(
        partial(estimator.predict, queries[:predict_count]),
        partial(search_index, index, faiss_count),
        clock=time.process_time,
    )
    predict_us, faiss_us = np.divide(times, (predict_count, faiss_count)) * 1e6
    speedup = faiss_us / predict_us
    print(
        f"| {bit_count} | {distribution} | {radius} | {neighbor_counts.mean():,.1f} | {title} "
        f"| {faiss_us:,.2f} | {predict_us:,.3f} | {speedup:.1f}x |",
        flush=True,
    )
    return speedup >= MIN_SPEEDUP_BY_BIT_COUNT[bit_count]


def run_benchmark() -> bool:
    pin_to_one_core()
    faiss.omp_set_num_threads(1)
    print("| Bits | Codes | Radius | Neighbours | faiss's best | Its µs | Our µs | Faster |")
    passed = True
    for bit_count in map(int, sys.argv[1:] or RADII_BY_BIT_COUNT):
        for distribution in ("uniform", "clustered"):
            records, queries = generate_codes(bit_count, distribution == "clustered")
            for radius in RADII_BY_BIT_COUNT[bit_count]:
                passed &= compare_with_faiss(records, queries, radius, distribution)
    return passed


if __name__ == "__main__":
    sys.exit(not run_benchmark())

import threading
import time

import joblib
import numpy as np
import pytest

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
    InputError,
    fit_in_parts,
)
from ruleengine.utils import parallel
from ruleengine.utils.parallel import (
    create_thread_pool,
    get_thread_count,
    limit_threads,
    parallel_for,
)
from tests.support.datasets import generate_mixed_data, serialize_estimator

ESTIMATORS = (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
FRAME, CLASSES = generate_mixed_data(600)


@pytest.fixture(autouse=True)
def eight_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(parallel.os, "process_cpu_count", lambda: 64)


@pytest.fixture
def pool_sizes(monkeypatch):
    """Make every batch slow enough for threads, and record the size of each thread pool."""
    sizes = []
    executor_class = parallel.ThreadPoolExecutor

    def create_executor(thread_count, **options):
        sizes.append(thread_count)
        return executor_class(thread_count, **options)

    monkeypatch.setattr(parallel, "ThreadPoolExecutor", create_executor)
    monkeypatch.setattr(parallel.time, "thread_time", time.perf_counter_ns)
    return sizes


@pytest.mark.parametrize(
    ("n_jobs", "expected"), [(None, 8), (-1, 8), (-2, 7), (-99, 1), (1, 1), (np.int64(12), 12)]
)
def test_n_jobs_resolves_to_thread_count(n_jobs, expected):
    with limit_threads(n_jobs):
        assert get_thread_count() == expected
    assert get_thread_count() == 8


def test_pool_threads_are_single_threaded_under_limit():
    with limit_threads(3), create_thread_pool(3) as pool:
        assert pool.submit(get_thread_count).result() == 1


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_slices_cover_each_row_once(n_jobs, pool_sizes):
    visit_counts = np.zeros(5000)
    thread_ids = set()

    def visit_rows(row_slice):
        visit_counts[row_slice] += 1
        thread_ids.add(threading.get_ident())

    with limit_threads(n_jobs):
        parallel_for(visit_rows, len(visit_counts))
    assert (visit_counts == 1).all()
    assert (thread_ids == {threading.get_ident()}) == (n_jobs == 1) == (not pool_sizes)


@pytest.mark.parametrize("estimator_class", ESTIMATORS)
def test_n_jobs_limits_threads_and_is_not_stored(estimator_class, pool_sizes):
    expected = estimator_class().fit(FRAME, CLASSES)
    probabilities = expected.predict_proba(FRAME)
    assert set(pool_sizes) == {8}
    for n_jobs, expected_sizes in ((1, set()), (3, {3})):
        pool_sizes.clear()
        estimator = estimator_class(n_jobs=n_jobs).fit(FRAME, CLASSES)
        assert np.array_equal(estimator.predict_proba(FRAME), probabilities)
        assert set(pool_sizes) == expected_sizes
        assert serialize_estimator(estimator) == serialize_estimator(expected)


def test_n_jobs_limits_threads_of_fit_in_parts(pool_sizes, tmp_path):
    FRAME.with_columns(kind=CLASSES).write_csv(path := tmp_path / "data.csv")
    fit_in_parts(ChiClassifier(n_jobs=3), path, "kind", maps=4)
    assert set(pool_sizes) == {3}


@pytest.mark.parametrize("n_jobs", [0, 1.5, "all"])
def test_invalid_n_jobs_is_rejected(n_jobs):
    with pytest.raises(InputError, match="n_jobs must be a nonzero integer"):
        ChiClassifier(n_jobs=n_jobs).fit(FRAME, CLASSES)

"""Thread parallelism over the rows of a batch, within the limit that `n_jobs` sets."""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, Token
from numbers import Integral

lazy import joblib

from ruleengine.utils.errors import InputError, format_value

MIN_PARALLEL_ROWS = 256
_MAX_TIMING_ROWS = 1024
_MIN_SECONDS_PER_THREAD = 0.004
_SLICES_PER_THREAD = 4
_JOBLIB_IMPORT_THRESHOLD = 100_000  # rows; the import takes longer than a smaller batch
_ALL_CORES = -1

_n_jobs = ContextVar("n_jobs", default=_ALL_CORES)


def limit_threads(n_jobs: int | None) -> Token[int]:
    """Set the thread count in a `with` block. `None` and -1 mean all cores, -2 all but one."""
    if n_jobs is not None and (not isinstance(n_jobs, (int, Integral)) or n_jobs == 0):
        message = f"n_jobs must be a nonzero integer or None, not {format_value(n_jobs)}"
        raise InputError(message, "n_jobs")
    return _n_jobs.set(int(n_jobs or _ALL_CORES))


def get_thread_count(*, may_import_joblib: bool = True) -> int:
    """Resolve the current `n_jobs`. Only joblib's core count respects a container's CPU quota."""
    if (n_jobs := _n_jobs.get()) > 0:
        return n_jobs
    if may_import_joblib or "joblib" in sys.modules:
        core_count = int(joblib.cpu_count())
    else:
        core_count = os.process_cpu_count() or 1
    return max(1, core_count + 1 + n_jobs)


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a thread pool. Under a thread limit, its workers run with `n_jobs=1`."""
    nested_n_jobs = _ALL_CORES if _n_jobs.get() == _ALL_CORES else 1
    return ThreadPoolExecutor(thread_count, initializer=_n_jobs.set, initargs=(nested_n_jobs,))


def parallel_for(task: Callable[[slice], object], row_count: int) -> None:
    """Call `task` on slices that cover `row_count` rows.

    The CPU time of the first slice determines the thread count for the remaining rows.
    """
    if row_count < MIN_PARALLEL_ROWS or _n_jobs.get() == 1 or os.process_cpu_count() == 1:
        task(slice(0, row_count))
        return
    timed_count = min(row_count // 8, _MAX_TIMING_ROWS)
    remaining_count = row_count - timed_count
    start_time = time.thread_time()
    task(slice(0, timed_count))
    remaining_seconds = (time.thread_time() - start_time) * remaining_count / timed_count
    thread_count = int(remaining_seconds / _MIN_SECONDS_PER_THREAD)
    if thread_count > 1:
        max_threads = get_thread_count(may_import_joblib=row_count >= _JOBLIB_IMPORT_THRESHOLD)
        thread_count = min(thread_count, max_threads)
    if thread_count <= 1:
        task(slice(timed_count, row_count))
        return
    slice_size = -(-remaining_count // (thread_count * _SLICES_PER_THREAD))
    starts = range(timed_count, row_count, slice_size)
    with create_thread_pool(thread_count) as pool:
        list(pool.map(task, (slice(start, start + slice_size) for start in starts)))

"""Scores a rollout's traffic with both versions, on a background thread with a CPU budget."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import NamedTuple

from fuzzyserve.errors import ServiceError
from fuzzyserve.serving.comparison import ANSWERED_FIELD, SKIPPED_FIELD, count_results
from fuzzyserve.serving.predictor import Predictor, RowScores
from ruleengine.utils.errors import InputError

logger = logging.getLogger(__name__)

MAX_CPU_FRACTION = 0.15  # of one core, for all rollouts of a worker
MAX_QUEUED_BYTES = 64 << 20

_FLUSH_INTERVAL_SECONDS = 0.25
_EXAMPLE_OVERHEAD_BYTES = 64
_JOB_OVERHEAD_BYTES = 8192


class MirrorJob(NamedTuple):
    score_rows: Callable[[Predictor], RowScores]
    row_count: int
    size_bytes: int  # of the memory that `score_rows` retains


def score_examples(bodies: Sequence[bytes], predictor: Predictor) -> RowScores:
    text = b"\n".join([body.replace(b"\n", b" ") for body in bodies])
    return predictor.score_lines(text, len(bodies))


class TrafficMirror:
    """Only the event loop adds traffic. What does not fit in the queue is counted as skipped."""

    def __init__(
        self,
        get_predictors: Callable[[], Sequence[Predictor]],
        store_counts: Callable[[Counter[str]], None],
        cpu_budget_lock: threading.Lock,
    ) -> None:
        """`get_predictors` returns the active version's and the candidate's."""
        self._get_predictors = get_predictors
        self._store_counts = store_counts
        self._cpu_budget_lock = cpu_budget_lock
        self._bodies = deque[bytes]()
        self._jobs = deque[MirrorJob]()
        # Each of these totals has one writer, so requests need no lock.
        self._answered_count = self._skipped_count = self._added_bytes = self._removed_bytes = 0
        self._reported_totals = Counter[str]()
        self._counts = Counter[str]()
        self._has_logged_failure = False
        self._is_closed = False
        self._wake_event = threading.Event()
        self._flush_events = deque[threading.Event]()
        threading.Thread(target=self._run_loop, name="traffic-mirror", daemon=True).start()

    def add_example(self, body: bytes, is_from_canary: bool) -> None:
        self._answered_count += is_from_canary
        if self._added_bytes - self._removed_bytes < MAX_QUEUED_BYTES:
            self._added_bytes += len(body) + _EXAMPLE_OVERHEAD_BYTES
            self._bodies.append(body)
        else:
            self._skipped_count += 1

    def add_rows(self, is_from_canary: bool, job: MirrorJob) -> None:
        self._answered_count += is_from_canary * job.row_count
        if self._added_bytes - self._removed_bytes < MAX_QUEUED_BYTES:
            job = job._replace(size_bytes=job.size_bytes + _JOB_OVERHEAD_BYTES)
            self._added_bytes += job.size_bytes
            self._jobs.append(job)
        else:
            self._skipped_count += job.row_count

    def flush_counts(self, timeout_seconds: float) -> None:
        """Wait until the queued traffic is counted in Redis, or for `timeout_seconds`."""
        flush_event = threading.Event()
        self._flush_events.append(flush_event)
        self._wake_event.set()
        flush_event.wait(timeout_seconds)

    def close(self) -> None:
        self._is_closed = True
        self._wake_event.set()

    def _run_loop(self) -> None:
        while not self._is_closed:
            self._wake_event.wait(_FLUSH_INTERVAL_SECONDS)
            self._wake_event.clear()
            flush_events = [self._flush_events.popleft() for _ in range(len(self._flush_events))]
            self._convert_bodies_to_jobs()
            remaining_count = len(self._jobs)
            while remaining_count and not self._is_closed:
                remaining_count -= self._run_time_slice(remaining_count)
            self._report_counts()
            for flush_event in flush_events:
                flush_event.set()

    def _convert_bodies_to_jobs(self) -> None:
        chunk_size = min(
            predictor.get_max_chunk_lines(explain=False) for predictor in self._get_predictors()
        )
        bodies = [self._bodies.popleft() for _ in range(len(self._bodies))]
        for chunk in batched(bodies, chunk_size, strict=False):
            size_bytes = sum(map(len, chunk)) + _EXAMPLE_OVERHEAD_BYTES * len(chunk)
            self._jobs.append(MirrorJob(partial(score_examples, chunk), len(chunk), size_bytes))

    def _run_time_slice(self, max_job_count: int) -> int:
        """Run jobs briefly, sleep in proportion to their CPU time, and return their number."""
        with self._cpu_budget_lock:
            start_time = time.thread_time()
            deadline = start_time + MAX_CPU_FRACTION * _FLUSH_INTERVAL_SECONDS
            job_count = 0
            while job_count < max_job_count and time.thread_time() < deadline:
                job = self._jobs.popleft()
                results = [self._try_job(job, predictor) for predictor in self._get_predictors()]
                self._counts.update(count_results(job.row_count, results))
                self._removed_bytes += job.size_bytes
                job_count += 1
            self._report_counts()
            time.sleep((time.thread_time() - start_time) * (1 / MAX_CPU_FRACTION - 1))
        return job_count

    def _try_job(self, job: MirrorJob, predictor: Predictor) -> RowScores | None:
        try:
            return job.score_rows(predictor)
        except Exception as error:  # counted as errors of that version
            if not (isinstance(error, InputError) or self._has_logged_failure):
                self._has_logged_failure = True
                logger.exception("Could not score the traffic of %s", predictor.model_revision)
            return None

    def _report_counts(self) -> None:
        totals = Counter({ANSWERED_FIELD: self._answered_count, SKIPPED_FIELD: self._skipped_count})
        self._counts.update(totals - self._reported_totals)
        self._reported_totals = totals
        if self._counts:
            with suppress(ServiceError):  # they are sent with the next ones
                self._store_counts(self._counts)
                self._counts.clear()

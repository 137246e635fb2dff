"""Samples each worker's metrics, and shares them so that any worker can report all of them."""

import logging
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from msgspec import msgpack

from fuzzyserve.errors import StorageFullError
from fuzzyserve.metrics.sample_file import read_sample, write_sample
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.serving.replica import Replica
from fuzzyserve.store.model_state import ModelState
from fuzzyserve.telemetry.counters import (
    DurationHistogram,
    FlagCounts,
    RequestLabels,
    RequestMetrics,
)

logger = logging.getLogger(__name__)

_PUBLISH_INTERVAL_SECONDS = 0.5


class ModelMetrics(msgspec.Struct):
    prediction_counts: dict[str, FlagCounts]  # by class name
    decision_counts: list[tuple[str, str, int]]  # the decision, the rule and their count
    version: int
    revision: int
    sizes: dict[str, int]
    learned_count: int
    accuracy: float | None


class ReplicationLag(NamedTuple):
    revision_count: int
    seconds: float


class WorkerMetrics(msgspec.Struct):
    timestamp: float  # of the monotonic clock, which all processes share
    requests: list[tuple[RequestLabels, DurationHistogram]]
    models: dict[str, ModelMetrics]
    lags: dict[str, ReplicationLag]
    is_redis_reachable: bool
    cpu_seconds: float
    memory_bytes: int


class _ObservedRevision(NamedTuple):
    """A model's active version and revision in Redis at `timestamp`."""

    uid: str
    revision: int
    timestamp: float


class MetricsSampler:
    """Samples the metrics of this worker. Not thread-safe."""

    def __init__(self, manager: ModelManager, request_metrics: RequestMetrics) -> None:
        self._manager = manager
        self._request_metrics = request_metrics
        self._process = psutil.Process()
        self._pending_revisions: dict[str, _ObservedRevision] = {}

    def sample_metrics(self) -> WorkerMetrics:
        model_states = self._manager.model_states
        replicas = self._manager.replicas.copy()
        return WorkerMetrics(
            timestamp=time.monotonic(),
            requests=self._request_metrics.copy_histograms(),
            models={name: _sample_model_metrics(replica) for name, replica in replicas.items()},
            lags=self._compute_lags(model_states or {}, replicas),
            is_redis_reachable=model_states is not None and self._manager.redis_error is None,
            cpu_seconds=time.process_time(),
            memory_bytes=self._process.memory_info().rss,
        )

    def _compute_lags(
        self, model_states: dict[str, ModelState], replicas: dict[str, Replica]
    ) -> dict[str, ReplicationLag]:
        """Return each model's lag, timed from the oldest observed revision not yet served."""
        now = time.monotonic()
        previously_pending, self._pending_revisions = self._pending_revisions, {}
        lags = {}
        for name, state in model_states.items():
            if not (uid := state.active_uid):
                continue
            latest = _ObservedRevision(uid, state.revision, now)
            replica = replicas.get(name)
            served_revision = replica.head.revision if replica and replica.keys.uid == uid else -1
            if served_revision >= latest.revision:
                lags[name] = ReplicationLag(0, 0)
                continue
            pending = previously_pending.get(name, latest)
            if served_revision >= (pending.revision if pending.uid == uid else 0):
                pending = latest
            self._pending_revisions[name] = pending
            revision_count = latest.revision - max(served_revision, 0)
            lags[name] = ReplicationLag(revision_count, now - pending.timestamp)
        return lags


def _sample_model_metrics(replica: Replica) -> ModelMetrics:
    head = replica.head
    return ModelMetrics(
        prediction_counts=replica.predictor.counters.copy_counts(),
        decision_counts=replica.predictor.counters.copy_decision_counts(),
        version=replica.version.number,
        revision=head.revision,
        sizes=replica.predictor.get_size_stats(),
        learned_count=head.learned,
        accuracy=head.accuracy,
    )


class MetricsExchange:
    """Shares metrics among workers, each of which writes its latest sample to `directory`.

    The file of a terminated worker is kept, so that no counter decreases. A single worker needs no
    `directory`. `instance_id` is the same in all workers that share one.
    """

    def __init__(self, sampler: MetricsSampler, directory: Path | None) -> None:
        self._sampler = sampler
        self._lock = threading.Lock()
        self._path = directory and directory / f"{secrets.token_hex(8)}.msgpack"
        self.instance_id = directory.name if directory else secrets.token_hex(8)

    def run_publisher(self, stop_event: threading.Event) -> None:
        has_failed = False
        while not stop_event.wait(_PUBLISH_INTERVAL_SECONDS):
            try:
                self._publish_metrics()
                has_failed = False
            except StorageFullError as error:
                if not has_failed and not stop_event.is_set():
                    logger.warning("Metrics are out of date: %s", error)
                has_failed = True

    def collect_worker_metrics(self) -> list[WorkerMetrics]:
        """Return the latest sample of every worker."""
        # Publish first, or the next scrape, served by another worker, could see lower counts.
        with self._lock:
            local_metrics = self._sampler.sample_metrics()
            if self._path is None:
                return [local_metrics]
            with suppress(StorageFullError):  # `run_publisher` logs it
                write_sample(self._path, msgpack.encode(local_metrics))
        samples = (
            read_sample(path) for path in self._path.parent.glob("*.msgpack") if path != self._path
        )
        other_metrics = (msgpack.decode(sample, type=WorkerMetrics) for sample in samples if sample)
        return [local_metrics, *other_metrics]

    def _publish_metrics(self) -> None:
        with self._lock:
            worker_metrics = self._sampler.sample_metrics()
            if self._path:
                write_sample(self._path, msgpack.encode(worker_metrics))

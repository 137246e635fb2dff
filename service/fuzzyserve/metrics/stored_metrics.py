"""The metrics that are kept in Redis: scores, drift, rollouts and the records' budget."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from prometheus_client import Metric
from prometheus_client.registry import Collector

from fuzzyserve.errors import ServiceError
from fuzzyserve.metrics.drift.exposition import DriftCollector
from fuzzyserve.metrics.drift.monitor import DriftMonitor
from fuzzyserve.metrics.families import LabelTuple, build_counter, build_gauge
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.store.keys import TableKeys
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.store.scores import VersionScores
from ruleengine.drift.comparison import DriftComparison

_REFRESH_TIMEOUT_SECONDS = 0.5  # after which a scrape reports the previous values
_LABEL_NAMES = ("model", "version", "of")


class StoredMetricsCollector(Collector):
    """Every replica of the service reports the same values."""

    def __init__(
        self, store: ModelStore, manager: ModelManager, drift_monitor: DriftMonitor
    ) -> None:
        self._store = store
        self._drift_monitor = drift_monitor
        self._drift: dict[TableKeys, DriftComparison] = {}
        self._manager = manager
        self._scores: dict[str, dict[int, VersionScores]] = {}
        self._budget_usage: tuple[int, int] | None = None
        self._pool = ThreadPoolExecutor(1, "stored-metrics")
        self._refresh: Future[None] | None = None
        self._lock = threading.Lock()

    def _refresh_values(self) -> None:
        names = list(self._manager.replicas)
        scores = self._scores | self._store.scores.read_available_scores(names)
        self._scores = {name: scores[name] for name in names if name in scores}
        with suppress(ServiceError):
            self._budget_usage = self._store.decisions.budget.fetch_usage()
        if self._store.drift.window_rows:
            self._refresh_drift()

    def _refresh_drift(self) -> None:
        """A version whose counts cannot be read keeps its values while it is active."""
        replicas = {replica.keys: replica for replica in self._manager.replicas.copy().values()}
        drift = {keys: self._drift[keys] for keys in replicas if keys in self._drift}
        for keys, replica in replicas.items():
            if self._manager.redis_error is None:
                with suppress(ServiceError):
                    drift[keys] = self._drift_monitor.compare_window(replica).comparison
        self._drift = drift

    def get_drift_collector(self, include_feature_names: bool) -> DriftCollector:
        """Return the drift metrics that the latest `collect` has read."""
        comparisons = {keys.name: comparison for keys, comparison in self._drift.items()}
        return DriftCollector(comparisons, include_feature_names)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if self._refresh is None or self._refresh.done():
                self._refresh = self._pool.submit(self._refresh_values)
        wait([self._refresh], _REFRESH_TIMEOUT_SECONDS)
        yield from self._collect_scores()
        replicas = self._manager.replicas.copy()
        yield build_gauge(
            "serving_original",
            "Whether learning does worse",
            ("model",),
            {(name,): replica.served_predictor.is_original for name, replica in replicas.items()},
        )
        yield from self._collect_rollouts()
        if self._budget_usage:
            used_bytes, max_bytes = self._budget_usage
            yield build_gauge("record_bytes", "Of recorded decisions", (), {(): used_bytes})
            yield build_gauge("record_budget_bytes", "Their limit", (), {(): max_bytes})

    def _collect_rollouts(self) -> Iterator[Metric]:
        yield build_gauge(
            "rollout_fraction",
            "Of the requests that a running rollout's candidate answers",
            ("model", "version"),
            {
                (name, str(rollout.settings.version)): rollout.settings.fraction
                for name, replica in self._manager.replicas.copy().items()
                if (rollout := replica.rollout)
            },
        )
        yield build_gauge(
            "rollout_stopped",
            "Whether a rollout was stopped",
            ("model",),
            {
                (name,): state.has_stopped_rollout
                for name, state in list((self._manager.model_states or {}).items())
                if state.has_rollout
            },
        )

    def _collect_scores(self) -> Iterator[Metric]:
        values = defaultdict[str, dict[LabelTuple, float]](dict)
        for name, versions in self._scores.items():
            for number, scores in versions.items():
                for source, totals in (("served", scores.served), ("original", scores.original)):
                    if summary := totals.summarize_scores():
                        for key, value in (summary | {"correct": totals.correct}).items():
                            values[key][name, str(number), source] = value
        for key, description in (("labels", "Feedback"), ("correct", "Correct predictions")):
            yield build_counter(f"served_{key}", description, _LABEL_NAMES, values[key])
        for key in ("accuracy", "log_loss", "calibration_error"):
            yield build_gauge(f"served_{key}", "On feedback", _LABEL_NAMES, values[key])

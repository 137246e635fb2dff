"""Aggregates the workers' samples into the Prometheus metrics listed in docs/monitoring.md."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from fuzzyserve.metrics.collection import ModelMetrics, WorkerMetrics
from fuzzyserve.metrics.families import LabelTuple, build_counter, build_gauge
from fuzzyserve.telemetry.counters import (
    BY_SCAN_FLAG,
    COVERED_FLAG,
    DURATION_BUCKET_BOUNDS,
    IMPUTED_FLAG,
    NOVEL_FLAG,
)

_WORKER_TIMEOUT_SECONDS = 10  # a worker whose sample is older counts as terminated


class PrometheusCollector(Collector):
    """Counters sum over every worker that ever ran, and gauges over the running workers."""

    def __init__(self, workers: list[WorkerMetrics], include_class_names: bool) -> None:
        self._all_workers = workers
        self._include_class_names = include_class_names
        self._running_workers = [
            worker
            for worker in workers
            if time.monotonic() - worker.timestamp < _WORKER_TIMEOUT_SECONDS
        ]

    def collect(self) -> Iterable[Metric]:
        return [
            *self._collect_request_metrics(),
            *self._collect_prediction_metrics(),
            *self._collect_model_metrics(),
            *self._collect_lag_metrics(),
            *self._collect_worker_metrics(),
        ]

    def _collect_request_metrics(self) -> Iterator[Metric]:
        request_counts = Counter[LabelTuple]()
        bucket_counts = defaultdict[LabelTuple, list[list[int]]](list)
        seconds = defaultdict[LabelTuple, float](float)
        for worker in self._all_workers:
            for (route, method, status), durations in worker.requests:
                request_counts[route, method, str(status)] += sum(durations.counts)
                bucket_counts[route, method].append(durations.counts)
                seconds[route, method] += durations.seconds
        yield build_counter(
            "requests", "Finished requests", ("route", "method", "status"), request_counts
        )
        histogram = HistogramMetricFamily(
            "fuzzyserve_request_duration_seconds",
            "From a request's headers to the end of its reply",
            labels=("route", "method"),
        )
        bounds = [str(float(bound)) for bound in DURATION_BUCKET_BOUNDS] + ["+Inf"]
        for key, counts in sorted(bucket_counts.items()):
            cumulative_counts = accumulate(np.sum(counts, axis=0).tolist())
            bucket_pairs = list(zip(bounds, cumulative_counts, strict=True))
            histogram.add_metric(key, bucket_pairs, seconds[key])
        yield histogram

    def _collect_prediction_metrics(self) -> Iterator[Metric]:
        served_models = {name for worker in self._running_workers for name in worker.models}
        prediction_counts = Counter[LabelTuple]()
        uncovered_counts = Counter[LabelTuple]()
        novel_counts = Counter[LabelTuple]()
        imputed_counts = Counter[LabelTuple]()
        class_counts = Counter[LabelTuple]()
        decision_counts = Counter[LabelTuple]()
        win_counts = Counter[LabelTuple]()
        for worker in self._all_workers:
            for model in served_models & worker.models.keys():
                for decision, rule_name, count in worker.models[model].decision_counts:
                    decision_counts[model, decision, rule_name] += count
                for class_name, counts in worker.models[model].prediction_counts.items():
                    class_counts[model, class_name] += sum(counts)
                    prediction_counts[(model,)] += sum(counts)
                    for flags, count in enumerate(counts):
                        uncovered_counts[(model,)] += 0 if flags & COVERED_FLAG else count
                        novel_counts[(model,)] += count if flags & NOVEL_FLAG else 0
                        imputed_counts[(model,)] += count if flags & IMPUTED_FLAG else 0
                        win_counts[model, "scan" if flags & BY_SCAN_FLAG else "index"] += count
        yield build_counter("answers", "Examples answered", ("model",), prediction_counts)
        yield build_counter(
            "uncovered", "Answers that came from the fallback", ("model",), uncovered_counts
        )
        yield build_counter(
            "novel", "Answers to examples with a novel value", ("model",), novel_counts
        )
        yield build_counter("imputed", "Answers with an imputed value", ("model",), imputed_counts)
        yield build_counter("race_wins", "What found the answer", ("model", "winner"), win_counts)
        if self._include_class_names:
            yield build_counter(
                "classes", "Answers by the class given", ("model", "class"), class_counts
            )
            yield build_counter(
                "decisions",
                "Answers by the policy's decision",
                ("model", "decision", "rule"),
                decision_counts,
            )

    def _collect_model_metrics(self) -> Iterator[Metric]:
        """Yield each model's gauges, from the worker with the oldest version and revision."""
        replicas: list[tuple[LabelTuple, ModelMetrics]] = []
        for worker in self._running_workers:
            replicas += [((name,), model) for name, model in worker.models.items()]
        replicas.sort(key=lambda pair: (pair[1].version, pair[1].revision), reverse=True)
        models = dict(replicas).items()  # keeps the last, and so the oldest, replica of each
        for name, field, description in (
            ("model_version", "version", "The version being served"),
            ("model_revision", "revision", "The revision being served"),
            ("model_learned", "learned_count", "Examples that this version has learned"),
        ):
            values = {key: getattr(model, field) for key, model in models}
            yield build_gauge(name, description, ("model",), values)
        sizes = {(*key, unit): size for key, model in models for unit, size in model.sizes.items()}
        yield build_gauge(
            "model_size", "Counts such as the rules that can fire", ("model", "of"), sizes
        )
        accuracies = {key: model.accuracy for key, model in models if model.accuracy is not None}
        yield build_gauge(
            "stream_accuracy", "On the last examples, before learning", ("model",), accuracies
        )

    def _collect_lag_metrics(self) -> Iterator[Metric]:
        revisions = defaultdict[LabelTuple, float](float)
        seconds = defaultdict[LabelTuple, float](float)
        for worker in self._running_workers:
            for name, lag in worker.lags.items():
                revisions[(name,)] = max(revisions[(name,)], lag.revision_count)
                seconds[(name,)] = max(seconds[(name,)], lag.seconds)
        yield build_gauge("lag_revisions", "Commits that a worker lacks", ("model",), revisions)
        yield build_gauge("lag_seconds", "How long a worker has been behind", ("model",), seconds)

    def _collect_worker_metrics(self) -> Iterator[Metric]:
        workers = self._running_workers
        yield build_gauge("workers", "Workers that are running", (), {(): len(workers)})
        is_redis_up = all(worker.is_redis_reachable for worker in workers)
        yield build_gauge("redis_up", "Whether every worker reaches Redis", (), {(): is_redis_up})
        memory_bytes = sum(worker.memory_bytes for worker in workers)
        yield build_gauge("resident_memory_bytes", "Of all workers", (), {(): memory_bytes})
        cpu_seconds = sum(worker.cpu_seconds for worker in self._all_workers)
        yield build_counter("cpu_seconds", "Of all workers", (), {(): cpu_seconds})

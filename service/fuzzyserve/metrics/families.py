"""Builds Prometheus metric families from their values by label."""

from collections.abc import Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

type LabelTuple = tuple[str, ...]


def _build_metric(
    family: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    label_names: LabelTuple,
    values: Mapping[LabelTuple, float],
) -> Metric:
    metric = family(f"fuzzyserve_{name}", description, labels=label_names)
    for label_values, value in sorted(values.items()):
        metric.add_metric(label_values, value)
    return metric


def build_counter(
    name: str, description: str, label_names: LabelTuple, values: Mapping[LabelTuple, float]
) -> Metric:
    return _build_metric(CounterMetricFamily, name, description, label_names, values)


def build_gauge(
    name: str, description: str, label_names: LabelTuple, values: Mapping[LabelTuple, float]
) -> Metric:
    return _build_metric(GaugeMetricFamily, name, description, label_names, values)

"""The drift metrics of each model's active version. Every replica reports the same values."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.registry import Collector

from fuzzyserve.metrics.families import LabelTuple, build_gauge
from ruleengine.drift.comparison import DriftComparison

MAX_NAMED_FEATURES = 20

_MAX_LABEL_LENGTH = 100
_MODEL_GAUGES = {
    "drift_window_rows": "The rows in the drift window",
    "drift_detected": "Whether a feature or the predictions have drifted",
    "drifted_features": "The features that have drifted",
    "prediction_drift_score": "The population stability index of the predicted classes",
}
_FEATURE_GAUGES = {
    "feature_drifted": "Whether the feature has drifted",
    "feature_drift_score": "The feature's population stability index",
    "feature_missing_ratio": "The fraction of the window in which the feature is missing",
    "feature_unseen_ratio": "The fraction with an unseen category or a number out of range",
}


class DriftCollector(Collector):
    """A window that is too small to score has no feature series, which could reveal a row."""

    def __init__(
        self, comparisons: Mapping[str, DriftComparison], include_feature_names: bool
    ) -> None:
        self._comparisons = comparisons
        self._include_feature_names = include_feature_names

    def collect(self) -> Iterator[Metric]:
        values = defaultdict[str, dict[LabelTuple, float]](dict)
        for name, comparison in self._comparisons.items():
            for key, value in _get_model_values(comparison).items():
                values[key][name,] = value
            if comparison.scores and self._include_feature_names:
                for label, column in _select_features(comparison).items():
                    feature_values = (
                        comparison.is_drifted[column],
                        comparison.scores.scores[column],
                        comparison.get_missing_fraction(comparison.current, column),
                        comparison.get_unseen_fraction(comparison.current, column),
                    )
                    for key, feature_value in zip(_FEATURE_GAUGES, feature_values, strict=True):
                        values[key][name, label] = float(feature_value or 0)
        for key, description in _MODEL_GAUGES.items():
            yield build_gauge(key, description, ("model",), values[key])
        for key, description in _FEATURE_GAUGES.items():
            yield build_gauge(key, description, ("model", "feature"), values[key])


def _get_model_values(comparison: DriftComparison) -> dict[str, float]:
    values: dict[str, float] = {
        "drift_window_rows": comparison.current.row_count,
        "drift_detected": bool(comparison.is_drifted.any()),
        "drifted_features": comparison.drifted_feature_count,
    }
    if comparison.scores:
        values["prediction_drift_score"] = comparison.scores.scores[-1]
    return values


def _select_features(comparison: DriftComparison) -> dict[str, int]:
    """Return columns by label. They are ranked by importance, as effects would churn the series."""
    columns: dict[str, int] = {}
    for column in comparison.rank_features(None)[:MAX_NAMED_FEATURES].tolist():
        columns.setdefault(comparison.manifest.feature_names[column][:_MAX_LABEL_LENGTH], column)
    return columns

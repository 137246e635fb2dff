"""A worker's prediction and request counters.

They are plain lists, as a metrics library's locks would slow down `/classify`.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np

from fuzzyserve.telemetry.drift import DriftCounters
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.utils.typing import AnyArray

COVERED_FLAG, NOVEL_FLAG, BY_SCAN_FLAG, IMPUTED_FLAG = 1, 2, 4, 8
FLAG_COMBINATION_COUNT = 16
MAX_NAMED_CLASSES = 100
MAX_NAMED_DECISIONS = 500  # pairs of a decision and a rule, over all of a model's policies

_MAX_CLASS_NAME_LENGTH = 100
_OTHER_CLASSES_NAME = "(other)"
_NO_CLASS_NAME = "(none)"

type FlagCounts = list[int]  # one for each combination of the four flags
type DecisionCount = list[int]  # one element, which its holders increment in place


class PredictionCounters:
    """Counts one model's predictions, across its versions.

    It needs no lock, as the GIL is not released within `counts[index] += count`.
    """

    def __init__(self, drift_window_rows: int = 0) -> None:
        """With `drift_window_rows` of 0, the values of features are not counted."""
        self.drift = DriftCounters(drift_window_rows)
        self._counts_by_class: dict[str, FlagCounts] = {}
        self._counts_by_decision: dict[tuple[str, str], DecisionCount] = {}

    def get_class_counters(self, classes: Sequence[Scalar]) -> list[FlagCounts]:
        """Return the counters by class index. The last is for NO_CLASS, which is -1."""
        names = (format_scalar(value)[:_MAX_CLASS_NAME_LENGTH] for value in classes)
        counters = [self._get_or_create_counts(self._resolve_class_name(name)) for name in names]
        return [*counters, self._get_or_create_counts(_NO_CLASS_NAME)]

    def _resolve_class_name(self, name: str) -> str:
        is_named = name in self._counts_by_class or len(self._counts_by_class) < MAX_NAMED_CLASSES
        return name if is_named else _OTHER_CLASSES_NAME

    def _get_or_create_counts(self, name: str) -> FlagCounts:
        return self._counts_by_class.setdefault(name, [0] * FLAG_COMBINATION_COUNT)

    def get_decision_counters(
        self, decisions: Sequence[tuple[Scalar | None, str]]
    ) -> list[DecisionCount]:
        """Return the counter of each (decision, rule name) pair."""
        counts = self._counts_by_decision
        counters = []
        for decision, rule_name in decisions:
            name = _NO_CLASS_NAME if decision is None else format_scalar(decision)
            key = name[:_MAX_CLASS_NAME_LENGTH], rule_name
            if key not in counts and len(counts) >= MAX_NAMED_DECISIONS:
                key = _OTHER_CLASSES_NAME, _OTHER_CLASSES_NAME
            counters.append(counts.setdefault(key, [0]))
        return counters

    def copy_decision_counts(self) -> list[tuple[str, str, int]]:
        """Return (decision, rule name, count) triples."""
        return [(*key, count) for key, (count,) in self._counts_by_decision.copy().items()]

    def copy_counts(self) -> dict[str, FlagCounts]:
        return {name: counts.copy() for name, counts in self._counts_by_class.copy().items()}


def count_predictions(
    counts_by_class: list[FlagCounts], predictions: AnyArray, valid_mask: AnyArray
) -> None:
    flags = (
        predictions[name].view(np.uint8) for name in ("covered", "novel", "by_scan", "imputed")
    )
    combinations = sum(
        map(np.multiply, flags, (COVERED_FLAG, NOVEL_FLAG, BY_SCAN_FLAG, IMPUTED_FLAG), strict=True)
    )
    totals = np.bincount(
        ((predictions["class_index"] + 1) * FLAG_COMBINATION_COUNT + combinations)[valid_mask]
    )
    indices = np.flatnonzero(totals)
    for index, count in zip(indices.tolist(), totals[indices].tolist(), strict=True):
        class_position, combination = divmod(index, FLAG_COMBINATION_COUNT)
        counts_by_class[class_position - 1][combination] += count


DURATION_BUCKET_BOUNDS = (
    1e-4,
    2.5e-4,
    5e-4,
    1e-3,
    2.5e-3,
    5e-3,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    1,
    5,
    30,
    300,
)

type RequestLabels = tuple[str, str, int]  # route, method and status


class DurationHistogram(msgspec.Struct, array_like=True):
    counts: list[int] = msgspec.field(
        default_factory=lambda: [0] * (len(DURATION_BUCKET_BOUNDS) + 1)
    )
    seconds: float = 0


class RequestMetrics:
    """Only the event loop records requests. Any thread may copy the histograms."""

    def __init__(self) -> None:
        self._histograms = defaultdict[RequestLabels, DurationHistogram](DurationHistogram)

    def record_request(self, labels: RequestLabels, seconds: float) -> None:
        histogram = self._histograms[labels]
        histogram.counts[bisect_left(DURATION_BUCKET_BOUNDS, seconds)] += 1
        histogram.seconds += seconds

    def copy_histograms(self) -> list[tuple[RequestLabels, DurationHistogram]]:
        return [
            (labels, DurationHistogram(histogram.counts.copy(), histogram.seconds))
            for labels, histogram in self._histograms.copy().items()
        ]

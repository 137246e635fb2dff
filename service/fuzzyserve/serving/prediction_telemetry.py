"""Counts and logs what one predictor answers."""

from typing import NamedTuple

import numpy as np

from fuzzyserve.serving.classified_rows import ClassifiedRows
from fuzzyserve.serving.response_codecs import CodecCache
from fuzzyserve.telemetry.counters import PredictionCounters, count_predictions
from fuzzyserve.telemetry.logging import DecisionLog, DecisionRecord
from ruleengine.core.model import Model
from ruleengine.drift.bins import RowBinner
from ruleengine.utils.typing import BoolArray

CONSOLE_ID = b'"console"'  # the console's examples are made up, so drift and rollouts ignore them


class PredictionTelemetry:
    """Call `bind_manifest` before use, and whenever the model's manifest has changed."""

    def __init__(
        self,
        model: Model,
        version: int,
        counters: PredictionCounters,
        decision_log: DecisionLog | None,
    ) -> None:
        self.decision_log = decision_log
        self._model = model
        self._counters = counters
        self.drift_counter = counters.drift.acquire_counter(version, model.manifest, self)
        self._binner: RowBinner | None = None

    def bind_manifest(self, codecs: CodecCache) -> None:
        manifest = self._model.manifest
        if drift_counter := self.drift_counter:
            self._binner = RowBinner(drift_counter.layout, manifest, self._binner)
            self.count_row_values = drift_counter.bind_buffers(
                self._binner, codecs.row_buffer, codecs.prediction_buffer
            )
        self.class_counters = self._counters.get_class_counters(manifest.classes)

    def count_rows(
        self,
        classified: ClassifiedRows,
        is_valid: BoolArray,
        start_time: float,
        later_row_count: int = 0,
    ) -> None:
        """The last two arguments are those of `DriftCounter.add_rows`."""
        rows, batch, policy, outcomes = classified
        count_predictions(self.class_counters, batch.predictions, is_valid)
        if policy:
            policy.count_outcomes(self._counters, outcomes[is_valid])
        if self.drift_counter and self._binner:
            indices = np.flatnonzero(is_valid)
            self.drift_counter.add_rows(
                self._binner, rows, batch, indices, start_time, later_row_count
            )

    def log_decisions(
        self,
        identifiers: dict[int, bytes],
        classified: ClassifiedRows,
        model_revision: NamedTuple,
    ) -> None:
        """Log the rows whose indices are the keys of `identifiers`. Needs a `decision_log`."""
        assert self.decision_log
        rows, batch, policy, outcomes = classified
        classes = (*self._model.manifest.classes, None)  # NO_CLASS is -1
        explanations = self._model.explain_rows(rows, batch, reason_count=0)
        class_indices = batch.predictions["class_index"].tolist()
        is_covered = batch.predictions["covered"].tolist()
        records = (
            DecisionRecord(
                identifier,
                classes[class_indices[row]],
                is_covered[row],
                explanations[row],
                policy.log_fields[outcomes[row]] if policy else {},
            )
            for row, identifier in identifiers.items()
        )
        self.decision_log.write_records(records, model_revision._asdict())

"""Formats predictions as the dictionaries that estimators' `explain` and the service return."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.core.predictions import NO_CLASS, ROW_ERROR_MESSAGES, PredictionBatch
from ruleengine.core.reasons import DEFAULT_REASON_COUNT
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.utils.errors import RowError
from ruleengine.utils.typing import BoolArray, Float64Array

type PredictionDict = dict[str, Any]


def raise_row_errors(batch: PredictionBatch) -> None:
    """Raise `RowError` for the first row that could not be classified."""
    class_indices = batch.predictions["class_index"]
    if class_indices.min(initial=0) < NO_CLASS:
        row_index = int((class_indices < NO_CLASS).argmax())
        raise RowError(row_index, ROW_ERROR_MESSAGES[class_indices[row_index]])


class PredictionFormatter:
    """Replaces the indices in predictions with the manifest's classes and feature names."""

    def __init__(self, manifest: Manifest) -> None:
        self._source_names = manifest.source_names
        self._has_imputation = np.array(
            [feature.impute is not None for feature in manifest.features]
        )
        self._classes: list[Scalar | None] = [*manifest.classes, None]  # NO_CLASS is -1
        self.class_keys = [format_scalar(value) for value in manifest.classes]
        if len(set(self.class_keys)) < len(self.class_keys):  # a collision, as of 1 and "1"
            self.class_keys = [
                f'"{value}"' if isinstance(value, str) else format_scalar(value)
                for value in manifest.classes
            ]

    def format_prediction(
        self, class_index: int, is_covered: bool, probabilities: Sequence[float]
    ) -> PredictionDict:
        return {
            "class": self._classes[class_index],
            "confidence": probabilities[class_index] if class_index >= 0 else 0.0,
            "covered": is_covered,
            "probabilities": dict(zip(self.class_keys, probabilities)),  # noqa: B905 (`strict` is slow)
        }

    def select_feature_names(self, feature_mask: Iterable[int]) -> list[str]:
        """Return the distinct inputs of the selected features."""
        return list(dict.fromkeys(compress(self._source_names, feature_mask)))

    def find_imputed(self, rows: Float64Array) -> BoolArray:
        """Return the mask of imputed values, for rows whose predictions have `imputed` set."""
        return np.asarray(np.isnan(rows) & self._has_imputation)

    def get_imputed_names(self, row: Float64Array) -> list[str]:
        return self.select_feature_names(self.find_imputed(row).tolist())

    def format_explanations(
        self,
        model: Model,
        rows: Float64Array,
        batch: PredictionBatch,
        redact: bool = False,
        reason_count: int = DEFAULT_REASON_COUNT,
    ) -> list[PredictionDict]:
        """Return each row's prediction and explanation, or its `error` if it is invalid.

        `batch` must have been computed with `probabilities` and `novel`.
        """
        records = batch.predictions
        class_indices = np.maximum(records["class_index"], NO_CLASS).tolist()
        probabilities = batch.probabilities.tolist()
        covered_flags = records["covered"].tolist()
        predictions = list(
            map(self.format_prediction, class_indices, covered_flags, probabilities, strict=True)
        )
        for row_index in records["novel"].nonzero()[0].tolist():
            novel_mask = batch.novel_mask[row_index].tolist()
            predictions[row_index]["novel"] = self.select_feature_names(novel_mask)
        for row_index in records["imputed"].nonzero()[0].tolist():
            predictions[row_index]["imputed"] = self.get_imputed_names(rows[row_index])
        explanations = model.explain_rows(rows, batch, redact, reason_count)
        for prediction, explanation in zip(predictions, explanations, strict=True):
            prediction |= explanation
        for row_index in (records["class_index"] < NO_CLASS).nonzero()[0].tolist():
            predictions[row_index] = {
                "error": ROW_ERROR_MESSAGES[records["class_index"][row_index]]
            }
        return predictions

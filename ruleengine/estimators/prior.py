"""Gives the class prior to rows whose features are all missing, which a model rejects.

scikit-learn's ensembles and inspection tools create such rows from valid ones.
"""

import numpy as np

from ruleengine.core.explanation import PredictionDict, PredictionFormatter
from ruleengine.core.model import Model
from ruleengine.core.predictions import ALL_MISSING, NO_CLASS, PredictionBatch
from ruleengine.core.registry import KINDS
from ruleengine.utils.typing import Float64Array, Int64Array


def predict_prior(model: Model) -> tuple[int, Float64Array]:
    """Return the most frequent class, unless the model has no fallback, and the class prior."""
    totals = model.compute_class_totals()
    if not totals.any():
        totals = np.ones(len(totals))
    has_fallback = model.manifest.settings.get("fallback", True) is not None
    return int(totals.argmax()) if has_fallback else NO_CLASS, totals / totals.sum()


def find_all_missing_rows(batch: PredictionBatch) -> Int64Array:
    return np.flatnonzero(batch.predictions["class_index"] == ALL_MISSING)


def fill_prior_predictions(model: Model, batch: PredictionBatch) -> None:
    """Replace each `ALL_MISSING` error in `batch` with the prior."""
    row_indices = find_all_missing_rows(batch)
    if len(row_indices):
        class_index, probabilities = predict_prior(model)
        batch.predictions["class_index"][row_indices] = class_index
        if len(batch.probabilities):
            batch.probabilities[row_indices] = probabilities


def format_prior_explanations(
    model: Model, formatter: PredictionFormatter, row_count: int, reason_count: int
) -> list[PredictionDict]:
    """Return `row_count` separate explanations of the prior, which has no rule and no reasons."""
    class_index, probabilities = predict_prior(model)
    return [
        formatter.format_prediction(class_index, False, probabilities.tolist())
        | {KINDS[model.manifest.kind].explanation_key: None}
        | ({"reasons": []} if reason_count else {})
        for _ in range(row_count)
    ]

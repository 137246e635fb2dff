"""A batch of rows with its predictions and decisions."""

from typing import NamedTuple

import numpy as np

from fuzzyserve.serving.policy import CompiledPolicy
from ruleengine.core.model import Model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.utils.typing import Float64Array, Int64Array


class ClassifiedRows(NamedTuple):
    rows: Float64Array
    batch: PredictionBatch
    policy: CompiledPolicy | None
    outcomes: Int64Array  # empty without `policy`


def classify_and_decide(
    model: Model, rows: Float64Array, field_values: Float64Array, policy: CompiledPolicy | None
) -> ClassifiedRows:
    batch = model.classify_rows(rows, probabilities=True, novel=True, use_threads=False)
    if policy is None:
        return ClassifiedRows(rows, batch, None, np.empty(0, np.int64))
    outcomes = policy.evaluator.evaluate_rows(rows, field_values, batch)
    return ClassifiedRows(rows, batch, policy, outcomes)

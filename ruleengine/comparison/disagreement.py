"""Counts the rows on which the models predict different classes."""

from dataclasses import dataclass

import numpy as np

from ruleengine.comparison.records import PairedRecords
from ruleengine.core.scalars import Scalar
from ruleengine.metrics.intervals import Interval, compute_wilson_interval
from ruleengine.utils.typing import Int64Array


@dataclass(frozen=True)
class Transition:
    a: Scalar | None  # the predicted class; `None` for no class
    b: Scalar | None
    rows: int
    a_correct: int
    b_correct: int


@dataclass(frozen=True)
class Disagreement:
    rows: int
    fraction: Interval
    a_correct: int  # of these rows
    b_correct: int
    transitions: list[Transition]  # the most frequent first


def count_disagreement(
    records: PairedRecords, row_indices: Int64Array, confidence: float
) -> Disagreement:
    indices = row_indices[records.a.y_pred[row_indices] != records.b.y_pred[row_indices]]
    y_true, a_pred, b_pred = (
        array[indices] for array in (records.y_true, records.a.y_pred, records.b.y_pred)
    )
    classes = [*records.classes, None]  # NO_CLASS is -1
    pairs, pair_indices, counts = np.unique(
        a_pred % len(classes) * len(classes) + b_pred % len(classes),
        return_inverse=True,
        return_counts=True,
    )
    a_correct, b_correct = (
        np.bincount(pair_indices[y_pred == y_true], minlength=len(pairs))
        for y_pred in (a_pred, b_pred)
    )
    transitions = [
        Transition(
            classes[pairs[index] // len(classes)],
            classes[pairs[index] % len(classes)],
            int(counts[index]),
            int(a_correct[index]),
            int(b_correct[index]),
        )
        for index in (-counts).argsort(kind="stable")
    ]
    fraction = compute_wilson_interval(
        len(indices) / len(row_indices), len(row_indices), confidence
    )
    return Disagreement(
        len(indices), fraction, int(a_correct.sum()), int(b_correct.sum()), transitions
    )

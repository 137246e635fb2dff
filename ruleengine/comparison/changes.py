"""Finds the features and the rules that changed most, by their effect on the sampled rows.

Parameters cannot be compared: two models rarely share their labels, and may differ in kind.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ruleengine.comparison.records import ModelRecords, PairedRecords, expand_probabilities
from ruleengine.core.predictions import NO_CLASS
from ruleengine.core.scalars import Scalar
from ruleengine.utils.typing import Float64Array

_MAX_SHUFFLED_INPUTS = 40  # of each model
_MAX_SHUFFLED_ROWS = 2000
_MAX_EXPLAINED_ROWS = 10_000
_MAX_RULES = 5  # of each model
_MIN_CHANGE = 1e-9  # of a probability; less is a rounding error


@dataclass(frozen=True)
class FeatureChange:
    """An effect is the mean probability that moves between classes when the input is shuffled."""

    name: str
    a_effect: float | None  # `None` if the model does not read the input
    b_effect: float | None
    change: float  # the mean size of the difference between the two models' moves


@dataclass(frozen=True)
class RuleChange:
    """A rule of one model, and how both models treat the rows that it explains."""

    model: Literal["a", "b"]
    text: str
    value: Scalar  # the class that the rule predicts
    rows: int
    disagreements: int
    a_probability: float  # the mean for that class
    b_probability: float


def find_feature_changes(records: PairedRecords) -> list[FeatureChange]:
    """Return a change for each of the models' most important inputs, the largest first."""
    models = (records.a, records.b)
    names = dict.fromkeys(name for model in models for name in _list_important_inputs(model))
    changes = []
    for name in names:
        a_moves, b_moves = (_shuffle_input(records, model, name) for model in models)
        a_effect, b_effect = (
            _measure_moves(moves) if name in model.model.manifest.required_names else None
            for model, moves in zip(models, (a_moves, b_moves), strict=True)
        )
        changes.append(FeatureChange(name, a_effect, b_effect, _measure_moves(b_moves - a_moves)))
    changes.sort(key=lambda item: -item.change)
    return [item for item in changes if item.change > _MIN_CHANGE]


def _list_important_inputs(records: ModelRecords) -> list[str]:
    order = (-records.model.compute_feature_importances()).argsort(kind="stable")
    names = dict.fromkeys(records.model.manifest.source_names[index] for index in order)
    return list(names)[:_MAX_SHUFFLED_INPUTS]


def _shuffle_input(records: PairedRecords, model: ModelRecords, name: str) -> Float64Array:
    """Return the change of the probabilities when each row takes its neighbor's value."""
    indices = records.sample_indices[:_MAX_SHUFFLED_ROWS]
    columns = np.flatnonzero([source == name for source in model.model.manifest.source_names])
    if not len(columns):
        return np.zeros((len(indices), len(records.classes)))
    rows = model.sample_rows[:_MAX_SHUFFLED_ROWS].copy()
    rows[:, columns] = np.roll(rows[:, columns], 1, axis=0)  # the sample is in random order
    batch = model.model.classify_rows(rows, probabilities=True)
    probabilities = expand_probabilities(batch.probabilities, model.class_map, len(records.classes))
    has_classes = (batch.predictions["class_index"] > NO_CLASS) & (model.y_pred[indices] > NO_CLASS)
    return np.where(has_classes[:, np.newaxis], probabilities - model.probabilities[indices], 0.0)


def _measure_moves(moves: Float64Array) -> float:
    """Return the mean total variation distance."""
    return float(abs(moves).sum(axis=1).mean() / 2)


def find_rule_changes(records: PairedRecords) -> list[RuleChange]:
    """Return each model's rules for whose class the total probability changed most."""
    return [*_rank_rules(records, "a", records.a), *_rank_rules(records, "b", records.b)]


def _rank_rules(
    records: PairedRecords, name: Literal["a", "b"], model: ModelRecords
) -> list[RuleChange]:
    rows = model.sample_rows[:_MAX_EXPLAINED_ROWS]
    batch = model.model.classify_rows(rows, probabilities=True)
    explanations = model.model.explain_rows(rows, batch, reason_count=0)
    indices_by_rule = defaultdict[tuple[str, int], list[int]](list)
    for row_index, explanation in zip(records.sample_indices.tolist(), explanations, strict=False):
        if (rule := explanation.get("rule")) and model.y_pred[row_index] != NO_CLASS:
            indices_by_rule[rule["text"], int(model.y_pred[row_index])].append(row_index)
    is_disagreement = records.is_disagreement

    def compute_probability(other: ModelRecords, class_index: int, indices: list[int]) -> float:
        has_class = other.y_pred[indices] != NO_CLASS
        return float(np.where(has_class, other.probabilities[indices, class_index], 0.0).mean())

    changes = (
        RuleChange(
            name,
            text,
            records.classes[class_index],
            len(indices),
            int(np.count_nonzero(is_disagreement[indices])),
            compute_probability(records.a, class_index, indices),
            compute_probability(records.b, class_index, indices),
        )
        for (text, class_index), indices in indices_by_rule.items()
    )
    return heapq.nlargest(
        _MAX_RULES,
        (item for item in changes if abs(item.b_probability - item.a_probability) > _MIN_CHANGE),
        key=lambda item: item.rows * abs(item.b_probability - item.a_probability),
    )

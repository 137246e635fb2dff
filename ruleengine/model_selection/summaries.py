"""Summarizes the predictions and decisions for one chunk or fold, overall and for each group."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ruleengine.core.model import Model
from ruleengine.core.predictions import NO_CLASS, PredictionBatch
from ruleengine.core.scalars import Scalar, make_scalar_key
from ruleengine.metrics.probabilities import ProbabilityHistogram
from ruleengine.metrics.scores import compute_log_losses
from ruleengine.model_selection.evaluation import (
    AggregatedPredictions,
    LabeledRows,
    aggregate_predictions,
    index_classes,
    merge_classes,
    select_labeled_rows,
)
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.schema import Policy
from ruleengine.preprocessing.columns import FactorizedColumn
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array, Int64Array

MAX_GROUPS = 1_000


class Breakdown(NamedTuple):
    """What an evaluation reports in addition to the overall scores."""

    policy: Policy | None = None
    group_column: str | None = None
    positive_class: str | None = None  # the class whose probability is ranked

    def list_columns(self) -> list[str]:
        """Return the names of the columns that this reads."""
        names = list(self.policy.conditions_by_field) if self.policy else []
        return names if self.group_column is None else [*names, self.group_column]


NO_BREAKDOWN = Breakdown()


class EvaluationChunk(NamedTuple):
    labeled_rows: LabeledRows
    field_values: Float64Array  # (row_count, field_count); for the policy's evaluator
    groups: FactorizedColumn | None


class DecisionKey(NamedTuple):
    """The true class is a `make_scalar_key`, as chunks index their classes differently."""

    decision: Scalar | None
    decided_by: str
    class_key: Hashable


class GroupSummary(NamedTuple):
    aggregate: AggregatedPredictions
    # The next two cover the rows that got a class.
    histograms: list[ProbabilityHistogram]  # for each of the scored classes
    log_loss_sum: float
    decision_counts: Counter[DecisionKey]


class ChunkSummary(NamedTuple):
    overall: GroupSummary
    groups: dict[Scalar | None, GroupSummary]  # `None` is the group of missing values


def check_group_count(group_count: int) -> None:
    if group_count > MAX_GROUPS:
        raise InputError(
            f"the column to group by has over {MAX_GROUPS:,} distinct values; group by a column "
            "of categories or ranges"
        )


def summarize_chunk(
    model: Model,
    chunk: EvaluationChunk,
    evaluator: PolicyEvaluator | None,
    scored_classes: Sequence[Scalar],
    is_binned: bool = False,
) -> ChunkSummary:
    """`scored_classes` must include the model's classes, and be the same for all chunks."""
    rows, (true_classes, class_indices), weights = chunk.labeled_rows

    def summarize_rows(selection: Int64Array | slice) -> GroupSummary:
        y_true = FactorizedColumn(true_classes, class_indices[selection])
        labeled_rows = rows[selection], y_true, weights[selection]
        classes = merge_classes(scored_classes, true_classes)
        aggregate = aggregate_predictions(model, labeled_rows, classes)
        selected_rows, (_, true_indices), _ = select_labeled_rows(labeled_rows)
        batch = model.classify_rows(selected_rows, probabilities=True)
        true_keys = list(map(make_scalar_key, true_classes))
        decision_counts = Counter[DecisionKey]()
        if evaluator:
            field_values = chunk.field_values[selection][y_true.indices >= 0]
            outcomes = evaluator.evaluate_rows(selected_rows, field_values, batch)
            is_valid = batch.predictions["class_index"] >= NO_CLASS
            pair_counts = np.bincount((outcomes * len(true_keys) + true_indices)[is_valid])
            for pair in np.flatnonzero(pair_counts).tolist():
                outcome, true_index = divmod(pair, len(true_keys))
                key = DecisionKey(*evaluator.decisions[outcome], true_keys[true_index])
                decision_counts[key] += int(pair_counts[pair])
        probability_summary = _summarize_probabilities(
            model, batch, FactorizedColumn(true_classes, true_indices), scored_classes, is_binned
        )
        return GroupSummary(aggregate, *probability_summary, decision_counts)

    groups: dict[Scalar | None, GroupSummary] = {}
    if chunk.groups:
        group_values, group_indices = chunk.groups
        check_group_count(len(group_values))
        for group_index in np.unique(group_indices[class_indices >= 0]).tolist():
            value = group_values[group_index] if group_index >= 0 else None
            groups[value] = summarize_rows(np.flatnonzero(group_indices == group_index))
    return ChunkSummary(summarize_rows(slice(None)), groups)


def _summarize_probabilities(
    model: Model,
    batch: PredictionBatch,
    y_true: FactorizedColumn,
    scored_classes: Sequence[Scalar],
    is_binned: bool,
) -> tuple[list[ProbabilityHistogram], float]:
    """A class that the model lacks has the probability 0."""
    has_class = batch.predictions["class_index"] > NO_CLASS
    true_indices = y_true.indices[has_class]
    true_index_by_key = index_classes(y_true.values)
    model_index_by_key = index_classes(model.manifest.classes)
    true_probabilities = np.zeros(len(true_indices))
    histograms = []
    for key in map(make_scalar_key, scored_classes):
        probabilities = np.zeros(len(true_indices))
        if key in model_index_by_key:
            probabilities = batch.probabilities[has_class, model_index_by_key[key]].clip(0, 1)
        is_positive = true_indices == true_index_by_key.get(key, NO_CLASS)
        true_probabilities[is_positive] = probabilities[is_positive]
        histograms.append(ProbabilityHistogram.from_rows(probabilities, is_positive, is_binned))
    return histograms, float(compute_log_losses(true_probabilities).sum())

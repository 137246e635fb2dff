"""Scores merged chunk summaries: probabilities, a policy's decisions, and each group of rows."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ruleengine.core.scalars import Scalar, get_json_type, make_scalar_key
from ruleengine.metrics.probabilities import THRESHOLDS, ProbabilityHistogram, ThresholdScores
from ruleengine.model_selection.evaluation import (
    Evaluation,
    PredictionRecords,
    merge_aggregates,
    merge_classes,
    score_records,
)
from ruleengine.model_selection.summaries import (
    Breakdown,
    ChunkSummary,
    DecisionKey,
    GroupSummary,
    check_group_count,
)
from ruleengine.policy.schema import DEFAULT_RULE_NAME, Policy
from ruleengine.preprocessing.dataset import resolve_class_index
from ruleengine.utils.typing import Float64Array


@dataclass(frozen=True)
class ClassShare:
    value: Scalar
    rows: int
    fraction: float  # of the decision's rows


@dataclass(frozen=True)
class DecisionScores:
    decision: Scalar | None
    rows: int
    fraction: float  # of all rows that got a decision
    classes: list[ClassShare]  # the true classes
    decided_by: dict[str, int]  # the row count of each rule


@dataclass(frozen=True, kw_only=True)
class DetailedEvaluation(Evaluation):
    """A score is `None` if the rows lack the classes that define it."""

    positive_class: Scalar | None  # `None` if the next two are means over the classes
    auc: float | None
    average_precision: float | None
    log_loss: float | None
    thresholds: list[ThresholdScores]
    decisions: list[DecisionScores] | None  # `None` without a policy
    groups: dict[Scalar | None, DetailedEvaluation] | None = None


def score_summaries(
    summaries: Sequence[ChunkSummary],
    breakdown: Breakdown,
    resolve_weights: Callable[[list[Scalar], PredictionRecords], Float64Array],
) -> DetailedEvaluation:
    """`resolve_weights` returns the weight of each class, given the classes and all records."""
    overall = [summary.overall for summary in summaries]
    aggregates = [summary.aggregate for summary in overall]
    classes = merge_classes(*(aggregate.classes for aggregate in aggregates))
    records = merge_aggregates(aggregates, classes)
    class_weights = resolve_weights(classes, records)
    scored_classes = classes[: len(overall[0].histograms)]
    positive_index = None
    if breakdown.positive_class is not None:
        positive_index = resolve_class_index(breakdown.positive_class, scored_classes, "positive")
    elif len(scored_classes) == 2:
        supports = np.bincount(records.y_true, records.row_counts, 2)
        positive_index = int(supports[1] <= supports[0])

    def score_group(chunks: Sequence[GroupSummary]) -> DetailedEvaluation:
        return _score_group(chunks, classes, class_weights, positive_index, breakdown.policy)

    evaluation = score_group(overall)
    if breakdown.group_column is None:
        return evaluation
    values = {value for summary in summaries for value in summary.groups}
    check_group_count(len(values - {None}))
    groups = {
        value: score_group([chunk.groups[value] for chunk in summaries if value in chunk.groups])
        for value in sorted(values, key=lambda item: (item is None, get_json_type(item), item))
    }
    return replace(evaluation, groups=groups)


def _score_group(
    chunks: Sequence[GroupSummary],
    classes: list[Scalar],
    class_weights: Float64Array,
    positive_index: int | None,
    policy: Policy | None,
) -> DetailedEvaluation:
    aggregates = [chunk.aggregate for chunk in chunks]
    records = merge_aggregates(aggregates, classes)
    evaluation = replace(
        score_records([records], classes, class_weights),
        unlabeled_rows=sum(aggregate.unlabeled_count for aggregate in aggregates),
    )
    class_indices = range(len(chunks[0].histograms)) if positive_index is None else [positive_index]
    histograms = {
        index: ProbabilityHistogram.merge_all([chunk.histograms[index] for chunk in chunks])
        for index in class_indices
    }
    ranking_scores = list(
        filter(None, (item.compute_ranking_scores() for item in histograms.values()))
    )
    auc, average_precision = np.mean(ranking_scores, 0).tolist() if ranking_scores else (None, None)
    classified_count = evaluation.rows - sum(scores.no_class for scores in evaluation.classes)
    log_loss_sum = sum(chunk.log_loss_sum for chunk in chunks)
    decision_counts = sum((chunk.decision_counts for chunk in chunks), Counter[DecisionKey]())
    return DetailedEvaluation(
        **vars(evaluation),
        positive_class=None if positive_index is None else classes[positive_index],
        auc=auc,
        average_precision=average_precision,
        log_loss=log_loss_sum / classified_count if classified_count else None,
        thresholds=[
            histogram.score_threshold(classes[index], threshold)
            for index, histogram in histograms.items()
            for threshold in THRESHOLDS
        ],
        decisions=_score_decisions(policy, decision_counts, classes) if policy else None,
    )


def _score_decisions(
    policy: Policy, counts: Counter[DecisionKey], classes: list[Scalar]
) -> list[DecisionScores]:
    """List the decisions in the policy's order, including those that no row got."""
    pairs: list[tuple[Scalar | None, str]] = [(rule.then, rule.name) for rule in policy.rules]
    defaults = classes if policy.default is None else [policy.default]
    pairs += [(value, DEFAULT_RULE_NAME) for value in defaults]
    rule_counts: dict[Scalar | None, dict[str, int]] = {}
    for decision, rule_name in pairs:
        rule_counts.setdefault(decision, {})[rule_name] = 0
    class_counts = Counter[tuple[object, object]]()
    for (decision, rule_name, class_key), count in counts.items():
        rule_counts.setdefault(decision, {rule_name: 0})[rule_name] += count
        class_counts[decision, class_key] += count
    decisions = []
    for decision, count_by_rule in rule_counts.items():
        row_count = sum(count_by_rule.values())
        shares = []
        for value in classes:
            count = class_counts[decision, make_scalar_key(value)]
            shares.append(ClassShare(value, count, count / max(row_count, 1)))
        fraction = row_count / max(counts.total(), 1)
        decisions.append(DecisionScores(decision, row_count, fraction, shares, count_by_rule))
    return decisions

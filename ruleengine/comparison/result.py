"""The result of a comparison, and the test of whether B is worse than A."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ruleengine.comparison.changes import (
    FeatureChange,
    RuleChange,
    find_feature_changes,
    find_rule_changes,
)
from ruleengine.comparison.disagreement import Disagreement, count_disagreement
from ruleengine.comparison.records import (
    ModelRecords,
    PairedChunk,
    PairedRecords,
    collect_records,
)
from ruleengine.comparison.scores import METRICS, ScoreComparison, compare_scores, get_loss_range
from ruleengine.comparison.segments import Segment, find_segments
from ruleengine.core.model import Model
from ruleengine.core.registry import find_method_name
from ruleengine.core.scalars import Scalar, get_json_type
from ruleengine.utils.errors import InputError, format_value

DEFAULT_CONFIDENCE = 0.95
DEFAULT_METRICS = ("accuracy", "log_loss")


@dataclass(frozen=True)
class ModelSummary:
    method: str
    extra_inputs: list[str]  # that the other model does not read
    extra_classes: list[Scalar]  # that the other model lacks
    no_class: int  # rows without a prediction
    not_in_model: int  # rows of a class that the model lacks


@dataclass(frozen=True)
class GroupComparison:
    group: Scalar | None  # `None` is the group of missing values
    rows: int
    scores: dict[str, ScoreComparison]
    disagreement: Disagreement


@dataclass(frozen=True)
class Comparison:
    """Two models, A and B, on the same rows. docs/comparing.md describes the fields."""

    rows: int
    unlabeled_rows: int
    confidence: float
    a: ModelSummary
    b: ModelSummary
    scores: dict[str, ScoreComparison]
    disagreement: Disagreement
    sample_rows: int  # from which the next three are computed
    segments: list[Segment]
    features: list[FeatureChange]
    rules: list[RuleChange]
    groups: list[GroupComparison] | None

    def find_regressions(
        self, metrics: Sequence[str] | None = None, tolerance: float = 0.0, strict: bool = False
    ) -> list[str]:
        """Return the `metrics` in which B is worse than A by more than `tolerance`, beyond noise.

        With `strict`, also return those in which the rows cannot rule that out. The default
        `metrics` are accuracy and log loss.
        """
        if not 0 <= tolerance < math.inf:
            raise InputError(f"tolerance must be finite and at least 0, not {tolerance}")
        if metrics is None:
            metrics = [metric for metric in DEFAULT_METRICS if metric in self.scores]
        regressions = []
        for metric in dict.fromkeys([metrics] if isinstance(metrics, str) else metrics):
            if metric not in METRICS:
                names = ", ".join(METRICS)
                raise InputError(f"a metric is one of {names}, not {format_value(metric)}")
            if metric not in self.scores:
                raise InputError(
                    f"{metric} is undefined, because too few rows or classes have a prediction "
                    "from both models, or because all weights are 0"
                )
            min_loss, max_loss = get_loss_range(metric, self.scores[metric].difference)
            if (max_loss if strict else min_loss) > tolerance:
                regressions.append(metric)
        return regressions


def compare_chunks(
    models: Sequence[Model], chunks: Iterable[PairedChunk], confidence: float
) -> Comparison:
    if not 0.5 <= confidence < 1:
        raise InputError(f"confidence must be at least 0.5 and below 1, not {confidence}")
    records = collect_records(models, chunks)
    all_rows = np.arange(len(records.y_true))
    a, b = (
        _summarize_model(records, records.a, records.b),
        _summarize_model(records, records.b, records.a),
    )
    if a.not_in_model == b.not_in_model == len(all_rows):
        example = format_value(records.classes[records.y_true[0]])
        raise InputError(
            f"neither model has any of the target's values, such as {example}, as a class"
        )
    return Comparison(
        rows=len(all_rows),
        unlabeled_rows=records.unlabeled_count,
        confidence=confidence,
        a=a,
        b=b,
        scores=compare_scores(records, all_rows, confidence),
        disagreement=count_disagreement(records, all_rows, confidence),
        sample_rows=len(records.sample_indices),
        segments=find_segments(records, confidence),
        features=find_feature_changes(records),
        rules=find_rule_changes(records),
        groups=_compare_groups(records, confidence),
    )


def _summarize_model(
    records: PairedRecords, model: ModelRecords, other: ModelRecords
) -> ModelSummary:
    manifest = model.model.manifest
    other_inputs = set(other.model.manifest.required_names)
    return ModelSummary(
        method=find_method_name(manifest.kind, manifest.training_info.get("weights")),
        extra_inputs=[name for name in manifest.required_names if name not in other_inputs],
        extra_classes=[
            records.classes[index] for index in np.setdiff1d(model.class_map, other.class_map)
        ],
        no_class=int(np.count_nonzero(model.y_pred < 0)),
        not_in_model=int(np.count_nonzero(~np.isin(records.y_true, model.class_map))),
    )


def _compare_groups(records: PairedRecords, confidence: float) -> list[GroupComparison] | None:
    if records.groups is None:
        return None
    values, group_indices = records.groups
    order = group_indices.argsort(kind="stable")
    present_indices, starts = np.unique(group_indices[order], return_index=True)
    groups = [
        GroupComparison(
            values[index] if index >= 0 else None,
            len(row_indices),
            compare_scores(records, row_indices, confidence),
            count_disagreement(records, row_indices, confidence),
        )
        for index, row_indices in zip(present_indices, np.split(order, starts[1:]), strict=True)
    ]
    return sorted(
        groups, key=lambda item: (item.group is None, get_json_type(item.group), item.group)
    )

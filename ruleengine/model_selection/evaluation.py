"""Evaluates a model's predictions on labeled rows."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
lazy from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import Model
from ruleengine.core.predictions import NO_CLASS
from ruleengine.core.registry import KINDS
from ruleengine.core.scalars import Scalar, make_scalar_key
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.metrics.scores import (
    CALIBRATION_BIN_COUNT,
    compute_calibration_error,
    compute_confidence_bins,
    compute_geometric_mean,
)
from ruleengine.preprocessing.columns import FactorizedColumn
from ruleengine.preprocessing.dataset import ClassWeights, compute_class_weights
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

# Rows, classes and weights. A row without a class has the class index -1.
type LabeledRows = tuple[Float64Array, FactorizedColumn, Float64Array]


class PredictionRecords(NamedTuple):
    """True and predicted classes, as indices into one class list. Arrays are (record_count,)."""

    y_true: Int64Array
    y_pred: Int64Array  # NO_CLASS for a row without a prediction
    is_class_known: BoolArray  # whether the true class is one of the model's
    confidence: Float64Array
    is_covered: BoolArray
    weights: Float64Array
    # The next two are empty unless the model's probabilities are vote fractions.
    voted_class_counts: Int64Array = np.zeros(0, np.int64)  # classes with at least one vote
    is_true_class_voted: BoolArray = np.zeros(0, np.bool_)
    row_counts: Int64Array = np.zeros(0, np.int64)  # rows per record; empty if always 1


class AggregatedPredictions(NamedTuple):
    """The predictions for one chunk, in a size that is independent of its row count."""

    classes: list[Scalar]  # the model's classes, followed by the chunk's other classes
    records: PredictionRecords  # one record per group of rows that no metric distinguishes
    unlabeled_count: int


@dataclass(frozen=True)
class ClassScores:
    value: Scalar
    precision: float
    recall: float
    f1: float
    support: int
    no_class: int  # rows of this class without a prediction
    not_in_model: int  # rows of this class that were classified by a model that lacks it


@dataclass(frozen=True)
class Fuzziness:
    """The measures of FSL-BM, as fractions of all rows."""

    fuzziness: float  # more than one class has votes
    fuzzy_accuracy: float  # the true class has votes
    uncovered: float


@dataclass(frozen=True)
class Evaluation:
    rows: int
    accuracy: float
    balanced_accuracy: float
    geometric_mean: float
    coverage: float | None
    calibration_error: float | None
    cost: float  # the total weight of the rows with an incorrect prediction or none
    relative_cost: float  # `cost` divided by the total weight
    classes: list[ClassScores]
    confusion: list[list[int]]  # indexed by [true class][predicted class]
    fuzziness: Fuzziness | None  # only for voting models
    last_class_accuracy: float | None = None  # in a stream, of predicting the previous row's class
    unlabeled_rows: int = 0  # skipped because they have no class


def select_labeled_rows(chunk: LabeledRows) -> LabeledRows:
    rows, (classes, class_indices), weights = chunk
    is_labeled = class_indices >= 0
    if is_labeled.all():
        return chunk
    return (
        rows[is_labeled],
        FactorizedColumn(classes, class_indices[is_labeled]),
        weights[is_labeled],
    )


def _count_unlabeled_rows(chunk: LabeledRows) -> int:
    return int(np.count_nonzero(chunk[1].indices < 0))


def evaluate_model(
    model: Model, chunks: Sequence[LabeledRows], class_weight: ClassWeights = None
) -> Evaluation:
    """Score `model` on the rows of all `chunks`."""
    classes = merge_classes(model.manifest.classes, *(y_true.values for _, y_true, _ in chunks))
    record_batches = [collect_predictions(model, chunk, classes) for chunk in chunks]
    evaluation = _score_model_records(model.manifest, record_batches, classes, class_weight)
    return replace(evaluation, unlabeled_rows=sum(map(_count_unlabeled_rows, chunks)))


def aggregate_predictions(
    model: Model, chunk: LabeledRows, classes: list[Scalar] | None = None
) -> AggregatedPredictions:
    """Classify `chunk`, and merge equivalent records. `classes` is as in `collect_predictions`."""
    _, y_true, _ = chunk
    classes = classes or merge_classes(model.manifest.classes, y_true.values)
    records = collect_predictions(model, chunk, classes)
    confidence_bins = compute_confidence_bins(records.confidence)
    keys = (
        records.y_true,
        records.y_pred,
        records.is_covered,
        confidence_bins,
        records.voted_class_counts,
        records.is_true_class_voted,
    )
    is_first, group_indices = group_equal_rows(np.column_stack([key for key in keys if len(key)]))
    row_counts = np.bincount(group_indices)
    mean_confidences = np.bincount(group_indices, records.confidence) / row_counts
    first_records = PredictionRecords._make(
        array[is_first] if len(array) else array for array in records
    )
    merged_records = first_records._replace(
        # Rounding could otherwise move a mean into the next lower bin.
        confidence=mean_confidences.clip(confidence_bins[is_first] / CALIBRATION_BIN_COUNT),
        weights=np.bincount(group_indices, records.weights).astype(np.float64),
        row_counts=row_counts,
    )
    return AggregatedPredictions(classes, merged_records, _count_unlabeled_rows(chunk))


def evaluate_aggregates(
    manifest: Manifest,
    aggregates: Sequence[AggregatedPredictions],
    class_weight: ClassWeights = None,
) -> Evaluation:
    classes = merge_classes(manifest.classes, *(aggregate.classes for aggregate in aggregates))
    records = merge_aggregates(aggregates, classes)
    evaluation = _score_model_records(manifest, [records], classes, class_weight)
    return replace(evaluation, unlabeled_rows=sum(item.unlabeled_count for item in aggregates))


def merge_aggregates(
    aggregates: Sequence[AggregatedPredictions], classes: list[Scalar]
) -> PredictionRecords:
    """Concatenate the records, with indices into `classes`."""
    index_by_key = index_classes(classes)
    record_batches = []
    for chunk_classes, records, _ in aggregates:
        # `y_pred` needs no remapping, because every class list starts with the model's classes.
        class_map = np.array([index_by_key[make_scalar_key(value)] for value in chunk_classes])
        record_batches.append(records._replace(y_true=class_map[records.y_true]))
    return _concatenate_records(record_batches)


def collect_predictions(
    model: Model, chunk: LabeledRows, classes: list[Scalar]
) -> PredictionRecords:
    """Classify the labeled rows. `classes` must include the model's classes and the chunk's."""
    rows, true_classes, weights = select_labeled_rows(chunk)
    index_by_key = index_classes(classes)

    def build_class_map(values: Sequence[Scalar]) -> Int64Array:
        """Return the index in `classes` of each value. The last element maps NO_CLASS to itself."""
        return np.array([*(index_by_key[make_scalar_key(value)] for value in values), NO_CLASS])

    batch = model.classify_rows(rows, probabilities=True)
    model_class_map = build_class_map(model.manifest.classes)
    y_true = build_class_map(true_classes.values)[true_classes.indices]
    y_pred = model_class_map[np.maximum(batch.predictions["class_index"], NO_CLASS)]
    has_prediction = y_pred != NO_CLASS
    records = PredictionRecords(
        y_true,
        y_pred,
        is_class_known=np.isin(y_true, model_class_map),
        confidence=batch.get_confidences(),
        is_covered=batch.predictions["covered"] & has_prediction,
        weights=weights,
    )
    if not KINDS[model.manifest.kind].uses_voting:
        return records
    has_votes = (batch.probabilities > 0) & has_prediction[:, np.newaxis]
    is_true_class = y_true[:, np.newaxis] == model_class_map[:-1]
    return records._replace(
        voted_class_counts=has_votes.sum(axis=1),
        is_true_class_voted=(has_votes & is_true_class).any(axis=1),
    )


def resolve_class_weights(
    manifest: Manifest,
    class_weight: ClassWeights,
    classes: list[Scalar],
    records: PredictionRecords,
) -> Float64Array:
    """Return the weight of each of `classes`, from training if `class_weight` is None."""
    if class_weight is not None:
        true_classes = FactorizedColumn(classes, records.y_true)
        return compute_class_weights(class_weight, true_classes, records.weights)
    training_weights = dict(
        zip(map(make_scalar_key, manifest.classes), manifest.get_class_weights(), strict=True)
    )
    return np.array([training_weights.get(make_scalar_key(value), 1.0) for value in classes])


def score_records(
    record_batches: Sequence[PredictionRecords],
    classes: Sequence[Scalar],
    class_weights: Float64Array,
) -> Evaluation:
    """Score the pooled `record_batches`.

    A row without a prediction counts as an error. Row and class weights affect only the cost.
    """
    records = _concatenate_records(record_batches)
    y_true, y_pred = records.y_true, records.y_pred
    if not len(y_true):
        raise InputError("no row has a class")
    class_indices = np.arange(len(classes))
    is_correct = y_true == y_pred
    row_counts = records.row_counts if len(records.row_counts) else np.ones(len(y_true), np.int64)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A single label was found|The number of unique classes")
        confusion = confusion_matrix(
            y_true, y_pred, labels=[*class_indices, NO_CLASS], sample_weight=row_counts
        )[:-1]
        precision, recall, f1, support = precision_recall_fscore_support(
            y_true,
            y_pred,
            labels=class_indices,
            average=None,
            sample_weight=row_counts,
            zero_division=0,
        )
    unknown_counts = np.bincount(y_true, row_counts * ~records.is_class_known, len(classes))
    class_scores = [
        ClassScores(
            value,
            precision=float(precision[index]),
            recall=float(recall[index]),
            f1=float(f1[index]),
            support=int(support[index]),
            no_class=confusion[index, -1].item(),
            not_in_model=int(unknown_counts[index]),
        )
        for index, value in enumerate(classes)
    ]
    present_recalls = recall[support > 0]
    has_prediction = y_pred != NO_CLASS
    has_votes = len(records.voted_class_counts) > 0
    row_costs = records.weights * class_weights[y_true]
    cost = float(row_costs[~is_correct].sum())
    return Evaluation(
        rows=int(row_counts.sum()),
        accuracy=float(np.average(is_correct, weights=row_counts)),
        balanced_accuracy=float(present_recalls.mean()),
        geometric_mean=compute_geometric_mean(present_recalls),
        coverage=float(np.average(records.is_covered, weights=row_counts)),
        calibration_error=compute_calibration_error(
            records.confidence[has_prediction],
            is_correct[has_prediction],
            row_counts[has_prediction],
        ),
        cost=cost,
        relative_cost=cost / float(row_costs.sum()) if cost else 0.0,
        classes=class_scores,
        confusion=confusion[:, :-1].tolist(),
        fuzziness=_compute_fuzziness(records, row_counts) if has_votes else None,
    )


def _score_model_records(
    manifest: Manifest,
    record_batches: Sequence[PredictionRecords],
    classes: list[Scalar],
    class_weight: ClassWeights,
) -> Evaluation:
    records = _concatenate_records(record_batches)
    class_weights = resolve_class_weights(manifest, class_weight, classes, records)
    return score_records([records], classes, class_weights)


def _compute_fuzziness(records: PredictionRecords, row_counts: Int64Array) -> Fuzziness:
    return Fuzziness(
        fuzziness=float(np.average(records.voted_class_counts > 1, weights=row_counts)),
        fuzzy_accuracy=float(np.average(records.is_true_class_voted, weights=row_counts)),
        uncovered=float(np.average(~records.is_covered, weights=row_counts)),
    )


def _concatenate_records(record_batches: Sequence[PredictionRecords]) -> PredictionRecords:
    return PredictionRecords._make(map(np.concatenate, zip(*record_batches, strict=True)))


def merge_classes(*class_lists: Iterable[Scalar]) -> list[Scalar]:
    """Return the distinct values of `class_lists`, in the order of their first occurrence."""
    values = chain(*class_lists)
    return list({make_scalar_key(value): value for value in values}.values())


def index_classes(classes: Sequence[Scalar]) -> dict[Hashable, int]:
    return {make_scalar_key(value): index for index, value in enumerate(classes)}

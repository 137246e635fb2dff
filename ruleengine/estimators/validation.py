"""Evaluates an estimator by cross-validation, or prequentially on a stream."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any, Literal

import numpy as np
import polars as pl
from sklearn.base import clone
from sklearn.model_selection import KFold, StratifiedKFold, TimeSeriesSplit

from ruleengine.estimators.base import BaseClassifier
from ruleengine.estimators.online import OnlineClassifier
from ruleengine.io.group_column import factorize_groups
from ruleengine.io.row_encoding import encode_table_columns, resolve_field_day_order
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.model_selection.breakdown import DetailedEvaluation, score_summaries
from ruleengine.model_selection.evaluation import (
    Evaluation,
    PredictionRecords,
    resolve_class_weights,
    score_records,
)
from ruleengine.model_selection.split import has_natural_duplicates
from ruleengine.model_selection.summaries import (
    NO_BREAKDOWN,
    Breakdown,
    EvaluationChunk,
    summarize_chunk,
)
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.fields import PolicyField
from ruleengine.policy.spec import check_policy
from ruleengine.preprocessing.columns import (
    FactorizedColumn,
    as_column,
    concatenate_columns,
    factorize_column,
)
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.dataset import (
    ClassWeights,
    compute_class_weights,
    validate_sample_weight,
)
from ruleengine.preprocessing.frames import encode_frame
from ruleengine.utils.errors import InputError, RowError
from ruleengine.utils.typing import Float64Array, Int64Array

type ValidationStrategy = Literal["random", "time"]

_SEED = 0
_MIN_GROUPED_ROWS = 100  # in fewer, artificial copies cannot be told from natural ones


def cross_validate(
    estimator: BaseClassifier,
    features: pl.DataFrame,
    target: pl.Series,
    fold_count: int,
    validation: ValidationStrategy = "random",
    sample_weight: Any = None,
    breakdown: Breakdown = NO_BREAKDOWN,
    raw_columns: Mapping[str, pl.Series] | None = None,
    decimal_separator: str | None = None,
) -> DetailedEvaluation:
    """Score the pooled out-of-fold predictions of clones of `estimator`.

    `raw_columns` has the columns that `breakdown` reads, as a file with `decimal_separator` does.
    """
    raw_columns = raw_columns or {}
    group_column = breakdown.group_column
    row_groups = None if group_column is None else factorize_groups(raw_columns[group_column])
    y_true = factorize_column(target, target.name)
    weights = validate_sample_weight(sample_weight, len(target))
    class_weights = compute_class_weights(
        estimator.get_params().get("class_weight"), y_true, weights
    )
    groups = _group_duplicates(features, y_true.indices, fold_count, validation)
    first_rows = np.unique(groups, return_index=True)[1]
    summaries = []
    for split_groups in _make_splits(y_true.indices[first_rows], fold_count, validation):
        train_indices, test_indices = (
            np.flatnonzero(np.isin(groups, subset)) for subset in split_groups
        )
        with _restore_row_index(train_indices):
            model = (
                clone(estimator)
                .fit(features[train_indices], target.gather(train_indices), weights[train_indices])
                .model_
            )
        with _restore_row_index(test_indices):
            rows = encode_frame(as_frame(features[test_indices]), model.manifest)
        test_classes = FactorizedColumn(y_true.values, y_true.indices[test_indices])
        evaluator = None
        if breakdown.policy:
            # A fold may lack a rare class.
            check_policy(breakdown.policy, model.manifest.copy_with(classes=tuple(y_true.values)))
            evaluator = PolicyEvaluator(breakdown.policy, model.manifest)
        field_values = np.empty((len(target), 0))
        if evaluator and evaluator.fields:
            field_values = _encode_fields(evaluator.fields, raw_columns, decimal_separator)
        chunk = EvaluationChunk(
            (rows, test_classes, weights[test_indices]),
            field_values[test_indices],
            row_groups and row_groups._replace(indices=row_groups.indices[test_indices]),
        )
        summaries.append(summarize_chunk(model, chunk, evaluator, y_true.values))
    return score_summaries(summaries, breakdown, lambda *_: class_weights)


def _encode_fields(
    fields: Sequence[PolicyField],
    raw_columns: Mapping[str, pl.Series],
    decimal_separator: str | None,
) -> Float64Array:
    columns = [raw_columns[field.name] for field in fields]
    fields = list(map(resolve_field_day_order, fields, columns, strict=True))
    _, errors, field_values = encode_table_columns((), columns, decimal_separator, fields=fields)
    if error := next(errors, None):
        raise error
    return field_values


@contextmanager
def _restore_row_index(row_indices: Int64Array) -> Iterator[None]:
    """Make an error about a row of a fold name that row's index in all of the data."""
    try:
        yield
    except RowError as error:
        raise type(error)(int(row_indices[error.row_index]), error.reason, error.field) from None


def evaluate_stream(
    estimator: OnlineClassifier,
    chunks: Sequence[tuple[Any, Any, Float64Array]],
    class_weight: ClassWeights = None,
) -> Evaluation:
    """Score each row's prediction before `estimator` learns it. A chunk is (X, y, weights)."""
    predictions = [estimator.predict_then_learn(*chunk) for chunk in chunks]
    _, targets, weights = zip(*chunks, strict=True)
    # One factorization gives the true and the predicted classes the same indices.
    all_values = reduce(concatenate_columns, [*map(as_column, targets), *predictions])
    classes, class_indices = factorize_column(all_values, "y")
    y_true, y_pred = np.split(class_indices, 2)
    all_true = np.ones(len(y_true), np.bool_)
    records = PredictionRecords(
        y_true, y_pred, all_true, np.ones(len(y_true)), all_true, np.concatenate(weights)
    )
    class_weights = resolve_class_weights(estimator.model_.manifest, class_weight, classes, records)
    return replace(
        score_records([records], classes, class_weights),
        coverage=None,
        calibration_error=None,
        last_class_accuracy=float((y_true[1:] == y_true[:-1]).sum() / len(y_true)),
    )


def _group_duplicates(
    features: pl.DataFrame,
    class_indices: Int64Array,
    fold_count: int,
    validation: ValidationStrategy,
) -> Int64Array:
    """Return each row's group index. Artificial duplicates share a group, and thus a fold."""
    columns = [factorize_column(column, column.name).indices for column in features.get_columns()]
    is_first, groups = group_equal_rows(np.column_stack([*columns, class_indices]))
    should_skip = (
        validation == "time"
        or len(class_indices) < _MIN_GROUPED_ROWS
        or is_first.sum() < fold_count
    )
    if should_skip or has_natural_duplicates(np.bincount(groups), class_indices[is_first]):
        return np.arange(len(class_indices))
    return groups


def _make_splits(
    class_indices: Int64Array, fold_count: int, validation: ValidationStrategy
) -> list[tuple[Int64Array, Int64Array]]:
    required_row_count = fold_count + (validation == "time")
    if len(class_indices) < required_row_count:
        raise InputError(
            f"{fold_count} folds need {required_row_count} rows, "
            f"but the data has {len(class_indices)}"
        )
    if validation == "time":
        return list(TimeSeriesSplit(fold_count).split(class_indices))
    splitter_class = StratifiedKFold if np.bincount(class_indices).max() >= fold_count else KFold
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        return list(
            splitter_class(fold_count, shuffle=True, random_state=_SEED).split(
                class_indices, class_indices
            )
        )

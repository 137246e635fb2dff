"""Infers the features and classes of a manifest from training data."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
lazy from sklearn.utils.validation import column_or_1d

from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.manifest import MAX_CLASSES
from ruleengine.core.spelling import find_null_like_texts
from ruleengine.preprocessing.column_inference import ColumnInference, UnusedColumnError, ValueRange
from ruleengine.preprocessing.columns import (
    Column,
    FactorizedColumn,
    as_column,
    factorize_column,
    merge_spellings,
)
from ruleengine.preprocessing.containers import InputFrame, make_default_names
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import Float64Array, Int64Array

EXCLUDED_REASON = "excluded"

# Missing becomes a separate term if it occurs in this many rows, or in this fraction of all rows.
_MIN_MISSING_ROWS, _MIN_MISSING_FRACTION = 100, 0.05
_MIN_CONSTANT_ROWS = 30

type DropPolicy = Literal["nothing", "identifiers", "identifiers_and_constants"]


class NoFeatureError(InputError):
    """Every column that training may use has only missing values."""


class ColumnOptions(NamedTuple):
    """The estimators' parameters that name columns, by name or by position."""

    categorical: Sequence[str | int] | None = None
    exclude: Sequence[str | int] | None = None
    ranges: Sequence[ValueRange | None] | Mapping[str | int, ValueRange] | None = None


class InferredSchema(NamedTuple):
    input_names: list[str]  # the names of all columns
    features: list[Feature]  # continuous ones have only a placeholder label
    columns: list[Float64Array]  # the encoded column of each feature
    unused_reasons: dict[str, str]  # for each column that is not a feature, the reason


def validate_target(target: Any, row_count: int) -> Column:
    """Return `target` as a column of `row_count` values."""
    if target is None:
        raise InputError("training requires y to be passed, but the target y is None")
    column = as_column(target)
    if column.shape[1:] == (1,):
        column = column_or_1d(column, warn=True)
    if column.shape != (row_count,):
        raise InputError(
            f"y must hold one class for each of the {row_count} rows, not {column.shape}"
        )
    return column


def infer_classes(target: Any, row_count: int) -> FactorizedColumn:
    """Return the distinct classes in `target` and the class index of each row."""
    classes = merge_spellings(factorize_column(validate_target(target, row_count), "y"))
    if (classes.indices < 0).any():
        raise InputError(f"the class of row {classes.indices.argmin()} is missing")
    for value in classes.values:
        if isinstance(value, float) and not value.is_integer():
            raise InputError(
                f"the target is continuous (it has {value}). If these are classes, "
                "pass them as text"
            )
    if len(classes.values) > MAX_CLASSES:
        raise InputError(
            f"the target has {len(classes.values):,} different values; the limit is "
            f"{MAX_CLASSES:,} classes"
        )
    return classes


def infer_features(
    frame: InputFrame,
    options: ColumnOptions,
    *,
    drop_policy: DropPolicy,
    row_counts: Float64Array | None = None,
    keep_missing: bool = False,
) -> InferredSchema:
    """Infer the features of each column of `frame`, and encode the column.

    The columns that `drop_policy` names are dropped, unless no feature would remain. `row_counts`
    has the number of examples that each row represents; `None` means 1. With `keep_missing`, a
    single missing value makes missing a term of its feature.
    """
    names = frame.names or make_default_names(len(frame.columns))
    categorical_indices = _resolve_indices(options.categorical, names, "categorical")
    categorical_indices.update(frame.categorical_indices)
    excluded_indices = _resolve_indices(options.exclude, names, "exclude")
    range_by_index = _resolve_ranges(options.ranges, names)
    example_count = frame.row_count if row_counts is None else row_counts.sum()
    may_drop_constants = (
        drop_policy == "identifiers_and_constants" and frame.row_count >= _MIN_CONSTANT_ROWS
    )

    features: list[Feature] = []
    columns: list[Float64Array] = []
    unused_reasons: dict[str, str] = {}
    for column_index, (name, column) in enumerate(zip(names, frame.columns, strict=True)):
        if column_index in excluded_indices:
            unused_reasons[name] = EXCLUDED_REASON
            continue
        value_range = range_by_index.get(column_index)
        inference = ColumnInference(
            name,
            column_index in categorical_indices,
            value_range,
            drops_identifier=drop_policy != "nothing" and not value_range,
            drops_constant=may_drop_constants and not value_range,
            example_count=example_count,
        )
        try:
            for feature, encoded in inference.infer_features(column):
                features.append(add_column_statistics(feature, encoded, row_counts, keep_missing))
                columns.append(encoded)
        except UnusedColumnError as reason:
            unused_reasons[name] = str(reason)
    if not features and drop_policy != "nothing":
        return infer_features(
            frame, options, drop_policy="nothing", row_counts=row_counts, keep_missing=keep_missing
        )
    if len(excluded_indices) == len(names):
        raise InputError("exclude lists every column", "exclude")
    if not features:
        raise NoFeatureError("the data has no feature with any value")
    return InferredSchema(names, features, columns, unused_reasons)


def add_column_statistics(
    feature: Feature, column: Float64Array, row_counts: Float64Array | None, keep_missing: bool
) -> Feature:
    """Return `feature` with `impute` and `rare_counts` set from its encoded `column`.

    `row_counts` and `keep_missing` are as in `infer_features`.
    """
    values = column
    weights = row_counts
    missing_count = 0.0
    example_count = float(len(column))
    if feature.missing:
        is_missing = np.isnan(column)
        values = column[~is_missing]
        missing_count = float(is_missing.sum())
        if row_counts is not None:
            weights = row_counts[~is_missing]
            missing_count = float(row_counts[is_missing].sum())
            example_count = float(row_counts.sum())
    if isinstance(feature, ContinuousFeature):
        impute_value: object = _compute_median(values, weights)
    else:
        indices = find_category_indices(feature, values)
        counts = np.bincount(indices, minlength=len(feature.categories))
        totals = counts if weights is None else np.bincount(indices, weights)
        # A null may be a category such as "n/a" that the caller's reader has converted.
        null_like = find_null_like_texts(feature.encoded_values) | (
            {"None"} & feature.encoded_values.keys()
        )
        impute_value = min(null_like, key=str, default=feature.categories[int(totals.argmax())])
        feature = feature.with_counts(dict(enumerate(counts.tolist())))
    min_missing_count = (
        1 if keep_missing else min(_MIN_MISSING_ROWS, _MIN_MISSING_FRACTION * example_count)
    )
    if missing_count >= min_missing_count:
        return feature
    return feature.copy_with(impute=impute_value, nullable=feature.missing, missing=False)


def find_category_indices(feature: CategoricalFeature, values: Float64Array) -> Int64Array:
    """Return the index of each training value in the feature's categories, or -1 if missing."""
    encoded_categories = feature.table.encode_categories()
    order = np.argsort(encoded_categories)
    indices = order.take(encoded_categories[order].searchsorted(values), mode="clip")
    return np.where(np.isnan(values), -1, indices)


def _resolve_indices(
    columns: Sequence[str | int] | None, names: list[str], parameter: str
) -> set[int]:
    return {resolve_column_index(column, names, parameter) for column in columns or ()}


def _resolve_ranges(
    ranges: Sequence[ValueRange | None] | Mapping[str | int, ValueRange] | None, names: list[str]
) -> dict[int, ValueRange]:
    """Return `ranges` keyed by column index."""
    if isinstance(ranges, Mapping):
        return {
            resolve_column_index(column, names, "ranges"): value_range
            for column, value_range in ranges.items()
        }
    if ranges is not None and len(ranges) != len(names):
        raise InputError(f"ranges has {len(ranges)} items for {len(names)} features", "ranges")
    return {index: value_range for index, value_range in enumerate(ranges or []) if value_range}


def resolve_column_index(column: str | int, names: list[str], parameter: str) -> int:
    if isinstance(column, str) and column in names:
        return names.index(column)
    if isinstance(column, int) and -len(names) <= column < len(names):
        return column % len(names)
    raise InputError(f"{parameter} lists {format_value(column)}, which is not a column", parameter)


def _compute_median(values: Float64Array, weights: Float64Array | None) -> float:
    """Return the lower median, which is always one of `values`."""
    if weights is not None:
        return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
    middle_index = (len(values) - 1) // 2
    return float(np.partition(values, middle_index)[middle_index])

"""Validates and encodes the arguments of `fit` as a weighted `Dataset`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import ValidationError

from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import (
    Scalar,
    build_spelling_index,
    format_scalar,
    get_json_type,
    make_scalar_key,
)
from ruleengine.preprocessing.columns import FactorizedColumn
from ruleengine.preprocessing.containers import InputFrame, as_frame
from ruleengine.preprocessing.moments import add_moments
from ruleengine.preprocessing.schema_inference import (
    ColumnOptions,
    DropPolicy,
    infer_classes,
    infer_features,
)
from ruleengine.utils.errors import CellError, InputError, format_value
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

MIN_WEIGHT, MAX_WEIGHT = 1e-50, 1e50  # so that weighted sums neither underflow nor overflow
WEIGHT_RANGE_DESCRIPTION = f"0 or between {MIN_WEIGHT} and {MAX_WEIGHT}"

_MIN_ROWS_PER_CLASS = 1000  # after subsampling, if `max_rows` allows it
_MAX_CLASSES_IN_ERROR = 20

type ClassWeights = Mapping[Scalar, float] | Literal["balanced"] | None


class Dataset(NamedTuple):
    """Encoded training rows with their classes and weights."""

    rows: Float64Array  # (row_count, feature_count), encoded as `Model` describes
    class_indices: Int64Array  # (row_count,)
    weights: Float64Array  # (row_count,): positive
    counts: Float64Array  # (row_count,): the number of examples that each row represents
    row_indices: Int64Array  # (row_count,): each row's index in the original data

    @property
    def row_count(self) -> int:
        return len(self.class_indices)

    def select_rows(self, indices: AnyArray) -> Dataset:
        return Dataset._make(array.take(indices, axis=0) for array in self)

    def select_columns(self, feature_indices: list[int]) -> Dataset:
        return self._replace(rows=self.rows.take(feature_indices, axis=1))

    def compute_class_totals(self, class_count: int) -> Float64Array:
        """Return the total weight of each class."""
        totals = np.bincount(self.class_indices, self.weights, class_count)
        return totals.astype(np.float64, copy=False)


class PreparedData(NamedTuple):
    base_manifest: Manifest  # every usable feature, but no kind and no labels yet
    dataset: Dataset  # its weights do not include `class_weights`
    class_weights: Float64Array  # (class_count,)
    unused_reasons: dict[str, str]  # for each column that is not a feature, the reason


def rank_within_class(class_indices: Int64Array) -> Int64Array:
    """Return, for each row, the number of preceding rows of the same class."""
    order = np.argsort(class_indices.astype(np.int16), kind="stable")
    class_sizes = np.bincount(class_indices)
    class_starts = np.cumsum(class_sizes) - class_sizes
    ranks = np.empty_like(class_indices)
    ranks[order] = np.arange(len(class_indices)) - np.repeat(class_starts, class_sizes)
    return ranks


def subsample_stratified(dataset: Dataset, max_rows: int) -> Dataset:
    """Return about `max_rows` rows of the shuffled `dataset`, reweighted by inverse sampling rate.

    Rare classes are sampled at a higher rate.
    """
    if dataset.row_count <= max_rows:
        return dataset
    class_sizes = np.bincount(dataset.class_indices)
    min_class_size = max(1, min(_MIN_ROWS_PER_CLASS, max_rows // (4 * len(class_sizes))))
    sample_sizes = np.maximum(
        class_sizes * max_rows // dataset.row_count, np.minimum(class_sizes, min_class_size)
    )
    keep_mask = rank_within_class(dataset.class_indices) < sample_sizes[dataset.class_indices]
    subset = dataset.select_rows(np.flatnonzero(keep_mask))
    factors = (class_sizes / np.maximum(sample_sizes, 1))[subset.class_indices]
    return subset._replace(weights=subset.weights * factors, counts=subset.counts * factors)


def is_valid_weight(weights: Float64Array) -> BoolArray:
    return np.asarray((weights == 0) | ((weights >= MIN_WEIGHT) & (weights <= MAX_WEIGHT)))


def is_all_integral(weights: Float64Array) -> bool:
    return bool((weights == weights.round()).all())


def check_weights(weights: Float64Array, parameter: str) -> Float64Array:
    """Return `weights`, or raise an `InputError` that names `parameter` if one is out of range."""
    if not is_valid_weight(weights).all():
        raise InputError(f"each {parameter} must be {WEIGHT_RANGE_DESCRIPTION}", parameter)
    return weights


def validate_sample_weight(sample_weight: Any, row_count: int) -> Float64Array:
    weights = np.ones(row_count) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if weights.shape != (row_count,):
        raise InputError(f"sample_weight must hold a number for each of the {row_count} rows")
    return check_weights(weights, "sample_weight")


def resolve_class_index(value: Scalar, classes: Sequence[Scalar], parameter: str) -> int:
    """Return the index of the class that equals `value`, or else has it as a spelling."""
    key = make_scalar_key(value)
    for make_key in (make_scalar_key, format_scalar, str):
        if key in (keys := list(map(make_key, classes))):
            return keys.index(key)
    if isinstance(value, str):
        index = build_spelling_index(classes, match_missing_tokens=False).find_index(value)
        if index >= 0:
            return index
    class_names = ", ".join(map(format_scalar, classes[:_MAX_CLASSES_IN_ERROR]))
    raise InputError(
        f"{parameter} names {format_value(value)}, which is not a class; they are {class_names}",
        parameter,
    )


def _could_be_class(value: Scalar, classes: Sequence[Scalar]) -> bool:
    """Return whether `value`, or the number that it spells, has the type of one of `classes`."""
    json_types = {get_json_type(value)}
    with suppress(ValueError):
        json_types.add(get_json_type(json.loads(str(value).lower())))
    return not json_types.isdisjoint(map(get_json_type, classes))


def compute_class_weights(
    class_weight: ClassWeights, classes: FactorizedColumn, weights: Float64Array
) -> Float64Array:
    """Return the weight of each class. A key of `class_weight` is a class or its string form.

    It may name an absent class, as in a fold of cross-validation.
    """
    class_weights = np.ones(len(classes.values))
    if class_weight == "balanced":
        totals = np.bincount(classes.indices, weights, len(class_weights))
        np.divide(totals.mean(), totals, out=class_weights, where=totals > 0)
    elif class_weight is not None:
        check_weights(np.array([*class_weight.values()]), "class_weight")
        for value, weight in class_weight.items():
            try:
                class_weights[resolve_class_index(value, classes.values, "class_weight")] = weight
            except InputError:
                if not _could_be_class(value, classes.values):
                    raise
    return check_weights(class_weights, "class_weight")


def compute_initial_class_weights(
    class_weight: ClassWeights, classes: FactorizedColumn
) -> list[float]:
    """Return the class weights to record at the start of a stream.

    A mapping may name classes that have not occurred yet, so it is only validated here.
    `Manifest.get_class_weights` reads it from the parameters.
    """
    if class_weight == "balanced":
        unit_weights = np.ones(len(classes.indices))
        return list(compute_class_weights("balanced", classes, unit_weights).tolist())
    check_weights(np.array([*(class_weight or {}).values()]), "class_weight")
    return []


def check_not_empty(frame: InputFrame) -> InputFrame:
    if frame.row_count == 0:
        raise InputError("the data has no rows")
    if len(frame.columns) == 0:
        raise InputError(
            f"X has 0 feature(s) (shape=({frame.row_count}, 0)) while a minimum of 1 is required."
        )
    return frame


def prepare_training_data(
    X: Any,
    y: Any,
    sample_weight: Any,
    class_weight: ClassWeights,
    column_options: ColumnOptions,
    *,
    drop_columns: bool,
    keep_constants: bool = False,
    sparse_missing: Literal["impute", "marginalize", "term"] = "impute",
) -> PreparedData:
    """Infer the schema of `X` and `y`, and encode them.

    Rows of weight 0 are ignored. If all weights are integers, they count as repeated rows.
    `drop_columns` drops identifier columns and, unless `keep_constants` is set, constant ones.
    `sparse_missing` selects the treatment of missing values that are too few to learn from.
    """
    frame = check_not_empty(as_frame(X))
    classes = infer_classes(y, frame.row_count)
    class_indices = classes.indices
    weights = validate_sample_weight(sample_weight, frame.row_count)
    class_weights = compute_class_weights(class_weight, classes, weights)

    has_weight = weights * class_weights[class_indices] > 0
    if not has_weight.any():
        raise InputError("every row has a weight of zero")
    original_indices = np.flatnonzero(has_weight)
    if not has_weight.all():
        frame = frame.select_rows(original_indices)
        class_indices = class_indices[has_weight]
        weights = weights[has_weight]
    counts = weights if is_all_integral(weights) else np.ones(len(weights))

    drop_policy: DropPolicy = "nothing"
    if drop_columns:
        drop_policy = "identifiers" if keep_constants else "identifiers_and_constants"
    try:
        input_names, features, columns, unused_reasons = infer_features(
            frame,
            column_options,
            drop_policy=drop_policy,
            row_counts=counts if counts.max() > 1 else None,
            keep_missing=sparse_missing == "term",
        )
        base_manifest = Manifest(
            kind="",
            features=tuple(add_moments(features, columns, weights)),
            classes=tuple(classes.values),
            inputs=tuple(input_names) if unused_reasons else (),
        )
    except ValidationError as error:
        raise InputError.from_validation(error) from None
    except CellError as error:
        raise CellError(int(original_indices[error.row_index]), error.reason, error.field) from None

    row_indices = np.arange(len(class_indices))
    dataset = Dataset(np.stack(columns).T, class_indices, weights, counts, row_indices)
    if all(feature.missing or feature.nullable for feature in features):
        dataset = dataset.select_rows(np.flatnonzero(~np.isnan(dataset.rows).all(axis=1)))
    if sparse_missing == "impute" and any(feature.nullable for feature in features):
        imputed_rows = Imputer(base_manifest).transform_rows(dataset.rows)
        dataset = dataset._replace(rows=np.asfortranarray(imputed_rows))
    return PreparedData(base_manifest, dataset, class_weights, unused_reasons)

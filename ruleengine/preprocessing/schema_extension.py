"""Encodes labeled examples for an online model, and extends its manifest with their new values."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from ruleengine.core.features import (
    MAX_CATEGORIES,
    UNSEEN_CATEGORY,
    CategoricalFeature,
    Feature,
    is_numeric_feature,
)
from ruleengine.core.kernels.category_lookup import find_nearby_categories, look_up_categories
from ruleengine.core.manifest import MAX_CLASSES, Manifest
from ruleengine.core.model import LabeledBatch
from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, ROW_ERROR_MESSAGES
from ruleengine.core.scalars import (
    MAX_MAGNITUDE,
    JsonScalar,
    Scalar,
    build_spelling_index,
    get_json_type,
    make_scalar_key,
    to_int_if_integral,
)
from ruleengine.core.spelling import MISSING_INDEX, choose_spellings
from ruleengine.preprocessing.category_eviction import UnusedCategoryFinder, allocate_indices
from ruleengine.preprocessing.columns import (
    Column,
    FactorizedColumn,
    factorize_column,
    try_cast_to_floats,
)
from ruleengine.preprocessing.frames import stack_columns
from ruleengine.utils.errors import InputError, RowError, format_value
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

MAX_LEARNED_LENGTH = 1000  # characters of a category or class that an example adds

_SCALAR_ADAPTER: TypeAdapter[Scalar] = TypeAdapter(JsonScalar)


class SchemaChecker:
    """Checks whether encoded rows can be learned unchanged, without `encode_examples`."""

    def __init__(self, manifest: Manifest) -> None:
        self._allows_missing = np.array(
            [feature.missing or feature.impute is not None for feature in manifest.features]
        )
        self._features_with_rare = [
            (feature_index, feature)
            for feature_index, feature in enumerate(manifest.features)
            if isinstance(feature, CategoricalFeature) and feature.rare_counts
        ]
        index_encoded_features = []
        indices_by_table = defaultdict(list)
        for feature_index, feature in enumerate(manifest.features):
            if not isinstance(feature, CategoricalFeature) or feature.ordinal:
                continue
            if feature.is_numeric:
                indices_by_table[feature.table].append(feature_index)
            else:
                index_encoded_features.append(feature_index)
        self._index_encoded_features = np.array(index_encoded_features, np.int64)
        self._numeric_category_groups = [
            (table.encoded_values, np.array(feature_indices))
            for table, feature_indices in indices_by_table.items()
        ]

    def fits_schema(self, rows: Float64Array) -> bool:
        """Return whether `rows` are valid and leave the manifest unchanged.

        That excludes a new or rare category, a feature's first missing value, a row of only missing
        values, and a value above `MAX_MAGNITUDE` in absolute value.
        """
        is_all_in_range = abs(rows).max(initial=0) <= MAX_MAGNITUDE  # false if a value is NaN
        if not is_all_in_range:
            is_missing = np.isnan(rows)
            is_valid = np.where(is_missing, self._allows_missing, abs(rows) <= MAX_MAGNITUDE)
            if not is_valid.all() or is_missing.all(axis=1).any():
                return False
        if (
            len(self._index_encoded_features)
            and (rows.take(self._index_encoded_features, axis=1) == UNSEEN_CATEGORY).any()
        ):
            return False
        for categories, feature_indices in self._numeric_category_groups:
            values = rows.take(feature_indices, axis=1).ravel()
            if not is_all_in_range:
                values = values[~np.isnan(values)]
            if not all(map(categories.__contains__, set(values.tolist()))):
                return False
        return not any(
            feature.is_rare(feature.table.find_encoded_index(value))
            for feature_index, feature in self._features_with_rare
            for value in set(rows[:, feature_index].tolist())
        )


def encode_examples(
    manifest: Manifest,
    columns: Sequence[Column],
    class_column: Column,
    *,
    keep_empty: bool = False,
    find_unused: UnusedCategoryFinder | None = None,
) -> LabeledBatch:
    """Encode the columns of `get_feature_columns`, and extend `manifest` if necessary.

    Raise `RowError` for a row that cannot be learned. With `keep_empty`, the caller must remove
    the rows of `find_empty_rows` instead. With `find_unused`, new categories may evict others.
    """
    results = [
        _extend_and_encode_column(feature, column, find_unused and partial(find_unused, index))
        for index, (feature, column) in enumerate(zip(manifest.features, columns, strict=True))
    ]
    features = tuple(feature for feature, _ in results)
    rows = stack_columns([encoded for _, encoded in results])
    if not keep_empty and (is_empty := find_empty_rows(manifest, rows)).any():
        raise RowError(int(is_empty.argmax()), ROW_ERROR_MESSAGES[ALL_MISSING], "features")
    classes, class_indices = encode_classes(manifest.classes, class_column)
    has_same_features = all(
        new is old for new, old in zip(features, manifest.features, strict=True)
    )
    if not has_same_features or len(classes) > len(manifest.classes):
        manifest = manifest.copy_with(features=features, classes=classes)
    return LabeledBatch(manifest, rows, class_indices, np.ones(len(class_indices)))


def find_empty_rows(manifest: Manifest, rows: Float64Array) -> BoolArray:
    """Return a mask of the rows that cannot be learned because every feature is missing."""
    return np.isnan(rows).all(axis=1) & (not manifest.allows_all_missing)


def encode_classes(
    classes: tuple[Scalar, ...], column: Column
) -> tuple[tuple[Scalar, ...], Int64Array]:
    """Return `classes` extended by the new values in `column`, and each row's class index."""
    factorized = _factorize_or_raise(column, "class")
    value_indices = factorized.indices
    if (value_indices < 0).any():
        raise RowError(int(value_indices.argmin()), "the class is missing", "class")
    index_by_key = {make_scalar_key(value): index for index, value in enumerate(classes)}
    json_types = set(map(get_json_type, classes))
    values = cast(list[Scalar], normalize_spellings(factorized, classes, index_by_key))
    for value_index, value in enumerate(values):
        if make_scalar_key(value) in index_by_key:
            continue
        with _locate_error(value_indices, value_index, "class"):
            # "1" instead of 1 is a type error, not a new class.
            if json_types and get_json_type(value) not in json_types:
                raise InputError(
                    f"the class must be like {format_value(classes[0])}, not {format_value(value)}"
                )
            if isinstance(value, float) and not value.is_integer():
                raise InputError(f"the class {value} is a continuous value")
            if len(classes) == MAX_CLASSES:
                raise InputError(f"a new class would exceed the limit of {MAX_CLASSES:,} classes")
            index_by_key[make_scalar_key(value)] = len(classes)
            classes = (*classes, _validate_scalar(value, "class"))
    class_indices = np.array([index_by_key[make_scalar_key(value)] for value in values], np.int64)
    return classes, class_indices[value_indices]


def normalize_spellings(
    column: FactorizedColumn,
    known_values: Sequence[Scalar],
    known_keys: Container[Hashable],
    find_spelling_index: Callable[[str], int] | None = None,
) -> list[Scalar | None]:
    """Return `column.values`, each spelled as in `known_values`.

    A new value gets its most frequent spelling, and a missing-value token becomes `None`.
    """
    values: list[Scalar | None] = list(column.values)
    index_by_unknown_text = {
        value: index
        for index, value in enumerate(values)
        if isinstance(value, str) and value not in known_keys
    }
    if not index_by_unknown_text:
        return values
    if find_spelling_index is None:
        spelling_index = build_spelling_index(known_values, match_missing_tokens=False)
        find_spelling_index = spelling_index.find_index
    counts = np.bincount(column.indices + 1)[1:][list(index_by_unknown_text.values())]
    for text, spelling in choose_spellings(list(index_by_unknown_text), counts.tolist()).items():
        value_index = index_by_unknown_text[text]
        known_index = find_spelling_index(text)
        if known_index >= 0:
            values[value_index] = known_values[known_index]
        else:
            values[value_index] = None if known_index == MISSING_INDEX else spelling
    return values


def _factorize_or_raise(column: Column, name: str) -> FactorizedColumn:
    """Factorize `column`, or raise `RowError` for its first cell that is not a scalar."""
    try:
        return factorize_column(column, name)
    except InputError:
        row_index = next((index for index, cell in enumerate(column) if _is_non_scalar(cell)), 0)
        message = (
            f"{format_value(name)} must be text, a number, true or false, "
            f"not {format_value(column[row_index])}"
        )
        raise RowError(row_index, message, name) from None


def _is_non_scalar(cell: Any) -> bool:
    return cell is not None and get_json_type(cell) is None


def _extend_and_encode_column(
    feature: Feature, column: Column, find_unused: Callable[[], BoolArray] | None
) -> tuple[Feature, Float64Array]:
    """Return the extended feature (the same object if unchanged) and the encoded `column`."""
    encoded = try_cast_to_floats(column) if is_numeric_feature(feature) else None
    if isinstance(feature, CategoricalFeature) and encoded is not None and not feature.ordinal:
        unknown_values = encoded[look_up_categories(feature, encoded) < 0]
        if not np.isnan(unknown_values).all():
            encoded = None  # new categories need the general path
    if encoded is None:
        values, indices = _factorize_or_raise(column, feature.name)
        feature, encoded_values = _encode_values(feature, values, indices, find_unused)
        encoded = np.array([*encoded_values, math.nan])[indices]
    if isinstance(feature, CategoricalFeature) and feature.rare_counts:
        feature = _count_rare_categories(feature, encoded)
    if -MAX_MAGNITUDE <= encoded.min(initial=0) <= encoded.max(initial=0) <= MAX_MAGNITUDE:
        return feature, encoded

    # A value is out of range or NaN.
    is_out_of_range = np.abs(encoded) > MAX_MAGNITUDE
    if is_out_of_range.any():
        raise RowError(
            int(is_out_of_range.argmax()),
            f"{ROW_ERROR_MESSAGES[INFINITE_VALUE]} or exceeds {MAX_MAGNITUDE:g} in absolute value",
            feature.name,
        )
    if not feature.missing and feature.impute is None:
        feature = feature.copy_with(missing=True)
    return feature, encoded


def _count_rare_categories(
    feature: CategoricalFeature, encoded: Float64Array
) -> CategoricalFeature:
    """Return `feature` with the occurrences in `encoded` added to its `rare_counts`."""
    values, counts = np.unique(encoded, return_counts=True)
    updated_counts = {}
    for value, count in zip(values.tolist(), counts.tolist(), strict=True):
        category_index = feature.table.find_encoded_index(value)
        if (
            category_index >= 0
            and (previous_count := feature.count_column[category_index]) is not None
        ):
            updated_counts[category_index] = previous_count + count
    return feature.with_counts(updated_counts)


def _encode_values(
    feature: Feature,
    values: Sequence[Scalar | None],
    indices: Int64Array,
    find_unused: Callable[[], BoolArray] | None,
) -> tuple[Feature, list[float]]:
    """Return the extended feature and the encoding of each of a column's distinct `values`."""
    if not is_numeric_feature(feature):
        values = cast(list[Scalar | None], list(map(feature.convert_input, values)))
    for value_index, value in enumerate(values):
        with _locate_error(indices, value_index, feature.input_name):
            feature.encode_value(value)  # checks the type
    if isinstance(feature, CategoricalFeature) and not feature.ordinal:
        column = FactorizedColumn(cast(list[Scalar], values), indices)
        values = normalize_spellings(
            column, feature.categories, feature.encoded_values, feature.table.find_spelling_index
        )
        feature = _add_categories(feature, values, indices, find_unused)
    return feature, list(map(feature.encode_value, values))


def _add_categories(
    feature: CategoricalFeature,
    values: Sequence[Scalar | None],
    indices: Int64Array,
    find_unused: Callable[[], BoolArray] | None,
) -> CategoricalFeature:
    """Return `feature` with the new `values` as rare categories of count 0."""
    new_categories: dict[Hashable, tuple[int, Scalar]] = {}  # with their index in `values`
    known_values = []  # encoded
    for value_index, value in enumerate(values):
        if value is None:
            continue
        if (encoded_value := feature.encoded_values.get(make_scalar_key(value))) is not None:
            known_values.append(encoded_value)
        elif matches := _find_float32_categories(feature, value):
            known_values += matches
        else:
            with _locate_error(indices, value_index, feature.name):
                category = _validate_scalar(to_int_if_integral(value), feature.name)
                new_categories.setdefault(make_scalar_key(value), (value_index, category))
                if feature.is_numeric and float(value) != value:
                    raise InputError(f"{format_value(value)} has too many digits to be a category")
    if not new_categories:
        return feature
    category_indices, eviction = allocate_indices(
        feature, len(new_categories), np.array(known_values), find_unused
    )
    updates = {}
    for category_index, (value_index, category) in zip(
        category_indices, new_categories.values(), strict=True
    ):
        if category_index == MAX_CATEGORIES:
            with _locate_error(indices, value_index, feature.name):
                raise InputError(
                    f"{format_value(feature.name)} has {MAX_CATEGORIES:,} categories, "
                    "which is the limit"
                )
        updates[category_index] = category
    return feature.with_changes(updates, dict.fromkeys(updates, 0), eviction)


def _find_float32_categories(feature: CategoricalFeature, value: Scalar) -> list[float]:
    """Return the nearest categories that equal `value` in float32; `Imputer` substitutes one."""
    if not feature.has_fractions:
        return []
    categories = find_nearby_categories(feature, np.array([value], np.float64))
    with np.errstate(over="ignore"):
        return list(categories[categories.astype(np.float32) == np.float32(value)].tolist())


@contextmanager
def _locate_error(indices: Int64Array, value_index: int, field: str) -> Iterator[None]:
    """Convert an `InputError` to a `RowError` for the first row whose index is `value_index`."""
    try:
        yield
    except InputError as error:
        raise RowError(int((indices == value_index).argmax()), str(error), field) from None


def _validate_scalar(value: Scalar, name: str) -> Scalar:
    if isinstance(value, str) and len(value) > MAX_LEARNED_LENGTH:
        raise InputError(
            f"a new value of {format_value(name)} has {len(value):,} characters; "
            f"the limit is {MAX_LEARNED_LENGTH:,}"
        )
    try:
        return _SCALAR_ADAPTER.validate_python(value)
    except ValidationError as error:
        raise InputError(f"{format_value(name)}: {InputError.from_validation(error)}") from None

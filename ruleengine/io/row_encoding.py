"""Encodes the columns of a data file or a CSV upload as a model's rows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.features import UNSEEN_CATEGORY, Feature, is_numeric_feature
from ruleengine.core.scalars import Scalar
from ruleengine.io.parsing import (
    FlagPropagator,
    find_invalid_cells,
    parse_numbers,
    propagate_to_all_rows,
)
from ruleengine.io.table import RawTable
from ruleengine.policy.columns import encode_field_column
from ruleengine.policy.fields import CategoryField, NumberField, PolicyField
from ruleengine.preprocessing.columns import factorize_column
from ruleengine.preprocessing.conversion import (
    describe_invalid_cell,
    parse_input_columns,
    resolve_day_order,
)
from ruleengine.preprocessing.frames import stack_columns
from ruleengine.utils.errors import CellError, InputError, format_value
from ruleengine.utils.typing import Float64Array


class EncodedRows(NamedTuple):
    rows: Float64Array  # (row_count, feature_count)
    errors: Iterator[CellError]  # lazy; a row may have several
    field_values: Float64Array  # (row_count, field_count); the fields that a policy reads


def encode_table_columns(
    features: Sequence[Feature],
    columns: Sequence[pl.Series],
    decimal_separator: str | None,
    propagate: FlagPropagator = propagate_to_all_rows,
    fields: Sequence[PolicyField] = (),
) -> EncodedRows:
    """Encode one input column for each of `features`, followed by one for each of `fields`.

    Plain numbers follow the file's decimal separator.
    """
    row_count, feature_count = len(columns[0]), len(features)
    numeric_features = {
        index: field.feature
        for index, field in enumerate(fields, feature_count)
        if isinstance(field, NumberField)
    }
    feature_by_index = dict(enumerate(features)) | numeric_features
    plain_indices, parsed_indices = [], []
    encoded: dict[int, Float64Array] = {}
    field_errors: list[Iterator[CellError]] = []
    for index, field in enumerate(fields, feature_count):
        if isinstance(field, CategoryField):
            encoded[index], errors = _encode_field_categories(field, columns[index])
            field_errors.append(errors)
    for index, feature in feature_by_index.items():
        if feature.unit or feature.date:
            parsed_indices.append(index)
        elif is_numeric_feature(feature):
            plain_indices.append(index)
        else:
            encoded[index] = _encode_categories(feature, columns[index])
    numbers = parse_numbers([columns[index] for index in plain_indices], row_count)
    parsed_columns = parse_input_columns(
        [feature_by_index[index] for index in parsed_indices],
        [columns[index] for index in parsed_indices],
    )
    encoded.update(zip(plain_indices, numbers.values, strict=True))
    encoded.update(zip(parsed_indices, (parsed.values for parsed in parsed_columns), strict=True))

    def iter_errors() -> Iterator[CellError]:
        for invalid in find_invalid_cells(numbers, decimal_separator, propagate):
            for row_index in np.flatnonzero(invalid.mask.any(axis=0)).tolist():
                index = plain_indices[invalid.mask[:, row_index].argmax()]
                message = invalid.format_message(columns[index], row_index)
                yield CellError(row_index, message, feature_by_index[index].input_name)
        for index, parsed in zip(parsed_indices, parsed_columns, strict=True):
            for row_index in np.flatnonzero(parsed.is_invalid).tolist():
                message = describe_invalid_cell(feature_by_index[index], columns[index][row_index])
                message = message.removeprefix(
                    f"feature {format_value(feature_by_index[index].input_name)}: "
                )
                yield CellError(row_index, message, feature_by_index[index].input_name)
        yield from chain.from_iterable(field_errors)

    def stack_range(indices: range) -> Float64Array:
        arrays = [encoded[index] for index in indices]
        return stack_columns(arrays) if arrays else np.empty((row_count, 0))

    field_values = stack_range(range(feature_count, len(columns)))
    return EncodedRows(stack_range(range(feature_count)), iter_errors(), field_values)


def require_policy_column(table: RawTable, name: str) -> str:
    try:
        return table.require_column(name)
    except InputError as error:
        raise InputError(f"the policy reads {format_value(name)}, but {error}", name) from None


def resolve_field_day_order(field: PolicyField, column: pl.Series) -> PolicyField:
    """Apply `resolve_day_order` to a field of dates."""
    if isinstance(field, NumberField) and field.feature.date:
        return NumberField(field.name, None, resolve_day_order(field.feature, column).date, None)
    return field


def _encode_field_categories(
    field: CategoryField, column: pl.Series
) -> tuple[Float64Array, Iterator[CellError]]:
    values, errors = encode_field_column(field, column, is_typed=False)
    return values, (CellError(row_index, str(error), field.name) for row_index, error in errors)


def _encode_categories(feature: Feature, column: pl.Series) -> Float64Array:
    def encode_cell(cell: Scalar) -> float:
        try:
            return feature.encode_input(cell)
        except InputError:  # text in a file has no type that could be wrong
            return UNSEEN_CATEGORY

    cells, indices = factorize_column(column, column.name)
    encoded: Float64Array = np.array([*map(encode_cell, cells), np.nan])[indices]
    return encoded

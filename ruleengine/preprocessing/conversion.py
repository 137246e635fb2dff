"""Applies `Feature.convert_input` to whole columns, for the features whose rows hold numbers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ruleengine.core.features import Feature, is_numeric_feature
from ruleengine.preprocessing.columns import (
    Column,
    factorize_column,
    has_numeric_dtype,
    to_scalar,
    try_cast_to_floats,
    try_cast_to_text,
    try_cast_to_timestamps,
)
from ruleengine.preprocessing.text_parsing import (
    ParsedColumn,
    find_day_order,
    match_cells,
    parse_number_column,
    parse_timestamp_parts,
    split_timestamp_column,
)
from ruleengine.utils.errors import InputError, RowError

_POLARS_ROW_THRESHOLD = 300  # up to this length, a Python loop is faster than polars


def parse_input_columns(
    features: Sequence[Feature], columns: Sequence[Column]
) -> list[ParsedColumn]:
    """Return the values of numeric `features`. An input with several date parts is parsed once."""
    timestamps_by_input: dict[str, ParsedColumn | None] = {}
    results = []
    for feature, column in zip(features, columns, strict=True):
        parsed = None
        if feature.date:
            if feature.input_name not in timestamps_by_input:
                timestamps_by_input[feature.input_name] = _parse_timestamps(feature, column)
            if parsed := timestamps_by_input[feature.input_name]:
                parsed = parsed._replace(values=feature.date.derive_values(parsed.values))
        elif (floats := try_cast_to_floats(column)) is not None:
            parsed = ParsedColumn(floats, np.zeros(len(floats), np.bool_))
        elif (text := _try_cast_long_column(column)) is not None:
            parsed = parse_number_column(text, feature.unit)
        results.append(parsed or _parse_cells(feature, column))
    return results


def _try_cast_long_column(column: Column) -> pl.Series | None:
    return try_cast_to_text(column) if len(column) > _POLARS_ROW_THRESHOLD else None


def _parse_timestamps(feature: Feature, column: Column) -> ParsedColumn | None:
    assert feature.date
    if (timestamps := try_cast_to_timestamps(column)) is not None:
        return ParsedColumn(timestamps, np.zeros(len(timestamps), np.bool_))
    text = _try_cast_long_column(column)
    if text is None:
        return None
    return parse_timestamp_parts(text, *split_timestamp_column(text), feature.date)


def _parse_cells(feature: Feature, column: Column) -> ParsedColumn:
    cells, indices = factorize_column(column, feature.input_name)
    values = np.full(len(cells) + 1, np.nan)
    is_invalid = np.zeros(len(values), np.bool_)
    for index, cell in enumerate(cells):
        try:
            values[index] = feature.encode_input(cell)
        except InputError:
            is_invalid[index] = True
    return ParsedColumn(values[indices], is_invalid[indices])


def describe_invalid_cell(feature: Feature, cell: object) -> str:
    """Return the error message for a cell that `parse_input_columns` has marked as invalid."""
    try:
        feature.encode_input(to_scalar(cell, feature.input_name))
    except InputError as error:
        return str(error)
    raise AssertionError(f"the scalar parser accepts {cell!r}")


def resolve_day_order(feature: Feature, column: Column) -> Feature:
    """Return `feature` with the order of day and month in `column`, if training showed none."""
    if not feature.date or feature.date.day_first is not None:
        return feature
    if try_cast_to_timestamps(column) is not None or (text := try_cast_to_text(column)) is None:
        return feature
    text = text.filter(~match_cells(text, r"^\s*\d{4}"))
    dates, _ = split_timestamp_column(text)
    day_first = find_day_order(dates.alias(feature.input_name))
    return feature.copy_with(date=replace(feature.date, day_first=day_first))


def convert_columns(features: Sequence[Feature], columns: Sequence[Column]) -> list[Column]:
    """Return `columns` with those of numeric `features` as numbers, or raise `RowError`."""
    converted = list(columns)
    indices = [
        index
        for index, feature in enumerate(features)
        if feature.date or (is_numeric_feature(feature) and not has_numeric_dtype(columns[index]))
    ]
    selected = [features[index] for index in indices]
    selected_columns = [columns[index] for index in indices]
    results = parse_input_columns(selected, selected_columns)
    if any(parsed.is_invalid.any() for parsed in results):
        selected = list(map(resolve_day_order, selected, selected_columns, strict=True))
        results = parse_input_columns(selected, selected_columns)
    for index, feature, (values, is_invalid) in zip(indices, selected, results, strict=True):
        if is_invalid.any():
            row_index = int(is_invalid.argmax())
            message = describe_invalid_cell(feature, columns[index][row_index])
            raise RowError(row_index, message, feature.input_name)
        converted[index] = values
    return converted

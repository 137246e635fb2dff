"""Parses text columns as numbers, with a decimal point or comma, or as categories and classes."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.scalars import Scalar, format_scalar, make_scalar_key
from ruleengine.core.spelling import MISSING_INDEX, MISSING_TOKENS, SpellingIndex
from ruleengine.core.units import (
    AMBIGUOUS_NUMBER_MESSAGE,
    AMBIGUOUS_NUMBER_PATTERN,
    INVALID_NUMBER_MESSAGE,
)
from ruleengine.io.table import CELL_BATCH_SIZE, RawTable, cast_to_text
from ruleengine.preprocessing.columns import factorize_column
from ruleengine.utils.errors import format_value
from ruleengine.utils.typing import BoolArray, Float64Array, UInt8Array

DECIMAL_COMMA_PATTERN = r"^[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]+)?$"

# Receives the name of a flag and the mask of the cells that set it, with rows on the last axis.
# Returns the mask of the cells to which the flag applies.
type FlagPropagator = Callable[[str, BoolArray], BoolArray]


class NumberFormat(IntEnum):
    """The notation of a cell. An ambiguous separator could be a thousands separator."""

    PLAIN = 0
    POINT = 1
    AMBIGUOUS_POINT = 2
    COMMA = 3
    AMBIGUOUS_COMMA = 4
    INVALID = 5  # neither a number nor a missing-value token


class ParsedNumbers(NamedTuple):
    values: Float64Array  # (column_count, row_count); NaN where missing or invalid
    formats: UInt8Array  # (column_count, row_count); `NumberFormat` values


class InvalidCells(NamedTuple):
    mask: BoolArray  # (column_count, row_count)
    reason: str

    def format_message(self, column: pl.Series, row_index: int) -> str:
        return f"{format_value(cast_to_text(column.slice(row_index, 1))[0])} {self.reason}"


class ForwardPropagator:
    """Applies a flag to the row that sets it and to all later rows of a stream, across calls."""

    def __init__(self) -> None:
        self._previous_flags: dict[str, BoolArray] = {}

    def __call__(self, name: str, mask: BoolArray) -> BoolArray:
        previous_flags = self._previous_flags.get(name, False)
        flags: BoolArray = np.logical_or.accumulate(mask, axis=-1) | previous_flags
        self._previous_flags[name] = flags[..., -1:].copy()
        return flags


class ClassMatcher:
    """Matches a file's values to a model's classes, by the closest spelling."""

    def __init__(self, known_values: Iterable[Scalar]) -> None:
        self._known_values = list(known_values)
        self._index_by_exact_key: dict[Hashable, float] = {
            make_key(value): index
            for make_key in (format_scalar, make_scalar_key)
            for index, value in enumerate(self._known_values)
        }

    @cached_property
    def _spelling_index(self) -> SpellingIndex:
        return SpellingIndex(
            enumerate(map(format_scalar, self._known_values)), match_missing_tokens=True
        )

    def find_index(self, value: Scalar) -> float:
        """Return the index of `value`, `UNKNOWN_INDEX`, or NaN for a missing-value token."""
        index = self._index_by_exact_key.get(
            make_scalar_key(value), self._index_by_exact_key.get(format_scalar(value))
        )
        if index is None:
            index = self._spelling_index.find_index(format_scalar(value))
        return math.nan if index == MISSING_INDEX else index

    def encode_column(self, column: pl.Series) -> Float64Array:
        values, value_indices = factorize_column(column, column.name)
        encoded: Float64Array = np.array([*map(self.find_index, values), np.nan])[value_indices]
        return encoded


def propagate_to_all_rows(_name: str, mask: BoolArray) -> BoolArray:
    """Apply a flag to all rows: in a file, any row can determine the format of the others."""
    return np.asarray(mask.any(axis=-1, keepdims=True))


def parse_numbers(columns: Sequence[pl.Series], row_count: int) -> ParsedNumbers:
    values = np.empty((len(columns), row_count))
    formats = np.zeros((len(columns), row_count), np.uint8)
    text_indices = []
    for column_index, column in enumerate(columns):
        if column.dtype.is_numeric():
            values[column_index] = column.to_numpy()
        else:
            text_indices.append(column_index)
    # Short columns are parsed together, to amortize the overhead of each polars call.
    batch_size = 1 + CELL_BATCH_SIZE // row_count
    for start in range(0, len(text_indices), batch_size):
        column_indices = text_indices[start : start + batch_size]
        text = pl.concat([cast_to_text(columns[index]) for index in column_indices], rechunk=True)
        parsed = _parse_text(text)
        values[column_indices] = parsed.values.reshape(-1, row_count)
        formats[column_indices] = parsed.formats.reshape(-1, row_count)
    return ParsedNumbers(values, formats)


def _parse_text(text: pl.Series) -> ParsedNumbers:
    """Parse one series. The arrays of the result are one-dimensional."""

    def to_mask(condition: pl.Series) -> BoolArray:
        return condition.fill_null(False).to_numpy()

    values = text.cast(pl.Float64, strict=False).to_numpy(writable=True)
    formats = to_mask(text.str.contains(".", literal=True)) * np.uint8(NumberFormat.POINT)
    unparsed_indices = np.flatnonzero(np.isnan(values) & to_mask(text.is_not_null()))
    if len(unparsed_indices):
        unparsed = text.gather(unparsed_indices)
        has_comma = to_mask(unparsed.str.contains(DECIMAL_COMMA_PATTERN))
        is_missing = to_mask(unparsed.str.to_lowercase().is_in(MISSING_TOKENS))
        formats[unparsed_indices] = np.select(
            [has_comma, is_missing], [NumberFormat.COMMA, NumberFormat.PLAIN], NumberFormat.INVALID
        )
        with_points = unparsed.filter(has_comma).str.replace(",", ".", literal=True)
        values[unparsed_indices[has_comma]] = with_points.cast(pl.Float64).to_numpy()
    if ((formats == NumberFormat.POINT) | (formats == NumberFormat.COMMA)).any():
        is_ambiguous = to_mask(text.str.contains(AMBIGUOUS_NUMBER_PATTERN))
        # Adding 1 turns POINT into AMBIGUOUS_POINT, and COMMA into AMBIGUOUS_COMMA.
        formats += is_ambiguous & (formats != NumberFormat.INVALID)
    return ParsedNumbers(values, formats)


def find_invalid_cells(
    parsed: ParsedNumbers,
    decimal_separator: str | None,
    propagate: FlagPropagator = propagate_to_all_rows,
) -> Iterator[InvalidCells]:
    """Yield the cells that are not unambiguous finite numbers, one mask for each reason."""
    formats = parsed.formats

    def detect_in_any_column(number_format: NumberFormat) -> BoolArray:
        return propagate(number_format.name, np.asarray((formats == number_format).any(axis=0)))

    yield InvalidCells(formats == NumberFormat.INVALID, f"{INVALID_NUMBER_MESSAGE}; correct it")
    yield InvalidCells(np.isinf(parsed.values), "is not a finite number")
    # "1,234" is a fraction only if the file has decimal commas and its column has no points.
    has_decimal_commas = detect_in_any_column(NumberFormat.COMMA) | (decimal_separator == ",")
    has_points = propagate(
        "has_points",
        (formats == NumberFormat.POINT) | (formats == NumberFormat.AMBIGUOUS_POINT),
    )
    yield InvalidCells(
        (formats == NumberFormat.AMBIGUOUS_COMMA) & (has_points | ~has_decimal_commas),
        AMBIGUOUS_NUMBER_MESSAGE,
    )
    if decimal_separator != ".":
        # Where commas are decimal separators, "1.234" may be a thousand, unless only points occur.
        is_point_ambiguous = (
            detect_in_any_column(NumberFormat.COMMA)
            | detect_in_any_column(NumberFormat.AMBIGUOUS_COMMA)
            | ~detect_in_any_column(NumberFormat.POINT)
        )
        yield InvalidCells(
            (formats == NumberFormat.AMBIGUOUS_POINT) & has_decimal_commas & is_point_ambiguous,
            AMBIGUOUS_NUMBER_MESSAGE,
        )


def check_numbers(table: RawTable, names: Sequence[str], parsed: ParsedNumbers) -> None:
    """Raise `InputError` for the first cell that is not an unambiguous finite number."""
    for invalid in find_invalid_cells(parsed, table.decimal_separator):
        if invalid.mask.any():
            row_index = int(invalid.mask.any(axis=0).argmax())
            name = names[int(invalid.mask[:, row_index].argmax())]
            message = invalid.format_message(table.columns[name], row_index)
            raise table.make_error(row_index, name, message)


def make_numeric_series(text: pl.Series, values: Float64Array, formats: UInt8Array) -> pl.Series:
    """Return integers if every number is written as one, so that class 1 does not become 1.0."""
    if not formats.any():
        integers = text.cast(pl.Int64, strict=False)
        if integers.null_count() == np.count_nonzero(np.isnan(values)):
            return integers
    return pl.Series(text.name, values, nan_to_null=True)

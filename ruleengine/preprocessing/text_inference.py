"""Decides whether a column of text holds dates, numbers with or without a unit, or categories."""

import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.dates import (
    MISSING_DATE_TEXTS,
    DatePart,
    parse_date,
    parse_time,
    split_timestamp,
)
from ruleengine.core.units import (
    AMBIGUOUS_NUMBER_MESSAGE,
    DIGITS_PATTERNS,
    DecimalSeparator,
    Quantity,
    Unit,
    make_unit_key,
    split_quantity,
)
from ruleengine.preprocessing.text_parsing import (
    find_day_order,
    match_cells,
    parse_number_column,
    parse_timestamp_parts,
    split_timestamp_column,
    strip_cells,
)
from ruleengine.utils.errors import CellError, format_value
from ruleengine.utils.typing import Float64Array

CATEGORICAL_HINT = ", or list it with `categorical`"
# Up to this many distinct values may be categories, even if most of them look like numbers.
MAX_CATEGORICAL_VALUES = 12
# At least three digits: two, as in 07, are more often a zero-padded age, hour or month.
PADDED_CODE_PATTERN = r"^0\d\d+$"

_SAMPLE_ROWS = 500
_MIN_DATE_FRACTION = 0.9  # of the rows; the others are then reported as errors
_MIN_CODE_FRACTION = 0.02  # of the rows; fewer cells with digits among numbers are typing errors
_MIN_DISTINCT_CODES = 5
_MIN_CODE_WIDTH = 4
_MAX_MIXED_UNITS = 3  # more suffixes than this are parts of codes
_DOLLAR_LIKE_SYMBOLS = frozenset("$£¥₹₩")  # whose countries group thousands with commas
_PHONE_NUMBER_PATTERN = r"^\d{3} \d{3} \d{3}$"
_BOUNDED_NUMBER_PATTERN = re.compile(r"[<>≤≥]=? ?\d+( ?\w+)?|\d+ ?\+( ?\w+)?")
_MALFORMED_NUMBER_PATTERN = re.compile(r"[(+\-\u2212$€£ ]*\d[\d.,' \u00a0\u202f]*[%$€£) \-]*")


class TextNumbers(NamedTuple):
    unit: Unit | None
    values: Float64Array


def sample_text(text: pl.Series) -> Counter[str]:
    """Count the stripped cells of evenly spaced rows, without those that mark missing values."""
    text = text.drop_nulls()
    cells = text.gather_every(1 + len(text) // _SAMPLE_ROWS).to_list()
    stripped_cells = (cell.strip() for cell in cells)
    return Counter(cell for cell in stripped_cells if cell.lower() not in MISSING_DATE_TEXTS)


def make_cell_error(text: pl.Series, row_index: int, reason: str) -> CellError:
    """Return the error for a training cell, of which `reason` says what is wrong."""
    message = f"{format_value(text[row_index].strip())} {reason}{CATEGORICAL_HINT}"
    return CellError(row_index, message, text.name)


def _is_timestamp(cell: str) -> bool:
    date_text, time_text = split_timestamp(cell)
    for day_first in (False, True):
        with suppress(ValueError):
            parse_time(time_text)
            if date_text:
                parse_date(date_text, day_first)
            return True
    return False


def infer_timestamps(text: pl.Series, sample: Counter[str]) -> tuple[DatePart, Float64Array] | None:
    """Return the format and the timestamps of `text`, or `None` if it does not hold dates.

    The format has the part "hour" if there are only times of day. Raise `CellError` for a cell that
    is invalid or ambiguous.
    """
    max_other_count = (1 - _MIN_DATE_FRACTION) * sample.total()
    other_count = 0
    for cell, count in sample.items():
        other_count += 0 if _is_timestamp(cell) else count
        if other_count > max_other_count:
            return None
    if not sample:
        return None
    dates, times = split_timestamp_column(text)
    offset_counts = Counter[int]()
    for cell, count in times.drop_nulls().rename("time").value_counts().iter_rows():
        with suppress(ValueError):
            if (offset := parse_time(cell).utc_offset) is not None:
                offset_counts[offset] += count
    offsets = sorted(offset_counts, key=lambda offset: (-offset_counts[offset], offset))
    has_dates = any(split_timestamp(cell)[0] for cell in sample if _is_timestamp(cell))
    date_format = DatePart(
        text.name, "time" if has_dates else "hour", find_day_order(dates), tuple(offsets)
    )
    timestamps, is_invalid = parse_timestamp_parts(text, dates, times, date_format)
    if is_invalid.any():
        row_index = int(is_invalid.argmax())
        try:
            date_format.parse_text(text[row_index].strip())
        except ValueError as error:
            raise make_cell_error(text, row_index, str(error)) from None
    return date_format, timestamps


def _has_unit(quantity: Quantity) -> bool:
    """Return whether it has a unit. The capital letter of an integer, as in 12A, is not one."""
    suffix = quantity.suffix
    is_code = len(suffix) == 1 and suffix.isupper() and quantity.digits.isdigit()
    return bool(quantity.prefix or suffix) and not (is_code and not quantity.prefix)


def _get_unit_key(quantity: Quantity) -> str:
    return make_unit_key(quantity.prefix, quantity.suffix)


def _choose_decimal(quantities: list[Quantity], prefix: str) -> DecimalSeparator | None:
    """Return the separator that more of `quantities` accept, or `None` if that is ambiguous."""
    point_count = sum(quantity.accepts_decimal(".") for quantity in quantities)
    comma_count = sum(quantity.accepts_decimal(",") for quantity in quantities)
    if point_count != comma_count:
        return "." if point_count > comma_count else ","
    if not _DOLLAR_LIKE_SYMBOLS.isdisjoint(prefix):
        return "."
    ambiguous_characters = set(",." if "€" in prefix + quantities[0].suffix else ",")
    is_clear = all(ambiguous_characters.isdisjoint(quantity.digits) for quantity in quantities)
    return "." if is_clear else None


def _infer_unit(text: pl.Series, sample: Counter[str]) -> Unit | None:
    """Return the unit of most cells, which may be empty, or `None` if most are not numbers."""
    quantities = {
        cell: quantity
        for cell in sample
        if (quantity := split_quantity(cell))
        and any(map(quantity.accepts_decimal, DIGITS_PATTERNS))
    }
    counts = Counter[str]()
    for cell, quantity in quantities.items():
        if _has_unit(quantity) or not quantity.suffix:
            counts[_get_unit_key(quantity)] += sample[cell]
    plain_count = counts.pop("", 0)
    unit_key, unit_count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    if 2 * (plain_count + unit_count) <= sample.total():
        return None
    unit_key = unit_key if 4 * unit_count >= plain_count else ""
    cell = max(
        (cell for cell in quantities if _get_unit_key(quantities[cell]) == unit_key),
        key=sample.__getitem__,
    )
    prefix, suffix = quantities[cell].prefix, quantities[cell].suffix
    matches = [item for item in quantities.values() if _get_unit_key(item) in ("", unit_key)]
    decimal = _choose_decimal(matches, prefix)
    if decimal is None:
        row_index = int(match_cells(text, r"\d[.,]\d").argmax())
        raise make_cell_error(text, row_index, AMBIGUOUS_NUMBER_MESSAGE)
    return Unit(prefix, suffix, decimal)


def has_many_fractions(values: Float64Array) -> bool:
    return len(np.unique(values[values > np.floor(values)])) > MAX_CATEGORICAL_VALUES


def _is_code_column(text: pl.Series, values: Float64Array, others: pl.Series) -> bool:
    """Return whether the cells that are not numbers, `others`, are codes and not errors."""
    counts = dict(others.rename("cell").value_counts().iter_rows())
    quantities = {cell: split_quantity(cell) for cell in counts}
    with_units = {cell: item for cell, item in quantities.items() if item and _has_unit(item)}
    if len(set(map(_get_unit_key, with_units.values()))) >= _MAX_MIXED_UNITS:
        with_units = {}
    codes = [
        cell
        for cell in counts
        if any(map(str.isdigit, cell))
        and cell not in with_units
        and not _MALFORMED_NUMBER_PATTERN.fullmatch(cell)
    ]
    if has_many_fractions(values):  # such as the diagnoses 250.83 and V57
        return sum(cell[0].isalpha() for cell in codes) >= _MIN_DISTINCT_CODES
    widths = np.unique(text.filter(~np.isnan(values)).str.len_bytes().to_numpy())
    return (
        len(codes) >= _MIN_DISTINCT_CODES
        or sum(map(counts.__getitem__, codes)) >= max(2, _MIN_CODE_FRACTION * len(text))
        or any(map(_BOUNDED_NUMBER_PATTERN.fullmatch, codes))
        or (len(widths) == 1 and any(len(cell) > widths[0] >= _MIN_CODE_WIDTH for cell in codes))
    )


def infer_text_numbers(text: pl.Series, sample: Counter[str], is_typed: bool) -> TextNumbers | None:
    """Return the numbers in `text`, or `None` if it holds categories.

    With `is_typed`, the source could have stored numbers as such, so plain integers are codes
    unless a cell that marks a missing value explains why they are text. Raise `CellError` for a
    cell that is neither a number nor a code.
    """
    if not any(cell[-1].isdigit() or any(map(str.isdigit, cell[:5])) for cell in sample):
        return None
    unit = _infer_unit(text, sample)
    if unit is None:
        return None
    text = strip_cells(text)
    values, is_invalid = parse_number_column(text, unit)
    has_symbol = bool(unit.key)
    is_plain = not has_symbol and not match_cells(text, r"\d[,' \u00a0\u202f]\d").any()
    is_integral = is_plain and not match_cells(text, r"\.").any()
    if is_integral and match_cells(text, PADDED_CODE_PATTERN).any():
        return None
    if is_invalid.any():
        has_few_values = text.n_unique() <= MAX_CATEGORICAL_VALUES
        if (has_few_values and (has_symbol or is_typed)) or _is_code_column(
            text, values, text.filter(is_invalid)
        ):
            return None
        row_index = int(is_invalid.argmax())
        raise make_cell_error(text, row_index, f"{unit.describe_mismatch()}; correct it")
    has_missing_tokens = np.count_nonzero(np.isnan(values)) > text.null_count()
    if is_plain and is_typed and not (has_missing_tokens or has_many_fractions(values)):
        return None
    if not has_symbol and match_cells(text.drop_nulls(), _PHONE_NUMBER_PATTERN).all():
        return None
    return TextNumbers(None if is_plain else unit, values)

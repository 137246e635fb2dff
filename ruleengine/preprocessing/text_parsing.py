"""Parses whole columns of dates or numbers, with the same results as for single values."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.dates import (
    MISSING_DATE_TEXTS,
    MONTH_COUNT,
    DatePart,
    parse_date_fields,
    split_timestamp,
)
from ruleengine.core.spelling import MISSING_TEXTS
from ruleengine.core.units import DIGITS_PATTERNS, PLAIN_NUMBER_PATTERN, Unit, parse_plain_number
from ruleengine.preprocessing.columns import factorize_column
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.fork import can_use_polars_pool
from ruleengine.utils.typing import BoolArray, Float64Array


class ParsedColumn(NamedTuple):
    values: Float64Array  # NaN where a cell is missing or invalid
    is_invalid: BoolArray


def _map_cells(text: pl.Series, function: Callable[[str], str | None]) -> pl.Series:
    """Apply `function` to each cell that is not null, without polars' thread pool."""
    cells = [None if cell is None else function(cell) for cell in text.to_list()]
    return pl.Series(text.name, cells, pl.String)


def strip_cells(text: pl.Series) -> pl.Series:
    return text.str.strip_chars() if can_use_polars_pool() else _map_cells(text, str.strip)


def match_cells(text: pl.Series, pattern: str) -> BoolArray:
    """Return whether each cell contains `pattern`, which must be valid for `re` and polars."""
    if can_use_polars_pool():
        return text.str.contains(pattern).fill_null(False).to_numpy()
    search = re.compile(pattern).search
    return np.array([cell is not None and bool(search(cell)) for cell in text.to_list()], np.bool_)


def _parse_distinct(text: pl.Series, parse_text: Callable[[str], float]) -> ParsedColumn:
    """Call `parse_text` once for each distinct cell. A null gives NaN, and is not invalid."""
    cells, indices = factorize_column(text, text.name)
    values = np.full(len(cells) + 1, np.nan)
    for index, cell in enumerate(cells):
        try:
            values[index] = parse_text(str(cell))
        except ValueError:
            continue
    return ParsedColumn(values[indices], np.isnan(values)[indices] & (indices >= 0))


def _clear_missing(text: pl.Series, parsed: ParsedColumn, tokens: frozenset[str]) -> ParsedColumn:
    """Accept the invalid cells that mark a missing value."""
    indices = np.flatnonzero(parsed.is_invalid)
    if len(indices):
        cells = strip_cells(text.gather(indices))
        if can_use_polars_pool():
            parsed.is_invalid[indices] = ~cells.str.to_lowercase().is_in(list(tokens)).to_numpy()
        else:
            parsed.is_invalid[indices] = [cell.lower() not in tokens for cell in cells.to_list()]
    return parsed


def parse_number_column(text: pl.Series, unit: Unit | None) -> ParsedColumn:
    """Parse the usual spelling with polars, and any other with the scalar parser."""
    text = digits = strip_cells(text)
    parse_text = unit.parse_text if unit else parse_plain_number
    if not can_use_polars_pool():
        return _clear_missing(text, _parse_distinct(text, parse_text), MISSING_TEXTS)
    pattern = PLAIN_NUMBER_PATTERN
    if unit:
        prefix, suffix = map(pl.escape_regex, (unit.prefix, unit.suffix))
        pattern = f"(?:{prefix})?{DIGITS_PATTERNS[unit.decimal]}(?:{suffix})?"
        digits = text.str.strip_prefix(unit.prefix).str.strip_suffix(unit.suffix)
        digits = digits.str.replace_all(unit.separators[-1], "", literal=True)
        digits = digits.str.replace(",", ".", literal=True) if unit.decimal == "," else digits
    is_usual = match_cells(text, f"^{pattern}$")
    values = np.where(is_usual, digits.cast(pl.Float64, strict=False).to_numpy(), np.nan)
    parsed = ParsedColumn(values, np.zeros(len(text), np.bool_))
    indices = np.flatnonzero(np.isnan(values) & text.is_not_null().to_numpy())
    if len(indices):
        values[indices], parsed.is_invalid[indices] = _parse_distinct(
            text.gather(indices), parse_text
        )
    return _clear_missing(text, parsed, MISSING_TEXTS)


def split_timestamp_column(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Apply `split_timestamp` to each cell, since both parts have few distinct values."""
    if not can_use_polars_pool():
        text = _map_cells(text, lambda cell: cell.strip() or None)
        return (
            _map_cells(text, lambda cell: split_timestamp(cell)[0]),
            _map_cells(text, lambda cell: split_timestamp(cell)[1]),
        )
    cell = pl.col("text")
    head = cell.str.splitn(":", 2).struct[0].str.len_chars().cast(pl.Int64)
    has_time = cell.str.contains(":", literal=True)
    time_index = pl.when(has_time).then((head - 2).clip(0)).otherwise(head)
    parts = (
        text.str.strip_chars()
        .replace("", None)
        .to_frame("text")
        .select(date=cell.str.slice(0, time_index), time=cell.str.slice(time_index))
    )
    times = parts["time"]
    if times.str.contains_any([".", ","]).any():
        times = times.str.replace(r"(:[0-9]{2})[.,][0-9]+([^.,0-9]|$)", "${1}${2}")
    return parts["date"].alias(text.name), times


def parse_timestamp_parts(
    text: pl.Series, dates: pl.Series, times: pl.Series, date_format: DatePart
) -> ParsedColumn:
    """Return timestamps, given the result of `split_timestamp_column` for `text`."""
    midnights = _parse_distinct(dates, date_format.parse_date)
    seconds = _parse_distinct(times, date_format.parse_time)
    parsed = ParsedColumn(
        midnights.values + seconds.values, midnights.is_invalid | seconds.is_invalid
    )
    if date_format.time_zone:
        is_utc = _parse_distinct(times, date_format.needs_zone_conversion).values == 1
        is_utc &= ~parsed.is_invalid
        parsed.values[is_utc] = date_format.convert_to_zone(parsed.values[is_utc])
    return _clear_missing(text, parsed, MISSING_DATE_TEXTS)


def find_day_order(dates: pl.Series) -> bool | None:
    """Return whether the day comes first in `dates`, or `None` if none of them shows it."""
    fields = []
    for cell in dates.drop_nulls().unique():
        with suppress(ValueError):
            fields.append(parse_date_fields(cell))
    fields = [item for item in fields if item.is_swappable]
    first_values, last_values = {item.month for item in fields}, {item.year for item in fields}
    day_first_count = sum(item.month > MONTH_COUNT for item in fields)
    month_first_count = sum(item.day > MONTH_COUNT for item in fields)
    if day_first_count == month_first_count:
        return None
    if (
        day_first_count > month_first_count
        and all(item.has_short_year and 0 < item.year % 100 <= 31 for item in fields)
        and len(last_values) > 2 * len(first_values)
    ):
        name = format_value(dates.name)
        raise InputError(
            f"the dates of {name} could have the day or the year first; write them as YYYY-MM-DD",
            dates.name,
        )
    return day_first_count > month_first_count

"""Converts pyarrow tables to polars, which lacks 256-bit decimals and zones such as +05:30."""

import re
from datetime import timedelta
from typing import Any

import polars as pl
lazy import pyarrow as pa  # type: ignore[import-untyped]  # optional

from ruleengine.preprocessing.columns import format_temporal_series

_UTC_OFFSET_PATTERN = re.compile(r"([+-])(\d\d):?(\d\d)")


def convert_pandas_frame(frame: Any) -> pl.DataFrame:
    return convert_arrow_table(pa.Table.from_pandas(frame, preserve_index=False))


def convert_arrow_table(table: Any) -> pl.DataFrame:
    columns = zip(table.column_names, table.columns, strict=True)
    return pl.DataFrame([_convert_column(column).alias(name) for name, column in columns])


def _convert_column(column: Any) -> pl.Series:
    if pa.types.is_nested(column.type):  # only its nulls matter, because no reader accepts a value
        return pl.Series([None, b""]).gather(pl.Series(column.is_valid()).cast(pl.UInt8))
    if pa.types.is_decimal256(column.type):
        return pl.Series(column.cast(pa.string())).cast(pl.Float64)
    if match := _UTC_OFFSET_PATTERN.fullmatch(getattr(column.type, "tz", None) or ""):
        sign, hours, minutes = match.groups()
        offset = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
        local_times = pl.Series(column.cast(pa.timestamp(column.type.unit, "UTC"))) + offset
        text = format_temporal_series(local_times).str.strip_suffix("+00:00")
        return text + f"{sign}{hours}:{minutes}"
    return pl.Series(column)

"""Reader for Parquet, which converts each column to text, numbers, booleans or dates."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import polars as pl

from ruleengine.io.arrow import convert_arrow_table
from ruleengine.io.index_columns import find_unnamed_pandas_indices
from ruleengine.io.limits import check_column_count, check_expansion_ratio
from ruleengine.io.parquet_footer import read_parquet_footer
from ruleengine.io.table import RawTable, SourceInfo, strip_text
from ruleengine.utils.errors import InputError
from ruleengine.utils.imports import import_optional


@contextmanager
def translate_parquet_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a complete Parquet file: {reason}") from None


def open_with_pyarrow(file: IO[bytes], name: str, **options: Any) -> Any:
    parquet = import_optional("pyarrow.parquet", "cluster", f"reading {name}")
    return parquet.ParquetFile(file, **options)


def read_parquet(data: bytes, source: SourceInfo) -> RawTable:
    with translate_parquet_errors(source.name):
        footer = read_parquet_footer(io.BytesIO(data))
        check_column_count(source, footer.column_count)
        cell_count = footer.column_count * footer.row_count
        check_expansion_ratio(source, len(data), max(cell_count, footer.value_count), "cells")
        check_expansion_ratio(source, len(data), footer.uncompressed_bytes, "bytes")
        if not cell_count:
            raise InputError(f"{source} has no rows of data")
        # Text is not expanded yet: cells with the same dictionary entry share its bytes.
        if footer.requires_pyarrow:
            names = open_with_pyarrow(io.BytesIO(data), source.name).schema_arrow.names
            file = open_with_pyarrow(io.BytesIO(data), source.name, read_dictionary=names)
            frame = convert_arrow_table(file.read())
        else:
            frame = pl.read_parquet(data)
        text_bytes = sum(map(_count_text_bytes, frame))
        check_expansion_ratio(source, len(data), text_bytes, "bytes of text")
        return convert_frame_to_table(frame, source, footer.pandas_metadata)


def convert_frame_to_table(
    frame: pl.DataFrame, source: SourceInfo, pandas_metadata: bytes = b""
) -> RawTable:
    columns = {column.name.strip(): _normalize_dtype(column) for column in frame}
    if len(columns) < frame.width:
        raise InputError(f"{source} has columns whose names differ only in spaces")
    return RawTable(
        source,
        {name: column.alias(name) for name, column in columns.items()},
        lambda row_index: row_index + 1,
        is_typed=True,
        non_feature_columns=find_unnamed_pandas_indices(pandas_metadata),
    )


def _count_text_bytes(column: pl.Series) -> int:
    if column.dtype in (pl.Categorical, pl.Enum):
        lengths = column.cat.len_bytes()
    elif column.dtype == pl.String:
        lengths = column.str.len_bytes()
    elif column.dtype == pl.Binary:
        lengths = column.bin.size()
    else:
        return 0
    return int(lengths.cast(pl.Int64).sum())


def _normalize_dtype(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if dtype == pl.Duration:
        return column.dt.total_seconds(fractional=True)
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return strip_text(column.cast(pl.String))
    if dtype.is_decimal() or (dtype.is_float() and dtype != pl.Float64):
        # Casting through text converts the float32 0.1 to the float64 0.1, as CSV would.
        column = column.cast(pl.String).cast(pl.Float64)
    return column.fill_nan(None) if column.dtype.is_float() and column.is_nan().any() else column

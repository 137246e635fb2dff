"""Hive partitioning, in which directories named `column=value` hold the values of a column."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import PurePosixPath
from urllib.parse import unquote

import polars as pl

from ruleengine.core.spelling import normalize_text
from ruleengine.io.table import RawTable, ReadOptions

_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"

type PartitionValues = Mapping[str, str | None]


def is_partition_directory(name: str) -> bool:
    return name.find("=") > 0 and not name.startswith(".")


def parse_partition_values(path: str) -> PartitionValues:
    """Return the values in the `column=value` directories that directly enclose a file.

    >>> parse_partition_values("run=1/data/city=New%20York/year=2024/part-0.parquet")
    {'city': 'New York', 'year': '2024'}
    """
    directories = list(takewhile(is_partition_directory, PurePosixPath(path).parent.parts[::-1]))
    values = {}
    for directory in reversed(directories):
        name, value = (unquote(text).strip() for text in directory.split("=", 1))
        values[name] = None if value in ("", _NULL_VALUE) else value
    return values


def remove_partition_columns(options: ReadOptions, values: PartitionValues) -> ReadOptions:
    """Return `options` with only the columns that the file itself must have."""
    partition_names = set(map(normalize_text, values))
    columns = [name for name in options.columns if normalize_text(name) not in partition_names]
    if len(columns) == len(options.columns):
        return options
    return options._replace(columns=columns, allows_single_column=options.has_header)


def add_partition_columns(table: RawTable, values: PartitionValues) -> RawTable:
    """Append a text column for each of `values`, unless the file stores that column too."""
    columns = {
        name: pl.repeat(value, table.row_count, dtype=pl.String, eager=True).alias(name)
        for name, value in values.items()
        if table.find_column(name) is None
    }
    return replace(table, columns=table.columns | columns, partition_columns=list(columns))

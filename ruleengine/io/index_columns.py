"""Recognizes the row indices that data frame libraries write as columns."""

import re
from dataclasses import replace

import msgspec

from ruleengine.io.table import RawTable

# From pyarrow, Dask and pandas on Spark; then a CSV's unnamed first column in pandas and readr.
_INDEX_NAME_PATTERN = re.compile(
    r"__index_level_\d+__|__null_dask_index__|__natural_order__|Unnamed: 0(\.\d+)*|\.\.\.1|"
)
_DEFAULT_LEVEL_PATTERN = re.compile(r"index|level_\d+")


class _PandasMetadata(msgspec.Struct):
    index_columns: list[object]  # a name, or the description of a range that is not stored


def is_index_name(name: str) -> bool:
    return bool(_INDEX_NAME_PATTERN.fullmatch(name))


def mark_index_columns(table: RawTable) -> RawTable:
    index_names = filter(is_index_name, table.columns)
    return replace(table, non_feature_columns=[*table.non_feature_columns, *index_names])


def find_unnamed_pandas_indices(metadata: bytes) -> list[str]:
    """Return the indices in Parquet's pandas metadata that fastparquet named `index` or alike."""
    try:
        indices = msgspec.json.decode(metadata, type=_PandasMetadata).index_columns
    except msgspec.DecodeError, RecursionError, UnicodeDecodeError:
        return []
    return [
        name for name in indices if isinstance(name, str) and _DEFAULT_LEVEL_PATTERN.fullmatch(name)
    ]

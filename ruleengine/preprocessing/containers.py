"""Converts the `X` that callers pass to an `InputFrame`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from ruleengine.core.scalars import require_distinct
from ruleengine.preprocessing.columns import (
    Column,
    as_column,
    is_bit_string,
    parse_bit_strings,
    try_cast_to_floats,
)
from ruleengine.utils.errors import InputError
from ruleengine.utils.fork import require_polars_pool
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

MAX_SPARSE_CELLS = 1 << 28  # of a sparse matrix, which is expanded to 8 bytes for each cell

_CATEGORICAL_DTYPES = (pl.Categorical, pl.Enum)


@dataclass(frozen=True)
class InputFrame:
    """Columns of equal length, from any supported container."""

    names: list[str] | None  # `None` if the columns are identified only by position
    columns: Sequence[Column] | AnyArray
    row_count: int
    matrix: Float64Array | None = None  # the same data, if the input was one numeric array
    is_bit_encoded: bool = False  # the input was bit strings, to be decoded for each feature
    categorical_indices: Collection[int] = ()  # the columns whose dtype is categorical
    has_integer_names: bool = False  # such names may be positions

    def select_rows(self, selection: Int64Array | slice) -> InputFrame:
        row_count = len(
            range(self.row_count)[selection] if isinstance(selection, slice) else selection
        )
        if self.matrix is not None:
            matrix = self.matrix[selection]
            return replace(self, columns=matrix.T, row_count=row_count, matrix=matrix)
        columns = [column[selection] for column in self.columns]
        return replace(self, columns=columns, row_count=row_count)


def is_dask_frame(data: object) -> bool:
    return hasattr(type(data), "map_partitions")


def make_default_names(column_count: int) -> list[str]:
    return [f"x{index}" for index in range(column_count)]


def format_column_name(name: object) -> str:
    """Return a pandas column label as text. The levels of a MultiIndex are joined by spaces."""
    return " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)


def as_frame(data: Any, required_names: Sequence[str] = ()) -> InputFrame:
    """Convert a table, an array, a dictionary of columns, or a list of rows or bit strings.

    If `data` has all of `required_names`, its other columns may be omitted.
    """
    if isinstance(data, InputFrame):
        return data
    if is_dask_frame(data):
        raise InputError(
            "this method does not accept a Dask frame; compute it, or use its map_partitions"
        )
    if hasattr(data, "iloc") and data.ndim == 2:
        return _convert_pandas_frame(data, required_names)
    if isinstance(data, pl.DataFrame | pl.LazyFrame) or _is_arrow_table(data):
        return _convert_polars_frame(data, required_names)
    if hasattr(data, "toarray"):
        data = _expand_sparse_matrix(data)
    elif field_names := getattr(getattr(data, "dtype", None), "names", None):
        data = {name: data[name] for name in field_names}
    if isinstance(data, Mapping) and all(np.ndim(column) == 1 for column in data.values()):
        return _convert_column_mapping(data)
    if _has_names(data) and required_names:  # one row, such as `X.iloc[0]`
        data = [data]
    if isinstance(data, list | tuple) and data and all(map(_has_names, data)):
        return _convert_records(data, required_names)
    array = np.asarray(as_column(data))
    if array.ndim == 1 and len(array) and is_bit_string(array[0]):
        matrix = parse_bit_strings(array.tolist())
        return InputFrame(None, matrix.T, len(matrix), matrix, is_bit_encoded=True)
    if array.ndim != 2:
        raise InputError(
            f"X must be a table (an array, a frame or a list of equally long rows), not this "
            f"{type(data).__name__} of shape {array.shape}. Reshape your data as rows"
        )
    return InputFrame(None, array.T, len(array), try_cast_to_floats(array))


def _is_arrow_table(data: object) -> bool:
    has_arrow_data = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    return has_arrow_data and hasattr(data, "columns")


def _is_categorical_dtype(dtype: object) -> bool:
    """Return whether a pandas or Arrow dtype is categorical."""
    return str(dtype).startswith(("category", "dictionary<"))


def _has_names(row: Any) -> bool:
    """Return whether `row` is a dictionary, a named tuple or a pandas series with named values."""
    if hasattr(row, "iloc"):
        return len(row) > 0 and isinstance(row.index[0], str | tuple)
    if hasattr(row, "_fields"):  # `itertuples` renames a column that is not an identifier to _1
        return not any(name.startswith("_") for name in row._fields)
    return isinstance(row, Mapping)


def _expand_sparse_matrix(matrix: Any) -> Any:
    if matrix.ndim == 2 and matrix.shape[0] * matrix.shape[1] > MAX_SPARSE_CELLS:
        raise InputError(
            f"the sparse matrix has the shape {matrix.shape}, and the limit is "
            f"{MAX_SPARSE_CELLS:,} cells; pass fewer rows at a time, or categories without one-hot "
            "encoding"
        )
    return matrix.toarray()


def _has_extra_columns(names: Collection[str], required_names: Sequence[str]) -> bool:
    """Return whether `names` is a proper superset of the non-empty `required_names`."""
    return 0 < len(required_names) < len(names) and not set(required_names).difference(names)


def _format_header(header: Iterable[object]) -> list[str]:
    names = list(map(format_column_name, header))
    try:
        require_distinct(names, "column")
    except ValueError as error:
        raise InputError(str(error)) from None
    return names


def _convert_polars_frame(data: Any, required_names: Sequence[str]) -> InputFrame:
    # polars expands an Arrow dictionary of numbers, so record those columns first.
    fields = data.schema if hasattr(data, "num_columns") else ()
    indices = {index for index, field in enumerate(fields) if _is_categorical_dtype(field.type)}
    if not isinstance(data, pl.DataFrame):
        require_polars_pool(f"reading a {type(data).__name__}")
        try:
            data = data.collect() if isinstance(data, pl.LazyFrame) else pl.DataFrame(data)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"X cannot be read: {error}") from None
    if _has_extra_columns(data.columns, required_names):
        columns = list(map(data.get_column, required_names))
        return InputFrame(list(required_names), columns, data.height)
    indices |= {index for index, dtype in enumerate(data.dtypes) if dtype in _CATEGORICAL_DTYPES}
    return InputFrame(data.columns, data.get_columns(), data.height, categorical_indices=indices)


def _convert_pandas_frame(data: Any, required_names: Sequence[str]) -> InputFrame:
    header = data.columns.tolist()
    names = _format_header(header)
    frame = InputFrame(names, (), len(data))
    if all(type(name) is int for name in header):
        is_range = header == list(range(len(header)))
        frame = replace(frame, names=None if is_range else names, has_integer_names=True)
    dtypes = data.dtypes
    if (dtypes == np.float64).all():
        matrix = data.to_numpy()
        return replace(frame, columns=matrix.T, matrix=matrix)
    if frame.names and _has_extra_columns(names, required_names):
        labels = dict(zip(names, header, strict=True))
        columns = [as_column(data[labels[name]]) for name in required_names]
        return InputFrame(list(required_names), columns, len(data))
    return replace(
        frame,
        columns=[as_column(series) for _, series in data.items()],
        categorical_indices={
            index for index, dtype in enumerate(dtypes) if _is_categorical_dtype(dtype)
        },
    )


def _convert_column_mapping(data: Mapping[Any, Any]) -> InputFrame:
    columns = list(map(as_column, data.values()))
    row_counts = set(map(len, columns))
    if len(row_counts) > 1:
        raise InputError(f"the columns of X differ in length: {sorted(row_counts)}")
    return InputFrame(_format_header(data), columns, max(row_counts, default=0))


def _convert_to_dict(row: Any) -> Mapping[str, Any]:
    if type(row) is dict and all(type(key) is str for key in row):
        return row
    if hasattr(row, "_fields"):
        return dict(zip(row._fields, row, strict=True))
    keys, values = (
        (row.index, row.to_numpy(object, na_value=None))
        if hasattr(row, "iloc")
        else (row, row.values())
    )
    return dict(zip(_format_header(keys), values, strict=True))


def _convert_records(rows: Sequence[Any], required_names: Sequence[str]) -> InputFrame:
    is_plain = all(type(row) is dict for row in rows) and _convert_to_dict(rows[0]) is rows[0]
    records = rows if is_plain else list(map(_convert_to_dict, rows))

    def select_common_keys(keys: Iterable[str]) -> list[str]:
        return [key for key in keys if all(key in record for record in records)]

    names = list(required_names)
    if not names or select_common_keys(names) != names:
        names = select_common_keys(records[0])
    columns = [as_column([record[name] for record in records]) for name in names]
    return InputFrame(names, columns, len(records))

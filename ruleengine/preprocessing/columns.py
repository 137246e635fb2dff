"""Converts one input column (NumPy, pandas, polars or bit strings) to numbers or categories."""

import math
from collections.abc import Hashable
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, cast
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from ruleengine.core.features import ContinuousFeature, Feature, is_numeric_feature
from ruleengine.core.scalars import Scalar, get_json_type, make_scalar_key
from ruleengine.core.spelling import choose_spellings
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.fork import can_use_polars_pool, require_polars_pool
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

BIT_CHARACTERS = "01?"  # a bit string has one character for each input; ? is missing

MAX_EXACT_INTEGER = 2**53  # in a float64

_TEXT_TYPES = {str, type(None)}
_EXACT_TYPES = {str, int, bool, type(None)}
_TEXT_LIKE_TYPES = (date, time, np.datetime64, np.str_, float)  # a float may be NaN
# NumPy casts these to float64 faster than polars does.
_NUMPY_CAST_DTYPES = {pl.Float64, pl.Float32, pl.Int64, pl.Int32, pl.Int16, pl.Int8}
_MAX_SORTED_ROWS = 10_000  # up to this length, sorting integers is faster than polars
_POLARS_ROW_THRESHOLD = 100  # up to this length, a Python loop is faster than polars

type Column = AnyArray | pl.Series


class FactorizedColumn(NamedTuple):
    """A dictionary-encoded column."""

    values: list[Scalar]  # the distinct values
    indices: Int64Array  # (row_count,): indices into `values`; -1 if missing


def as_column(data: Any) -> Column:
    """Convert a series, array or list, without NumPy's coercion of `True` to 1 or of 1 to "1"."""
    if isinstance(data, pl.Series):
        return data
    if hasattr(data, "iloc"):
        return _convert_pandas_series(data)
    if np.ma.isMaskedArray(data):
        return np.array(data.tolist(), dtype=object)
    if hasattr(data, "__array__"):
        return np.asarray(data)
    object_array = np.array(data, dtype=object)
    cell_types = set(map(type, object_array.ravel()))
    if cell_types not in ({int}, {float}, {int, float}, {bool}):
        return object_array
    typed_array = np.array(data)
    if cell_types == {int} and typed_array.dtype.kind == "f":  # an integer exceeds int64
        return object_array
    return typed_array


def _convert_pandas_series(series: Any) -> Column:
    if series.ndim > 1 or (isinstance(series.dtype, np.dtype) and series.dtype.kind != "O"):
        return np.asarray(series)
    if series.dtype.name == "category":
        categories = series.dtype.categories
        categories = categories.astype(str) if categories.dtype.name == "interval" else categories
        return np.asarray(np.array([*categories, None], object)[series.array.codes])
    if series.dtype.name.startswith(("period", "interval")):
        series = series.astype(str)
    if series.dtype.kind in "iuf" and series.hasnans:
        floats = np.asarray(series.to_numpy(np.float64, na_value=np.nan))
        if series.dtype.kind == "f" or not (abs(floats) >= MAX_EXACT_INTEGER).any():
            return floats
    return np.asarray(series.to_numpy(object, na_value=None))


def has_numeric_dtype(column: Column) -> bool:
    if isinstance(column, pl.Series):
        return column.dtype.is_numeric()
    return column.dtype.kind in "iuf"


def try_cast_to_floats(column: Column) -> Float64Array | None:
    """Return numbers, or durations in seconds, with NaN for missing; `None` for another dtype."""
    if isinstance(column, pl.Series) and column.dtype == pl.Duration:
        column = column.dt.total_seconds(fractional=True)
    elif isinstance(column, np.ndarray) and column.dtype.kind == "m":
        column = column / np.timedelta64(1, "s")
    if not has_numeric_dtype(column):
        return None
    if not isinstance(column, pl.Series):
        return column.astype(np.float64, copy=False)
    if column.has_nulls() or column.dtype not in _NUMPY_CAST_DTYPES:
        column = column.cast(pl.Float64)
    return column.to_numpy().astype(np.float64, copy=False)


def try_cast_to_timestamps(column: Column) -> Float64Array | None:
    """Return dates without a time zone as whole seconds, or `None` for another dtype."""
    if isinstance(column, pl.Series):
        is_naive = column.dtype in (pl.Date, pl.Datetime) and not getattr(
            column.dtype, "time_zone", None
        )
        if not is_naive:
            return None
        column = column.to_numpy()
    if column.dtype.kind != "M":
        return None
    return np.where(np.isnat(column), np.nan, column.astype("datetime64[s]").astype(np.int64))


def find_time_zone(column: Column) -> ZoneInfo | None:
    """Return the named time zone that all of the timestamps in `column` have, other than UTC."""
    if isinstance(column, pl.Series):
        column = column.drop_nulls().head(1)
    first_cell = next((cell for cell in column if cell is not None), None)
    zone = getattr(first_cell, "tzinfo", None)
    if not isinstance(zone, ZoneInfo) or zone.key in (None, "UTC"):
        return None
    return zone if all(getattr(cell, "tzinfo", zone) is zone for cell in column) else None


def try_cast_to_text(column: Column) -> pl.Series | None:
    """Return text or dates as a series of strings, or `None` if a cell is anything else."""
    if isinstance(column, pl.Series) and column.dtype != pl.Object:
        if column.dtype in (pl.Date, pl.Datetime, pl.Time):
            return format_temporal_series(column)
        is_text = column.dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null)
        return column.cast(pl.String) if is_text else None
    if isinstance(column, np.ndarray) and column.dtype.kind not in "OUTM":
        return None
    is_text_array = isinstance(column, np.ndarray) and column.dtype.kind != "M"
    cells = column.tolist() if is_text_array else list(column)  # type: ignore[union-attr]
    if not set(map(type, cells)) <= _TEXT_TYPES:
        cells = [
            to_scalar(cell, "") if isinstance(cell, _TEXT_LIKE_TYPES) else cell for cell in cells
        ]
        if not set(map(type, cells)) <= _TEXT_TYPES:
            return None
    return pl.Series(cells, dtype=pl.String)


def format_temporal_series(column: pl.Series) -> pl.Series:
    """Format dates and times in ISO form, without the time of a midnight that has no zone."""
    if column.dtype != pl.Datetime:
        return column.cast(pl.String)
    require_polars_pool("formatting a polars Datetime column")
    zone_format = "%:z" if getattr(column.dtype, "time_zone", None) else ""
    return column.dt.to_string(f"%F %T%.f{zone_format}").str.strip_suffix(" 00:00:00")


def _convert_to_array(column: Column) -> AnyArray:
    return np.asarray(column if isinstance(column, np.ndarray) else as_column(column.to_list()))


def concatenate_columns(first: Column, second: Column) -> Column:
    """Concatenate two columns, preserving the type of each cell."""
    arrays = [_convert_to_array(first), _convert_to_array(second)]
    dtype_kinds = {array.dtype.kind for array in arrays}
    is_compatible = len(dtype_kinds) == 1 or dtype_kinds == {"i", "f"}
    return np.concatenate(arrays if is_compatible else [array.astype(object) for array in arrays])


def serialize_column(column: Column) -> AnyArray:
    """Return `column` in built-in and NumPy types, with the cells of `concatenate_columns`."""
    array = _convert_to_array(column)
    if array.dtype != object:
        return array
    return np.fromiter(
        (float(cell) if isinstance(cell, Decimal) else cell for cell in array), object
    )


def factorize_column(column: Column, name: str) -> FactorizedColumn:
    """Dictionary-encode `column`, with values sorted within each type. `name` is for errors."""
    if (
        isinstance(column, np.ndarray)
        and column.dtype.kind in "iu"
        and len(column) <= _MAX_SORTED_ROWS
    ):
        integers, integer_indices = np.unique(column, return_inverse=True)
        return FactorizedColumn(integers.tolist(), integer_indices)
    if len(column) <= _POLARS_ROW_THRESHOLD or not can_use_polars_pool():
        return _factorize_objects(list(column), name)
    if (text := try_cast_to_text(column)) is not None:
        column = text
    elif not isinstance(column, pl.Series):
        if column.dtype.kind not in "iufb":
            return _factorize_objects(list(column), name)
        column = pl.Series(column)
    elif column.dtype in (pl.Object, pl.Duration):
        return _factorize_objects(column.to_list(), name)
    if column.dtype.is_float() or column.dtype.is_decimal():
        column = column.cast(pl.Float64).fill_nan(None)
    elif not (column.dtype.is_integer() or column.dtype in (pl.String, pl.Boolean)):
        raise _make_column_type_error(name, str(column.dtype))
    values = column.drop_nulls().unique().sort()
    if column.dtype == pl.String:
        indices = column.cast(pl.Enum(values)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
    else:
        indices = np.searchsorted(values.to_numpy(), column.fill_null(strategy="zero").to_numpy())
        indices = np.where(column.is_null().to_numpy(), -1, indices)
    return FactorizedColumn(values.to_list(), indices)


def merge_spellings(column: FactorizedColumn) -> FactorizedColumn:
    """Merge the strings that differ only in spelling into their most frequent spelling."""
    values, indices = column
    text_indices = [index for index, value in enumerate(values) if isinstance(value, str)]
    if len(text_indices) < 2:
        return column
    counts = np.bincount(indices + 1, minlength=len(values) + 1)[1:][text_indices]
    spellings = choose_spellings([str(values[index]) for index in text_indices], counts.tolist())
    if len(set(spellings.values())) == len(spellings):
        return column
    merged = _factorize_objects(
        [spellings[value] if isinstance(value, str) else value for value in values], ""
    )
    return FactorizedColumn(merged.values, np.append(merged.indices, -1)[indices])


def _factorize_objects(cells: list[Any], name: str) -> FactorizedColumn:
    scalars = [to_scalar(cell, name) for cell in cells]
    value_by_key = {make_scalar_key(scalar): scalar for scalar in scalars if scalar is not None}
    values = sorted(value_by_key.values(), key=lambda value: (get_json_type(value), value))
    index_by_key: dict[Hashable, int] = {
        make_scalar_key(value): index for index, value in enumerate(values)
    }
    indices = [
        -1 if scalar is None else index_by_key[make_scalar_key(scalar)] for scalar in scalars
    ]
    return FactorizedColumn(values, np.array(indices, np.int64))


def to_scalar(cell: Any, name: str) -> Scalar | None:
    """Convert a cell of column `name` to a built-in scalar, or to `None` if it is missing.

    A date or time becomes ISO text, and a duration becomes seconds.
    """
    if type(cell) in _EXACT_TYPES:
        return cast(Scalar | None, cell)
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]").item()
    elif isinstance(cell, np.number | np.bool_ | np.str_):
        cell = cell.item()
    if isinstance(cell, Decimal):
        cell = float(cell)
    elif isinstance(cell, timedelta):
        cell = cell.total_seconds()
    elif type(cell).__name__ in ("NaTType", "NAType"):
        return None
    elif isinstance(cell, date | time):
        cell = str(cell).removesuffix(" 00:00:00")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return None
    if not isinstance(cell, str | int | float):
        raise _make_column_type_error(name, type(cell).__name__)
    return cell


def _make_column_type_error(name: str, type_name: str) -> InputError:
    # scikit-learn's estimator checks require this prefix.
    prefix = "Complex data not supported: " if type_name == "complex" else ""
    return InputError(
        f"{prefix}column {format_value(name)} holds {type_name} values; convert them to real "
        "numbers or text",
        name,
    )


def is_bit_string(text: object) -> bool:
    return isinstance(text, str) and not text.strip(BIT_CHARACTERS)


def parse_bit_strings(texts: list[str]) -> Float64Array:
    """Parse bit strings of equal length into rows of 0, 1 and NaN."""
    bit_count = len(texts[0])
    has_equal_lengths = all(isinstance(text, str) and len(text) == bit_count for text in texts)
    data = "".join(texts).encode("ascii", "backslashreplace") if has_equal_lengths else b""
    if not has_equal_lengths or data.translate(None, BIT_CHARACTERS.encode()):
        row_index = next(
            index
            for index, text in enumerate(texts)
            if not is_bit_string(text) or len(text) != bit_count
        )
        raise InputError(
            f"row {row_index} must be a string of {bit_count} 0s, 1s and ?s, "
            f"not {format_value(texts[row_index])}"
        )
    digits = np.frombuffer(data, np.uint8).reshape(len(texts), bit_count) - ord("0")
    return np.where(digits > 1, np.nan, digits)


def get_binary_values(feature: Feature) -> tuple[Scalar, Scalar] | None:
    """Return the values that the bits 0 and 1 encode, or `None` if `feature` is not binary.

    Two categories other than 0 and 1 are encoded in sorted order.
    """
    if isinstance(feature, ContinuousFeature):
        return (0, 1) if feature.low >= 0 and feature.high <= 1 else None
    categories = feature.categories
    if categories and all(category in (0, 1) for category in categories):
        return (False, True) if isinstance(categories[0], bool) else (0, 1)
    if len(categories) != 2:
        return None
    low, high = sorted(categories, key=lambda value: (get_json_type(value), value))
    return low, high


def require_bit_values(feature: Feature) -> tuple[Scalar, Scalar, None]:
    """Return the value for each of `BIT_CHARACTERS`; raise `InputError` if it is not binary."""
    values = get_binary_values(feature)
    if values is None:
        raise InputError(
            f"feature {format_value(feature.name)} is not binary, so features cannot be a string "
            "of 0s and 1s",
            "features",
        )
    return (*values, None)


def decode_bit_column(bits: Float64Array, feature: Feature) -> AnyArray:
    """Convert a column of 0, 1 and NaN to the values of `feature`."""
    values = require_bit_values(feature)
    if values[:2] == (0, 1) and is_numeric_feature(feature):
        return bits
    return np.array(values, object)[np.nan_to_num(bits, nan=2).astype(np.int64)]

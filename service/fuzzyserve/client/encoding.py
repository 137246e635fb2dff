"""Encodes examples as JSON. It accepts NumPy, pandas and polars values without importing them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import batched, zip_longest
from typing import Any
from urllib.parse import quote

from msgspec import Raw
from msgspec.json import encode

from ruleengine.utils.errors import format_value

# Values by name, values in training order, or a bit string. Includes NumPy rows and pandas Series.
type FeatureValues = Mapping[str, Any] | Iterable[Any] | str

_FEEDBACK_BATCH_SIZE = 1000
_JSON_SCALAR_TYPES = frozenset((str, int, bool, type(None)))
# The server rejects this number. msgspec would encode infinity as null, which means missing.
_INFINITY_LITERAL = Raw(b"1e999")


def to_json_value(value: Any) -> Any:
    """Convert `value` to JSON types. NaN, NA and NaT become `None`."""
    if type(value) in _JSON_SCALAR_TYPES:
        return value
    if isinstance(value, float | Decimal):
        number = float(value)
        if math.isfinite(number):
            return number
        return None if math.isnan(number) else _INFINITY_LITERAL
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if isinstance(value, Mapping):
        return {to_json_value(key): to_json_value(item) for key, item in value.items()}
    if hasattr(value, "iloc") and value.ndim == 1:
        return _convert_row(_build_pandas_row(list(value.index), value.tolist()))
    if hasattr(value, "tolist") and type(builtin_value := value.tolist()) is not type(value):
        return to_json_value(builtin_value)
    if hasattr(value, "to_list"):
        return to_json_value(value.to_list())
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Enum):
        return to_json_value(value.value)
    raise TypeError(f"{format_value(value)} is not text, a number, true, false or missing")


def _convert_row(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {to_json_value(name): _convert_cell(cell) for name, cell in row.items()}
    if hasattr(row, "_fields") and not any(name.startswith("_") for name in row._fields):
        return _convert_row(row._asdict())
    if isinstance(row, list | tuple):
        return list(map(_convert_cell, row))
    if type(row).__name__ == "ndarray":
        return _convert_row(row.tolist())
    return to_json_value(row)


def _convert_cell(value: Any) -> Any:
    """Convert a cell to JSON types.

    An unsupported value becomes an object. The server rejects that only if the model uses the
    column.
    """
    if type(value) in _JSON_SCALAR_TYPES:
        return value
    if type(value).__name__ in ("datetime64", "timedelta64"):  # nanoseconds would become integers
        value = value.astype(f"{value.dtype.kind}8[us]").item()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, date | time):
        return None if value != value else value.isoformat()  # NaT differs from itself
    try:
        return to_json_value(value)
    except TypeError:
        return {type(value).__name__: str(value)}


def _build_pandas_row(names: list[Any], values: Iterable[Any]) -> FeatureValues:
    """Return `values` by name, or by position if no name is a string, as for a wrapped array."""
    if not any(isinstance(name, str) for name in names):
        return values
    row = dict(zip(map(str, names), values, strict=True))
    if len(row) < len(names):
        duplicate_name, _ = Counter(map(str, names)).most_common(1)[0]
        raise ValueError(f"several columns are named {format_value(duplicate_name)}")
    return row


def _iter_rows(rows: Any) -> Any:
    """Return an iterator over `rows`. Iterating a frame or a mapping would yield its columns."""
    if hasattr(rows, "iter_rows"):
        return rows.iter_rows(named=True)
    if hasattr(rows, "itertuples"):
        names = list(rows.columns)
        return (_build_pandas_row(names, row) for row in rows.itertuples(index=False, name=None))
    if hasattr(rows, "to_pylist"):  # Arrow
        return iter(rows.to_pylist())
    if isinstance(rows, Mapping | str):
        raise TypeError("rows must be several examples; put a single one in a list")
    return iter(rows)


def encode_example(features: FeatureValues, identifier: object = None) -> bytes:
    if identifier is None:
        return encode({"features": _convert_row(features)})
    return encode({"id": _convert_id(identifier), "features": _convert_row(features)})


def _convert_id(identifier: object) -> object:
    """Convert an id to JSON types. A UUID or date is sent as text."""
    try:
        return to_json_value(identifier)
    except TypeError:
        return str(identifier)


def encode_id_segment(identifier: object) -> str:
    """Encode an id as one segment of a URL path."""
    # httpx would resolve the segments "." and "..".
    return quote(str(_convert_id(identifier)), safe="").replace(".", "%2E")


def encode_feedback_bodies(ids: Iterable[object], classes: Iterable[object]) -> list[bytes]:
    """Return NDJSON request bodies, each within the server's limits."""
    _validate_column(ids, "ids")
    _validate_column(classes, "classes")
    lines = (
        encode({"id": _convert_id(identifier), "class": to_json_value(class_value)}) + b"\n"
        for identifier, class_value in _zip_equal_length(ids, classes, "classes")
    )
    return list(map(b"".join, batched(lines, _FEEDBACK_BATCH_SIZE, strict=False)))


def encode_example_lines(
    rows: Iterable[FeatureValues], ids: Iterable[object] | None
) -> Iterator[bytes]:
    if ids is None:
        return (encode_example(row) + b"\n" for row in _iter_rows(rows))
    return (encode_example(*pair) + b"\n" for pair in _zip_rows_with_column(rows, ids, "ids"))


def encode_labeled_lines(
    rows: Iterable[FeatureValues],
    classes: Iterable[object],
    weights: Iterable[object] | None = None,
) -> bytes:
    examples = [
        {"features": _convert_row(row), "class": to_json_value(class_value)}
        for row, class_value in _zip_rows_with_column(rows, classes, "classes")
    ]
    if weights is not None:
        for example, weight in _zip_equal_length(examples, weights, "weights"):
            example["weight"] = to_json_value(weight)
    return b"".join(encode(example) + b"\n" for example in examples)


def _zip_rows_with_column(
    rows: Any, column: Iterable[object], parameter_name: str
) -> Iterator[tuple[FeatureValues, object]]:
    _validate_column(column, parameter_name)
    return _zip_equal_length(_iter_rows(rows), column, parameter_name)


def _validate_column(column: Iterable[object], parameter_name: str) -> None:
    if isinstance(column, str):
        raise TypeError(
            f"{parameter_name} must have one value for each row; put a single one in a list"
        )
    if isinstance(column, Mapping) or hasattr(column, "columns"):  # these iterate over names
        raise TypeError(f"{parameter_name} must be one column, not a table or a dictionary")


def _zip_equal_length[Row](
    rows: Iterable[Row], column: Iterable[object], parameter_name: str
) -> Iterator[tuple[Row, object]]:
    end: Any = object()
    for row, value in zip_longest(rows, column, fillvalue=end):
        if row is end or value is end:
            comparison = "longer" if row is end else "shorter"
            raise ValueError(
                f"{parameter_name} must have one value for each row, but is {comparison}"
            )
        yield row, value

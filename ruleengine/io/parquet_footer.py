"""Reads the sizes and annotations in a Parquet footer, which polars does not expose."""

import base64
import io
import re
from typing import IO, Any, NamedTuple

# Type codes of Thrift's compact protocol, in which a Parquet footer is encoded.
_TYPE_TRUE = 1
_TYPE_FALSE = 2
_TYPE_BYTE = 3
_TYPE_I16 = 4
_TYPE_I32 = 5
_TYPE_I64 = 6
_TYPE_DOUBLE = 7
_TYPE_BINARY = 8
_TYPE_LIST = 9
_TYPE_SET = 10
_TYPE_STRUCT = 12
_FIXED_SIZES = {_TYPE_TRUE: 1, _TYPE_FALSE: 1, _TYPE_BYTE: 1, _TYPE_DOUBLE: 8}
_LONG_LIST_SIZE = 15  # as a list's size, means that the actual size follows as a varint

# Field ids from parquet.thrift.
_SCHEMA_FIELD = 2
_ROW_COUNT_FIELD = 3
_ROW_GROUPS_FIELD = 4
_KEY_VALUES_FIELD = 5
_KEY_FIELD = 1
_VALUE_FIELD = 2
_CHILD_COUNT_FIELD = 5
_PRECISION_FIELD = 8
_COLUMNS_FIELD = 1
_METADATA_FIELD = 3
_VALUE_COUNT_FIELD = 5
_UNCOMPRESSED_SIZE_FIELD = 6

_MAGIC = b"PAR1"
_MAX_POLARS_PRECISION = 38
# A zone in Arrow's serialized schema, after its length, that is not a whole number of hours.
_FRACTIONAL_OFFSET_PATTERN = re.compile(rb"[\x05\x06]\0{3}[+-]\d\d:?(?!00)\d\d\0")


class ParquetFooter(NamedTuple):
    row_count: int
    column_count: int
    value_count: int  # including list elements
    uncompressed_bytes: int
    pandas_metadata: bytes
    requires_pyarrow: bool  # whether a column has a type on which polars panics


def read_parquet_footer(file: IO[bytes]) -> ParquetFooter:
    """Read the footer of a seekable file, or raise `OSError`.

    This parses the footer itself, because pyarrow is a large dependency.
    """
    try:
        file.seek(-8, io.SEEK_END)
        footer_bytes = int.from_bytes(file.read(4), "little")
        if file.read() != _MAGIC:
            raise OSError(f"it does not end with {_MAGIC.decode()}")
        file.seek(-8 - footer_bytes, io.SEEK_END)
        footer = _read_struct(io.BytesIO(file.read(footer_bytes)))
        column_metadata = [
            column[_METADATA_FIELD]
            for row_group in footer[_ROW_GROUPS_FIELD]
            for column in row_group[_COLUMNS_FIELD]
        ]
        annotations = {
            pair[_KEY_FIELD]: pair.get(_VALUE_FIELD, b"")
            for pair in footer.get(_KEY_VALUES_FIELD, [])
        }
        arrow_schema = base64.b64decode(annotations.get(b"ARROW:schema", b""))
        schema = footer[_SCHEMA_FIELD]
        precision = max(element.get(_PRECISION_FIELD, 0) for element in schema)
        return ParquetFooter(
            sum(abs(row_group[_ROW_COUNT_FIELD]) for row_group in footer[_ROW_GROUPS_FIELD]),
            abs(schema[0].get(_CHILD_COUNT_FIELD, 0)),
            sum(abs(metadata[_VALUE_COUNT_FIELD]) for metadata in column_metadata),
            sum(abs(metadata[_UNCOMPRESSED_SIZE_FIELD]) for metadata in column_metadata),
            bytes(annotations.get(b"pandas", b"")),
            precision > _MAX_POLARS_PRECISION
            or bool(_FRACTIONAL_OFFSET_PATTERN.search(arrow_schema)),
        )
    except LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError:
        raise OSError("its footer cannot be read") from None


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise OverflowError


def _read_value(stream: io.BytesIO, type_code: int) -> Any:
    if type_code in (_TYPE_I16, _TYPE_I32, _TYPE_I64):
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if type_code == _TYPE_STRUCT:
        return _read_struct(stream)
    if type_code in (_TYPE_LIST, _TYPE_SET):
        element_count, element_type = divmod(stream.read(1)[0], 16)
        if element_count == _LONG_LIST_SIZE:
            element_count = _read_varint(stream)
        return [_read_value(stream, element_type) for _ in range(element_count)]
    if type_code == _TYPE_BINARY:
        return stream.read(_read_varint(stream))
    # These values are only skipped. The subscript raises at the end of the stream.
    return stream.read(_FIXED_SIZES[type_code])[0]


def _read_struct(stream: io.BytesIO) -> dict[int, Any]:
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := stream.read(1)[0]:
        id_delta, type_code = divmod(field_header, 16)
        field_id = field_id + id_delta if id_delta else _read_value(stream, _TYPE_I16)
        if type_code in (_TYPE_TRUE, _TYPE_FALSE):
            fields[field_id] = type_code == _TYPE_TRUE
        else:
            fields[field_id] = _read_value(stream, type_code)
    return fields

"""Readers for NDJSON and JSON arrays.

Each record is a flat object, or an example in the service's request format.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import batched, chain, islice
from typing import Any

import msgspec
import polars as pl

from ruleengine.core.spelling import normalize_text
from ruleengine.io.byte_scan import count_byte
from ruleengine.io.json_constants import replace_json_constants
from ruleengine.io.json_typed import TypedLineDecoder
from ruleengine.io.limits import check_column_count, check_expansion_ratio
from ruleengine.io.table import RawTable, SourceInfo, concatenate_series, make_series, strip_text
from ruleengine.preprocessing.containers import make_default_names
from ruleengine.utils.errors import InputError

_RECORD_BATCH_SIZE = 2000
_MIN_BLOCK_BYTES = 1 << 20
_BLOCK_BYTES_PER_COLUMN = 1 << 12  # amortizes the fixed cost of each column
_FLAT_SHAPE = "no object or array of features"
_NESTING_MESSAGE = "the JSON is nested too deeply"
_BYTE_OFFSET_PATTERN = re.compile(r"\(byte (\d+)\)")
_STRICT_DECODER = msgspec.json.Decoder()
_OVERFLOW_DECODER = msgspec.json.Decoder(float_hook=float)  # parses 1e999 as infinity

type _NumberedRecord = tuple[int, bytes | msgspec.Raw]  # its line, or its position in an array


class _TableBuilder:
    """Decodes records, and collects their values by key."""

    def __init__(self, source: SourceInfo, file_bytes: int) -> None:
        self._source = source
        self._file_bytes = file_bytes
        self._shape: str | None = None
        self._positional_columns: list[str] = []
        self._outer_keys: set[str] = set()  # keys that occur outside "features"
        self._record_numbers: list[Sequence[int]] = []
        self._row_count = 0
        self._chunks_by_name: dict[str, list[pl.Series]] = {}

    @property
    def column_count(self) -> int:
        return len(self._chunks_by_name)

    def get_flat_dtypes(self) -> dict[str, pl.DataType]:
        """Return the dtypes of the latest records, or none if those are not flat objects."""
        if self._shape != _FLAT_SHAPE:
            return {}
        return {name: chunks[-1].dtype for name, chunks in self._chunks_by_name.items()}

    def add_records(self, records: Iterable[_NumberedRecord]) -> None:
        for batch in batched(records, _RECORD_BATCH_SIZE, strict=False):
            rows = [self._decode_record(*record) for record in batch]
            for name in dict.fromkeys(chain.from_iterable(rows)):
                if name not in self._chunks_by_name:
                    nulls = pl.Series(dtype=pl.Null).extend_constant(None, self._row_count)
                    self._chunks_by_name[name] = [nulls]
            columns = (
                make_series([row.get(name) for row in rows]) for name in self._chunks_by_name
            )
            self.add_columns(columns, [record_number for record_number, _ in batch])

    def add_columns(self, columns: Iterable[pl.Series], record_numbers: Sequence[int]) -> None:
        """Append a chunk to every column. `columns` is consumed only after the size checks."""
        self._row_count += len(record_numbers)
        self._record_numbers.append(record_numbers)
        check_column_count(self._source, self.column_count)
        cell_count = self.column_count * self._row_count
        check_expansion_ratio(self._source, self._file_bytes, cell_count, "cells")
        for chunks, column in zip(self._chunks_by_name.values(), columns, strict=True):
            chunks.append(column)

    def build_table(self) -> RawTable:
        if not self._chunks_by_name:
            raise InputError(f"{self._source} has no rows of data")
        columns = _merge_equivalent_keys(
            {name: concatenate_series(chunks) for name, chunks in self._chunks_by_name.items()}
        )
        record_numbers = self._record_numbers
        return RawTable(
            self._source,
            {
                name: (strip_text(column) if column.dtype == pl.String else column).alias(name)
                for name, column in columns.items()
            },
            lambda row_index: next(islice(chain.from_iterable(record_numbers), row_index, None)),
            is_typed=True,
            positional_columns=self._positional_columns,
            non_feature_columns=list(self._outer_keys),
        )

    def _decode_record(self, record_number: int, text: bytes | msgspec.Raw) -> dict[str, Any]:
        try:
            try:
                document = _STRICT_DECODER.decode(text)
            except msgspec.DecodeError:
                document = _OVERFLOW_DECODER.decode(text)
            return self._flatten_object(document)
        except RecursionError:
            raise self._source.make_error(record_number, None, _NESTING_MESSAGE) from None
        except msgspec.DecodeError as error:
            message = f"{error}; {self._describe_expected_record()}"
            raise self._source.make_error(record_number, None, message) from None
        except InputError as error:
            raise self._source.make_error(record_number, error.field, str(error)) from None

    def _describe_expected_record(self) -> str:
        example = '{"size": 1.5, "colour": "red"}'
        return f"each {self._source.unit} must be one JSON object, such as {example}"

    def _flatten_object(self, document: object) -> dict[str, Any]:
        if not isinstance(document, dict):
            raise InputError(self._describe_expected_record())
        features = document.get("features")
        if isinstance(features, list):
            self._require_shape(f"an array of {len(features)} features")
            self._positional_columns = self._positional_columns or make_default_names(len(features))
            features = dict(zip(self._positional_columns, features, strict=True))
        elif isinstance(features, dict):
            self._require_shape("an object of features")
        else:
            self._require_shape(_FLAT_SHAPE)
            return document
        del document["features"]
        for key, outer_value in document.items():
            if key not in features:
                self._outer_keys.add(key)
            elif features[key] != outer_value:
                raise InputError("the key has different values inside and outside 'features'", key)
        return {**features, **document}

    def _require_shape(self, shape: str) -> None:
        self._shape = self._shape or shape
        if shape != self._shape:
            raise InputError(
                f"this {self._source.unit} has {shape}, but the first has {self._shape}"
            )


def read_ndjson(text: bytes, source: SourceInfo) -> RawTable:
    builder = _TableBuilder(source, len(text))
    typed_decoder = TypedLineDecoder({})
    first_line = 1
    start = 0
    while start < len(text):
        block_bytes = max(_MIN_BLOCK_BYTES, _BLOCK_BYTES_PER_COLUMN * builder.column_count)
        stop = text.find(b"\n", start + block_bytes) + 1 or len(text)
        block = text[start:stop]
        line_count = count_byte(block, b"\n") + (not block.endswith(b"\n"))
        if columns := typed_decoder.try_decode_columns(block, line_count):
            builder.add_columns(columns, range(first_line, first_line + line_count))
        else:
            lines = enumerate(io.BytesIO(replace_json_constants(block)), first_line)
            builder.add_records(record for record in lines if not record[1].isspace())
            if stop < len(text):
                typed_decoder = TypedLineDecoder(builder.get_flat_dtypes())
        first_line += line_count
        start = stop
    return builder.build_table()


def read_json_array(text: bytes, source: SourceInfo) -> RawTable:
    text = replace_json_constants(text)
    try:
        records = msgspec.json.decode(text, type=list[msgspec.Raw])
    except RecursionError:
        raise InputError(f"{source}: {_NESTING_MESSAGE}") from None
    except msgspec.DecodeError as error:
        match = _BYTE_OFFSET_PATTERN.search(str(error))
        offset = int(match[1]) if match else len(text.rstrip())
        message = f"{error}; the file must be one JSON array of objects, or one object on each line"
        raise source.make_error(text.count(b"\n", 0, offset) + 1, None, message) from None
    builder = _TableBuilder(source._replace(unit="record"), len(text))
    builder.add_records(enumerate(records, 1))
    return builder.build_table()


def _merge_equivalent_keys(columns: dict[str, pl.Series]) -> dict[str, pl.Series]:
    """Merge columns whose names differ only in case or spacing, unless a row has values in both."""
    spellings = defaultdict(list)
    for name in columns:
        spellings[normalize_text(name)].append(name)
    for names in spellings.values():
        if len(names) == 1:
            continue
        rows = zip(*(columns[name].to_list() for name in names), strict=True)
        non_null_rows = [[cell for cell in row if cell is not None] for row in rows]
        if max(map(len, non_null_rows)) <= 1:
            columns[names[0]] = make_series([row[0] if row else None for row in non_null_rows])
            for name in names[1:]:
                del columns[name]
    return columns

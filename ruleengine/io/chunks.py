"""Chunks of data files. The regular readers parse each chunk as an independent small file."""

import io
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

import polars as pl

from ruleengine.io.arrow import convert_arrow_table
from ruleengine.io.compression import is_compressed, open_content
from ruleengine.io.csv import CsvLayout, read_with_layout
from ruleengine.io.formats import apply_file_conventions, read_whole_file
from ruleengine.io.json_records import read_ndjson
from ruleengine.io.parquet import (
    convert_frame_to_table,
    open_with_pyarrow,
    translate_parquet_errors,
)
from ruleengine.io.paths import FileLocation
from ruleengine.io.table import DEFAULT_ENCODING, RawTable, ReadOptions, SourceInfo, TableSource
from ruleengine.io.text_encoding import Utf8Transcoder, normalize_utf8
from ruleengine.utils.errors import InputError

_SKIP_BLOCK_BYTES = 1 << 22

_thread_local = threading.local()


class FileChunk(TableSource, Protocol):
    def get_line_source(self) -> FileChunk | None:
        """Return a lightweight chunk that can be read again to find the line number of a row.

        Return `None` if line numbers follow directly from row indices.
        """


@dataclass(frozen=True)
class WholeFileChunk:
    location: FileLocation

    def read_table(self, options: ReadOptions) -> RawTable:
        return read_whole_file(self.location, options)

    def get_line_source(self) -> FileChunk:
        return self


class _SequentialText:
    """Decompressed or transcoded text, which stays open between chunks because it cannot seek."""

    def __init__(self, location: FileLocation, split_id: str) -> None:
        self.split_id = split_id
        self.offset = 0
        stack = ExitStack()
        self._stream = stack.enter_context(open_utf8_text(location))
        weakref.finalize(self, stack.close)

    def read_range(self, start: int, stop: int) -> bytes:
        for offset in range(self.offset, start, _SKIP_BLOCK_BYTES):
            self._stream.read(min(_SKIP_BLOCK_BYTES, start - offset))
        self.offset = stop
        return self._stream.read(stop - start)


@dataclass(frozen=True)
class TextChunk:
    """Complete rows of CSV or NDJSON between two byte offsets of the file's UTF-8 text."""

    location: FileLocation
    split_id: str  # unique to one call of `split_file`
    start: int
    stop: int
    line_offset: int
    preamble: bytes = b""  # the header and the lines above it
    layout: CsvLayout | None = None  # `None` for NDJSON

    def _get_sequential_text(self) -> _SequentialText:
        cached: _SequentialText | None = getattr(_thread_local, "text", None)
        if cached is None or cached.split_id != self.split_id or cached.offset > self.start:
            cached = _thread_local.text = _SequentialText(self.location, self.split_id)
        return cached

    def _read_bytes(self) -> bytes:
        if is_compressed(self.location.name) or self.location.encoding != DEFAULT_ENCODING:
            data = self._get_sequential_text().read_range(self.start, self.stop)
        else:
            with self.location.open_binary() as file:
                file.seek(self.start)
                data = file.read(self.stop - self.start)
        if len(data) < self.stop - self.start:
            raise InputError(f"{self.location.name} has changed while it was read")
        return data

    def read_table(self, options: ReadOptions) -> RawTable:
        source = SourceInfo(self.location.name, line_offset=self.line_offset)
        text = normalize_utf8(self.preamble + self._read_bytes(), source)
        if self.layout:
            return apply_file_conventions(
                read_with_layout(text, source, *self.layout), self.location
            )
        table = apply_file_conventions(read_ndjson(text, source), self.location)
        # `split_file` has checked that a key absent from this chunk occurs in another.
        return add_null_columns(table, find_absent_keys(table, options.columns))

    def get_line_source(self) -> FileChunk:
        return self


@dataclass(frozen=True)
class ParquetChunk:
    """The rows of a Parquet file from index `start` up to `stop`."""

    location: FileLocation
    start: int
    stop: int
    requires_pyarrow: bool
    pandas_metadata: bytes

    def _read_frame(self) -> pl.DataFrame:
        # polars would download all of a file that only fsspec can open.
        if self.location.is_local and not self.requires_pyarrow:
            frame = pl.scan_parquet(self.location.address, glob=False, hive_partitioning=False)
            return frame[self.start : self.stop].collect()
        with self.location.open_binary() as stream:
            file = open_with_pyarrow(stream, self.location.name)
            frames = []
            group_start = 0
            for group_index in range(file.num_row_groups):
                group_stop = group_start + file.metadata.row_group(group_index).num_rows
                if group_start < self.stop and group_stop > self.start:
                    row_range = slice(max(0, self.start - group_start), self.stop - group_start)
                    frames.append(convert_arrow_table(file.read_row_group(group_index)[row_range]))
                group_start = group_stop
        return pl.concat(frames)

    def read_table(self, options: ReadOptions) -> RawTable:
        source = SourceInfo(self.location.name, "row", line_offset=self.start)
        with translate_parquet_errors(source.name):
            table = convert_frame_to_table(self._read_frame(), source, self.pandas_metadata)
        return apply_file_conventions(table, self.location)

    def get_line_source(self) -> None:
        return None


@contextmanager
def open_utf8_text(location: FileLocation) -> Iterator[io.Reader[bytes]]:
    with location.open_binary() as file, open_content(file, location.name) as (_, stream):
        if location.encoding == DEFAULT_ENCODING:
            yield stream
        else:
            yield Utf8Transcoder(stream, SourceInfo(location.name), location.encoding)


def find_absent_keys(table: RawTable, keys: Iterable[str]) -> list[str]:
    """Return the `keys` that an NDJSON table lacks. Positional features match any key."""
    return [key for key in keys if not (table.positional_columns or table.find_column(key))]


def add_null_columns(table: RawTable, names: list[str]) -> RawTable:
    nulls = pl.Series(dtype=pl.Null).extend_constant(None, table.row_count)
    return replace(table, columns=table.columns | {name: nulls.alias(name) for name in names})

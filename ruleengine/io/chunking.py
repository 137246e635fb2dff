"""Decides whether data files fit in memory, and splits them into chunks.

Chunk boundaries depend only on the file and the chunk size, not on the workers that read them.
"""

import io
import os
import re
import resource
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ruleengine.io.chunks import (
    FileChunk,
    ParquetChunk,
    TextChunk,
    WholeFileChunk,
    find_absent_keys,
    open_utf8_text,
)
from ruleengine.io.compression import is_compressed, open_content
from ruleengine.io.csv import SEPARATORS, require_layout
from ruleengine.io.formats import FORMAT_DETECTION_BYTES, detect_format
from ruleengine.io.hive import remove_partition_columns
from ruleengine.io.limits import check_column_count
from ruleengine.io.parquet import translate_parquet_errors
from ruleengine.io.parquet_footer import ParquetFooter, read_parquet_footer
from ruleengine.io.paths import FileLocation
from ruleengine.io.table import ReadOptions, SourceInfo
from ruleengine.io.text_encoding import normalize_utf8
from ruleengine.utils.errors import InputError

DEFAULT_CHUNK_BYTES = 16 << 20  # of text, or of Parquet cells as float64

_MAX_ROW_BYTES = 64 << 20
_BLANK_PATTERN = re.compile(rf"[\s{SEPARATORS}]*+".encode())

_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Peak memory use while a file is read and a model is fitted to it.
_PEAK_BYTES_PER_CELL = 48
_PEAK_BYTES_PER_TEXT_BYTE = 3
_SAMPLE_BYTES = 1 << 20
_SAMPLE_BLOCK_BYTES = 1 << 13
_SMALL_FILE_THRESHOLD = 1 << 16


class ChunkInfo(NamedTuple):
    chunk: FileChunk
    max_rows: int


def split_file(
    location: FileLocation, options: ReadOptions, chunk_bytes: int = DEFAULT_CHUNK_BYTES
) -> list[ChunkInfo]:
    """Split a file into chunks of about `chunk_bytes`. An unsplittable format gives one chunk."""
    with location.open_binary() as file, open_content(file, location.name) as (suffix, stream):
        file_format = detect_format(location, suffix, stream.read(FORMAT_DETECTION_BYTES))
    whole_file = WholeFileChunk(location)
    if file_format == "parquet" and not is_compressed(location.name):
        footer = _read_footer(location)
        check_column_count(SourceInfo(location.name), footer.column_count)
        row_count = footer.row_count
        chunk_count = -(-row_count * footer.column_count * 8 // chunk_bytes)
        if chunk_count <= 1:
            return [ChunkInfo(whole_file, row_count)]
        boundaries = sorted({row_count * index // chunk_count for index in range(chunk_count + 1)})
        return [
            ChunkInfo(
                ParquetChunk(
                    location, start, stop, footer.requires_pyarrow, footer.pandas_metadata
                ),
                stop - start,
            )
            for start, stop in pairwise(boundaries)
        ]
    if file_format in ("delimited", "ndjson"):
        is_delimited = file_format == "delimited"
        with open_utf8_text(location) as text:
            chunk_infos = list(_split_text(location, text, options, chunk_bytes, is_delimited))
        if len(chunk_infos) <= 1:
            return [ChunkInfo(whole_file, sum(info.max_rows for info in chunk_infos))]
        if not is_delimited:
            _require_keys(chunk_infos, options)
        return chunk_infos
    return [ChunkInfo(whole_file, whole_file.read_table(options).row_count)]


def _read_footer(location: FileLocation) -> ParquetFooter:
    with location.open_binary() as file, translate_parquet_errors(location.name):
        return read_parquet_footer(file)


def _count_lines(text: bytes) -> int:
    bare_return_count = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return text.count(b"\n") + bare_return_count


def _find_last_line_end(text: bytes, stop: int) -> int:
    # A carriage return just before `stop` may be the first byte of CRLF.
    return text.rfind(b"\n", 0, stop) + 1 or text.rfind(b"\r", 0, max(0, stop - 1)) + 1


def _find_last_row_end(text: bytes, separator: str | None) -> int:
    """Return the offset after the last line ending outside a quoted cell, or 0 if there is none."""
    end = _find_last_line_end(text, len(text))
    if separator is None or b'"' not in text:
        return end
    cell_character = rf"[^{separator}\r\n ]"  # a quote after this character is a literal
    balanced_pattern = re.compile(
        rf'(?:[^"]++|(?<={cell_character})"|"(?:[^"]++|"")*+")*+'.encode()
    )
    while (match := balanced_pattern.match(text, 0, end)) and match.end() < end:
        end = _find_last_line_end(text, match.end())
    return end


def _split_text(
    location: FileLocation,
    file: io.Reader[bytes],
    options: ReadOptions,
    chunk_bytes: int,
    is_delimited: bool,
) -> Iterator[ChunkInfo]:
    source = SourceInfo(location.name)
    split_id = uuid.uuid4().hex
    buffer = file.read(max(chunk_bytes, 1 << 20))
    preamble = b""
    layout = separator = None
    if is_delimited:
        complete_lines = buffer[: _find_last_line_end(buffer, len(buffer)) or None]
        options = remove_partition_columns(options, location.partition_values)
        layout = require_layout(normalize_utf8(complete_lines, source), source, options)
        separator, header = layout
        preamble = b"".join(buffer.splitlines(keepends=True)[: header.preamble_line_count])
    start = len(preamble)
    buffer = buffer[start:]
    line_offset = 0
    window_bytes = chunk_bytes
    is_eof = False
    while buffer or not is_eof:
        # The last chunk absorbs a short remainder, whose few rows may not show the number format.
        lookahead_bytes = window_bytes + chunk_bytes // 2
        while not is_eof and len(buffer) < lookahead_bytes:
            data = file.read(chunk_bytes // 2 + 1)
            buffer += data
            is_eof = not data
        is_last = is_eof and len(buffer) < lookahead_bytes
        end = len(buffer) if is_last else _find_last_row_end(buffer[:window_bytes], separator)
        if not end and buffer:
            if window_bytes > _MAX_ROW_BYTES:
                message = (
                    f"this row exceeds {_MAX_ROW_BYTES >> 20} MiB; check for an unterminated quote"
                )
                raise source.make_error(_count_lines(preamble) + line_offset + 1, None, message)
            window_bytes *= 2
            continue
        text, buffer = buffer[:end], buffer[end:]
        window_bytes = chunk_bytes
        line_count = _count_lines(text)
        if not _BLANK_PATTERN.fullmatch(text):
            chunk = TextChunk(location, split_id, start, start + end, line_offset, preamble, layout)
            has_line_ending = text.endswith((b"\n", b"\r"))
            yield ChunkInfo(chunk, line_count if has_line_ending else line_count + 1)
        start += end
        line_offset += line_count


def _require_keys(chunk_infos: list[ChunkInfo], options: ReadOptions) -> None:
    """Reject an NDJSON file if one of `options.columns` occurs on no line.

    This usually reads only the first chunk.
    """
    absent_keys = list(options.columns)
    for info in chunk_infos:
        table = info.chunk.read_table(options._replace(columns=[]))
        absent_keys = find_absent_keys(table, absent_keys)
        if not absent_keys:
            return
    table.require_column(absent_keys[0])


def get_memory_limit() -> int:
    """Return the minimum of physical memory, the cgroup limit and the process limits, in bytes."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def estimate_peak_memory(location: FileLocation) -> float:
    """Estimate the bytes needed to train on a local file, by extrapolating from its start."""
    file_bytes = os.path.getsize(location.address)
    if file_bytes < _SMALL_FILE_THRESHOLD:
        return file_bytes * _PEAK_BYTES_PER_CELL
    with location.open_binary() as file, open_content(file, location.name) as (suffix, stream):
        # A zip member reads ahead by as many compressed bytes as are requested.
        block_count = _SAMPLE_BYTES // _SAMPLE_BLOCK_BYTES
        sample = b"".join(stream.read(_SAMPLE_BLOCK_BYTES) for _ in range(block_count))
        consumed_bytes = file.tell()
    if detect_format(location, suffix, sample) == "parquet" and not is_compressed(location.name):
        footer = _read_footer(location)
        return footer.row_count * footer.column_count * _PEAK_BYTES_PER_CELL
    separator_count = max(map(sample.count, SEPARATORS.encode())) or len(sample.split())
    cell_count = separator_count + sample.count(b"\n")
    sample_peak_bytes = cell_count * _PEAK_BYTES_PER_CELL + len(sample) * _PEAK_BYTES_PER_TEXT_BYTE
    return sample_peak_bytes * file_bytes / max(1, consumed_bytes)


def fits_in_memory(locations: Sequence[FileLocation]) -> bool:
    """Return whether the files are local and need at most half of the memory limit."""
    if not all(location.is_local for location in locations):
        return False
    if not all(os.path.isfile(location.address) for location in locations):
        return True  # a pipe can be read only once
    try:
        return 2 * sum(map(estimate_peak_memory, locations)) <= get_memory_limit()
    except InputError:
        return True  # the reader reports the error

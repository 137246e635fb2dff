"""Selects the reader for a data file by its suffix, and checks the suffix against the content."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from ruleengine.core.persistence import FILE_SIGNATURE, MAX_JSON_BYTES
from ruleengine.io.arff import read_arff
from ruleengine.io.compression import decompress_data
from ruleengine.io.csv import read_delimited
from ruleengine.io.excel import read_workbook
from ruleengine.io.hive import add_partition_columns, remove_partition_columns
from ruleengine.io.index_columns import mark_index_columns
from ruleengine.io.json_constants import replace_json_constants
from ruleengine.io.json_records import read_json_array, read_ndjson
from ruleengine.io.parquet import read_parquet
from ruleengine.io.paths import FileLocation
from ruleengine.io.table import DEFAULT_ENCODING, RawTable, ReadOptions, SourceInfo, TableSource
from ruleengine.io.text_encoding import normalize_encoding_name, normalize_utf8
from ruleengine.utils.errors import InputError

FORMAT_DETECTION_BYTES = 1 << 16

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_PARQUET_SUFFIXES = (".parquet", ".pq")
_JSON_SUFFIXES = (".ndjson", ".jsonl", ".json")

# A pattern for the first bytes, the suffixes that are valid for it, and the error for any other.
_FORMAT_SIGNATURES = [
    (rb"\x1f\x8b", (), "gzip; use the suffix .gz, and compress it only once"),
    (
        rb"PK\x03\x04",
        _WORKBOOK_SUFFIXES,
        "a zip archive; use the suffix .zip, or .xlsx for a workbook, and compress it only once",
    ),
    (rb"PAR1[\x00-\x1f]", _PARQUET_SUFFIXES, "Parquet; use the suffix .parquet"),
    (rb"\xd0\xcf\x11\xe0", (), "an old or encrypted workbook; save it as plain .xlsx"),
]
_JSON_START_PATTERN = re.compile(rb'\s*+(\[\s*+)?\{\s*"[^"\n]*"\s*:')
_ARRAY_START_PATTERN = re.compile(rb"\s*+\[")
_ARFF_START_PATTERN = re.compile(rb"(?:\s++|%[^\r\n]*+)*+@(?:relation|attribute)\s", re.IGNORECASE)

type FileFormat = Literal["workbook", "parquet", "ndjson", "json_array", "arff", "delimited"]


def is_model_file(path: Path) -> bool:
    """Return whether `path` appears to be a model file or a JSON rule base, as opposed to data."""
    if not path.is_file() or path.suffix.lower() in (".ndjson", ".jsonl"):
        return False  # a pipe can be read only once
    with path.open("rb") as file:
        head = file.read(MAX_JSON_BYTES).removeprefix(BOM_UTF8).lstrip()
    if not head.startswith(b"{"):
        return head.startswith(FILE_SIGNATURE)
    try:
        # Unlike a full decode, this accepts data in another encoding.
        msgspec.json.decode(replace_json_constants(head.partition(b"\n")[0]), type=msgspec.Raw)
    except msgspec.DecodeError, RecursionError:
        return True  # a single document that spans several lines
    return b"\n" not in head.rstrip()


def detect_format(location: FileLocation, suffix: str, head: bytes) -> FileFormat:
    """Return the format of decompressed content that has `suffix` and starts with `head`."""
    for signature, valid_suffixes, description in _FORMAT_SIGNATURES:
        if suffix not in valid_suffixes and re.match(signature, head):
            raise InputError(f"{location.name} is {description}")
    if suffix in _WORKBOOK_SUFFIXES:
        return "workbook"
    if suffix in _PARQUET_SUFFIXES:
        return "parquet"
    if location.encoding != DEFAULT_ENCODING:
        with suppress(UnicodeError):  # the reader reports it
            head = head[:FORMAT_DETECTION_BYTES].decode(location.encoding, "ignore").encode()
    start = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
    is_json = _JSON_START_PATTERN.match(head, start)
    if suffix in _JSON_SUFFIXES:
        is_array = (is_json or suffix == ".json") and _ARRAY_START_PATTERN.match(head, start)
        return "json_array" if is_array else "ndjson"
    if is_json:
        raise InputError(f"{location.name} is JSON; use the suffix .json")
    # KEEL's suffix .dat is also used for other tables, so the content decides.
    return "arff" if suffix == ".arff" or _ARFF_START_PATTERN.match(head, start) else "delimited"


def read_raw_table(path: Path | TableSource, options: ReadOptions) -> RawTable:
    if isinstance(path, Path):
        encoding = normalize_encoding_name(options.encoding)
        location = FileLocation(str(path), str(path.absolute()), encoding)
        return read_whole_file(location, options)
    return path.read_table(options)


def read_whole_file(location: FileLocation, options: ReadOptions) -> RawTable:
    table = _parse_file(location, remove_partition_columns(options, location.partition_values))
    return apply_file_conventions(table, location)


def apply_file_conventions(table: RawTable, location: FileLocation) -> RawTable:
    """Mark the index columns and add the partition columns, which any format may have."""
    if read_as_text := table.read_as_text:
        table = replace(
            table, read_as_text=lambda: apply_file_conventions(read_as_text(), location)
        )
    return add_partition_columns(mark_index_columns(table), location.partition_values)


def _parse_file(location: FileLocation, options: ReadOptions) -> RawTable:
    source = SourceInfo(location.name)
    with location.open_binary() as file:
        suffix, data = decompress_data(file.read(), source)
    file_format = detect_format(location, suffix, data)
    if file_format == "workbook":
        return read_workbook(data, source._replace(unit="row"), options)
    if file_format == "parquet":
        return read_parquet(data, source._replace(unit="row"))
    data = normalize_utf8(data, source, location.encoding)
    if file_format == "ndjson":
        return read_ndjson(data, source)
    if file_format == "json_array":
        return read_json_array(data, source)
    if file_format == "arff":
        return read_arff(data, source)
    return read_delimited(data, source, options)

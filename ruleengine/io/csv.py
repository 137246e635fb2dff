"""Reader for CSV and other delimited text: detects the separator and splits rows into cells."""

import importlib.util
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from types import ModuleType

import polars as pl

from ruleengine.io.byte_scan import count_byte, has_padded_cells
from ruleengine.io.csv_floats import FLOAT_SAMPLE_ROWS, find_float_columns, is_notation_irrelevant
from ruleengine.io.header import (
    MAX_HEADER_SEARCH_ROWS,
    HeaderInfo,
    TextRecord,
    build_raw_table,
    clean_block,
    detect_header,
    get_block_row_count,
    iter_text_blocks,
)
from ruleengine.io.table import RawTable, ReadOptions, SourceInfo
from ruleengine.preprocessing.containers import make_default_names
from ruleengine.utils.errors import InputError

SEPARATORS = ",;\t|"

_SPACE = " "  # a separator only if no other fits; a run of spaces counts as one
_EXTRA_SPACES_PATTERN = re.compile(rb" (?:(?<![^ \n] ) *+| *+$)", re.MULTILINE)
_MIN_FLOAT_PARSING_BYTES = 1 << 20
_MAX_DETECTION_LINES = 100_000  # including blank lines

type CsvLayout = tuple[str, HeaderInfo]  # the separator, and the header detected with it


def _load_unlimited_csv_module() -> ModuleType:
    """Return a private instance of the `csv` module's parser, without a field size limit.

    The limit is module state, so `csv.field_size_limit` would change it for the whole process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module


_csv = _load_unlimited_csv_module()


def _iter_lines(text: bytes) -> Iterator[str]:
    return map(bytes.decode, io.BytesIO(text))


def require_layout(text: bytes, source: SourceInfo, options: ReadOptions) -> CsvLayout:
    def get_lines() -> Iterator[str]:
        return islice(_iter_lines(text), _MAX_DETECTION_LINES)

    layout = detect_layout(get_lines, options)
    if layout is None:
        raise InputError(f"{source} is empty, or starts with {_MAX_DETECTION_LINES:,} blank lines")
    separator, header = layout
    if space_header := _detect_space_header(get_lines(), header, options):
        separator, header = _SPACE, space_header
    header.validate_columns(source)
    return separator, header


def _detect_space_header(
    lines: Iterable[str], best_header: HeaderInfo, options: ReadOptions
) -> HeaderInfo | None:
    """Return the header of a space-separated table, if it fits better than `best_header`."""
    records = list(islice(split_records(lines, _SPACE), MAX_HEADER_SEARCH_ROWS))
    header = detect_header(records, options)
    if header is None or header.column_count == 1:
        return None
    if 2 * sum(len(record.cells) == header.column_count for record in records) <= len(records):
        return None
    is_single_column = best_header.column_count == 1
    if header.matched_name_count > best_header.matched_name_count:
        has_other_separator = not set(SEPARATORS).isdisjoint("".join(header.record.cells))
        return header if is_single_column or not has_other_separator else None
    may_be_single_column = best_header.matched_name_count or options.allows_single_column
    return header if is_single_column and not may_be_single_column else None


def read_delimited(text: bytes, source: SourceInfo, options: ReadOptions) -> RawTable:
    separator, header = require_layout(text, source, options)
    allows_floats = (
        options.allows_floats
        and len(text) >= _MIN_FLOAT_PARSING_BYTES
        and get_decimal_separator(separator) is None
    )
    return read_with_layout(text, source, separator, header, allows_floats)


def read_with_layout(
    text: bytes, source: SourceInfo, separator: str, header: HeaderInfo, allows_floats: bool = False
) -> RawTable:
    def iter_data_records() -> Iterator[TextRecord]:
        return filter(header.is_data_record, split_records(_iter_lines(text), separator))

    def get_line_number(row_index: int) -> int:
        return next(islice(iter_data_records(), row_index, None)).start_line

    blocks = _try_split_with_polars(text, separator, header, allows_floats)
    if blocks is None and allows_floats:
        return read_with_layout(text, source, separator, header)
    if blocks is None:
        blocks = [
            clean_block(block, header)
            for block in iter_text_blocks(source, iter_data_records(), header.column_count)
        ]
    table = build_raw_table(
        source, header, blocks, get_line_number, get_decimal_separator(separator)
    )
    if pl.Float64 not in blocks[0].dtypes:
        return table
    return replace(table, read_as_text=partial(read_with_layout, text, source, separator, header))


def get_decimal_separator(separator: str) -> str | None:
    return "," if separator == ";" else None


def detect_layout(get_lines: Callable[[], Iterable[str]], options: ReadOptions) -> CsvLayout | None:
    """Return the most likely layout, or `None` if all lines are blank."""

    def score_layout(layout: CsvLayout) -> tuple[int, ...]:
        # Decimal commas also split every row evenly, so any other separator wins a tie.
        separator, header = layout
        return (
            header.matched_name_count,
            header.column_count > 1,
            header.consistent_row_count,
            separator != ",",
        )

    layouts = []
    for separator in SEPARATORS:
        if header := detect_header(split_records(get_lines(), separator), options):
            layouts.append((separator, header))
    return max(layouts, key=score_layout, default=None)


def split_records(
    lines: Iterable[str],
    separator: str,
    line_number: int = 1,
    can_continue: Callable[[list[str]], bool] = bool,
) -> Iterator[TextRecord]:
    """Yield the non-blank records of `lines`, whose first line has the number `line_number`.

    `can_continue` receives the lines of an unfinished record. If it returns false, that record is
    the last.
    """
    record_lines: list[str] = []

    def feed_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line
            if record_lines and not can_continue(record_lines):
                return

    padding = "" if separator == _SPACE else " *+"
    cell_pattern = rf' *+(?:"(?:[^"]++|"")*+"{padding}|(?!")[^{separator}\n]*+)'
    row_pattern = re.compile(rf"{cell_pattern}(?:[{separator}]{cell_pattern})*+\n?")
    for cells in _csv.reader(feed_lines(), delimiter=separator, skipinitialspace=True):
        if separator == _SPACE and cells[-1:] == [""] and record_lines[-1].endswith((" ", " \n")):
            cells.pop()
        end_line = line_number + len(record_lines) - 1
        # After an unterminated quote, the `csv` module merges all lines up to the next quote.
        is_multiline = end_line > line_number or (bool(cells) and cells[-1].endswith("\n"))
        has_open_quote = is_multiline and not row_pattern.fullmatch("".join(record_lines))
        if has_open_quote or any(map(str.strip, cells)):
            yield TextRecord(line_number, end_line, cells, has_open_quote)
        line_number = end_line + 1
        record_lines.clear()


def _try_split_with_polars(
    text: bytes, separator: str, header: HeaderInfo, allows_floats: bool
) -> list[pl.DataFrame] | None:
    """Split a regular file with polars. Return `None` if it might pad, merge or misquote a row."""
    stream = io.BytesIO(text)
    for _ in range(header.preamble_line_count):
        stream.readline()
    body_start = stream.tell()
    has_quotes = text.find(b'"', body_start) >= 0
    if has_quotes and (
        separator == _SPACE or text.find(f'{separator} "'.encode(), body_start) >= 0
    ):
        return None
    skipped_line_count = header.preamble_line_count
    if separator == _SPACE or text.endswith(b"\n\n"):  # otherwise the text is not copied
        text, body_start, skipped_line_count = stream.read().rstrip(b"\n"), 0, 0
        if separator == _SPACE:
            text = _EXTRA_SPACES_PATTERN.sub(b"", text)
    needs_stripping = has_quotes or not text.isascii() or has_padded_cells(text, separator)
    scan_text = partial(
        pl.scan_csv,
        text,
        has_header=False,
        separator=separator,
        skip_lines=skipped_line_count,
    )
    schema = pl.Schema(dict.fromkeys(make_default_names(header.column_count), pl.String))
    blocks = []
    separator_count = text.count(separator.encode(), 0, body_start)
    may_be_ragged = has_quotes
    try:
        if allows_floats:
            sample = scan_text(schema=schema, n_rows=FLOAT_SAMPLE_ROWS).collect()
            schema.update(dict.fromkeys(find_float_columns(sample, header), pl.Float64()))
        frame = scan_text(schema=schema)
        for block in frame.collect_batches(chunk_size=get_block_row_count(header.column_count)):
            separator_count += block.height * (header.column_count - 1)
            may_be_ragged |= block.to_series(-1).has_nulls()  # polars pads a short row with nulls
            if has_quotes:
                separator_count += sum(
                    int(column.str.count_matches(separator, literal=True).sum())
                    for column in block.select(pl.col(pl.String))
                )
            blocks.append(clean_block(block, header, needs_stripping))
    except pl.exceptions.PolarsError:
        return None
    if allows_floats and not is_notation_irrelevant(blocks, has_quotes or separator != ","):
        return None
    is_ragged = may_be_ragged and count_byte(text, separator.encode()) != separator_count
    return None if is_ragged else blocks

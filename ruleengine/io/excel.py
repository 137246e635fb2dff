"""Reader for xlsx workbooks. Cells are converted to text, so that the CSV rules apply to them."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum

from ruleengine.core.spelling import normalize_text
from ruleengine.core.units import AMBIGUOUS_NUMBER_PATTERN
from ruleengine.io.header import (
    HeaderInfo,
    TextRecord,
    build_raw_table,
    clean_block,
    detect_header,
    iter_text_blocks,
)
from ruleengine.io.limits import check_expansion_ratio, get_expansion_limit, measure_shared_strings
from ruleengine.io.table import RawTable, ReadOptions, SourceInfo, format_names
from ruleengine.utils.errors import InputError, format_value

_READ_CHUNK_BYTES = 1 << 22
_CHUNK_OVERLAP_BYTES = 200  # exceeds the longest match of `_NONEMPTY_CELL_PATTERN`
_NONEMPTY_CELL_PATTERN = re.compile(rb""" r=["']([A-Za-z]{1,9})(\d{1,12})["'][^>/]{0,99}>""")
_AMBIGUOUS_NUMBER_REGEX = re.compile(AMBIGUOUS_NUMBER_PATTERN)
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError)


class _WorksheetReader:
    def __init__(self, worksheet: CalamineSheet, options: ReadOptions) -> None:
        self._rows = worksheet.to_python()
        first_row_index, _ = worksheet.start or (0, 0)
        self._first_line = first_row_index + 1
        self.header = detect_header(self._iter_records(), options)

    def _iter_records(self) -> Iterator[TextRecord]:
        for line_number, row in enumerate(self._rows, self._first_line):
            cells = [cell if type(cell) is str else _format_cell(cell) for cell in row]
            if any(map(str.strip, cells)):
                yield TextRecord(line_number, line_number, cells)

    def read_table(self, source: SourceInfo, header: HeaderInfo) -> RawTable:
        line_numbers = []

        def iter_data_records() -> Iterator[TextRecord]:
            for record in filter(header.is_data_record, self._iter_records()):
                line_numbers.append(record.start_line)
                yield record

        header.validate_columns(source)
        blocks = [
            clean_block(block, header)
            for block in iter_text_blocks(source, iter_data_records(), header.column_count)
        ]
        # The numeric cell 1.234 is unambiguous. Only a text cell can have a thousands separator.
        strings = (cell for row in self._rows for cell in row if type(cell) is str and "." in cell)
        is_ambiguous = any(_AMBIGUOUS_NUMBER_REGEX.match(cell.strip()) for cell in strings)
        decimal_separator = None if is_ambiguous else "."
        return build_raw_table(source, header, blocks, line_numbers.__getitem__, decimal_separator)


def read_workbook(data: bytes, source: SourceInfo, options: ReadOptions) -> RawTable:
    try:
        _check_workbook_size(data, source)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
        names = [
            metadata.name
            for metadata in workbook.sheets_metadata
            if metadata.typ == SheetTypeEnum.WorkSheet
        ]
        readers = {}
        for name in _filter_worksheet_names(names, source, options):
            readers[name] = _WorksheetReader(
                workbook.get_sheet_by_name(name, load_merged_cells=False), options
            )
    except (CalamineError, ParseError, *_ZIP_ERRORS) as error:
        raise InputError(f"{source} is not a complete xlsx workbook: {error}") from None
    headers = {name: reader.header for name, reader in readers.items() if reader.header}
    name = _select_worksheet(headers, source, options)
    if len(names) > 1:
        source = source._replace(name=f"{source}, sheet {format_value(name)}")
    return readers[name].read_table(source, headers[name])


def _filter_worksheet_names(
    names: list[str], source: SourceInfo, options: ReadOptions
) -> list[str]:
    if options.worksheet is None:
        return names
    requested_name = normalize_text(options.worksheet)
    matches = [name for name in names if normalize_text(name) == requested_name]
    if not matches:
        raise InputError(
            f"{source} has no sheet {format_value(options.worksheet)}; "
            f"its sheets are {format_names(names)}"
        )
    return matches


def _select_worksheet(
    headers: dict[str, HeaderInfo], source: SourceInfo, options: ReadOptions
) -> str:
    """Return the name of the only non-empty worksheet, or the only one with all the columns."""
    if not headers:
        raise InputError(f"{source} is empty")
    expected_count = len(set(map(normalize_text, options.columns))) if options.has_header else 0
    candidates = [
        name
        for name, header in headers.items()
        if header.matched_name_count == expected_count or len(headers) == 1
    ]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise InputError(
            f"{source}: the sheets {format_names(candidates)} all match; "
            "select one with `worksheet`"
        )
    raise InputError(
        f"{source}: none of the sheets {format_names(list(headers))} has the columns "
        f"{format_names(options.columns)}; select one with `worksheet` to see which it lacks"
    )


def _format_cell(cell: Any) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return str(cell).lower()


def _check_workbook_size(data: bytes, source: SourceInfo) -> None:
    """Reject a workbook that exceeds the expansion limit.

    calamine allocates the bounding rectangle of a worksheet's cells, and aborts if that fails.
    """
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        uncompressed_bytes = sum(member.file_size for member in members)
        check_expansion_ratio(source, len(data), uncompressed_bytes, "bytes")
        text_size = measure_shared_strings(archive, get_expansion_limit(len(data)))
        check_expansion_ratio(source, len(data), text_size, "bytes of text")
        for member in members:
            row_count = column_count = 0
            overlap = b""
            with archive.open(member) as file:
                while chunk := file.read(_READ_CHUNK_BYTES):
                    if references := _NONEMPTY_CELL_PATTERN.findall(overlap + chunk):
                        column_letters, row_numbers = map(set, zip(*references, strict=True))
                        row_count = max(row_count, *map(int, row_numbers))
                        column_count = max(
                            column_count, *map(_parse_column_letters, column_letters)
                        )
                    overlap = chunk[-_CHUNK_OVERLAP_BYTES:]
            unit = "cells (check for a cell outside the table)"
            check_expansion_ratio(source, len(data), row_count * column_count, unit)


def _parse_column_letters(letters: bytes) -> int:
    """Convert column letters to a column number: A is 1 and AA is 27."""
    digits = enumerate(reversed(letters.upper()))
    return int(sum((letter - ord("A") + 1) * 26**power for power, letter in digits))

"""Incremental CSV reader for predictions, in which an invalid row does not affect other rows.

The result does not depend on how the lines are divided among calls.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.features import Feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.spelling import normalize_text
from ruleengine.io.csv import (
    SEPARATORS,
    CsvLayout,
    detect_layout,
    get_decimal_separator,
    split_records,
)
from ruleengine.io.csv_examples import build_example_features
from ruleengine.io.header import TOTALS_ROW_MESSAGE, HeaderInfo, TextRecord, is_totals_label
from ruleengine.io.parsing import ForwardPropagator
from ruleengine.io.row_encoding import encode_table_columns, require_policy_column
from ruleengine.io.table import RawTable, ReadOptions, SourceInfo, strip_text
from ruleengine.policy.fields import PolicyField
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array

_SOURCE = SourceInfo("the CSV", no_header_hint="add one")
_MAX_LINES_PER_ROW = 100
_INVALID_UTF8_MESSAGE = "this is not UTF-8 text"
_SURROGATE_PATTERN = re.compile("[\udc80-\udcff]")


class CsvRowBatch(NamedTuple):
    """The line number, encoded values and id of each row."""

    line_numbers: list[int]
    values: Float64Array  # (row_count, feature_count); all NaN in a row with an error
    identifiers: list[str | None] | None  # `None` without an id column
    errors: dict[int, InputError]  # by row index
    features: Sequence[Feature]  # for which `values` is encoded
    fields: Sequence[PolicyField]
    field_values: Float64Array  # (row_count, field_count)
    cells: list[list[str]]  # as they were read
    column_indices: dict[str, int]  # of each input and each field that the CSV has

    def get_example_features(self) -> list[dict[str, Any]]:
        """Return each row's inputs as the JSON `features` that give the same response.

        The object of a row with an error has no meaning.
        """
        text_columns = {
            name: list(map(itemgetter(index), self.cells))
            for name, index in self.column_indices.items()
        }
        return build_example_features(
            text_columns, self.features, self.values, self.fields, self.field_values
        )


class CsvStream:
    """Parses one upload. It must receive every line in order, including the header and preamble."""

    def __init__(
        self,
        manifest: Manifest,
        separator: str,
        header: HeaderInfo,
        max_row_length: int,
        fields: Sequence[PolicyField],
    ) -> None:
        self._fields = fields
        self._features = manifest.features
        self._separator = separator
        self._header = header
        self._max_row_length = max_row_length
        table, index_by_name = _create_header_table(header)
        column_names = list(map(table.require_column, manifest.source_names))
        column_names += [require_policy_column(table, field.name) for field in fields]
        self._encoded_indices = [index_by_name[name] for name in column_names]
        self._id_index = index_by_name.get(table.find_column("id") or "")
        self._column_indices = {}
        for name in manifest.input_names:
            with suppress(InputError):  # an unused input may be absent or ambiguous
                self._column_indices[name] = index_by_name[table.require_column(name)]
        field_indices = self._encoded_indices[len(self._features) :]
        self._column_indices.update(
            zip((field.name for field in fields), field_indices, strict=True)
        )
        self._propagator = ForwardPropagator()
        # The lines of a row whose open quote may be closed by later input.
        self._pending_lines: list[str] = []
        # At most one totals row, which is an error if no row follows it.
        self._pending_totals: list[TextRecord] = []
        self._totals_row_count = 0

    def has_same_header(self, other: CsvStream) -> bool:
        return (self._separator, self._header) == (other._separator, other._header)

    def read_rows(self, text: bytes, first_line: int) -> CsvRowBatch:
        """Parse the complete lines in `text`, the first of which has the number `first_line`."""
        lines = _decode_lines(text, first_line)
        skip_count = max(0, self._header.preamble_line_count + 1 - first_line)
        records = self._iter_records(lines[skip_count:], first_line + skip_count)
        return self._build_batch(self._defer_totals_row(records))

    def flush_rows(self, next_line: int, is_end: bool) -> CsvRowBatch:
        """Return the pending rows, at the end of the upload or before an unreadable line."""
        records = self._defer_totals_row(self._iter_records([], next_line, has_more_input=False))
        records += self._pending_totals
        ends_with_totals = is_end and bool(self._pending_totals) and self._totals_row_count == 1
        self._pending_totals = []
        batch = self._build_batch(records)
        if ends_with_totals:
            batch.errors[len(records) - 1] = InputError(TOTALS_ROW_MESSAGE)
            batch.values[-1] = np.nan
        return batch

    def _can_continue_row(self, lines: list[str]) -> bool:
        return len(lines) < _MAX_LINES_PER_ROW and sum(map(len, lines)) <= self._max_row_length

    def _iter_records(
        self, new_lines: list[str], first_new_line: int, has_more_input: bool = True
    ) -> Iterator[TextRecord]:
        lines = self._pending_lines + new_lines
        first_line = first_new_line - len(self._pending_lines)
        self._pending_lines = []
        start = 0
        while start < len(lines):
            remaining_lines = map(lines.__getitem__, range(start, len(lines)))
            records = split_records(
                remaining_lines, self._separator, first_line + start, self._can_continue_row
            )
            start = len(lines)
            for record in records:
                is_multiline = record.has_open_quote or record.end_line > record.start_line
                if not (is_multiline and record.find_error(self._header.column_count)):
                    yield record
                    continue
                line_index = record.start_line - first_line
                is_last = record.end_line - first_line + 1 == len(lines)
                if (
                    has_more_input
                    and record.has_open_quote
                    and is_last
                    and self._can_continue_row(lines[line_index:])
                ):
                    self._pending_lines = lines[line_index:]
                    return
                # An unterminated quote invalidates only its line: resume on the next one.
                yield record
                start = line_index + 1
                break

    def _defer_totals_row(self, records: Iterator[TextRecord]) -> list[TextRecord]:
        """Return the data records, except a trailing totals row, which becomes pending."""
        first_column = 0 if self._header.column_names[0] else 1  # skips an unnamed index column
        ready_records = []
        for record in filter(self._header.is_data_record, records):
            ready_records += self._pending_totals
            self._pending_totals = []
            first_cell = next(filter(str.strip, islice(record.cells, first_column, None)), "")
            if is_totals_label(first_cell):
                self._pending_totals = [record]
                self._totals_row_count += 1
            else:
                ready_records.append(record)
        return ready_records

    def _build_batch(self, records: list[TextRecord]) -> CsvRowBatch:
        column_count = self._header.column_count
        blank_row = [""] * column_count
        errors = {}
        text_rows = []
        for row_index, record in enumerate(records):
            message = record.find_error(column_count)
            text = "".join(record.cells)
            if not text.isascii() and _SURROGATE_PATTERN.search(text):
                message = _INVALID_UTF8_MESSAGE
            if message:
                errors[row_index] = InputError(message)
            text_rows.append(blank_row if message else record.cells)
        if text_rows:
            values, field_values = self._encode_cells(text_rows, errors)
        else:
            values = np.empty((0, len(self._features)))
            field_values = np.empty((0, len(self._fields)))
        values[list(errors)] = np.nan
        identifiers = None
        if self._id_index is not None:
            identifiers = [cells[self._id_index].strip() or None for cells in text_rows]
        return CsvRowBatch(
            [record.start_line for record in records],
            values,
            identifiers,
            errors,
            self._features,
            self._fields,
            field_values,
            text_rows,
            self._column_indices,
        )

    def _encode_cells(
        self, text_rows: list[list[str]], errors: dict[int, InputError]
    ) -> tuple[Float64Array, Float64Array]:
        """Encode the features and the fields, and add each row's first error to `errors`."""
        row_count = len(text_rows)
        text_columns = [list(map(itemgetter(index), text_rows)) for index in self._encoded_indices]
        cells = strip_text(pl.Series(list(chain.from_iterable(text_columns)), dtype=pl.String))
        columns = [cells.slice(start, row_count) for start in range(0, len(cells), row_count)]
        decimal_separator = get_decimal_separator(self._separator)
        values, cell_errors, field_values = encode_table_columns(
            self._features, columns, decimal_separator, self._propagator, self._fields
        )
        for error in cell_errors:
            errors.setdefault(error.row_index, InputError(error.reason, error.field))
        return values, field_values


def open_csv_stream(
    head: bytes, manifest: Manifest, max_row_length: int, fields: Sequence[PolicyField] = ()
) -> CsvStream | None:
    """Return a reader for an upload that starts with `head`, if a row there names every feature.

    Raise `InputError` if that row lacks one of a policy's `fields`.
    """
    lines = _decode_lines(head)
    expected_names = set(map(normalize_text, manifest.required_names))
    name_count = len(expected_names)

    def iter_layouts() -> Iterator[CsvLayout]:
        for separator in SEPARATORS:
            for record in split_records(lines, separator):
                if record.has_open_quote:
                    continue
                if record.count_matching_names(expected_names) == name_count:
                    yield separator, HeaderInfo(record, True, name_count, 1)
                    break

    def rank_layout(layout: CsvLayout) -> tuple[int, ...]:
        # Tab wins a tie, because a comma in a single column can only be a decimal separator.
        separator, header = layout
        return header.record.end_line, -header.column_count, separator != "\t"

    layout = min(iter_layouts(), key=rank_layout, default=None)
    return CsvStream(manifest, *layout, max_row_length, fields) if layout else None


def is_delimited_text(head: bytes) -> bool:
    """Return whether the lines in `head` are a table, as opposed to JSON of an invalid shape."""
    lines = _decode_lines(head)
    if any(line.lstrip().startswith("[") for line in lines):
        return False
    layout = detect_layout(lambda: lines, ReadOptions([]))
    if layout is None:
        return False
    _, header = layout
    has_columns = header.column_count > 1 and header.consistent_row_count > 1
    return has_columns or _is_space_separated(lines)


def _is_space_separated(lines: list[str]) -> bool:
    """Return whether the first lines have the same number of words, and no other separator."""
    first_lines = lines[:2]
    word_counts = [len(line.split()) for line in first_lines]
    has_separator = not set(SEPARATORS).isdisjoint("".join(first_lines))
    return len(word_counts) == 2 and word_counts[0] == word_counts[1] > 1 and not has_separator


def make_header_error(head: bytes, manifest: Manifest) -> InputError:
    """Return an error that explains why `open_csv_stream` found no header."""
    lines = _decode_lines(head)
    feature_names = manifest.required_names
    if any(map(_SURROGATE_PATTERN.search, lines)):
        return InputError(f"{_SOURCE} has no header that can be read: {_INVALID_UTF8_MESSAGE}")
    if _is_space_separated(lines):
        return InputError(
            f"{_SOURCE} needs a header that names the model's features, and commas, semicolons, "
            "tabs or | between its cells instead of spaces"
        )
    try:
        if layout := detect_layout(lambda: lines, ReadOptions(feature_names)):
            _, header = layout
            table, _ = _create_header_table(header)
            for name in feature_names:
                table.require_column(name)
    except InputError as error:
        return error
    return InputError(f"{_SOURCE} does not start with a header that names the model's features")


def _decode_lines(text: bytes, first_line: int = 1) -> list[str]:
    """Split `text` into lines that end in a line feed. Invalid UTF-8 becomes surrogates."""
    decoded = text.decode("utf-8-sig" if first_line == 1 else "utf-8", "surrogateescape")
    return [f"{line}\n" for line in decoded.removesuffix("\n").split("\n")]


def _create_header_table(header: HeaderInfo) -> tuple[RawTable, dict[str, int]]:
    """Return a table without rows, which matches names, and the index of each of its columns."""
    header.validate_columns(_SOURCE)
    index_by_name = {name: index for index, name in enumerate(header.column_names) if name}
    columns = dict.fromkeys(index_by_name, pl.Series(dtype=pl.String))
    return RawTable(_SOURCE, columns, int, header_line=header.record.start_line), index_by_name

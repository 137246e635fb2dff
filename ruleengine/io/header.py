"""Header detection and row cleaning for tables of text cells, shared by CSV and workbooks."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import polars as pl

from ruleengine.core.spelling import normalize_text
from ruleengine.io.limits import check_column_count
from ruleengine.io.table import (
    CELL_BATCH_SIZE,
    RawTable,
    ReadOptions,
    SourceInfo,
    cast_to_text,
    strip_text,
)
from ruleengine.preprocessing.containers import make_default_names
from ruleengine.utils.errors import InputError, format_value

MAX_HEADER_SEARCH_ROWS = 60
TOTALS_ROW_MESSAGE = "this looks like a row of totals; remove it"

_PRECHECK_ROW_COUNT = 20
_PADDED_NUMBER_PATTERN = r"^(0.|\+|-0)"
_TOTALS_LABELS = {"total", "total:", "totals", "grand total"}


class TextRecord(NamedTuple):
    """A non-blank row of text cells."""

    start_line: int
    end_line: int
    cells: list[str]
    has_open_quote: bool = False

    def find_error(self, column_count: int) -> str | None:
        """Return an error message if this is not a valid row of `column_count` cells."""
        cell_count = len(self.cells)
        if self.has_open_quote:
            return "a quote is unterminated"
        if cell_count == column_count:
            return None
        if cell_count > column_count and not any(map(str.strip, self.cells[column_count:])):
            return None
        hint = "; check for an unterminated quote" if self.end_line > self.start_line else ""
        return f"{cell_count} cells where {column_count} are expected{hint}"

    def count_matching_names(self, normalized_names: set[str]) -> int:
        return len(normalized_names.intersection(map(normalize_text, self.cells)))


@dataclass(frozen=True)
class HeaderInfo:
    """The first record of a table: its header if `is_header`, and otherwise its first row."""

    record: TextRecord
    is_header: bool
    matched_name_count: int  # how many of the requested column names `record` contains
    consistent_row_count: int  # how many of the inspected rows have the most common cell count

    @cached_property
    def column_count(self) -> int:
        return len(self.record.cells)

    @cached_property
    def column_names(self) -> list[str]:
        """The name of each column. It is "" for an empty column or an exported row index."""
        if self.is_header:
            return list(map(str.strip, self.record.cells))
        return make_default_names(self.column_count)

    @property
    def preamble_line_count(self) -> int:
        return self.record.end_line if self.is_header else self.record.start_line - 1

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether a row equal to the header is a repetition, as in concatenated files.

        A short or numeric header could also be a row of data.
        """
        return (
            self.is_header
            and self.column_count > 2
            and any(map(str.isalpha, "".join(self.column_names)))
        )

    def is_data_record(self, record: TextRecord) -> bool:
        if record.start_line <= self.preamble_line_count:
            return False
        may_be_header = self.is_repeatable and record.cells[0].strip() == self.column_names[0]
        return not (may_be_header and list(map(str.strip, record.cells)) == self.column_names)

    def validate_columns(self, source: SourceInfo) -> None:
        check_column_count(source, self.column_count)
        if message := self.record.find_error(self.column_count):
            raise source.make_error(self.record.start_line, None, message)
        for name, count in Counter(filter(None, self.column_names)).items():
            if count > 1:
                raise self.make_error(source, f"{count} columns are named {format_value(name)}")

    def make_error(self, source: SourceInfo, message: str) -> InputError:
        hint = f"if this {source.unit} is not a header, {source.no_header_hint}"
        return source.make_error(self.record.start_line, None, f"{message}; {hint}")


def is_totals_label(cell: str) -> bool:
    return normalize_text(cell) in _TOTALS_LABELS


def detect_header(records: Iterable[TextRecord], options: ReadOptions) -> HeaderInfo | None:
    """Find the start of the table among the first records. Return `None` if there are none."""
    candidates = list(islice(records, MAX_HEADER_SEARCH_ROWS))
    if not candidates:
        return None
    cell_counts = Counter(len(record.cells) for record in reversed(candidates))
    column_count, consistent_row_count = cell_counts.most_common(1)[0]
    expected_names = set(map(normalize_text, options.columns)) if options.has_header else set()

    def score_record(record: TextRecord) -> tuple[int, bool]:
        nonblank_count = sum(map(bool, map(str.strip, record.cells)))
        return record.count_matching_names(expected_names), 2 * nonblank_count > column_count

    # Without a header, a title cannot be distinguished from data, so no record is skipped.
    record = max(candidates, key=score_record) if options.has_header else candidates[0]
    matched_name_count = record.count_matching_names(expected_names)
    return HeaderInfo(record, options.has_header, matched_name_count, consistent_row_count)


def iter_text_blocks(
    source: SourceInfo, records: Iterable[TextRecord], column_count: int
) -> Iterator[pl.DataFrame]:
    """Validate `records`, and yield them as string frames of bounded size."""

    def iter_valid_rows() -> Iterator[list[str]]:
        for record in records:
            if message := record.find_error(column_count):
                raise source.make_error(record.start_line, None, message)
            yield record.cells[:column_count]

    rows = iter_valid_rows()
    while block := list(islice(rows, get_block_row_count(column_count))):
        cells = pl.Series(list(chain.from_iterable(block)), dtype=pl.String)
        names = enumerate(make_default_names(column_count))
        yield pl.DataFrame({name: cells.gather_every(column_count, index) for index, name in names})


def get_block_row_count(column_count: int) -> int:
    """Return the rows per block. The lower bound amortizes the fixed cost of each column."""
    return max(1000, CELL_BATCH_SIZE // column_count)


def clean_block(
    block: pl.DataFrame, header: HeaderInfo, needs_stripping: bool = True
) -> pl.DataFrame:
    """Strip the text of a frame, and drop blank rows and repeated headers."""
    if needs_stripping:
        block = block.with_columns(strip_text(pl.col(pl.String)))
    if all(column.has_nulls() for column in block):
        block = block.filter(~pl.all_horizontal(pl.all().is_null()))
    may_repeat_header = header.is_repeatable and pl.Float64 not in block.dtypes
    if may_repeat_header and block.to_series(0).eq_missing(header.column_names[0] or None).any():
        equals_name = (
            pl.nth(index).eq_missing(name or None) for index, name in enumerate(header.column_names)
        )
        block = block.filter(~pl.all_horizontal(equals_name))
    return _cast_integer_columns(block)


def _select_integer_columns(block: pl.DataFrame) -> pl.DataFrame:
    """Return, as integers, the columns in which every cell is one."""
    columns = zip(block.cast(pl.Int64, strict=False), block, strict=True)
    return pl.DataFrame(
        [integers for integers, text in columns if integers.null_count() == text.null_count()]
    )


def _cast_integer_columns(block: pl.DataFrame) -> pl.DataFrame:
    """Cast to the smallest integer dtype each column whose text the integers reproduce exactly."""
    candidates = block.select(pl.col(pl.String))
    if block.height > 100 * _PRECHECK_ROW_COUNT:
        candidates = block.select(
            _select_integer_columns(candidates.head(_PRECHECK_ROW_COUNT)).columns
        )
    integers = _select_integer_columns(candidates)
    text = pl.col(integers.columns)
    signed_or_zero = text.filter(text < "1")  # a comparison is much faster than a pattern
    has_padding = block.select(signed_or_zero.str.contains(_PADDED_NUMBER_PATTERN).any())
    lossless_names = {column.name for column in has_padding if not column.item()}
    return pl.DataFrame(
        [
            integers[column.name].shrink_dtype() if column.name in lossless_names else column
            for column in block
        ]
    )


def build_raw_table(
    source: SourceInfo,
    header: HeaderInfo,
    blocks: Sequence[pl.DataFrame],
    get_line_number: Callable[[int], int],
    decimal_separator: str | None,
) -> RawTable:
    """Concatenate `blocks`, which are results of `clean_block`, into a table."""
    if not any(map(len, blocks)):
        raise InputError(f"{source} has no rows of data")
    columns = {}
    frame = pl.concat(blocks, how="vertical_relaxed")
    for column_index, (name, column) in enumerate(zip(header.column_names, frame, strict=True)):
        if name:
            columns[name] = column.alias(name)
        elif column_index > 0 and column.count():
            raise header.make_error(source, f"column {column_index + 1} has no name")
    table = RawTable(
        source,
        columns,
        get_line_number,
        decimal_separator=decimal_separator,
        header_line=header.record.start_line if header.is_header else None,
        positional_columns=() if header.is_header else header.column_names,
    )
    _reject_totals_row(table)
    return table


def _reject_totals_row(table: RawTable) -> None:
    """Raise if the last row starts with a totals label that is unique in its column."""
    last_index = table.row_count - 1
    nonblank_columns = (
        column for column in table.columns.values() if column[last_index] is not None
    )
    first_column = next(nonblank_columns, None)
    if first_column is None or not is_totals_label(str(first_column[last_index])):
        return
    if (cast_to_text(first_column) == first_column[last_index]).sum() == 1:
        raise table.make_error(last_index, first_column.name, TOTALS_ROW_MESSAGE)

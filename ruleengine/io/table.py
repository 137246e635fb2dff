"""The format-independent table that every reader returns, and type-preserving column helpers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import polars as pl

from ruleengine.core.scalars import format_scalar, get_json_type
from ruleengine.core.spelling import normalize_text
from ruleengine.preprocessing.columns import format_temporal_series
from ruleengine.utils.errors import InputError, format_value

CELL_BATCH_SIZE = 1 << 20
DEFAULT_ENCODING = "utf-8"

_MAX_DISPLAYED_NAMES = 30
_NUMERIC_NAME_PATTERN = r"^([-+]?[\d.,]+(e[-+]?\d+)?|\?)$"
_DTYPE_BY_CELL_TYPES: dict[frozenset[type], type[pl.DataType]] = {
    frozenset(): pl.Null,
    frozenset({str}): pl.String,
    frozenset({bool}): pl.Boolean,
    frozenset({int}): pl.Int64,
    frozenset({float}): pl.Float64,
    frozenset({int, float}): pl.Float64,
}


class SourceInfo(NamedTuple):
    """How error messages refer to the origin of a table."""

    name: str
    unit: str = "line"
    no_header_hint: str = "pass `header=False`"  # the remedy if the table has no header
    line_offset: int = 0  # the number of lines skipped before the rows that were read

    def __str__(self) -> str:
        return self.name

    def make_error(self, line_number: int, column: str | None, message: str) -> InputError:
        location = f"{self}, {self.unit} {line_number + self.line_offset}"
        if column is not None:
            location += f", column {format_value(column)}"
        return InputError(f"{location}: {message}", column)


class ReadOptions(NamedTuple):
    """The caller's description of the table to read from a file."""

    columns: Sequence[str]  # expected names, which identify the header row and the worksheet
    has_header: bool = True
    worksheet: str | None = None
    encoding: str = DEFAULT_ENCODING  # of a file given by its path; a `FileLocation` has its own
    allows_single_column: bool = False  # if so, regular spaces do not prove that they separate
    allows_floats: bool = False  # whether a large text file may have columns parsed as floats


@dataclass(frozen=True)
class RawTable:
    """Named columns of a data file, before a model or a learner has interpreted them.

    Text is stripped, and empty text is null. Unless `is_typed` is set, every column represents
    text: an integer dtype only saves memory, and a float dtype time.
    """

    source: SourceInfo
    columns: dict[str, pl.Series]
    get_line_number: Callable[[int], int]  # maps a row index to the line on which the row starts
    is_typed: bool = False  # whether the format distinguishes text from numbers
    decimal_separator: str | None = None  # set if the format disambiguates 1,234 and 1.234
    header_line: int | None = None  # set if the row of names might be a row of data
    positional_columns: Sequence[str] = ()  # columns identified only by their order
    non_feature_columns: Sequence[str] = ()  # columns that the file marks as not being features
    partition_columns: Sequence[str] = ()  # text from the names of the file's directories
    weight_column: str | None = None  # set if the format itself gives each row a weight
    # Set if columns were parsed as floats, which loses their notation; see `allows_floats`.
    read_as_text: Callable[[], RawTable] | None = None

    @property
    def row_count(self) -> int:
        return len(next(iter(self.columns.values())))

    def is_typed_column(self, name: str) -> bool:
        return self.is_typed and self.find_column(name) not in self.partition_columns

    @cached_property
    def _names_by_normalized_name(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.columns:
            names[normalize_text(name)].append(name)
        return names

    def find_column(self, name: str) -> str | None:
        """Return the column name that matches `name`, ignoring case and spacing if necessary."""
        if name in self.columns:
            return name
        matches = self._names_by_normalized_name.get(normalize_text(name), [])
        if len(matches) > 1:
            raise InputError(
                f"{self.source}: {format_value(name)} could be any of the columns {matches}"
            )
        return matches[0] if matches else None

    def require_column(self, name: str) -> str:
        """Return the column name that matches `name`, which may be a positional column's index."""
        positional_count = len(self.positional_columns)
        if _is_column_index(name) and -positional_count <= int(name) < positional_count:
            return self.positional_columns[int(name)]
        column = self.find_column(name)
        if column is not None:
            return column
        available_names = format_names(list(self.columns))
        message = f"has no column {format_value(name)}; its columns are {available_names}"
        if self.header_line is not None and (
            _is_column_index(name) or 2 * self._count_data_like_names() >= len(self.columns)
        ):
            message += f". {self._format_header_hint()}"
        raise InputError(f"{self.source} {message}", name)

    def check_header(self, target: str) -> None:
        """Reject a data row that was detected as the header because it contains `target`."""
        names = list(self.columns)
        enumerations = (list(map(str, range(start, start + len(names)))) for start in (0, 1))
        if (
            self.header_line is not None
            and self._contains_column_name(target)
            and self._count_data_like_names() == len(names)
            and names not in enumerations
        ):
            raise InputError(f"{self.source} seems to have no header. {self._format_header_hint()}")

    def _contains_column_name(self, name: str) -> bool:
        """Return whether the name of a column is also one of its values."""
        return (cast_to_text(self.columns[name]) == name).any()

    def _count_data_like_names(self) -> int:
        numeric_mask = pl.Series(list(self.columns)).str.contains(_NUMERIC_NAME_PATTERN)
        pairs = zip(self.columns, numeric_mask, strict=True)
        return sum(is_numeric or self._contains_column_name(name) for name, is_numeric in pairs)

    def _format_header_hint(self) -> str:
        source = self.source
        return f"If {source.unit} {self.header_line} is not a header, {source.no_header_hint}"

    def get_scalar_column(self, name: str) -> pl.Series:
        """Return a column after checking that it holds only text, numbers, booleans and nulls."""
        column = self.columns[name]
        invalid_index = None
        if column.dtype == pl.Object:
            for row_index, cell in enumerate(column.to_list()):
                if cell is not None and get_json_type(cell) is None:
                    invalid_index = row_index
                    break
        elif column.dtype.is_nested() or column.dtype == pl.Binary:
            invalid_index = column.is_not_null().arg_max() or 0
        if invalid_index is not None:
            message = "a cell must be text, a number, true, false or null"
            raise self.make_error(invalid_index, name, message)
        return column

    def make_error(self, row_index: int, column: str | None, message: str) -> InputError:
        return self.source.make_error(self.get_line_number(row_index), column, message)


class TableSource(Protocol):
    """A range of table rows that readers accept instead of a file path."""

    def read_table(self, options: ReadOptions, /) -> RawTable: ...


def _is_column_index(name: str) -> bool:
    return name.removeprefix("-").isdecimal() and len(name) < 10


def format_names(names: Sequence[str]) -> str:
    suffix = ", ..." if len(names) > _MAX_DISPLAYED_NAMES else ""
    return ", ".join(map(format_value, names[:_MAX_DISPLAYED_NAMES])) + suffix


def strip_text[Text: (pl.Series, pl.Expr)](text: Text) -> Text:
    """Strip surrounding whitespace, and replace empty strings with null."""
    text = text.str.strip_chars()
    if isinstance(text, pl.Series) and text.str.len_bytes().min() != 0:
        return text
    return text.replace("", None)


def make_series(cells: Sequence[Any]) -> pl.Series:
    """Build a series from Python values. Values of mixed types get the `Object` dtype."""
    dtype = _DTYPE_BY_CELL_TYPES.get(frozenset(map(type, cells)) - {type(None)})
    if dtype is not None:
        with suppress(OverflowError, TypeError):  # an integer that exceeds 64 bits
            return pl.Series(cells, dtype=dtype)
    return pl.Series(cells, dtype=pl.Object)


def concatenate_series(chunks: Sequence[pl.Series]) -> pl.Series:
    """Concatenate typed series. polars alone would cast true to 1, or 1 to text."""
    if len(chunks) == 1:
        return chunks[0]
    if any(chunk.dtype != chunks[0].dtype for chunk in chunks):
        chunks = [cast_to_text(chunk) if chunk.dtype.is_temporal() else chunk for chunk in chunks]
    elif chunks[0].dtype.is_temporal():
        return pl.concat(chunks)
    dtypes = {chunk.dtype for chunk in chunks} - {pl.Null()}
    if all(dtype.is_numeric() for dtype in dtypes) or dtypes in ({pl.String()}, {pl.Boolean()}):
        frames = [chunk.to_frame("") for chunk in chunks]
        return pl.concat(frames, how="vertical_relaxed").to_series()
    return make_series([cell for chunk in chunks for cell in chunk.to_list()])


def cast_to_text(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Object:
        strings = [None if cell is None else format_scalar(cell) for cell in column.to_list()]
        return pl.Series(column.name, strings, pl.String)
    if column.dtype.is_temporal():
        return format_temporal_series(column)
    return column if column.dtype == pl.String else column.cast(pl.String)


def find_first_true(mask: pl.Series) -> int | None:
    return int(mask.arg_true()[0]) if mask.any() else None

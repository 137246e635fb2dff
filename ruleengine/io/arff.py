"""Reader for Weka's ARFF format and KEEL's variant of it, which ARFF libraries reject."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ruleengine.core.spelling import normalize_text
from ruleengine.io.header import TextRecord, iter_text_blocks
from ruleengine.io.limits import check_column_count, check_expansion_ratio
from ruleengine.io.parsing import check_numbers, make_numeric_series, parse_numbers
from ruleengine.io.table import RawTable, SourceInfo, find_first_true, strip_text
from ruleengine.utils.errors import InputError, format_value

_QUOTED_PATTERN = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_QUOTED_VALUE_PATTERN = rf"(?<![^\s,{{])(?:{_QUOTED_PATTERN})"  # elsewhere a quote is a literal
_ATTRIBUTE_PATTERN = re.compile(
    rf"@attribute\s+({_QUOTED_PATTERN}|[^\s{{]+)\s*"
    rf"(?:\{{((?:{_QUOTED_VALUE_PATTERN}|[^}}])*+)\}}|([a-z]+))",
    re.I,
)
_UNCOMMENTED_PATTERN = re.compile(rf"(?:{_QUOTED_VALUE_PATTERN}|[^%])*+")
_WEIGHT_PATTERN = re.compile(r"(?<=[\s,}])\{\s*+([^\s{}'\",]++)\s*+\}$")
_SPARSE_PAIR_PATTERN = re.compile(rf"\d++\s++(?:{_QUOTED_PATTERN}|[^\s,]++)")
# Weka separates values at any whitespace, but other writers leave spaces in values unquoted. So
# these are tried in order: commas; commas and tabs; commas and whitespace.
_VALUE_PATTERNS = [
    re.compile(rf"""\s*+((?:\d+\s+)?(?:{_QUOTED_PATTERN})|(?!['"])[^,%]*+)\s*+(,|%|$)"""),
    re.compile(rf"""\s*+({_QUOTED_PATTERN}|(?!['"])[^,\t]*+) *+(\s*+,|\t|$)"""),
    re.compile(rf"""\s*+({_QUOTED_PATTERN}|(?!['"])[^,\s]*+)(\s*+,|\s|$)"""),
]
_SPARSE_VALUE_PATTERN = re.compile(r"(\d{1,9})\s+(.+)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_NUMERIC_TYPES = ("numeric", "real", "integer")
_TEXT_TYPES = ("string", "date")
_ARFF_MISSING_TOKENS = ("?", "<null>")
_WEIGHT_COLUMN = "{instance weight}"

type _NumberedLines = Iterator[tuple[int, str]]


class _ArffAttribute(NamedTuple):
    is_numeric: bool
    nominal_values: list[str]

    @property
    def sparse_default(self) -> str:
        """The value of this attribute in a sparse row that omits it."""
        return "0" if self.is_numeric else next(iter(self.nominal_values), "")


def read_arff(text: bytes, source: SourceInfo) -> RawTable:
    lines = _iter_content_lines(text)
    attributes = _read_header(lines, source)
    check_column_count(source, len(attributes))
    data_lines = list(lines)
    check_expansion_ratio(source, len(text), len(data_lines) * len(attributes), "cells")
    if not data_lines:
        raise InputError(f"{source} has no rows of data")
    defaults = [attribute.sparse_default for attribute in attributes.values()]
    sparse_row_count = sum(line.startswith("{") for _, line in data_lines)
    default_text_size = sparse_row_count * sum(map(len, defaults))
    check_expansion_ratio(source, len(text), default_text_size, "bytes of text")

    rows = [(line_number, *_split_weight(line)) for line_number, line in data_lines]
    records = (_parse_row(line, line_number, defaults, source) for line_number, line, _ in rows)
    frame = pl.concat(iter_text_blocks(source, records, len(defaults)))
    columns = {
        name: strip_text(column).alias(name) for name, column in zip(attributes, frame, strict=True)
    }
    line_numbers = [line_number for line_number, _ in data_lines]
    table = RawTable(source, columns, line_numbers.__getitem__, is_typed=True)
    if any(weight for _, _, weight in rows):
        weights = pl.Series(_WEIGHT_COLUMN, [weight or "1" for _, _, weight in rows])
        columns |= {_WEIGHT_COLUMN: weights}
        table = replace(
            table,
            columns=columns,
            non_feature_columns=[_WEIGHT_COLUMN],
            weight_column=_WEIGHT_COLUMN,
        )
    for name, attribute in attributes.items():
        if attribute.nominal_values:
            _check_nominal_values(table, name, attribute.nominal_values)

    numeric_names = [name for name, attribute in attributes.items() if attribute.is_numeric]
    parsed = parse_numbers([columns[name] for name in numeric_names], table.row_count)
    check_numbers(table, numeric_names, parsed)
    numeric_columns = {
        name: make_numeric_series(columns[name], values, formats)
        for name, values, formats in zip(numeric_names, *parsed, strict=True)
    }
    return replace(table, columns=columns | numeric_columns)


def _iter_content_lines(text: bytes) -> _NumberedLines:
    """Yield the number and stripped text of each line that is neither blank nor a comment."""
    for line_number, raw_line in enumerate(io.BytesIO(text), 1):
        line = raw_line.decode().strip()
        if line and not line.startswith("%"):
            yield line_number, line


def _read_header(lines: _NumberedLines, source: SourceInfo) -> dict[str, _ArffAttribute]:
    """Consume `lines` through the @data line, and return the attributes by name."""
    attributes: dict[str, _ArffAttribute] = {}
    for line_number, line in lines:
        if line.lower().startswith("@data") and attributes:
            return attributes
        if line.lower().startswith(("@relation", "@input", "@output")):
            continue
        match = _ATTRIBUTE_PATTERN.match(line)
        if match is None:
            message = (
                f"expected @attribute NAME TYPE, or @data after those, not {format_value(line)}"
            )
            raise source.make_error(line_number, None, message)
        name = _strip_quotes(match[1]).strip()
        type_name = (match[3] or "").lower()
        if type_name and type_name not in _NUMERIC_TYPES + _TEXT_TYPES:
            message = f"the type {format_value(type_name)} is not supported"
            raise source.make_error(line_number, name, message)
        if name in attributes:
            raise source.make_error(line_number, name, "an earlier attribute has the same name")
        nominal_values = (
            _split_nominal_values(match[2].strip(), source, line_number) if match[2] else []
        )
        attributes[name] = _ArffAttribute(
            type_name in _NUMERIC_TYPES, list(map(_strip_quotes, nominal_values))
        )
    raise InputError(f"{source} has no @data line, so it is not a complete ARFF file")


def _split_nominal_values(text: str, source: SourceInfo, line_number: int) -> list[str]:
    splits = list(_iter_splits(text, source, line_number))
    values = next((values for values in splits if len(values) > 1), splits[0])
    # `{New York}` may declare one value or two.
    return values + splits[0] if len(splits[0]) < len(values) else values


def _split_weight(line: str) -> tuple[str, str | None]:
    """Return a data line without its comment and instance weight, and that weight."""
    if "%" in line and (match := _UNCOMMENTED_PATTERN.match(line)):
        line = match[0].rstrip()
    if line.endswith("}") and (match := _WEIGHT_PATTERN.search(line)):
        return line[: match.start()].rstrip().removesuffix(",").rstrip(), match[1]
    return line, None


def _parse_row(line: str, line_number: int, defaults: list[str], source: SourceInfo) -> TextRecord:
    if line.startswith("{") and line.endswith("}"):
        cells = _parse_sparse_row(line[1:-1], line_number, defaults, source)
        return TextRecord(line_number, line_number, cells)
    cells = line.split(",")
    has_quotes = "'" in line or '"' in line
    if has_quotes or len(cells) < len(defaults):
        for cells in _iter_splits(line, source, line_number):
            if len(cells) >= len(defaults):
                break
        if len(cells) > len(defaults) and "," in line:  # report the count between the commas
            cells = next(_iter_splits(line, source, line_number))
    if has_quotes or any(token in line for token in _ARFF_MISSING_TOKENS):
        cells = list(map(_parse_value, cells))
    return TextRecord(line_number, line_number, cells)


def _parse_sparse_row(
    text: str, line_number: int, defaults: list[str], source: SourceInfo
) -> list[str]:
    if "\t" in text and not _SPARSE_PAIR_PATTERN.sub("", text).strip():
        pairs = _SPARSE_PAIR_PATTERN.findall(text)
    else:
        pairs = next(_iter_splits(text, source, line_number))
    cells = defaults.copy()
    for pair in filter(None, pairs):
        match = _SPARSE_VALUE_PATTERN.fullmatch(pair)
        if match is None or int(match[1]) >= len(cells):
            message = (
                f"{format_value(pair)} is not an attribute index below {len(cells)} "
                "followed by a value"
            )
            raise source.make_error(line_number, None, message)
        cells[int(match[1])] = _parse_value(match[2])
    return cells


def _iter_splits(text: str, source: SourceInfo, line_number: int) -> Iterator[list[str]]:
    """Yield the values of `text` for each of `_VALUE_PATTERNS` that fits it, or raise.

    ARFF mixes two quote characters, and the `csv` module supports only one at a time.
    """
    is_valid = False
    for pattern in _VALUE_PATTERNS:
        values = []
        offset = 0
        while match := pattern.match(text, offset):
            values.append(match[1].strip())
            if match[2] in ("", "%"):
                is_valid = True
                yield values
                break
            offset = match.end()
    if not is_valid:
        message = "a quote is unterminated, or text follows the closing quote"
        raise source.make_error(line_number, None, message)


def _parse_value(text: str) -> str:
    """Return a value without its quotes, or "" if it is missing. A quoted `?` is a value."""
    return "" if text.strip() in _ARFF_MISSING_TOKENS else _strip_quotes(text)


def _strip_quotes(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), value[1:-1])


def _check_nominal_values(table: RawTable, name: str, nominal_values: list[str]) -> None:
    column = table.columns[name]
    declared = set(map(normalize_text, nominal_values))
    undeclared = [
        value for value in column.drop_nulls().unique() if normalize_text(value) not in declared
    ]
    if undeclared and (row_index := find_first_true(column.is_in(undeclared))) is not None:
        message = f"{format_value(column[row_index])} is not among the attribute's values"
        raise table.make_error(row_index, name, message)

"""Reads training files, and infers the type of each column where the format declares none."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from ruleengine.core.learner import Learner, ProgressCallback
from ruleengine.core.manifest import MAX_CLASSES
from ruleengine.core.model import Model
from ruleengine.core.scalars import MAX_MAGNITUDE, get_json_type
from ruleengine.core.spelling import find_null_like_texts
from ruleengine.core.units import PLAIN_NUMBER_PATTERN
from ruleengine.drift.training import fit_with_distributions
from ruleengine.io.formats import read_raw_table
from ruleengine.io.parsing import (
    NumberFormat,
    ParsedNumbers,
    check_numbers,
    make_numeric_series,
    parse_numbers,
)
from ruleengine.io.table import (
    RawTable,
    ReadOptions,
    TableSource,
    cast_to_text,
    concatenate_series,
    find_first_true,
)
from ruleengine.preprocessing.columns import FactorizedColumn, factorize_column, merge_spellings
from ruleengine.preprocessing.dataset import WEIGHT_RANGE_DESCRIPTION, is_valid_weight
from ruleengine.preprocessing.text_inference import (
    CATEGORICAL_HINT,
    PADDED_CODE_PATTERN,
    has_many_fractions,
    infer_text_numbers,
    sample_text,
)
from ruleengine.utils.errors import CellError, InputError, RowError, format_value
from ruleengine.utils.typing import Float64Array, Int64Array, UInt8Array

_LEADING_ZERO_PATTERN = r"^0\d+$"
_MIN_PRECHECKED_ROWS = 10_000  # in a shorter column, parsing costs less than inspecting a sample

# Receives a row index, a column name and a message.
type CellErrorFactory = Callable[[int, str, str], InputError]


class TrainingData(NamedTuple):
    features: pl.DataFrame
    classes: pl.Series  # has the name of the target column
    categorical: list[str]  # like `exclude`, with the names as the file spells them
    exclude: list[str]
    weights: Float64Array
    row_indices: Int64Array  # each row's index among all rows that were read
    unlabeled_count: int  # of the rows that were skipped because they have no class
    make_error: CellErrorFactory  # takes one of `row_indices`
    raw_columns: Mapping[str, pl.Series] = {}  # uninterpreted; indexed by `row_indices`
    decimal_separator: str | None = None  # of `raw_columns`

    def select_rows(self, indices: Int64Array) -> TrainingData:
        return self._replace(
            features=pl.DataFrame([column.gather(indices) for column in self.features]),
            classes=self.classes.gather(indices),
            weights=self.weights[indices],
            row_indices=self.row_indices[indices],
        )

    def configure_learner[Method: Learner](self, learner: Method) -> Method:
        """Return an unfitted copy of `learner` whose parameters name these columns."""
        options = {"categorical": self.categorical, "exclude": self.exclude}
        overrides = {
            key: names or None
            for key, names in options.items()
            if names or getattr(learner, key, None)  # the learner's list may name only the target
        }
        return learner.with_parameters(**overrides)

    def fit_model(
        self, learner: Learner, estimate: bool, progress: ProgressCallback = str
    ) -> Model:
        with self.locate_errors():
            return fit_with_distributions(
                learner, self.features, self.classes, self.weights, estimate, progress
            )

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Name the file and the line in an error about one of these rows."""
        try:
            yield
        except RowError as error:
            row_index = int(self.row_indices[error.row_index])
            raise self.make_error(row_index, str(error.field), error.reason) from None


class ColumnSummary(NamedTuple):
    name: str
    missing_count: int
    category_count: int | None  # `None` for a numeric column


class TableSummary(NamedTuple):
    """Statistics of a training table, which remain available after its rows are released."""

    row_count: int
    columns: list[ColumnSummary]
    target: str
    unlabeled_count: int


def validate_classes(
    column: pl.Series, make_error: CellErrorFactory, hint: str = ""
) -> FactorizedColumn:
    """Factorize a target column. Raise for a fraction or too many classes."""
    classes = factorize_column(column, column.name)

    def make_class_error(class_index: int, message: str) -> InputError:
        return make_error(int((classes.indices == class_index).argmax()), column.name, message)

    is_fraction = [isinstance(value, float) and not value.is_integer() for value in classes.values]
    if any(is_fraction):
        class_index = next(index for index in classes.indices if index >= 0 and is_fraction[index])
        raise make_class_error(
            class_index,
            f"the target is continuous (it has {classes.values[class_index]}), not classes{hint}",
        )
    if len(classes.values) > MAX_CLASSES:
        raise make_class_error(
            MAX_CLASSES,
            f"the target has {len(classes.values):,} different values, so it is continuous or an "
            f"identifier; the limit is {MAX_CLASSES:,} classes",
        )
    return classes


def read_weights(table: RawTable, weight_column: str | None) -> Float64Array:
    """Return the validated weight of each row, from `weight_column` or else the format."""
    weight_column = table.weight_column if weight_column is None else weight_column
    if weight_column is None:
        return np.ones(table.row_count)
    name = table.require_column(weight_column)
    parsed = parse_numbers([table.get_scalar_column(name)], table.row_count)
    check_numbers(table, [name], parsed)
    weights: Float64Array = parsed.values[0]
    invalid_indices = np.flatnonzero(~is_valid_weight(weights))
    if len(invalid_indices):
        message = f"a weight must be {WEIGHT_RANGE_DESCRIPTION}"
        raise table.make_error(int(invalid_indices[0]), name, message)
    return weights


def read_training_data(
    paths: Sequence[Path | TableSource],
    target: str,
    has_header: bool,
    categorical: Sequence[str] = (),
    worksheet: str | None = None,
    weight_column: str | None = None,
    exclude: Sequence[str] = (),
    raw_names: Sequence[str] = (),
) -> TrainingData:
    """Read the rows that have a class. The columns in `exclude` are kept, but not read.

    The columns in `raw_names`, even excluded ones, are also returned as the files have them.
    """
    options = ReadOptions([target], has_header, worksheet, allows_floats=not raw_names)
    tables = [read_raw_table(path, options) for path in paths]
    if _needs_number_notation(tables, [target, *categorical]):
        tables = [table.read_as_text() if table.read_as_text else table for table in tables]
    target = tables[0].require_column(target)
    tables[0].check_header(target)
    raw_columns = {
        name: concatenate_series(
            [table.get_scalar_column(table.require_column(name)) for table in tables]
        )
        for name in raw_names
    }
    categorical_names = [tables[0].require_column(name) for name in categorical]
    discrete_names = (target, *categorical_names)
    weights = np.concatenate([read_weights(table, weight_column) for table in tables])
    if weight_column is not None:
        if tables[0].require_column(weight_column) in discrete_names:
            raise InputError(
                f"{format_value(weight_column)} cannot hold both weights and categories"
            )
        tables = [_exclude_from_features(table, weight_column) for table in tables]
    excluded_names = list(map(tables[0].require_column, exclude))
    if target in excluded_names:
        raise InputError(f"exclude lists the target {format_value(target)}", "exclude")
    tables = _align_columns(tables, target, excluded_names)
    make_error = partial(_make_cell_error, tables)

    columns = {name: concatenate_table_column(tables, name) for name in tables[0].columns}
    typed_names = {name for name in columns if _has_declared_type(tables, name)}
    # Integer columns need no parsing, except classes and categories: they must stay exact.
    text_columns = {
        name: cast_to_text(column)
        for name, column in columns.items()
        if name not in typed_names and (column.dtype == pl.String or name in discrete_names)
    }
    columns |= _parse_text_columns(tables, text_columns, target, categorical_names, make_error)
    for name in list(columns):
        if name in typed_names:
            columns[name] = _read_typed_column(columns[name], make_error, name in discrete_names)

    classes = columns.pop(target)
    if classes.dtype.is_temporal() or (target in categorical_names and classes.dtype.is_float()):
        classes = cast_to_text(classes)
    classes = _normalize_classes(classes, is_typed=target in typed_names)
    labeled_indices = _find_labeled_rows(classes, make_error)
    if not len(labeled_indices):
        raise InputError(f"no row of {tables[0].source} has a class in {format_value(target)}")
    categorical_features = [name for name in categorical_names if name != target]
    unlabeled_count = len(classes) - len(labeled_indices)
    data = TrainingData(
        pl.DataFrame(columns),
        classes,
        categorical_features,
        excluded_names,
        weights,
        np.arange(len(classes)),
        unlabeled_count,
        make_error,
        raw_columns,
        tables[0].decimal_separator,
    )
    return data.select_rows(labeled_indices) if unlabeled_count else data


def _needs_number_notation(tables: list[RawTable], discrete_names: Sequence[str]) -> bool:
    """Return whether a column that was parsed as floats is discrete, or is text in some table."""
    if not any(table.read_as_text for table in tables):
        return False
    first_names, *other_names = (
        {name for name, column in table.columns.items() if column.dtype.is_float()}
        for table in tables
    )
    return (
        not all(table.read_as_text for table in tables)
        or any(names != first_names for names in other_names)
        or not first_names.isdisjoint(map(tables[0].require_column, discrete_names))
    )


def _find_labeled_rows(classes: pl.Series, make_error: CellErrorFactory) -> Int64Array:
    """Validate `classes`, and return the indices of the rows that have one."""
    if classes.dtype == pl.String and classes.n_unique() <= MAX_CLASSES:  # cheaper than factorizing
        return np.flatnonzero(classes.is_not_null().to_numpy())
    hint = "; if they are classes, list the column with `categorical`"
    return np.flatnonzero(validate_classes(classes, make_error, hint).indices >= 0)


def find_missing_classes(column: pl.Series, *, is_typed: bool) -> pl.Series:
    """Return the mask of the cells that are empty, or mark a missing value in a text file."""
    if is_typed or column.dtype != pl.String:
        return column.is_null()
    texts = set(column.unique())
    tokens = find_null_like_texts(texts) | (texts & {"?"})
    return column.is_in(list(tokens)).fill_null(True) if tokens else column.is_null()


def _normalize_classes(column: pl.Series, *, is_typed: bool) -> pl.Series:
    if column.dtype != pl.String:
        return column
    is_missing = find_missing_classes(column, is_typed=is_typed)
    if is_missing.any():
        column = column.set(is_missing, None)
    distinct = factorize_column(column.unique(), column.name)
    if merge_spellings(distinct).values == distinct.values:
        return column
    values, indices = merge_spellings(factorize_column(column, column.name))
    return pl.Series(column.name, [*values, None], pl.String).gather(indices)


def _exclude_from_features(table: RawTable, name: str) -> RawTable:
    non_feature_columns = [*table.non_feature_columns, table.require_column(name)]
    return replace(table, non_feature_columns=non_feature_columns)


def _align_columns(
    tables: list[RawTable], target: str, excluded_names: Collection[str]
) -> list[RawTable]:
    """Keep only the target and the features, named and ordered as in the first table."""
    first = tables[0]
    names = [
        name for name in first.columns if name == target or name not in first.non_feature_columns
    ]
    if len(names) < 2:
        raise InputError(f"{first.source} has no column besides {format_value(target)}")
    for table in tables[1:]:
        for name in table.columns:
            if name not in table.non_feature_columns and first.find_column(name) is None:
                raise InputError(
                    f"{table.source} has a column {format_value(name)} that {first.source} lacks"
                )
    aligned_tables = []
    for table in tables:
        nulls = pl.Series(dtype=pl.Null).extend_constant(None, table.row_count)
        columns = {
            name: nulls
            if name in excluded_names
            else table.get_scalar_column(table.require_column(name))
            for name in names
        }
        aligned_tables.append(replace(table, columns=columns))
    return aligned_tables


def _make_cell_error(
    tables: list[RawTable], row_index: int, column: str, message: str
) -> InputError:
    """Return an error for the row at `row_index` in the concatenation of `tables`."""
    for table in tables:
        if row_index < table.row_count:
            break
        row_index -= table.row_count
    return table.make_error(row_index, column, message)


def concatenate_table_column(tables: list[RawTable], name: str) -> pl.Series:
    chunks = [table.columns[name] for table in tables]
    is_typed = all(table.is_typed_column(name) for table in tables)
    is_parsed = all(table.read_as_text for table in tables) and chunks[0].dtype.is_float()
    if not (is_typed or is_parsed or all(chunk.dtype.is_integer() for chunk in chunks)):
        chunks = list(map(cast_to_text, chunks))
    return concatenate_series(chunks).alias(name)


def _has_declared_type(tables: list[RawTable], name: str) -> bool:
    """Return whether all tables are typed, or a typed one declares the column as text."""
    return all(table.is_typed_column(name) for table in tables) or any(
        table.is_typed_column(name) and table.columns[name].dtype == pl.String for table in tables
    )


def _read_typed_column(
    column: pl.Series, make_error: CellErrorFactory, allow_mixed_types: bool
) -> pl.Series:
    if column.dtype.is_float():
        row_index = find_first_true(column.abs() > MAX_MAGNITUDE)
        if row_index is not None:
            raise make_error(row_index, column.name, f"{column[row_index]} is not a finite number")
    if column.dtype == pl.Object and not allow_mixed_types:
        json_types = np.array([get_json_type(cell) or "" for cell in column.to_list()])
        is_number = json_types == get_json_type(0)
        is_other = json_types == get_json_type(True)  # schema inference judges text among numbers
        if is_number.any() and is_other.any():
            row_index = int(min(is_other, is_number, key=np.count_nonzero).argmax())
            message = (
                f"{format_value(column[row_index])} is {json_types[row_index]}, "
                f"unlike most of the column; correct it{CATEGORICAL_HINT}"
            )
            raise make_error(row_index, column.name, message)
    return column


def _parse_text_columns(
    tables: list[RawTable],
    text_columns: dict[str, pl.Series],
    target: str,
    categorical_names: Collection[str],
    make_error: CellErrorFactory,
) -> dict[str, pl.Series]:
    """Convert text columns to plain numbers or booleans. Schema inference reads dates and units."""
    row_count = sum(table.row_count for table in tables)
    candidates = {name: text for name, text in text_columns.items() if _may_hold_numbers(text)}
    values, formats = parse_numbers(list(candidates.values()), row_count)
    numeric_index_by_name = {}
    for index, (name, text) in enumerate(candidates.items()):
        if name == target and name in categorical_names:
            continue
        is_discrete = name in categorical_names or (
            name == target and not has_many_fractions(values[index])
        )
        if _is_numeric_text(text, values[index], formats[index], is_discrete):
            numeric_index_by_name[name] = index
        elif not is_discrete and (formats[index] == NumberFormat.INVALID).any():
            try:  # only here is it known that the file could not have marked the cells as text
                infer_text_numbers(text, sample_text(text), is_typed=False)
            except CellError as error:
                raise make_error(error.row_index, name, error.reason) from None

    numeric_indices = list(numeric_index_by_name.values())
    start = 0
    for table in tables:
        row_range = slice(start, start + table.row_count)
        parsed = ParsedNumbers(
            values[numeric_indices, row_range], formats[numeric_indices, row_range]
        )
        check_numbers(table, list(numeric_index_by_name), parsed)
        start = row_range.stop

    # A token such as NA that marks a missing number also marks a missing category.
    missing_tokens = {"?"}
    columns = {}
    for name, index in numeric_index_by_name.items():
        text = text_columns[name]
        columns[name] = make_numeric_series(text, values[index], formats[index])
        if columns[name].null_count() > text.null_count():
            missing_tokens.update(text.filter(columns[name].is_null()).drop_nulls().unique())
    for name in text_columns.keys() - columns.keys():
        columns[name] = _parse_categories(text_columns[name], missing_tokens)
    return columns


def _may_hold_numbers(text: pl.Series) -> bool:
    if len(text) < _MIN_PRECHECKED_ROWS:
        return True
    sample = sample_text(text)
    return not sample or any(
        re.fullmatch(PLAIN_NUMBER_PATTERN, cell.replace(",", ".")) for cell in sample
    )


def _is_numeric_text(
    text: pl.Series, values: Float64Array, formats: UInt8Array, is_discrete: bool
) -> bool:
    """Return whether to read `text` as numbers. `is_discrete` marks classes and categories."""
    if (formats == NumberFormat.INVALID).any():
        return False
    if np.isnan(values).all():
        return False
    if (np.abs(values) >= (2**53 if is_discrete else 2**63)).any():
        return not is_discrete and text.filter(~np.isnan(values)).str.contains(r"\D").any()
    code_pattern = _LEADING_ZERO_PATTERN if is_discrete else PADDED_CODE_PATTERN
    has_codes = not formats.any() and text.str.contains(code_pattern).any()
    if not has_codes:
        return True
    # Zero-padded codes stay text, unless some number has a character other than a digit.
    return text.filter(~np.isnan(values)).str.contains(r"\D").any()


def _parse_categories(text: pl.Series, missing_tokens: set[str]) -> pl.Series:
    is_missing = text.is_in(list(missing_tokens))
    if is_missing.any():
        if "NA" in missing_tokens and not find_null_like_texts(set(text.drop_nulls().unique())):
            is_missing &= text != "NA"
        text = text.set(is_missing.fill_null(False), None)
    first_cell = text.first(ignore_nulls=True)
    if str(first_cell).lower() in ("true", "false"):
        lowercase = text.str.to_lowercase()
        if lowercase.is_in(["true", "false"]).all():
            return lowercase == "true"
    return text


def summarize_table(data: TrainingData) -> TableSummary:
    summaries = []
    for column in data.features:
        is_numeric = column.dtype.is_numeric() and column.name not in data.categorical
        category_count = None if is_numeric else cast_to_text(column).drop_nulls().n_unique()
        summaries.append(ColumnSummary(column.name, column.null_count(), category_count))
    return TableSummary(data.features.height, summaries, data.classes.name, data.unlabeled_count)

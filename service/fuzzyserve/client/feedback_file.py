"""Reads the ids and classes of feedback from data files."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from ruleengine.core.features import UNSEEN_CATEGORY
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.io.formats import read_whole_file
from ruleengine.io.parsing import ClassMatcher
from ruleengine.io.paths import resolve_locations
from ruleengine.io.table import RawTable, ReadOptions, format_names
from ruleengine.utils.errors import InputError, format_value

_MAX_EXACT_FLOAT_INTEGER = 2**53


def read_feedback_files(
    pattern: str,
    id_column: str,
    class_column: str,
    known_classes: Sequence[Scalar],
    has_header: bool,
    worksheet: str | None,
    encoding: str,
) -> tuple[list[str], list[Scalar]]:
    """Return the ids and classes of the labeled rows. Each class is one of `known_classes`."""
    options = ReadOptions([id_column, class_column], has_header, worksheet)
    ids, classes = [], []
    for location in resolve_locations([pattern], encoding):
        table = read_whole_file(location, options)
        id_name = table.require_column(id_column)
        id_cells = table.get_scalar_column(id_name).to_list()
        for row_index, class_value in _iter_classes(table, class_column, known_classes):
            ids.append(_format_id(id_cells[row_index], table, row_index, id_name))
            classes.append(class_value)
    return ids, classes


def match_class(text: str, known_classes: Sequence[Scalar]) -> Scalar:
    """Return the class that `text` spells, in the type that the model has for it."""
    class_index = ClassMatcher(known_classes).find_index(text)
    if np.isnan(class_index) or class_index == UNSEEN_CATEGORY:
        raise InputError(_format_class_error(text, known_classes))
    return known_classes[int(class_index)]


def _format_class_error(value: Scalar, known_classes: Sequence[Scalar]) -> str:
    class_names = format_names(list(map(format_scalar, known_classes)))
    return f"{format_value(value)} is not one of the model's classes: {class_names}"


def _iter_classes(
    table: RawTable, class_column: str, known_classes: Sequence[Scalar]
) -> Iterator[tuple[int, Scalar]]:
    """Yield the index and class of each labeled row."""
    name = table.require_column(class_column)
    column = table.get_scalar_column(name)
    class_indices = ClassMatcher(known_classes).encode_column(column)
    labeled_indices = np.flatnonzero(~np.isnan(class_indices)).tolist()
    if unlabeled_count := table.row_count - len(labeled_indices):
        message = f"{table.source}: rows skipped because they have no class: {unlabeled_count:,}"
        warnings.warn(message, stacklevel=2)
    for row_index in labeled_indices:
        # An id accepts only one label, so a misspelled class could not be corrected later.
        if class_indices[row_index] == UNSEEN_CATEGORY:
            message = _format_class_error(column[row_index], known_classes)
            raise table.make_error(row_index, name, message)
        yield row_index, known_classes[int(class_indices[row_index])]


def _format_id(cell: object, table: RawTable, row_index: int, column_name: str) -> str:
    if cell is None:
        raise table.make_error(row_index, column_name, "the id is missing")
    if not isinstance(cell, float):
        return str(cell)
    # pandas stores an integer column that has a missing value as floats.
    if cell.is_integer() and abs(cell) < _MAX_EXACT_FLOAT_INTEGER:
        return str(int(cell))
    raise table.make_error(row_index, column_name, f"the id {cell} is not text or an exact integer")

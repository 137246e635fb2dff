"""Encodes a whole column of a field's values."""

from collections.abc import Iterator

import numpy as np

from ruleengine.policy.fields import PolicyField
from ruleengine.preprocessing.columns import Column, factorize_column
from ruleengine.utils.errors import InputError, release_frames
from ruleengine.utils.typing import Float64Array


def encode_field_column(
    field: PolicyField, column: Column, is_typed: bool
) -> tuple[Float64Array, Iterator[tuple[int, InputError]]]:
    """Return the encoded values, and lazily the index and the error of each invalid row."""
    cells, cell_indices = factorize_column(column, field.name)
    encoded = np.full(len(cells) + 1, np.nan)  # the index of a missing cell is -1
    errors = {}
    for cell_index, cell in enumerate(cells):
        try:
            encoded[cell_index] = field.encode_value(cell, is_typed)
        except InputError as error:
            errors[cell_index] = release_frames(error)
    invalid_rows = np.flatnonzero(np.isin(cell_indices, list(errors))).tolist() if errors else []
    return encoded[cell_indices], ((row, errors[cell_indices[row]]) for row in invalid_rows)

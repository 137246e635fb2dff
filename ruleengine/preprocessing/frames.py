"""Matches the columns of an `InputFrame` to a model's features, and encodes them as rows."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from ruleengine.core.copy_on_write import LayeredMapping
from ruleengine.core.features import CategoricalFeature, Feature, is_numeric_feature
from ruleengine.core.manifest import Manifest
from ruleengine.preprocessing.columns import (
    Column,
    decode_bit_column,
    factorize_column,
    to_scalar,
    try_cast_to_floats,
)
from ruleengine.preprocessing.containers import InputFrame, make_default_names
from ruleengine.preprocessing.conversion import convert_columns
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import Float64Array

_COPY_BLOCK_CELLS = 1 << 16  # a block of rows stays in the CPU cache while its columns are copied
_POLARS_ROW_THRESHOLD = 2000


def encode_frame(frame: InputFrame, manifest: Manifest) -> Float64Array:
    """Encode `frame` as rows. Columns are matched by name if they have names, else by position."""
    column_indices = find_feature_columns(frame, manifest)
    if frame.matrix is not None and not frame.is_bit_encoded and manifest.is_all_numeric:
        column_count = len(frame.columns)
        if len(column_indices) == column_count and column_indices == list(range(column_count)):
            return frame.matrix
        return frame.matrix[:, column_indices]
    columns = get_feature_columns(frame, manifest)
    return stack_columns(list(map(encode_column, columns, manifest.features, strict=True)))


def try_encode_matrix(X: object, manifest: Manifest) -> Float64Array | None:
    """Return what `encode_frame` would, if `X` is a numeric array that needs no conversion."""
    if not (type(X) is np.ndarray and X.dtype.kind in "iuf" and manifest.is_all_numeric):
        return None
    if X.shape[1:] != (len(manifest.input_names),):
        return None
    values = X.take(manifest.input_indices, axis=1) if manifest.inputs else X
    return values.astype(np.float64, copy=False)


def get_feature_columns(frame: InputFrame, manifest: Manifest) -> list[Column]:
    """Return the column of each feature, with bits, dates and numeric text converted."""
    columns = [frame.columns[index] for index in find_feature_columns(frame, manifest)]
    if frame.is_bit_encoded:
        return [
            decode_bit_column(np.asarray(column), feature)
            for column, feature in zip(columns, manifest.features, strict=True)
        ]
    return convert_columns(manifest.features, columns)


def stack_columns(columns: Sequence[Float64Array]) -> Float64Array:
    """Copy `columns` into a row-major array of shape (row_count, column_count)."""
    rows = np.empty((len(columns[0]), len(columns)))
    block_size = max(1024, _COPY_BLOCK_CELLS // len(columns))
    for start in range(0, len(rows), block_size):
        for column_index, column in enumerate(columns):
            rows[start : start + block_size, column_index] = column[start : start + block_size]
    return rows


def find_feature_columns(frame: InputFrame, manifest: Manifest) -> list[int]:
    """Return the index in `frame` of each feature of `manifest`."""
    column_indices = _match_column_names(frame, manifest.source_names, manifest.input_names)
    return column_indices or manifest.input_indices


def select_columns(frame: InputFrame, names: Sequence[str]) -> list[Column]:
    column_indices = _match_column_names(frame, names, names) or range(len(names))
    return [frame.columns[index] for index in column_indices]


def _match_column_names(
    frame: InputFrame, required_names: Sequence[str], input_names: Sequence[str]
) -> list[int] | None:
    """Return the indices of `required_names`, or `None` if `frame` has the inputs by position."""
    index_by_name = {name: index for index, name in enumerate(frame.names or [])}
    missing_names = [name for name in required_names if name not in index_by_name]
    if not missing_names:
        return [index_by_name[name] for name in required_names]
    has_default_names = list(input_names) == make_default_names(len(input_names))
    if has_default_names and frame.has_integer_names:
        positions = list(map(str, range(len(input_names))))
        if index_by_name.keys() == set(positions):  # a reordered frame of an array's columns
            return [index_by_name[name.removeprefix("x")] for name in required_names]
    # Names are ignored only if one side has arbitrary ones, and none is shared.
    if frame.names is not None and (
        index_by_name.keys() & set(input_names)
        or not (has_default_names or frame.has_integer_names)
    ):
        name = missing_names[0]
        raise InputError(f"the data has no column {format_value(name)}", name)
    if len(frame.columns) != len(input_names):
        raise InputError(
            f"X has {len(frame.columns)} features, but fuzzyserve is expecting {len(input_names)} "
            "features as input"
        )
    return None


def encode_column(column: Column, feature: Feature) -> Float64Array:
    """Encode every cell of a column from `get_feature_columns`."""
    encoded = try_cast_to_floats(column) if is_numeric_feature(feature) else None
    if encoded is not None:
        return encoded
    if isinstance(feature, CategoricalFeature) and feature.is_text:
        return _encode_text(column, feature)
    return _encode_factorized(column, feature)


def _encode_factorized(column: Column, feature: Feature) -> Float64Array:
    values, indices = factorize_column(column, feature.name)
    encoded: Float64Array = np.array([*map(feature.encode_input, values), np.nan])[indices]
    return encoded


def _encode_text(column: Column, feature: CategoricalFeature) -> Float64Array:
    """Look up each cell directly, which is faster than factorizing the column first."""
    is_long = len(column) > max(_POLARS_ROW_THRESHOLD, len(feature.categories))
    if isinstance(column, pl.Series) and column.dtype == pl.String and is_long:
        enum_column = column.cast(pl.Enum(map(str, feature.categories)), strict=False)
        encoded = enum_column.to_physical().to_numpy().astype(np.float64)
        if enum_column.null_count() > column.null_count():
            is_unmatched = np.isnan(encoded) & column.is_not_null().to_numpy()
            encoded[is_unmatched] = _encode_factorized(column.filter(is_unmatched), feature)
        return encoded
    cells = column.to_list() if isinstance(column, pl.Series) else column.tolist()
    encoded_values = feature.encoded_values
    if isinstance(encoded_values, LayeredMapping) and len(cells) > len(encoded_values):
        encoded_values = encoded_values.to_dict()
    try:
        return np.fromiter(map(encoded_values.__getitem__, cells), np.float64, len(cells))
    except KeyError, TypeError:  # a cell is missing, spelled differently, unseen or not a string
        encode_string = cache(feature.encode_input)
        name = feature.name
        return np.array(
            [
                encode_string(cell)
                if type(cell) is str
                else feature.encode_input(to_scalar(cell, name))
                for cell in cells
            ],
            np.float64,
        )

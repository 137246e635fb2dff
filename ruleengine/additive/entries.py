"""The stored entries of an additive model, and their conversion to and from changes.

A code is the table's index in 2 bytes and the entry's key in 8, both big-endian. An entry whose
values are all 0 is not stored.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    CLASS_SUPPORT,
    COLUMNS_PER_CLASS,
    CONTRIBUTION,
    FIRST_CLASS_COLUMN,
    search_keys,
)
from ruleengine.additive.layout import AdditiveLayout
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.jit.hashing import group_equal_rows
from ruleengine.utils.errors import ModelFormatError
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

CONTRIBUTION_COLUMNS = slice(FIRST_CLASS_COLUMN + CONTRIBUTION, None, COLUMNS_PER_CLASS)
CLASS_SUPPORT_COLUMNS = slice(FIRST_CLASS_COLUMN + CLASS_SUPPORT, None, COLUMNS_PER_CLASS)

_CODE_DTYPE = np.dtype([("table_index", ">u2"), ("key", ">i8")])
_MAX_VALUE = 1e250  # so that no sum overflows


class EntrySet(NamedTuple):
    """Entries in the order of writing: a later one replaces an earlier one with the same key."""

    keys: Int64Array  # (entry_count, 2), as in `TableLayout.keys`
    values: Float64Array  # (entry_count, column_count)

    def apply_deletions(self) -> EntrySet:
        """Return the entries without the keys whose last values are all 0."""
        is_stored = self.values.any(axis=1)
        if is_stored.all():
            return self
        is_last, _ = group_equal_rows(self.keys[::-1].copy())
        is_stored &= is_last[::-1]
        return EntrySet(self.keys[is_stored], self.values[is_stored])


def count_columns(class_count: int) -> int:
    return FIRST_CLASS_COLUMN + COLUMNS_PER_CLASS * class_count


def pad_columns(values: Float64Array, class_count: int) -> Float64Array:
    """Return a copy of `values` with zeros for the classes that it lacks."""
    padded = np.zeros((len(values), count_columns(class_count)))
    padded[:, : values.shape[1]] = values
    return padded


def _pack_records(keys: Int64Array) -> AnyArray:
    records = np.empty(len(keys), _CODE_DTYPE)
    records["table_index"], records["key"] = keys.T
    return records


def encode_codes(keys: Int64Array) -> PackedCodes:
    offsets = np.arange(len(keys) + 1) * _CODE_DTYPE.itemsize
    return PackedCodes(_pack_records(keys).view(np.uint8), offsets)


def format_rule_ids(keys: Int64Array) -> list[str]:
    """Return the code of each key in hexadecimal."""
    return _pack_records(keys).tobytes().hex(" ", _CODE_DTYPE.itemsize).split()


def decode_codes(codes: PackedCodes) -> Int64Array:
    """Return the key of each code. A code of the wrong length gets the table index -1."""
    is_valid = np.diff(codes.offsets) == _CODE_DTYPE.itemsize
    valid_codes = codes if is_valid.all() else codes.select_codes(np.flatnonzero(is_valid))
    records = np.ascontiguousarray(valid_codes.data).view(_CODE_DTYPE)
    keys = np.full((len(codes), 2), -1)
    keys[is_valid, 0], keys[is_valid, 1] = records["table_index"], records["key"]
    return keys


def decode_changes(changes: Iterable[Change], class_count: int) -> EntrySet:
    """Return what `changes` write, with a deletion as zeros. Invalid values raise an error."""
    key_groups = [np.empty((0, 2), np.int64)]
    value_groups = [np.empty((0, count_columns(class_count)))]
    for change in changes:
        _check_values(change.values, class_count)
        if len(change.deleted_codes):
            key_groups.append(decode_codes(change.deleted_codes))
            value_groups.append(pad_columns(np.empty((len(change.deleted_codes), 0)), class_count))
        key_groups.append(decode_codes(change.codes))
        value_groups.append(pad_columns(change.values, class_count))
    return EntrySet(np.concatenate(key_groups), np.concatenate(value_groups))


def _check_values(values: Float64Array, class_count: int) -> None:
    if values.shape[1] > count_columns(class_count):
        raise ModelFormatError(f"an entry has more values than {class_count} classes need")
    if not abs(values).max(initial=0) <= _MAX_VALUE:
        raise ModelFormatError(f"an entry has a value that is NaN or exceeds {_MAX_VALUE:g}")
    if (values[:, :FIRST_CLASS_COLUMN] < 0).any() or (values[:, CLASS_SUPPORT_COLUMNS] < 0).any():
        raise ModelFormatError("an entry has a negative support")


def find_entries(layout: AdditiveLayout, keys: Int64Array) -> Int64Array:
    """Return the index of the entry of each of `keys`, or -1 if the layout has none."""
    indices = search_keys(layout.tables.keys, np.ascontiguousarray(keys))
    is_found = (layout.tables.keys.take(indices, axis=0, mode="clip") == keys).all(axis=1)
    return np.where(is_found, indices, -1)

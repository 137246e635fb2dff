"""Finds the first entry that fires in one table, for each row of a block."""

import numpy as np

from ruleengine.additive.kernels.layout import (
    Memberships,
    TableLayout,
    UInt32Array,
    compute_table_key,
    find_sparse_entry,
)
from ruleengine.jit.compile import inline
from ruleengine.jit.hashing import get_slot_row, hash_row
from ruleengine.jit.intrinsics import prefetch
from ruleengine.utils.typing import Float64Array


@inline
def _find_sparse_offsets(
    layout: TableLayout,
    table_index: int,
    memberships: Memberships,
    values: Float64Array,
    width: int,
    offsets: UInt32Array,
) -> None:
    """Look up a block of keys. The first two loops prefetch, so that the cache misses overlap."""
    keys = memberships.keys
    for row in range(len(offsets)):
        keys[row, 0] = table_index
        keys[row, 1] = compute_table_key(layout, table_index, memberships, row)
        offsets[row] = hash_row(keys, row, 2) & (len(layout.slots) - 1)
        prefetch(layout.slots, offsets[row])
    for row in range(len(offsets)):
        entry = get_slot_row(layout.slots, offsets[row])
        prefetch(layout.keys, 2 * entry)
        prefetch(values, entry * width)
    for row in range(len(offsets)):
        offsets[row] = find_sparse_entry(layout, keys, row) * width


@inline
def find_block_offsets(
    layout: TableLayout,
    table_index: int,
    memberships: Memberships,
    values: Float64Array,
    width: int,
    offsets: UInt32Array,
) -> None:
    """Write each row's offset in `values`, which has `width` numbers for each entry."""
    if layout.tables[table_index]["is_sparse"]:
        _find_sparse_offsets(layout, table_index, memberships, values, width, offsets)
        return
    terms, axes = memberships.terms, layout.table_axes[table_index]
    strides = layout.strides[table_index]
    # An absent axis has the stride 0. The casts keep the loop in 32-bit vector instructions.
    first_terms, second_terms, third_terms = terms[axes[0]], terms[axes[1]], terms[axes[2]]
    first_stride, second_stride = np.uint32(strides[0] * width), np.uint32(strides[1] * width)
    third_stride = np.uint32(strides[2] * width)
    start = np.uint32(layout.tables[table_index]["start"] * width)
    for row in range(np.uint64(len(offsets))):
        offset = np.uint32(start + first_terms[row] * first_stride)
        offset = np.uint32(offset + second_terms[row] * second_stride)
        offsets[row] = np.uint32(offset + third_terms[row] * third_stride)

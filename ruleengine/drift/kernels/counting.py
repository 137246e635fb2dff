"""Adds rows to the counts of their bins.

A column with k points has k + EXTRA_BIN_COUNT bins. The points of a continuous column are ascending
edges, and bin i holds the values with i edges at or below them. Those of a categorical column are
encoded categories, and bin i holds point i. The last column is the predicted class.
"""

import math

import numpy as np

from ruleengine.jit.compile import KernelArgs, atomic_kernel, inline, kernel
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

# The bins after those of the points. In a continuous column, the first is above the last edge.
OTHER_BIN, UNSEEN_BIN, MISSING_BIN = 0, 1, 2
EXTRA_BIN_COUNT = 3
CHECK_INTERVAL = 16

_TILE_SIZE = 256
_TILE_ROW_THRESHOLD = 16

# The points of all columns, each column's offset in them, and whether it is categorical.
type BinTables = tuple[Float64Array, Int64Array, BoolArray]
# Also the rows, their novel mask and predictions, and the counts, (block_count, bin_count).
type RowArgs = tuple[BinTables, Float64Array, BoolArray, AnyArray, Float64Array]


@inline
def _find_bin(tables: BinTables, column: int, value: float, is_unseen: bool) -> int:
    points, offsets, is_categorical = tables
    start, end = offsets[column], offsets[column + 1]
    # The loops have no early exit, since a mispredicted branch costs more than all comparisons.
    if math.isnan(value):
        index = end + MISSING_BIN
    elif is_categorical[column]:
        index = end + (UNSEEN_BIN if is_unseen else OTHER_BIN)
        for point_index in range(np.uint64(start), np.uint64(end)):
            index = min(index, np.int64(point_index) if points[point_index] == value else index)
    else:
        index = start
        for point_index in range(np.uint64(start), np.uint64(end)):
            index += points[point_index] <= value
    return index + EXTRA_BIN_COUNT * column  # type: ignore[no-any-return]


@inline
def _add_row(args: RowArgs, row: int, counts: Float64Array) -> None:
    tables, rows, novel_mask, predictions, _ = args
    feature_count = rows.shape[1]
    class_index, is_novel = predictions[row]["class_index"], predictions[row]["novel"]
    for column in range(feature_count):
        is_unseen = is_novel and novel_mask[row, column]
        counts[_find_bin(tables, column, rows[row, column], is_unseen)] += 1
    counts[_find_bin(tables, feature_count, float(class_index), class_index < 0)] += 1


@inline
def _add_values(
    tables: BinTables, column: int, values: Float64Array, unseen_count: int, counts: Float64Array
) -> None:
    """Add one column's values with a pass for each point, which vectorizes and scatters nothing."""
    points, offsets, is_categorical = tables
    start, end, shift = offsets[column], offsets[column + 1], EXTRA_BIN_COUNT * column
    remaining_count = 0
    for index in range(len(values)):
        remaining_count += not math.isnan(values[index])
    counts[shift + end + MISSING_BIN] += len(values) - remaining_count
    if is_categorical[column]:
        counts[shift + end + UNSEEN_BIN] += unseen_count
        remaining_count -= unseen_count
    for point_index in range(start, end):
        if not remaining_count:
            break
        point, match_count = points[point_index], 0
        if is_categorical[column]:
            for index in range(len(values)):
                match_count += values[index] == point
        else:
            for index in range(len(values)):
                match_count += values[index] >= point
            match_count = remaining_count - match_count
        counts[shift + point_index] += match_count
        remaining_count -= match_count
    counts[shift + end + OTHER_BIN] += remaining_count


@inline
def _add_tile(
    args: RowArgs, row_indices: Int64Array, values: Float64Array, counts: Float64Array
) -> None:
    """`values` is a buffer with the length of `row_indices`."""
    tables, rows, novel_mask, predictions, _ = args
    feature_count = rows.shape[1]
    _, offsets, is_categorical = tables
    novel_count = no_class_count = 0
    for index in range(len(values)):
        prediction = predictions[np.uint64(row_indices[index])]
        values[index] = prediction["class_index"]
        no_class_count += prediction["class_index"] < 0
        novel_count += prediction["novel"]
    _add_values(tables, feature_count, values, no_class_count, counts)
    for column in range(feature_count):
        for index in range(len(values)):
            values[index] = rows[np.uint64(row_indices[index]), column]
        unseen_count = 0
        if novel_count and is_categorical[column]:
            unseen_bin = offsets[column + 1] + EXTRA_BIN_COUNT * column + UNSEEN_BIN
            for index, row in enumerate(row_indices):
                if predictions[row]["novel"] and novel_mask[row, column]:
                    unseen_count += _find_bin(tables, column, values[index], True) == unseen_bin
        _add_values(tables, column, values, unseen_count, counts)


@kernel
def add_rows(args: RowArgs, row_indices: Int64Array, block_size: int) -> None:
    """Add each `block_size` of the rows at `row_indices` to the next row of the counts."""
    values = np.empty(_TILE_SIZE)
    for block, block_start in enumerate(range(0, len(row_indices), block_size)):
        counts = args[4][block]
        block_indices = row_indices[block_start : block_start + block_size]
        for start in range(0, len(block_indices), _TILE_SIZE):
            tile_indices = block_indices[start : start + _TILE_SIZE]
            if len(tile_indices) >= _TILE_ROW_THRESHOLD:
                _add_tile(args, tile_indices, values[: len(tile_indices)], counts)
            else:
                for row in tile_indices:
                    _add_row(args, row, counts)


@kernel
def pack_row_args(items: RowArgs) -> KernelArgs[RowArgs]:
    return KernelArgs(items)


@atomic_kernel
def add_first_row(args: KernelArgs[RowArgs]) -> bool:
    """Also increment the last count. Return true for the first of each CHECK_INTERVAL rows."""
    items = args.items
    counts = items[4][0]
    _add_row(items, 0, counts)
    counts[-1] += 1
    return int(counts[-1]) % CHECK_INTERVAL == 1


@atomic_kernel
def move_counts(source: Float64Array, target: Float64Array) -> None:
    """Add `source` to `target`, and set it to 0."""
    for index in range(len(source)):
        target[index] += source[index]
        source[index] = 0

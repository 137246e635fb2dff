"""Finds the first rule that matches each row, without a branch that depends on the data.

Rules form blocks of 64, with one bit each. Within a block, the edges of all conditions on a column
split its values into intervals, and each interval has the mask of the rules that it satisfies. A
row's rule is the lowest bit that is set in the masks of all of its columns.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import count_trailing_zeros
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

BLOCK_SIZE = 64
MIN_EDGE_COUNT = 4  # a column with this many is searched by an unrolled loop
FEATURE_SOURCE, FIELD_SOURCE, PROBABILITY_SOURCE = range(3)
_UNDECIDED = -1
_TILE_SIZE = 128  # rows, which stay in the first-level cache for all columns


class PolicyTables(NamedTuple):
    """A policy in the form that the kernels read."""

    block_offsets: Int64Array  # (block_count + 1,); each block's range of `columns`
    columns: Int64Array  # (column_count, 4): source, index in it, and the range of `edges`
    edges: Float64Array  # (interval_count,); each interval's lowest value, from -inf in each range
    interval_masks: Int64Array  # (interval_count,)
    missing_masks: Int64Array  # (column_count,); the rules that NaN satisfies
    rule_count: int
    has_default: bool


@inline
def _intersect_masks(
    tables: PolicyTables,
    column_index: int,
    values: Float64Array,
    masks: Int64Array,
    column: Float64Array,
) -> None:
    # Unsigned indices spare numba's test for negative ones.
    value_index = np.uint64(tables.columns[column_index, 1])
    start = np.uint64(tables.columns[column_index, 2])
    edge_count = np.uint64(tables.columns[column_index, 3]) - start
    missing_mask = tables.missing_masks[column_index]
    if edge_count == MIN_EDGE_COUNT:
        # Selection among constants, on a contiguous copy, compiles to SIMD instructions.
        _, edge_1, edge_2, edge_3 = tables.edges[start : start + edge_count]
        mask_0, mask_1, mask_2, mask_3 = tables.interval_masks[start : start + edge_count]
        for row_index in range(len(masks)):
            column[row_index] = values[row_index, value_index]
        for row_index in range(len(masks)):
            value = column[row_index]
            mask = mask_1 if edge_1 <= value else mask_0
            mask = mask_2 if edge_2 <= value else mask
            mask = mask_3 if edge_3 <= value else mask
            masks[row_index] &= missing_mask if np.isnan(value) else mask
        return
    for row_index in range(len(masks)):
        value = values[row_index, value_index]
        interval_index, remaining_count = start, edge_count
        while remaining_count > np.uint64(1):
            step = remaining_count >> np.uint64(1)
            interval_index += step * np.uint64(tables.edges[interval_index + step] <= value)
            remaining_count -= step
        mask = tables.interval_masks[interval_index]
        masks[row_index] &= missing_mask if np.isnan(value) else mask


@inline
def _evaluate_tile(
    tables: PolicyTables,
    sources: tuple[Float64Array, Float64Array, Float64Array],
    predictions: AnyArray,
    outcomes: Int64Array,
    masks: Int64Array,
    column: Float64Array,
) -> None:
    """`masks` and `column` are (row_count,) scratch space."""
    for row_index in range(len(masks)):
        outcomes[row_index] = _UNDECIDED
    for block_index in range(len(tables.block_offsets) - 1):
        for row_index in range(len(masks)):
            masks[row_index] = -1
        first_column, last_column = tables.block_offsets[block_index : block_index + 2]
        for column_index in range(first_column, last_column):
            values = sources[tables.columns[column_index, 0]]
            _intersect_masks(tables, column_index, values, masks, column)
        for row_index in range(len(masks)):
            rule_index = block_index * BLOCK_SIZE + count_trailing_zeros(masks[row_index])
            is_first_match = (outcomes[row_index] == _UNDECIDED) & (masks[row_index] != 0)
            outcomes[row_index] = rule_index if is_first_match else outcomes[row_index]
    for row_index in range(len(masks)):
        class_offset = (
            0 if tables.has_default else max(predictions[row_index]["class_index"] + 1, 0)
        )
        is_undecided = outcomes[row_index] == _UNDECIDED
        outcomes[row_index] = (
            tables.rule_count + class_offset if is_undecided else outcomes[row_index]
        )


# `tables`, `sources`, `predictions` and `outcomes` as in `evaluate_batch`, then two scratch arrays.
type RowArgs = tuple[
    PolicyTables,
    tuple[Float64Array, Float64Array, Float64Array],
    AnyArray,
    Int64Array,
    Int64Array,
    Float64Array,
]


@kernel
def pack_tables(tables: PolicyTables) -> KernelArgs[PolicyTables]:
    return KernelArgs(tables)


@kernel
def evaluate_batch(
    packed_tables: KernelArgs[PolicyTables],
    rows: Float64Array,
    field_values: Float64Array,
    probabilities: Float64Array,
    predictions: AnyArray,
) -> Int64Array:
    """Return each row's outcome: the index of the rule that matches, or else `rule_count`.

    Without a default, that is `rule_count + 1 + class_index` instead. The three sources, `rows`,
    `field_values` and `probabilities`, have one row for each of `predictions`.
    """
    tables = packed_tables.items
    outcomes = np.empty(len(rows), np.int64)
    masks, column = np.empty(_TILE_SIZE, np.int64), np.empty(_TILE_SIZE)
    for start in range(0, len(rows), _TILE_SIZE):
        end = min(start + _TILE_SIZE, len(rows))
        sources = rows[start:end], field_values[start:end], probabilities[start:end]
        _evaluate_tile(
            tables,
            sources,
            predictions[start:end],
            outcomes[start:end],
            masks[: end - start],
            column,
        )
    return outcomes


@kernel
def pack_row_args(items: RowArgs) -> KernelArgs[RowArgs]:
    """Pack the arguments of `evaluate_row`, each array of which has one row, without copying."""
    return KernelArgs(items)


@kernel
def evaluate_row(args: KernelArgs[RowArgs]) -> int:
    """Return the outcome of the only row, as `evaluate_batch` does."""
    tables, sources, predictions, outcomes, masks, column = args.items
    _evaluate_tile(tables, sources, predictions, outcomes, masks, column)
    return int(outcomes[0])

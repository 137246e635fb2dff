"""Batch inference: sums the tables for a block of rows at a time."""

import math
from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import (
    OTHER_TERM,
    AxisLayout,
    Memberships,
    TableLayout,
    UInt32Array,
    fuzzify_block,
)
from ruleengine.additive.kernels.offsets import find_block_offsets
from ruleengine.core.predictions import ALL_MISSING, INFINITE_VALUE, PredictionBatch
from ruleengine.jit.compile import KernelArgs, inline, kernel
from ruleengine.jit.intrinsics import fused_multiply_add
from ruleengine.utils.typing import Float64Array


class AdditivePredictArgs(NamedTuple):
    axis_layout: AxisLayout
    table_layout: TableLayout
    # (entry_count * width,). With two classes, `width` is 1 and a value is their difference.
    contributions: Float64Array
    memberships: Memberships
    offsets: UInt32Array  # (block_rows,): each row's first value in `contributions`
    scores: Float64Array  # (block_rows * width,)
    is_binary: bool
    allows_all_missing: bool
    rows: Float64Array  # (row_count, feature_count)
    batch: PredictionBatch


@inline
def _interpolate_line(
    values: Float64Array, offset: np.uint64, stride: np.uint64, fraction: float
) -> float:
    lower = values[offset]
    return fused_multiply_add(fraction, values[offset + stride] - lower, lower)


@inline
def _interpolate_plane(
    values: Float64Array,
    offset: np.uint64,
    strides: tuple[np.uint64, np.uint64],
    fractions: tuple[float, float],
) -> float:
    lower = _interpolate_line(values, offset, strides[0], fractions[0])
    upper = _interpolate_line(values, offset + strides[1], strides[0], fractions[0])
    return fused_multiply_add(fractions[1], upper - lower, lower)


@inline
def _add_table(args: AdditivePredictArgs, table_index: int, row_count: int, width: int) -> None:
    layout, values, offsets = args.table_layout, args.contributions, args.offsets
    scores = args.scores
    find_block_offsets(layout, table_index, args.memberships, values, width, offsets[:row_count])
    axes, fractions = layout.table_axes[table_index], args.memberships.fractions
    first, second, third = fractions[axes[0]], fractions[axes[1]], fractions[axes[2]]
    strides = (
        np.uint64(layout.strides[table_index, 0] * width),
        np.uint64(layout.strides[table_index, 1] * width),
    )
    third_stride = np.uint64(layout.strides[table_index, 2] * width)
    continuous_count = layout.tables[table_index]["continuous_count"]
    block, columns = range(np.uint64(row_count)), range(np.uint64(width))
    if continuous_count == 0:
        for row in block:
            for column in columns:
                scores[row * np.uint64(width) + column] += values[offsets[row] + column]
    elif continuous_count == 1:
        for row in block:
            offset, fraction = offsets[row], first[row]
            for column in columns:
                scores[row * np.uint64(width) + column] += _interpolate_line(
                    values, offset + column, strides[0], fraction
                )
    elif continuous_count == 2:
        for row in block:
            offset, plane_fractions = offsets[row], (first[row], second[row])
            for column in columns:
                scores[row * np.uint64(width) + column] += _interpolate_plane(
                    values, offset + column, strides, plane_fractions
                )
    else:
        for row in block:
            offset, plane_fractions = offsets[row], (first[row], second[row])
            for column in columns:
                lower = _interpolate_plane(values, offset + column, strides, plane_fractions)
                upper = _interpolate_plane(
                    values, offset + column + third_stride, strides, plane_fractions
                )
                scores[row * np.uint64(width) + column] += fused_multiply_add(
                    third[row], upper - lower, lower
                )


@inline
def _find_error_code(args: AdditivePredictArgs, row: int) -> int:
    """Return the error code of the row, or 0 if it is valid."""
    has_value, has_infinity = args.allows_all_missing, False
    for value in args.rows[row]:
        has_value |= not np.isnan(value)
        has_infinity |= abs(value) == np.inf
    return INFINITE_VALUE if has_infinity else 0 if has_value else ALL_MISSING


@inline
def _mark_novel_values(args: AdditivePredictArgs, row: int, block_row: int) -> bool:
    has_novel_value = False
    for feature_index in range(args.rows.shape[1]):
        feature, value = args.axis_layout.features[feature_index], args.rows[row, feature_index]
        if feature["is_continuous"]:
            is_novel = (value < feature["min_known"]) | (value > feature["max_known"])
        else:
            is_novel = args.memberships.terms[feature_index, block_row] == OTHER_TERM
        args.batch.novel_mask[row, feature_index] = is_novel
        has_novel_value |= is_novel
    return has_novel_value


@inline
def _write_prediction(args: AdditivePredictArgs, row: int, block_row: int, width: int) -> None:
    scores = args.scores[block_row * width : (block_row + 1) * width]
    predictions, probabilities, novel_mask = args.batch
    best_class = 0
    if args.is_binary:
        best_class = int(scores[0] > 0.0)
        if len(probabilities):
            odds = math.exp(-abs(scores[0]))
            probabilities[row, best_class] = 1.0 / (1.0 + odds)
            probabilities[row, 1 - best_class] = odds / (1.0 + odds)
    else:
        for class_index in range(len(scores)):
            best_class = class_index if scores[class_index] > scores[best_class] else best_class
        if len(probabilities):
            total_odds = 0.0
            for class_index in range(len(scores)):
                probabilities[row, class_index] = math.exp(scores[class_index] - scores[best_class])
                total_odds += probabilities[row, class_index]
            for class_index in range(len(scores)):
                probabilities[row, class_index] /= total_odds
    error_code = _find_error_code(args, row)
    prediction = predictions[row]
    prediction["class_index"] = error_code if error_code else best_class
    prediction["entry_index"] = -1
    prediction["covered"] = not error_code
    prediction["novel"] = len(novel_mask) > 0 and _mark_novel_values(args, row, block_row)
    prediction["by_scan"] = False


@kernel
def pack_predict_args(args: AdditivePredictArgs) -> KernelArgs[AdditivePredictArgs]:
    """Pack `args` without copying its arrays. `AdditivePredictArgs` gives their shapes."""
    return KernelArgs(args)


@kernel
def predict_rows(packed_args: KernelArgs[AdditivePredictArgs]) -> None:
    """Classify `rows` into `batch`, whose empty arrays are skipped."""
    args = packed_args.items
    block_rows = len(args.offsets)
    width = len(args.scores) // block_rows
    for first_row in range(0, len(args.rows), block_rows):
        row_count = min(block_rows, len(args.rows) - first_row)
        fuzzify_block(args.axis_layout, args.rows, first_row, row_count, args.memberships)
        args.scores[:] = 0.0
        for table_index in range(len(args.table_layout.tables)):
            if width == 1:  # the constant lets the compiler remove the inner loops
                _add_table(args, table_index, row_count, 1)
            else:
                _add_table(args, table_index, row_count, width)
        for block_row in range(row_count):
            _write_prediction(args, first_row + block_row, block_row, width)

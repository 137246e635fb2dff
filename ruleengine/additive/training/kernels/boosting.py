"""Boosts the tables of several cross-validation folds at once, with one SIMD lane for each score.

A row has `width` scores: one for each fold with two classes, and otherwise one for each fold and
class. Between exact updates, the gradients follow the second-order approximation of the loss.
"""

from typing import NamedTuple

import numpy as np

from ruleengine.additive.kernels.layout import UInt32Array
from ruleengine.additive.kernels.monotone import ClassColumns, project_onto_chains
from ruleengine.additive.training.kernels.tree import (
    LANES,
    TreeWorkspace,
    add_vector,
    fit_cells,
    fit_tree,
)
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.random import generate_random_bits
from ruleengine.jit.simd import (
    SimdVector,
    broadcast_half,
    load_half,
    reduce_sum,
    select_if_greater,
    store_vector,
)
from ruleengine.utils.typing import AnyArray, Float32Array, Float64Array, Int64Array, UInt8Array

FOLD_COUNT = 8
ROW_GROUP_COUNT = 64  # rows are held out and sampled by group; group g is in fold g % FOLD_COUNT

_REFRESH_INTERVAL = 24  # steps between exact updates of the derivatives
_MAX_SCORE = 30.0
_EXP_SQUARINGS = 7


class BoostingRows(NamedTuple):
    class_indices: Int64Array  # (row_count,)
    weights: Float32Array  # (row_count,)
    row_groups: UInt8Array  # (row_count,)
    fractions: Float32Array  # (axis_count, row_count)
    scores: Float32Array  # (row_count, width)
    derivatives: Float32Array  # (row_count, 2 * width): PAIR_SIZE values for each group of lanes
    training_masks: Float32Array  # (ROW_GROUP_COUNT, width): 0 where the group is held out
    held_out_masks: Float32Array  # (ROW_GROUP_COUNT, width): 1 where it is
    class_count: int
    model_count: int  # the number of folds that have a model


class BoostingTables(NamedTuple):
    tables: AnyArray  # (table_count,) of TRAINING_TABLE_DTYPE
    cells: UInt32Array  # (table_count, 2, row_count): each row's first cell, and its nearest one
    chains: AnyArray  # of CHAIN_DTYPE, with ranges of cells
    values: Float32Array  # (total_cell_count, width)


class BoostingWorkspace(NamedTuple):
    histogram: Float32Array  # (max_cell_count, 2 * width)
    steps: Float32Array  # (max_cell_count, width)
    sample_masks: Float32Array  # (ROW_GROUP_COUNT, width)
    envelope: Float64Array  # (max_terms,)
    tree: TreeWorkspace


@inline
def _compute_exp(vector: SimdVector) -> SimdVector:
    """Approximate the exponential function to about five digits, as (e^(x/128))^128."""
    high, low, one = broadcast_half(_MAX_SCORE), broadcast_half(-_MAX_SCORE), broadcast_half(1)
    vector = select_if_greater(vector, high, high, select_if_greater(low, vector, low, vector))
    vector = vector * broadcast_half(0.5**_EXP_SQUARINGS)
    result = one + vector * (
        one + vector * (broadcast_half(1 / 2) + vector * broadcast_half(1 / 6))
    )
    for _ in range(_EXP_SQUARINGS):
        result = result * result
    return result


@inline
def _update_derivatives(rows: BoostingRows, probabilities: Float32Array) -> None:
    """Compute the exact derivatives. `probabilities` is (2, width), and is scratch space."""
    width, class_count = rows.scores.shape[1], rows.class_count
    one = broadcast_half(1)
    for row in range(len(rows.scores)):
        weight = broadcast_half(rows.weights[row])
        if class_count == 2:
            odds = _compute_exp(load_half(rows.scores, row * width))
            store_vector(probabilities, 0, odds / (one + odds))
            store_vector(probabilities, width, broadcast_half(rows.class_indices[row]))
        else:
            for column in range(0, width, LANES):
                odds = _compute_exp(load_half(rows.scores, row * width + column))
                store_vector(probabilities, column, odds)
                store_vector(probabilities, width + column, broadcast_half(0))
            for start in range(0, rows.model_count * class_count, class_count):
                model_odds = probabilities[0, start : start + class_count]
                model_odds *= np.float32(1) / model_odds.sum()
                probabilities[1, start + rows.class_indices[row]] = 1
        for column in range(0, width, LANES):
            probability = load_half(probabilities, column)
            offset = 2 * (row * width + column)
            gradient = probability - load_half(probabilities, width + column)
            store_vector(rows.derivatives, offset, weight * gradient)
            store_vector(
                rows.derivatives, offset + LANES, weight * probability * (one - probability)
            )


@inline
def _draw_sample(
    rows: BoostingRows, sample_masks: Float32Array, seed: int, sample_rate: float
) -> None:
    """Select a random subset of each lane's training groups."""
    threshold = int(256 * sample_rate)
    for row_group in range(ROW_GROUP_COUNT):
        bits = generate_random_bits(seed + row_group)
        for lane in range(LANES):
            sample_masks[row_group, lane] = ((bits >> (7 * lane)) & 255) < threshold
        mask = load_half(sample_masks[row_group], 0)
        for column in range(0, sample_masks.shape[1], LANES):
            training_mask = load_half(rows.training_masks[row_group], column)
            store_vector(sample_masks[row_group], column, mask * training_mask)


@inline
def _interpolate_line(
    steps: Float32Array, offset: int, stride: int, fraction: SimdVector
) -> SimdVector:
    lower = load_half(steps, offset)
    return lower + fraction * (load_half(steps, offset + stride) - lower)


@inline
def _scan_rows(
    rows: BoostingRows,
    tables: BoostingTables,
    workspace: BoostingWorkspace,
    table_indices: tuple[int, int],
    continuous_count: int,
    width: int,
) -> float:
    """Apply `steps` of the first table to the rows, and sum the histogram of the second table.

    Return the first-order change of the loss, summed over all lanes and rows that are held out.
    """
    table = tables.tables[table_indices[0]]
    first_cells, nearest_cells = (
        tables.cells[table_indices[0], 0],
        tables.cells[table_indices[1], 1],
    )
    first_fractions = rows.fractions[table["fraction_rows"][0]]
    second_fractions = rows.fractions[table["fraction_rows"][1]]
    third_fractions = rows.fractions[table["fraction_rows"][2]]
    first_stride = table["continuous_strides"][0] * width
    second_stride = table["continuous_strides"][1] * width
    third_stride = table["continuous_strides"][2] * width
    steps, histogram, derivatives = workspace.steps, workspace.histogram, rows.derivatives
    loss_change = broadcast_half(0)
    for row in range(len(first_cells)):
        first, second = broadcast_half(first_fractions[row]), broadcast_half(second_fractions[row])
        third = broadcast_half(third_fractions[row])
        step_offset, histogram_offset = first_cells[row] * width, nearest_cells[row] * 2 * width
        mask_offset = rows.row_groups[row] * width
        for column in range(0, width, LANES):
            offset = step_offset + column
            if continuous_count == 0:
                step = load_half(steps, offset)
            else:
                step = _interpolate_line(steps, offset, first_stride, first)
            if continuous_count > 1:
                upper = _interpolate_line(steps, offset + second_stride, first_stride, first)
                step = step + second * (upper - step)
            if continuous_count > 2:
                offset += third_stride
                lower = _interpolate_line(steps, offset, first_stride, first)
                upper = _interpolate_line(steps, offset + second_stride, first_stride, first)
                step = step + third * (lower + second * (upper - lower) - step)

            offset = row * width + column
            add_vector(rows.scores, offset, step)
            hessian = load_half(derivatives, 2 * offset + LANES)
            gradient = load_half(derivatives, 2 * offset) + step * hessian
            store_vector(derivatives, 2 * offset, gradient)
            held_out_mask = load_half(rows.held_out_masks, mask_offset + column)
            loss_change = loss_change + held_out_mask * step * gradient
            mask = load_half(workspace.sample_masks, mask_offset + column)
            add_vector(histogram, histogram_offset + 2 * column, mask * gradient)
            add_vector(histogram, histogram_offset + 2 * column + LANES, mask * hessian)
    return reduce_sum(loss_change)


@inline
def _dispatch_scan(
    rows: BoostingRows,
    tables: BoostingTables,
    workspace: BoostingWorkspace,
    table_indices: tuple[int, int],
) -> float:
    workspace.histogram[: tables.tables[table_indices[1]]["cell_count"]] = 0
    continuous_count = tables.tables[table_indices[0]]["continuous_count"]
    width = rows.scores.shape[1]
    if width == LANES:  # the constant lets the compiler remove the inner loop
        return _scan_rows(rows, tables, workspace, table_indices, continuous_count, LANES)
    return _scan_rows(rows, tables, workspace, table_indices, continuous_count, width)


@inline
def _fit_step(
    rows: BoostingRows,
    tables: BoostingTables,
    workspace: BoostingWorkspace,
    table_index: int,
    seed: int,
) -> float:
    """Write `steps` from `histogram`, add them to the table, and return the trees' gain."""
    table = tables.tables[table_index]
    histogram, steps = workspace.histogram, workspace.steps
    width = steps.shape[1]
    steps[: table["cell_count"]] = 0
    total_gain = 0.0
    for group in range(width // LANES):
        if table["tree_count"] == 0:
            fit_cells(table, histogram, steps, group)
        for tree_index in range(table["tree_count"]):
            tree_seed = generate_random_bits(seed + 64 * group + tree_index) >> 1
            gain = fit_tree(table, histogram, steps, group, tree_seed, workspace.tree)
            total_gain += reduce_sum(gain)

    values = tables.values[table["start"] : table["start"] + table["cell_count"]]
    chains = tables.chains[table["chain_start"] : table["chain_end"]]
    for offset in range(0, values.size, LANES):
        previous = load_half(values, offset)
        store_vector(values, offset, previous + load_half(steps, offset))
        store_vector(steps, offset, previous)
    for model_index in range(rows.model_count if len(chains) else 0):
        is_binary = int(rows.class_count == 2)
        first_column = model_index - 1 if is_binary else model_index * rows.class_count
        columns = ClassColumns(first_column, 1, rows.class_count, is_binary)
        project_onto_chains(values, columns, chains, workspace.envelope)
    for offset in range(0, values.size, LANES):
        store_vector(steps, offset, load_half(values, offset) - load_half(steps, offset))
    return total_gain


@kernel
def run_steps(
    rows: BoostingRows,
    tables: BoostingTables,
    workspace: BoostingWorkspace,
    schedule: Int64Array,
    seed: int,
    sample_rate: float,
) -> Float64Array:
    """Take a step on each table in `schedule`, which is (step_count,).

    Return (2, step_count): the gain of each step's trees, and its reduction of the held-out loss.
    """
    gains = np.empty((2, len(schedule)))
    probabilities = np.zeros((2, rows.scores.shape[1]), np.float32)
    previous_table = schedule[0]
    workspace.steps[: tables.tables[previous_table]["cell_count"]] = 0
    for step_index in range(len(schedule) + 1):
        is_last = step_index == len(schedule)
        table_index = previous_table if is_last else schedule[step_index]
        step_seed = generate_random_bits(seed + step_index) >> 1
        if step_index % _REFRESH_INTERVAL == 0 and not is_last:
            _update_derivatives(rows, probabilities)
        _draw_sample(rows, workspace.sample_masks, step_seed, sample_rate)
        loss_change = _dispatch_scan(rows, tables, workspace, (previous_table, table_index))
        if step_index > 0:
            gains[1, step_index - 1] = -loss_change
        if not is_last:
            gains[0, step_index] = _fit_step(rows, tables, workspace, table_index, step_seed)
        previous_table = table_index
    return gains

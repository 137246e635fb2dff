"""Computes the grids around an example."""

import numpy as np

from ruleengine.additive.counterfactuals.kernels.args import (
    MAX_TRIPLE_CATEGORIES,
    NOT_ALLOCATED,
    SearchArgs,
)
from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    TERM_BITS,
    find_sparse_entry,
)
from ruleengine.jit.compile import inline
from ruleengine.jit.hashing import hash_row
from ruleengine.jit.intrinsics import prefetch
from ruleengine.utils.typing import Float64Array, Int64Array

GRID_COLUMN = 3  # of `Workspace.set_grids`

_PREFETCH_DISTANCE = 8
_SPARSE_LOOKUP_WORK = 14
_SAMPLE_WORK = 2
_GRID_WORK = 40


@inline
def add_to_key(key: int, feature_index: int) -> int:
    return (key << TERM_BITS) + feature_index + 1


@inline
def interpolate_values(values: Float64Array, offset: int, fraction: float) -> float:
    lower = values[np.uint64(offset)]
    return float(lower + fraction * (values[np.uint64(offset + (fraction > 0.0))] - lower))


@inline
def allocate_values(args: SearchArgs, value_count: int, work: int) -> int:
    """Return the start of `value_count` zeros in the arena, or `NOT_ALLOCATED` past a limit."""
    progress, arena = args.workspace.progress[0], args.workspace.arena
    start = int(progress["arena_size"])
    if progress["work"] + work > progress["work_limit"] or start + value_count > len(arena):
        progress["is_exhaustive"] = False
        return NOT_ALLOCATED
    progress["work"] += work
    progress["arena_size"] += value_count
    arena[start : start + value_count] = 0.0
    return start


@inline
def convert_position(args: SearchArgs, axis_index: int, position: float) -> float:
    """Return the term plus the fraction on an axis, for the `position` of a candidate."""
    axis = args.axes[axis_index]
    position += FIRST_PEAK_TERM if axis["is_continuous"] else FIRST_CATEGORY_TERM
    if axis["feature_index"] == axis_index:
        return position
    term = int(position)
    mapping = args.term_maps[axis["map_start"] + term]
    return float(mapping["term"] + min(mapping["offset"] + mapping["scale"] * (position - term), 1))


@inline
def is_sampled_by_term(args: SearchArgs, grid: int, axis_index: int) -> bool:
    """Return whether a grid has a sample for each term of an axis, or else for each candidate."""
    axis = args.axes[axis_index]
    is_coarse = axis["feature_index"] != axis_index
    return bool(axis["is_continuous"] or (is_coarse and args.grid_index.axes[grid, 1] < 0))


@inline
def _list_sample_terms(args: SearchArgs, set_grid_index: int, dimension: int) -> int:
    """Write the terms along one axis of a grid, and return their number.

    Sample 0 is reserved for the example, since no candidate is a missing value.
    """
    workspace = args.workspace
    set_grid, terms = workspace.set_grids[set_grid_index], workspace.sample_terms[dimension]
    grid = set_grid[GRID_COLUMN]
    axis_index = args.grid_index.axes[grid, dimension]
    if axis_index < 0:
        terms[0] = 0
        return 1
    axis, domain_index = args.axes[axis_index], workspace.set_domains[set_grid[dimension]]
    domain = args.space.domains[domain_index]
    terms[0] = 0 if axis["is_continuous"] else args.memberships.terms[axis_index, 0]
    if is_sampled_by_term(args, grid, axis_index):
        sample_count = min(int(axis["term_count"]), len(terms))
        for term in range(1, sample_count):
            terms[term] = term
        return sample_count
    category_count = int(workspace.domain_states[domain_index]["shortlist_count"])
    if args.grid_index.axes[grid, 2] >= 0:
        category_count = min(category_count, MAX_TRIPLE_CATEGORIES)
    for rank in range(category_count):
        category_index = workspace.shortlists[domain["start"] + rank]
        terms[1 + rank] = int(convert_position(args, axis_index, float(category_index)))
    return 1 + category_count


@inline
def _find_line_entries(
    args: SearchArgs, table_index: int, line_key: int, stride: int, terms: Int64Array
) -> None:
    """Write the entry of each of `terms` into `line_entries`."""
    layout, keys, entries = args.table_layout, args.memberships.keys, args.workspace.line_entries
    start = layout.tables[table_index]["start"]
    if not layout.tables[table_index]["is_sparse"]:
        for index in range(len(terms)):
            entries[index] = start + line_key + terms[index] * stride
        return
    keys[0, 0] = table_index
    for index in range(-_PREFETCH_DISTANCE, len(terms)):
        if index + _PREFETCH_DISTANCE < len(terms):
            keys[0, 1] = line_key + terms[index + _PREFETCH_DISTANCE] * stride
            prefetch(layout.slots, hash_row(keys, 0, 2) & (len(layout.slots) - 1))
        if index >= 0:
            keys[0, 1] = line_key + terms[index] * stride
            entries[index] = find_sparse_entry(layout, keys, 0)


@inline
def _add_line(args: SearchArgs, weight: float, values: Float64Array, start: int, size: int) -> None:
    """Add the scores of `line_entries` to `size` values from `start`, in each column."""
    contributions, entries = args.contributions, args.workspace.line_entries
    width, reference_class = len(args.scores), args.workspace.progress[0]["reference_class"]
    if width == 1:
        for index in range(size):
            values[np.uint64(start + index)] += weight * contributions[np.uint64(entries[index])]
        return
    column_size = len(values) // width
    for index in range(size):
        scores = contributions[entries[index] * width :]
        reference_score = scores[reference_class]
        for column in range(width):
            value_index = np.uint64(column * column_size + start + index)
            values[value_index] += weight * (scores[column] - reference_score)


@inline
def _add_table(args: SearchArgs, grid: int, table_index: int, values: Float64Array) -> None:
    """Add a table's scores to a grid's `values`, with its other axes at the example's values."""
    layout, memberships, terms = args.table_layout, args.memberships, args.workspace.sample_terms
    table, grid_axes = layout.tables[table_index], args.grid_index.axes[grid]
    shape = args.workspace.grid_shapes[grid]
    for corner in range(1 << table["continuous_count"]):
        weight, corner_key = 1.0, 0
        first_stride = second_stride = third_stride = 0
        for position in range(table["axis_count"]):
            axis_index = layout.table_axes[table_index, position]
            stride, is_upper = layout.strides[table_index, position], (corner >> position) & 1
            fraction = 0.0
            if axis_index == grid_axes[0]:
                first_stride = stride
            elif axis_index == grid_axes[1]:
                second_stride = stride
            elif axis_index == grid_axes[2]:
                third_stride = stride
            else:
                fraction = memberships.fractions[axis_index, 0]
                corner_key += (memberships.terms[axis_index, 0] + is_upper) * stride
            weight *= fraction if is_upper else 1.0 - fraction
        if weight == 0.0:
            continue
        line_start, line_size = 0, shape[0]
        for third in range(shape[2]):
            for second in range(shape[1]):
                key = corner_key + terms[2, third] * third_stride + terms[1, second] * second_stride
                _find_line_entries(args, table_index, key, first_stride, terms[0, :line_size])
                _add_line(args, weight, values, line_start, line_size)
                line_start += line_size


@inline
def _subtract_example(args: SearchArgs, grid: int, values: Float64Array) -> None:
    """Along each axis of a grid, subtract the slice at the example's value."""
    stride = 1
    for dimension in range(3):
        axis_index = args.grid_index.axes[grid, dimension]
        if axis_index < 0:
            break
        sample, fraction = 0, 0.0
        if args.axes[axis_index]["is_continuous"]:
            sample = args.memberships.terms[axis_index, 0]
            fraction = args.memberships.fractions[axis_index, 0]
        block_size = stride * args.workspace.grid_shapes[grid, dimension]
        for block_start in range(0, len(values), block_size):
            for start in range(block_start, block_start + stride):
                anchor = values[start + sample * stride]
                if fraction > 0.0:
                    anchor += fraction * (values[start + (sample + 1) * stride] - anchor)
                values[start] = 0.0
                for value_index in range(start + stride, block_start + block_size, stride):
                    values[np.uint64(value_index)] -= anchor
        stride = block_size


@inline
def write_ranges(values: Float64Array, lows: Float64Array, highs: Float64Array) -> None:
    """Write the range of each column of `values`, which is (width, value_count). It includes 0."""
    value_count = len(values) // len(lows)
    for column in range(len(lows)):
        low = high = 0.0
        for value in values[column * value_count : (column + 1) * value_count]:
            low, high = min(low, value), max(high, value)
        lows[column], highs[column] = low, high


@inline
def _fill_grid(args: SearchArgs, set_grid_index: int) -> None:
    workspace, index, width = args.workspace, args.grid_index, len(args.scores)
    grid = workspace.set_grids[set_grid_index, GRID_COLUMN]
    value_count = width
    for dimension in range(3):
        workspace.grid_shapes[grid, dimension] = _list_sample_terms(args, set_grid_index, dimension)
        value_count *= workspace.grid_shapes[grid, dimension]
    tables = index.tables[index.table_starts[grid] : index.table_starts[grid + 1]]
    value_work = _SAMPLE_WORK
    for table_index in tables:
        is_sparse = args.table_layout.tables[table_index]["is_sparse"]
        value_work += _SPARSE_LOOKUP_WORK if is_sparse else _SAMPLE_WORK
    start = allocate_values(args, 2 * width + value_count, value_work * value_count)
    workspace.grid_starts[grid] = start
    if start != NOT_ALLOCATED:
        block = workspace.arena[start : start + 2 * width + value_count]
        values = block[2 * width :]
        for table_index in tables:
            _add_table(args, grid, table_index, values)
        _subtract_example(args, grid, values)
        write_ranges(values, block[:width], block[width : 2 * width])


@inline
def collect_grids(args: SearchArgs) -> bool:
    """List and fill the grids of the current set's interactions, or those of its only feature.

    Return false if that would exceed a limit.
    """
    workspace, keys = args.workspace, args.grid_index.keys
    progress = workspace.progress[0]
    change_count = progress["change_count"]
    progress["grid_count"] = 0
    for slot_mask in range(1, 1 << change_count):
        if change_count > 1 and not slot_mask & (slot_mask - 1):
            continue
        key, is_separable = 0, False
        for slot in range(change_count):
            if slot_mask >> slot & 1:
                domain_index = workspace.set_domains[slot]
                key = add_to_key(key, args.space.domains[domain_index]["feature_index"])
                is_separable |= workspace.domain_states[domain_index]["is_separable"]
        if is_separable and change_count > 1:
            continue
        progress["work"] += _GRID_WORK
        grid = int(np.searchsorted(keys, key))
        while grid < len(keys) and keys[grid] == key:
            set_grid = workspace.set_grids[progress["grid_count"]]
            set_grid[:] = -1
            set_grid[GRID_COLUMN], dimension = grid, 0
            for slot in range(change_count):
                if slot_mask >> slot & 1:
                    set_grid[dimension] = slot
                    dimension += 1
            if workspace.grid_starts[grid] == NOT_ALLOCATED:
                _fill_grid(args, progress["grid_count"])
                if workspace.grid_starts[grid] == NOT_ALLOCATED:
                    return False
            progress["grid_count"] += 1
            grid += 1
    return True

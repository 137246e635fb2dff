"""The arrays that describe an additive model's axes and tables, and the fuzzification of rows.

On every axis, term 0 is a missing value. A continuous axis continues with its peaks. A categorical
axis continues with `OTHER_TERM`, for the categories that have no term, and then its categories.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ruleengine.core.kernels.category_lookup import NO_LOOKUP, CategoryLookups, find_category_index
from ruleengine.jit.compile import inline, kernel
from ruleengine.jit.hashing import find_or_insert_row, find_row
from ruleengine.utils.typing import AnyArray, Float64Array, Int64Array

type UInt32Array = NDArray[np.uint32]

MISSING_TERM = 0
FIRST_PEAK_TERM = 1
OTHER_TERM = 1
FIRST_CATEGORY_TERM = 2
TERM_BITS = 20  # of each term in an entry's key; enough for `MAX_CATEGORIES`
BLOCK_ROWS = 128
_COMPARED_KNOTS = 8
_ZERO = np.uint32(0)

# The columns of `values`: the shared ones, and then a group for each class.
SUPPORT = 0  # the sum of the matching degrees of the entry's examples, without their weights
UNCERTAINTY = 1  # only in the intercept: the mean of 1 - confidence, for the drift test
FIRST_CLASS_COLUMN = 2
CONTRIBUTION = 0  # within a class's group
CLASS_SUPPORT = 1  # like SUPPORT for one class, but times the row weights and the class weight
ACCUMULATOR = 2  # the state of the online optimizer; batch training leaves it at 0
COLUMNS_PER_CLASS = 3

FEATURE_DTYPE = np.dtype(
    [
        ("is_continuous", np.bool_),
        ("member_count", np.int64),  # of peaks or categories
        ("knot_start", np.int64),  # in `knots`
        ("knot_count", np.int64),  # a power of 2; 0 if rows hold category indices
        ("lookup_index", np.int64),  # replaces the knots of a large feature with numeric categories
        ("min_known", np.float64),  # a value outside these bounds is novel
        ("max_known", np.float64),
    ],
    align=True,
)
AXIS_DTYPE = np.dtype(
    [
        ("feature_index", np.int64),
        ("is_continuous", np.bool_),
        ("term_count", np.int64),  # with any spare terms for future categories
        ("map_start", np.int64),  # in `term_maps`
    ],
    align=True,
)
# Converts a feature's term and fraction to those of a coarser axis.
TERM_MAP_DTYPE = np.dtype(
    [("term", np.uint32), ("offset", np.float64), ("scale", np.float64)], align=True
)
TABLE_DTYPE = np.dtype(
    [
        ("axis_count", np.int64),
        ("continuous_count", np.int64),
        ("is_sparse", np.bool_),
        ("start", np.int64),  # the table's range of entries
        ("end", np.int64),
        ("default_entry", np.int64),  # of a sparse table, for combinations without an entry
    ],
    align=True,
)


class AxisLayout(NamedTuple):
    """Axis i, for each i < feature_count, has all the terms of feature i."""

    features: AnyArray  # (feature_count,) of FEATURE_DTYPE
    knots: Float64Array  # each feature's peaks or sorted numeric categories, padded with infinity
    knot_terms: UInt32Array  # like `knots`: the term of a numeric category
    lookups: CategoryLookups
    axes: AnyArray  # (axis_count,) of AXIS_DTYPE
    term_maps: AnyArray  # of TERM_MAP_DTYPE: for each coarser axis, one for each feature term


class TableLayout(NamedTuple):
    """Entries are sorted by table and key. The last axis of a dense table varies fastest."""

    tables: AnyArray  # (table_count,) of TABLE_DTYPE
    # These three are (table_count, 3), and list a table's continuous axes first.
    table_axes: Int64Array  # indices into `AxisLayout.axes`
    strides: Int64Array  # a term's factor in the entry index or, in a sparse table, in the key
    axis_positions: Int64Array  # each axis's index in `Table.axes`
    keys: Int64Array  # (entry_count, 2): the table, and TERM_BITS bits for each axis's term
    slots: Int64Array  # the hash table of the sparse tables' `keys`


class Memberships(NamedTuple):
    """A block of fuzzified rows. A row has 1 - fraction in its term, and fraction in the next."""

    terms: UInt32Array  # (axis_count, block_rows)
    fractions: Float64Array  # (axis_count, block_rows): 0 on a categorical axis
    keys: Int64Array  # (block_rows, 2): scratch space


class FiringRules(NamedTuple):
    """The entries with a positive matching degree in one row, grouped by table."""

    entries: Int64Array  # (8 * table_count,)
    degrees: Float64Array  # (8 * table_count,)
    table_starts: Int64Array  # (table_count + 1,): each table's range in the other two


@inline
def get_contribution_column(class_index: int) -> int:
    return FIRST_CLASS_COLUMN + COLUMNS_PER_CLASS * class_index + CONTRIBUTION


@inline
def _search_knots(
    knots: Float64Array, knot_count: int, values: Float64Array, output: UInt32Array
) -> None:
    """Write the index of the last knot that each value reaches, or 0. `knot_count` is 2^k.

    Comparing all values with a few knots vectorizes. A branchless binary search does the rest.
    """
    step = max(knot_count // _COMPARED_KNOTS, 1)
    output[: len(values)] = 0
    for knot_index in range(step, knot_count, step):
        knot, increment = knots[knot_index], np.uint32(step)
        for row in range(len(values)):
            output[row] = np.uint32(output[row] + (increment if values[row] >= knot else _ZERO))
    while step := step >> 1:
        increment = np.uint32(step)
        for row in range(len(values)):
            is_reached = values[row] >= knots[output[row] + increment]
            output[row] += increment * np.uint32(is_reached)


@inline
def _fuzzify_feature(
    layout: AxisLayout,
    rows: Float64Array,
    first_row: int,
    row_count: int,
    feature_index: int,
    memberships: Memberships,
) -> None:
    feature = layout.features[feature_index]
    terms, fractions = memberships.terms[feature_index], memberships.fractions[feature_index]
    values = rows[first_row : first_row + row_count, feature_index]
    if feature["lookup_index"] != NO_LOOKUP:
        for row in range(row_count):
            category_index = find_category_index(
                layout.lookups, feature["lookup_index"], values[row]
            )
            terms[row] = (
                MISSING_TERM if np.isnan(values[row]) else FIRST_CATEGORY_TERM + category_index
            )
        return
    if feature["knot_count"] == 0:
        for row in range(row_count):
            value = values[row]
            index = value if 0 <= value < feature["member_count"] else -1.0
            terms[row] = MISSING_TERM if np.isnan(value) else FIRST_CATEGORY_TERM + int(index)
        return

    knots = layout.knots[feature["knot_start"] :]
    for row in range(row_count):
        fractions[row] = values[row]  # a contiguous copy
    _search_knots(knots, feature["knot_count"], fractions[:row_count], terms)

    if feature["is_continuous"]:
        last_segment = np.uint32(max(feature["member_count"] - 2, 0))
        for row in range(row_count):
            value = fractions[row]
            segment = min(terms[row], last_segment)
            lower, upper = knots[segment], knots[segment + np.uint32(1)]
            fraction = (value - lower) / (upper - lower)
            fractions[row] = min(fraction, 1.0) if fraction > 0.0 else 0.0
            terms[row] = MISSING_TERM if np.isnan(value) else FIRST_PEAK_TERM + segment
    else:
        knot_terms = layout.knot_terms[feature["knot_start"] :]
        for row in range(row_count):
            value = fractions[row]
            term = knot_terms[terms[row]] if knots[terms[row]] == value else OTHER_TERM
            terms[row] = MISSING_TERM if np.isnan(value) else term
            fractions[row] = 0.0


@inline
def fuzzify_block(
    layout: AxisLayout, rows: Float64Array, first_row: int, row_count: int, output: Memberships
) -> None:
    """Fuzzify `row_count` rows from `first_row` into the first columns of `output`."""
    for feature_index in range(len(layout.features)):
        _fuzzify_feature(layout, rows, first_row, row_count, feature_index, output)
    for axis_index in range(len(layout.features), len(layout.axes)):
        axis = layout.axes[axis_index]
        term_map = layout.term_maps[axis["map_start"] :]
        source_terms = output.terms[axis["feature_index"]]
        source_fractions = output.fractions[axis["feature_index"]]
        terms, fractions = output.terms[axis_index], output.fractions[axis_index]
        if axis["is_continuous"]:
            for row in range(row_count):
                mapping = term_map[source_terms[row]]
                terms[row] = mapping["term"]
                fractions[row] = mapping["offset"] + mapping["scale"] * source_fractions[row]
        else:
            for row in range(row_count):
                terms[row] = term_map[source_terms[row]]["term"]


@kernel
def fuzzify_rows(layout: AxisLayout, rows: Float64Array, output: Memberships) -> None:
    """Fuzzify `rows`, which is (row_count, feature_count), into `output` of as many columns."""
    fuzzify_block(layout, rows, 0, len(rows), output)


@kernel
def search_keys(sorted_keys: Int64Array, keys: Int64Array) -> Int64Array:
    """Return the number of `sorted_keys` below each of `keys`. Both have two columns."""
    indices = np.empty(len(keys), np.int64)
    for key_index in range(len(keys)):
        key = (keys[key_index, 0], keys[key_index, 1])
        low, high = 0, len(sorted_keys)
        while low < high:
            middle = (low + high) >> 1
            is_below = (sorted_keys[middle, 0], sorted_keys[middle, 1]) < key
            low, high = (middle + 1, high) if is_below else (low, middle)
        indices[key_index] = low
    return indices


@kernel
def insert_keys(slots: Int64Array, keys: Int64Array, entries: Int64Array) -> None:
    """Insert `keys[entries]` into `slots`. `TableLayout` gives the shapes."""
    for entry in entries:
        find_or_insert_row(slots, keys, entry, keys, entry, 2)


@inline
def find_sparse_entry(layout: TableLayout, keys: Int64Array, row: int) -> int:
    """Return the entry of `keys[row]`, or the default entry of its table."""
    entry = find_row(layout.slots, layout.keys, keys, row, 2)
    return entry if entry >= 0 else int(layout.tables[keys[row, 0]]["default_entry"])


@inline
def compute_table_key(
    layout: TableLayout, table_index: int, memberships: Memberships, row: int
) -> int:
    """Return the row's key in a sparse table, or its first entry's offset in a dense one."""
    key = 0
    for position in range(3):  # an absent axis has the stride 0
        term = memberships.terms[np.uint64(layout.table_axes[table_index, position]), row]
        key += term * layout.strides[table_index, position]
    return key


@inline
def find_first_entry(
    layout: TableLayout, table_index: int, memberships: Memberships, row: int
) -> int:
    """Return the table's entry that has the row's lower term on every axis."""
    table, key = (
        layout.tables[table_index],
        compute_table_key(layout, table_index, memberships, row),
    )
    if table["is_sparse"]:
        memberships.keys[0, 0], memberships.keys[0, 1] = table_index, key
        return find_sparse_entry(layout, memberships.keys, 0)
    return int(table["start"] + key)


@inline
def append_table_rules(
    layout: TableLayout,
    table_index: int,
    memberships: Memberships,
    row: int,
    firing: FiringRules,
    start: int,
) -> int:
    """Write one table's firing rules from the index `start`, and return the index after them."""
    entries, degrees = firing.entries, firing.degrees
    entries[start] = find_first_entry(layout, table_index, memberships, row)
    degrees[start] = 1.0
    end = start + 1
    for position in range(layout.tables[table_index]["continuous_count"]):
        fraction = memberships.fractions[layout.table_axes[table_index, position], row]
        stride = layout.strides[table_index, position]
        if fraction >= 1.0:
            for index in range(start, end):
                entries[index] += stride
        elif fraction > 0.0:
            for index in range(start, end):
                entries[end], degrees[end] = entries[index] + stride, degrees[index] * fraction
                degrees[index] *= 1.0 - fraction
                end += 1
    return end


@inline
def list_firing_rules(
    layout: TableLayout, memberships: Memberships, row: int, firing: FiringRules
) -> int:
    """Write the rules that fire for column `row` of `memberships`, and return their number."""
    end = 0
    for table_index in range(len(layout.tables)):
        firing.table_starts[table_index] = end
        end = append_table_rules(layout, table_index, memberships, row, firing, end)
    firing.table_starts[len(layout.tables)] = end
    return end

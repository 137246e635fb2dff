"""Multiplies by the matrix of matching degrees, which has a row for each example."""

from ruleengine.additive.kernels.layout import (
    AxisLayout,
    FiringRules,
    Memberships,
    TableLayout,
    fuzzify_block,
    list_firing_rules,
)
from ruleengine.jit.compile import kernel
from ruleengine.utils.typing import Float64Array


@kernel
def multiply_by_degrees(
    layouts: tuple[AxisLayout, TableLayout],
    buffers: tuple[Memberships, FiringRules],
    rows: Float64Array,
    row_values: Float64Array,
    entry_values: Float64Array,
    sums_by_entry: bool,
) -> None:
    """Add one of the last two arrays, times the matching degrees of `rows`, to the other.

    `entry_values` is (entry_count, width). With `sums_by_entry` it is the output, and `row_values`
    is (row_count, 1, width). Otherwise the output is `row_values`: (row_count, table_count, width).
    """
    memberships, firing = buffers
    block_rows = memberships.terms.shape[1]
    for row in range(len(rows)):
        if row % block_rows == 0:
            fuzzify_block(layouts[0], rows, row, min(block_rows, len(rows) - row), memberships)
        firing_count = list_firing_rules(layouts[1], memberships, row % block_rows, firing)
        if sums_by_entry:
            for column in range(entry_values.shape[1]):
                value = row_values[row, 0, column]
                for index in range(firing_count if value else 0):
                    entry_values[firing.entries[index], column] += firing.degrees[index] * value
            continue
        for table_index in range(row_values.shape[1]):
            output = row_values[row, table_index]
            for index in range(
                firing.table_starts[table_index], firing.table_starts[table_index + 1]
            ):
                degree, values = firing.degrees[index], entry_values[firing.entries[index]]
                for column in range(len(output)):
                    output[column] += degree * values[column]

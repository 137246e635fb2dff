"""Sums over the rules that fire: by entry, and by row and table."""

import numpy as np

from ruleengine.additive.kernels.layout import BLOCK_ROWS
from ruleengine.additive.layout import AdditiveLayout
from ruleengine.additive.training.kernels.sums import multiply_by_degrees
from ruleengine.preprocessing.dataset import Dataset
from ruleengine.utils.typing import Float64Array, as_readonly

_MAX_CHUNK_VALUES = 1 << 21


def split_rows(row_count: int, values_per_row: int) -> list[slice]:
    """Split the rows so that an array of `values_per_row` stays small."""
    chunk_rows = max(1, _MAX_CHUNK_VALUES // values_per_row)
    return [slice(start, start + chunk_rows) for start in range(0, row_count, chunk_rows)]


def _multiply(
    layout: AdditiveLayout,
    rows: Float64Array,
    row_values: Float64Array,
    entry_values: Float64Array,
    sums_by_entry: bool,
) -> None:
    buffers = (layout.allocate_memberships(BLOCK_ROWS), layout.allocate_firing_rules())
    layouts = (layout.axes, layout.tables)
    multiply_by_degrees(
        layouts, buffers, as_readonly(rows), row_values, entry_values, sums_by_entry
    )


def add_entry_sums(
    layout: AdditiveLayout, rows: Float64Array, row_values: Float64Array, sums: Float64Array
) -> None:
    """Add each row of `row_values`, times its matching degrees, to the `sums` of its entries."""
    _multiply(layout, rows, np.ascontiguousarray(row_values)[:, np.newaxis], sums, True)


def compute_table_scores(
    layout: AdditiveLayout, rows: Float64Array, contributions: Float64Array
) -> Float64Array:
    """Return each table's share in the scores, as (row_count, table_count, class_count)."""
    scores = np.zeros((len(rows), len(layout.shapes), contributions.shape[1]))
    _multiply(layout, rows, scores, np.array(contributions, order="C"), False)
    return scores


def compute_supports(
    layout: AdditiveLayout, dataset: Dataset, class_weights: Float64Array
) -> Float64Array:
    """Return (entry_count, 1 + class_count): the support, and then the class supports."""
    supports = np.zeros((layout.entry_count, 1 + len(class_weights)))
    for row_range in split_rows(dataset.row_count, supports.shape[1]):
        class_indices = dataset.class_indices[row_range]
        row_values = np.zeros((len(class_indices), supports.shape[1]))
        row_values[:, 0] = dataset.counts[row_range]
        weights = dataset.weights[row_range] * class_weights[class_indices]
        row_values[np.arange(len(weights)), 1 + class_indices] = weights
        add_entry_sums(layout, dataset.rows[row_range], row_values, supports)
    return supports

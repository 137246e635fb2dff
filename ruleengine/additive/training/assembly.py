"""Builds a model's entries from the boosted components."""

from collections.abc import Sequence

import numpy as np

from ruleengine.additive.entries import (
    CLASS_SUPPORT_COLUMNS,
    CONTRIBUTION_COLUMNS,
    count_columns,
    find_entries,
)
from ruleengine.additive.kernels.layout import (
    COLUMNS_PER_CLASS,
    CONTRIBUTION,
    FIRST_CLASS_COLUMN,
    SUPPORT,
)
from ruleengine.additive.kernels.monotone import ClassColumns, enforce_constraints
from ruleengine.additive.layout import build_layout
from ruleengine.additive.settings import INTERCEPT_TABLE, AdditiveSettings
from ruleengine.additive.state import AdditiveState
from ruleengine.additive.training.components import Component, compute_frequency_bins
from ruleengine.additive.training.purification import purify_tables
from ruleengine.core.manifest import Manifest
from ruleengine.utils.typing import Float64Array


def assemble_state(
    manifest: Manifest,
    settings: AdditiveSettings,
    components: Sequence[Component],
    contributions: Sequence[Float64Array],
    intercepts: Float64Array,
) -> AdditiveState:
    """Return a state without supports, whose tables are the sums of their components."""
    tables = tuple(dict.fromkeys([INTERCEPT_TABLE, *(component.table for component in components)]))
    table_indices = {table: index for index, table in enumerate(tables)}
    sparse_keys = {
        component.table: np.c_[
            np.full(len(component.keys), table_indices[component.table]), component.keys
        ]
        for component in components
        if component.keys is not None
    }
    stored_keys = np.concatenate([np.empty((0, 2), np.int64), *sparse_keys.values()])
    class_count = len(intercepts)
    layout = build_layout(manifest.features, tables, settings.constraints, class_count, stored_keys)
    sums = np.zeros((layout.entry_count, class_count))
    sums[0] = intercepts
    for component, values in zip(components, contributions, strict=True):
        entry_range = layout.get_entry_range(table_indices[component.table])
        table_sums = sums[entry_range]
        entries = np.arange(len(table_sums))
        if component.table.is_sparse:
            entries = find_entries(layout, sparse_keys[component.table]) - entry_range.start
        if component.frequencies is None:
            table_sums[entries] += values
        else:
            frequencies = np.bincount(entries, component.frequencies, len(table_sums))
            table_sums += values[compute_frequency_bins(frequencies)]
    entry_values = np.zeros((layout.entry_count, count_columns(class_count)))
    entry_values[:, CONTRIBUTION_COLUMNS] = sums
    settings = settings.copy_with(tables=tables)
    return AdditiveState(settings.to_manifest(manifest), settings, layout, entry_values)


def finalize_state(state: AdditiveState, supports: Float64Array) -> None:
    """Set the supports, as `compute_supports` returns them, and purify the contributions."""
    state.values[:, SUPPORT] = supports[:, 0]
    state.values[:, CLASS_SUPPORT_COLUMNS] = supports[:, 1:]
    if len(state.layout.chains):  # boosting satisfies them only in single precision
        first_column, class_count = FIRST_CLASS_COLUMN + CONTRIBUTION, len(state.manifest.classes)
        columns = ClassColumns(first_column, COLUMNS_PER_CLASS, class_count, 0)
        enforce_constraints(state.values, columns, state.layout.chains)
    purify_tables(state)

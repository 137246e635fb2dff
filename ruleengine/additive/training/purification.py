"""Functional ANOVA purification, which makes contributions unique without changing any score.

What a table shares with a table over some of its features moves into that one. Each table then has
a mean of 0 over the training rows, and the intercept has the rest.
"""

from itertools import combinations

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.layout import FIRST_CATEGORY_TERM, FIRST_PEAK_TERM, SUPPORT
from ruleengine.additive.layout import build_term_map, get_members
from ruleengine.additive.settings import Axis
from ruleengine.additive.state import AdditiveState
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.utils.typing import Float64Array

_SWEEP_COUNT = 3


def _refine_axis(
    values: Float64Array, position: int, feature: Feature, source: Axis, target: Axis
) -> Float64Array:
    """Evaluate `values` at the terms of `target`, which has all the members of `source`."""
    if source == target:
        return values
    first_term = FIRST_CATEGORY_TERM if isinstance(feature, CategoricalFeature) else FIRST_PEAK_TERM
    target_terms = np.r_[:first_term, first_term + np.asarray(get_members(feature, target))]
    term_map = build_term_map(feature, source)[target_terms]
    fractions = term_map["offset"].reshape(-1, *[1] * (values.ndim - position - 1))
    lower = values.take(term_map["term"], axis=position)
    upper = values.take(term_map["term"] + 1, axis=position, mode="clip")
    return np.asarray(lower + fractions * (upper - lower))


def purify_tables(state: AdditiveState) -> None:
    """Purify the contributions in `state.values`, with the supports as weights."""
    tables, features, layout = state.settings.tables, state.manifest.features, state.layout
    contributions = np.ascontiguousarray(state.values[:, CONTRIBUTION_COLUMNS])
    constrained_features = {constraint.feature_index for constraint in state.settings.constraints}
    dense_indices = {
        table.feature_indices: index for index, table in enumerate(tables) if not table.is_sparse
    }

    def view_table(array: Float64Array, table_index: int) -> Float64Array:
        shape = (-1,) if tables[table_index].is_sparse else layout.shapes[table_index]
        return array[layout.get_entry_range(table_index)].reshape(*shape, array.shape[1])

    for table_index in sorted(range(1, len(tables)), key=lambda index: -len(tables[index].axes)):
        table = tables[table_index]
        values = view_table(contributions, table_index)
        weights = view_table(state.values[:, SUPPORT : SUPPORT + 1], table_index)
        positions = range(values.ndim - 1)
        # Subtracting a function of a constrained feature would break the table's monotonicity.
        free_positions = [
            position
            for position in positions
            if table.axes[position].feature_index not in constrained_features
        ]
        target_by_kept = {
            kept: dense_indices[feature_indices]
            for size in reversed(positions)
            for kept in combinations(free_positions, size)
            if (feature_indices := tuple(table.feature_indices[index] for index in kept))
            in dense_indices
        }
        for kept, means in _remove_means(values, weights, list(target_by_kept)).items():
            target_index = target_by_kept[kept]
            for index, target_axis in enumerate(tables[target_index].axes):
                feature = features[target_axis.feature_index]
                means = _refine_axis(means, index, feature, table.axes[kept[index]], target_axis)
            view_table(contributions, target_index)[...] += means
    state.values[:, CONTRIBUTION_COLUMNS] = contributions
    state.refresh_entries(slice(None))


def _remove_means(
    values: Float64Array, weights: Float64Array, kept_axes: list[tuple[int, ...]]
) -> dict[tuple[int, ...], Float64Array]:
    """Subtract from `values` the weighted means over all but each of `kept_axes`; return them."""
    removed: dict[tuple[int, ...], Float64Array] = {}
    for _ in range(_SWEEP_COUNT if len(kept_axes) > 1 else 1):
        for kept in kept_axes:
            summed = tuple(axis for axis in range(values.ndim - 1) if axis not in kept)
            totals = weights.sum(axis=summed, keepdims=True)
            means = (values * weights).sum(axis=summed, keepdims=True) / np.where(totals, totals, 1)
            values -= means
            removed[kept] = means.squeeze(summed) + removed.get(kept, 0.0)
    return removed

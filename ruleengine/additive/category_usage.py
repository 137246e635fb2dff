"""Finds the categories that the tables of an additive model name."""

import numpy as np

from ruleengine.additive.kernels.layout import FIRST_CATEGORY_TERM
from ruleengine.additive.layout import unpack_keys
from ruleengine.additive.state import AdditiveState
from ruleengine.core.features import count_terms
from ruleengine.utils.typing import BoolArray


def find_unused_categories(state: AdditiveState, feature_index: int) -> BoolArray:
    """Implements `OnlineModel.find_unused_categories`."""
    if feature_index not in state.unused_categories:
        state.unused_categories[feature_index] = _scan_tables(state, feature_index)
    category_count = count_terms(state.manifest.features[feature_index])
    return state.unused_categories[feature_index][:category_count].copy()


def _scan_tables(state: AdditiveState, feature_index: int) -> BoolArray:
    """Return the mask for the feature's whole capacity."""
    is_unused = np.ones(state.layout.get_capacity(feature_index), np.bool_)
    for table_index, table in enumerate(state.settings.tables):
        if feature_index not in table.feature_indices:
            continue
        position = table.feature_indices.index(feature_index)
        members = table.axes[position].members
        if table.is_sparse:
            keys = state.layout.tables.keys[state.layout.get_entry_range(table_index), 1]
            indices = unpack_keys(keys)[:, position] - FIRST_CATEGORY_TERM
            is_unused[indices[indices >= 0]] = False
        else:  # without `members`, each learned category gets a rule
            is_unused[slice(None) if members is None else list(members)] = False
    return is_unused

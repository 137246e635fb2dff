"""The importance of an additive model's tables and features."""

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.state import AdditiveState
from ruleengine.utils.typing import Float64Array


def compute_table_importances(state: AdditiveState) -> Float64Array:
    """Return the mean absolute deviation of each table's contributions over the learned examples.

    With two classes it is in log-odds. With more, it is twice the mean over the classes.
    """
    table_indices, starts = state.layout.tables.keys[:, 0], state.layout.tables.tables["start"]
    supports = state.values[:, SUPPORT, np.newaxis]
    totals = np.add.reduceat(supports, starts)[table_indices]
    weights = np.divide(supports, totals, out=np.zeros_like(supports), where=totals > 0)
    contributions = state.values[:, CONTRIBUTION_COLUMNS]
    contributions = contributions - contributions.mean(axis=1, keepdims=True)
    contributions -= np.add.reduceat(weights * contributions, starts)[table_indices]
    return np.asarray(2 * np.add.reduceat(weights * abs(contributions), starts).mean(axis=1))


def compute_feature_importances(state: AdditiveState) -> Float64Array:
    """Divide each table's importance evenly among its features, and normalize the sums."""
    importances = np.zeros(len(state.manifest.features))
    table_importances = compute_table_importances(state)
    for table, importance in zip(state.settings.tables[1:], table_importances[1:], strict=True):
        importances[list(table.feature_indices)] += importance / len(table.axes)
    return np.asarray(importances / (importances.sum() or 1.0))

"""Describes an additive model's tables as grids of a bounded size, for plots."""

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.importance import compute_table_importances
from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    MISSING_TERM,
    OTHER_TERM,
    SUPPORT,
)
from ruleengine.additive.layout import get_members, get_peaks, unpack_keys
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import Axis
from ruleengine.additive.state import AdditiveState
from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.score_grids import GridAxis, ScoreGrid, ScoreGridSet, TableFilter
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_CLASSES = 4
_MAX_CATEGORIES = 12
_MISSING_NAME = "(missing)"
_OTHER_NAME = "(other)"


def build_score_grids(
    model: AdditiveModel,
    max_count: int,
    table_filter: TableFilter | None = None,
    class_index: int | None = None,
) -> ScoreGridSet:
    """Implements `ScoreGridBuilder`."""
    importances = compute_table_importances(model.state)[1:]
    importances /= importances.sum() or 1.0
    tables = model.state.settings.tables[1:]
    is_selected = [not table_filter or table_filter(table.feature_indices) for table in tables]
    grids = [
        _build_grid(model.state, 1 + index, float(importances[index]), class_index)
        for index in _select_largest(importances * is_selected, max_count).tolist()
    ]
    return ScoreGridSet(grids, sum(is_selected))


def _select_largest(values: Float64Array, max_count: int) -> Int64Array:
    """Return the indices of the largest positive `values`, in descending order of value."""
    return (-values).argsort(kind="stable")[: min(max_count, np.count_nonzero(values > 0))]


def _format_category_term(feature: Feature, axis: Axis, term: int) -> str:
    assert isinstance(feature, CategoricalFeature)
    if term in (MISSING_TERM, OTHER_TERM):
        return _MISSING_NAME if term == MISSING_TERM else _OTHER_NAME
    return feature.format_exact_value(
        feature.categories[get_members(feature, axis)[term - FIRST_CATEGORY_TERM]]
    )


def _select_terms(
    feature: Feature, axis: Axis, supports: Float64Array
) -> tuple[list[int], GridAxis]:
    """Return all peaks or the most frequent categories. `supports` has a sum for each term."""
    if isinstance(feature, CategoricalFeature):
        terms = _select_largest(supports, _MAX_CATEGORIES).tolist()
        if feature.is_numeric:
            terms.sort()
        names = [_format_category_term(feature, axis, term) for term in terms]
        return terms, GridAxis(feature.name, names, np.empty(0))
    peaks = get_peaks(feature, axis)
    terms = list(range(FIRST_PEAK_TERM, FIRST_PEAK_TERM + len(peaks)))
    names = feature.format_values(peaks.tolist())
    format_ticks = feature.format_values if feature.unit or feature.date else None
    if supports[MISSING_TERM]:
        terms.append(MISSING_TERM)
        names.append(_MISSING_NAME)
    return terms, GridAxis(feature.name, names, peaks, format_ticks)


def _select_scores(values: Float64Array, class_index: int | None) -> tuple[list[int], Float64Array]:
    """Return `class_index` or the most affected classes, and their (class_count, entry_count)."""
    contributions = values[:, CONTRIBUTION_COLUMNS]
    if contributions.shape[1] == 2:
        log_odds = np.diff(contributions).T
        return ([0], -log_odds) if class_index == 0 else ([1], log_odds)
    scores = (contributions - contributions.mean(axis=1, keepdims=True)).T
    if class_index is not None:
        return [class_index], scores[[class_index]]
    class_indices = _select_largest(abs(scores) @ values[:, SUPPORT], _MAX_CLASSES)
    return class_indices.tolist(), scores[class_indices]


def _build_grid(
    state: AdditiveState, table_index: int, importance: float, class_index: int | None
) -> ScoreGrid:
    table = state.settings.tables[table_index]
    features = [state.manifest.features[index] for index in table.feature_indices]
    feature_names = [feature.name for feature in features]
    entry_range = state.layout.get_entry_range(table_index)
    supports = state.values[entry_range, SUPPORT]
    class_indices, scores = _select_scores(state.values[entry_range], class_index)
    entry_terms = unpack_keys(state.layout.tables.keys[entry_range, 1])
    if table.is_sparse:
        entries = _select_largest(supports * abs(scores).max(axis=0), _MAX_CATEGORIES)
        names = [
            ", ".join(map(_format_category_term, features, table.axes, terms, strict=False))
            for terms in entry_terms[entries].tolist()
        ]
        axes = [GridAxis(", ".join(feature_names), names, np.empty(0))]
    else:
        selections = [
            _select_terms(feature, axis, np.bincount(terms, supports).astype(np.float64))
            for feature, axis, terms in zip(features, table.axes, entry_terms.T, strict=False)
        ]
        axes = [grid_axis for _, grid_axis in selections]
        term_grid = np.ix_(*(terms for terms, _ in selections))
        entries = np.asarray(np.ravel_multi_index(term_grid, state.layout.shapes[table_index]))
    is_truncated = bool(np.count_nonzero(supports[entries]) < np.count_nonzero(supports))
    return ScoreGrid(
        feature_names,
        importance,
        axes,
        class_indices,
        scores[:, entries],
        supports[entries],
        is_truncated,
    )

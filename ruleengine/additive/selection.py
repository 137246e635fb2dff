"""Copies the rules of an additive model that pass a filter, for `core.rule_search`."""

import math
from collections.abc import Iterator

import numpy as np

from ruleengine.additive.entries import CONTRIBUTION_COLUMNS, format_rule_ids
from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    MISSING_TERM,
    OTHER_TERM,
    SUPPORT,
    TERM_BITS,
)
from ruleengine.additive.layout import get_members, get_peaks, unpack_keys
from ruleengine.additive.listing import compute_weights, filter_entries
from ruleengine.additive.settings import MAX_AXES, Axis
from ruleengine.additive.state import AdditiveState
from ruleengine.additive.text import ConditionFormatter
from ruleengine.core.features import ContinuousFeature, Feature
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.rules.kernels.layout import ANY
from ruleengine.rules.text import search_rule_text
from ruleengine.utils.typing import BoolArray, Int64Array


def _find_firing_terms(feature: Feature, axis: Axis, value: float) -> list[int]:
    """Return the terms of `axis` in which the encoded `value` has a positive degree."""
    if math.isnan(value):
        return [MISSING_TERM]
    if isinstance(feature, ContinuousFeature):
        peaks = get_peaks(feature, axis)
        position = float(np.interp(value, peaks, np.arange(len(peaks))))
        return [FIRST_PEAK_TERM + math.floor(position), FIRST_PEAK_TERM + math.ceil(position)]
    if feature.is_numeric:
        category_index = feature.categories.index(value) if value in feature.categories else -1
    else:
        category_index = int(value)
    members = get_members(feature, axis)
    if category_index not in members:
        return [OTHER_TERM]
    return [FIRST_CATEGORY_TERM + members.index(category_index)]


def _match_feature(state: AdditiveState, feature_filter: FeatureFilter) -> BoolArray:
    feature_index, value = feature_filter
    is_match = np.zeros(state.layout.entry_count, np.bool_)
    for table_index, table in enumerate(state.settings.tables):
        if feature_index not in table.feature_indices:
            continue
        entry_range = state.layout.get_entry_range(table_index)
        if value is None:
            is_match[entry_range] = True
            continue
        position = table.feature_indices.index(feature_index)
        terms = unpack_keys(state.layout.tables.keys[entry_range, 1])[:, position]
        feature = state.manifest.features[feature_index]
        firing_terms = _find_firing_terms(feature, table.axes[position], value)
        is_match[entry_range] = np.isin(terms, firing_terms)
    return is_match


def _match_text(
    state: AdditiveState, keys: Int64Array, class_indices: Int64Array, phrase: str
) -> BoolArray:
    """Search with one column for each axis position, whose symbols are (table, term) pairs."""
    tables, formatter = state.settings.tables, ConditionFormatter(state.manifest.features)
    axis_counts = np.array([len(table.axes) for table in tables])[keys[:, 0]]
    pairs = (keys[:, :1] << TERM_BITS) | unpack_keys(keys[:, 1])
    distinct_pairs = []

    def iter_columns() -> Iterator[Int64Array]:
        for position in range(MAX_AXES):
            values, symbols = np.unique(pairs[:, position], return_inverse=True)
            distinct_pairs.append(values)
            yield np.where(position < axis_counts, ANY + 1 + symbols, ANY)

    def format_condition(position: int, symbol: int) -> str:
        pair = int(distinct_pairs[position][symbol - ANY - 1])
        table_index, term = divmod(pair, 1 << TERM_BITS)
        return formatter.format_term(tables[table_index].axes[position], term)

    classes = state.manifest.classes
    return search_rule_text(phrase, iter_columns(), format_condition, class_indices, classes)


def select_rules(
    state: AdditiveState, rule_filter: RuleFilter, feature_filter: FeatureFilter | None
) -> RuleSelection:
    is_match = filter_entries(state, slice(None), rule_filter)
    if feature_filter:
        is_match &= _match_feature(state, feature_filter)
    keys = state.layout.tables.keys[is_match]
    contributions = state.values[is_match, CONTRIBUTION_COLUMNS]
    return RuleSelection(
        compute_weights(contributions),
        state.values[is_match, SUPPORT],
        list(keys.T),
        lambda phrase: _match_text(state, keys, contributions.argmax(axis=1), phrase),
        lambda indices: format_rule_ids(keys[indices]),
    )

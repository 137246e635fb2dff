"""Copies the rules of an online rule base that pass a filter, for `core.rule_search`."""

from collections.abc import Sequence

import numpy as np

from ruleengine.core.changes import PackedCodes
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.rules.kernels.segments import Segment, find_entries
from ruleengine.rules.kernels.statistics import FIRST_SUM, LOG2_SCALE
from ruleengine.rules.online.pagination import (
    filter_segment,
    get_current_antecedents,
    iter_term_columns,
)
from ruleengine.rules.online.state import OnlineState
from ruleengine.rules.table import decode_codes, encode_codes, get_weights, is_pinned
from ruleengine.rules.term_filter import match_terms
from ruleengine.rules.text import RuleFormatter, iter_search_batches, search_rule_text
from ruleengine.utils.typing import AnyArray, BoolArray, Int64Array


def _copy_segment_rules(
    state: OnlineState,
    segment: Segment,
    rule_filter: RuleFilter,
    feature_filter: FeatureFilter | None,
) -> tuple[AnyArray, ...]:
    """Return the antecedents, consequents, weights and supports of the matching rules."""
    antecedents = get_current_antecedents(state, segment)
    indices = np.flatnonzero(filter_segment(state, segment, rule_filter))
    if feature_filter:
        feature_index, value = feature_filter
        field = state.layout.fields[feature_index]
        terms = (antecedents[indices, field["word"]] >> field["shift"]) & field["mask"]
        indices = indices[match_terms(state.manifest.features[feature_index], terms, value)]
    rule_stats = segment.rule_stats
    sums = np.einsum("ij->i", rule_stats[:, FIRST_SUM:])  # faster than `sum` for short rows
    supports = sums[indices] * np.exp2(rule_stats[indices, LOG2_SCALE])
    supports[is_pinned(rule_stats)[indices]] = 0
    weights = get_weights(segment.search_tree.rules)[indices]
    return antecedents[indices], segment.consequents[indices], weights, supports


def select_rules(
    state: OnlineState,
    formatter: RuleFormatter,
    rule_filter: RuleFilter,
    feature_filter: FeatureFilter | None,
) -> RuleSelection:
    layout, classes = state.layout, state.manifest.classes
    segment_arrays = (
        _copy_segment_rules(state, segment, rule_filter, feature_filter)
        for segment in (state.segments.base, state.segments.delta)
    )
    antecedents, consequents, weights, supports = map(
        np.concatenate, zip(*segment_arrays, strict=True), strict=True
    )

    def match_text(phrase: str) -> BoolArray:
        def search_batch(batch: slice) -> BoolArray:
            columns = iter_term_columns(layout, antecedents[batch])
            return search_rule_text(
                phrase, columns, formatter.format_condition, consequents[batch], classes
            )

        batches = iter_search_batches(len(consequents), len(layout.fields))
        return np.concatenate(list(map(search_batch, batches)))

    def format_ids(indices: Int64Array) -> list[str]:
        return [code.hex() for code in encode_codes(layout, antecedents[indices]).to_list()]

    return RuleSelection(weights, supports, list(antecedents.T), match_text, format_ids)


def find_rule_entries(state: OnlineState, rule_ids: Sequence[str]) -> Int64Array:
    """Return the entries of those `rule_ids` that have one."""
    codes = PackedCodes.from_list(list(map(bytes.fromhex, rule_ids)))
    antecedents = decode_codes(state.layout, codes, ignore_invalid=True)
    entries = find_entries(state.kernel_args, np.maximum(antecedents, 0))
    return np.asarray(entries[(antecedents[:, 0] >= 0) & (entries >= 0)])

"""Copies the rules of a complex model that pass a filter, for `core.rule_search`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ruleengine.complex.editing import filter_entries, match_rule_text
from ruleengine.complex.explanation import ComplexRuleFormatter
from ruleengine.complex.graph import (
    RuleGraph,
    decode_rule_codes,
    encode_rule_codes,
)
from ruleengine.complex.kernels.membership import ComplexLayout
from ruleengine.complex.kernels.prefix_tree import PIN_COLUMN
from ruleengine.core.changes import PackedCodes
from ruleengine.core.manifest import Manifest
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import FeatureFilter, RuleSelection
from ruleengine.rules.term_filter import match_terms
from ruleengine.rules.text import iter_search_batches
from ruleengine.utils.typing import BoolArray, Int64Array


def select_rules(
    graph: RuleGraph,
    layout: ComplexLayout,
    formatter: ComplexRuleFormatter,
    manifest: Manifest,
    rule_filter: RuleFilter,
    feature_filter: FeatureFilter | None,
) -> RuleSelection:
    tree, classes = graph.tree, manifest.classes
    entries = filter_entries(tree, graph.get_entry_indices(), classes, rule_filter)
    if feature_filter:
        feature_index, value = feature_filter
        feature_terms = tree.terms[entries, feature_index]
        entries = entries[match_terms(manifest.features[feature_index], feature_terms, value)]
    rules = graph.get_rules_at(entries)
    class_indices = tree.class_indices[entries]
    pins = rules.rule_stats[:, PIN_COLUMN]

    def match_text(phrase: str) -> BoolArray:
        def search_batch(batch: slice) -> BoolArray:
            batch_rules = rules.select_rules(batch)
            return match_rule_text(phrase, batch_rules, class_indices[batch], formatter, classes)

        batches = iter_search_batches(len(entries), len(layout.axes))
        return np.concatenate(list(map(search_batch, batches)))

    def format_ids(indices: Int64Array) -> list[str]:
        codes = encode_rule_codes(layout, rules.select_rules(indices))
        return [code.hex() for code in codes.to_list()]

    return RuleSelection(
        np.where(pins > 0, pins - 1, 1.0),
        rules.counts[np.arange(len(entries)), class_indices],
        [*rules.terms.T, *rules.phases.T],
        match_text,
        format_ids,
    )


def describe_rules(
    graph: RuleGraph,
    layout: ComplexLayout,
    formatter: ComplexRuleFormatter,
    rule_ids: Sequence[str],
) -> list[dict[str, Any]]:
    codes = PackedCodes.from_list(list(map(bytes.fromhex, rule_ids)))
    terms, phases, _ = decode_rule_codes(layout, codes)
    entries = graph.find_entries(terms, phases)
    return list(formatter.iter_details(graph.get_rules_at(entries[entries >= 0])))

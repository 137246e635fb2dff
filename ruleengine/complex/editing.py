"""Lists and edits the individual rules of a complex fuzzy model."""

from collections.abc import Sequence

import numpy as np

from ruleengine.complex.explanation import ComplexRuleFormatter
from ruleengine.complex.graph import ComplexRuleSet, RuleGraph, decode_rule_codes
from ruleengine.complex.kernels.membership import FIRST_PHASE, MAX_COMPLEX_LABELS, ComplexLayout
from ruleengine.complex.kernels.prefix_tree import (
    FIRST_COUNT_COLUMN,
    PIN_COLUMN,
    PrefixTree,
    list_entries_after,
)
from ruleengine.core.changes import Change, PackedCodes
from ruleengine.core.model import RuleFilter, RulePage
from ruleengine.core.scalars import Scalar
from ruleengine.rules.conditions import ValueIndex, find_class_index
from ruleengine.rules.online.editing import RuleEdit, parse_edits
from ruleengine.rules.text import get_search_batch_size, search_rule_text
from ruleengine.utils.errors import InputError, RowError, format_value
from ruleengine.utils.typing import BoolArray, Float64Array, Int32Array, Int64Array

_PHASE_TERM_COUNT = FIRST_PHASE + MAX_COMPLEX_LABELS


def compute_edit_change(
    graph: RuleGraph, layout: ComplexLayout, classes: Sequence[Scalar], raw_edits: Sequence[object]
) -> Change:
    """Return the change that applies `raw_edits`. An invalid edit raises `RowError`."""
    edits = parse_edits(raw_edits)
    codes = _parse_rule_ids(edits)
    terms, phases, is_valid = decode_rule_codes(layout, codes)
    rule_stats = np.zeros((len(edits), FIRST_COUNT_COLUMN + len(classes)))
    rule_stats[is_valid] = graph.search(terms, phases).rule_stats
    class_lookup = ValueIndex(classes)
    for edit_index, (edit, stats) in enumerate(zip(edits, rule_stats, strict=True)):
        can_create_rule = edit.then is not None and is_valid[edit_index]
        if not stats.any() and not can_create_rule:
            raise RowError(edit_index, f"no rule has the id {format_value(edit.id)}", "id")
        class_index = None if edit.then is None else class_lookup.find_index(edit.then)
        if edit.then is not None and class_index is None:
            raise RowError(edit_index, f"the model has no class {format_value(edit.then)}", "then")
        _apply_edit(edit, class_index, stats)
    is_deleted = np.array([edit.delete for edit in edits], np.bool_)
    written_codes = codes.select_codes(np.flatnonzero(~is_deleted))
    deleted_codes = codes.select_codes(np.flatnonzero(is_deleted))
    return Change(None, written_codes, rule_stats[~is_deleted], deleted_codes)


def _parse_rule_ids(edits: Sequence[RuleEdit]) -> PackedCodes:
    """Return the code of each edit's rule. A missing or repeated id raises `RowError`."""
    edit_indices_by_code: dict[bytes, int] = {}
    for edit_index, edit in enumerate(edits):
        if edit.id is None:
            raise RowError(edit_index, 'a complex rule is identified by "id", not by "if"', "if")
        first_index = edit_indices_by_code.setdefault(bytes.fromhex(edit.id), edit_index)
        if first_index != edit_index:
            raise RowError(edit_index, f"edit {first_index} is to the same rule", "id")
    return PackedCodes.from_list(list(edit_indices_by_code))


def _apply_edit(edit: RuleEdit, class_index: int | None, stats: Float64Array) -> None:
    """Update one rule's `stats` in place. `class_index` is its new consequent, if any."""
    if class_index is not None:
        total_count = stats[FIRST_COUNT_COLUMN:].sum() or 1.0
        stats[FIRST_COUNT_COLUMN:] = 0.0
        stats[FIRST_COUNT_COLUMN + class_index] = total_count
    if edit.weight is not None:
        stats[PIN_COLUMN] = 1 + edit.weight
    elif edit.release:
        stats[PIN_COLUMN] = 0.0
    elif stats[PIN_COLUMN] <= 1:  # not pinned, or pinned with weight 0: pin with weight 1
        stats[PIN_COLUMN] = 2.0


def _list_next_entries(
    graph: RuleGraph, layout: ComplexLayout, cursor: str | None, max_entries: int
) -> Int64Array:
    terms = np.zeros((1, len(layout.axes)), np.uint32)
    phases = np.zeros((1, len(layout.axes)), np.uint8)
    if cursor:
        try:
            codes = PackedCodes.from_list([bytes.fromhex(cursor)])
            # An invalid code decodes to no rows, so the assignment raises `ValueError` too.
            terms[:], phases[:], _ = decode_rule_codes(layout, codes)
        except ValueError:
            raise InputError("the cursor is not valid for this model version", "cursor") from None
    return list_entries_after(graph.tree, terms, phases, max_entries)


def filter_entries(
    tree: PrefixTree, entries: Int64Array, classes: Sequence[Scalar], rule_filter: RuleFilter
) -> Int64Array:
    """Return the `entries` that pass `rule_filter`, ignoring its `text`."""
    if rule_filter.consequent is not None:
        class_index = find_class_index(classes, rule_filter.consequent)
        entries = entries[tree.class_indices[entries] == class_index]
    if rule_filter.pinned is not None:
        entries = entries[(tree.rule_stats[entries, PIN_COLUMN] > 0) == rule_filter.pinned]
    return entries


def match_rule_text(
    query: str,
    rules: ComplexRuleSet,
    class_indices: Int32Array,
    formatter: ComplexRuleFormatter,
    classes: Sequence[Scalar],
) -> BoolArray:
    """Return whether the text of each of `rules` contains `query`."""

    def format_condition(feature_index: int, combined_term: int) -> str:
        return formatter.format_condition(feature_index, *divmod(combined_term, _PHASE_TERM_COUNT))

    combined_terms = rules.terms * _PHASE_TERM_COUNT + rules.phases
    columns = np.ascontiguousarray(combined_terms.T)
    return search_rule_text(query, columns, format_condition, class_indices, classes)


def get_rule_page(
    graph: RuleGraph,
    layout: ComplexLayout,
    formatter: ComplexRuleFormatter,
    classes: Sequence[Scalar],
    rule_filter: RuleFilter,
    cursor: str | None,
    limit: int,
) -> RulePage:
    """Return up to `limit` rules after `cursor` that match `rule_filter`, sorted by code."""
    scan_limit = limit
    if rule_filter != RuleFilter():
        scan_limit = max(limit, get_search_batch_size(len(layout.axes)))
    entries = _list_next_entries(graph, layout, cursor, scan_limit + 1)
    scanned_entries = entries[:scan_limit]

    tree = graph.tree
    matches = filter_entries(tree, scanned_entries, classes, rule_filter)
    if phrase := rule_filter.text:
        candidates, class_indices = graph.get_rules_at(matches), tree.class_indices[matches]
        matches = matches[match_rule_text(phrase, candidates, class_indices, formatter, classes)]

    rules = []
    if len(matches):
        rules = list(formatter.iter_details(graph.get_rules_at(matches[:limit])))
    if len(matches) > limit:
        return RulePage(rules, rules[-1]["id"])
    if len(entries) <= scan_limit:
        return RulePage(rules, None)
    last_scanned_rule = next(formatter.iter_summaries(graph.get_rules_at(scanned_entries[-1:])))
    return RulePage(rules, last_scanned_rule["id"])

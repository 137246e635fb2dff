"""Pagination of the rules in code order, which is the same on every replica."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ruleengine.core.changes import PackedCodes
from ruleengine.core.model import RuleFilter
from ruleengine.core.rule_search import select_lowest_rows
from ruleengine.rules.conditions import ConditionCodec, find_class_index
from ruleengine.rules.explanation import DecodedRule
from ruleengine.rules.export import serialize_rule
from ruleengine.rules.kernels.layout import AntecedentLayout
from ruleengine.rules.kernels.segments import Segment, repack_antecedents
from ruleengine.rules.online.state import OnlineState, has_same_packing
from ruleengine.rules.table import argsort_by_code, decode_codes, encode_codes, is_pinned
from ruleengine.rules.text import RuleFormatter, get_search_batch_size, search_rule_text
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import BoolArray, Int64Array


class _Candidates(NamedTuple):
    """The rules of one segment that may be on the next page."""

    rule_indices: Int64Array  # (candidate_count,), within the segment
    antecedents: Int64Array  # (candidate_count, word_count), in the current layout
    has_more: bool  # further rules of the segment pass the filter


def _is_after_cursor(antecedents: Int64Array, cursor_antecedent: Int64Array) -> BoolArray:
    is_after = np.zeros(len(antecedents), np.bool_)
    for column, cursor_word in zip(antecedents.T[::-1], cursor_antecedent[::-1], strict=True):
        is_after = (column > cursor_word) | ((column == cursor_word) & is_after)
    return is_after


def get_current_antecedents(state: OnlineState, segment: Segment) -> Int64Array:
    """Return the antecedents of `segment` in the layout of `state`, if possible as a view."""
    antecedents = segment.search_tree.rules
    if not has_same_packing(segment.search_tree.layout, state.layout):
        antecedents, _ = repack_antecedents(segment.search_tree.layout, antecedents, state.layout)
    return antecedents[:, : state.layout.masks.shape[1]]


def filter_segment(state: OnlineState, segment: Segment, rule_filter: RuleFilter) -> BoolArray:
    """Return whether each rule is active and passes `rule_filter`, ignoring its `text`."""
    is_match = segment.is_active.copy()
    if rule_filter.pinned is not None:
        is_match &= is_pinned(segment.rule_stats) == rule_filter.pinned
    if rule_filter.consequent is not None:
        class_index = find_class_index(state.manifest.classes, rule_filter.consequent)
        is_match &= segment.consequents == class_index
    return is_match


def _find_segment_candidates(
    state: OnlineState,
    segment: Segment,
    rule_filter: RuleFilter,
    cursor_antecedent: Int64Array,
    max_count: int,
) -> _Candidates:
    """Return the next `max_count` rules that pass `rule_filter`, ignoring its `text`."""
    antecedents = get_current_antecedents(state, segment)
    is_match = filter_segment(state, segment, rule_filter)
    is_match &= _is_after_cursor(antecedents, cursor_antecedent)
    match_indices = np.flatnonzero(is_match)
    rule_indices = select_lowest_rows(antecedents.T, match_indices, max_count)
    return _Candidates(rule_indices, antecedents[rule_indices], len(match_indices) > max_count)


def _parse_cursor(layout: AntecedentLayout, cursor: str | None) -> Int64Array:
    """Return the packed antecedent of `cursor`. Without a cursor, it precedes every rule."""
    if not cursor:
        return np.full(layout.masks.shape[1], -1)
    try:
        return np.asarray(decode_codes(layout, PackedCodes.from_list([bytes.fromhex(cursor)]))[0])
    except ValueError:
        raise InputError("the cursor is not valid for this model version", "cursor") from None


def find_page_entries(
    state: OnlineState,
    formatter: RuleFormatter,
    rule_filter: RuleFilter,
    cursor: str | None,
    limit: int,
) -> tuple[Int64Array, str | None]:
    """Return up to `limit` entries after the rule whose id is `cursor`, and the next cursor."""
    layout, segments = state.layout, state.segments
    cursor_antecedent = _parse_cursor(layout, cursor)
    max_count = max(limit, get_search_batch_size(len(layout.fields))) if rule_filter.text else limit
    base, delta = (
        _find_segment_candidates(state, segment, rule_filter, cursor_antecedent, max_count)
        for segment in (segments.base, segments.delta)
    )
    entries = np.concatenate([base.rule_indices, len(segments.base.is_active) + delta.rule_indices])
    antecedents = np.concatenate([base.antecedents, delta.antecedents])

    scanned_indices = select_lowest_rows(antecedents.T, np.arange(len(antecedents)), max_count)
    match_indices = scanned_indices
    if rule_filter.text:
        base_consequents = segments.base.consequents[base.rule_indices]
        delta_consequents = segments.delta.consequents[delta.rule_indices]
        is_match = search_rule_text(
            rule_filter.text,
            iter_term_columns(layout, antecedents[scanned_indices]),
            formatter.format_condition,
            np.concatenate([base_consequents, delta_consequents])[scanned_indices],
            state.manifest.classes,
        )
        match_indices = scanned_indices[is_match]
    page_indices = select_lowest_rows(antecedents.T, match_indices, limit)
    page_indices = page_indices[argsort_by_code(antecedents[page_indices])]

    if len(match_indices) > limit:
        last_indices = page_indices[-1:]
    elif len(scanned_indices) < len(antecedents) or base.has_more or delta.has_more:
        last_indices = scanned_indices[-1:]
    else:
        return entries[page_indices], None
    (last_code,) = encode_codes(layout, antecedents[last_indices]).to_list()
    return entries[page_indices], last_code.hex()


def iter_term_columns(layout: AntecedentLayout, antecedents: Int64Array) -> Iterator[Int64Array]:
    """Yield the terms of one feature at a time; unpacking all would take far more memory."""
    word_columns = np.ascontiguousarray(antecedents.T)
    for word_index, shift, mask in layout.fields[["word", "shift", "mask"]].tolist():
        yield (word_columns[word_index] >> shift) & mask


def serialize_listed_rule(
    rule: DecodedRule, formatter: RuleFormatter, codecs: list[ConditionCodec]
) -> dict[str, Any]:
    return {
        "id": rule.id,
        "text": formatter.format_rule(rule.terms, rule.consequent),
        **serialize_rule(rule, codecs),
        "support": rule.support,
        "examples": rule.example_count,
        "pinned": rule.is_pinned,
    }

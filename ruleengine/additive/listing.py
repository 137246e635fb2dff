"""Lists an additive model's rules: as pages of JSON objects, as lines, and as membership curves."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ruleengine.additive.entries import (
    CONTRIBUTION_COLUMNS,
    decode_codes,
    find_entries,
    format_rule_ids,
)
from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    MISSING_TERM,
    OTHER_TERM,
    SUPPORT,
)
from ruleengine.additive.layout import count_axis_terms, get_members, get_peaks, unpack_keys
from ruleengine.additive.settings import Axis
from ruleengine.additive.state import AdditiveState
from ruleengine.additive.text import ConditionFormatter
from ruleengine.core.changes import PackedCodes
from ruleengine.core.curves import (
    CurvePoints,
    MembershipCurve,
    make_unknown_rule_error,
    select_continuous_features,
)
from ruleengine.core.features import MIN_PUBLIC_EXAMPLES, CategoricalFeature, Feature
from ruleengine.core.model import RuleFilter, RulePage
from ruleengine.core.scalars import escape_unprintable, format_scalar
from ruleengine.rules.conditions import find_class_index
from ruleengine.rules.export import iter_markdown_lines
from ruleengine.rules.text import format_rule
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import BoolArray, Float64Array, Int64Array

_MAX_SEARCHED_RULES = 5000  # in one call, which blocks updates while it runs
_LINE_BATCH_SIZE = 4096

type _ListedRule = tuple[list[str], dict[str, Any]]  # the conditions' texts, and the JSON object


def compute_weights(contributions: Float64Array) -> Float64Array:
    """Return each rule's log-odds for its best class against its second best."""
    top_two = np.sort(contributions, axis=1)[:, -2:]
    return np.asarray(top_two[:, -1] - top_two[:, 0])


def _serialize_term(feature: Feature, axis: Axis, term: int) -> Any:
    if term == MISSING_TERM:
        return None
    members = get_members(feature, axis)
    if not isinstance(feature, CategoricalFeature):
        return feature.labels[members[min(term - FIRST_PEAK_TERM, len(members) - 1)]].name
    if term == OTHER_TERM:
        return {"other": True}
    return feature.categories[members[term - FIRST_CATEGORY_TERM]]


def _iter_rules(state: AdditiveState, entries: Int64Array) -> Iterator[_ListedRule]:
    features, classes = state.manifest.features, state.manifest.classes
    tables, formatter = state.settings.tables, ConditionFormatter(features)

    @cache
    def describe_term(table_index: int, position: int, term: int) -> tuple[str, str, Any]:
        axis = tables[table_index].axes[position]
        feature = features[axis.feature_index]
        return formatter.format_term(axis, term), feature.name, _serialize_term(feature, axis, term)

    keys, values = state.layout.tables.keys[entries], state.values[entries]
    contributions = values[:, CONTRIBUTION_COLUMNS]
    class_names = list(map(format_scalar, classes))
    for rule_id, table_index, terms, class_index, weight, support, class_contributions in zip(
        format_rule_ids(keys),
        keys[:, 0].tolist(),
        unpack_keys(keys[:, 1]).tolist(),
        contributions.argmax(axis=1).tolist(),
        compute_weights(contributions).tolist(),
        values[:, SUPPORT].tolist(),
        contributions.tolist(),
        strict=True,
    ):
        conditions = [
            describe_term(table_index, position, terms[position])
            for position in range(len(tables[table_index].axes))
        ]
        texts = [text for text, _, _ in conditions]
        rule = {
            "id": rule_id,
            "text": format_rule(texts, classes[class_index]),
            "if": {name: value for _, name, value in conditions},
            "then": classes[class_index],
            "weight": weight,
            "contributions": dict(zip(class_names, class_contributions, strict=True)),
            "support": support,
            "examples": support,
            "pinned": False,
        }
        yield texts, rule


def _find_rule(state: AdditiveState, rule_id: str) -> int:
    """Return the entry of the rule, or -1."""
    try:
        codes = PackedCodes.from_list([bytes.fromhex(rule_id)])
    except ValueError:
        return -1
    keys = decode_codes(codes)
    entry = int(find_entries(state.layout, keys)[0])
    axes = state.settings.tables[keys[0, 0]].axes if entry >= 0 else ()
    is_spare = any(
        term >= count_axis_terms(state.manifest.features[axis.feature_index], axis)
        for axis, term in zip(axes, unpack_keys(keys[:, 1])[0], strict=False)
    )
    return -1 if is_spare else entry


def describe_rules(state: AdditiveState, rule_ids: Sequence[str]) -> list[dict[str, Any]]:
    entries = np.array([_find_rule(state, rule_id) for rule_id in rule_ids], np.int64)
    return [rule for _, rule in _iter_rules(state, entries[entries >= 0])]


def filter_entries(state: AdditiveState, entry_range: slice, rule_filter: RuleFilter) -> BoolArray:
    """Return whether each entry has examples and passes `rule_filter`, ignoring its `text`."""
    values = state.values[entry_range]
    is_match: BoolArray = (values[:, SUPPORT] > 0) & (not rule_filter.pinned)
    if rule_filter.consequent is not None:
        class_index = find_class_index(state.manifest.classes, rule_filter.consequent)
        is_match &= values[:, CONTRIBUTION_COLUMNS].argmax(axis=1) == class_index
    return is_match


def get_rule_page(
    state: AdditiveState, rule_filter: RuleFilter, cursor: str | None, limit: int
) -> RulePage:
    """Return up to `limit` rules after `cursor` that match `rule_filter`, sorted by code."""
    start = _find_rule(state, cursor) + 1 if cursor else 0
    if cursor and not start:
        raise InputError("the cursor is not valid for this model version", "cursor")
    entries = start + np.flatnonzero(filter_entries(state, slice(start, None), rule_filter))
    scanned_entries = entries[: max(limit, _MAX_SEARCHED_RULES) if rule_filter.text else limit]
    phrase = (rule_filter.text or "").casefold()
    rules = []
    next_cursor = None
    for scanned_count, (_, rule) in enumerate(_iter_rules(state, scanned_entries), 1):
        next_cursor = rule["id"] if scanned_count < len(entries) else None
        if phrase in rule["text"].casefold():
            rules.append(rule)
            if len(rules) == limit:
                break
    return RulePage(rules, next_cursor)


def _iter_ranked_rules(state: AdditiveState, limit: int | None) -> Iterator[_ListedRule]:
    """Yield the rules in descending order of weight times support."""
    supports = state.values[:, SUPPORT]
    entries = np.flatnonzero(supports)
    priorities = supports[entries] * compute_weights(state.values[entries, CONTRIBUTION_COLUMNS])
    entries = entries[(-priorities).argsort(kind="stable")][:limit]
    for start in range(0, len(entries), _LINE_BATCH_SIZE):
        yield from _iter_rules(state, entries[start : start + _LINE_BATCH_SIZE])


def format_model_lines(model: Any, output_format: str, limit: int | None) -> Iterable[str]:
    """Return the output lines of `fuzzyserve rules` for an `AdditiveModel`."""
    if output_format == "json":
        raise InputError(
            "additive rules cannot be exported as JSON; push the model file, or train with the "
            "method chi",
            "format",
        )
    rules = _iter_ranked_rules(model.state, limit)
    if output_format == "markdown":
        return iter_markdown_lines(
            (conditions or ["anything"], rule["then"], rule["weight"], f"{rule['support']:,.1f}")
            for conditions, rule in rules
        )
    return (
        f"{escape_unprintable(rule['text'])}  "
        f"[weight {rule['weight']:.3g}, support {rule['support']:,.1f}]"
        for _, rule in rules
    )


def _make_triangle(peaks: Float64Array, peak_index: int) -> CurvePoints:
    indices = range(max(peak_index - 1, 0), min(peak_index + 2, len(peaks)))
    return [(float(peaks[index]), float(index == peak_index)) for index in indices]


def compute_membership_curves(
    state: AdditiveState, feature_indices: Sequence[int], rule_id: str | None, redact: bool
) -> list[MembershipCurve]:
    features = state.manifest.features
    selected_features = select_continuous_features(features, feature_indices)
    if rule_id is None:
        return [
            MembershipCurve(feature_index, label.name, _make_triangle(peaks, label_index))
            for feature_index, feature in selected_features.items()
            for peaks in [get_peaks(feature, Axis(feature_index))]
            for label_index, label in enumerate(feature.labels)
        ]
    entry = _find_rule(state, rule_id)
    # An id can be guessed, so a rule with few examples does not exist without a token.
    if entry < 0 or (redact and state.values[entry, SUPPORT] < MIN_PUBLIC_EXAMPLES):
        raise make_unknown_rule_error()
    keys = state.layout.tables.keys[entry : entry + 1]
    terms = unpack_keys(keys[:, 1])[0].tolist()
    formatter = ConditionFormatter(features)
    curves = []
    for axis, term in zip(state.settings.tables[keys[0, 0]].axes, terms, strict=False):
        points: CurvePoints = []
        if axis.feature_index in selected_features and term != MISSING_TERM:
            peaks = get_peaks(selected_features[axis.feature_index], axis)
            points = _make_triangle(peaks, term - FIRST_PEAK_TERM)
        text = formatter.format_term(axis, term, redact)
        curves.append(MembershipCurve(axis.feature_index, text, points))
    return curves

"""Searches a model's rules by feature value and text, and returns a sorted page with the total."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from ruleengine.core.manifest import Manifest
from ruleengine.core.model import RuleFilter
from ruleengine.utils.errors import InputError, format_value
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array, Int64Array

type SortKey = Literal["influence", "weight", "support"]  # influence is weight times support


class RuleQuery(NamedTuple):
    rule_filter: RuleFilter = RuleFilter()
    feature: str | None = None  # only rules with a condition on this feature
    value: str | None = None  # only those whose condition it meets; "" is a missing value
    sort_key: SortKey = "influence"
    offset: int = 0
    limit: int = 20


class FeatureFilter(NamedTuple):
    """Selects the rules with a condition on a feature, which `value` must meet to some degree."""

    feature_index: int
    value: float | None  # encoded as in a row; `None` accepts every condition


class RuleSelection(NamedTuple):
    """A copy of some rules, which stays valid while the model changes."""

    weights: Float64Array  # (rule_count,)
    supports: Float64Array  # (rule_count,)
    code_columns: Sequence[AnyArray]  # each (rule_count,); they order equal rules on every replica
    match_text: Callable[[str], BoolArray]
    format_ids: Callable[[Int64Array], list[str]]


class SearchResult(NamedTuple):
    rules: list[dict[str, Any]]  # as in `RulePage`
    total: int


@runtime_checkable
class SearchableRuleModel(Protocol):
    @property
    def manifest(self) -> Manifest: ...

    def select_rules(
        self, rule_filter: RuleFilter, feature_filter: FeatureFilter | None
    ) -> RuleSelection:
        """Return the rules that pass both filters, ignoring `rule_filter.text`."""

    def describe_rules(self, rule_ids: Sequence[str]) -> list[dict[str, Any]]:
        """Return the rules as `list_rules` does, omitting those that no longer exist."""


def select_lowest_rows(
    columns: Iterable[AnyArray], indices: Int64Array, max_count: int
) -> Int64Array:
    """Return the `max_count` lexicographically lowest of `indices`, unsorted except for the last.

    The rows of `columns` must be distinct.
    """
    selected_chunks = []
    for column in columns:
        if len(indices) > 1:
            values = column[indices]
            rank = min(max_count, len(indices)) - 1
            pivot = np.partition(values, rank)[rank]
            selected_chunks.append(indices[values < pivot])
            max_count -= len(selected_chunks[-1])
            indices = indices[values == pivot]
    return np.concatenate([*selected_chunks, indices])


def _parse_feature_filter(manifest: Manifest, query: RuleQuery) -> FeatureFilter | None:
    if query.feature is None:
        if query.value is not None:
            raise InputError("value needs the parameter feature", "feature")
        return None
    feature_index = find_feature_index(manifest, query.feature)
    if query.value is None:
        return FeatureFilter(feature_index, None)
    try:
        value = manifest.features[feature_index].encode_input(query.value or None)
    except InputError as error:
        raise InputError(str(error), "value") from None
    return FeatureFilter(feature_index, value)


def find_feature_index(manifest: Manifest, name: str) -> int:
    """Return the index of the feature that the query parameter `feature` names."""
    if name not in manifest.feature_names:
        raise InputError(f"the model uses no feature {format_value(name)}", "feature")
    return manifest.feature_names.index(name)


def _sort_page(selection: RuleSelection, indices: Int64Array, query: RuleQuery) -> Int64Array:
    weights, supports = selection.weights, selection.supports
    measures = [supports, weights] if query.sort_key == "support" else [weights, supports]
    if query.sort_key == "influence":
        measures.insert(0, weights * supports)
    columns = [*(-measure for measure in measures), *selection.code_columns]
    indices = select_lowest_rows(columns, indices, query.offset + query.limit)
    if query.offset:  # selecting the earlier pages is much faster than sorting them
        earlier_indices = select_lowest_rows(columns, indices, query.offset)
        indices = np.setdiff1d(indices, earlier_indices, assume_unique=True)
    return indices[np.lexsort([column[indices] for column in columns[::-1]])]


def search_rules(
    model: SearchableRuleModel,
    query: RuleQuery,
    acquire_lock: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> SearchResult:
    """Return a page in descending order. The text search and the sort run without the lock."""
    with acquire_lock():
        feature_filter = _parse_feature_filter(model.manifest, query)
        selection = model.select_rules(query.rule_filter, feature_filter)
    phrase = query.rule_filter.text
    indices = np.arange(len(selection.weights))
    if phrase and len(indices):
        indices = indices[selection.match_text(phrase)]
    if query.offset >= len(indices):
        return SearchResult([], len(indices))
    rule_ids = selection.format_ids(_sort_page(selection, indices, query))
    with acquire_lock():
        return SearchResult(model.describe_rules(rule_ids), len(indices))

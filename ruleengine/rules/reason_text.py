"""Turns the condition keys of `kernels.competitors` into the reasons of explanations."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from ruleengine.core.features import CategoricalFeature, Feature
from ruleengine.core.model import Explanation
from ruleengine.core.reasons import (
    Reason,
    format_category_condition,
    format_missing_condition,
    format_range_condition,
    format_unseen_condition,
)
from ruleengine.rules.kernels.competitors import CRISP_MARKER, KEY_FIELD_BITS, rank_reasons
from ruleengine.rules.kernels.layout import ANY, FIRST_TERM, MISSING
from ruleengine.utils.typing import Float64Array, Int64Array

_MAX_CACHED_CONDITIONS = 1 << 16


class ReasonFormatter:
    """Formats reasons, caching the text of each condition.

    `format_bounds` takes a feature index and returns its formatted bounds in ascending order. A
    range that starts at the first or ends at the last is open on that side.
    """

    def __init__(
        self, features: Sequence[Feature], format_bounds: Callable[[int], list[str]]
    ) -> None:
        self._features = features
        self._format_bounds = cache(format_bounds)
        self._conditions: dict[int, tuple[str, str]] = {}  # the text and the input name, by key

    def add_reasons(
        self,
        explanations: list[Explanation],
        scores: Float64Array,
        condition_keys: Int64Array,
        reason_count: int,
    ) -> None:
        """Set `reasons` in each explanation. Both arrays are (row_count, feature_count)."""
        keys, contributions, offsets = rank_reasons(scores, condition_keys, reason_count)
        get_cached = self._conditions.get
        reasons: list[Reason] = []
        for key, contribution in zip(keys.tolist(), contributions.tolist(), strict=True):
            text, name = get_cached(key) or self.format_condition_key(key)
            reasons.append({"text": text, "features": [name], "contribution": contribution})
        for explanation, (start, end) in zip(explanations, pairwise(offsets.tolist()), strict=True):
            explanation["reasons"] = reasons[start:end]

    def format_condition_key(self, key: int) -> tuple[str, str]:
        """Return the text and the input name, and cache them."""
        if condition := self._conditions.get(key):
            return condition
        if len(self._conditions) >= _MAX_CACHED_CONDITIONS:
            self._conditions.clear()
        feature_index, fields = divmod(key, 1 << 2 * KEY_FIELD_BITS)
        text = self._format_condition(feature_index, *divmod(fields, 1 << KEY_FIELD_BITS))
        condition = self._conditions[key] = (text, self._features[feature_index].input_name)
        return condition

    def _format_condition(self, feature_index: int, first_field: int, second_field: int) -> str:
        feature = self._features[feature_index]
        if first_field != CRISP_MARKER:
            bounds = self._format_bounds(feature_index)
            low = bounds[first_field] if first_field > 0 else None
            high = bounds[second_field] if second_field < len(bounds) - 1 else None
            return format_range_condition(feature, low, high)
        if second_field == MISSING:
            return format_missing_condition(feature.name)
        if second_field == ANY:
            return format_unseen_condition(feature.name)
        assert isinstance(feature, CategoricalFeature)
        return format_category_condition(feature, second_field - FIRST_TERM)

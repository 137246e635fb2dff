"""The text of an additive model's conditions, in each feature's own units."""

from collections.abc import Sequence
from functools import cache

from ruleengine.additive.kernels.explain import RANGE_BITS, RANGE_FLAG, ROUNDED_CONDITION
from ruleengine.additive.kernels.layout import (
    FIRST_CATEGORY_TERM,
    FIRST_PEAK_TERM,
    MISSING_TERM,
    OTHER_TERM,
)
from ruleengine.additive.layout import count_axis_terms, get_members
from ruleengine.additive.settings import Axis
from ruleengine.core.features import (
    RARE_VALUE_PLACEHOLDER,
    CategoricalFeature,
    ContinuousFeature,
    Feature,
)
from ruleengine.core.reasons import (
    format_category_condition,
    format_missing_condition,
    format_range_condition,
    format_unseen_condition,
)


class ConditionFormatter:
    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features

        @cache
        def format_peaks(feature_index: int) -> list[str]:
            feature = features[feature_index]
            assert isinstance(feature, ContinuousFeature)
            return feature.format_values([label.peak for label in feature.labels])

        @cache
        def format_bounds(axis: Axis) -> list[str | None]:
            """Return the peak of each term. The term 0 is an open end, as is a single peak."""
            peaks = format_peaks(axis.feature_index)
            members = get_members(features[axis.feature_index], axis)
            return [None, *(peaks[index] for index in members)] if len(members) > 1 else [None] * 3

        self._format_bounds = format_bounds

    def format_example_condition(self, axis: Axis, condition: int) -> str:
        """Format a condition from `kernels.explain`, which is true of the example."""
        feature = self._features[axis.feature_index]
        if condition == MISSING_TERM:
            return format_missing_condition(feature.name)
        if feature.type == "continuous":
            return self._format_range(axis, *divmod(condition - RANGE_FLAG, 1 << RANGE_BITS))
        if condition in (OTHER_TERM, ROUNDED_CONDITION):
            return format_unseen_condition(feature.name)
        return format_category_condition(feature, condition - FIRST_CATEGORY_TERM)

    def format_term(self, axis: Axis, term: int, redact: bool = False) -> str:
        """Format the condition for `term` on `axis`. `redact` hides rare categories."""
        feature = self._features[axis.feature_index]
        if term == MISSING_TERM:
            return format_missing_condition(feature.name)
        if not isinstance(feature, CategoricalFeature):
            is_first, is_last = term == FIRST_PEAK_TERM, term == count_axis_terms(feature, axis) - 1
            return self._format_range(axis, 0 if is_first else term, 0 if is_last else term)
        if term == OTHER_TERM:
            return f"{feature.name} is any other value"
        category_index = get_members(feature, axis)[term - FIRST_CATEGORY_TERM]
        if redact and feature.is_rare(category_index):
            return f"{feature.name} is {RARE_VALUE_PLACEHOLDER}"
        return format_category_condition(feature, category_index)

    def _format_range(self, axis: Axis, lower_term: int, upper_term: int) -> str:
        bounds = self._format_bounds(axis)
        feature = self._features[axis.feature_index]
        return format_range_condition(feature, bounds[lower_term], bounds[upper_term])

"""The candidate values of each mutable feature, and how a caller writes them."""

from itertools import islice

import numpy as np

from ruleengine.core.counterfactuals import CANDIDATE_DTYPE
from ruleengine.core.features import (
    CategoricalFeature,
    ContinuousFeature,
    Feature,
    accepts_other_types,
    is_numeric_feature,
)
from ruleengine.core.scalars import Scalar, format_scalar, to_int_if_integral
from ruleengine.counterfactuals.conditions import FieldConditions
from ruleengine.counterfactuals.numbers import is_integer_valued, list_numbers
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import AnyArray, BoolArray, Float64Array

MAX_CATEGORIES = 10_000  # of one feature; later ones are never proposed
MAX_MATCHES = 1 << 21  # one feature's candidates times the policy's conditions on it


class Domain:
    """The candidates of a feature. If there are none, it cannot change."""

    def __init__(
        self, feature: Feature, field: FieldConditions | None, previous: Domain | None = None
    ) -> None:
        """`previous` is the domain of an earlier revision of `feature`, with the same `field`."""
        self.feature = feature
        self.field = field
        conditions = field.conditions if field else ()
        self.is_numeric = isinstance(feature, ContinuousFeature)
        self.accepts_text = (
            is_numeric_feature(feature) and accepts_other_types(feature) and not feature.date
        )
        self._field_values: dict[Scalar, float] = previous._field_values if previous else {}
        if isinstance(feature, ContinuousFeature):
            self._is_integer = is_integer_valued(feature)
            self.scale = 1 / (feature.high - feature.low or 1)
            typical_value = feature.example_value if feature.impute is None else feature.impute
            self.typical_value = float(typical_value or 0)
            candidates = list_numbers(feature, conditions)
        else:
            self.scale = self.typical_value = 0.0
            candidates = _list_categories(feature, MAX_MATCHES // max(len(conditions), 1))
        values = self._try_encode_for_policy(candidates) if field else candidates["value"]
        if values is None or len(values) * len(conditions) > MAX_MATCHES:
            candidates, values = candidates[:0], np.empty(0)
        self.candidates = candidates
        is_missing = np.isnan(values)  # a category may spell a missing value
        matches = [
            np.where(is_missing, condition.matches_missing, condition.match_values(values))
            for condition in conditions
        ]
        self.matches: BoolArray = np.array(matches, np.bool_).ravel()

    def _try_encode_for_policy(self, candidates: AnyArray) -> Float64Array | None:
        """Return the candidates as the policy reads them, or `None` if it needs another type."""
        assert self.field
        field, known_values = self.field.encoder, self._field_values
        if field.feature_index is not None:
            return np.array(candidates["value"])
        if isinstance(self.feature, ContinuousFeature) or self.feature.date:
            return None
        categories = list(islice(self.feature.categories, len(candidates)))
        try:
            values = [
                known_values[category] if category in known_values else field.encode_value(category)
                for category in categories
            ]
        except InputError:
            return None
        # Only text is slow to encode, and `True` would be the same key as 1.
        pairs = zip(categories, values, strict=True)
        self._field_values = {key: value for key, value in pairs if isinstance(key, str)}
        return np.array(values, np.float64)

    def decode_value(self, encoded_value: float) -> Scalar:
        """Return the number or the category. A date is text."""
        feature = self.feature
        if feature.date and feature.date.part == "hour":
            return f"{encoded_value:02.0f}:00"
        if feature.date:
            return feature.format_exact_value(encoded_value)
        if isinstance(feature, ContinuousFeature):
            return int(encoded_value) if self._is_integer else encoded_value + 0.0
        if feature.is_numeric:
            return to_int_if_integral(encoded_value)
        return feature.categories[int(encoded_value)]

    def format_number(self, number: Scalar) -> str:
        """Return a result of `decode_value` as text, with the feature's unit."""
        text, unit = format_scalar(number), self.feature.unit
        return unit.format_number(text.replace(".", unit.decimal)) if unit else text


def _list_categories(feature: CategoricalFeature, max_count: int) -> AnyArray:
    count = min(len(feature.categories), MAX_CATEGORIES, max_count)
    candidates = np.zeros(count, CANDIDATE_DTYPE)
    candidates["value"] = candidates["position"] = np.arange(count)
    if feature.is_numeric:
        candidates["value"] = np.fromiter(feature.categories, np.float64, count)
    candidates["is_rare"] = [item is not None for item in islice(feature.count_column, count)]
    return candidates

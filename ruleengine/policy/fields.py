"""Encodes the caller's value of each field that a policy reads as one float, NaN if it is missing.

A field that is compared, or that the model reads as a number, is its number. Any other field is
the index of its category among those that the policy lists.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ruleengine.core.dates import DatePart
from ruleengine.core.features import UNSEEN_CATEGORY, ContinuousFeature, Feature, is_numeric_feature
from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import Scalar, format_scalar
from ruleengine.core.spelling import MISSING_TEXTS, make_match_key
from ruleengine.core.units import Unit
from ruleengine.policy.schema import FieldCondition, Policy
from ruleengine.policy.values import BOOLEAN_KEYS, make_category_key
from ruleengine.utils.errors import InputError, format_value


class ModelInput(NamedTuple):
    """How a model reads a field. Equal values give equal encoders."""

    feature_index: int | None = None  # `None` if the model does not use the field
    is_numeric: bool = False
    is_boolean: bool = False
    unit: Unit | None = None
    date: DatePart | None = None
    literal_tokens: frozenset[str] = frozenset()  # the `MISSING_TEXTS` that are categories


def find_model_inputs(policy: Policy, manifest: Manifest) -> dict[str, ModelInput]:
    """Return how the model reads each of the policy's fields."""
    inputs = dict.fromkeys(policy.conditions_by_field, ModelInput())
    for feature_index, name in enumerate(manifest.source_names):
        # Of a date's features, prefer the one that holds the whole timestamp.
        if name in inputs and not ((date := inputs[name].date) and date.part == "time"):
            inputs[name] = _describe_feature(manifest.features[feature_index], feature_index)
    return inputs


def _describe_feature(feature: Feature, feature_index: int) -> ModelInput:
    if feature.type == "categorical" and not feature.categories:
        return ModelInput()  # its type is still undecided
    if is_numeric_feature(feature):
        return ModelInput(feature_index, is_numeric=True, unit=feature.unit, date=feature.date)
    literal_tokens = frozenset(token for token in MISSING_TEXTS if _is_category(feature, token))
    categories = feature.categories if feature.type == "categorical" else ()
    is_boolean = all(make_category_key(value) in BOOLEAN_KEYS for value in categories)
    return ModelInput(feature_index, is_boolean=is_boolean, literal_tokens=literal_tokens)


def _is_category(feature: Feature, missing_token: str) -> bool:
    try:
        return not math.isnan(feature.encode_input(missing_token))
    except InputError:
        return False


def find_class_indices(policy: Policy, classes: Sequence[Scalar]) -> dict[str, int | None]:
    """Return the index of each class that a rule names, or `None` if `classes` lacks it."""
    index_by_key = {make_category_key(value): index for index, value in enumerate(classes)}
    index_by_name = {format_scalar(value): index for index, value in enumerate(classes)}
    return {
        name: index_by_name.get(name, index_by_key.get(make_category_key(name)))
        for rule in policy.rules
        for name in rule.probability
    }


def make_absent_field_error(name: str) -> InputError:
    return InputError(
        f"the policy reads the field {format_value(name)}, which is absent; send null if it is "
        "unknown",
        name,
    )


def _make_type_error(name: str, expected: str, value: object) -> InputError:
    return InputError(
        f"the policy reads the field {format_value(name)} as {expected}, not {format_value(value)}",
        name,
    )


class NumberField:
    """A number, a number with a unit, or a date in days since 1970.

    If `feature_index` is set, the model's rows already hold the encoded value in that column.
    """

    def __init__(
        self, name: str, unit: Unit | None, date: DatePart | None, feature_index: int | None
    ) -> None:
        self.name = name
        self.feature_index = feature_index
        self.feature = ContinuousFeature.from_range(name, 0, 1, False).copy_with(
            unit=unit, date=date
        )
        example = f" such as {unit.format_number('12')!r}" if unit else ""
        self._expected = (
            "an unambiguous date such as '2024-03-15'" if date else f"a number{example}"
        )

    def encode_value(self, value: object, is_typed: bool = True) -> float:
        """With `is_typed`, `value` is from JSON or a tensor, where "17" is not a number."""
        feature = self.feature
        try:
            number = feature.encode_input(value)
        except InputError:
            raise _make_type_error(self.name, self._expected, value) from None
        is_wrong_type = isinstance(value, str) and is_typed and not (feature.unit or feature.date)
        if math.isinf(number) or (is_wrong_type and not math.isnan(number)):
            raise _make_type_error(self.name, self._expected, value)
        return number

    def encode_list_value(self, value: Scalar) -> float:
        """Return NaN if no value of this field can equal `value`."""
        try:
            return self.encode_value(value, is_typed=False)
        except InputError:
            return math.nan


class CategoryField:
    """A category, encoded as its index in `index_by_key` or as `UNSEEN_CATEGORY`."""

    feature_index = None  # the model's rows do not distinguish unseen categories

    def __init__(self, name: str, values: Sequence[Scalar], literal_tokens: frozenset[str]) -> None:
        self.name = name
        self.values = values
        keys = dict.fromkeys(map(make_category_key, values))
        # A missing token that the policy lists, such as the country NA, is a category.
        self.index_by_key: dict[Hashable, float] = dict.fromkeys(
            map(make_match_key, MISSING_TEXTS - literal_tokens), math.nan
        ) | {key: float(index) for index, key in enumerate(keys)}
        self.is_boolean = bool(values) and all(isinstance(value, bool) for value in values)
        if self.is_boolean:
            self.index_by_key = dict.fromkeys(BOOLEAN_KEYS, float(len(keys))) | self.index_by_key

    def encode_value(self, value: object, is_typed: bool = True) -> float:
        """`is_typed` has no effect: 7 and "7" are the same category."""
        if value is None:
            return math.nan
        if not isinstance(value, str | int | float):
            raise _make_type_error(self.name, "text, a number, true or false", value)
        index = self.index_by_key.get(make_category_key(value), UNSEEN_CATEGORY)
        if self.is_boolean and index == UNSEEN_CATEGORY:
            raise _make_type_error(self.name, "true or false", value)
        return index

    def encode_list_value(self, value: Scalar) -> float:
        return self.encode_value(value)


type PolicyField = NumberField | CategoryField


def encode_fields(fields: Sequence[PolicyField], inputs: Mapping[str, object]) -> list[float]:
    """Return the value of each of `fields` in a JSON example's inputs, or raise `InputError`."""
    for field in fields:
        if field.name not in inputs:
            raise make_absent_field_error(field.name)
    return [field.encode_value(inputs[field.name]) for field in fields]


def create_field(
    name: str, conditions: Sequence[FieldCondition], model_input: ModelInput
) -> PolicyField:
    """Return the field's encoder. If the model's type for it differs, the policy's applies."""
    bounds = [bound for condition in conditions for bound in condition.get_bounds().values()]
    values = [value for condition in conditions for value in condition.list_values]
    feature_index, is_numeric, _, unit, date, literal_tokens = model_input
    if not bounds and not is_numeric:
        return CategoryField(name, values, literal_tokens)
    is_date = bounds[0].is_date if bounds else bool(date)
    bound_unit = next((bound.unit for bound in bounds if bound.unit), None)
    is_other_unit = unit and bound_unit and unit.key and unit.key != bound_unit.key
    if not is_numeric or is_date != bool(date) or is_other_unit:
        return NumberField(name, bound_unit, DatePart(name) if is_date else None, None)
    if date and date.part != "time" and (bounds or values):
        return NumberField(name, None, replace(date, part="time"), None)
    return NumberField(name, unit, date, feature_index)

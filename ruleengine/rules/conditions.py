"""Conversion of conditions between their JSON form and the terms and groups of a feature."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import Field, StrictBool, ValidationError, WrapValidator

from ruleengine.core.features import (
    CategoricalFeature,
    CategorySet,
    Feature,
    FrozenModel,
    LabelRange,
    is_large_feature,
)
from ruleengine.core.scalars import (
    JsonScalar,
    Scalar,
    build_spelling_index,
    format_scalar,
    make_scalar_key,
)
from ruleengine.core.spelling import SpellingIndex
from ruleengine.rules.kernels.layout import FIRST_TERM, MISSING, get_first_group_term
from ruleengine.utils.errors import InputError, format_value

_MAX_NAMES_IN_ERROR = 12

type Condition = int | LabelRange | CategorySet  # an int is a term


class _RangeSpec(FrozenModel):
    first: str | None = Field(default=None, alias="from")
    last: str | None = Field(default=None, alias="to")
    missing: StrictBool = False


class _NegationSpec(FrozenModel):
    excluded: list[JsonScalar | None] = Field(alias="not")


type _ConditionValue = JsonScalar | list[JsonScalar | None] | _NegationSpec | _RangeSpec | None


def _validate_condition(
    value: object, validate: Callable[[object], _ConditionValue]
) -> _ConditionValue:
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(
            'a condition is a label, a category, null, a list of categories, {"not": [...]} or '
            f'{{"from": label, "to": label}}, not {format_value(value)}'
        ) from None


type ConditionSpec = Annotated[_ConditionValue, WrapValidator(_validate_condition)]


class ValueIndex:
    """Looks up the class, category or label that a rule or a filter names, in any spelling."""

    def __init__(self, values: Sequence[Scalar]) -> None:
        self._values = values

    @cached_property
    def _indices(self) -> dict[Hashable, int]:
        return {make_scalar_key(value): index for index, value in enumerate(self._values)}

    @cached_property
    def _spellings(self) -> SpellingIndex:
        return build_spelling_index(self._values, match_missing_tokens=False)

    def find_index(self, value: Scalar) -> int | None:
        index = self._indices.get(make_scalar_key(value), -1)
        if index < 0 and isinstance(value, str):
            index = self._spellings.find_index(value)
        return index if index >= 0 else None


class ConditionCodec:
    """Parses and serializes the conditions on one feature."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature
        self.feature_name = feature.name
        self._names: Sequence[Scalar] = (
            feature.categories
            if isinstance(feature, CategoricalFeature)
            else [label.name for label in feature.labels]
        )
        self._value_index = ValueIndex(self._names)

    def _get_index(self, name: Scalar) -> int:
        feature = self._feature
        # The table is already built, whereas `_value_index` reads every category.
        if is_large_feature(feature) and (exact_index := feature.table.find_exact_index(name)) >= 0:
            return exact_index
        if (index := self._value_index.find_index(name)) is None:
            valid_names = ", ".join(map(format_value, self._names[:_MAX_NAMES_IN_ERROR]))
            if len(self._names) > _MAX_NAMES_IN_ERROR:
                valid_names += ", ..."
            raise self._make_error(
                f"has no label or category {format_value(name)}; it has {valid_names or 'none yet'}"
            )
        return index

    def _make_error(self, message: str) -> ValueError:
        return ValueError(f"{format_value(self._feature.name)} {message}")

    def parse_condition(self, spec: ConditionSpec) -> Condition:
        is_categorical = isinstance(self._feature, CategoricalFeature)
        if isinstance(spec, _RangeSpec):
            if is_categorical:
                raise self._make_error("has categories, which take a list and not a range")
            first = 0 if spec.first is None else self._get_index(spec.first)
            last = len(self._names) - 1 if spec.last is None else self._get_index(spec.last)
            if first > last:
                raise self._make_error(
                    f"has {format_value(spec.last)} below {format_value(spec.first)}"
                )
            return LabelRange(first, last, spec.missing)
        if not isinstance(spec, list | _NegationSpec):
            return MISSING if spec is None else FIRST_TERM + self._get_index(spec)
        if not is_categorical:
            raise self._make_error(
                'has labels, which take {"from": label, "to": label} and not a list'
            )
        names = spec if isinstance(spec, list) else spec.excluded
        category_indices = {self._get_index(name) for name in names if name is not None}
        is_negated = isinstance(spec, _NegationSpec)
        matches_missing = self._feature.missing and (None in names) != is_negated
        return CategorySet(tuple(sorted(category_indices)), is_negated, matches_missing)

    def serialize_term(self, term: int) -> Any:
        term_index = term - FIRST_TERM
        if term_index < len(self._names):
            return None if term == MISSING else self._names[term_index]
        group = self._feature.groups[term - get_first_group_term(self._feature)]
        if isinstance(group, LabelRange):
            range_spec: dict[str, Scalar] = {}
            if group.first:
                range_spec["from"] = self._names[group.first]
            if group.last + 1 < len(self._names):
                range_spec["to"] = self._names[group.last]
            if group.missing:
                range_spec["missing"] = True
            return range_spec
        names: list[Scalar | None] = [self._names[index] for index in group.indices]
        if self._feature.missing and group.missing != group.negated:
            names.append(None)
        return {"not": names} if group.negated else names


def find_class_index(classes: Sequence[Scalar], text: str) -> int:
    """Return the index of the class that the query parameter `text` names."""
    class_index = ValueIndex(list(map(format_scalar, classes))).find_index(text)
    if class_index is None:
        raise InputError(f"the model has no class {format_value(text)}", "class")
    return class_index


def mentions_missing(spec: ConditionSpec) -> bool:
    if isinstance(spec, _RangeSpec):
        return spec.missing
    if isinstance(spec, _NegationSpec):
        return None in spec.excluded
    return None in spec if isinstance(spec, list) else spec is None


def register_groups(feature: Feature, conditions: Sequence[Condition]) -> tuple[Feature, list[int]]:
    """Return `feature` extended by the groups in `conditions`, and the term of each condition."""
    groups = {condition for condition in conditions if not isinstance(condition, int)}
    if new_groups := sorted(groups - {*feature.groups}):
        feature = feature.copy_with(groups=(*feature.groups, *new_groups))
    first_group_term = get_first_group_term(feature)
    term_by_group = {group: term for term, group in enumerate(feature.groups, first_group_term)}
    terms = [
        condition if isinstance(condition, int) else term_by_group[condition]
        for condition in conditions
    ]
    return feature, terms

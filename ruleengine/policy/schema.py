"""`Policy`, a validated policy document. Field aliases are the keys of its JSON."""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    StrictBool,
    StrictStr,
    model_serializer,
    model_validator,
)

from ruleengine.core.features import FrozenModel
from ruleengine.core.scalars import JsonScalar, Scalar, require_distinct
from ruleengine.policy.values import Bound, make_category_key, parse_bound
from ruleengine.utils.errors import format_value

MAX_RULES = 1_000
MAX_FIELDS = 1_000
MAX_CONDITIONS = 10_000
MAX_LIST_VALUES = 100_000  # in all `in` and `not_in` lists together
MAX_NAME_LENGTH = 200
MAX_TEXT_LENGTH = 1_000  # of a field's name or a list's value
DEFAULT_RULE_NAME = "default"  # `decided_by` when no rule matches

COMPARISON_OPERATORS = ("lt", "lte", "gt", "gte")


def _check_name(name: str) -> str:
    if not name.strip() or not name.isprintable():
        raise ValueError(f"{format_value(name)} must be printable text, and not blank")
    return name


def _check_list_value(value: Scalar) -> Scalar:
    if isinstance(value, str):
        if not value.strip():
            raise ValueError('blank text is a missing value; use {"missing": true}')
        if len(value) > MAX_TEXT_LENGTH:
            raise ValueError(f"{format_value(value)} exceeds {MAX_TEXT_LENGTH:,} characters")
    return value


def _check_bound(value: Scalar) -> Scalar:
    parse_bound(value)
    return value


def _check_probability(value: Scalar) -> Scalar:
    if isinstance(value, str | bool) or not 0 <= value <= 1:
        raise ValueError(f"{format_value(value)} is not a probability, a number from 0 to 1")
    return value


type _Name = Annotated[StrictStr, Field(max_length=MAX_NAME_LENGTH), AfterValidator(_check_name)]
type _FieldName = Annotated[StrictStr, Field(max_length=MAX_TEXT_LENGTH)]
type _BoundValue = Annotated[JsonScalar, AfterValidator(_check_bound)]
type _Probability = Annotated[JsonScalar, AfterValidator(_check_probability)]
type _ValueList = tuple[Annotated[JsonScalar, AfterValidator(_check_list_value)], ...]


class _PolicyModel(FrozenModel):
    model_config = ConfigDict(serialize_by_alias=True)

    # Without a return type, which would replace the model's JSON schema.
    @model_serializer(mode="wrap")
    def _omit_unset_keys(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = type(self).model_fields
        keys = {key for name in self.model_fields_set for key in (name, fields[name].alias)}
        return {key: value for key, value in serialize(self).items() if key in keys}


class _Comparisons(_PolicyModel):
    lt: _BoundValue | None = None
    lte: _BoundValue | None = None
    gt: _BoundValue | None = None
    gte: _BoundValue | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_operators(cls, operands: Any) -> Any:
        if isinstance(operands, cls):
            return operands
        operators = [field.alias or name for name, field in cls.model_fields.items()]
        expected = f"the operators are {', '.join(operators)}"
        if not isinstance(operands, dict) or not operands:
            raise ValueError(f'a condition must be an object such as {{"gte": 0.5}}; {expected}')
        for operator, operand in operands.items():
            if operator not in operators:
                raise ValueError(f"unknown operator {format_value(operator)}; {expected}")
            if operand is None or operand in ([], ()):
                raise ValueError(f"{operator} must not be null or an empty list")
        return operands

    def get_bounds(self) -> dict[str, Bound]:
        """Return the operand of each comparison, by operator."""
        operands = {operator: getattr(self, operator) for operator in COMPARISON_OPERATORS}
        return {key: parse_bound(value) for key, value in operands.items() if value is not None}

    def get_interval(self) -> tuple[float, float]:
        """Return the half-open interval [low, high) of the floats that satisfy all comparisons."""
        low, high = -math.inf, math.inf
        for operator, (number, _, _) in self.get_bounds().items():
            edge = math.nextafter(number, math.inf) if operator in ("gt", "lte") else number
            if operator in ("gt", "gte"):
                low = max(low, edge)
            else:
                high = min(high, edge)
        return low, high


class ProbabilityCondition(_Comparisons):
    """Comparisons of one class's probability, all of which must hold."""

    lt: _Probability | None = None
    lte: _Probability | None = None
    gt: _Probability | None = None
    gte: _Probability | None = None

    @model_validator(mode="after")
    def _check_satisfiable(self) -> Self:
        low, high = self.get_interval()
        if low >= high or low > 1 or high <= 0:
            raise ValueError("the condition is contradictory: no probability satisfies it")
        return self


class FieldCondition(_Comparisons):
    """Tests of one field, all of which must hold. A missing value satisfies only `missing`."""

    in_: _ValueList | None = Field(default=None, alias="in")
    not_in: _ValueList | None = None
    missing: StrictBool | None = None

    @property
    def list_values(self) -> tuple[Scalar, ...]:
        return (self.in_ or ()) + (self.not_in or ())

    @model_validator(mode="after")
    def _check_satisfiable(self) -> Self:
        if self.missing and len(self.model_fields_set) > 1:
            raise ValueError(
                "the condition is contradictory: a missing value satisfies no other operator; "
                "use two rules"
            )
        low, high = self.get_interval()
        excluded_keys = set(map(make_category_key, self.not_in or ()))

        def is_allowed(key: Hashable) -> bool:
            is_in_range = not isinstance(key, int | float) or low <= key < high
            return is_in_range and key not in excluded_keys

        if low >= high or (self.in_ and not any(map(is_allowed, map(make_category_key, self.in_)))):
            raise ValueError("the condition is contradictory: no value satisfies it")
        return self


class PolicyRule(_PolicyModel):
    """Decides `then` if all conditions in `if` and `probability` hold."""

    name: _Name
    conditions: dict[_FieldName, FieldCondition] = Field(default_factory=dict, alias="if")
    probability: dict[_FieldName, ProbabilityCondition] = Field(default_factory=dict)
    then: _Name

    @model_validator(mode="after")
    def _check_rule(self) -> Self:
        if not self.conditions and not self.probability:
            raise ValueError(
                'a rule needs a condition in "if" or "probability"; the policy\'s "default" '
                "decides when no rule matches"
            )
        if self.name == DEFAULT_RULE_NAME:
            raise ValueError(f"the name {DEFAULT_RULE_NAME!r} is reserved for the policy's default")
        return self


class Policy(_PolicyModel):
    """The first rule that matches decides. Otherwise `default` does, or else the class."""

    rules: tuple[PolicyRule, ...] = Field(default=(), max_length=MAX_RULES)
    default: _Name | None = None
    immutable: tuple[_FieldName, ...] = Field(
        default=(), description="The fields that a counterfactual never changes"
    )

    @cached_property
    def conditions_by_field(self) -> dict[str, dict[int, FieldCondition]]:
        """For each field that the policy reads, its conditions by rule index."""
        conditions: dict[str, dict[int, FieldCondition]] = {}
        for rule_index, rule in enumerate(self.rules):
            for name, condition in rule.conditions.items():
                conditions.setdefault(name, {})[rule_index] = condition
        return conditions

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if not self.model_fields_set:
            raise ValueError('a policy must have "rules", "default" or "immutable"')
        require_distinct((rule.name for rule in self.rules), "rule name")
        require_distinct(self.immutable, "immutable field")
        conditions = [condition for rule in self.rules for condition in rule.conditions.values()]
        probability_count = sum(len(rule.probability) for rule in self.rules)
        for noun, count, limit in (
            ("fields", len(self.conditions_by_field), MAX_FIELDS),
            ("conditions", len(conditions) + probability_count, MAX_CONDITIONS),
            ("list values", sum(len(item.list_values) for item in conditions), MAX_LIST_VALUES),
        ):
            if count > limit:
                raise ValueError(f"the policy has {count:,} {noun}; the limit is {limit:,}")
        for name, conditions_by_rule in self.conditions_by_field.items():
            self._check_operand_types(name, conditions_by_rule)
        return self

    def _check_operand_types(self, name: str, conditions: dict[int, FieldCondition]) -> None:
        """A field that is compared has one type, which all of its operands must have."""
        bounds = [bound for item in conditions.values() for bound in item.get_bounds().values()]
        if not bounds:
            return
        unit = next((bound.unit for bound in bounds if bound.unit), None)
        expected = bounds[0]._replace(unit=unit)
        for rule_index, condition in conditions.items():
            operands = (getattr(condition, operator) for operator in COMPARISON_OPERATORS)
            for value in (*operands, *condition.list_values):
                if value is not None and not expected.has_same_type(value):
                    raise ValueError(
                        f"rule {format_value(self.rules[rule_index].name)}: {format_value(name)} "
                        f"is compared as {expected.describe_type()}, which {format_value(value)} "
                        "is not"
                    )

"""A policy's conditions one by one, which its evaluator only reports in combination."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ruleengine.core.manifest import Manifest
from ruleengine.policy.evaluator import PolicyEvaluator
from ruleengine.policy.fields import PolicyField, create_field, find_model_inputs
from ruleengine.policy.tables import EncodedCondition, encode_condition


class FieldConditions(NamedTuple):
    """The conditions on one field."""

    encoder: PolicyField
    value_index: int  # in the model's row, followed by the evaluator's `field_values`
    rule_indices: Sequence[int]
    conditions: Sequence[EncodedCondition]
    # Each condition's `included` and `excluded`, for testing one value.
    member_sets: Sequence[tuple[frozenset[float] | None, frozenset[float]]]


def encode_field_conditions(
    evaluator: PolicyEvaluator, manifest: Manifest
) -> dict[str, FieldConditions]:
    """Return the conditions of each field that the policy reads, by name."""
    model_inputs = find_model_inputs(evaluator.policy, manifest)
    column_by_name = {field.name: column for column, field in enumerate(evaluator.fields)}
    fields = {}
    for name, by_rule in evaluator.policy.conditions_by_field.items():
        encoder = create_field(name, list(by_rule.values()), model_inputs[name])
        value_index = encoder.feature_index
        if value_index is None:
            value_index = len(manifest.features) + column_by_name[name]
        conditions = [encode_condition(condition, encoder) for condition in by_rule.values()]
        member_sets = [
            (None if item.included is None else frozenset(item.included), frozenset(item.excluded))
            for item in conditions
        ]
        fields[name] = FieldConditions(encoder, value_index, list(by_rule), conditions, member_sets)
    return fields


def evaluate_conditions(fields: Sequence[FieldConditions], values: Sequence[float]) -> list[bool]:
    """Return whether one example meets each condition. NumPy's overhead would exceed a search."""
    results = []
    for _, value_index, _, conditions, member_sets in fields:
        value = values[value_index]
        for condition, (included, excluded) in zip(conditions, member_sets, strict=True):
            is_listed = value not in excluded and (included is None or value in included)
            is_met = is_listed and condition.low <= value < condition.high
            results.append(condition.matches_missing if math.isnan(value) else is_met)
    return results

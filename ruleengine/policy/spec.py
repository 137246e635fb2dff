"""Parses a policy document, and checks that the policy can be evaluated for a model."""

import json
import math
from typing import Any

from pydantic import ValidationError

from ruleengine.core.manifest import Manifest
from ruleengine.core.scalars import require_distinct
from ruleengine.core.spelling import normalize_text
from ruleengine.policy.fields import (
    CategoryField,
    ModelInput,
    create_field,
    find_class_indices,
    find_model_inputs,
)
from ruleengine.policy.schema import MAX_RULES, MAX_TEXT_LENGTH, FieldCondition, Policy
from ruleengine.policy.values import BOOLEAN_KEYS, make_category_key
from ruleengine.utils.errors import InputError, format_value

__all__ = ["MAX_DOCUMENT_BYTES", "Policy", "check_policy", "parse_policy"]

MAX_DOCUMENT_BYTES = 4 << 20
READ_ONLY_KEYS = ("revision", "created", "history")  # which the service adds to a stored policy

# For the pydantic messages that name Python types.
_MESSAGE_BY_ERROR_TYPE = {
    "extra_forbidden": "unknown key",
    "missing": "this key is required",
    "tuple_type": "must be a list",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "string_type": "must be text",
    "too_long": f"a policy may have at most {MAX_RULES:,} rules",
}


def parse_policy(document: bytes) -> Policy:
    """Parse a JSON policy, or raise `InputError` that names the rule and the cause."""
    if len(document) > MAX_DOCUMENT_BYTES:
        raise InputError(f"the policy exceeds the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    try:
        content = json.loads(document, object_pairs_hook=_build_object)
        json.dumps(content, ensure_ascii=False).encode()  # rejects unpaired surrogates
    except (ValueError, RecursionError) as error:
        raise InputError(f"the policy is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError('a policy must be a JSON object such as {"rules": [...]}')
    content = {key: value for key, value in content.items() if key not in READ_ONLY_KEYS}
    try:
        return Policy.model_validate(content)
    except ValidationError as error:
        raise _convert_validation_error(error, content) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Reject a duplicate key, which would silently discard a condition."""
    require_distinct((key for key, _ in pairs), "key")
    return dict(pairs)


def _convert_validation_error(error: ValidationError, content: dict[str, Any]) -> InputError:
    # A misspelled key also makes a required one absent, and is the better explanation.
    details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    path = details["loc"]
    field = ".".join(map(str, path))[:MAX_TEXT_LENGTH]
    location = [field]
    if len(path) > 1 and path[0] == "rules":
        rule_index = int(path[1])
        rule = content["rules"][rule_index]
        name = rule.get("name") if isinstance(rule, dict) else None
        rule_label = format_value(name) if name and isinstance(name, str) else rule_index + 1
        location = [f"rule {rule_label}", field.removeprefix(f"rules.{rule_index}")[1:]]
    message = _MESSAGE_BY_ERROR_TYPE.get(details["type"], details["msg"])
    parts = [*filter(None, location), message.removeprefix("Value error, ")]
    return InputError(": ".join(parts), field or None)


def check_policy(policy: Policy, manifest: Manifest) -> None:
    """Raise `InputError` if the model lacks a class, or a condition can never be evaluated."""
    class_indices = find_class_indices(policy, manifest.classes)
    model_inputs = find_model_inputs(policy, manifest)
    derived_names = dict(zip(manifest.feature_names, manifest.source_names, strict=True))
    input_names = set(manifest.input_names)
    input_by_spelling = {normalize_text(name): name for name in manifest.input_names}
    for rule_index, rule in enumerate(policy.rules):
        causes: dict[str, str | None] = {
            f"probability.{name}": f"the model has no class {format_value(name)}; its classes "
            f"are {format_value(list(manifest.classes), 200)}"
            for name in rule.probability
            if class_indices[name] is None
        }
        for name, condition in rule.conditions.items():
            if (input_name := derived_names.get(name, name)) != name:
                causes[f"if.{name}"] = f"callers send {format_value(input_name)}, not this feature"
            elif name not in input_names and (match := input_by_spelling.get(normalize_text(name))):
                causes[f"if.{name}"] = (
                    f"names match exactly, and the input is {format_value(match)}"
                )
            else:
                causes[f"if.{name}"] = _find_type_mismatch(name, condition, model_inputs[name])
        for path, cause in causes.items():
            if cause:
                raise InputError(
                    f"rule {format_value(rule.name)}: {path}: {cause}", f"rules.{rule_index}.{path}"
                )
    known_names = {*manifest.input_names, *manifest.feature_names, *model_inputs}
    for name in policy.immutable:
        if name not in known_names:
            raise InputError(
                f"immutable: {format_value(name)} is neither an input of the model nor a field "
                "that a rule reads",
                "immutable",
            )


def _find_type_mismatch(
    name: str, condition: FieldCondition, model_input: ModelInput
) -> str | None:
    if model_input.feature_index is None:
        return None
    for operator, bound in condition.get_bounds().items():
        if not model_input.is_numeric:
            return f"the model reads this field as a category, so {operator} cannot compare it"
        if model_input.date and not bound.is_date:
            return (
                f"the model reads this field as a date, so {operator} needs one like '2024-03-15'"
            )
        if bound.is_date and not model_input.date:
            return f"the model reads this field as a number, so {operator} cannot be a date"
        if bound.unit and bound.unit.key != (model_input.unit and model_input.unit.key):
            return f"the model does not read this field as {bound.describe_type()}"
    field = create_field(name, [condition], model_input)
    for value in condition.list_values:
        if model_input.is_numeric and math.isnan(field.encode_list_value(value)):
            expected = "a date" if model_input.date else "a number"
        elif model_input.is_boolean and make_category_key(value) not in BOOLEAN_KEYS:
            expected = "true or false"
        elif isinstance(field, CategoryField) and field.is_boolean and not model_input.is_boolean:
            expected = "text"
        else:
            continue
        return f"the model reads this field as {expected}, not {format_value(value)}"
    return None

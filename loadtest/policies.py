"""Random policies for any model, and checks of decisions that share no code with the server."""

import operator
import random
from collections.abc import Callable, Iterator
from typing import Any

from loadtest.checks import JsonObject, check_condition, get_model_state
from loadtest.examples import generate_random_features

SEGMENT_FIELD = "loadtest_segment"  # a field that the model does not use
_SEGMENTS = [*"abcdefghi", None]
_MAX_COUNTERFACTUAL_CHANGES = 3
_PROBABILITY_TOLERANCE = 1e-5  # responses round probabilities
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "lt": operator.lt,
    "gte": operator.ge,
    "in": lambda value, operand: value in operand,
}


def generate_policy(metadata: JsonObject, revision: int) -> JsonObject:
    """Return the policy of `revision`, so that a response's `policy_revision` identifies it."""
    rng = random.Random(revision)
    rules: list[JsonObject] = [
        {"if": {SEGMENT_FIELD: {"in": [rng.choice(_SEGMENTS[:-1])]}}, "then": "decline"},
        {"if": {SEGMENT_FIELD: {"missing": True}}, "then": "review"},
    ]
    features = metadata["features"]
    if numeric_features := [feature for feature in features if feature["type"] == "continuous"]:
        feature = rng.choice(numeric_features)
        bound = feature["low"] + rng.uniform(0, 0.2) * (feature["high"] - feature["low"])
        rules.append({"if": {feature["name"]: {"lt": bound}}, "then": "decline"})
    if metadata["classes"]:
        class_name = _format_class(rng.choice(metadata["classes"]))
        rules += [
            {"probability": {class_name: {"gte": rng.uniform(0.5, 0.7)}}, "then": "decline"},
            {"probability": {class_name: {"gte": rng.uniform(0.2, 0.4)}}, "then": "review"},
        ]
    return {
        "rules": [{"name": f"rule-{index}"} | rule for index, rule in enumerate(rules)],
        "default": "approve",
        "immutable": [SEGMENT_FIELD, rng.choice(features)["name"]],
    }


def _format_class(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def generate_policy_features(metadata: JsonObject) -> JsonObject:
    return generate_random_features(metadata) | {SEGMENT_FIELD: random.choice(_SEGMENTS)}


def _matches_fields(rule: JsonObject, features: JsonObject) -> bool:
    return all(
        (features[field] is None) == operand
        if name == "missing"
        else features[field] is not None and _OPERATORS[name](features[field], operand)
        for field, condition in rule.get("if", {}).items()
        for name, operand in condition.items()
    )


def _iter_allowed_outcomes(
    policy: JsonObject, features: JsonObject, prediction: JsonObject
) -> Iterator[tuple[str, str]]:
    """Yield (decision, rule name): several if a probability is absent or at a threshold."""
    probabilities = prediction.get("probabilities")
    for rule in policy["rules"]:
        margins = [
            probabilities[class_name] - condition["gte"] if probabilities else 0
            for class_name, condition in rule.get("probability", {}).items()
        ]
        margin = min(margins, default=1)
        if _matches_fields(rule, features) and margin > -_PROBABILITY_TOLERANCE:
            yield rule["then"], rule["name"]
            if margin > _PROBABILITY_TOLERANCE:
                return
    yield policy["default"], "default"


def check_decision(policy: JsonObject, features: JsonObject, prediction: JsonObject) -> None:
    outcome = prediction["decision"], prediction["decided_by"]
    is_allowed = outcome in _iter_allowed_outcomes(policy, features, prediction)
    check_condition(is_allowed, "'decision' or 'decided_by' violates the policy")


def check_counterfactual_changes(policy: JsonObject, prediction: JsonObject) -> None:
    counterfactual = prediction["counterfactual"]
    changes = counterfactual["changes"]
    is_size_valid = 1 <= len(changes) <= _MAX_COUNTERFACTUAL_CHANGES
    check_condition(is_size_valid, "a counterfactual has no changes, or too many")
    is_mutable = changes.keys().isdisjoint(policy["immutable"])
    check_condition(is_mutable, "a counterfactual changes an immutable field")
    is_different = counterfactual["decision"] != prediction["decision"]
    check_condition(is_different, "a counterfactual has the original decision")


def verify_counterfactual(prediction: JsonObject, changed_prediction: JsonObject) -> bool:
    """Check the response to the changed example. Return false if it is from another state."""
    if (
        get_model_state(prediction) != get_model_state(changed_prediction)
        or prediction["policy_revision"] != changed_prediction["policy_revision"]
    ):
        return False
    counterfactual = prediction["counterfactual"]
    is_equal = all(counterfactual[key] == changed_prediction[key] for key in ("class", "decision"))
    check_condition(is_equal, "a counterfactual's changes do not give its class and decision")
    return True

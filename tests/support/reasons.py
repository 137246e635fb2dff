"""Checks the text of a reason against the example that it explains."""

import math
import re
from decimal import Decimal

from ruleengine.core.features import CategoricalFeature
from ruleengine.core.scalars import format_scalar

_RANGE_PATTERN = re.compile(r"about (\S+)(?: to (\S+)| or (less|more))?")


def parse_bound(text, direction):
    """Return the bound, moved outward by its rounding error."""
    return float(text) + direction * 0.5 * 10.0 ** Decimal(text).as_tuple().exponent


def is_condition_true(statement, value, feature):
    if value is None:
        return statement == "missing"
    if isinstance(feature, CategoricalFeature):
        if value not in feature.categories:
            return statement == "an unseen value"
        return statement == format_scalar(feature.categories[feature.categories.index(value)])
    if statement == "known":
        return True
    first, second, open_end = _RANGE_PATTERN.fullmatch(statement).groups()
    low = -math.inf if open_end == "less" else parse_bound(first, -1)
    high = math.inf if open_end == "more" else parse_bound(second or first, 1)
    return low <= value <= high


def assert_reason_is_true(reason, example, features):
    """`example` maps feature names to the values that were sent."""
    assert reason.keys() == {"text", "features", "contribution"}
    feature_by_name = {feature.name: feature for feature in features}
    conditions = reason["text"].split(" AND ")
    assert 1 <= len(conditions) <= 3
    for condition, name in zip(conditions, reason["features"], strict=True):
        statement = condition.removeprefix(f"{name} is ")
        assert is_condition_true(statement, example[name], feature_by_name[name]), (reason, example)

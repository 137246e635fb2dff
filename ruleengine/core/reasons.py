"""The reasons of an explanation: their type, their count, and the text of their conditions.

The command line imports this module for `--help`, so it must not load NumPy.
"""

import operator
from typing import TypedDict

lazy from ruleengine.core.features import CategoricalFeature, Feature
lazy from ruleengine.utils.errors import InputError, format_value

DEFAULT_REASON_COUNT = 4
MAX_REASON_COUNT = 1000


class Reason(TypedDict):
    text: str  # at most three conditions, all of which are true of the example
    features: list[str]  # the input that each condition reads
    contribution: float  # positive if it favors the predicted class


def validate_reason_count(reason_count: object) -> int:
    """Return `reason_count`, or raise an `InputError` that names the parameter `reasons`."""
    if hasattr(reason_count, "__index__") and not isinstance(reason_count, bool):
        count = operator.index(reason_count)
        if 0 <= count <= MAX_REASON_COUNT:
            return count
    raise InputError(
        f"`reasons` must be an integer from 0 to {MAX_REASON_COUNT}, "
        f"not {format_value(reason_count)}",
        "reasons",
    )


def format_range(low: str | None, high: str | None, is_date: bool = False) -> str:
    """Format a range whose bounds come from `format_values`. `None` is an open end.

    >>> format_range("1200", "1900"), format_range(None, "25"), format_range("60", None)
    ('about 1200 to 1900', 'about 25 or less', 'about 60 or more')
    """
    lower_word, upper_word = ("earlier", "later") if is_date else ("less", "more")
    if low is None:
        return "known" if high is None else f"about {high} or {lower_word}"
    if high is None:
        return f"about {low} or {upper_word}"
    return f"about {low}" if low == high else f"about {low} to {high}"


def format_range_condition(feature: Feature, low: str | None, high: str | None) -> str:
    return f"{feature.name} is {format_range(low, high, bool(feature.date))}"


def format_category_condition(feature: CategoricalFeature, category_index: int) -> str:
    """State the example's own category. The caller sent it, so it is never redacted."""
    return f"{feature.name} is {feature.format_exact_value(feature.categories[category_index])}"


def format_unseen_condition(feature_name: str) -> str:
    """State a value that is not one of the feature's categories, even if it was rounded to one."""
    return f"{feature_name} is an unseen value"


def format_missing_condition(feature_name: str) -> str:
    """State a missing value. Also use it for an imputed one, whose substitute is not a fact."""
    return f"{feature_name} is missing"

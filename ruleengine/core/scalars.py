"""Validation, comparison and formatting of scalars: the values of classes and categories."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, Strict

from ruleengine.core.spelling import SpellingIndex
from ruleengine.utils.errors import format_value

MAX_MAGNITUDE = 1e300

type Scalar = str | bool | int | float


def _check_scalar(value: object) -> Scalar:
    if isinstance(value, str | bool):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value
    if isinstance(value, float) and abs(value) <= MAX_MAGNITUDE:
        return value
    raise ValueError(f"{format_value(value)} is not text, true, false or a finite 64-bit number")


def _serialize_scalar(value: Any) -> Any:
    return value


type JsonScalar = Annotated[
    Scalar,
    PlainValidator(_check_scalar, json_schema_input_type=Scalar),
    PlainSerializer(_serialize_scalar),
]
type FiniteFloat = Annotated[float, Strict(), Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


def make_scalar_key(value: Scalar) -> Hashable:
    """Return a dictionary key that distinguishes `True` from `1`, which compare equal."""
    return (value,) if isinstance(value, bool) else value


def format_scalar(value: Scalar) -> str:
    """Return a string unchanged, and any other scalar as JSON."""
    if type(value) is int:  # `json.dumps` takes ten times as long
        return str(value)
    return value if isinstance(value, str) else json.dumps(value)


def escape_unprintable(text: str) -> str:
    """Escape line breaks, terminal control codes and other unprintable characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def to_int_if_integral(value: Scalar) -> Scalar:
    """Convert an integral float to `int`, so that the category 3.0 is displayed as 3."""
    is_integral = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_integral else value


def get_json_type(value: object) -> str | None:
    """Return the JSON type of `value` as error messages name it, or `None` for a non-scalar."""
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "text" if isinstance(value, str) else None


def require_distinct(values: Iterable[Scalar], item_name: str) -> None:
    """Raise `ValueError` naming the first duplicate. The message calls it an `item_name`."""
    value_list = list(values)
    if len(set(value_list)) == len(value_list):
        return
    for key, count in Counter(map(make_scalar_key, value_list)).items():
        if count > 1:
            value = key[0] if isinstance(key, tuple) else key
            raise ValueError(f"the {item_name} {format_value(value)} occurs {count} times")


def build_spelling_index(values: Iterable[Scalar], *, match_missing_tokens: bool) -> SpellingIndex:
    """Index the strings among `values`. A string never matches a number or a boolean."""
    texts = ((index, value) for index, value in enumerate(values) if isinstance(value, str))
    return SpellingIndex(texts, match_missing_tokens=match_missing_tokens)

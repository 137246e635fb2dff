"""Converts the rows of a CSV upload to the JSON objects that mean the same."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ruleengine.core.category_spelling import try_read_number
from ruleengine.core.features import Feature, convert_typed_input, is_numeric_feature
from ruleengine.core.scalars import Scalar, to_int_if_integral
from ruleengine.core.spelling import MISSING_TEXTS
from ruleengine.policy.fields import NumberField, PolicyField
from ruleengine.utils.errors import InputError
from ruleengine.utils.typing import Float64Array


def build_example_features(
    text_columns: Mapping[str, Sequence[str]],
    features: Sequence[Feature],
    rows: Float64Array,
    fields: Sequence[PolicyField],
    field_values: Float64Array,
) -> list[dict[str, Any]]:
    """Return each row's `features` object. `text_columns` has the cells of each input by name."""
    texts = {name: [cell.strip() or None for cell in cells] for name, cells in text_columns.items()}
    columns: dict[str, Sequence[object]] = {}
    for field, values in zip(fields, field_values.T, strict=True):
        is_number = isinstance(field, NumberField) and not field.feature.date
        columns[field.name] = _convert_numbers(values) if is_number else texts[field.name]
    for feature, values in zip(features, rows.T, strict=True):
        name = feature.input_name
        if feature.date:
            columns[name] = texts[name]
        elif is_numeric_feature(feature):
            columns[name] = _convert_numbers(values)
        else:
            categories = {text: _convert_category(feature, text) for text in set(texts[name])}
            columns[name] = [categories[text] for text in texts[name]]
    ordered = [columns.get(name) or list(map(_guess_value, texts[name])) for name in texts]
    return [dict(zip(texts, row, strict=True)) for row in zip(*ordered, strict=True)]


def _convert_numbers(values: Float64Array) -> list[Scalar | None]:
    return [None if math.isnan(value) else to_int_if_integral(value) for value in values.tolist()]


def _convert_category(feature: Feature, text: str | None) -> object:
    """Keep `text`, which a policy reads, unless JSON needs another type for its category."""
    with suppress(InputError):
        from_json = feature.encode_value(convert_typed_input(feature, text))
        if np.array_equal(from_json, feature.encode_input(text), equal_nan=True):
            return text
    return feature.convert_input(text)


def _guess_value(text: str | None) -> Scalar | None:
    """Convert an input that nothing reads yet. A code such as 007 stays text."""
    if text is None or text.lower() in MISSING_TEXTS:
        return None
    number = try_read_number(text)
    is_code = text[0] == "0" and text[1:2].isdecimal()
    return text if number is None or is_code or not abs(number) < 2**53 else number

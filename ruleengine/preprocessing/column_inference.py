"""Infers the features of one training column, and encodes the column for each of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from ruleengine.core.dates import SECONDS_PER_DAY, DatePart, DatePartName
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, Feature
from ruleengine.core.scalars import MAX_MAGNITUDE, format_scalar, get_json_type, to_int_if_integral
from ruleengine.preprocessing.columns import (
    MAX_EXACT_INTEGER,
    Column,
    factorize_column,
    find_time_zone,
    merge_spellings,
    to_scalar,
    try_cast_to_floats,
    try_cast_to_text,
    try_cast_to_timestamps,
)
from ruleengine.preprocessing.identifiers import (
    is_free_text,
    is_numeric_code,
    is_numeric_identifier,
    is_text_identifier,
    is_unix_time,
)
from ruleengine.preprocessing.text_inference import (
    CATEGORICAL_HINT,
    infer_text_numbers,
    infer_timestamps,
    sample_text,
)
from ruleengine.utils.errors import CellError, InputError, format_value
from ruleengine.utils.typing import Float64Array

_MIN_TWO_VALUED_ROWS = 30  # in fewer rows, a continuous feature may have two values by chance
_PRECHECK_VALUE_COUNT = 64  # a prefix of this length shows that most columns are not two-valued
# In a shorter period a part does not recur, and the position in time says the same.
_MIN_PERIOD_DAYS: dict[DatePartName, int] = {"time": 0, "hour": 0, "weekday": 8, "month": 366}

_CONSTANT_REASON = "always the same"
_IDENTIFIER_REASON = "looks like an identifier"

type ValueRange = tuple[float, float]
type EncodedFeature = tuple[Feature, Float64Array]


class UnusedColumnError(Exception):
    """The column gives no feature. The message is the reason."""


class ColumnInference(NamedTuple):
    """The settings for one column."""

    name: str
    is_categorical: bool
    value_range: ValueRange | None
    drops_identifier: bool
    drops_constant: bool
    example_count: float  # the number of rows, counting repeated ones

    def infer_features(self, column: Column) -> list[EncodedFeature]:
        """Return the column's features, or raise `UnusedColumnError`."""
        if self.is_categorical:
            return [self._infer_categorical(column)]
        if (timestamps := try_cast_to_timestamps(column)) is not None:
            return list(self._infer_date_parts(DatePart(self.name), timestamps))
        if (floats := try_cast_to_floats(column)) is not None:
            return [self._infer_numeric(column, np.ascontiguousarray(floats))]
        if (text := try_cast_to_text(column)) is not None:
            time_zone = find_time_zone(column)
            return self._infer_from_text(text.alias(self.name), is_typed=True, time_zone=time_zone)
        return self._infer_from_objects(column)

    def _infer_from_text(
        self, text: pl.Series, *, is_typed: bool, time_zone: ZoneInfo | None = None
    ) -> list[EncodedFeature]:
        # A stream starts with one row, which cannot show the order of day and month.
        if len(text) > 1:
            sample = sample_text(text)
            if parsed := infer_timestamps(text, sample):
                date_format, timestamps = parsed
                date_format = replace(date_format, time_zone=time_zone)
                return list(self._infer_date_parts(date_format, timestamps))
            if numbers := infer_text_numbers(text, sample, is_typed):
                settings = self._replace(
                    drops_identifier=self.drops_identifier and not numbers.unit
                )
                feature, values = settings._infer_numeric(numbers.values, numbers.values)
                return [(feature.copy_with(unit=numbers.unit), values)]
        return [self._infer_categorical(text)]

    def _infer_from_objects(self, column: Column) -> list[EncodedFeature]:
        """Infer from booleans, or from cells of several types."""
        values, indices = factorize_column(column, self.name)
        others = [value for value in values if get_json_type(value) != get_json_type(0)]
        if len(others) == len(values):
            return [self._infer_categorical(column)]
        if not others:
            _check_finite(cast(list[float], values), self.name)
            return [self._infer_numeric(column, np.array([*values, np.nan], np.float64)[indices])]
        if all(isinstance(value, str) for value in others):
            texts = pl.Series(self.name, [*map(format_scalar, values), None], pl.String)
            return self._infer_from_text(texts.gather(indices), is_typed=False)
        value = next(value for value in others if isinstance(value, bool))
        raise CellError(
            next(index for index in range(len(indices)) if values[indices[index]] is value),
            f"the column mixes numbers with {format_value(value)}; correct it{CATEGORICAL_HINT}",
            self.name,
        )

    def _infer_date_parts(
        self, date_format: DatePart, timestamps: Float64Array
    ) -> Iterator[EncodedFeature]:
        known = _drop_missing(timestamps)
        if not len(known):
            raise UnusedColumnError("always missing")
        if self.drops_constant and len(known) == len(timestamps) and not np.ptp(known):
            raise UnusedColumnError(_CONSTANT_REASON)
        settings = self._replace(value_range=None, drops_identifier=False, drops_constant=False)
        day_count = np.ptp(known) / SECONDS_PER_DAY
        for part, min_day_count in _MIN_PERIOD_DAYS.items():
            date_part = replace(date_format, part=part)
            values = date_part.derive_values(timestamps)
            is_constant = np.nanmin(values) == np.nanmax(values)
            if part != date_format.part and (
                date_format.part == "hour"
                or (part == "hour" and is_constant and not (known % SECONDS_PER_DAY).any())
                or (self.drops_constant and (is_constant or day_count < min_day_count))
            ):
                continue
            settings = settings._replace(name=date_part.feature_name)
            if part in ("weekday", "month"):
                feature, values = settings._infer_categorical(values)
            else:
                feature, values = settings._infer_numeric(values, values)
            yield feature.copy_with(date=date_part), values

    def _infer_numeric(self, column: Column, floats: Float64Array) -> EncodedFeature:
        """`floats` has the values of `column`, which may have more digits."""
        values = _drop_missing(floats)
        if not len(values):
            raise UnusedColumnError("always missing")
        has_missing = len(values) < len(floats)
        observed_range = (float(values.min()), float(values.max()))
        low, high = self.value_range or observed_range
        _check_finite([low, high, *observed_range], self.name)
        if low > high:
            message = f"the range of {format_value(self.name)} must be (low, high)"
            raise InputError(message, "ranges")
        is_inexact = not self.value_range and max(-low, high) >= MAX_EXACT_INTEGER
        if is_inexact and not is_unix_time(low, high) and _holds_integers(column, floats):
            return self._infer_categorical(column)
        if not self.value_range and _is_two_valued(values, low, high, self.example_count):
            if is_inexact:
                return self._infer_categorical(column)
            categories = tuple(map(to_int_if_integral, observed_range))
            return CategoricalFeature(
                name=self.name, categories=categories, missing=has_missing, ordinal=True
            ), floats
        if self.drops_identifier and is_numeric_identifier(self.name, values):
            raise UnusedColumnError(_IDENTIFIER_REASON)
        if self.drops_identifier and is_numeric_code(self.name, values):
            return self._infer_categorical(column)
        if self.drops_constant and low == high and not has_missing:
            raise UnusedColumnError(_CONSTANT_REASON)
        return ContinuousFeature.from_range(self.name, low, high, has_missing), floats

    def _infer_categorical(self, column: Column) -> EncodedFeature:
        if self.drops_identifier and isinstance(column, pl.Series) and column.dtype == pl.String:
            # Checking first avoids building a Python string for each row.
            self._check_distinct_count(
                list(sample_text(column)), column.drop_nulls().n_unique(), column.count()
            )
        values, indices = merge_spellings(factorize_column(column, self.name))
        present_count = int((indices >= 0).sum())
        has_missing = present_count < len(indices)
        _check_finite([value for value in values if isinstance(value, float)], self.name)
        if not values:
            raise UnusedColumnError("always missing")
        if self.drops_constant and len(values) == 1 and not has_missing:
            raise UnusedColumnError(_CONSTANT_REASON)
        if self.drops_identifier:
            self._check_distinct_count([], len(values), present_count)
        categories = tuple(map(to_int_if_integral, values))
        feature = CategoricalFeature(name=self.name, categories=categories, missing=has_missing)
        return feature, np.array([*feature.encoded_values.values(), np.nan])[indices]

    def _check_distinct_count(self, texts: list[str], distinct_count: int, row_count: int) -> None:
        if not self.is_categorical and is_free_text(texts, distinct_count, row_count):
            raise UnusedColumnError("is free text")
        if is_text_identifier(distinct_count, row_count):
            raise UnusedColumnError(_IDENTIFIER_REASON)


def _drop_missing(column: Float64Array) -> Float64Array:
    is_missing = np.isnan(column)
    return column[~is_missing] if is_missing.any() else column


def _holds_integers(column: Column, floats: Float64Array) -> bool:
    """Return whether the largest of `floats` was an integer of 64 bits in `column`."""
    value = to_scalar(column[int(np.nanargmax(abs(floats)))], "")
    return isinstance(value, int) and -(2**63) <= value < 2**64


def _is_two_valued(values: Float64Array, low: float, high: float, example_count: float) -> bool:
    """Return whether `values` has only `low` and `high`, in enough examples to be categorical."""
    is_integer_coded = (
        low.is_integer() and high.is_integer() and (example_count > 2 or high - low == 1)
    )
    if example_count < _MIN_TWO_VALUED_ROWS and not is_integer_coded:
        return False
    return low < high and all(
        ((subset == low) | (subset == high)).all()
        for subset in (values[:_PRECHECK_VALUE_COUNT], values)
    )


def _check_finite(values: Sequence[float], name: str) -> None:
    if not all(abs(value) <= MAX_MAGNITUDE for value in values):
        raise InputError(
            f"column {format_value(name)} has an infinite or out-of-range value; values must be "
            f"at most {MAX_MAGNITUDE:g} in absolute value",
            name,
        )

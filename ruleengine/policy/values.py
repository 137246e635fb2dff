"""The meaning of the values that a policy contains: bounds, and the members of lists."""

import re
import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from typing import NamedTuple

from ruleengine.core.dates import DatePart
from ruleengine.core.scalars import Scalar, format_scalar, to_int_if_integral
from ruleengine.core.spelling import make_match_key, normalize_text
from ruleengine.core.units import Unit, parse_plain_number, split_quantity
from ruleengine.utils.errors import format_value

BOOLEAN_KEYS = ("true", "false")  # results of `make_category_key`

_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_SHORT_ABBREVIATION_PATTERN = re.compile(r"[^\W\d]{1,2}\.")
_INTEGER_PATTERN = re.compile(r"([+-]?\d{1,100})(?:\.0*)?")


class Bound(NamedTuple):
    """The operand of a comparison. A date's `number` is in days since 1970."""

    number: float
    is_date: bool = False
    unit: Unit | None = None

    def has_same_type(self, value: Scalar) -> bool:
        """Return whether `value` is also a date, or also a number with this unit or with none."""
        if isinstance(value, str) and isinstance(make_category_key(value), int | float):
            return not self.is_date
        try:
            _, is_date, unit = parse_bound(value)
        except ValueError:
            return False
        is_same_unit = not unit or not self.unit or unit.key == self.unit.key
        return is_date == self.is_date and is_same_unit

    def describe_type(self) -> str:
        if self.is_date:
            return "a date"
        return f"a number such as {self.unit.format_number('12')!r}" if self.unit else "a number"


def parse_bound(value: Scalar) -> Bound:
    """Parse a number, an ISO date or a number with a unit, or raise `ValueError`.

    >>> parse_bound("$1,200").number, parse_bound("1970-01-03").number
    (1200.0, 2.0)
    """
    if isinstance(value, str):
        with suppress(ValueError):
            if _ISO_DATE_PATTERN.match(value):
                return Bound(DatePart("").parse_text(value), is_date=True)
            quantity = split_quantity(value)
            if quantity and (quantity.prefix or quantity.suffix):
                unit = Unit(quantity.prefix, quantity.suffix)
                return Bound(unit.parse_text(value), unit=unit)
    elif not isinstance(value, bool):
        return Bound(float(value))
    raise ValueError(
        f"{format_value(value)} is not a number, a date such as '2024-03-15', or a number with a "
        "unit such as '$1,200'"
    )


def make_category_key(value: Scalar) -> Hashable:
    """Return a key that is equal for all spellings of a category, whatever their JSON type.

    >>> [make_category_key(value) for value in ("xa ", "XA", 7.0, "007", True, "TRUE")]
    ['xa', 'xa', 7, 7, 'true', 'true']
    >>> make_category_key("xa."), make_category_key(chr(0x200B) + "XA")
    ('xa', 'xa')
    """
    if isinstance(value, bool):
        return format_scalar(value)
    if not isinstance(value, str):
        return to_int_if_integral(value)
    if not value.isascii():  # invisible characters must not take a value off a list
        value = "".join(item for item in value if unicodedata.category(item) != "Cf")
    text = normalize_text(value)
    if _SHORT_ABBREVIATION_PATTERN.fullmatch(text):  # `make_match_key` handles longer ones
        return text[:-1]
    if match := _INTEGER_PATTERN.fullmatch(text):
        return int(match[1])  # exact, since identifiers may exceed the precision of float64
    if not text[:1].isalpha():  # much faster than the exception
        with suppress(ValueError):
            return to_int_if_integral(parse_plain_number(text))
    return make_match_key(value)

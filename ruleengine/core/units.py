"""Parses numbers that are written as text, with or without a unit and thousands separators."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import ConfigDict, with_config

CURRENCY_SYMBOLS = "$€£¥₹₩₽"
GROUP_SEPARATORS = "' \u00a0\u202f"  # besides the point or the comma
PLAIN_NUMBER_PATTERN = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# A number whose separator could be a decimal or a thousands separator.
AMBIGUOUS_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
AMBIGUOUS_NUMBER_MESSAGE = (
    "could be a fraction or thousands; write numbers without thousands separators"
)
INVALID_NUMBER_MESSAGE = "is not a plain number"

type DecimalSeparator = Literal[".", ","]


def _make_digits_pattern(decimal: str, group: str) -> str:
    """Return a pattern for `re` and polars. It includes India's groups of two digits."""
    separator = f"[{group}{GROUP_SEPARATORS}]"
    grouped = (
        f"[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+"
        f"|[1-9][0-9]?(?:{separator}[0-9]{{2}})+{separator}[0-9]{{3}}"
    )
    return f"(?:(?:[0-9]+|{grouped})(?:[{decimal}][0-9]+)?|[{decimal}][0-9]+)"


DIGITS_PATTERNS: dict[DecimalSeparator, str] = {
    ".": _make_digits_pattern(".", ","),
    ",": _make_digits_pattern(",", "."),
}
_DIGITS_MATCHERS = {key: re.compile(pattern).fullmatch for key, pattern in DIGITS_PATTERNS.items()}
_match_plain_number = re.compile(PLAIN_NUMBER_PATTERN).fullmatch
_match_ambiguous_number = re.compile(AMBIGUOUS_NUMBER_PATTERN).fullmatch
_match_quantity = re.compile(
    rf"(?P<parenthesis>\()?(?P<sign>[-+\u2212])?(?P<prefix>[A-Z]{{0,2}}[{CURRENCY_SYMBOLS}]\s?)?"
    rf"(?P<inner_sign>-)?(?P<digits>[.,]?[0-9](?:[0-9.,{GROUP_SEPARATORS}]{{0,40}}[0-9])?\.?)"
    r"(?P<exponent>[eE][-+]?[0-9]+)?"
    rf"(?P<suffix>\s?(?:[%‰{CURRENCY_SYMBOLS}]|°?[^\W\d_]{{1,12}}(?:/[^\W\d_]{{1,8}})?|°))?"
    r"(?(parenthesis)\))"
).fullmatch


class Quantity(NamedTuple):
    """The parts of a number with a unit, whose separators have not been interpreted."""

    is_negative: bool
    digits: str
    exponent: str
    prefix: str
    suffix: str

    def accepts_decimal(self, decimal: DecimalSeparator) -> bool:
        return bool(_DIGITS_MATCHERS[decimal](self.digits))


def split_quantity(text: str) -> Quantity | None:
    if not (match := _match_quantity(text)):
        return None
    parenthesis, sign, prefix, inner_sign, digits, exponent, suffix = match.groups("")
    if len(parenthesis + sign + inner_sign) > 1:
        return None
    is_negative = bool(parenthesis or inner_sign) or sign not in ("", "+")
    return Quantity(is_negative, digits, exponent, prefix, suffix)


def make_unit_key(prefix: str, suffix: str) -> str:
    """Return a key that is equal for the spellings of a unit. Case matters in symbols like mPa."""
    key = prefix.strip() + suffix.strip()
    key = key.casefold() if len(key) > 3 else key
    return key.removesuffix("s") if len(key) > 2 else key


def parse_plain_number(text: str) -> float:
    """Parse a number with a decimal point or an unambiguous comma, or raise `ValueError`."""
    if "," in text and _match_ambiguous_number(text):
        raise ValueError(AMBIGUOUS_NUMBER_MESSAGE)
    text = text if text.endswith(",") else text.replace(",", ".", 1)
    if not _match_plain_number(text):
        raise ValueError(INVALID_NUMBER_MESSAGE)
    return float(text)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Unit:
    """How an input's numbers are written. Fields are keys of the manifest."""

    prefix: str = ""
    suffix: str = ""
    decimal: DecimalSeparator = "."

    @property
    def key(self) -> str:
        return make_unit_key(self.prefix, self.suffix)

    @property
    def separators(self) -> str:
        return GROUP_SEPARATORS + ("," if self.decimal == "." else ".")

    def parse_text(self, text: str) -> float:
        """Parse a number with this unit or with none, or raise `ValueError`.

        >>> Unit("$").parse_text("($1,200.50)"), Unit("", " years").parse_text("1 Year")
        (-1200.5, 1.0)
        """
        quantity = split_quantity(text)
        if not quantity or make_unit_key(quantity.prefix, quantity.suffix) not in ("", self.key):
            raise ValueError(self.describe_mismatch())
        if quantity.accepts_decimal(self.decimal):
            digits = quantity.digits.translate(dict.fromkeys(map(ord, self.separators)))
            value = float(digits.replace(",", ".") + quantity.exponent)
        else:
            value = parse_plain_number(quantity.digits + quantity.exponent)
        return -value if quantity.is_negative else value

    def describe_mismatch(self) -> str:
        """Return the predicate of an error message about text that `parse_text` rejects."""
        return (
            f"is not a number like {self.format_number('12')}"
            if self.key
            else INVALID_NUMBER_MESSAGE
        )

    def format_number(self, text: str) -> str:
        sign = "-" if text.startswith("-") else ""
        return f"{sign}{self.prefix}{text.removeprefix(sign)}{self.suffix}"

"""Reads a column as numbers, and locates them among a feature's peaks.

As in the library's rows, an infinite value is an error. It also stands for unreadable text.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
from sqlglot import exp

from ruleengine.core.spelling import MISSING_TEXTS
from ruleengine.core.units import DIGITS_PATTERNS, Unit
from ruleengine.sql.expressions import fill_template, make_case
from ruleengine.sql.query import QueryBuilder

# PostgreSQL raises an error when a product underflows, so factors are at least this large.
MIN_FACTOR = 1e-30

_MAX_TEXT_LENGTH = 40  # the library's limit for a number with a unit
_PLAIN_PATTERN = "^[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]{1,2})?$"


def cast_to_trimmed_text(column: exp.Expr) -> exp.Expr:
    return fill_template("TRIM(CAST(:column AS TEXT))", column=column)


def is_missing_text(text: exp.Expr, tokens: Collection[str]) -> exp.Expr:
    return fill_template(
        ":text IS NULL OR LOWER(:text) IN (:tokens)", text=text, tokens=sorted(tokens)
    )


def read_number(query: QueryBuilder, column: exp.Expr, unit: Unit | None) -> exp.Expr:
    """Return the value of a numeric or text `column`, with NULL for a missing one."""
    text = cast_to_trimmed_text(column)
    is_readable = fill_template(
        "LENGTH(:text) <= :max_length AND :text ~ :pattern",
        text=text,
        max_length=_MAX_TEXT_LENGTH,
        pattern=_make_unit_pattern(unit) if unit else _PLAIN_PATTERN,
    )
    parsed = fill_template("CAST(:text AS DOUBLE PRECISION)", text=text)
    if unit:
        parsed = fill_template(
            "CAST(REPLACE(REGEXP_REPLACE(:text, :other_characters, '', 'g'), ',', '.')"
            " AS DOUBLE PRECISION) * CASE WHEN :text ~ '[-(]' THEN -1 ELSE 1 END",
            text=text,
            other_characters=f"[^0-9{unit.decimal}]",
        )
    number = fill_template("NULLIF(CAST(:x AS DOUBLE PRECISION), :nan)", x=column, nan=math.nan)
    branches = [
        (query.dialect.has_number_type(column), number),
        (is_readable, parsed),
        (is_missing_text(text, MISSING_TEXTS), None),
    ]
    return query.define_column("number", make_case(branches, math.inf))


def _make_unit_pattern(unit: Unit) -> str:
    """Return a pattern for a subset of the texts that `unit.parse_text` accepts."""
    stem = unit.suffix.strip().removesuffix("s")
    suffixes = {"", stem, f"{stem}s"}
    suffixes |= {convert(suffix) for suffix in suffixes for convert in (str.title, str.upper)}
    digits = DIGITS_PATTERNS[unit.decimal]
    alternatives = []
    for prefix, suffix in product(sorted({"", unit.prefix.strip()}), sorted(suffixes)):
        with suppress(ValueError):
            unit.parse_text(f"{prefix}1{suffix}")  # then `$` is the only special character
            spaced_prefix, spaced_suffix = prefix and f"{prefix} ?", suffix and f" ?{suffix}"
            alternatives.append(f"{spaced_prefix}{digits}{spaced_suffix}".replace("$", "[$]"))
    quantity = "|".join(alternatives)
    return f"^([-+]?({quantity})|[(]({quantity})[)])$"


def locate_among_peaks(
    query: QueryBuilder, value: exp.Expr, peaks: Sequence[float]
) -> tuple[exp.Expr, exp.Expr]:
    """Return the interval of `peaks` that is nearest to `value`, and the fraction within it.

    The first interval is 1. A missing value has the interval 0, and a fraction of almost 0.
    """
    dialect = query.dialect
    count = dialect.search_thresholds(peaks[1:-1], value) if len(peaks) > 2 else 0
    interval = query.define_column(
        "interval",
        fill_template("CASE WHEN :x IS NULL THEN 0 ELSE 1 + :count END", x=value, count=count),
    )
    if len(peaks) == 1:
        return interval, fill_template("0 + :zero", zero=0.0)
    widths = np.diff(peaks)
    fraction = fill_template(
        "LEAST(GREATEST(:x - :lower, :min_offset), :width) / :width",
        x=value,
        lower=dialect.select_constant([peaks[0], *peaks[:-1]], interval),
        min_offset=MIN_FACTOR * widths.min(),
        width=dialect.select_constant([widths[0], *widths], interval),
    )
    return interval, query.define_column("fraction", fraction)

"""Decides when polars may parse columns of delimited text directly as floats.

That loses the notation of the numbers, so it applies only where the notation has no effect.
"""

from collections.abc import Sequence

import polars as pl

from ruleengine.io.header import HeaderInfo
from ruleengine.io.parsing import DECIMAL_COMMA_PATTERN

FLOAT_SAMPLE_ROWS = 1000


def find_float_columns(sample: pl.DataFrame, header: HeaderInfo) -> list[str]:
    """Return the columns of a string frame that hold only numbers, some of them fractional."""
    # A repeated header must fail to parse, so a column whose name could be a number stays text.
    names = pl.Series([name or "0" for name in header.column_names])
    is_word = names.cast(pl.Float64, strict=False).is_null()
    return [
        numbers.name
        for numbers, text, has_word_name in zip(
            sample.cast(pl.Float64, strict=False), sample, is_word, strict=True
        )
        if has_word_name
        and numbers.null_count() == text.null_count()
        and (numbers != numbers.floor()).any()
    ]


def is_notation_irrelevant(blocks: Sequence[pl.DataFrame], may_have_commas: bool) -> bool:
    """Return whether all floats are finite, and no decimal comma makes `1.234` ambiguous."""
    for block in blocks:
        for column in block:
            if column.dtype.is_float() and not column.is_finite().all():
                return False
            is_candidate = may_have_commas and column.dtype == pl.String
            if is_candidate and column.str.contains(DECIMAL_COMMA_PATTERN).any():
                return False
    return True

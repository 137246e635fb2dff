"""Reads the column by whose values an evaluation groups its rows."""

import polars as pl

from ruleengine.core.spelling import find_null_like_texts
from ruleengine.io.table import cast_to_text
from ruleengine.preprocessing.columns import FactorizedColumn, factorize_column, merge_spellings


def factorize_groups(column: pl.Series) -> FactorizedColumn:
    """Return the values as text, so that files agree. Spellings of one value form one group."""
    text = cast_to_text(column)
    missing_texts = find_null_like_texts(set(text.unique())) | {"?"}
    text = text.set(text.is_in(list(missing_texts)).fill_null(False), None)
    return merge_spellings(factorize_column(text, column.name))

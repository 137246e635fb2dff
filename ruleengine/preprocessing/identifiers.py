"""Recognizes columns whose values name things: identifiers, numeric codes and free text.

Validation cannot detect identifiers: in a file that is sorted by class, the row number predicts
the class of held-out rows too.
"""

import re
from collections.abc import Sequence

import numpy as np

from ruleengine.preprocessing.columns import MAX_EXACT_INTEGER
from ruleengine.utils.typing import Float64Array

_MIN_IDENTIFIER_ROWS = 30
_MAX_ID_RANGE_PER_ROW = 3  # the range of row numbers in a one-third sample of a table
_IDENTIFIER_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|key|row|rownum|unnamed: \d+))$|[a-z]I[Dd]$|^(?i:id[\W_])"
)

_CODE_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(id|(zip|post|postal)?code|zip))$|[a-z](I[Dd]|Code)$"
)
# These words may also name a quantity, so they count only with long numbers.
_LONG_CODE_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(account|acct|card|phone|no|nr|num|number)\W?)$|[a-z](No|Num|Number)$"
)
_MIN_NAMED_CODE = 10_000
_MIN_UNNAMED_CODE_DIGITS = 9
_UNIX_TIME_RANGE = (0.6e9, 2.5e9)  # the years 1989 to 2049

_MIN_FREE_TEXT_WORDS = 4
_MIN_FREE_TEXT_FRACTION = 0.3  # of the rows, which have a distinct value
_MIN_FREE_TEXT_VALUES = 50
_FREE_TEXT_SAMPLE_SIZE = 200


def is_text_identifier(distinct_count: int, row_count: int) -> bool:
    """Return whether a text column has a distinct value in almost every row."""
    return row_count >= _MIN_IDENTIFIER_ROWS // 3 and distinct_count > 0.9 * row_count


def is_free_text(texts: Sequence[str], distinct_count: int, row_count: int) -> bool:
    """Return whether a column, of which `texts` is a sample, has phrases that seldom repeat."""
    if distinct_count < max(_MIN_FREE_TEXT_VALUES, _MIN_FREE_TEXT_FRACTION * row_count):
        return False
    word_counts = [len(text.split()) for text in texts[:_FREE_TEXT_SAMPLE_SIZE]]
    return bool(word_counts) and bool(np.median(word_counts) >= _MIN_FREE_TEXT_WORDS)


def is_numeric_identifier(name: str, values: Float64Array) -> bool:
    """Return whether `values` are integers that identify rows.

    They must be almost all distinct and dense in their range or, if `name` suggests an identifier,
    at least half distinct.
    """
    has_id_name = bool(_IDENTIFIER_NAME_PATTERN.search(name.strip()))
    row_count = len(values)
    range_size = values.max() - values.min() + 1
    min_row_count = _MIN_IDENTIFIER_ROWS // 3 if has_id_name else _MIN_IDENTIFIER_ROWS
    if row_count < min_row_count or 2 * range_size < row_count:
        return False
    if not has_id_name and range_size > _MAX_ID_RANGE_PER_ROW * row_count:
        return False
    if (values != values.round()).any():
        return False
    min_distinct_fraction = 0.5 if has_id_name else 0.98
    return len(np.unique(values)) >= min_distinct_fraction * row_count


def is_numeric_code(name: str, values: Float64Array) -> bool:
    """Return whether `values` are integers without an order, such as account numbers."""
    if len(values) < _MIN_IDENTIFIER_ROWS:
        return False
    low, high = float(values.min()), float(values.max())
    if low < 0 or high >= MAX_EXACT_INTEGER:
        return False
    name = name.strip()
    is_code = (
        bool(_CODE_NAME_PATTERN.search(name))
        or (low >= _MIN_NAMED_CODE and bool(_LONG_CODE_NAME_PATTERN.search(name)))
        or (_has_code_width(low, high) and bool((values % 100).any()))
    )
    return is_code and bool((values == values.round()).all())


def _has_code_width(low: float, high: float) -> bool:
    """Return whether the numbers all have the same large number of digits."""
    digit_count = len(str(int(low)))
    is_fixed_width = digit_count == len(str(int(high)))
    return (
        is_fixed_width and digit_count >= _MIN_UNNAMED_CODE_DIGITS and not is_unix_time(low, high)
    )


def is_unix_time(low: float, high: float) -> bool:
    """Return whether the range may be a period in seconds since 1970, or in a smaller unit."""
    min_time, max_time = _UNIX_TIME_RANGE
    return any(
        min_time <= low / scale < high / scale - 1 < max_time for scale in (1, 1e3, 1e6, 1e9)
    )

"""Formatting of numbers with the fewest digits that keep them distinct."""

from collections.abc import Sequence

import numpy as np

_MIN_SIGNIFICANT_DIGITS = 3


def _format_significant(value: float, digit_count: int) -> str:
    if value != 0 and not 1e-5 <= abs(value) < 1e15:
        return f"{value:.{digit_count}g}"
    integer_digit_count = len(str(int(abs(value))))
    precision = max(digit_count, integer_digit_count)
    # Adding 0.0 turns -0.0 into 0.0.
    return np.format_float_positional(
        value + 0.0, precision, unique=True, fractional=False, trim="-"
    )


def format_distinct(values: Sequence[float]) -> list[str]:
    """Format each value with enough digits to distinguish it from the nearest other value.

    >>> format_distinct([0.123456, 1.00012, 1.00034, 12345.6])
    ['0.123', '1.0001', '1.0003', '12346']
    """
    distinct_values = sorted(set(values))
    text_by_value = {}
    for index, value in enumerate(distinct_values):
        neighbors = distinct_values[max(0, index - 1) : index + 2]
        distances = (abs(neighbor - value) for neighbor in neighbors if neighbor != value)
        min_distance = min(distances, default=np.inf)
        digit_count = _MIN_SIGNIFICANT_DIGITS
        text = _format_significant(value, digit_count)
        while abs(float(text) - value) * 4 > min_distance:
            digit_count += 1
            text = _format_significant(value, digit_count)
        text_by_value[value] = text
    return [text_by_value[value] for value in values]

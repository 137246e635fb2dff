"""Dates and numbers as text: single values, and the column parsers against those."""

from datetime import datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ruleengine import InputError
from ruleengine.core.dates import DatePart
from ruleengine.core.features import ContinuousFeature
from ruleengine.core.units import Unit
from ruleengine.preprocessing.conversion import parse_input_columns

DAYS = (datetime(2024, 3, 15) - datetime(1970, 1, 1)).days


def make_feature(**source):
    return ContinuousFeature.from_range("x", 0.0, 1.0, False).copy_with(**source)


@pytest.mark.parametrize(
    "text",
    [
        "2024-03-15", "2024/3/15", "2024.03.15", "15/03/2024", "3/15/2024", "15.03.2024",
        "15-03-24", "15 Mar 2024", "15-MAR-24", "March 15, 2024", "Mar 15th 2024",
        "Fri, 15 Mar 2024",
    ],
)  # fmt: skip
@pytest.mark.parametrize(
    ("suffix", "seconds"),
    [("", 0), ("T14:30:05.25Z", 52_205), (" 9:30", 34_200), (", 2:30 PM", 52_200), (" 12:00am", 0)],
)
def test_spellings_of_one_timestamp(text, suffix, seconds):
    assert make_feature(date=DatePart("x")).encode_input(text + suffix) == pytest.approx(
        DAYS + seconds / 86_400, abs=1e-9
    )


@given(st.datetimes(datetime(1000, 1, 1)))
def test_parts_match_the_standard_library(time):
    values = [DatePart("x", part).parse_text(str(time)) for part in ("hour", "weekday", "month")]
    assert values == [time.hour, time.isoweekday(), time.month]


@pytest.mark.parametrize(
    ("day_first", "value", "message"),
    [
        (None, "03/04/2024", "day or the month first"),
        (True, "03/25/2024", "not a date with the day first"),
        (None, "2023-02-29", "not a date or time"),
        (None, "2024-03-15 25:00", "not a date or time"),
        (None, "14:30", "not a date or time"),
        (None, 1_710_000_000, "not a date or time"),
    ],
)
def test_invalid_or_ambiguous_date_is_named(day_first, value, message):
    with pytest.raises(InputError, match=message) as error:
        make_feature(date=DatePart("x", day_first=day_first)).encode_input(value)
    assert error.value.field == "x"


def test_offset_that_training_lacked_is_converted():
    hour = DatePart("x", "hour", utc_offsets=(60, 120))
    texts = ["12:00+01:00", "12:00+02:00", "12:00", "11:00Z", "16:30+05:30"]
    assert [hour.parse_text(f"2024-03-15T{text}") for text in texts] == [12] * 5


@pytest.mark.parametrize(
    ("unit", "text", "expected"),
    [
        (Unit("$"), "$84,835.00", 84_835),
        (Unit("$"), "-$5", -5),
        (Unit("$"), "$-5", -5),
        (Unit("$"), "($1,200)", -1200),
        (Unit("$"), "1200", 1200),
        (Unit("₹"), "₹12,34,567", 1_234_567),
        (Unit("", " €", ","), "1.234,5€", 1234.5),
        (Unit("", " €", ","), "8.5", 8.5),
        (Unit("", "%"), " 8.90 % ", 8.9),
        (Unit("", " months"), "1 Month", 1),
        (None, "1,5", 1.5),
        (None, "-2e3", -2000),
    ],
)
def test_number_spellings(unit, text, expected):
    assert make_feature(unit=unit).encode_input(text) == expected


@pytest.mark.parametrize(
    ("unit", "text"),
    [
        (Unit("$"), "€5"),
        (Unit("", " mPa"), "5 MPa"),
        (Unit("", "m"), "5ms"),
        (None, "1,234"),
        (None, "5%"),
    ],
)
def test_other_unit_is_rejected(unit, text):
    with pytest.raises(InputError, match="number"):
        make_feature(unit=unit).encode_input(text)


def join_fragments(*choices):
    return st.tuples(*map(st.sampled_from, choices)).map("".join)


NUMBER_TEXTS = join_fragments(
    ["", " ", "-", "(", "$", "-$"],
    ["", "0", "12", "1,234", "1.234", "12 345", "1.234.567", "NA", "x", "\u0661"],
    ["", ".", ",", ".5", ",25", "e3"],
    ["", "", "%", " %", ")", " "],
)
DATE_TEXTS = join_fragments(
    [
        "",
        " ",
        "2024-02-29",
        "2023-02-29",
        "3/4/24",
        "13/4/2024",
        "1 Févr 2024",
        "1 May 2024",
        "NaT",
    ],
    ["", " ", "T", ", "],
    ["", "9:05", "23:59:59.999", "10:30.5", "24:00", "1:2", "10:30:05.1.2"],
    ["", "Z", " pm", "+05:30", " "],
)
SOURCES = {
    "plain": ({}, NUMBER_TEXTS),
    "percent": ({"unit": Unit("", "%")}, NUMBER_TEXTS),
    "comma": ({"unit": Unit("$", "", ",")}, NUMBER_TEXTS),
    "time": ({"date": DatePart("x", "time", True, (0,))}, DATE_TEXTS),
    "hour": ({"date": DatePart("x", "hour")}, DATE_TEXTS),
    "month": ({"date": DatePart("x", "month")}, DATE_TEXTS),
}


@pytest.mark.parametrize(("source", "texts"), SOURCES.values(), ids=SOURCES)
@given(data=st.data())
def test_long_column_is_parsed_like_single_values(source, texts, data):
    feature = make_feature(**source)
    cells = data.draw(st.lists(texts | st.none(), min_size=20, max_size=40))
    (parsed,) = parse_input_columns([feature], [pl.Series(cells * 20, dtype=pl.String)])
    for cell, value, is_invalid in zip(cells, *parsed, strict=False):
        try:
            expected = feature.encode_input(cell)
        except InputError:
            assert is_invalid, cell
        else:
            assert not is_invalid, cell
            np.testing.assert_equal(value, expected, cell)

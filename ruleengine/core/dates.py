"""Parses dates and times in their usual spellings, and derives features from them.

A timestamp is the number of seconds since 1970 on the wall clock.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import ConfigDict, Field, with_config

from ruleengine.core.spelling import MISSING_TEXTS

SECONDS_PER_DAY = 86_400
MONTH_COUNT = 12
SEPARATOR_CHARACTERS = " T,"  # between a date and its time
MISSING_DATE_TEXTS = MISSING_TEXTS | {"nat", "0000-00-00", "0000-00-00 00:00:00"}
INVALID_DATE_MESSAGE = "is not a date or time, such as 2024-03-15 or 2024-03-15T14:30:00"

_EPOCH = datetime(1970, 1, 1)
_CENTURY_PIVOT = 69  # as in `strptime`, a two-digit year from here on is in the 1900s
_CACHE_SIZE = 1 << 13
_TRANSITION_SECONDS = 900  # a time zone changes its offset only at a multiple of this
_ZONE_LOOKUP_RANGE = (-6e10, 2.5e11)  # timestamps within the years that `datetime` supports
# The `calendar` module's names depend on the locale.
_MONTH_NAMES = (
    "January", "February", "March", "April", "May", "June", "July", "August", "September",
    "October", "November", "December",
)  # fmt: skip
_WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTH_BY_NAME = {
    name[:length].lower(): month
    for month, name in enumerate(_MONTH_NAMES, 1)
    for length in (3, 4, None)
}

_YEAR_FIRST_PATTERN = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)|((?:19|20)\d\d)-(\d\d)")
# With periods, a short year needs two-digit fields, since 1.2.10 is a version number.
_YEAR_LAST_PATTERN = re.compile(
    r"(?!\d\.\d\d?\.\d\d$|\d\d\.\d\.\d\d$)(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)"
)
_NAMED_MONTH_PATTERN = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?:(\d\d?)(?:st|nd|rd|th)?[-/. ]+)?([a-z]{3,9})\.?[-/ ]+"
    r"(?:(\d\d?)(?:st|nd|rd|th)?(?:, *| +|-))?(\d{4}|\d\d)"
)
_TIME_PATTERN = re.compile(
    r"(\d\d?)(:\d\d(?::\d\d)?)(?:[.,]\d+)? ?(?:([ap])\.?m\.?)? ?(z|utc|gmt)?([-+]\d\d(?::?\d\d)?)?"
)

type DatePartName = Literal["time", "hour", "weekday", "month"]


class DateFields(NamedTuple):
    year: int
    month: int
    day: int
    is_swappable: bool = False  # the text does not say which of `month` and `day` comes first
    has_short_year: bool = False


class TimeOfDay(NamedTuple):
    seconds: int
    utc_offset: int | None  # in minutes


def split_timestamp(text: str) -> tuple[str, str]:
    """Return the date and the time of day, either of which may be empty."""
    colon_index = text.find(":")
    time_index = len(text) if colon_index < 0 else max(colon_index - 2, 0)
    return text[:time_index], text[time_index:]


def _expand_year(text: str) -> int:
    year = int(text)
    return year if len(text) > 2 else year + (1900 if year >= _CENTURY_PIVOT else 2000)


def parse_date_fields(text: str) -> DateFields:
    """Split a date, which need not exist. A swappable one is read with the month first."""
    text = text.rstrip(SEPARATOR_CHARACTERS).strip().lower()
    if match := _YEAR_FIRST_PATTERN.fullmatch(text):
        return DateFields(int(match[1] or match[5]), int(match[3] or match[6]), int(match[4] or 1))
    if match := _YEAR_LAST_PATTERN.fullmatch(text):
        first, separator, second, year = match.groups()
        if separator == "." and int(second) <= MONTH_COUNT:  # no country has the month first
            return DateFields(_expand_year(year), int(second), int(first))
        return DateFields(_expand_year(year), int(first), int(second), True, len(year) == 2)
    if match := _NAMED_MONTH_PATTERN.fullmatch(text):
        day, month_name, year = match[1] or match[3], match[2], match[4]
        if month_name in _MONTH_BY_NAME and (day or len(year) > 2):  # Dec-11 may lack its year
            return DateFields(_expand_year(year), _MONTH_BY_NAME[month_name], int(day or 1))
    raise ValueError(INVALID_DATE_MESSAGE)


@lru_cache(_CACHE_SIZE)
def parse_date(text: str, day_first: bool | None) -> int:
    """Return the timestamp of the date's midnight, or raise `ValueError`.

    >>> parse_date("2 Jan 1970", None), parse_date("01/02/1970", True) // SECONDS_PER_DAY
    (86400, 31)
    """
    year, month, day, is_swappable, _ = parse_date_fields(text)
    if is_swappable and day_first is None:
        if month != day and min(month, day) > 0 and max(month, day) <= MONTH_COUNT:
            raise ValueError("could have the day or the month first; write it as YYYY-MM-DD")
        month, day = sorted((month, day))
    elif is_swappable and day_first:
        month, day = day, month
    try:
        return (date(year, month, day).toordinal() - _EPOCH.toordinal()) * SECONDS_PER_DAY
    except ValueError:
        if is_swappable and day_first is not None:
            first_field = "day" if day_first else "month"
            raise ValueError(f"is not a date with the {first_field} first, as others are") from None
        raise ValueError(INVALID_DATE_MESSAGE) from None


@lru_cache(_CACHE_SIZE)
def parse_time(text: str) -> TimeOfDay:
    """Parse a time of day, or raise `ValueError`. Empty text is midnight."""
    if not text:
        return TimeOfDay(0, None)
    match = _TIME_PATTERN.fullmatch(text.lstrip(SEPARATOR_CHARACTERS).strip().lower())
    if not match or (match[3] and not 0 < int(match[1]) <= 12):
        raise ValueError(INVALID_DATE_MESSAGE)
    hour_text, minutes_and_seconds, meridiem, zone_name, offset_text = match.groups()
    hour = int(hour_text) % 12 + 12 * (meridiem == "p") if meridiem else int(hour_text)
    zone = offset_text or ("Z" if zone_name else "")
    try:
        clock = time.fromisoformat(f"{hour:02}{minutes_and_seconds}{zone}")
    except ValueError:
        raise ValueError(INVALID_DATE_MESSAGE) from None
    offset = clock.utcoffset()
    offset_minutes = None if offset is None else offset // timedelta(minutes=1)
    return TimeOfDay(3600 * hour + 60 * clock.minute + clock.second, offset_minutes)


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class DatePart:
    """How a feature is derived from an input of dates or times. Fields are keys of the manifest."""

    input: str
    part: DatePartName = "time"  # "time" is in days since 1970
    day_first: bool | None = None  # of 03/04/2024; `None` if training had no such dates
    # The minutes ahead of UTC in training, the most frequent first. A time with one of these
    # offsets or with none is read as written, and any other is converted to the first.
    utc_offsets: tuple[Annotated[int, Field(gt=-1440, lt=1440)], ...] = ()
    # The zone of a typed training column. It overrides `utc_offsets`, and follows daylight saving.
    time_zone: ZoneInfo | None = None

    @property
    def feature_name(self) -> str:
        return self.input if self.part == "time" else f"the {self.part} of {self.input}"

    def parse_date(self, text: str) -> int:
        is_time_only = self.part == "hour" and not text
        return 0 if is_time_only else parse_date(text, self.day_first)

    def parse_time(self, text: str) -> int:
        """Return the seconds since the date's midnight, which a conversion may take past a day."""
        seconds, offset = parse_time(text)
        if offset is not None and self.time_zone:
            return seconds - 60 * offset  # in UTC, since the zone's offset depends on the date
        if offset is None or not self.utc_offsets or offset in self.utc_offsets:
            return seconds
        return seconds + 60 * (self.utc_offsets[0] - offset)

    def needs_zone_conversion(self, time_text: str) -> bool:
        """Return whether `parse_time` gives UTC, to be passed to `convert_to_zone`."""
        return self.time_zone is not None and parse_time(time_text).utc_offset is not None

    def convert_to_zone(self, utc_timestamps: Any) -> Any:
        """Return the wall-clock timestamps in `time_zone`, for a number or an array without NaN."""
        periods = np.clip(utc_timestamps, *_ZONE_LOOKUP_RANGE) // _TRANSITION_SECONDS
        distinct_periods, indices = np.unique(periods, return_inverse=True)
        offsets = [
            datetime.fromtimestamp(period * _TRANSITION_SECONDS, self.time_zone).utcoffset()
            for period in distinct_periods.tolist()
        ]
        return utc_timestamps + np.array(offsets, "timedelta64[s]").astype(np.int64)[indices]

    def parse_text(self, text: str) -> float:
        """Return the feature's value for stripped `text`, or raise `ValueError`."""
        date_text, time_text = split_timestamp(text)
        timestamp = self.parse_date(date_text) + self.parse_time(time_text)
        if self.needs_zone_conversion(time_text):
            timestamp = self.convert_to_zone(timestamp)
        return float(self.derive_values(timestamp))

    def derive_values(self, timestamps: Any) -> Any:
        """Return the feature's value for a timestamp, or for each of an array with NaNs."""
        if self.part == "time":
            return timestamps / SECONDS_PER_DAY
        if self.part == "hour":
            return timestamps // 3600 % 24
        days = timestamps // SECONDS_PER_DAY
        if self.part == "weekday":
            return (days + _EPOCH.weekday()) % 7 + 1
        months = np.asarray(days).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
        return months % 12 + 1 + 0 * days  # the last term restores NaN

    def format_values(self, values: Sequence[float], is_exact: bool = False) -> list[str] | None:
        """Return the text of each of the feature's `values`, or `None` if it is a plain number."""
        if self.part == "hour":
            return None
        if self.part != "time":
            names = _WEEKDAY_NAMES if self.part == "weekday" else _MONTH_NAMES
            return [names[(round(value) - 1) % len(names)] for value in values]
        seconds = np.rint(np.clip(values, -1e6, 1e7) * SECONDS_PER_DAY).astype("datetime64[s]")
        unit: Literal["D", "m", "s"]
        for unit in ("D", "m", "s"):
            texts = np.datetime_as_string(seconds, unit).tolist()
            is_lossless = (seconds.astype(f"datetime64[{unit}]") == seconds).all()
            if is_lossless or (not is_exact and len(set(texts)) == len(set(values))):
                break
        return [text.replace("T", " ") for text in texts]

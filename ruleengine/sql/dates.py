"""Reads a column of dates or times through its text, and derives a date feature from it."""

import math

from sqlglot import exp

from ruleengine.core.dates import MISSING_DATE_TEXTS, SECONDS_PER_DAY, DatePart
from ruleengine.sql.expressions import call_function, fill_template, make_case
from ruleengine.sql.numbers import cast_to_trimmed_text, is_missing_text
from ruleengine.sql.query import QueryBuilder

_YEAR, _MONTH, _DAY = "[1-9][0-9]{3}", "(0?[1-9]|1[0-2])", "(0?[1-9]|[12][0-9]|3[01])"
_HOUR, _SIXTY = "([01][0-9]|2[0-3])", "[0-5][0-9]"
_CLOCK = f"([0-9]|{_HOUR}):{_SIXTY}(:{_SIXTY}([.][0-9]+)?)?"
_TIME = f"{_CLOCK} ?(Z|UTC|[-+]{_HOUR}(:?{_SIXTY})?)?"
_TEMPLATE_BY_PART = {
    "time": f":seconds / {SECONDS_PER_DAY}",
    "hour": "EXTRACT(HOUR FROM :timestamp)",
    "weekday": "EXTRACT(ISODOW FROM :timestamp)",
    "month": "EXTRACT(MONTH FROM :timestamp)",
}


def read_timestamp(query: QueryBuilder, column: exp.Expr, date: DatePart) -> exp.Expr:
    """Return wall-clock seconds since 1970; NULL if missing, infinite if unreadable."""
    text = query.define_column("text", cast_to_trimmed_text(column))
    dates = [f"{_YEAR}-{_MONTH}-{_DAY}", f"{_YEAR}/{_MONTH}/{_DAY}"]
    if date.day_first is not None:
        fields = (_DAY, _MONTH, _YEAR) if date.day_first else (_MONTH, _DAY, _YEAR)
        dates += [separator.join(fields) for separator in ("/", "-", "[.]")[: 2 + date.day_first]]
    pattern = f"^({'|'.join(dates)})([ T]{_TIME})?$"
    branches = [(fill_template(":text ~ :pattern", text=text, pattern=pattern), text)]
    if date.part == "hour":
        is_time = fill_template(":text ~ :pattern", text=text, pattern=f"^{_TIME}$")
        branches.append((is_time, fill_template("'1970-01-01 ' || :text", text=text)))
    valid_text = query.define_column("text", make_case(branches))

    def extract_text(template: str) -> exp.Expr:
        return query.define_column("text", fill_template(template, text=valid_text))

    midnight = _parse_date(
        query,
        extract_text("TRANSLATE(REGEXP_REPLACE(:text, '[ T].*', ''), '/.', '--')"),
        bool(date.day_first),
    )
    clock = extract_text("REGEXP_REPLACE(:text, '^[^ T]*[ T]?|[-+. ZU].*', '', 'g')")
    zone = extract_text("REPLACE(REGEXP_REPLACE(:text, '^[^ T]*[ T]?[0-9:. ]*', ''), ':', '')")
    hour, minute, second = (_get_field(clock, ":", position) for position in (1, 2, 3))
    written = fill_template(
        ":midnight + 3600 * :hour + 60 * :minute + :second",
        midnight=midnight,
        hour=hour,
        minute=minute,
        second=second,
    )
    seconds = _convert_zone(query, query.define_column("seconds", written), zone, date)
    result = fill_template(
        "CASE WHEN NOT :is_missing THEN COALESCE(:seconds, :infinity) END",
        is_missing=is_missing_text(text, MISSING_DATE_TEXTS),
        seconds=seconds,
        infinity=math.inf,
    )
    return query.define_column("seconds", result)


def _get_field(text: exp.Expr, separator: str, position: int) -> exp.Expr:
    """Return an integer, which is 0 if `text` has too few fields."""
    field = call_function("SPLIT_PART", text, separator, position)
    return fill_template("CAST('0' || :field AS INT)", field=field)


def _get_epoch(timestamp: exp.Expr) -> exp.Expr:
    return fill_template("CAST(EXTRACT(EPOCH FROM :time) AS DOUBLE PRECISION)", time=timestamp)


def _to_timestamp(seconds: exp.Expr, zone_name: str = "UTC") -> exp.Expr:
    return call_function("TIMEZONE", zone_name, call_function("TO_TIMESTAMP", seconds))


def _parse_date(query: QueryBuilder, text: exp.Expr, day_first: bool) -> exp.Expr:
    """Return the seconds at midnight, or NULL for a day that the month does not have."""
    year, month, day = (
        query.define_column(
            "field",
            fill_template(
                "CASE WHEN :text ~ '^[0-9]{4}' THEN :iso_field ELSE :local_field END",
                text=text,
                iso_field=_get_field(text, "-", iso_position),
                local_field=_get_field(text, "-", local_position),
            ),
        )
        for iso_position, local_position in enumerate((3, 2, 1) if day_first else (3, 1, 2), 1)
    )
    first_day = call_function("MAKE_DATE", year, month, 1)
    date = query.define_column(
        "date", fill_template(":first + (:day - 1)", first=first_day, day=day)
    )
    return fill_template(
        "CASE WHEN EXTRACT(DAY FROM :date) = :day THEN :seconds END",
        date=date,
        day=day,
        seconds=_get_epoch(date),
    )


def _convert_zone(
    query: QueryBuilder, seconds: exp.Expr, zone: exp.Expr, date: DatePart
) -> exp.Expr:
    """Apply the rules of `DatePart.parse_time`. `zone` is like "", "Z", "+01" or "-0330"."""
    if not (date.time_zone or date.utc_offsets):
        return seconds
    minutes = fill_template(
        "CASE WHEN :zone IN ('Z', 'UTC') THEN 0 WHEN :zone <> '' THEN"
        " 60 * CAST(SUBSTRING(:zone, 1, 3) AS INT)"
        " + CAST(SUBSTRING(:zone, 1, 1) || '0' || SUBSTRING(:zone, 4, 2) AS INT) END",
        zone=zone,
    )
    offset = query.define_column("offset", minutes)
    utc_seconds = fill_template(":seconds - 60 * :minutes", seconds=seconds, minutes=offset)
    if date.time_zone:
        needs_conversion = fill_template(":minutes IS NOT NULL", minutes=offset)
        converted = _get_epoch(_to_timestamp(utc_seconds, date.time_zone.key))
    else:
        needs_conversion = fill_template(
            ":minutes NOT IN (:known)", minutes=offset, known=date.utc_offsets
        )
        converted = fill_template(":utc + :shift", utc=utc_seconds, shift=60 * date.utc_offsets[0])
    return make_case([(needs_conversion, converted)], seconds)


def derive_date_part(query: QueryBuilder, seconds: exp.Expr, date: DatePart) -> exp.Expr:
    part = fill_template(
        _TEMPLATE_BY_PART[date.part], seconds=seconds, timestamp=_to_timestamp(seconds)
    )
    value = fill_template(
        "CASE WHEN :seconds < :infinity THEN CAST(:part AS DOUBLE PRECISION) ELSE :seconds END",
        seconds=seconds,
        infinity=math.inf,
        part=part,
    )
    return query.define_column("number", value)

"""The query reads a value exactly as the library does, or reports that it cannot."""

from datetime import date, datetime, time
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier
from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.model import AdditiveModel
from ruleengine.additive.settings import INTERCEPT_TABLE, AdditiveSettings, Axis, Table
from ruleengine.core.dates import DatePart
from ruleengine.core.features import CategoricalFeature, ContinuousFeature, make_strong_partition
from ruleengine.core.manifest import Manifest
from ruleengine.core.units import Unit
from tests.support.orders import generate_orders
from tests.support.sql_export import assert_exact_export, assert_same_predictions, score_in_database


def make_number_feature(peaks, name="x", **fields):
    labels = make_strong_partition(list(map(str, peaks)), list(map(float, peaks)))
    return ContinuousFeature(name=name, labels=labels, low=0.0, high=1.0, missing=True, **fields)


def make_date_features(**fields):
    # The peaks of the time are so close that a wrong second changes the probabilities.
    peaks = {"time": [0, *np.arange(19797, 19798, 0.01), 30_000], "hour": range(24)}
    peaks |= {"weekday": range(1, 8), "month": range(1, 13)}
    return [
        make_number_feature(values, part, date=DatePart("x", part, **fields))
        for part, values in peaks.items()
    ]


def make_category_feature(*categories, **fields):
    return CategoricalFeature(name="x", categories=categories, missing=True, **fields)


def check_values(database, features, readable, unreadable=(), dtype=None):
    """Each term gets a random contribution, so any misread value changes the probabilities."""
    features = [*features, make_number_feature([0, 1], "other")]
    tables = (INTERCEPT_TABLE, *(Table((Axis(index),)) for index in range(len(features))))
    manifest = Manifest(kind="", features=features, classes=("a", "b"))
    model = AdditiveModel(AdditiveSettings(tables=tables).to_manifest(manifest))
    contributions = model.state.values[:, CONTRIBUTION_COLUMNS]
    contributions[:] = np.random.default_rng(0).normal(0, 0.5, contributions.shape)
    model.state.refresh_entries(slice(None))
    estimator = AdditiveClassifier.from_model(model)
    frame = pl.DataFrame({"x": pl.Series([None, *readable, *unreadable], dtype=dtype), "other": 0})
    result = score_in_database(database, estimator, frame)
    count = 1 + len(readable)
    errors = dict(zip(frame["x"], result["error"], strict=True))
    assert errors == dict.fromkeys(frame["x"][:count]) | dict.fromkeys(unreadable, "cannot read x")
    assert_same_predictions(result[:count], estimator, frame[:count])


def test_trained_model_with_dates_and_units(database):
    X, y, _ = generate_orders(800)
    estimator = AdditiveClassifier(1).fit(X, y)
    assert_exact_export(database, estimator, X[:100])
    typed_columns = pl.col("created_at").str.to_datetime(), pl.col("branch").cast(pl.Int64)
    assert_exact_export(database, estimator, X[:100].with_columns(typed_columns))


def test_category_spellings(database):
    feature = make_category_feature(
        "New York", "Straße", "ΟΔΟΣ", "Aa", "aa", "Inc.", "U.S.", "7", "02208", "None", "ﬁn", "東京"
    )
    known = ["New York", "ﬁn", "Aa", "aa", "None", "東京"]
    respelled = [" new\xa0 YORK\t", "New York.", "STRASSE", "οδος", "inc", "u.s.", "FIN", "none"]
    numbers = ["7.0", "7,00", "2208", "2208.0", "07", "+7", "7.5", "99999"]
    unseen = ["AA", "U.S", "Zürich", "大阪", "서울", "New York..", "😀", "it’s"]  # noqa: RUF001
    missing = ["", " ", "?", "N/A", "null", "NaN."]
    unreadable = ["Zu\u0308rich", "\uff21a", "\u0667"]
    check_values(database, [feature], known + respelled + numbers + unseen + missing, unreadable)


@pytest.mark.parametrize(
    ("categories", "readable", "unreadable"),
    [
        (["007", "7.50", "12A", "-3"], [7, 12, -3, 0], []),
        (["007", "7.50", "12A"], [7.0, 7.5, 8.0], [8.25]),
        ([1, 2.5, "3+"], ["1", "1.0", "2.5", "3+", "4", "many"], ["2.50"]),
        ([2**60 + 1, 2**60 + 2], [2**60 + 1, 2**60 + 2, 2**60 + 3], []),
        ([False, True], [False, True], []),
        ([True], ["TRUE", " false", "?"], ["yes", "1"]),
        (["True", "False"], [True, False], []),
        (["2024-03-15", "soon"], ["2024-03-15", "SOON", "later"], ["2024-03-15T00:00"]),
        ([], ["a", ""], []),
    ],
)
def test_categories_of_another_type(database, categories, readable, unreadable):
    check_values(database, [make_category_feature(*categories)], readable, unreadable)


@pytest.mark.parametrize("is_ordinal", [False, True])
@pytest.mark.parametrize("dtype", [pl.Float64, pl.Float32])
def test_numeric_categories_with_rounding(database, is_ordinal, dtype):
    feature = make_category_feature(0.1, 2, -1, 0, 1e6, ordinal=is_ordinal, impute=2)
    values = [0.1, 0.100000001, 0.10001, 0.05, 1.05, 2.0, -0.5, -0.0, 1e-30, 1e6 + 0.01, -9.0, 1e30]
    check_values(database, [feature], values, [float("inf")], dtype)


def test_numbers_of_each_type(database):
    features = [make_number_feature([-3, 0, 7, 2**40])]
    check_values(database, features, [-2, 1, 6, 2**39])
    check_values(database, features, [0.1, 6.9], dtype=pl.Float32)
    check_values(database, features, [Decimal("0.10"), Decimal("6.25")], dtype=pl.Decimal(9, 2))
    texts = ["1", " 2.5 ", "-.5", "+1e-2", "3.", " ", "NA"]
    check_values(database, features, texts, ["1,5", "1_0", "0x1", "inf", "1e999", "five"])


@pytest.mark.parametrize(
    ("unit", "readable", "unreadable"),
    [
        (Unit("$"), ["$1,200.50", "-$5", "($7.25)", "$ 3", "12", "$1,00,000", "-"], ["€5", "$1,5"]),
        (Unit("", " €", ","), ["1.234,50 €", "1.234", "0,5€", "1\xa0234 €"], ["1.5 €", "5 $"]),
        (Unit("", " €", ","), [1.234, 12.5], []),
        (Unit("", " years"), ["1 year", "10 Years", "3years", "2"], ["3 months", "< 1 year"]),
        (Unit("", " mPa"), ["3 mPa"], ["3 MPa", "3 MPA"]),
        (Unit("", "%"), ["8.90%", "-8.9 %"], ["%"]),
    ],
)
def test_units(database, unit, readable, unreadable):
    feature = make_number_feature([-10, 0, 20, 2000, 200_000], unit=unit)
    check_values(database, [feature], readable, unreadable)


@pytest.mark.parametrize(
    "fields",
    [{}, {"utc_offsets": (60, 120)}, {"time_zone": ZoneInfo("America/New_York")}],
    ids=["wall clock", "offsets", "zone"],
)
def test_dates_as_text(database, fields):
    times = ["14:30", "4:30:59.999", "23:59Z", "09:00+02:00", "09:00:01-0330", "00:10 -00:30"]
    readable = [f"2024-03-15 {text}" for text in times] + ["2024-01-01T02:00+01", "2024/2/29"]
    readable += ["1969-12-31 23:59:59", "NaT", ""]
    unreadable = ["2023-02-29", "2024-13-01", "03/04/2024", "15 Mar 2024", "14:30", "20240315"]
    check_values(database, make_date_features(**fields), readable, unreadable)


@pytest.mark.parametrize(("day_first", "text"), [(True, "15/3/2024"), (False, "3/15/2024")])
def test_dates_in_order_of_training(database, day_first, text):
    readable = [f"{text} 10:00", "03-04-2024", "2024-03-04"]
    check_values(database, make_date_features(day_first=day_first), readable, ["13/13/2024"])


def test_typed_dates(database):
    moment = datetime(2024, 3, 15, 14, 30, 59, 999_000)
    check_values(database, make_date_features(), [moment, datetime(1960, 5, 5, 5)])
    check_values(database, make_date_features(), [date(2024, 3, 15)])
    check_values(database, make_date_features()[1:2], [time(14, 30), time(0, 5)])
    zone = ZoneInfo("Europe/Berlin")
    moments = [moment.replace(month=month, tzinfo=zone) for month in (3, 7)]
    check_values(database, make_date_features(time_zone=zone), moments)


@pytest.mark.parametrize("texts", [("Yes", "No"), ("Y", "N"), ("t", "f"), ("TRUE", "FALSE")])
def test_boolean_column_matches_categories_that_spell_it(database, texts):
    frame = pl.DataFrame({"x": list(texts) * 50})
    estimator = AdditiveClassifier(1).fit(frame, ["a", "b"] * 50)
    result = score_in_database(database, estimator, pl.DataFrame({"x": [True, False]}))
    assert_same_predictions(result, estimator, frame[:2])


@pytest.mark.parametrize("value", [True, time(9, 30), date(2024, 3, 1)])
def test_typed_value_that_spells_no_category_is_an_error(database, value):
    check_values(database, [make_category_feature("on", "9:30", "1 March")], [], [value])

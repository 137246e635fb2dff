"""How training reads each kind of column."""

import json
import pickle
from datetime import date, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import ruleengine
from ruleengine import AdditiveClassifier, ChiClassifier, InputError
from ruleengine.core.persistence import build_model
from ruleengine.core.registry import METHODS
from ruleengine.preprocessing.containers import as_frame
from ruleengine.preprocessing.schema_inference import ColumnOptions, infer_features
from ruleengine.rules.export import format_rule_base
from ruleengine.rules.json_format import parse_rule_base
from tests.support.orders import generate_orders

ROW_COUNT = 400
RNG = np.random.default_rng(0)
NUMBERS = RNG.lognormal(7, 1, ROW_COUNT)
INTEGERS = RNG.integers(0, 90, ROW_COUNT)
TIMES = pd.Series(
    pd.Timestamp("2022-01-01") + pd.to_timedelta(RNG.integers(10**8, size=ROW_COUNT), "s")
)
WORDS = ["late", "parcel", "box", "was", "broken", "fine", "again", "never"]


def replace_cell(cells, value):
    return [*cells[:7], value, *cells[8:]]


def describe_column(cells, name="x"):
    """Return the reason why the column is unused, or a short description of its features."""
    frame = as_frame(pd.DataFrame({name: cells, "other": NUMBERS}))
    schema = infer_features(frame, ColumnOptions(), drop_policy="identifiers_and_constants")
    features = schema.features[:-1]
    if not features:
        return schema.unused_reasons[name]
    if features[0].date:
        return " ".join(feature.date.part for feature in features)
    return features[0].unit.format_number("1") if features[0].unit else features[0].type


COLUMNS = {
    "typed timestamps": (TIMES, "time hour weekday month"),
    "zoned timestamps": (
        TIMES.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata"),
        "time hour weekday month",
    ),
    "american timestamps": (TIMES.dt.strftime("%m/%d/%Y %I:%M %p"), "time hour weekday month"),
    "date objects": (TIMES.dt.date, "time weekday month"),
    "consecutive days": (
        [str(date(2024, 1, 1) + timedelta(day // 2)) for day in range(ROW_COUNT)],
        "time weekday",
    ),
    "months": (TIMES.dt.strftime("%b-%Y"), "time weekday month"),
    "times of day": ([time(hour % 24, 30) for hour in INTEGERS], "hour"),
    "durations": (pd.to_timedelta(NUMBERS, "s"), "continuous"),
    "percent": ([f"{value / 100:.2f}%" for value in NUMBERS], "1%"),
    "dollars": ([f"${value:,.0f}" for value in NUMBERS], "$1"),
    "thousands": ([f"{value:,.2f}" for value in NUMBERS], "1"),
    "two terms": ([f"{36 + 24 * (value % 2)} months" for value in INTEGERS], "1 months"),
    "blank among fractions": (replace_cell(NUMBERS.round(2).astype(str), " "), "continuous"),
    "mark among integers": (replace_cell(INTEGERS.astype(str), "?"), "continuous"),
    "blank among objects": (replace_cell(NUMBERS.tolist(), ""), "continuous"),
    "integers as text": (INTEGERS.astype(str), "categorical"),
    "capped counts": (np.resize(["0", "1", "2", "3+"], ROW_COUNT), "categorical"),
    "seats": ([f"{value}A" for value in INTEGERS], "categorical"),
    "versions": ([f"1.{value % 9}.{10 + value % 7}" for value in INTEGERS], "categorical"),
    "postcodes": (
        replace_cell([str(10_000 + value) for value in INTEGERS], "10001-2345"),
        "categorical",
    ),
    "tickets": (
        [f"PC {row}" if row % 4 else str(3400 + row) for row in range(ROW_COUNT)],
        "looks like an identifier",
    ),
    "diagnoses": (
        [f"V{value}" if value < 9 else f"{value}.5" for value in INTEGERS],
        "categorical",
    ),
    "category of integers": (pd.Categorical(INTEGERS), "categorical"),
    "category of intervals": (pd.cut(NUMBERS, [0, 500, 2000, 1e9]), "categorical"),
    "account numbers": (4_100_200_300 + INTEGERS * 7919, "categorical"),
    "unique account numbers": (RNG.integers(10**11, 10**12, ROW_COUNT), "looks like an identifier"),
    "unix times": (RNG.integers(1.6e9, 1.7e9, ROW_COUNT), "continuous"),
    "large amounts": ((NUMBERS * 1e6).round(), "continuous"),
    "free text": (
        [" ".join(RNG.choice(WORDS, 6)) for _ in range(ROW_COUNT // 2)] * 2,
        "is free text",
    ),
}


@pytest.mark.parametrize(("cells", "expected"), COLUMNS.values(), ids=COLUMNS)
def test_column_is_read_as_its_kind(cells, expected):
    assert describe_column(cells) == expected


@pytest.mark.parametrize(
    ("name", "offset", "expected"),
    [
        ("shop_id", 0, "categorical"),
        ("ZipCode", 500, "categorical"),
        ("account", 50_000, "categorical"),
        ("education-num", 0, "continuous"),
        ("account_balance", 50_000, "continuous"),
    ],
)
def test_name_tells_code_from_quantity(name, offset, expected):
    assert describe_column(INTEGERS + offset, name) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (
            replace_cell(NUMBERS.round(2).astype(str), "twelve"),
            "row 7, column 'x': 'twelve' is not",
        ),
        (replace_cell(NUMBERS.round(2).astype(str), "1O.5"), "'1O.5' is not a plain number"),
        (replace_cell(INTEGERS.tolist(), "3O"), "'3O' is not a plain number"),
        (
            replace_cell([f"{value} kg" for value in INTEGERS], "500 g"),
            "'500 g' is not a number like 12 kg",
        ),
        ([f"{value + 1},000" for value in INTEGERS], "could be a fraction or thousands"),
        (
            replace_cell(TIMES.astype(str).tolist(), "never"),
            "row 7, column 'x': 'never' is not a date",
        ),
        (
            [f"{value % 12 + 1}/{value % 11 + 1}/2024" for value in INTEGERS],
            "day or the month first",
        ),
        (TIMES.dt.strftime("%y-%m-%d"), "day or the year first"),
    ],
)
def test_stray_or_ambiguous_cell_is_named(cells, message):
    with pytest.raises(InputError, match=message):
        describe_column(cells)


def test_large_nullable_integers_keep_their_value():
    keys = pd.array([2**60 + value % 4 for value in range(ROW_COUNT - 1)] + [None], "Int64")
    y = np.arange(ROW_COUNT) % 2
    model = AdditiveClassifier().fit(pd.DataFrame({"key": keys}), y)
    assert model.predict([{"key": 2**60 + 2}, {"key": str(2**60 + 3)}]).tolist() == [0, 1]


def test_null_stands_for_category_that_pandas_reads_as_missing():
    tenure = np.resize(["short", "short", "long", "n/a"], ROW_COUNT)
    model = AdditiveClassifier().fit({"tenure": tenure, "other": NUMBERS}, tenure == "n/a")
    assert model.predict([{"tenure": None, "other": 1000}]).tolist() == [True]


def test_risk_by_hour_is_learned_and_stated():
    X, y, risks = generate_orders(12_000)
    model = AdditiveClassifier().fit(X[:8000], y[:8000])
    is_fraud = y[8000:] == "fraud"
    auc = roc_auc_score(is_fraud, model.predict_proba(X[8000:])[:, 0])
    assert auc > roc_auc_score(is_fraud, risks[8000:]) - 0.01
    row = X.row(0, named=True) | {"created_at": "2023-06-01 02:30", "rate": 24.5}
    reasons = model.explain([row])[0]["reasons"]
    assert reasons[0]["text"] == "the hour of created_at is about 1 to 4"
    assert reasons[0]["features"] == ["created_at"]
    assert any(reason["text"].endswith("% or more") for reason in reasons)
    assert model.feature_importances_.argmax() == 0


@pytest.mark.parametrize("method", METHODS)
def test_every_method_reads_dates_and_honours_exclude(method):
    X, y, _ = generate_orders(300)
    X = X.with_columns(leak=y, notes=pl.Series([[1]] * 300))
    model = ruleengine.create_estimator(method).set_params(exclude=["leak", -1]).fit(X, y)
    assert {"leak": "excluded", "notes": "excluded"}.items() <= model.unused_columns_.items()
    typed = X.drop("leak", "notes").with_columns(pl.col("created_at").str.to_datetime())
    assert pickle.loads(pickle.dumps(model)).explain(typed) == model.explain(X)
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize("method", ["additive", "chi", "complex", "hamming"])
def test_stream_reads_dates_and_honours_exclude(method):
    X, y, _ = generate_orders(1500)
    model = ruleengine.create_estimator(method).set_params(exclude=["leak"])
    model.predict_then_learn(X.with_columns(leak=y), y)
    assert model.unused_columns_["leak"] == "excluded"
    assert "the hour of created_at" in model.model_.manifest.feature_names


def test_day_order_comes_from_training_or_else_from_the_batch():
    days = TIMES.dt.normalize()
    y = days.dt.month > 6
    model = AdditiveClassifier().fit({"day": days.dt.strftime("%d/%m/%Y")}, y)
    assert model.predict([["01/09/2023"], ["09/01/2023"], ["2023-09-01"]]).tolist() == [1, 0, 1]
    model = AdditiveClassifier().fit({"day": days}, y)
    assert model.predict([["01/09/2023"], ["25/01/2023"]]).tolist() == [1, 0]
    with pytest.raises(InputError, match="day or the month first"):
        model.predict([["01/09/2023"]])


def test_json_export_keeps_dates_and_units():
    X, y, _ = generate_orders(600)
    model = ChiClassifier(3, features="all").fit(X, y)
    document = "\n".join(format_rule_base(model.model_, "json", None))
    assert json.loads(document)["features"][1]["date"] == {"input": "created_at", "part": "hour"}
    copy = ChiClassifier.from_model(build_model(parse_rule_base(document.encode())))
    assert copy.explain(X) == model.explain(X)


def test_monotone_constraint_holds_for_unit_and_is_rejected_for_date():
    X, y, _ = generate_orders(600)
    model = AdditiveClassifier(monotone={"rate": {"fraud": 1}}).fit(X, y)
    rows = [X.row(0, named=True) | {"rate": f"{rate}%"} for rate in range(30)]
    assert (np.diff(model.predict_proba(rows)[:, 0]) >= 0).all()
    with pytest.raises(InputError, match="the date 'created_at'"):
        AdditiveClassifier(monotone={"created_at": {"fraud": 1}}).fit(X, y)


def test_transfer_reads_dates():
    X, y, _ = generate_orders(1200)
    adapted = AdditiveClassifier().fit(X[:800], y[:800]).transfer(X[800:1000], y[800:1000])
    assert adapted.score(X[1000:], y[1000:]) > 0.75


@pytest.mark.parametrize("zone", ["America/New_York", "Europe/London"])
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_instant_gets_same_answer_in_any_time_zone(zone, convert):
    times = pd.Series(pd.date_range("2023-01-01", periods=1500, freq="7h", tz=zone))
    X, y = pd.DataFrame({"at": times}), times.dt.hour < 6
    estimator = pickle.loads(pickle.dumps(AdditiveClassifier().fit(convert(X), y)))
    expected = estimator.predict_proba(X.assign(at=times.dt.tz_localize(None)))
    for other_zone in (zone, "UTC", "Asia/Kolkata"):
        converted = convert(X.assign(at=times.dt.tz_convert(other_zone)))
        np.testing.assert_array_equal(estimator.predict_proba(converted), expected)
        np.testing.assert_array_equal(estimator.predict_proba(converted[:50]), expected[:50])
    rule_base = format_rule_base(ChiClassifier().fit(convert(X), y).model_, "json", None)
    assert f'"time_zone": "{zone}"' in "".join(rule_base)


def test_open_date_range_reads_earlier_or_later():
    days = pd.DataFrame({"day": pd.date_range("2023-01-01", periods=300)})
    estimator = AdditiveClassifier().fit(days, np.arange(300) < 150)
    first, last = (item["reasons"][0]["text"] for item in estimator.explain(days.iloc[[0, -1]]))
    assert first.endswith("or earlier")
    assert last.endswith("or later")


def test_number_matches_code_of_most_frequent_width():
    X = pd.DataFrame({"code": ["00000", "01400", "07111", "000000"] * 30})
    estimator = AdditiveClassifier().fit(X, X["code"] == "00000")
    expected = estimator.predict_proba(X[:2])
    for codes in ([0, 1400], ["0", "1400"], ["0.0", "1400.0"]):
        np.testing.assert_array_equal(estimator.predict_proba({"code": codes}), expected)

"""Counterfactuals of trained models, checked by applying them to the caller's own columns."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier, AutoClassifier, InputError

rng = np.random.default_rng(0)
ROW_COUNT = 600
FRAME = pl.DataFrame(
    {
        "age": rng.integers(18, 80, ROW_COUNT),
        "ratio": rng.uniform(0, 1, ROW_COUNT),
        "income": [f"${value:,}" for value in rng.integers(500, 9000, ROW_COUNT)],
        "job": rng.choice(["clerk", "nurse", "none so far"], ROW_COUNT),
        "owner": rng.random(ROW_COUNT) < 0.5,
        "term": rng.choice([36, 60], ROW_COUNT),
        "applied": [date(2023, 1, 1) + timedelta(int(day)) for day in rng.integers(0, 500, 600)],
    }
)
_RISK = (
    FRAME["ratio"] * 3
    - FRAME["income"].str.replace_all("[$,]", "").cast(int) / 3000
    - FRAME["age"] / 30
    + (FRAME["job"] == "none so far") * 2.5
    - FRAME["owner"] * 2.5
    + (FRAME["term"] == 60) * 2.5
)
CLASSES = np.where(_RISK.to_numpy() > -0.5, "defaulted", "repaid")
ROWS = FRAME.head(150).to_dicts()


@pytest.fixture(scope="module")
def estimator():
    return AutoClassifier(max_conditions=3).fit(FRAME, CLASSES)


def apply_changes(estimator, rows, counterfactuals):
    """Check that each counterfactual changes the class as it says, and return the new values."""
    values_by_name = {}
    for row, counterfactual in zip(rows, counterfactuals, strict=True):
        if counterfactual:
            before, after = estimator.predict([row, row | counterfactual["changes"]])
            assert before != after == counterfactual["class"]
            for name, value in counterfactual["changes"].items():
                values_by_name.setdefault(name, []).append(value)
    return values_by_name


@pytest.mark.parametrize(
    ("name", "value_type"),
    [("age", int), ("ratio", float), ("income", int), ("job", str), ("owner", bool), ("term", int)],
)
def test_changes_keep_their_type_and_range(estimator, name, value_type):
    policy = {"immutable": [column for column in FRAME.columns if column != name]}
    rows = [row | {"income": int(row["income"][1:].replace(",", ""))} for row in ROWS]
    values = apply_changes(estimator, rows, estimator.find_counterfactuals(rows, policy))
    assert values.keys() == {name}
    assert set(map(type, values[name])) == {value_type}
    feature = next(item for item in estimator.model_.manifest.features if item.name == name)
    if feature.type == "continuous":
        assert all(feature.low <= value <= feature.high for value in values[name])
        assert all(len(repr(value)) <= 9 for value in values[name])
    else:
        assert set(values[name]) == set(FRAME[name])


def test_date_with_several_parts_is_immutable(estimator):
    policy = {"immutable": [column for column in FRAME.columns if column != "applied"]}
    assert estimator.find_counterfactuals(FRAME, policy) == [None] * ROW_COUNT


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([f"2024-03-0{day}" for day in range(1, 7)], ["2024-03-04", "2024-03-03"]),
        ([f"{hour}:30" for hour in range(7, 13)], ["10:00", "09:00"]),
    ],
)
def test_date_with_one_part_is_written_as_text(values, expected):
    frame = pl.DataFrame({"when": values * 20})
    estimator = AdditiveClassifier().fit(frame, [0, 0, 0, 1, 1, 1] * 20)
    counterfactuals = estimator.find_counterfactuals(frame[[0, 5]])
    assert apply_changes(estimator, frame[[0, 5]].to_dicts(), counterfactuals) == {"when": expected}


def test_policy_reads_a_column_that_the_model_does_not_use(estimator):
    policy = {
        "rules": [
            {"name": "embargo", "if": {"country": {"in": ["XA"]}}, "then": "decline"},
            {"name": "young", "if": {"age": {"lt": 21}}, "then": "decline"},
        ],
        "default": "approve",
    }
    rows = [ROWS[0] | {"age": 19, "country": country} for country in ("xa", "FR")]
    embargoed, young = estimator.find_counterfactuals(rows, policy)
    assert embargoed is None
    assert (young["changes"], young["decision"]) == ({"age": 21}, "approve")
    with pytest.raises(InputError, match="'country', which is absent"):
        estimator.find_counterfactuals(FRAME, policy)


def test_counterfactuals_follow_online_learning():
    estimator = AdditiveClassifier().partial_fit(FRAME, CLASSES)
    estimator.partial_fit(FRAME.with_columns(job=pl.lit("pilot")), ["unknown"] * ROW_COUNT)
    estimator.partial_fit(FRAME, CLASSES)
    policy = {"immutable": [column for column in FRAME.columns if column != "job"]}
    values = apply_changes(estimator, ROWS, estimator.find_counterfactuals(ROWS, policy))
    assert "pilot" in values["job"]


def test_row_without_values_has_no_counterfactual(estimator):
    empty, complete = estimator.find_counterfactuals([dict.fromkeys(FRAME.columns), ROWS[0]])
    assert empty is None
    assert complete["decision"] is None
    assert apply_changes(estimator, ROWS[:1], [complete])


def test_other_kinds_of_model_are_rejected():
    estimator = AutoClassifier(labels=3).fit([[0], [1], [9], [10]], list("aabb"))
    with pytest.raises(InputError, match="need an additive model"):
        estimator.find_counterfactuals([[1]])

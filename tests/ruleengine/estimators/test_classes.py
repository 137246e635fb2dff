"""The order and spelling of classes and categories in Python."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import get_scorer

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
    InputError,
)
from ruleengine.estimators.validation import cross_validate
from tests.support.datasets import (
    load_json_classifier,
    make_alarm_rule_base,
    make_grid_classifier,
    serialize_estimator,
)

ONLINE_ESTIMATORS = [AdditiveClassifier, ChiClassifier, ComplexFuzzyClassifier, HammingClassifier]
STATES = pl.DataFrame({"state": ["Ohio", "New York", "Texas"] * 40})
CLASSES = ["fraud", "ok", "ok"] * 40


@pytest.mark.parametrize("estimator_class", ONLINE_ESTIMATORS)
@pytest.mark.parametrize("method", ["partial_fit", "predict_then_learn"])
def test_classes_stay_sorted_when_first_class_sorts_last(estimator_class, method):
    rows = np.random.default_rng(0).normal(size=(1200, 2))
    rows[0, 0] = 3
    classes = (rows[:, 0] > 0).astype(int)
    model = estimator_class()
    getattr(model, method)(rows[:1], classes[:1])
    getattr(model, method)(rows[1:], classes[1:])
    for candidate in (model, pickle.loads(pickle.dumps(model))):
        assert candidate.classes_.tolist() == [0, 1]
        assert get_scorer("roc_auc")(candidate, rows, classes) > 0.95
        assert (
            candidate.classes_[candidate.predict_proba(rows).argmax(axis=1)]
            == candidate.predict(rows)
        ).mean() > 0.99


def test_classes_of_written_rule_base_are_sorted():
    model = load_json_classifier(make_alarm_rule_base())
    assert model.classes_.tolist() == ["alert", "ok"]
    assert model.predict_proba([[10, "north"]])[0] == pytest.approx([0.95, 0.05])


def test_score_requires_one_class_for_each_row():
    model = ChiClassifier().fit(STATES, CLASSES)
    assert model.score(STATES, [value.upper() for value in CLASSES]) == 1
    with pytest.raises(InputError, match="one class for each of the 120 rows"):
        model.score(STATES, ["ok"])
    with pytest.raises(InputError, match="sample_weight must hold a number for each"):
        model.score(STATES, CLASSES, [1])


@pytest.mark.parametrize("estimator_class", ONLINE_ESTIMATORS)
@pytest.mark.parametrize("row_count", [1, 3, 2400])
@pytest.mark.parametrize("container", [pl.DataFrame, pd.DataFrame, np.array, list])
def test_category_spelling_does_not_change_prediction(estimator_class, row_count, container):
    def make_table(values):
        column = (values * 800)[:row_count]
        is_frame = container in (pl.DataFrame, pd.DataFrame)
        return container({"state": column} if is_frame else [[value] for value in column])

    model = estimator_class().fit(STATES, CLASSES)
    expected = model.explain(make_table(["Ohio", "New York", "Texas"]))
    assert model.explain(make_table([" ohio", "NEW  YORK ", "texas."])) == expected


@pytest.mark.parametrize("estimator_class", ONLINE_ESTIMATORS)
def test_training_and_learning_merge_spellings(estimator_class):
    clean = estimator_class().fit(STATES, CLASSES)
    frame = pl.DataFrame({"state": ["OHIO ", *STATES["state"][1:]]})
    model = estimator_class().fit(frame, ["Fraud", *CLASSES[1:]])
    assert serialize_estimator(model) == serialize_estimator(clean)

    model.partial_fit([["ohio"], ["Utah"], ["utah "], ["Utah"]], ["FRAUD", "New", "New", " new"])
    assert model.classes_.tolist() == ["New", "fraud", "ok"]
    assert model.model_.manifest.features[0].categories == ("New York", "Ohio", "Texas", "Utah")


def test_short_codes_keep_their_case_in_training():
    model = make_grid_classifier().fit([["Aa"], ["aa"], ["AA"]], [0, 1, 2])
    assert model.predict([["aa"], ["AA"], ["Aa"]]).tolist() == [1, 2, 0]


def test_missing_tokens_are_missing_unless_they_are_categories():
    model = make_grid_classifier().fit(
        [["EU", 1], ["NA", 1], [None, 1]], ["europe", "america", "unknown"]
    )
    rows = [["NA", 1], ["?", 1], ["", 1], [None, 1]]
    assert model.predict(rows).tolist() == ["america", "unknown", "unknown", "unknown"]


def test_cross_validation_keeps_duplicate_rows_in_one_fold():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(rng.random((300, 6))).with_columns(y=rng.integers(0, 2, 300))
    doubled = pl.concat([frame, frame])
    evaluation = cross_validate(make_grid_classifier(), doubled.drop("y"), doubled["y"], 5)
    assert evaluation.rows == 600
    assert evaluation.accuracy < 0.6

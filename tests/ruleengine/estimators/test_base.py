import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ruleengine
from ruleengine import ChiClassifier, InputError
from tests.support.datasets import generate_mixed_data, make_grid_classifier

FRAME, CLASSES = generate_mixed_data(400)


@pytest.fixture(scope="module")
def model():
    return make_grid_classifier(3).fit(FRAME[:300], CLASSES[:300])


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.select(reversed(frame.columns)).with_columns(extra=pl.lit("x")),
        lambda frame: frame.cast({"colour": pl.Categorical, "count": pl.UInt8}),
        lambda frame: pd.DataFrame(frame.to_dicts()),
        lambda frame: pd.DataFrame(frame.to_dicts()).convert_dtypes(),
        lambda frame: pd.DataFrame(frame.to_dicts()).astype({"colour": "category"}),
        lambda frame: frame.to_dicts(),
        lambda frame: frame.rows(),
        lambda frame: np.array(frame.rows(), dtype=object),
    ],
)
def test_all_containers_give_same_predictions(model, convert):
    expected = model.predict_proba(FRAME)
    assert np.array_equal(model.predict_proba(convert(FRAME)), expected)
    trained = make_grid_classifier(3).fit(convert(FRAME[:300]), CLASSES[:300])
    assert (trained.predict(convert(FRAME[:300])) == model.predict(FRAME[:300])).mean() > 0.98


@pytest.mark.parametrize(
    "classes", [[1, 2], ["1", "2"], [False, True], [1.0, 2.0], [True, 1], [1, "1"], [1, 2**63 + 1]]
)
def test_class_types_survive_save_and_load(classes, tmp_path):
    ChiClassifier().fit([["a"], ["b"]], classes).save(tmp_path / "model")
    predictions = ruleengine.load(tmp_path / "model").explain([["a"], ["b"]])
    assert [repr(prediction["class"]) for prediction in predictions] == list(map(repr, classes))
    assert ruleengine.load(tmp_path / "model").predict([["a"], ["b"]]).tolist() == classes
    assert len(predictions[0]["probabilities"]) == 2


def test_masked_value_is_missing():
    model = ChiClassifier().fit(
        np.ma.masked_equal([[1, 0], [2, 0], [3, 0], [9, 0]], 9), list("aaab")
    )
    assert model.predict(np.ma.masked_equal([[1, 0]], 1)).tolist() == ["b"]


def test_fit_accepts_single_row_and_empty_column():
    model = ChiClassifier().fit([[1.5, None, "a"]], ["only"])
    assert model.predict([[7, 3, "b"]]).tolist() == ["only"]
    assert [feature.name for feature in model.model_.manifest.features] == ["x0", "x2"]


def test_estimator_works_in_pipeline_and_grid_search():
    pipeline = make_pipeline(StandardScaler(), ChiClassifier())
    search = GridSearchCV(pipeline, {"chiclassifier__labels": np.array([3, 5])})
    assert search.fit(*load_iris(return_X_y=True)).best_score_ > 0.9


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (FRAME.drop("size"), "no column 'size'"),
        (FRAME.drop("size").rows(), "X has 5 features"),
        (FRAME.with_columns(size=pl.lit("big")), "'size' must be a number, not 'big'"),
        (FRAME.with_columns(colour=7), "'colour' must be text"),
        (FRAME.with_columns(size=np.inf), "row 0: a value is infinite"),
        ([1, 2, 3], "must be a table"),
    ],
)
def test_predict_rejects_invalid_rows_with_cause(model, X, message):
    with pytest.raises(InputError, match=message):
        model.predict(X)


@pytest.mark.parametrize(
    ("settings", "X", "y", "message"),
    [
        ({"labels": 1}, [[1]], [0], "labels must be"),
        ({"t_norm": "max"}, [[1]], [0], "t_norm must be"),
        ({"categorical": ["nope"]}, [[1]], [0], "'nope', which is not a column"),
        ({"class_weight": {"z": 1}}, [[1]], [0], "'z', which is not a class"),
        ({"class_weight": {0: -1}}, [[1]], [0], "class_weight must be"),
        ({"ranges": [(2, 1)]}, [[1]], [0], "must be .low, high."),
        ({}, [[1], [np.inf], [2]], [0, 1, 1], "infinite"),
        ({}, [[1], ["x"], [2]], [0, 1, 1], "row 1, column 'x0': 'x' is not a plain number"),
        ({}, [[1], [2]], [0, None], "class of row 1 is missing"),
        ({}, [[1], [2]], [0.5, 1.5], "continuous"),
        ({}, [[1], [2]], [0], "one class for each"),
        ({}, np.empty((0, 2)), [], "no rows"),
    ],
)
def test_fit_rejects_invalid_input_with_cause(settings, X, y, message):
    with pytest.raises(InputError, match=message):
        ChiClassifier(**settings).fit(X, y)


def test_frame_with_integer_column_name_is_matched_by_name():
    frame = pd.DataFrame({"load": [0.0, 1, 9, 10], "2020": [9.0, 10, 0, 1]})
    model = ChiClassifier(labels=2, features="all").fit(frame, ["low", "low", "high", "high"])
    assert model.predict(pd.DataFrame({2020: [0.0], "load": [10.0]})).tolist() == ["high"]
    assert model.predict(pd.DataFrame([[10.0, 0.0]])).tolist() == ["high"]

"""Rows and columns without any value, as scikit-learn's ensembles and inspection tools create."""

import numpy as np
import pytest
from sklearn.ensemble import BaggingClassifier
from sklearn.inspection import permutation_importance

from ruleengine import ChiClassifier, InputError, create_estimator
from ruleengine.core.predictions import ALL_MISSING

METHODS = ("additive", "auto", "chi", "compact", "complex", "hamming")
X = np.random.default_rng(0).normal(size=(120, 2))
CLASSES = np.where(X.sum(axis=1) > np.quantile(X.sum(axis=1), 0.75), "rare", "common")
PRIOR = [0.75, 0.25]
EMPTY_ROW = [np.nan, np.nan]


@pytest.fixture(scope="module", params=METHODS)
def model(request):
    return create_estimator(request.param).fit(X, CLASSES)


@pytest.mark.parametrize("rows", [[EMPTY_ROW], [[None, None]], np.array([EMPTY_ROW, [2, 2]])])
def test_all_missing_row_gets_prior(model, rows):
    for _ in range(2):  # the second call for a single row uses bound kernels
        assert model.predict(rows)[0] == "common"
        assert model.predict_proba(rows)[0] == pytest.approx(PRIOR)
    assert model.score(rows, ["common", "rare"][: len(rows)]) == 1
    explanation = model.explain(rows)[0]
    assert explanation.pop("neighbourhood" if hasattr(model, "radius_") else "rule") is None
    assert explanation == {
        "class": "common",
        "confidence": pytest.approx(0.75),
        "covered": False,
        "probabilities": pytest.approx({"common": 0.75, "rare": 0.25}),
        "reasons": [],
    }
    assert "reasons" not in model.explain(rows, reasons=0)[0]


def test_all_missing_row_does_not_affect_other_rows(model):
    assert model.explain([EMPTY_ROW, *X[:3].tolist()])[1:] == model.explain(X[:3])
    for predict in (model.predict, model.explain):
        with pytest.raises(InputError, match="row 1: a value is infinite"):
            predict([EMPTY_ROW, [np.inf, np.inf]])


def test_model_still_flags_all_missing_row_for_service(model):
    rows = np.full((1, len(model.model_.manifest.features)), np.nan)
    assert model.model_.classify_rows(rows).predictions["class_index"] == ALL_MISSING


@pytest.mark.parametrize("method", ["additive", "chi", "complex", "hamming"])
def test_prior_follows_stream_in_sorted_class_order(method):
    model = create_estimator(method).partial_fit(X[CLASSES == "rare"], ["rare"] * 30)
    model.partial_fit(X[CLASSES == "common"], ["common"] * 90)
    assert model.predict_proba([EMPTY_ROW])[0] == pytest.approx(PRIOR)


@pytest.mark.parametrize("method", METHODS)
def test_prior_includes_class_weights(method):
    model = create_estimator(method).set_params(class_weight={"rare": 9}).fit(X, CLASSES)
    assert model.predict_proba([EMPTY_ROW])[0] == pytest.approx(PRIOR[::-1])


def test_all_missing_row_has_no_class_without_fallback():
    model = ChiClassifier(labels=3, fallback=None).fit(X, CLASSES)
    assert model.predict([EMPTY_ROW]).tolist() == [None]
    assert model.predict_proba([EMPTY_ROW])[0] == pytest.approx(PRIOR)


def test_permutation_importance_accepts_rows_that_become_all_missing(model):
    rows = X.copy()
    rows[::2, 0] = rows[1::2, 1] = np.nan
    result = permutation_importance(model, rows, CLASSES, n_repeats=2, random_state=0)
    assert np.isfinite(result.importances).all()


@pytest.mark.parametrize("method", METHODS)
def test_bagging_accepts_sparse_constant_and_empty_columns(method):
    rows = np.column_stack([X.sum(axis=1), np.ones(120), np.full((120, 2), np.nan)])
    rows[::10, 0] = np.nan
    rows[0, 3] = 1.0  # a bootstrap sample may omit the only value
    ensemble = BaggingClassifier(create_estimator(method), 12, max_features=1, random_state=0)
    ensemble.fit(rows, CLASSES)
    assert set(np.ravel(ensemble.estimators_features_)) == {0, 1, 2, 3}
    assert ensemble.predict_proba(rows).sum(axis=1) == pytest.approx(1)
    assert ensemble.score(rows, CLASSES) >= 0.75


@pytest.mark.parametrize("method", METHODS)
def test_fit_keeps_type_of_column_whose_values_have_no_weight(method):
    rows = [["red"], *[[None]] * 119]
    model = create_estimator(method).fit(rows, CLASSES, [0, *[1] * 119])
    assert model.predict([["red"], ["blue"], [None]]).tolist() == ["common"] * 3


@pytest.mark.parametrize("method", METHODS)
def test_fit_without_any_value_learns_prior(method):
    model = create_estimator(method).fit(np.full((120, 2), np.nan), CLASSES)
    assert model.predict([EMPTY_ROW, [1, 2.5]]).tolist() == ["common"] * 2
    assert model.predict_proba([EMPTY_ROW])[0] == pytest.approx(PRIOR)

"""What an additive model learns from a stream."""

import pickle
from functools import cache

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier
from tests.ruleengine.rules.test_label_order import (
    generate_data,
    generate_jobs,
    sort_in_batches,
)

METHODS = ["partial_fit", "predict_then_learn"]


@cache
def serialize_fitted(class_count, row_count):
    return pickle.dumps(AdditiveClassifier().fit(*generate_data(row_count, 0, class_count)))


def load_fitted(class_count=2, row_count=4000):
    return pickle.loads(serialize_fitted(class_count, row_count))


def compute_recalls(estimator, X, y):
    return [estimator.score(X[y == value], y[y == value]) for value in np.unique(y)]


@pytest.mark.parametrize("class_count", [2, 4])
def test_sorted_labels_cost_at_most_one_point(class_count):
    X, y = generate_data(4000, 1, class_count)
    test = generate_data(6000, 2, class_count)
    shuffled_accuracy = load_fitted(class_count).partial_fit(X, y).score(*test)
    orders = [
        np.argsort(-y, kind="stable"),
        *(sort_in_batches(y, size) for size in (4000, 1000, 100)),
    ]
    for order in orders:
        estimator = load_fitted(class_count).partial_fit(X[order], y[order])
        assert estimator.score(*test) >= shuffled_accuracy - 0.01


@pytest.mark.parametrize("batch_size", [50, 6000])
@pytest.mark.parametrize("sign", [1, -1])
def test_sorted_cold_start_keeps_both_classes(sign, batch_size):
    X, y = generate_data(6000, 1)
    estimator = AdditiveClassifier()
    for batch in np.argsort(sign * y, kind="stable").reshape(-1, batch_size):
        estimator.partial_fit(X[batch], y[batch])
    test = generate_data(4000, 2)
    assert min(compute_recalls(estimator, *test)) > 0.6
    assert estimator.score(*test) > 0.85


def test_new_class_in_one_pure_batch_is_learned_and_others_are_kept():
    X, y = generate_data(4000, 2)
    X_new = np.random.default_rng(3).normal([0, 0, 3], [1, 1, 0.5], (800, 3))
    estimator = load_fitted()
    accuracy_before = estimator.score(X, y)
    estimator.partial_fit(X_new[:400], np.full(400, 2))
    assert np.mean(estimator.predict(X_new[400:]) == 2) > 0.65
    assert estimator.score(X, y) > accuracy_before - 0.03


@pytest.mark.parametrize("permutation", [[1, 0], [1, 2, 3, 0], [3, 1, 2, 0]])
def test_permuted_classes_come_within_three_points_of_retraining(permutation):
    X, y = generate_data(5000, 1, len(permutation))
    X_test, y_test = generate_data(4000, 2, len(permutation))
    estimator = load_fitted(len(permutation))
    retrained_accuracy = estimator.score(X_test, y_test)  # up to the names of the classes
    estimator.partial_fit(X, np.take(permutation, y))
    assert estimator.score(X_test, np.take(permutation, y_test)) > retrained_accuracy - 0.03


@pytest.mark.parametrize("transform", [np.diag([1, -1, 1]), np.eye(3)[[2, 1, 0]]])
def test_moved_boundary_comes_within_three_points_of_retraining(transform):
    X, y = generate_data(5000, 1)
    X_test, y_test = generate_data(4000, 2)
    estimator = load_fitted(row_count=20_000)
    retrained_accuracy = estimator.score(X_test, y_test)  # up to the names of the features
    estimator.partial_fit(X @ transform, y)
    assert estimator.score(X_test @ transform, y_test) > retrained_accuracy - 0.03


@pytest.mark.parametrize(
    "feed", ["mistakes", "review queue", "predicted 0", "predicted 1", "one region", "mostly 1"]
)
def test_selective_feed_keeps_accuracy(feed):
    X, y = generate_data(20_000, 1)
    test = generate_data(4000, 2)
    estimator = load_fitted(row_count=20_000)
    accuracy_before, predicted = estimator.score(*test), estimator.predict(X)
    is_selected = {
        "mistakes": predicted != y,
        "review queue": (predicted != y) | (np.arange(len(y)) % 8 == 0),
        "predicted 0": predicted == 0,
        "predicted 1": predicted == 1,
        "one region": X[:, 0] > 0.5,
        "mostly 1": ((y == 1) | (np.arange(len(y)) % 20 == 0)) & (np.arange(len(y)) < 4000),
    }[feed]
    estimator.partial_fit(X[is_selected][:6000], y[is_selected][:6000])
    assert estimator.score(*test) > accuracy_before - 0.015


@pytest.mark.parametrize("method", METHODS)
def test_one_example_changes_at_most_half_a_percent(method):
    X, y = generate_jobs(8, 1)
    X_test, _ = generate_jobs(3000, 2)
    fitted = AdditiveClassifier().fit(*generate_jobs(6000, 0))
    content, before = pickle.dumps(fitted), fitted.predict(X_test)
    for row, class_value in zip(X.to_dicts(), y, strict=True):
        wrong_class = "low" if class_value == "high" else "high"
        anomalies = [{}, {"job": "pilot"}, {"age": 50.0}, {"age": None}]
        for example, new_class in [
            (row, "other"),
            *((row | cell, wrong_class) for cell in anomalies),
        ]:
            estimator = pickle.loads(content)
            getattr(estimator, method)([example], [new_class])
            assert np.mean(estimator.predict(X_test) != before) <= 0.005


def test_new_category_is_learned():
    estimator = AdditiveClassifier().fit(*generate_jobs(3000, 0))
    X, y = generate_jobs(2000, 1)
    is_pilot = np.arange(len(y)) % 5 == 0
    X = X.with_columns(job=pl.when(pl.Series(is_pilot)).then(pl.lit("pilot")).otherwise("job"))
    estimator.partial_fit(X, np.where(is_pilot, "low", y))
    assert np.mean(estimator.predict(X.filter(is_pilot)) == "low") > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_fit_on_two_rows_continues_as_a_stream(method):
    X, y = generate_data(4000, 1)
    estimator = AdditiveClassifier().fit(X[:2], [0, 1])
    for batch in np.arange(4000).reshape(-1, 200):
        getattr(estimator, method)(X[batch], y[batch])
    assert estimator.score(*generate_data(4000, 2)) > 0.87


@pytest.mark.parametrize("classes", [np.arange(1500) % 5, np.arange(1500) // 10 % 7])
def test_predict_then_learn_uses_label_order_only_with_automatic_forgetting(classes):
    X = np.random.default_rng(0).normal(size=(len(classes), 3))
    assert np.mean(AdditiveClassifier().predict_then_learn(X, classes) == classes) > 0.85
    assert np.mean(AdditiveClassifier(forgetting=0).predict_then_learn(X, classes) == classes) < 0.5


def test_partial_fit_removes_the_recency_correction():
    X, y = generate_data(3000, 1)
    order, test = np.argsort(y, kind="stable"), generate_data(3000, 2)
    estimator = load_fitted()
    estimator.predict_then_learn(X[order], y[order])
    assert estimator.score(*test) < 0.6
    assert estimator.partial_fit(X[:1], y[:1]).score(*test) > 0.88


def test_predict_then_learn_follows_rotating_boundary():
    X = np.random.default_rng(0).normal(size=(6000, 4))
    angles = np.arange(len(X)) / 300
    y = X[:, 0] * np.cos(angles) + X[:, 1] * np.sin(angles) > 0
    assert np.mean(AdditiveClassifier().predict_then_learn(X, y) == y) > 0.88


def test_cold_start_finds_an_interacting_pair_among_many_features():
    X = np.random.default_rng(0).normal(size=(5000, 20))
    y = (X[:, 3] > 0) != (X[:, 17] > 0)
    for max_conditions, is_learned in ((1, False), (2, True)):
        estimator = AdditiveClassifier(max_conditions).partial_fit(X[:4000], y[:4000])
        assert (estimator.score(X[4000:], y[4000:]) > 0.85) == is_learned


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_cold_start_is_independent_of_feature_scale(scale):
    X, y = generate_data(2000, 1)
    assert np.mean(AdditiveClassifier().predict_then_learn(scale * X, y) == y) > 0.85


def test_numeric_forgetting_trusts_a_run_of_one_class():
    X, y = generate_data(500, 1)
    for forgetting, is_followed in ((0.1, True), (0, False), ("auto", False)):
        estimator = AdditiveClassifier(forgetting=forgetting).fit(X, y)
        estimator.partial_fit(X, np.ones_like(y))
        assert (estimator.predict(X).mean() > 0.9) == is_followed


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("weight", [0, 1e-9])
def test_negligible_weights_change_nothing(method, weight):
    X, y = generate_data(1000, 1)
    estimator = load_fitted()
    before = estimator.predict_proba(X)
    getattr(estimator, method)(X, 1 - y, sample_weight=np.full(len(y), weight))
    assert estimator.predict_proba(X) == pytest.approx(before, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_only_relative_weights_matter(scale):
    X, y = generate_data(1500, 1)
    weights = 1.0 + 3 * y
    expected, actual = (
        AdditiveClassifier().partial_fit(X, y, sample_weight=factor * weights).predict_proba(X)
        for factor in (1, scale)
    )
    assert actual == pytest.approx(expected, abs=1e-6)


def test_one_huge_weight_does_not_stop_learning():
    X, y = generate_data(3000, 1)
    estimator = load_fitted().partial_fit(X[:1], 1 - y[:1], sample_weight=[1e12])
    assert estimator.partial_fit(X, 1 - y).score(X, 1 - y) > 0.87


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("class_weight", [{1: 8}, "balanced"])
def test_class_weights_apply_from_a_cold_start(method, class_weight):
    X, y = generate_data(5000, 1)
    recalls = []
    for weights in (None, class_weight):
        estimator = AdditiveClassifier(class_weight=weights)
        getattr(estimator, method)(X, y)
        recalls.append(compute_recalls(estimator, X, y)[1])
    assert recalls[1] > recalls[0] + 0.04


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_fitted", [False, True])
def test_monotone_constraint_holds_after_every_update(method, is_fitted):
    X, y = generate_data(1500, 1, 4)
    estimator = AdditiveClassifier(monotone={0: {2: 1}, "x1": {"0": -1}})
    if is_fitted:
        estimator.fit(X[y < 3], y[y < 3])
    y[700:] = 3 - y[700:]  # against the constraints, and a change of concept
    grid = np.repeat(X[:20, np.newaxis], 30, axis=1)
    for batch in np.array_split(
        np.r_[np.argsort(y[:300]), 300 : len(y)], [1, 5, *range(99, 1500, 200)]
    ):
        getattr(estimator, method)(X[batch], y[batch])
        for feature_index, class_value, direction in ((0, 2, 1), (1, 0, -1)):
            rows = grid.copy()
            rows[:, :, feature_index] = np.linspace(-4, 4, 30)
            column = estimator.classes_.tolist().index(class_value)
            probabilities = estimator.predict_proba(rows.reshape(-1, 3))[:, column].reshape(20, 30)
            assert (direction * np.diff(probabilities)).min() >= -1e-12


def test_cold_start_accepts_constraint_on_boolean_of_which_one_value_has_occurred():
    estimator = AdditiveClassifier(monotone={"flag": {"yes": 1}})
    for flag in [True, False] * 10:
        estimator.partial_fit([{"flag": flag}], ["no" if flag else "yes"])
    low, high = estimator.predict_proba([{"flag": False}, {"flag": True}])[:, 1]
    assert high >= low - 1e-12

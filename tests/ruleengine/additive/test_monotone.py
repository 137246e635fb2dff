"""Monotone constraints, from the projection kernel to the trained model."""

import numpy as np
import polars as pl
import pytest

from ruleengine import AdditiveClassifier, InputError
from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.monotone import ClassColumns, enforce_constraints
from ruleengine.additive.training import folds
from tests.support.additive import make_random_model, make_random_rows

TOLERANCE = 1e-12


def generate_wavy_data(row_count, class_count):
    """Return data in which the class is not monotone in `a`, `b` or `bit`, and they interact."""
    rng = np.random.default_rng(class_count)
    a, b, c = rng.uniform(-3, 3, (3, row_count))
    bit = rng.integers(2, size=row_count)
    scores = a + np.sin(3 * a) * 2 + a * c - b + a * b / 2 + bit * c + rng.normal(size=row_count)
    y = np.digitize(scores, np.quantile(scores, np.arange(1, class_count) / class_count))
    return pl.DataFrame({"a": a, "b": b, "c": c, "bit": bit, "flag": bit != (c > 2)}), y


def compute_min_change(estimator, X, name, class_index, direction):
    """Return the smallest change of the probability, times `direction`, as `name` rises."""
    values = {"bit": [0, 1], "flag": [False, True]}.get(name, np.linspace(-4, 4, 97).tolist())
    probabilities = [
        estimator.predict_proba(X.with_columns(pl.lit(value).alias(name)))[:, class_index]
        for value in values
    ]
    return (direction * np.diff(probabilities, axis=0)).min()


@pytest.mark.parametrize(
    ("class_count", "constraints"),
    [
        (2, [(0, 0, 1), (1, 1, 1), (2, 1, -1)]),
        (4, [(0, 2, 1), (1, 2, -1)]),
        (4, [(0, 0, 1), (0, 3, -1), (1, 1, 1), (2, 3, 1)]),
    ],
)
def test_projection_makes_random_model_monotone_and_is_idempotent(class_count, constraints):
    model = make_random_model(1, class_count, constraints)
    state, columns = model.state, ClassColumns(0, 1, class_count, 0)
    contributions = state.values[:, CONTRIBUTION_COLUMNS].copy()
    enforce_constraints(contributions, columns, state.layout.chains)
    state.values[:, CONTRIBUTION_COLUMNS] = contributions
    state.refresh_entries(slice(None))
    rows = make_random_rows(model.manifest, 100, 1)
    for feature_index, class_index, direction in constraints:
        probabilities = []
        for value in np.linspace(-600, 600, 150):
            rows[:, feature_index] = value
            probabilities.append(model.classify_rows(rows, probabilities=True).probabilities)
        changes = direction * np.diff(probabilities, axis=0)[:, :, class_index]
        assert changes.min() > -TOLERANCE
        assert changes.max() > 1e-6
    enforce_constraints(contributions, columns, state.layout.chains)
    assert contributions == pytest.approx(state.values[:, CONTRIBUTION_COLUMNS], abs=TOLERANCE)


@pytest.mark.parametrize("max_boosting_rows", [10_000, 500], ids=["boosted", "refined"])
@pytest.mark.parametrize(
    ("class_count", "monotone"),
    [
        (2, {"a": {1: 1}, "b": {0: 1}, "bit": {1: 1}, "flag": {1: -1}}),
        (3, {"a": {2: 1, 0: -1}, "b": {1: -1}, "bit": {2: 1}}),
    ],
)
def test_constraints_hold_after_fit_update_and_transfer(
    class_count, monotone, max_boosting_rows, monkeypatch
):
    monkeypatch.setattr(folds, "_MAX_ROWS", max_boosting_rows)
    X, y = generate_wavy_data(3000, class_count)
    estimator = AdditiveClassifier(monotone=monotone).fit(X[:2000], y[:2000])
    assert estimator.score(X[2000:], y[2000:]) > 0.3 + 0.9 / class_count
    assert any(len(table.axes) == 3 for table in estimator.model_.state.settings.tables)

    def assert_monotone(candidate):
        for name, directions in monotone.items():
            for constraint in directions.items():
                assert compute_min_change(candidate, X[-200:], name, *constraint) > -TOLERANCE

    assert_monotone(estimator)
    assert_monotone(estimator.transfer(X[2000:2100], y[2000:2100] // 2))
    assert_monotone(estimator.partial_fit(X[2000:], class_count - y[2000:]))  # with a new class


def test_unconstrained_model_is_not_monotone():
    X, y = generate_wavy_data(2000, 2)
    assert compute_min_change(AdditiveClassifier().fit(X, y), X[:200], "a", 1, 1) < -0.01


@pytest.mark.parametrize(
    ("monotone", "message"),
    [
        ({"age": {1: 1}}, "monotone lists 'age', which is not a column"),
        ({"a": {"paid": 1}}, "monotone names 'paid', which is not a class"),
        ({"a": {1: 2}}, "monotone must be a dictionary like"),
        ({"a": 1}, "monotone must be a dictionary like"),
        ({"a": {0: 1, 1: 1}}, "one class that rises with 'a' and another that falls"),
        ({"city": {1: 1}}, "'city', whose categories have no order"),
    ],
)
def test_invalid_constraint_names_its_cause(monotone, message):
    X, y = generate_wavy_data(99, 2)
    X = X.with_columns(city=pl.Series(["Lyon", "Graz", "Pune"] * 33))
    with pytest.raises(InputError, match=message):
        AdditiveClassifier(monotone=monotone).fit(X, y)

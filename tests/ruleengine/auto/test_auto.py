"""The choice between an additive model and Chi's rule base."""

import numpy as np
import polars as pl
import pytest

import ruleengine
from ruleengine import AdditiveClassifier, AutoClassifier, ChiClassifier, InputError, fit_in_parts
from tests.support.datasets import generate_mixed_data, serialize_estimator

FRAME, CLASSES = generate_mixed_data(400)


def generate_parity_data(row_count):
    """Return classes that depend on four features jointly, and on no three of them."""
    rng = np.random.default_rng(0)
    bits = rng.integers(2, size=(row_count, 4))
    return pl.DataFrame(bits + rng.normal(0, 0.1, bits.shape)), bits.sum(axis=1) % 2


def test_additive_model_is_preferred():
    estimator = AutoClassifier().fit(FRAME, CLASSES)
    assert estimator.method_ == "additive"
    expected = serialize_estimator(AdditiveClassifier().fit(FRAME, CLASSES))
    assert serialize_estimator(estimator) == expected


def test_chi_is_selected_where_clearly_better(tmp_path):
    X, y = generate_parity_data(3000)
    estimator = AutoClassifier().fit(X[:2000], y[:2000])
    assert estimator.method_ == "chi"
    assert estimator.score(X[2000:], y[2000:]) > 0.95
    estimator.save(tmp_path / "model")
    assert type(ruleengine.load(tmp_path / "model")) is ChiClassifier

    X[:2000].with_columns(label=y[:2000]).write_parquet(tmp_path / "rows.parquet")
    in_parts = fit_in_parts(AutoClassifier(), tmp_path / "rows.parquet", "label", sample_rows=1500)
    assert in_parts.method_ == "chi"
    assert in_parts.score(X[2000:], y[2000:]) > 0.95


@pytest.mark.parametrize(
    ("estimator_class", "params"),
    [
        (ChiClassifier, {"labels": 3}),
        (ChiClassifier, {"fallback": None, "class_weight": "balanced"}),
        (ChiClassifier, {"ranges": {"size": (0, 100)}}),
        (AdditiveClassifier, {"max_conditions": 3}),
        (AdditiveClassifier, {"monotone": {"size": {"big": 1}}, "forgetting": 0.1}),
        (
            AdditiveClassifier,
            {"max_conditions": 2, "random_state": 1, "categorical": np.array(["count"])},
        ),
    ],
)
@pytest.mark.parametrize("method_name", ["fit", "partial_fit"])
def test_exclusive_parameter_selects_its_method(estimator_class, params, method_name):
    actual, expected = (
        getattr(cls(**params), method_name)(FRAME, CLASSES)
        for cls in (AutoClassifier, estimator_class)
    )
    assert serialize_estimator(actual) == serialize_estimator(expected)


def test_seed_selects_no_method():
    X, y = generate_parity_data(2000)
    assert AutoClassifier(random_state=7).fit(X, y).method_ == "chi"
    assert AutoClassifier(labels=3, random_state=7).fit(FRAME, CLASSES).method_ == "chi"


def test_conflicting_parameters_are_named():
    with pytest.raises(InputError, match=r"`labels` applies only to .* chi, and `max_conditions`"):
        AutoClassifier(labels=3, max_conditions=2).fit(FRAME, CLASSES)


def test_cold_start_is_additive():
    assert AutoClassifier().partial_fit(FRAME, CLASSES).method_ == "additive"


def test_estimators_have_every_member_of_chi():
    members = {name for name in dir(ChiClassifier) if not name.startswith("_")}
    assert members <= set(dir(AdditiveClassifier)) & set(dir(AutoClassifier))
    for estimator_class in (AdditiveClassifier, ChiClassifier):
        assert estimator_class().get_params().keys() <= AutoClassifier().get_params().keys()

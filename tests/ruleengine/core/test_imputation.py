"""Missing values and unexpected numbers, for every method."""

import io

import numpy as np
import polars as pl
import pytest

from ruleengine import (
    AdditiveClassifier,
    ChiClassifier,
    CompactClassifier,
    ComplexFuzzyClassifier,
    HammingClassifier,
)
from ruleengine.core.features import CategoricalFeature, ContinuousFeature
from ruleengine.core.imputation import Imputer
from ruleengine.core.manifest import Manifest
from ruleengine.core.persistence import read_model
from ruleengine.core.predictions import PredictionBatch
from ruleengine.preprocessing.schema_extension import encode_examples
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    load_json_classifier,
    serialize_estimator,
)

IMPUTING_METHODS = [*CHI_FAMILIES, "compact", "complex"]
ESTIMATORS = {
    "additive": AdditiveClassifier,
    "chi": ChiClassifier,
    "compact": CompactClassifier,
    "complex": ComplexFuzzyClassifier,
    "hamming": HammingClassifier,
}


def generate_loans(row_count, seed=0):
    """A rare large gain decides the class, so a null that matched every label would too."""
    rng = np.random.default_rng(seed)
    gain = np.where(rng.random(row_count) < 0.12, rng.uniform(5000, 9000, row_count), 0.0)
    age = rng.uniform(18, 80, row_count).round(1)
    job = rng.choice(["clerk", "nurse", "judge"], row_count, p=[0.6, 0.25, 0.15])
    is_rich = (gain > 0) | ((job == "judge") & (age + rng.normal(0, 5, row_count) > 35))
    return pl.DataFrame({"gain": gain, "age": age, "job": job}), np.where(is_rich, "rich", "poor")


X, Y = generate_loans(1500)
X_TEST, Y_TEST = generate_loans(500, seed=1)
TYPICAL_VALUES = {"gain": 0.0, "age": np.sort(X["age"])[749], "job": "clerk"}


def fit_method(method, X=X, y=Y):
    return (
        fit_chi_family(method, X, y) if method in CHI_FAMILIES else ESTIMATORS[method]().fit(X, y)
    )


def set_column(frame, name, value):
    return frame.with_columns(pl.lit(value, frame[name].dtype).alias(name))


def learn_examples(estimator, frame, classes):
    """As `/learn` does, which also works for a compact model."""
    model = estimator.model_.to_online_model()
    columns = [frame[name] for name in model.manifest.feature_names]
    model.prepare_change(
        model.compute_update(encode_examples(model.manifest, columns, np.array(classes))).change
    )()
    return estimator.from_model(model)


def edit_rules(estimator, *edits):
    model = estimator.model_.to_online_model()
    model.prepare_change(model.compute_edit(edits))()
    return estimator.from_model(model)


@pytest.mark.parametrize("method", IMPUTING_METHODS)
def test_null_predicts_as_median_or_mode_before_and_after_learning(method):
    model = fit_method(method)
    for name in model.model_.manifest.feature_names:
        nulls = set_column(X_TEST, name, None)
        typical = set_column(X_TEST, name, TYPICAL_VALUES[name])
        assert (model.predict_proba(nulls) == model.predict_proba(typical)).all()
        model = learn_examples(model, nulls[:1], ["rich"])
        assert (model.predict_proba(nulls) == model.predict_proba(typical)).all()
        for prediction in model.explain(nulls[:50]) + model.explain(nulls[:1]):
            rule = prediction["rule"]
            assert prediction["imputed"] == [name]
            failed_conditions = [
                text for text in rule.get("failed", []) if text.startswith(f"{name} is")
            ]
            assert rule["text"].count(f"{name} is") == len(failed_conditions)
        assert not any("imputed" in prediction for prediction in model.explain(typical[:50]))


def test_explanation_lists_condition_that_only_imputed_value_meets():
    model = fit_method("ranges")
    row = {"gain": None, "age": 30, "job": "clerk"}
    (with_null,) = model.explain([row])
    (with_zero,) = model.explain([row | {"gain": 0}])
    (assumed,) = with_null["rule"]["assumed"]
    assert assumed.startswith("gain is about")
    assert assumed in with_zero["rule"]["text"]
    assert with_null["rule"]["id"] == with_zero["rule"]["id"]
    assert with_null["rule"]["unknown"] == ["gain"]


def test_hamming_model_marginalizes_null_and_reports_it():
    model = fit_method("hamming")
    for name in model.model_.manifest.feature_names:
        nulls = set_column(X_TEST, name, None)
        typical = set_column(X_TEST, name, TYPICAL_VALUES[name])
        assert model.score(nulls, Y_TEST) >= model.score(typical, Y_TEST) - 0.01
        (prediction,) = model.explain(nulls[:1])
        assert prediction["imputed"] == [name]


@pytest.mark.parametrize(("null_count", "is_term"), [(1, False), (74, False), (75, True)])
def test_missing_becomes_term_only_with_enough_training_rows(null_count, is_term):
    age = pl.when(pl.row_index() >= null_count).then("age").alias("age")
    model = ChiClassifier(features="all", labels=5).fit(X.with_columns(age), Y)
    (prediction,) = model.explain(set_column(X_TEST[:1], "age", None))
    assert ("age is missing" in prediction["rule"]["text"]) == is_term
    assert ("imputed" not in prediction) == is_term


def test_all_null_row_requires_nulls_in_training():
    frame = X.select("gain", note=pl.lit("same"))
    row = [{"gain": None, "note": "same"}]
    assert not ChiClassifier().fit(frame, Y).explain(row)[0]["covered"]
    frame = frame.with_columns(pl.when(pl.row_index() > 0).then("gain").alias("gain"))
    assert ChiClassifier().fit(frame, Y).predict(row) == ["poor"]


@pytest.mark.parametrize("method", ["ranges", "cells", "grid", "compact"])
@pytest.mark.parametrize("is_reloaded", [False, True])
def test_imputed_value_does_not_meet_condition_of_pinned_rule(method, is_reloaded):
    rows = X_TEST.filter(pl.col("gain") == 0)[:100]
    nulls = set_column(rows, "job", None)
    expected = fit_method(method)
    model = edit_rules(fit_method(method), {"if": {"job": "clerk"}, "then": "rich"})
    if is_reloaded:
        model = model.from_model(read_model(io.BytesIO(serialize_estimator(model))))
    assert (model.predict(set_column(rows, "job", "clerk")) == "rich").mean() > 0.9
    assert (model.predict_proba(nulls) == expected.predict_proba(nulls)).all()
    for row in nulls[:3].to_dicts():  # the second call binds the kernel
        assert model.explain([row], reasons=0) == expected.explain([row], reasons=0)
    if method != "compact":
        predicted = model.predict_then_learn(nulls[:1], ["poor"])
        assert predicted == expected.predict(nulls[:1])


@pytest.mark.parametrize("method", ["ranges", "cells", "grid"])
def test_pinned_rule_on_missing_value_leaves_other_nulls_imputed(method):
    edit = {"if": {"age": None, "job": "nurse"}, "then": "rich"}
    model = edit_rules(fit_method(method), edit)
    expected = fit_method(method)
    nulls = set_column(X_TEST.filter(pl.col("gain") == 0), "age", None)
    is_nurse = (nulls["job"] == "nurse").to_numpy()
    assert (model.predict(nulls.filter(is_nurse)) == "rich").all()
    assert (model.predict(nulls) == expected.predict(nulls))[~is_nurse].all()


def test_pinned_negated_list_matches_number_that_is_rounded_to_its_member():
    features = [{"name": "load", "labels": {"low": 0, "high": 10}}]
    features += [{"name": "level", "categories": [0, 1], "ordinal": True, "impute": 1}]
    rules = [
        {"if": {"load": "high"}, "then": "ok", "weight": 0.5},
        {"if": {"level": {"not": [1]}}, "then": "alert", "edited": True},
    ]
    model = load_json_classifier({"features": features, "classes": ["ok", "alert"], "rules": rules})
    assert model.predict([[10, 0.9], [10, 1], [10, None]]).tolist() == ["alert", "ok", "ok"]


def test_written_rule_base_may_declare_imputed_value():
    features = [{"name": "load", "labels": {"low": 0, "high": 10}, "impute": 1}]
    features += [{"name": "region", "categories": ["north"]}]
    rules = [{"if": {"load": "low"}, "then": "ok"}, {"if": {"load": "high"}, "then": "alert"}]
    model = load_json_classifier({"features": features, "classes": ["ok", "alert"], "rules": rules})
    (prediction,) = model.explain([[None, "north"]])
    assert (prediction["class"], prediction["covered"], prediction["imputed"]) == (
        "ok",
        True,
        ["load"],
    )


def test_transfer_moves_imputed_value():
    model = fit_method("ranges").transfer(X_TEST.with_columns(pl.col("age") * 12), Y_TEST)
    age = next(feature for feature in model.model_.manifest.features if feature.name == "age")
    assert age.impute == pytest.approx(12 * TYPICAL_VALUES["age"], rel=0.15)


def generate_measurements(row_count, seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(row_count, 3))
    return rows, rows.sum(axis=1) + rng.normal(size=row_count) / 2 > 0


@pytest.mark.parametrize("method", ["additive", "chi", "complex", "hamming"])
@pytest.mark.parametrize("first_rows", [[[-0.5, -1.1, 0.2], [0.9, 0.4, 1.3]], [[0] * 3, [1] * 3]])
def test_model_fitted_on_two_rows_learns_continuous_stream(method, first_rows):
    stream = generate_measurements(3000, 0)
    held_out = generate_measurements(1000, 1)
    model = ESTIMATORS[method]().fit(first_rows, [False, True]).partial_fit(*stream)
    assert all(isinstance(feature, ContinuousFeature) for feature in model.model_.manifest.features)
    assert model.score(*held_out) > ESTIMATORS[method]().fit(*stream).score(*held_out) - 0.03


@pytest.mark.parametrize("method", ESTIMATORS)
def test_two_valued_column_reads_other_numbers_as_nearer_value(method):
    rows, classes = generate_measurements(600, 0)
    two_valued = np.where(rows > 0, 0.7, -0.7)
    model = ESTIMATORS[method]().fit(two_valued, classes)
    assert model.explain(two_valued.astype(np.float32)) == model.explain(two_valued)
    assert (model.predict_proba(rows) == model.predict_proba(two_valued)).all()
    assert model.explain([[0.6, 0.7, 0.7]])[0]["novel"] == ["x0"]

    model = learn_examples(model, pl.DataFrame(rows, ["x0", "x1", "x2"]), classes)
    assert {len(feature.categories) for feature in model.model_.manifest.features} == {2}
    assert (model.predict(rows) == model.predict(two_valued)).all()


def test_listed_fractional_categories_survive_single_precision():
    rows = np.tile([[0.1], [0.2], [0.3]], (20, 1))
    classes = list("abc") * 20
    model = ChiClassifier(categorical=[0]).fit(rows, classes)
    assert model.explain(rows.astype(np.float32)) == model.explain(rows)
    model.partial_fit(np.float32([[0.1], [0.5]]), ["a", "b"])
    assert model.model_.manifest.features[0].categories == (0.1, 0.2, 0.3, 0.5)


def substitute_reference(feature, value):
    """Return the value that the model reads, and whether that is an assumption."""
    if np.isnan(value):
        return (value, False) if feature.impute is None else (feature.impute, True)
    if isinstance(feature, ContinuousFeature) or np.isinf(value):
        return value, False
    nearest = min(sorted(feature.categories), key=lambda category: abs(category - value))
    if np.float32(nearest) == np.float32(value):
        return nearest, False
    return (nearest, True) if feature.ordinal else (value, False)


@pytest.mark.parametrize("seed", range(20))
def test_substitution_kernel_matches_reference(seed):
    rng = np.random.default_rng(seed)
    features = []
    for index in range(rng.integers(2, 12)):
        categories = (rng.permutation(9)[: rng.integers(1, 6)] + 0.1).tolist()
        options = {"name": f"x{index}", "impute": categories[0] if rng.random() < 0.6 else None}
        if rng.random() < 0.3:
            features.append(ContinuousFeature.from_range("x", 0.0, 9.0, False).copy_with(**options))
        else:
            features.append(
                CategoricalFeature(categories=categories, ordinal=rng.random() < 0.5, **options)
            )
    values = [*np.arange(9) + 0.1, *np.float32(np.arange(9) + 0.1), 4.4, -7.0, np.nan, np.inf]
    rows = rng.choice(values, (40, len(features)))
    rows = rows[~np.isnan(rows).all(axis=1)]
    pairs = [list(map(substitute_reference, features, row, strict=True)) for row in rows]
    expected_rows, expected_mask = np.moveaxis(np.array(pairs), 2, 0)

    imputer = Imputer(Manifest(kind="", features=features, classes=()))
    substitution = imputer.compute_substitution(rows)
    np.testing.assert_array_equal(substitution.mask if substitution else False, expected_mask)
    for row, expected in zip(rows[:, np.newaxis], expected_rows, strict=True):
        np.testing.assert_array_equal(imputer.transform_rows(row)[0], expected)

    bound_row_arrays = []
    batch = PredictionBatch.allocate_buffers(rows, 0, probabilities=False, novel=False)
    imputer.bind_buffers(
        lambda bound_rows, _: lambda: bound_row_arrays.append(bound_rows), None, rows, batch
    )()
    np.testing.assert_array_equal(bound_row_arrays[0], expected_rows)

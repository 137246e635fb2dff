"""Batch training of additive models."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, roc_auc_score

from ruleengine import AdditiveClassifier, fit_in_parts
from ruleengine.additive.entries import CONTRIBUTION_COLUMNS
from ruleengine.additive.kernels.layout import SUPPORT
from ruleengine.additive.settings import AdditiveSettings
from ruleengine.additive.state import build_state
from ruleengine.additive.training.assembly import assemble_state
from ruleengine.additive.training.booster import Booster
from ruleengine.additive.training.calibration import fit_calibration
from ruleengine.additive.training.components import ComponentFactory
from ruleengine.additive.training.purification import purify_tables
from ruleengine.additive.training.statistics import compute_table_scores
from ruleengine.metrics.scores import compute_calibration_error
from tests.support.additive import make_random_model, make_random_rows
from tests.support.datasets import serialize_estimator


def generate_logistic_data(row_count, seed=0):
    """Return features, classes and true probabilities, with a pair, a triple and a gap."""
    rng = np.random.default_rng(seed)
    a, b, c, noise = rng.normal(size=(4, row_count))
    region = rng.choice(["north", "south", "west"], row_count)
    is_missing = rng.random(row_count) < 0.1
    log_odds = np.sin(2 * a) + b * (region == "west") * 2 + np.sign(a * b * c)
    probabilities = expit(log_odds + 2 * is_missing)
    gaps = pl.Series(np.where(is_missing, np.nan, rng.random(row_count))).fill_nan(None)
    X = pl.DataFrame({"a": a, "b": b, "c": c, "noise": noise, "region": region, "gaps": gaps})
    return X, (rng.random(row_count) < probabilities).astype(int), probabilities


@pytest.fixture(scope="module")
def fitted():
    X, y, _ = generate_logistic_data(8000)
    return AdditiveClassifier().fit(X, y)


def test_loss_is_near_optimal_and_probabilities_are_calibrated(fitted):
    X, y, true_probabilities = generate_logistic_data(20_000, seed=1)
    probabilities = fitted.predict_proba(X)
    assert log_loss(y, probabilities) < log_loss(y, true_probabilities) + 0.035
    is_correct = probabilities.argmax(axis=1) == y
    assert compute_calibration_error(probabilities.max(axis=1), is_correct) < 0.02
    assert fitted.held_out_["accuracy"] == pytest.approx(is_correct.mean(), abs=0.02)
    assert fitted.feature_importances_.argmin() == X.columns.index("noise")


def test_tables_are_centered_on_training_rows(fitted):
    state = fitted.model_.state
    rows = fitted._encode_input(generate_logistic_data(8000)[0])
    scores = compute_table_scores(state.layout, rows, state.values[:, CONTRIBUTION_COLUMNS])
    assert scores[:, 1:].mean(axis=0) == pytest.approx(0, abs=1e-9)
    assert np.add.reduceat(
        state.values[:, SUPPORT], state.layout.tables.tables["start"]
    ) == pytest.approx(8000)


def test_purification_preserves_scores_and_removes_main_effects_from_pairs(fitted):
    model = fitted.model_
    state = build_state(model.manifest, model.state.settings, model.state.get_stored_entries())
    rows = fitted._encode_input(generate_logistic_data(300, seed=2)[0])
    contributions = state.values[:, CONTRIBUTION_COLUMNS]
    contributions += np.random.default_rng(0).normal(size=contributions.shape)
    expected = compute_table_scores(state.layout, rows, contributions).sum(axis=1)
    purify_tables(state)
    assert compute_table_scores(state.layout, rows, contributions).sum(axis=1) == pytest.approx(
        expected
    )
    for table_index, shape in enumerate(state.layout.shapes):
        if len(shape) == 2:
            values = state.values[state.layout.get_entry_range(table_index)]
            weighted = (values[:, SUPPORT] * values[:, CONTRIBUTION_COLUMNS][:, 0]).reshape(shape)
            for axis in (0, 1):
                assert abs(weighted.sum(axis)).sum() < 0.01 * values[:, SUPPORT].sum()


@pytest.mark.parametrize("class_count", [2, 5])
def test_boosted_scores_equal_scores_of_assembled_model(class_count):
    manifest = make_random_model(0, class_count).manifest
    rows = make_random_rows(manifest, 512, 0)
    rng = np.random.default_rng(0)
    factory = ComponentFactory(manifest.features, rows, ())
    components = [
        factory.create_dense(indices) for indices in ([1], [4], [0, 1], [1, 5], [0, 1, 2])
    ]
    components.append(factory.create_sparse([4, 5]))
    intercepts = np.zeros(class_count)
    booster = Booster(
        rng.integers(class_count, size=512),
        np.ones(512),
        np.zeros(512, np.uint8),
        factory.fractions,
        model_count=1,
        holds_out=False,
        intercepts=intercepts,
        rng=rng,
    )
    booster.restart(components)
    initial_loss = booster.compute_loss()
    booster.run_steps(np.arange(120) % len(components))
    assert booster.compute_loss() < 0.95 * initial_loss
    contributions = list(map(booster.get_contributions, range(len(components))))
    state = assemble_state(manifest, AdditiveSettings(), components, contributions, intercepts)
    scores = compute_table_scores(state.layout, rows, state.values[:, CONTRIBUTION_COLUMNS])
    assert booster.get_held_out_scores() == pytest.approx(scores.sum(axis=1), abs=1e-4)


def test_calibration_recovers_scale_and_intercepts():
    rng = np.random.default_rng(0)
    scores, intercepts = rng.normal(size=(30_000, 3)), np.array([0.5, 0, -0.5])
    y = (1.5 * scores + intercepts + rng.gumbel(size=scores.shape)).argmax(axis=1)
    scale, fitted_intercepts = fit_calibration(scores, np.zeros(3), y, np.ones(len(y)))
    assert scale == pytest.approx(1.5, abs=0.05)
    assert softmax(fitted_intercepts) == pytest.approx(softmax(intercepts), abs=0.01)


@pytest.mark.parametrize("max_conditions", [1, 2])
def test_max_conditions_limits_every_rule(max_conditions):
    X, y, _ = generate_logistic_data(2000)
    estimator = AdditiveClassifier(max_conditions).fit(X, y)
    predictions = estimator.explain(X[:100], reasons=1000)
    lengths = {len(reason["features"]) for item in predictions for reason in item["reasons"]}
    assert max(lengths) == max_conditions


def test_model_depends_on_seed_but_not_on_row_order():
    X, y, _ = generate_logistic_data(1000)
    expected = AdditiveClassifier().fit(X, y).predict_proba(X)
    assert np.array_equal(AdditiveClassifier().fit(X[::-1], y[::-1]).predict_proba(X), expected)
    assert not np.allclose(AdditiveClassifier(random_state=1).fit(X, y).predict_proba(X), expected)


def test_combinations_of_many_categories_are_learned_and_named():
    rng = np.random.default_rng(0)
    combinations = rng.integers(1500, size=(1500, 2)) // 3
    indices = rng.integers(1500, size=24_000)
    y = (rng.random(24_000) < expit(rng.normal(0, 3, 1500))[indices]).astype(int)
    users, items = combinations[indices].T
    X = pl.DataFrame(
        {"user": [f"u{user}" for user in users], "item": [f"i{item}" for item in items]}
    )
    estimator = AdditiveClassifier().fit(X[:20_000], y[:20_000])
    assert roc_auc_score(y[20_000:], estimator.predict_proba(X[20_000:])[:, 1]) > 0.89
    texts = [reason["text"] for reason in estimator.explain(X[0])[0]["reasons"]]
    assert f"user is u{users[0]} AND item is i{items[0]}" in texts


def test_single_values_of_discrete_number_get_own_effects():
    rng = np.random.default_rng(0)
    amounts = rng.integers(60, size=(10_000, 1)) * 100
    y = np.isin(amounts[:, 0], [700, 2300, 4100]) != (rng.random(10_000) < 0.05)
    estimator = AdditiveClassifier().fit(amounts, y)
    assert estimator.predict([[600], [700], [800], [2300]]).tolist() == [False, True, False, True]


def test_frequency_table_gives_its_frequencies():
    X = [["north"], ["north"], ["south"], ["south"]]
    estimator = AdditiveClassifier().fit(X, [0, 1, 0, 1], sample_weight=[900, 100, 300, 700])
    assert estimator.predict_proba(X[1:3])[:, 1] == pytest.approx([0.1, 0.7], abs=0.02)


@pytest.mark.parametrize("scale", [1e-40, 0.37, 1e40])
def test_row_weights_and_class_weights_multiply_odds(scale):
    X, y, _ = generate_logistic_data(4000)
    X = X.select("noise")
    expected = 4 * y.sum() / (4 * y.sum() + (1 - y).sum())
    by_row = AdditiveClassifier().fit(X, y, sample_weight=scale * (1 + 3 * y))
    by_class = AdditiveClassifier(class_weight={0: scale, 1: 4 * scale}).fit(X, y)
    for estimator in (by_row, by_class):
        assert estimator.predict_proba(X)[:, 1].mean() == pytest.approx(expected, abs=0.01)


def test_many_classes_are_learned():
    rng = np.random.default_rng(0)
    y = rng.integers(60, size=4000)
    X = rng.normal(size=(60, 5))[y] + rng.normal(0, 0.1, (4000, 5))
    assert AdditiveClassifier().fit(X[:3000], y[:3000]).score(X[3000:], y[3000:]) > 0.97


def test_time_validation_reports_latest_rows():
    X, y, _ = generate_logistic_data(4000)
    y[-500:] = 1 - y[-500:]
    summary = AdditiveClassifier(validation="time").fit(X, y).held_out_
    assert summary["rows"] == 500
    assert summary["accuracy"] < 0.5


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    X, y, _ = generate_logistic_data(40_000)
    path = tmp_path_factory.mktemp("additive") / "rows.parquet"
    X.with_columns(label=y).write_parquet(path)
    return path


def test_fit_in_parts_learns_from_all_rows_with_any_map_count(large_file):
    X, y, _ = generate_logistic_data(10_000, seed=1)
    first, second = (
        fit_in_parts(AdditiveClassifier(), large_file, "label", maps=map_count, sample_rows=1500)
        for map_count in (1, 7)
    )
    assert first.predict_proba(X) == pytest.approx(second.predict_proba(X), abs=1e-6)
    assert first.model_.state.values[0, SUPPORT] == 40_000
    sample_model = AdditiveClassifier().fit(*generate_logistic_data(1500)[:2])
    assert log_loss(y, first.predict_proba(X)) < log_loss(y, sample_model.predict_proba(X)) - 0.02


def test_fit_in_parts_with_complete_sample_equals_fit(large_file):
    table = pl.read_parquet(large_file)[:2000]
    table.write_parquet(path := large_file.with_name("small.parquet"))
    in_memory = AdditiveClassifier().fit(table.drop("label"), table["label"])
    in_parts = fit_in_parts(AdditiveClassifier(), path, "label", maps=3)
    assert serialize_estimator(in_parts) == serialize_estimator(in_memory)


def test_transfer_follows_rescaled_feature_and_new_class_mix(fitted):
    X, y, _ = generate_logistic_data(9000, seed=3)
    is_kept = (y == 0) | (np.arange(len(y)) % 4 == 0)
    X, y = X.filter(is_kept).with_columns(pl.col("a") * 10 + 50), y[is_kept]
    adapted = fitted.transfer(X[:300], y[:300])
    assert "a" in [moved.feature for moved in adapted.transfer_report_.moved]
    baseline_accuracy = max(fitted.score(X[300:], y[300:]), 1 - y.mean())
    assert adapted.score(X[300:], y[300:]) > baseline_accuracy + 0.025

import json

import numpy as np
import polars as pl
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import average_precision_score, recall_score
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from ruleengine import ChiClassifier, InputError
from ruleengine.chi.distillation import _make_distillation_data, train_teacher
from ruleengine.metrics.scores import compute_calibration_error
from ruleengine.preprocessing.binning import discretize_dataset
from ruleengine.preprocessing.dataset import prepare_training_data
from ruleengine.preprocessing.schema_inference import ColumnOptions
from ruleengine.rules.export import iter_json_lines
from tests.support.cases import copy_with_algorithm
from tests.support.datasets import (
    CHI_FAMILIES,
    fit_chi_family,
    generate_mixed_data,
    load_json_classifier,
    make_grid_classifier,
    serialize_estimator,
)


def generate_noisy_data(row_count, seed=0, offset=0.0):
    """Return two informative and two noise columns, classes, and their true probabilities."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 4))
    probability = 1 / (1 + np.exp(offset - 2 * X[:, 0] - 1.5 * np.abs(X[:, 1]) + 1))
    return X, (rng.random(row_count) < probability).astype(int), probability


def get_design(model):
    return model.model_.manifest.settings["learning"]["design"]


@parametrize_with_checks([ChiClassifier()])
@pytest.mark.filterwarnings("ignore")
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("load_data", [load_iris, load_breast_cancer, load_digits])
def test_default_accuracy_is_close_to_boosting(load_data):
    X, y = load_data(return_X_y=True)
    score, boosted_score = (
        cross_val_score(estimator, X, y, cv=3).mean()
        for estimator in (ChiClassifier(), HistGradientBoostingClassifier(max_iter=40))
    )
    assert score > boosted_score - 0.025


def test_search_selects_best_family():
    rng = np.random.default_rng(0)
    X = rng.random((4000, 6))
    step_model = ChiClassifier().fit(X, (X[:, 0] > 0.3) & (X[:, 1] < 0.6))
    assert get_design(step_model) == "ranges"
    assert list(step_model.unused_columns_) == ["x2", "x3", "x4", "x5"]
    assert step_model.n_rules_ < 15
    assert get_design(ChiClassifier().fit(X, X.sum(axis=1) > 3)) == "prototypes"


def test_fit_is_independent_of_row_order():
    frame, classes = generate_mixed_data(500)
    by_class = np.argsort(classes, kind="stable")
    first = serialize_estimator(ChiClassifier().fit(frame, classes))
    assert serialize_estimator(ChiClassifier().fit(frame[by_class], classes[by_class])) == first


@pytest.mark.parametrize(
    "settings",
    [{}, {"labels": 9, "features": "all"}, make_grid_classifier(9, calibrate=True).get_params()],
)
def test_confidence_and_holdout_estimate_are_calibrated(settings):
    (X, y, _) = generate_noisy_data(6000)
    (X_test, y_test, _) = generate_noisy_data(6000, seed=1)
    model = ChiClassifier(**settings).fit(X, y)
    is_correct = model.predict(X_test) == y_test
    confidence = model.predict_proba(X_test).max(axis=1)
    assert compute_calibration_error(confidence, is_correct) < 0.04
    assert model.held_out_["accuracy"] == pytest.approx(is_correct.mean(), abs=0.03)


def test_identifiers_constants_and_outliers_do_not_reduce_accuracy():
    (X, y, _) = generate_noisy_data(3000)
    (X_test, y_test, probability) = generate_noisy_data(3000, seed=1)
    X, y = X[np.argsort(y, kind="stable")], np.sort(y)  # so the row number leaks the class
    X[::500, 0], y[7] = 1e200, 2

    def make_frame(values, first):
        numbers = first + np.arange(len(values))
        rng = np.random.default_rng(first)
        return pl.DataFrame(values).with_columns(
            number=numbers,
            customer_id=numbers * 977,
            name=pl.Series([f"n{number}" for number in numbers]),
            town=pl.Series([f"t{number}" for number in rng.zipf(1.3, len(values))]),
            site=pl.lit("one"),
            empty=pl.lit(None),
        )

    model = ChiClassifier().fit(make_frame(X, 0), y)
    assert (
        model.score(make_frame(X_test, 10_000), y_test)
        > ((probability > 0.5) == y_test).mean() - 0.03
    )
    reasons = model.unused_columns_
    assert {reasons[name] for name in ("number", "customer_id", "name")} == {
        "looks like an identifier"
    }
    assert (reasons["site"], reasons["empty"]) == ("always the same", "always missing")


def test_class_with_few_rows_is_predicted():
    model = ChiClassifier().fit([["a"]] + [["b"]] * 199, [0] + [1] * 199)
    assert model.predict([["a"], ["b"]]).tolist() == [0, 1]
    X, y, _ = generate_noisy_data(3000)
    X[:5, 3] = X[:5, 3] + 9
    y[:5] = 2
    assert ChiClassifier().fit(X, y).predict(X[:5]).tolist() == [2] * 5


def test_prototypes_drop_noise_columns():
    X = np.random.default_rng(0).random((3000, 20))
    model = fit_chi_family("prototypes", X, X[:, :3].sum(axis=1) > 1.5)
    assert 3 <= len(model.model_.manifest.features) <= 5


def test_sole_counter_column_is_used_as_feature():
    model = ChiClassifier().fit(np.arange(100).reshape(-1, 1), np.arange(100) >= 50)
    assert model.predict([[10], [90]]).tolist() == [False, True]


def test_high_cardinality_categories_are_grouped_by_class():
    rng = np.random.default_rng(0)
    towns = rng.integers(0, 300, 12_000)
    frame = pl.DataFrame({"town": [f"t{town}" for town in towns], "x": rng.random(len(towns))})
    y = (towns % 3 == 0) ^ (rng.random(len(towns)) < 0.05)
    model = ChiClassifier().fit(frame[:10_000], y[:10_000])
    assert model.score(frame[10_000:], y[10_000:]) > 0.92
    assert model.explain([{"town": "new", "x": 0.5}])[0]["novel"] == ["town"]


def test_duplicated_rows_keep_class_probabilities():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 3, (6000, 3))
    probability = np.where(X.sum(axis=1) % 2, 0.8, 0.3)
    model = ChiClassifier().fit(X, rng.random(len(X)) < probability)
    assert np.abs(model.predict_proba(X)[:, 1] - probability).mean() < 0.05


@pytest.mark.parametrize("copied", ["every row", "one class"])
def test_duplicated_rows_do_not_inflate_holdout_estimate(copied):
    X, y, _ = generate_noisy_data(1500)
    rows = np.repeat(np.arange(len(y)), 2 if copied == "every row" else 1 + 4 * (y == 0))
    assert ChiClassifier().fit(X[rows], y[rows]).held_out_["accuracy"] < 0.89


def test_rare_class_is_ranked_and_calibrated():
    (X, y, _) = generate_noisy_data(20_000, offset=8)
    (X_test, y_test, _) = generate_noisy_data(60_000, seed=1, offset=8)
    hidden = np.random.default_rng(0).random(len(y)) < 0.7  # so no row reaches a probability of 0.5
    model = ChiClassifier().fit(X, y * ~hidden)
    assert model.held_out_["metric"] == "average_precision"
    boosted = HistGradientBoostingClassifier(l2_regularization=1, random_state=0).fit(
        X, y * ~hidden
    )
    score, boosted_score = (
        average_precision_score(y_test, estimator.predict_proba(X_test)[:, 1])
        for estimator in (model, boosted)
    )
    assert score > max(20 * y_test.mean(), 0.8 * boosted_score)
    probabilities = model.predict_proba(X_test)[:, 1]
    riskiest = probabilities.argsort()[-300:]
    assert probabilities[riskiest].mean() == pytest.approx(0.3 * y_test[riskiest].mean(), abs=0.08)


def test_distillation_oversamples_risky_rows_and_preserves_class_prior():
    X, y, _ = generate_noisy_data(3000, offset=6.5)
    base_manifest, dataset, *_ = prepare_training_data(
        X, y, None, None, ColumnOptions(), drop_columns=True
    )
    binned_data = discretize_dataset(base_manifest.features, dataset, 2)[1]
    teacher = train_teacher(binned_data, dataset.class_indices, dataset.weights, 2)
    _, targets = _make_distillation_data(teacher, binned_data, dataset.weights, 30_000)
    weights, rare_weights = targets.T
    assert rare_weights.sum() / weights.sum() == pytest.approx(y.mean(), rel=0.3)
    is_risky = rare_weights > 0.2 * weights
    assert is_risky[len(y) :].mean() > 2 * is_risky[: len(y)].mean()


def test_class_weight_and_metric_increase_minority_recall():
    (X, y, _) = generate_noisy_data(5000, offset=4)
    (X_test, y_test, _) = generate_noisy_data(5000, seed=1, offset=4)
    baseline, *recalls = (
        recall_score(y_test, ChiClassifier(**settings).fit(X, y).predict(X_test))
        for settings in (
            {},
            {"class_weight": "balanced"},
            {"class_weight": {1: 10}},
            {"metric": "balanced_accuracy"},
            {"metric": "geometric_mean"},
        )
    )
    assert min(recalls) > baseline + 0.15


def test_time_validation_detects_temporal_leakage():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.linspace(0, 1, 4000), rng.normal(size=4000)])
    y = np.repeat(rng.integers(0, 2, 100), 40)
    random_accuracy, time_accuracy = (
        ChiClassifier(validation=strategy).fit(X, y).held_out_["accuracy"]
        for strategy in ("random", "time")
    )
    assert random_accuracy > 0.85 > 0.75 > time_accuracy


def test_explicit_parameters_are_respected():
    X, y, _ = generate_noisy_data(2000)
    model = ChiClassifier(labels=4).fit(X, y)
    assert {len(feature.labels) for feature in model.model_.manifest.features} == {4}
    assert list(model.unused_columns_) == ["x2", "x3"]
    assert ChiClassifier(features="all").fit(X, y).unused_columns_ == {}
    assert 1 < ChiClassifier(max_rules=6).fit(X, y).n_rules_ <= 6


def test_feature_selection_handles_7000_features():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(160, 7000))
    y = np.arange(160) % 2
    X[:, 6000:6010] += 1.5 * y[:, np.newaxis]
    assert ChiClassifier().fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.85
    # Features are selected inside each fold, so noise does not inflate the estimate.
    assert ChiClassifier().fit(X[:80, :5000], y[:80]).held_out_["accuracy"] < 0.7


def test_one_hot_rule_names_only_active_indicator():
    rng = np.random.default_rng(0)
    kinds = rng.integers(0, 6, 600)
    size = rng.random(600)
    X = np.column_stack([size, np.eye(6)[kinds]])
    (prediction,) = fit_chi_family("cells", X, (size > 0.5) ^ (kinds % 2)).explain(
        [[0.9, 0, 0, 1, 0, 0, 0]]
    )
    assert prediction["rule"]["text"].endswith(") AND x3 is 1 THEN 1")


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_family_is_accurate_and_consistent_across_algorithms_and_export(family):
    (frame, classes) = generate_mixed_data(1500)
    (X_test, y_test) = generate_mixed_data(400, seed=1)
    model = fit_chi_family(family, frame, classes)
    predictions = model.explain(X_test)
    assert model.score(X_test, y_test) > 0.75
    assert predictions == ChiClassifier.from_model(
        copy_with_algorithm(model.model_, "scan")
    ).explain(X_test)
    assert (
        model.classes_[model.predict_proba(X_test).argmax(axis=1)] == model.predict(X_test)
    ).all()
    document = json.loads("\n".join(iter_json_lines(model.model_, model.model_.iter_rules())))
    texts = [
        prediction["rule"]["text"] for prediction in load_json_classifier(document).explain(X_test)
    ]
    assert texts == [prediction["rule"]["text"] for prediction in predictions]


@pytest.mark.parametrize("family", CHI_FAMILIES)
def test_family_handles_boundary_and_out_of_range_values(family):
    values = np.concatenate([np.linspace(0, 1, 100), np.linspace(9, 10, 100)])
    model = fit_chi_family(family, values.reshape(-1, 1), values > 5)
    predictions = model.explain([[0], [10], [10.001], [-1e9], [2], [8]])
    assert [prediction["class"] for prediction in predictions] == [
        False,
        True,
        True,
        False,
        False,
        True,
    ]
    assert all(prediction["covered"] for prediction in predictions[:4])
    assert [prediction.get("novel") for prediction in predictions[2:4]] == [None, ["x0"]]
    with pytest.raises(InputError, match="infinite"):
        model.predict([[np.inf]])


def test_unseen_category_code_is_novel_and_uncovered():
    codes = np.tile([-1, 3, 51], 60)
    model = ChiClassifier(categorical=[0]).fit(codes.reshape(-1, 1), codes == 3)
    *known, unseen = model.explain([[-1], [3], [51], [4]])
    assert [(prediction["class"], prediction["covered"]) for prediction in known] == [
        (False, True),
        (True, True),
        (False, True),
    ]
    assert (unseen["covered"], unseen["novel"]) == (False, ["x0"])
    assert unseen["confidence"] < 0.8


def test_row_missing_only_selected_feature_gets_missing_rule():
    rng = np.random.default_rng(0)
    X = rng.random((600, 2))
    X[::4, 0] = np.nan
    model = ChiClassifier().fit(X, np.isnan(X[:, 0]))
    assert model.explain([[None, 0.5]])[0]["rule"]["text"] == "IF x0 is missing THEN true"


@pytest.mark.parametrize("seed", range(40))
def test_random_small_tables_fit_and_predict(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([1, 2, 29, 30, 31, 120]))
    generators = [
        lambda: rng.normal(size=row_count) * 10.0 ** rng.integers(-300, 300),
        lambda: 1 + rng.integers(0, 50, row_count) * 2.0**-52,
        lambda: rng.integers(0, 2, row_count),
        lambda: np.where(rng.random(row_count) < 0.97, np.nan, 1.0),
        lambda: np.where(rng.random(row_count) < 0.4, np.nan, rng.integers(0, 4, row_count)),
        lambda: np.arange(row_count) == 0,
        lambda: [f"c{code}" for code in rng.integers(0, 70, row_count)],
    ]
    columns = {f"f{index}": generators[kind]() for index, kind in enumerate(rng.integers(0, 7, 3))}
    frame = pl.DataFrame(columns | {"known": rng.integers(0, 1 + seed % 3 * 20, row_count)})
    y = rng.integers(0, rng.choice([1, 2, 3, 25]), row_count)
    settings = [{}, {"validation": "time"}, {"metric": "f1"}, {"metric": "roc_auc"}, {"labels": 3}]
    model = ChiClassifier(**settings[seed % 5]).fit(frame, y)
    assert model.predict_proba(frame).sum(axis=1) == pytest.approx(1)
    assert set(model.predict(frame)) <= set(y)
